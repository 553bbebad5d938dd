"""Which ranks and which part of the run a chart or a file has room to show."""

from typing import NamedTuple

import numpy as np

from zsim.hardware.cluster import Cluster
from zsim.io.errors import nodes_named, rank_list, ranks_named
from zsim.mesh import Counts
from zsim.program.operations import STEP_PHASES, Work
from zsim.result.outcome import Outcome, compute_seconds
from zsim.result.timeline import alike_ranks, span_count

_RESOLUTION = 1e-3
"""Ranks are alike if their work differs by less than this share of the step."""
_NOTICEABLE_SHARE = 0.01
MOST_CLASSES = 16
MOST_SPANS = 60_000
"""With their waits and the memory counters, these make about 30 MB of trace.json."""


class RankSelection(NamedTuple):
    """These are the classes of alike ranks that a chart or a file has room for."""

    classes: list[Counts]
    """The busiest comes first."""
    left_out: list[int]

    @property
    def ranks(self) -> Counts:
        """Return the first rank of each class, which stands for the rest."""
        return np.array([ranks[0] for ranks in self.classes])

    @property
    def remark(self) -> str:
        """Say which ranks are not shown, if any."""
        if not self.left_out:
            return ""
        return (
            f"Not shown: {len(self.left_out):,} of the ranks ({rank_list(self.left_out, 3)}), "
            "none of them the busiest."
        )


def _rank_classes(outcome: Outcome) -> list[Counts]:
    """Return the sets of ranks whose steady steps look the same, the busiest first."""
    classes: list[tuple[float, Counts]] = []
    for step in outcome.cohort_steps:
        spans = step.spans
        busy = spans.seconds_by_rank(spans.where([isinstance(o, Work) for o in spans.operations]))
        grades = np.round((busy - busy.min()) / (outcome.step_time * _RESOLUTION))
        classes += [(busy[alike].max(), step.ranks[alike]) for alike in alike_ranks([grades])]
    return [ranks for _, ranks in sorted(classes, key=lambda c: (-round(c[0], 9), c[1][0]))]


def select_ranks(outcome: Outcome, most: int) -> RankSelection:
    """Select up to `most` classes: the busiest, a slow node's, other busy ones, the largest."""
    classes, seconds = _rank_classes(outcome), compute_seconds(outcome)
    usual = np.median(seconds) + _NOTICEABLE_SHARE * outcome.step_time
    busier = [index for index, ranks in enumerate(classes) if seconds[ranks[0]] > usual]
    slowness = outcome.job.cluster.network_slowness[[ranks[0] for ranks in classes]]
    slow = [int(slowness.argmax())] if slowness.max() > 1 else []
    # Of equally large classes, the busiest rank's neighbours are the likeliest to wait for it.
    by_size = sorted(
        range(len(classes)),
        key=lambda index: (-len(classes[index]), np.abs(classes[index] - classes[0][0]).min()),
    )
    kept = sorted([*dict.fromkeys([0, *slow, *busier[: most - 1], *by_size])][:most])
    left_out = [ranks for index, ranks in enumerate(classes) if index not in kept]
    return RankSelection(
        [classes[index] for index in kept],
        np.sort(np.concatenate(left_out)).tolist() if left_out else [],
    )


def faults_of(cluster: Cluster, ranks: Counts) -> str:
    """Say whether a class of ranks are stragglers or on slow nodes, and how slow."""
    faults = []
    if factor := cluster.stragglers.get(int(ranks[0])):
        faults.append(f"straggler{'s' if len(ranks) > 1 else ''}, {factor:g} x as slow")
    if (factor := float(cluster.network_slowness[ranks[0]])) > 1:
        nodes = nodes_named(np.unique(cluster.node_of_rank[ranks]).tolist(), 2)
        faults.append(f"{nodes}, network {factor:g} x as slow")
    return "; ".join(faults)


def class_name(outcome: Outcome, ranks: Counts) -> str:
    """Name a class of ranks, with its pipeline stage and whatever is slow about it."""
    name = ranks_named(ranks.tolist(), 2)
    stages = outcome.job.mesh.coordinates("pipeline")
    stage = f"stage {stages[ranks[0]]}" if stages.any() else ""
    return ": ".join(filter(None, (stage, name, faults_of(outcome.job.cluster, ranks))))


class Excerpt(NamedTuple):
    """This is the part of a run that trace.json, timeline.csv and collectives.csv hold."""

    selection: RankSelection
    steady_phases: tuple[str, ...] | None
    """Only these phases of the steady step are kept; None keeps the whole run."""
    remark: str
    """This tells the user what is left out, if anything."""

    @property
    def loses_something(self) -> bool:
        """Return whether more is left out than ranks that are like one that is kept."""
        return bool(self.selection.left_out or self.steady_phases)


def excerpt_of(outcome: Outcome) -> Excerpt:
    """Return the most that has room: the run, the steady step of fewer ranks, or its update."""

    def has_room(selection: RankSelection, phases: tuple[str, ...] | None) -> bool:
        return span_count(outcome, selection.ranks, phases) <= MOST_SPANS

    selection = select_ranks(outcome, MOST_CLASSES)
    if has_room(selection, None):
        return _excerpt(outcome, selection, None, "")
    step, fewer = f"step {outcome.steady_step}", selection
    while not (enough := has_room(fewer, STEP_PHASES)) and len(fewer.classes) > 1:
        fewer = select_ranks(outcome, len(fewer.classes) - 1)
    if enough:
        return _excerpt(outcome, fewer, STEP_PHASES, step)
    return _excerpt(outcome, fewer, ("update",), f"the update of {step}")


def _excerpt(
    outcome: Outcome, selection: RankSelection, phases: tuple[str, ...] | None, part: str
) -> Excerpt:
    shown, ranks, limits = len(selection.classes), outcome.job.cluster.ranks, []
    if part:
        limits.append(f"only {part}, to stay within {MOST_SPANS:,} spans")
    if shown < ranks:
        kinds = "some kinds" if selection.left_out else "each kind"
        limits.append(f"one rank of {kinds}: {shown} of {ranks:,}")
    remark = f"timeline.csv and trace.json hold {', and '.join(limits)}." if limits else ""
    calls = f"collectives.csv is rank 0's{f', in {part}' if part else ''}." if limits else ""
    return Excerpt(selection, phases, " ".join(filter(None, (remark, selection.remark, calls))))
