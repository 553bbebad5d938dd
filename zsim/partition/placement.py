"""Who owns the elements of one flattened tensor, in forms that stay small at any rank count."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zsim.mesh import Counts


class Pieces(NamedTuple):
    """Rank `rank[i]` owns the elements `start[i]:stop[i]:stride`."""

    start: Counts
    stop: Counts
    rank: Counts
    stride: int = 1

    @property
    def elements(self) -> Counts:
        """Return the number of elements in each piece."""
        return -((self.start - self.stop) // self.stride)


@dataclass(frozen=True, slots=True)
class Whole:
    """One rank owns the whole tensor."""

    elements: int
    rank: int

    def pieces(self) -> Pieces:
        """Return the tensor as a single piece."""
        return Pieces(np.array([0]), np.array([self.elements]), np.array([self.rank]))


@dataclass(frozen=True, slots=True)
class Cut:
    """The tensor lies at `offset` in a flat buffer, of which each rank takes `chunk` elements."""

    elements: int
    offset: int
    chunk: int
    padding: int = 0
    """So many unused elements follow it in the buffer."""

    def pieces(self) -> Pieces:
        """Return a piece for each rank whose chunk overlaps the tensor."""
        if not self.elements:
            return Pieces(*np.zeros((3, 0), dtype=np.int64))
        last = (self.offset + self.elements - 1) // self.chunk
        ranks = np.arange(self.offset // self.chunk, last + 1)
        start = ranks * self.chunk - self.offset
        return Pieces(np.maximum(start, 0), np.minimum(start + self.chunk, self.elements), ranks)


@dataclass(frozen=True, slots=True)
class Strided:
    """Element i belongs to rank (`first` + i) mod `ranks`."""

    elements: int
    first: int
    ranks: int

    def pieces(self) -> Pieces:
        """Return a strided piece for each rank that owns an element."""
        start = np.arange(min(self.elements, self.ranks))
        stop = np.full_like(start, self.elements)
        return Pieces(start, stop, (self.first + start) % self.ranks, self.ranks)


@dataclass(frozen=True, slots=True)
class Ranges:
    """The owners are given by ascending `(start, stop, rank)` ranges that cover the tensor once."""

    elements: int
    ranges: tuple[tuple[int, int, int], ...]

    def pieces(self) -> Pieces:
        """Return a piece for each range."""
        return Pieces(*np.array(self.ranges, dtype=np.int64).reshape(-1, 3).T)


@dataclass(frozen=True, slots=True)
class Replicated:
    """Every rank keeps and updates the whole tensor."""

    elements: int
    ranks: int

    def pieces(self) -> Pieces:
        """Return the whole tensor once for each rank."""
        ranks = np.arange(self.ranks)
        return Pieces(np.zeros_like(ranks), np.full_like(ranks, self.elements), ranks)


Placement = Whole | Cut | Strided | Ranges | Replicated


def sole_owner(placement: Placement) -> int | None:
    """Return the owner of a `Whole`, or of a `Cut` within one chunk, without building arrays."""
    if isinstance(placement, Whole):
        return placement.rank
    if isinstance(placement, Cut) and placement.elements:
        rank, start = divmod(placement.offset, placement.chunk)
        return rank if start + placement.elements <= placement.chunk else None
    return None
