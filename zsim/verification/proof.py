"""Both checks of one scenario."""

import math
from dataclasses import dataclass
from typing import Any

from zsim.errors import ScenarioError
from zsim.frameworks.layout import Layout
from zsim.frameworks.weights import scales_of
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

    @property
    def limits(self) -> list[str]:
        """What the scenario has, and the run on real numbers does not."""
        job = self.layout.job
        lacking = {
            "the rounding of moments to 8 bits, which depends on where a shard begins": any(
                group.rule.storage == "8 bits" for group in job.groups
            ),
            "the rounding of quantized weights": bool(scales_of(job.model.frozen)),
            "the rounding of products in fp8": bool(job.workload.fp8),
            "the reference model": bool(job.model.reference),
        }
        return [what for what, is_used in lacking.items() if is_used]

    def figures(self) -> dict[str, Any]:
        """These keys are the public JSON."""
        difference = self.execution.difference
        return {
            "passed": self.passed,
            "fault": self.fault,
            "audit": [finding._asdict() for finding in self.findings],
            "not_checked": self.limits,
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
