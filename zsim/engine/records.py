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
MemoryEvent = tuple[float, Allocate, int]
"""This is a time, an allocation, and +1 if it is made or -1 if it is freed."""


@dataclass(eq=False, slots=True)
class Span:
    """A span is one issue of an operation, with times on its trace's clock."""

    operation: Timed
    arrived: float = inf
    """Its stream was ready for it at this time, and waited for other ranks until `start`."""
    start: float = inf
    end: float = inf
    """The cohort's slowest rank finished at this time."""
    left: float = inf
    """Its stream went on at this time, having waited for slower ranks since `end`."""
    link: str | None = None
    met: tuple[int, ...] = ()
    """These cohorts took part, if there were several."""
    late: tuple[int, ...] = ()
    """These peers arrived last."""
    pace: float = 1.0
    """Where seconds differ by rank, stragglers and jitter multiplied them by this."""


@dataclass(eq=False, slots=True)
class Trace:
    """A trace is what a cohort did in one pass. A pass's replays share one, shifted in time."""

    start: float
    spans: list[Span]
    """They are in the order of issue."""
    memory: list[MemoryEvent]
    end: float = inf
    rehearsal: dict[int, "Trace"] | None = None
    """If the pass is replayed, this has the trace of each cohort that runs it together."""


@dataclass(eq=False)
class CohortRecord:
    """This holds the passes of a cohort (ranks with the same timing), and a trace of each."""
    ranks: Counts
    pipeline_rank: int
    passes: list[Pass]
    traces: list[Trace] = field(default_factory=list)
    edges: list[float] = field(default_factory=lambda: [0.0])
    """Pass `i` lasts from `edges[i]` to `edges[i + 1]`."""

    def shift(self, index: int) -> float:
        """Return the seconds to add to the times in a pass's trace to get those of the run."""
        return self.edges[index] - self.traces[index].start

    def passes_in(self, phases: Iterable[str], step: int | None = None) -> list[int]:
        """Return the indices of the passes in these phases, of one step or of all."""
        chosen = np.array([m[1] in phases and step in (None, m[0]) for m in self.moments])
        indices: list[int] = np.flatnonzero(chosen[self.moment_of_pass]).tolist()
        return indices

    @property
    def moments(self) -> list[Moment]:
        """Return each step and phase that occurs, in the order in which they begin."""
        return self._numbered_moments[0]

    @property
    def moment_of_pass(self) -> Counts:
        """Return each pass's index into `step_phases`."""
        return self._numbered_moments[1]

    @cached_property
    def _numbered_moments(self) -> tuple[list[Moment], Counts]:
        numbers: defaultdict[Moment, int] = defaultdict(count().__next__)
        own = map(numbers.__getitem__, map(attrgetter("step", "phase"), self.passes))
        found = np.fromiter(own, np.int64, len(self.passes))
        return list(numbers), found


@dataclass(frozen=True)
class Run:
    """A run is a program, and the record of what every cohort did in it."""
    program: Program
    cohorts: tuple[CohortRecord, ...]
    """They are ordered by first rank."""
    cohort_of_rank: Counts
    end: float

    @property
    def phases(self) -> list[str]:
        """Return the phases that occur, in the order of `PHASES`."""
        present = {phase for cohort in self.cohorts for _, phase in cohort.moments}
        return [phase for phase in PHASES if phase in present]

    def window(self, phases: Iterable[str], step: int) -> tuple[float, float]:
        """Return when the last rank starts these phases of a step, and when the last ends them."""
        own = [(c.edges, found) for c in self.cohorts if (found := c.passes_in(phases, step))]
        return max(e[found[0]] for e, found in own), max(e[found[-1] + 1] for e, found in own)


def own_shares(seconds: Durations, ranks: Counts) -> Durations:
    """Return the seconds of each of a cohort's `ranks` as a fraction of the slowest one's."""
    own: Durations = seconds[ranks]
    return own / own.max() if own.any() else np.ones(len(own))
