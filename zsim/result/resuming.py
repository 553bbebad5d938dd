"""Whether a job could go on from its own checkpoint after a failure."""

from typing import TYPE_CHECKING, NamedTuple

from zsim.checkpointing.files import missing_state
from zsim.engine.records import StepPhase
from zsim.io.units import format_seconds
from zsim.program.operations import STEP_PHASES
from zsim.result.verdict import judge

if TYPE_CHECKING:
    from zsim.result.outcome import Outcome


class Fault(NamedTuple):
    """The first thing that goes wrong between the start of a save and the end of a resume."""

    reason: str
    """A clause that can follow "The checkpoint cannot resume:"."""
    is_memory: bool = False
    """Whether memory runs out, which the verdict then says too."""


def fault_of(outcome: "Outcome") -> Fault | None:
    """Return why the checkpoint cannot resume, or None if nothing simulated stands in its way."""
    settings = outcome.job.settings.checkpoint
    if lost := missing_state(*outcome.layouts):
        trainable = sum(len(layout.job.model.trainable) for layout in outcome.layouts)
        lacks = f"lacks optimizer state of {len(lost):,} of {trainable:,} tensors"
        return Fault(f"it is incomplete, and {lacks}")
    if overflow := _overflow(outcome):
        return Fault(overflow, is_memory=True)
    # No wait can outlast a stall that was measured.
    wait = min(outcome.stall.longest_wait, settings.stall or outcome.stall.longest_wait)
    if wait > settings.timeout:
        return Fault(
            f"the save keeps ranks in one collective for {format_seconds(wait)}, "
            f"and they time out after {format_seconds(settings.timeout)}"
        )
    return None


def _overflow(outcome: "Outcome") -> str | None:
    """Later steps count only where the steady one fits, since a checkpoint is then to blame."""
    if outcome.verdict.worst.room >= 0:
        return None
    steady_fits = judge(outcome.memory, True, outcome.in_steady_step).worst.room >= 0

    def counts(moment: StepPhase) -> bool:
        step, phase = moment
        is_later = phase in STEP_PHASES and step > outcome.steady_step
        return phase in ("save", "resume") or (is_later and steady_fits)

    fit = judge(outcome.memory, True, counts).worst
    if not (first := fit.first_overflow):
        return None
    what = "a step after the save" if first.phase in STEP_PHASES else f"the {first.phase}"
    return f"{what} runs out of {fit.space} memory"
