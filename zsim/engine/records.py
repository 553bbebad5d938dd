"""What a run leaves behind: for each cohort of alike ranks, a trace of each of its passes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from math import inf
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from zsim.hardware.cluster import Durations
from zsim.mesh import Counts
from zsim.program.operations import PHASES, Allocate, Pass, Program, Timed

Seconds = TypeVar("Seconds", float, Durations)
_LAST_BIT_IS_A_TICK = 2.0**12
_ROUNDING = 1e-13
"""After two hours, sums of ticks are no longer exact, by about this share of the time."""
StepPhase = tuple[int, str]
Changes = list[tuple[Allocate, int]]
"""These allocations are made (+1) or freed (-1) at one instant. Traces share the list."""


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
    peers: tuple[int, ...] = ()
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
    memory: list[tuple[float, Changes]]
    """Each list of changes comes after its time."""
    end: float = inf
    replayed_with: dict[int, "Trace"] | None = None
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
        chosen = np.array([m[1] in phases and step in (None, m[0]) for m in self.step_phases])
        indices: list[int] = np.flatnonzero(chosen[self.step_phase_of_pass]).tolist()
        return indices

    @property
    def step_phases(self) -> list[StepPhase]:
        """Return each step and phase that occurs, in the order in which they begin."""
        return self._numbered_step_phases[0]

    @property
    def step_phase_of_pass(self) -> Counts:
        """Return each pass's index into `step_phases`."""
        return self._numbered_step_phases[1]

    @cached_property
    def _numbered_step_phases(self) -> tuple[list[StepPhase], Counts]:
        numbers: defaultdict[StepPhase, int] = defaultdict(count().__next__)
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
        present = {phase for cohort in self.cohorts for _, phase in cohort.step_phases}
        return [phase for phase in PHASES if phase in present]

    def window(self, phases: Iterable[str], step: int) -> tuple[float, float]:
        """Return when the last rank starts these phases of a step, and when the last ends them."""
        own = [(c.edges, found) for c in self.cohorts if (found := c.passes_in(phases, step))]
        return max(e[found[0]] for e, found in own), max(e[found[-1] + 1] for e, found in own)

    def repeats(self, step: int) -> bool:
        """Return whether all of a step's passes end equally long after those of the step before."""
        delays = []
        for cohort in self.cohorts:
            ends = np.array(cohort.edges[1:])
            earlier, later = (ends[cohort.passes_in(PHASES, each)] for each in (step - 1, step))
            if len(earlier) != len(later):
                return False
            delays.append(later - earlier)
        return bool(np.ptp(np.concatenate(delays)) <= _ROUNDING * self.end)


def own_shares(seconds: Durations, ranks: Counts) -> Durations:
    """Return the seconds of each of a cohort's `ranks` as a fraction of the slowest one's."""
    own: Durations = seconds[ranks]
    return own / own.max() if own.any() else np.ones(len(own))


@dataclass(frozen=True)
class SpanColumns:
    """This table has a row for each time that a span happened, in the order of issue."""

    distinct: list[Span]
    span: Counts
    """This is each row's index into `distinct`."""
    index: Counts
    """This is the index of each row's pass."""
    shift: Durations

    def each(self, values: Sequence[object], dtype: type = float) -> NDArray[Any]:
        """Return a column, given a value for each distinct span."""
        return np.array(values, dtype=dtype)[self.span]

    @cached_property
    def arrived(self) -> Durations:
        """Return when each row's stream was ready for it."""
        return self._times([span.arrived for span in self.distinct])

    @cached_property
    def start(self) -> Durations:
        """Return when each row started."""
        return self._times([span.start for span in self.distinct])

    @cached_property
    def end(self) -> Durations:
        """Return when each row ended."""
        return self._times([span.end for span in self.distinct])

    @cached_property
    def left(self) -> Durations:
        """Return when each row's stream went on."""
        return self._times([span.left for span in self.distinct])

    def _times(self, times: list[float]) -> Durations:
        shifted: Durations = self.each(times) + self.shift
        return shifted


def without_repeats(cohort: CohortRecord, passes: Sequence[int]) -> dict[int, int]:
    """Return how many passes each stands for. One replay stands for all that nothing overlaps."""
    traces, edges, indices = cohort.traces, np.array(cohort.edges), np.array(passes, dtype=np.int64)
    live = span_columns(cohort, [index for index in passes if not traces[index].replayed_with])
    order = np.argsort(live.arrived)
    starts, ends = np.r_[-1.0, live.arrived[order]], np.r_[-1.0, live.left[order]]
    reach = np.maximum.accumulate(ends)[starts.searchsorted(edges[indices + 1]) - 1]
    firsts: dict[tuple[Trace, str], int] = {}
    counts = dict.fromkeys(passes, 1)
    for index in indices[reach <= edges[indices]].tolist():
        first = firsts.setdefault((traces[index], cohort.passes[index].phase), index)
        if first != index and traces[index].replayed_with:
            counts[first] += counts.pop(index)
    return counts


def span_columns(cohort: CohortRecord, passes: Sequence[int]) -> SpanColumns:
    """Return the spans of these passes as a table, in the run's time."""
    distinct: list[Span] = []
    offsets: dict[Trace, int] = {}
    traces = [cohort.traces[index] for index in passes]
    for trace in dict.fromkeys(traces):
        offsets[trace] = len(distinct)
        distinct += trace.spans
    counts = np.array([len(trace.spans) for trace in traces], dtype=np.int64)
    firsts = np.array([offsets[trace] for trace in traces], dtype=np.int64)
    return SpanColumns(
        distinct,
        np.repeat(firsts - (counts.cumsum() - counts), counts) + np.arange(counts.sum()),
        np.repeat(np.array(passes, dtype=np.int64), counts),
        np.repeat(np.array([cohort.shift(index) for index in passes]), counts),
    )


def in_ticks(seconds: Seconds) -> Seconds:
    """Round to ticks of 2**-40 s, about a picosecond.

    Sums of whole ticks are exact in a float for two hours. So a pass takes the same time whenever
    it starts, and events that should be simultaneous are.
    """
    return seconds + _LAST_BIT_IS_A_TICK - _LAST_BIT_IS_A_TICK
