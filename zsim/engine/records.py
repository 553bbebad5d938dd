"""What a run leaves behind: flat records for each cohort of alike ranks."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from zsim.hardware.cluster import Counts, Durations
from zsim.program.operations import PHASES, Allocate, Program, Timed, Work


class Span(NamedTuple):
    passage: int
    operation: Timed
    arrived: float
    """When the stream was ready for it. Until `start` it waited for other ranks."""
    start: float
    end: float
    """When the cohort's slowest rank finished."""
    left: float
    """When the stream went on. After `end` it waited for slower ranks."""

    def own_ends(self, ranks: Counts) -> Durations:
        """When each of the cohort's ranks finished."""
        if isinstance(self.operation, Work) and isinstance(self.operation.seconds, np.ndarray):
            seconds: Durations = self.operation.seconds[ranks]
            return self.end - (self.end - self.start) * (1 - seconds / float(seconds.max() or 1))
        return np.full(len(ranks), self.end)


MemoryEvent = tuple[float, int, Allocate | None, int]
"""Time, passage, allocation, and +1 or -1. An event with no allocation opens its passage."""


@dataclass
class CohortRecord:
    ranks: Counts
    spans: list[Span] = field(default_factory=list)
    memory: list[MemoryEvent] = field(default_factory=list)
    passage_ends: list[float] = field(default_factory=list)
    exposed: list[float] = field(default_factory=list)
    """Per passage, the seconds that compute stood still while a transfer ran."""


@dataclass(frozen=True)
class Run:
    program: Program
    cohorts: tuple[CohortRecord, ...]
    """Ordered by first rank."""
    end: float

    @property
    def phases(self) -> list[str]:
        """Those that occur, in the order of PHASES."""
        present = {passage.phase for passage in self.program}
        return [phase for phase in PHASES if phase in present]

    def end_of(self, passage: int) -> float:
        """When the last rank left a passage; -1 is the start of the run."""
        return max(c.passage_ends[passage] for c in self.cohorts) if passage >= 0 else 0.0
