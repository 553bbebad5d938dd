"""How long a step or a phase takes, and where the step's time goes."""

from collections import defaultdict
from collections.abc import Iterable, Set
from functools import cached_property
from typing import NamedTuple

import numpy as np

from zsim.engine.records import CohortRecord, Run, without_repeats
from zsim.hardware.cluster import Durations
from zsim.program.operations import STEP_PHASES, Collective
from zsim.result.spans import Mask, Spans, Standstill

_NOISE = 1e-9


class StepSplit(NamedTuple):
    """Where the mean rank's step goes, in seconds that add up to the step."""

    compute: float
    exposed_communication: float
    """Compute stood still while a transfer ran."""
    waiting: float
    """Compute stood still for a slower rank, or for another pipeline rank."""


class StepParts(NamedTuple):
    """The step's split, with its waiting and its communication broken down."""

    split: StepSplit
    bubble: float
    """The part of `waiting` that was for another pipeline rank."""
    exposed_by_axis: dict[str, float]
    """`exposed_communication` by the group's axis; copies go by their link."""

    def stretched(self, factor: float, more_waiting: float) -> "StepParts":
        """Return the parts of a step that is `factor` times as long, and then waits some more."""
        compute, exposed, waiting = (factor * seconds for seconds in self.split)
        by_axis = {axis: factor * seconds for axis, seconds in self.exposed_by_axis.items()}
        split = StepSplit(compute, exposed, waiting + more_waiting)
        return StepParts(split, factor * self.bubble, by_axis)


class CohortStep:
    """One cohort's step, and what its compute stood still for."""

    def __init__(self, cohort: CohortRecord, step: int) -> None:
        passes = cohort.passes_in(STEP_PHASES, step)
        self.spans, self.ranks = Spans(cohort, without_repeats(cohort, passes)), cohort.ranks
        self._end = cohort.edges[passes[-1] + 1]

    @cached_property
    def exposed(self) -> Durations:
        """Return each span's share of compute's idle time. Simultaneous transfers share alike."""
        columns, rows = self.spans.columns, ~self.spans.is_compute
        exposed = np.zeros(len(rows))
        starts, ends = self._idle_until(columns.start[rows]), self._idle_until(columns.left[rows])
        edges, running = _coverage(starts, ends)
        shared = np.r_[0.0, np.cumsum(np.diff(edges) / np.maximum(running, 1))]
        exposed[rows] = shared[edges.searchsorted(ends)] - shared[edges.searchsorted(starts)]
        return exposed

    def bubble(self, crosses_stages: Mask) -> float:
        """Return the idle time that neither a transfer nor a rank of its own stage explains."""
        columns, rows = self.spans.columns, ~self.spans.is_compute
        arrived, start, left = (
            self._idle_until(times[rows])
            for times in (columns.arrived, columns.start, columns.left)
        )
        own = np.where(crosses_stages[rows], start, arrived)
        return _covered(arrived, left) - _covered(own, left)

    def waiting_for(self, cohorts: Set[int]) -> float:
        """Return the idle time before transfers at which only these cohorts arrived last."""
        columns = self.spans.columns
        is_theirs = [bool(span.late) and cohorts >= set(span.late) for span in columns.distinct]
        rows = columns.each(is_theirs, bool) & ~self.spans.is_compute
        starts, ends = (self._idle_until(times[rows]) for times in (columns.arrived, columns.start))
        return _covered(starts, ends)

    @cached_property
    def _standstill(self) -> Standstill:
        columns, rows = self.spans.columns, self.spans.is_main_compute
        return Standstill(columns.start[rows], columns.left[rows])

    def _idle_until(self, times: Durations) -> Durations:
        return self._standstill.at(np.minimum(times, self._end))


def step_window(run: Run, step: int) -> tuple[float, float]:
    """Return when the last rank starts the step, and when the last rank ends it."""
    return run.window(STEP_PHASES, step)


def phase_seconds(run: Run, phase: str) -> float:
    """Return how long training stands still in a phase outside the steps."""
    steps = {step for cohort in run.cohorts for step, own in cohort.step_phases if own == phase}
    return sum(end - start for start, end in (run.window((phase,), step) for step in steps))


def split_step(run: Run, steps: Iterable[CohortStep], step_time: float) -> StepParts:
    """Return how the mean rank's step divides into compute, communication and waiting."""
    compute = bubble = 0.0
    exposed: defaultdict[str, float] = defaultdict(float)
    stages = np.array([cohort.pipeline_rank for cohort in run.cohorts])
    for step in steps:
        spans, weight = step.spans, len(step.ranks) / len(run.cohort_of_rank)
        compute += weight * float(spans.seconds_by_rank(spans.is_main_compute).mean())
        totals = spans.totals(step.exposed)
        for number in np.flatnonzero(totals).tolist():
            op = spans.operations[number]
            axis = op.group.axis if isinstance(op, Collective) else str(spans.links[number])
            exposed[axis] += weight * float(totals[number])
        if stages.any():
            peer_sets = {span.peers for span in spans.columns.distinct if span.peers}
            across = {met for met in peer_sets if np.ptp(stages[list(met)])}
            crosses = spans.columns.each([s.peers in across for s in spans.columns.distinct], bool)
            bubble += weight * step.bubble(crosses)
    communication = sum(exposed.values(), 0.0)
    waiting = step_time - compute - communication
    split = StepSplit(compute, communication, waiting if waiting > _NOISE else 0.0)
    by_axis = {axis: seconds for axis, seconds in exposed.items() if seconds > _NOISE}
    return StepParts(split, min(bubble, split.waiting), dict(sorted(by_axis.items())))


def _coverage(starts: Durations, ends: Durations) -> tuple[Durations, Durations]:
    """Return the edges of some intervals, and how many cover each gap between two edges."""
    edges = np.concatenate([starts, ends])
    order = np.argsort(edges, kind="stable")
    return edges[order], np.cumsum(np.where(order < len(starts), 1.0, -1.0))[:-1]


def _covered(starts: Durations, ends: Durations) -> float:
    edges, running = _coverage(starts, ends)
    return float(np.diff(edges)[running > 0].sum())
