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
        return -((self.start - self.stop) // self.stride)


@dataclass(frozen=True, slots=True)
class Whole:
    elements: int
    rank: int

    def pieces(self) -> Pieces:
        return Pieces(np.array([0]), np.array([self.elements]), np.array([self.rank]))


@dataclass(frozen=True, slots=True)
class Cut:
    """The tensor lies at `offset` in a flat buffer, of which each rank takes `chunk` elements."""

    elements: int
    offset: int
    chunk: int
    padding: int = 0
    """Unused elements that follow it in the buffer."""

    def pieces(self) -> Pieces:
        if not self.elements:
            return Pieces(*np.zeros((3, 0), dtype=np.int64))
        last = (self.offset + self.elements - 1) // self.chunk
        ranks = np.arange(self.offset // self.chunk, last + 1)
        start = ranks * self.chunk - self.offset
        return Pieces(np.maximum(start, 0), np.minimum(start + self.chunk, self.elements), ranks)

    def with_padding(self) -> "Cut":
        return Cut(self.elements + self.padding, self.offset, self.chunk) if self.padding else self


@dataclass(frozen=True, slots=True)
class Dealt:
    """Element i belongs to rank (`first` + i) mod `ranks`."""

    elements: int
    first: int
    ranks: int

    def pieces(self) -> Pieces:
        start = np.arange(min(self.elements, self.ranks))
        stop = np.full_like(start, self.elements)
        return Pieces(start, stop, (self.first + start) % self.ranks, self.ranks)


@dataclass(frozen=True, slots=True)
class Ranges:
    """Any `(start, stop, rank)` ranges, ascending, that cover the tensor once."""

    elements: int
    ranges: tuple[tuple[int, int, int], ...]

    def pieces(self) -> Pieces:
        return Pieces(*np.array(self.ranges, dtype=np.int64).reshape(-1, 3).T)


@dataclass(frozen=True, slots=True)
class Replicated:
    """Every rank keeps and updates the whole tensor."""

    elements: int
    ranks: int

    def pieces(self) -> Pieces:
        ranks = np.arange(self.ranks)
        return Pieces(np.zeros_like(ranks), np.full_like(ranks, self.elements), ranks)


Placement = Whole | Cut | Dealt | Ranges | Replicated


def sole_owner(placement: Placement) -> int | None:
    """The rank of a tensor that plainly has one, found without arrays. Most of many tensors do."""
    if isinstance(placement, Whole):
        return placement.rank
    if isinstance(placement, Cut) and placement.elements:
        rank, start = divmod(placement.offset, placement.chunk)
        return rank if start + placement.elements <= placement.chunk else None
    return None
