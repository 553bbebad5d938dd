"""Where each element goes when state moves from one map to another."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from zsim.io.errors import ScenarioError
from zsim.mesh import Counts
from zsim.partition.placement import Placement, Ranges, Replicated, Strided, Whole


class Moves(NamedTuple):
    """The elements `start[i]:stop[i]:stride` go from `old_rank[i]` to `new_rank[i]`."""

    start: Counts
    stop: Counts
    stride: int
    old_rank: Counts
    new_rank: Counts

    @property
    def elements(self) -> Counts:
        """Return the number of elements in each move."""
        return -((self.start - self.stop) // self.stride)


class Box(NamedTuple):
    """A box is the slice `low:high` of an array of `shape` that lies at `offset` in a placement."""

    offset: int
    shape: tuple[int, ...]
    low: tuple[int, ...]
    high: tuple[int, ...]

    def before(self, places: Counts) -> Counts:
        """Return how many of the box's elements lie before each of these flat indices."""
        rest = np.clip(places - self.offset, 0, math.prod(self.shape))
        if not self.shape:
            return rest
        count, inside = 0 * rest, np.ones(len(rest), dtype=bool)
        sizes = [high - low for low, high in zip(self.low, self.high, strict=True)]
        for axis, (low, size) in enumerate(zip(self.low, sizes, strict=True)):
            index, rest = np.divmod(rest, math.prod(self.shape[axis + 1 :]))
            rows = np.where(inside, np.clip(index - low, 0, size), 0)
            count += rows * math.prod(sizes[axis + 1 :])
            inside &= (low <= index) & (index < low + size)
        return count


def within(placement: Placement, box: Box) -> Placement:
    """Return who owns the box's elements, flattened in their own order."""
    elements = math.prod(high - low for low, high in zip(box.low, box.high, strict=True))
    if elements == placement.elements:
        return placement
    if isinstance(placement, Whole | Replicated):
        return replace(placement, elements=elements)
    if isinstance(placement, Strided):
        if any(box.low[1:]) or box.high[1:] != box.shape[1:]:
            raise ScenarioError(
                "round-robin-scalar would have a move per row on another tensor degree; use slice",
                "sharding.partition",
            )
        start = box.offset + box.low[0] * math.prod(box.shape[1:])
        return Strided(elements, (placement.first + start) % placement.ranks, placement.ranks)
    pieces = placement.pieces()
    ranges = np.c_[box.before(pieces.start), box.before(pieces.stop), pieces.rank]
    return Ranges(elements, tuple(map(tuple, ranges[ranges[:, 0] < ranges[:, 1]].tolist())))


def moves_between(old: Placement, new: Placement) -> Moves:
    """Return the moves. Replicated state goes from its first holder to every new one."""
    edges = np.unique(np.r_[0, old.elements, _edges(old), _edges(new)])
    stride = math.lcm(*(p.ranks for p in (old, new) if isinstance(p, Strided)))
    counts = np.minimum(np.diff(edges), stride)
    residues = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    start, stop = np.repeat(edges[:-1], counts) + residues, np.repeat(edges[1:], counts)
    if not isinstance(new, Replicated):
        return Moves(start, stop, stride, _owner_at(old, start), _owner_at(new, start))
    holders = np.repeat(np.arange(new.ranks), len(start))
    start, stop = np.tile(start, new.ranks), np.tile(stop, new.ranks)
    return Moves(start, stop, stride, _owner_at(old, start), holders)


def chunks_between(
    old: tuple[Placement, Box], new: tuple[Placement, Box], saved: Box, ranks: int
) -> tuple[Counts, Counts]:
    """Return the elements of the old chunks that each new rank needs a part of, and the largest.

    `old` and `new` give one box in both placements. A chunk is an old rank's share of `saved`.
    """
    moves, owners = moves_between(within(*old), within(*new)), within(old[0], saved).pieces()
    sizes = np.bincount(owners.rank, owners.elements).astype(np.int64)
    reader, writer = np.unique(np.c_[moves.new_rank, moves.old_rank], axis=0).T
    total, largest = np.zeros((2, ranks), dtype=np.int64)
    np.add.at(total, reader, sizes[writer])
    np.maximum.at(largest, reader, sizes[writer])
    return total, largest


def _edges(placement: Placement) -> Counts:
    if isinstance(placement, Strided | Replicated | Whole):
        return np.arange(0)
    return placement.pieces().start


def _owner_at(placement: Placement, elements: Counts) -> Counts:
    if isinstance(placement, Strided):
        return (placement.first + elements) % placement.ranks
    if isinstance(placement, Replicated):
        return np.zeros_like(elements)
    pieces = placement.pieces()
    return pieces.rank[np.searchsorted(pieces.stop, elements, side="right")]
