"""How long a save stops training, and what for."""

from typing import NamedTuple

from zsim.engine.records import Run, Span
from zsim.program.operations import COMPUTE, Collective, Compute, Copy, Timed


class Stall(NamedTuple):
    """In seconds."""

    total: float
    serialize: float
    transfer: float
    """Between ranks, and from device to host."""
    write: float
    background_write: float
    longest_wait: float
    """That a rank spends in one collective, during the save or the step after it."""


def stall_of(run: Run) -> Stall:
    step = min(step for step, phase in run.cohorts[0].step_phases if phase == "save")
    stalls = [
        _stall([span for index in c.passes_in(("save",), step) for span in c.traces[index].spans])
        for c in run.cohorts
    ]
    start, end = run.window(("save",), step)
    total = end - start
    stall = Stall(total, *(max(seconds) for seconds in zip(*stalls, strict=True)))
    return stall if sum(len(c.ranks) for c in run.cohorts) > 1 else stall._replace(longest_wait=0.0)


def is_background_write(op: Timed) -> bool:
    """Return whether the operation writes a checkpoint while training goes on."""
    return isinstance(op, Copy) and op.link == "storage" and op.stream != COMPUTE


def _stall(spans: list[Span]) -> tuple[float, ...]:
    serialize = transfer = write = background = longest = alone = 0.0
    for span in spans:
        op, seconds = span.operation, span.end - span.start
        if isinstance(op, Collective) and op.group.size == 1:
            continue
        if is_background_write(op):
            background += seconds
            continue
        alone += seconds
        if isinstance(op, Compute):
            serialize += seconds
        elif isinstance(op, Copy) and op.link == "storage":
            write += seconds
        else:
            transfer += seconds
        if isinstance(op, Collective):
            longest, alone = max(longest, alone / op.calls), 0.0
    return serialize, transfer, write, background, max(longest, alone)
