"""Both checks of one scenario."""

import math
from dataclasses import dataclass
from typing import Any

from zsim.errors import ScenarioError
from zsim.frameworks.layout import Layout
from zsim.scenario.loading import Scenario
from zsim.schema import choose
from zsim.simulation import write_program
from zsim.verification.audit import Finding, audit
from zsim.verification.execution import TOLERANCE, Execution, execute
from zsim.verification.faults import FAULTS, Fault


@dataclass(frozen=True)
class Proof:
    layout: Layout
    findings: list[Finding]
    execution: Execution
    fault: str | None

    @property
    def passed(self) -> bool:
        return not self.findings and not self.execution.difference

    def figures(self) -> dict[str, Any]:
        """These keys are the public JSON."""
        difference = self.execution.difference
        return {
            "passed": self.passed,
            "fault": self.fault,
            "audit": [finding._asdict() for finding in self.findings],
            "steps": self.execution.steps,
            "tolerance": TOLERANCE,
            "largest_error": self.execution.largest_error,
            "difference": difference
            and difference._asdict()
            | {"sharded": difference.sharded if math.isfinite(difference.sharded) else None},
        }


def prove(scenario: Scenario, inject: str | None = None) -> Proof:
    fault = inject and choose(inject, FAULTS, "fault", "--inject")
    layout, program = write_program(scenario)
    if layout.job.splits_model or layout.job.mesh.size("context") > 1:
        raise ScenarioError("verify runs data-parallel jobs only; remove this section", "parallel")
    execution = execute(layout, FAULTS[fault] if fault else Fault())
    return Proof(layout, audit(layout, program), execution, fault)
