"""Whose terms a chain of sums over groups brings to a rank."""

from functools import lru_cache

import numpy as np

from zsim.mesh import Counts, Mesh, RankGroup

Groups = tuple[RankGroup, ...]


@lru_cache(maxsize=256)
def sums_exactly(mesh: Mesh, stage: int, groups: Groups, wanted: RankGroup) -> bool:
    """Whether they add up the members of `wanted`, each once."""
    return np.array_equal(
        np.sort(_terms(mesh, stage, groups)), wanted.members(int(mesh.ranks_of(stage)[0]))
    )


@lru_cache(maxsize=256)
def times_counted(mesh: Mesh, stage: int, groups: Groups, parts: Groups) -> tuple[int, int]:
    """The least and the most. A part is one combination of positions in the groups `parts`."""
    terms = _terms(mesh, stage, groups)
    sizes = [part.size for part in parts]
    numbers = np.ravel_multi_index([part.position_of(terms) for part in parts], sizes)
    counts = np.bincount(numbers, minlength=np.prod(sizes))
    return int(counts.min()), int(counts.max())


def _terms(mesh: Mesh, stage: int, groups: Groups) -> Counts:
    """Of the stage's first rank, with repeats. Groups tile the ranks, so the others fare alike."""
    terms = mesh.ranks_of(stage)[:1]
    for group in reversed(groups):
        terms = group.tiles(mesh.ranks)[group.tile_of(terms)].ravel()
    return terms
