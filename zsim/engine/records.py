"""What a run leaves behind: for each cohort of alike ranks, a trace of each of its passes."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from math import inf
from operator import attrgetter

import numpy as np

from zsim.hardware.cluster import Durations
from zsim.mesh import Counts
from zsim.program.operations import PHASES, Allocate, Pass, Program, Timed

Moment = tuple[int, str]
"""A step and a phase."""
MemoryEvent = tuple[float, Allocate, int]
"""A time, an allocation, and +1 or -1."""


@dataclass(eq=False, slots=True)
class Span:
    """One issue of an operation, in its trace's time."""

    operation: Timed
    arrived: float = inf
    """When its stream was ready for it. Until `start` it waited for other ranks."""
    start: float = inf
    end: float = inf
    """When the cohort's slowest rank finished."""
    left: float = inf
    """When its stream went on. After `end` it waited for slower ranks."""
    link: str | None = None
    met: tuple[int, ...] = ()
    """The cohorts that took part, if there were several."""
    late: tuple[int, ...] = ()
    """Those of them that came last."""
    pace: float = 1.0
    """Of uneven work: what each rank's seconds were multiplied by."""


@dataclass(eq=False, slots=True)
class Trace:
    """What a cohort did in one pass. All repeats of a pass share one, each shifted in time."""

    start: float
    spans: list[Span]
    """In the order of issue."""
    memory: list[MemoryEvent]
    end: float = inf
    rehearsal: dict[int, "Trace"] | None = None
    """Of a replayed pass: the traces of all the cohorts that ran it together."""


@dataclass(eq=False)
class CohortRecord:
    ranks: Counts
    pipeline_rank: int
    passes: list[Pass]
    traces: list[Trace] = field(default_factory=list)
    edges: list[float] = field(default_factory=lambda: [0.0])
    """Pass `i` lasts from `edges[i]` to `edges[i + 1]`."""

    def shift(self, index: int) -> float:
        """What turns the times in a pass's trace into those of the run."""
        return self.edges[index] - self.traces[index].start

    def passes_in(self, phases: Iterable[str], step: int | None = None) -> list[int]:
        chosen = np.array([m[1] in phases and step in (None, m[0]) for m in self.moments])
        indices: list[int] = np.flatnonzero(chosen[self.moment_of_pass]).tolist()
        return indices

    @property
    def moments(self) -> list[Moment]:
        """In the order in which they begin."""
        return self._numbered_moments[0]

    @property
    def moment_of_pass(self) -> Counts:
        """An index into `moments`."""
        return self._numbered_moments[1]

    @cached_property
    def _numbered_moments(self) -> tuple[list[Moment], Counts]:
        numbers: defaultdict[Moment, int] = defaultdict(count().__next__)
        own = map(numbers.__getitem__, map(attrgetter("step", "phase"), self.passes))
        found = np.fromiter(own, np.int64, len(self.passes))
        return list(numbers), found


@dataclass(frozen=True)
class Run:
    program: Program
    cohorts: tuple[CohortRecord, ...]
    """Ordered by first rank."""
    cohort_of_rank: Counts
    end: float

    @property
    def phases(self) -> list[str]:
        """Those that occur, in the order of PHASES."""
        present = {phase for cohort in self.cohorts for _, phase in cohort.moments}
        return [phase for phase in PHASES if phase in present]

    def window(self, phases: Iterable[str], step: int) -> tuple[float, float]:
        """From when the last rank starts these phases of a step to when the last one ends them."""
        own = [(c.edges, found) for c in self.cohorts if (found := c.passes_in(phases, step))]
        return max(e[found[0]] for e, found in own), max(e[found[-1] + 1] for e, found in own)


def own_shares(seconds: Durations, ranks: Counts) -> Durations:
    """Of uneven work, each rank's time as a part of the time of its cohort's slowest."""
    own: Durations = seconds[ranks]
    return own / own.max() if own.any() else np.ones(len(own))
