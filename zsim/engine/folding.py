"""Folds ranks whose timing must be the same into cohorts, so that they can share a process."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from zsim.hardware.cluster import Cluster, Counts, RankGroup
from zsim.program.operations import Program


def cohort_of_rank(cluster: Cluster, program: Program, groups: Collection[RankGroup]) -> Counts:
    """Ranks are alike if they are equally fast, enter the same passages, and meet alike ranks."""
    if cluster.jitter:
        return np.arange(cluster.ranks)
    cohorts = np.zeros(cluster.ranks, dtype=np.int64)
    cohorts[list(cluster.stragglers)] = 1 + np.arange(len(cluster.stragglers))
    for passage in program:
        if passage.ranks is not None:
            cohorts = _refined(cohorts, passage.ranks.astype(np.int64))
    while cohorts.any():
        before = len(np.unique(cohorts))
        for group in groups:
            cohorts = _refined(cohorts, _company(cohorts, group))
        if len(np.unique(cohorts)) == before:
            break
    return _refined(cohorts, cohorts)


def parties(cohorts: Counts, group: RankGroup) -> dict[int, tuple[int, ...]]:
    """For each cohort, all the cohorts that it meets in `group`."""
    if not cohorts.any():
        return {0: (0,)}
    return {cohort: party for party in set(_members(cohorts, group).values()) for cohort in party}


def _members(cohorts: Counts, group: RankGroup) -> dict[int, tuple[int, ...]]:
    members = defaultdict(set)
    tiles = group.tile_of(np.arange(len(cohorts)))
    for tile, cohort in zip(tiles.tolist(), cohorts.tolist(), strict=True):
        members[tile].add(cohort)
    return {tile: tuple(sorted(found)) for tile, found in members.items()}


def _company(cohorts: Counts, group: RankGroup) -> Counts:
    """Per rank, a number that stands for the set of cohorts in its group."""
    numbers: dict[tuple[int, ...], int] = {}
    by_tile = {t: numbers.setdefault(p, len(numbers)) for t, p in _members(cohorts, group).items()}
    return np.array([by_tile[tile] for tile in group.tile_of(np.arange(len(cohorts))).tolist()])


def _refined(cohorts: Counts, by: Counts) -> Counts:
    """Split cohorts by `by`, and number them by their first rank."""
    _, first, split = np.unique(
        cohorts * (by.max() + 1) + by, return_index=True, return_inverse=True
    )
    return np.argsort(np.argsort(first))[split]
