"""Skips the repeats of a pipeline's steady state.

If every stage is as it was some micro-batches ago, and the same passes lie ahead, the same things
must happen again. The run goes on from the last such cycle, and the records are filled in.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

import numpy as np

from zsim.engine.records import CohortRecord
from zsim.engine.streams import Streams
from zsim.mesh import Counts
from zsim.program.operations import Message

_LOOK_AHEAD = 8
"""So many passes per stage tell apart the micro-batches of an interleaved group."""


class Skip(NamedTuple):
    """The passes of the record from `first` until `last` happen `times` more."""

    first: int
    last: int
    times: int


@dataclass(eq=False)
class Cursor:
    """A cursor is a cohort's position in its list of passes."""

    streams: Streams
    record: CohortRecord
    replay_groups: list[tuple[int, ...]]
    """These cohorts replay each pass together. The tuple is empty if it is simulated in full."""
    kinds: Counts
    """Passes have the same number here if they run the same operations in the same way."""
    position: int = 0
    skips: list[Skip] = field(default_factory=list)

    def state(self, now: float) -> Hashable:
        """Return all that decides its future, or None if more than messages and a replay run."""
        if self.position == len(self.replay_groups):
            return None
        issued = [] if self.replay_groups[self.position] else self.streams.trace.spans
        in_flight = self.streams.in_flight()
        operations = (span.operation for span in (*issued, *in_flight))
        if not all(isinstance(op, Message) and not (op.after or op.releases) for op in operations):
            return None
        ports = self.streams.ports.values()
        return (
            *(self.kinds[self.position], now - self.record.edges[-1], len(issued)),
            *((span.operation, span.arrived - now, span.start - now) for span in in_flight),
            *(transfer.state(now) for port in ports for transfer in port),
        )

    def cycles_ahead(self, since: int, length: int) -> int:
        """Return how many more times the passes from `since` repeat; negative if they stopped."""
        breaks = np.flatnonzero(self.kinds[since + length :] != self.kinds[since:-length])
        end = since + length + int(breaks[0]) if len(breaks) else len(self.kinds)
        return (end - 1 - self.position) // length

    def fill_in(self) -> float:
        """Put the skipped passes into the record, and return the seconds that they add."""
        record, added = self.record, 0.0
        for first, last, times in reversed(self.skips):
            edges = np.array(record.edges)
            seconds = edges[last] - edges[first]
            repeats = edges[first:last] + seconds * np.arange(1, times + 1)[:, None]
            record.edges[last:] = np.r_[repeats.ravel(), edges[last:] + seconds * times].tolist()
            record.traces[last:last] = record.traces[first:last] * times
            added += float(seconds) * times
        return added


class CycleSkipper:
    """This finds and skips the cycles of a pipeline that has one cohort for each stage."""

    def __init__(self, cursors: list[Cursor]) -> None:
        self.cursors = cursors
        self._seen: dict[Hashable, list[list[int]]] = {}
        """This lists, for each state, the positions at which the cohorts were in it."""

    def skip_ahead(self, now: float) -> int:
        """Skip the cycles that lie ahead, if any, and return how many passes were skipped."""
        cursors, leader = self.cursors, self.cursors[0]
        states = [cursor.state(now) for cursor in cursors]
        if None in states:
            return 0
        ahead = leader.kinds[leader.position :][: _LOOK_AHEAD * len(cursors)].tobytes()
        visits = self._seen.setdefault((ahead, *states), [])
        visits.append([cursor.position for cursor in cursors])
        if len(visits) < 3:
            return 0
        cycles = [
            (cursor, since, until - since)
            for cursor, since, until in zip(cursors, *visits[:2], strict=True)
        ]
        times = min(c.cycles_ahead(since, length) if length else -1 for c, since, length in cycles)
        if times <= 0:
            del visits[0]
            return 0
        skips = [_skip(cursor, since, length, times) for cursor, since, length in cycles]
        if not all(map(_is_complete, cursors, skips)):
            return 0
        for (cursor, _, length), skip in zip(cycles, skips, strict=True):
            cursor.skips.append(skip)
            cursor.position += length * times
        self._seen.clear()
        return times * sum(length for _, _, length in cycles)


def _skip(cursor: Cursor, since: int, length: int, times: int) -> Skip:
    """Return a skip from the pass after `since`, which was under way when the cycle began."""
    first = since + 1 - (cursor.position - len(cursor.record.traces))
    return Skip(first, first + length, times)


def _is_complete(cursor: Cursor, skip: Skip) -> bool:
    """Return whether all its spans have ended. A waiting send might end otherwise later."""
    traces = cursor.record.traces
    spans = (span for trace in traces[skip.first : skip.last] for span in trace.spans)
    return skip.last <= len(traces) and all(span.left != inf for span in spans)
