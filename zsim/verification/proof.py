"""A proof puts one scenario through the audit and the run on real numbers.

It does not cover the collectives inside a layer, which are taken to give each piece its gradient,
so which weights have partial gradients is an input. The norm counts the first tensor rank's and the
first stage's copy of a weight, as Megatron does. The small model's dimensions divide evenly, a send
never waits, and only the 16-bit copy of a master is rounded. Nothing is proved about the reuse of
buffers, the order of data or random state. Adafactor is proved only where tensors stay whole, and
8-bit Adam runs without rounding its moments.

Megatron-Core 0.16.1 really fails in one layout: with `expert: 1` and an `expert_tensor` other than
`tensor`, it reduces the experts' gradients over the dense weights' group.
"""

import math
from dataclasses import dataclass
from typing import Any

from zsim.io.schema import choose
from zsim.job.layout import Layout
from zsim.job.weights import scales_of
from zsim.scenario.loading import Scenario
from zsim.simulation.phases import write_program
from zsim.simulation.prepare import prepare
from zsim.verification.audit import Finding, audit
from zsim.verification.execution import TOLERANCE, Execution, execute
from zsim.verification.faults import FAULTS, Fault
from zsim.verification.shrink import for_audit


@dataclass(frozen=True)
class Proof:
    """A proof holds the results of both checks."""

    layout: Layout
    findings: list[Finding]
    execution: Execution
    fault: str | None

    @property
    def passed(self) -> bool:
        """Return whether neither check found anything."""
        return not self.findings and not self.execution.difference

    @property
    def limits(self) -> list[str]:
        """Return what the scenario has that the run on real numbers leaves unchecked."""
        job = self.layout.job.whole
        lacking = {
            "the rounding of moments to 8 bits, which depends on where a shard begins": any(
                group.rule.storage == "8 bits" for group in job.groups
            ),
            "the rounding of quantized weights": bool(scales_of(job.model.frozen)),
            "the rounding of products in fp8": bool(job.workload.fp8),
            "the RL step's sync, generation and log-probs": bool(job.settings.rl),
            "the reference model": bool(job.model.reference),
            "the collectives inside a layer": any(
                job.mesh.size(axis) > 1 for axis in ("tensor", "context", "expert", "expert_tensor")
            ),
            "Muon on whole matrices: each rank orthogonalizes its own piece, and so does the "
            "reference; optimizer.gather joins them": bool(self.execution.problem.blocks),
        }
        return [what for what, is_used in lacking.items() if is_used]

    def figures(self) -> dict[str, Any]:
        """Return the figures of `zsim verify --json`."""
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
    """Return both checks of the scenario, with the fault named `inject` in the sharded run."""
    fault = inject and choose(inject, FAULTS, "fault", "--inject")
    with scenario.origin.locating():
        layouts, program = write_program(for_audit(prepare(scenario)))
    execution = execute(layouts, FAULTS[fault] if fault else Fault())
    return Proof(layouts[0], audit(layouts, program), execution, fault)
