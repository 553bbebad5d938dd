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
        return len({self.pipeline_ranks[peer] for peer in self.peers(group, cohort)}) > 1


def fold_ranks(
    cluster: Cluster, masks: Iterable[NDArray[np.bool_]], groups: Collection[RankGroup]
) -> Counts:
    """Return each rank's cohort. Its ranks have the same speed, passes and cohorts as peers."""
    if cluster.jitter:
        return np.arange(cluster.ranks)
    cohorts = cluster.mesh.coordinates("pipeline")
    if cluster.stragglers:
        slow = np.zeros(cluster.ranks, dtype=np.int64)
        slow[list(cluster.stragglers)] = 1 + np.arange(len(cluster.stragglers))
        cohorts = _refined(cohorts, slow)
    for mask in masks:
        cohorts = _refined(cohorts, mask.astype(np.int64))
    tilings, count = {replace(group, among=None) for group in groups}, cluster.dims.pipeline
    while cohorts.max() + 1 > count:
        count = cohorts.max() + 1
        for group in tilings:
            cohorts = _refined(cohorts, _peer_sets(cohorts, group))
    return cohorts


def _peer_sets(cohorts: Counts, group: RankGroup) -> Counts:
    """Return for each rank a number that stands for the set of cohorts in its group."""
    tiles, width = group.tile_of(np.arange(len(cohorts))), cohorts.max() + 1
    tile, cohort = np.divmod(np.unique(tiles * width + cohorts), width)
    numbers: dict[bytes, int] = {}
    sets = np.split(cohort, np.flatnonzero(np.diff(tile)) + 1)
    return np.array([numbers.setdefault(found.tobytes(), len(numbers)) for found in sets])[tiles]


def _refined(cohorts: Counts, by: Counts) -> Counts:
    """Split cohorts by `by`, and number them by their first rank."""
    _, first, split = np.unique(
        cohorts * (by.max() + 1) + by, return_index=True, return_inverse=True
    )
    return np.argsort(np.argsort(first))[split]
