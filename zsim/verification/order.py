"""The two extreme orders in which a program's streams may take effect."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import groupby

from zsim.program.operations import COMPUTE, STEP_PHASES, Free, Pass, Timed, Wait

Event = Timed | Free


def steps_of(passes: Iterable[Pass], late: bool) -> Iterator[tuple[int, list[Event]]]:
    """The events of start-up (step 0) and of each step.

    An operation on a side stream takes effect as it is issued or, if `late`, only when something
    waits for it. A program that lacks a wait goes wrong in one of the two.
    """
    streams = _Streams()
    training = (p for p in passes if p.phase in ("init", *STEP_PHASES))
    for step, own in groupby(training, lambda each: each.step):
        events: list[Event] = []
        for operation in (op for each in own for op in each.operations):
            if late and isinstance(operation, Timed) and operation.stream != COMPUTE:
                streams.issue(operation)
                continue
            if isinstance(operation, Timed | Wait):
                events += streams.finish(operation.after)
            if isinstance(operation, Timed | Free):
                events.append(operation)
        yield step, events


class _Streams:
    def __init__(self) -> None:
        self.queues: defaultdict[str, deque[Timed]] = defaultdict(deque)
        self.pending: defaultdict[Timed, int] = defaultdict(int)

    def issue(self, operation: Timed) -> None:
        self.queues[operation.stream].append(operation)
        self.pending[operation] += 1

    def finish(self, operations: Iterable[Timed]) -> Iterator[Timed]:
        for awaited in operations:
            while self.pending[awaited]:
                first = self.queues[awaited.stream].popleft()
                self.pending[first] -= 1
                yield from self.finish(first.after)
                yield first
