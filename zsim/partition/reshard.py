"""Where each element goes when state moves from one map to another."""

import math
from typing import NamedTuple

import numpy as np

from zsim.hardware.cluster import Counts
from zsim.partition.placement import Dealt, Placement, Replicated, Whole


class Moves(NamedTuple):
    """The elements `start[i]:stop[i]:stride` go from `old_rank[i]` to `new_rank[i]`."""

    start: Counts
    stop: Counts
    stride: int
    old_rank: Counts
    new_rank: Counts

    @property
    def elements(self) -> Counts:
        return -((self.start - self.stop) // self.stride)


def moves_between(old: Placement, new: Placement) -> Moves:
    """Replicated state is read from its first holder, and goes to each of its new ones."""
    edges = np.unique(np.r_[0, old.elements, _edges(old), _edges(new)])
    stride = math.lcm(*(p.ranks for p in (old, new) if isinstance(p, Dealt)))
    counts = np.minimum(np.diff(edges), stride)
    residues = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    start, stop = np.repeat(edges[:-1], counts) + residues, np.repeat(edges[1:], counts)
    if not isinstance(new, Replicated):
        return Moves(start, stop, stride, _owner_at(old, start), _owner_at(new, start))
    holders = np.repeat(np.arange(new.ranks), len(start))
    start, stop = np.tile(start, new.ranks), np.tile(stop, new.ranks)
    return Moves(start, stop, stride, _owner_at(old, start), holders)


def _edges(placement: Placement) -> Counts:
    if isinstance(placement, Dealt | Replicated | Whole):
        return np.arange(0)
    return placement.pieces().start


def _owner_at(placement: Placement, elements: Counts) -> Counts:
    if isinstance(placement, Dealt):
        return (placement.first + elements) % placement.ranks
    if isinstance(placement, Replicated):
        return np.zeros_like(elements)
    pieces = placement.pieces()
    return pieces.rank[np.searchsorted(pieces.stop, elements, side="right")]
