"""How long a save stops training, and whether the job could resume from it."""

from collections.abc import Sequence
from typing import NamedTuple

from zsim.checkpointing.files import missing_state
from zsim.engine.records import Run, Span, StepPhase
from zsim.io.units import format_seconds
from zsim.job.job import Job
from zsim.job.layout import Layout
from zsim.program.operations import COMPUTE, STEP_PHASES, Collective, Compute, Copy, Timed
from zsim.result.memory import Memory, Verdict, in_step, verdict_of


class Stall(NamedTuple):
    """How long a save stops training, and what for, in seconds."""

    total: float
    serialize: float
    transfer: float
    """The transfers between ranks, and from device to host."""
    write: float
    background_write: float
    longest_wait: float
    """The longest that a rank spends in one collective, during the save or the step after it."""


def stall_of(run: Run) -> Stall:
    """Return the stall of the run's first save, with each part from its slowest rank."""
    step = min(step for step, phase in run.cohorts[0].step_phases if phase == "save")
    stalls = [
        _stall_parts(
            [span for index in c.passes_in(("save",), step) for span in c.traces[index].spans]
        )
        for c in run.cohorts
    ]
    start, end = run.window(("save",), step)
    total = end - start
    stall = Stall(total, *(max(seconds) for seconds in zip(*stalls, strict=True)))
    return stall if sum(len(c.ranks) for c in run.cohorts) > 1 else stall._replace(longest_wait=0.0)


def is_background_write(op: Timed) -> bool:
    """Return whether the operation writes a checkpoint while training goes on."""
    return isinstance(op, Copy) and op.link == "storage" and op.stream != COMPUTE


def _stall_parts(spans: list[Span]) -> tuple[float, ...]:
    serialize = transfer = write = background = longest = since_collective = 0.0
    for span in spans:
        op, seconds = span.operation, span.left - span.start  # Until its slowest rank is done.
        if isinstance(op, Collective) and op.group.size == 1:
            continue
        if is_background_write(op):
            background += seconds
            continue
        since_collective += seconds
        if isinstance(op, Compute):
            serialize += seconds
        elif isinstance(op, Copy) and op.link == "storage":
            write += seconds
        else:
            transfer += seconds
        if isinstance(op, Collective):
            longest, since_collective = max(longest, since_collective / op.calls), 0.0
    return serialize, transfer, write, background, max(longest, since_collective)


class ResumeFailure(NamedTuple):
    """The first thing that goes wrong between the start of a save and the end of a resume."""

    reason: str
    """A clause that can follow "The checkpoint cannot resume:"."""
    is_memory: bool = False
    """Whether memory runs out, which the verdict then says too."""


def resume_failure(
    layouts: Sequence[Layout], memory: Memory, verdict: Verdict, stall: Stall
) -> ResumeFailure | None:
    """Return why the checkpoint cannot resume, or None if nothing simulated stands in its way."""
    job = layouts[0].job.whole
    if job.settings.checkpoint.weights_only:
        return ResumeFailure("it holds only the weights")
    if lost := missing_state(*layouts):
        trainable = sum(len(layout.job.model.trainable) for layout in layouts)
        lacks = f"lacks optimizer state of {len(lost):,} of {trainable:,} tensors"
        return ResumeFailure(f"it is incomplete, and {lacks}")
    if job.remarks.cannot_resume:
        return ResumeFailure(job.remarks.cannot_resume)
    if verdict.worst.room < 0 and (overflow := _overflow(job, memory, stall)):
        return ResumeFailure(overflow, is_memory=True)
    # A write at an assumed rate proves nothing, and only earns a warning.
    is_stated = any(map(job.settings.cluster.storage.stated, ("bandwidth", "rank_bandwidth")))
    assumed = 0.0 if is_stated else stall.write
    reason = timeout_of(job, stall._replace(longest_wait=stall.longest_wait - assumed))
    return ResumeFailure(timeout_of(job, stall) or reason) if reason else None


def timeout_of(job: Job, stall: Stall) -> str | None:
    """Return a clause that says how the save outlasts its timeout, if it does."""
    settings = job.settings.checkpoint
    wait = min(stall.longest_wait, settings.stall or stall.longest_wait)  # A measured one wins.
    if wait <= settings.timeout:
        return None
    return (
        f"the save keeps ranks in one collective for {format_seconds(wait)}, and they time out "
        f"after {format_seconds(settings.timeout)} (checkpoint.timeout)"
    )


def _overflow(job: Job, memory: Memory, stall: Stall) -> str | None:
    """Return which part of the save or resume runs out of memory, if any does.

    Later steps count only where the steady one fits, since a checkpoint is then to blame. A
    load `in-place` does not count, since a restart loads into a new job.
    """
    steady_step, restarts = (
        job.settings.training.steps,
        job.settings.checkpoint.resume != "in-place",
    )
    steady_fits = verdict_of(memory, in_step(steady_step)).worst.room >= 0

    def counts(moment: StepPhase) -> bool:
        step, phase = moment
        is_later = phase in STEP_PHASES and step > steady_step
        if is_later:
            return steady_fits and (restarts or bool(stall.background_write))
        return phase == "save" or (phase == "resume" and restarts)

    fit = verdict_of(memory, counts).worst
    if not (first := fit.first_overflow):
        return None
    later = "a step after the save" if stall.background_write else "a step after the resume"
    what = later if first.phase in STEP_PHASES else f"the {first.phase}"
    return f"{what} runs out of {fit.space} memory"
