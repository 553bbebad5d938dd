"""Folds ranks whose timing must be the same into *cohorts*, which are each simulated once."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from zsim.hardware.cluster import Cluster
from zsim.mesh import Counts, RankGroup
from zsim.program.operations import Work


class Folding:
    """A folding says which cohort each rank is in, and which cohorts share a process group."""

    def __init__(self, cluster: Cluster, cohort_of_rank: Counts) -> None:
        self.cohort_of_rank = cohort_of_rank
        by_cohort = np.argsort(cohort_of_rank, kind="stable")
        self.ranks = np.split(by_cohort, np.cumsum(np.bincount(cohort_of_rank))[:-1])
        firsts = [ranks[0] for ranks in self.ranks]
        self.pipeline_ranks: list[int] = cluster.mesh.coordinates("pipeline")[firsts].tolist()
        self._peers: dict[tuple[RankGroup, int], tuple[int, ...]] = {}
        self._crosses: dict[tuple[RankGroup, int], bool] = {}

    def peers(self, group: RankGroup, cohort: int) -> tuple[int, ...]:
        """Return the cohorts in the group of any rank of `cohort`, itself included."""
        if found := self._peers.get((group, cohort)):
            return found
        members = group.members(int(self.ranks[cohort][0]))
        members = members[members < len(self.cohort_of_rank)]
        found = tuple(np.flatnonzero(np.bincount(self.cohort_of_rank[members])).tolist())
        self._peers |= {(group, peer): found for peer in found}
        return found

    def crosses_stages(self, group: RankGroup, cohort: int) -> bool:
        """Return whether the cohort's group spans several pipeline stages."""
        peers, stages = self.peers(group, cohort), self.pipeline_ranks
        if (key := (group, peers[0])) not in self._crosses:
            self._crosses[key] = len({stages[peer] for peer in peers}) > 1
        return self._crosses[key]


def fold_ranks(
    cluster: Cluster,
    masks: Iterable[NDArray[np.bool_]],
    groups: Collection[RankGroup],
    uneven: Iterable[Work],
) -> Counts:
    """Return each rank's cohort. Its ranks have the same speed, network, passes and peers.

    `uneven` is the work whose seconds differ by rank.
    """
    if cluster.jitter:
        return np.arange(cluster.ranks)
    cohorts = cluster.mesh.coordinates("pipeline")
    if cluster.stragglers:
        paces = np.ones(cluster.ranks)
        paces[list(cluster.stragglers)] = list(cluster.stragglers.values())
        cohorts = _refined(cohorts, _numbered(paces))
    if cluster.slow_nodes:
        cohorts = _refined(cohorts, _numbered(cluster.network_slowness))
        # A group that stays inside a slow node is not slowed, though it has the same cohorts.
        for group in groups:
            cohorts = _refined(cohorts, (cluster.slowest_nodes(group) >= 0).astype(np.int64))
    for mask in masks:
        cohorts = _refined(cohorts, mask.astype(np.int64))
    count = cluster.dims.pipeline
    if cohorts.max() + 1 == count:
        return cohorts
    loads = {replace(group, among=None): np.zeros_like(cohorts) for group in groups}
    vectors = {(op.together, np.asarray(op.seconds).tobytes()): op.seconds for op in uneven}
    for (group, _), seconds in vectors.items():
        tiling = replace(group, among=None)
        loads[tiling] = _refined(loads[tiling], _numbered(np.asarray(seconds)))
    while cohorts.max() + 1 > count:
        count = cohorts.max() + 1
        for group, load in loads.items():
            cohorts = _refined(cohorts, _line_ups(_refined(cohorts, load), group))
    return cohorts


def _line_ups(kinds: Counts, group: RankGroup) -> Counts:
    """Return for each rank a number that stands for the kinds of rank in its group.

    A group waits for its slowest rank, so neither their positions nor their numbers count.
    """
    tiles, width = group.tile_of(np.arange(len(kinds))), kinds.max() + 1
    tile, kind = np.divmod(np.unique(tiles * width + kinds), width)
    numbers: dict[bytes, int] = {}
    rows = np.split(kind, np.cumsum(np.bincount(tile))[:-1])
    return np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in rows])[tiles]


def _numbered(factors: NDArray[np.float64]) -> Counts:
    return np.unique(factors, return_inverse=True)[1]


def _refined(cohorts: Counts, by: Counts) -> Counts:
    """Split cohorts by `by`, and number them by their first rank."""
    _, first, split = np.unique(
        cohorts * (by.max() + 1) + by, return_index=True, return_inverse=True
    )
    return np.argsort(np.argsort(first))[split]
