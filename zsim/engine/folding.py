"""Folds ranks whose timing must be the same into *cohorts*, which are each simulated once."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from zsim.hardware.cluster import Cluster
from zsim.mesh import Counts, RankGroup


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
    cluster: Cluster, masks: Iterable[NDArray[np.bool_]], groups: Collection[RankGroup]
) -> Counts:
    """Return each rank's cohort. Its ranks have the same speed, network, passes and peers."""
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
    tilings, count = {replace(group, among=None) for group in groups}, cluster.dims.pipeline
    while cohorts.max() + 1 > count:
        count = cohorts.max() + 1
        for group in tilings:
            cohorts = _refined(cohorts, _line_ups(cohorts, group))
    return cohorts


def _line_ups(cohorts: Counts, group: RankGroup) -> Counts:
    """Return for each rank a number that stands for the cohorts in its group, by position.

    Positions count, because the work of an owner depends on its position.
    """
    tiles = group.tile_of(np.arange(len(cohorts)))
    numbers: dict[bytes, int] = {}
    rows = np.split(cohorts[np.argsort(tiles, kind="stable")], np.cumsum(np.bincount(tiles))[:-1])
    return np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in rows])[tiles]


def _numbered(factors: NDArray[np.float64]) -> Counts:
    return np.unique(factors, return_inverse=True)[1]


def _refined(cohorts: Counts, by: Counts) -> Counts:
    """Split cohorts by `by`, and number them by their first rank."""
    _, first, split = np.unique(
        cohorts * (by.max() + 1) + by, return_index=True, return_inverse=True
    )
    return np.argsort(np.argsort(first))[split]
