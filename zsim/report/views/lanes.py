"""The lanes of a timeline: for each class of alike ranks, its compute and each communicator."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from zsim.io.errors import rank_list, ranks_named
from zsim.mesh import Counts
from zsim.program.operations import COMPUTE, STEP_PHASES
from zsim.result import tables
from zsim.result.alike import rank_classes
from zsim.result.outcome import Outcome, compute_seconds

_NOTICEABLE = 0.01
"""Of the step."""
TOUCHING = 1e-9
"""Seconds: spans nearer than this have no gap between them."""


class Sample(NamedTuple):
    """The classes of alike ranks that a picture has room for. The first rank stands for each."""

    classes: list[Counts]
    """The busiest first."""
    left_out: list[int]

    @property
    def ranks(self) -> Counts:
        return np.array([ranks[0] for ranks in self.classes])

    @property
    def remark(self) -> str:
        if not self.left_out:
            return ""
        return (
            f"Not shown: {len(self.left_out):,} of the ranks ({rank_list(self.left_out, 3)}), "
            "none of them the busiest."
        )


class Lane(NamedTuple):
    name: str
    spans: pd.DataFrame
    """Rows of the timeline table, in order. Those of different streams may overlap."""


def sample_of(outcome: Outcome, most: int) -> Sample:
    """The ranks that work longer than most do, and then as many others as there is room for."""
    classes, seconds = rank_classes(outcome), compute_seconds(outcome)
    usual = np.median(seconds) + _NOTICEABLE * outcome.step_time
    busier = [index for index, ranks in enumerate(classes) if seconds[ranks[0]] > usual]
    # Of equally large classes, the busiest rank's neighbours are the likeliest to wait for it.
    by_size = sorted(
        range(len(classes)),
        key=lambda index: (-len(classes[index]), np.abs(classes[index] - classes[0][0]).min()),
    )
    kept = sorted([*dict.fromkeys([0, *busier[: most - 1], *by_size])][:most])
    left_out = [ranks for index, ranks in enumerate(classes) if index not in kept]
    return Sample(
        [classes[index] for index in kept],
        np.sort(np.concatenate(left_out)).tolist() if left_out else [],
    )


def class_name(outcome: Outcome, ranks: Counts) -> str:
    """Who they are, and for stragglers how slow."""
    name = ranks_named(ranks.tolist(), 2)
    if factor := outcome.job.cluster.stragglers.get(int(ranks[0])):
        return f"{name}: straggler, {factor:g} x as slow"
    stages = outcome.job.mesh.coordinates("pipeline")
    return f"stage {stages[ranks[0]]}: {name}" if stages.any() else name


def steady_spans(
    outcome: Outcome, ranks: Sequence[int] | Counts, phases: Sequence[str] = STEP_PHASES
) -> pd.DataFrame:
    """The steady step's rows of the timeline table, timed from the step's start."""
    table = tables.timeline(outcome, np.asarray(ranks), phases)
    start, _ = outcome.steady_window
    return table.assign(
        start=table["start"] - start,
        end=table["end"] - start,
        seconds=table["end"] - table["start"],
    )


def lanes_of(spans: pd.DataFrame) -> list[Lane]:
    """One rank's spans: compute first, then each communicator, and copies by their link."""
    groups = spans["axis"].astype(str) + " x" + spans["group_size"].astype(str)
    names = groups.where(spans["axis"].notna(), spans["link"].fillna(COMPUTE))
    lanes = [Lane(str(name), own) for name, own in spans.groupby(names.to_numpy())]
    return sorted(lanes, key=lambda lane: lane.name != COMPUTE)
