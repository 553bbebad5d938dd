"""The lanes of a timeline: one for each stream of each class of alike ranks."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from zsim.errors import ranks_named
from zsim.hardware.cluster import Counts, Durations
from zsim.program.operations import COMPUTE, STEP_PHASES, Work
from zsim.result import tables
from zsim.result.alike import alike_ranks
from zsim.result.outcome import Outcome
from zsim.result.timing import passages_of, step_window

MOST_CLASSES_IN_FILES = 16
"""In trace.json and timeline.csv, which hold the same ranks."""
_RESOLUTION = 1e-3
"""Ranks are alike if their work differs by less than this part of the step."""


class Lane(NamedTuple):
    ranks: Counts
    stream: str
    spans: pd.DataFrame
    """Rows of the timeline table, with the `role` that decides their colour."""

    @property
    def who(self) -> str:
        return ranks_named(self.ranks.tolist(), 2)


@dataclass(frozen=True)
class Lanes:
    lanes: list[Lane]
    start: float
    end: float
    left_out: int
    """Ranks whose load lies between those shown."""


def rank_classes(outcome: Outcome, most: int) -> list[Counts]:
    """The busiest classes of alike ranks and the least busy one, ordered by first rank."""
    steady = set(passages_of(outcome.run, STEP_PHASES, outcome.steady_step))
    classes: list[tuple[float, Counts]] = []
    for cohort in outcome.run.cohorts:
        busy = np.zeros(len(cohort.ranks))
        for span in cohort.spans:
            if span.passage in steady and isinstance(span.operation, Work):
                busy += span.own_ends(cohort.ranks) - span.start
        steps = np.round((busy - busy.min()) / (outcome.step_time * _RESOLUTION)).astype(np.int64)
        classes += [(busy[seats].max(), cohort.ranks[seats]) for seats in alike_ranks([steps])]
    classes.sort(key=lambda pair: -pair[0])
    kept = classes if len(classes) <= most else [*classes[: most - 1], classes[-1]]
    return sorted((ranks for _, ranks in kept), key=lambda ranks: ranks[0])


def lanes_of(outcome: Outcome, whole_run: bool = False, most: int = 6) -> Lanes:
    """The steady step, or the whole run."""
    classes = rank_classes(outcome, most)
    table = tables.timeline(outcome, np.array([ranks[0] for ranks in classes]))
    start, end = 0.0, outcome.run.end
    if not whole_run:
        start, end = step_window(outcome.run, outcome.steady_step)
        table = table[(table["step"] == outcome.steady_step) & table["phase"].isin(STEP_PHASES)]
    phase = table["phase"].where(table["phase"].isin(STEP_PHASES), "other compute")
    table = table.assign(role=phase.where(table["kind"] == "compute", table["kind"]))
    streams = sorted(set(table["stream"]), key=lambda stream: (stream != COMPUTE, stream))
    lanes = [
        Lane(ranks, stream, table[(table["rank"] == ranks[0]) & (table["stream"] == stream)])
        for ranks in classes
        for stream in streams
    ]
    return Lanes(lanes, start, end, outcome.job.cluster.ranks - sum(map(len, classes)))


def joined(spans: pd.DataFrame) -> tuple[Durations, Durations]:
    """Starts and ends, with spans that touch made one, so that no seams show."""
    starts, ends = spans["start"].to_numpy(), spans["end"].to_numpy()
    apart = starts[1:] > ends[:-1] + 1e-9
    return starts[np.r_[True, apart]], ends[np.r_[apart, True]]
