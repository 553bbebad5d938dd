"""Ranks that can share a row or a lane."""

from collections.abc import Iterable

import numpy as np

from zsim.hardware.cluster import Counts


def alike_ranks(columns: Iterable[Counts]) -> list[Counts]:
    """The sets of ranks that agree in every column, ordered by first rank."""
    _, first, kind = np.unique(
        np.stack(list(columns), axis=1), axis=0, return_index=True, return_inverse=True
    )
    members = np.split(np.argsort(kind, kind="stable"), np.cumsum(np.bincount(kind))[:-1])
    return [members[index] for index in np.argsort(first)]
