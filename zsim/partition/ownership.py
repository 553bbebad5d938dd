"""The ownership map: the one value that memory, traffic, checkpoints and verification read."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from zsim.mesh import Counts
from zsim.model.tensors import Tensor, Tensors
from zsim.partition.placement import Cut, Placement, Replicated, sole_owner


@dataclass(frozen=True)
class OwnershipMap:
    """A map gives each element an owner in the shard group, by its tensor's canonical name.

    A tensor that is absent has no owner: it is frozen, and every rank keeps it as it is.
    """

    ranks: int
    placements: Mapping[str, Placement]
    """They are in the order in which the strategy placed them."""

    def __getitem__(self, tensor: Tensor) -> Placement:
        return self.placements[tensor.name]

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.name in self.placements

    def owned(self, tensors: Iterable[Tensor]) -> Counts:
        """Return each rank's elements of `tensors`, without padding."""
        if (key := tuple(tensors)) not in self._owned:
            self._owned[key] = _per_rank(self._placements(key), self.ranks)
        return self._owned[key].copy()

    def stored(self, tensors: Iterable[Tensor]) -> Counts:
        """Return each rank's elements of `tensors`, with padding."""
        return _padded_per_rank(tuple(self._placements(tensors)), self.ranks).copy()

    def by_owner(self, tensors: Iterable[Tensor]) -> dict[int, Tensors]:
        """Return the tensors of which each rank owns some elements, in the order of the ranks."""
        lists: defaultdict[int, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            if tensor.elements and tensor in self:
                rank = sole_owner(self[tensor])
                for owner in set(self[tensor].pieces().rank.tolist()) if rank is None else (rank,):
                    lists[owner].append(tensor)
        return {owner: tuple(lists[owner]) for owner in sorted(lists)}

    def touched(self, tensors: Iterable[Tensor], whole: bool = False) -> Counts:
        """Return how many `tensors` each rank owns a part of, or with `whole` their elements."""
        total = np.zeros(self.ranks, dtype=np.int64)
        for placement, copies in Counter(self._placements(tensors)).items():
            rank = sole_owner(placement)
            total[placement.pieces().rank if rank is None else rank] += copies * (
                placement.elements if whole else 1
            )
        return total

    def largest(self, tensors: Iterable[Tensor], whole: bool = False) -> Counts:
        """Return each rank's largest piece, or with `whole` the largest tensor that it touches."""
        best = np.zeros(self.ranks, dtype=np.int64)
        for placement in set(self._placements(tensors)):
            if (rank := sole_owner(placement)) is not None:
                best[rank] = max(best[rank], placement.elements)
            else:
                pieces = placement.pieces()
                np.maximum.at(best, pieces.rank, placement.elements if whole else pieces.elements)
        return best

    def padded_elements(self, tensors: Iterable[Tensor]) -> int:
        """Return the size of a buffer that holds `tensors` with their padding."""
        placements = self._placements(tensors)
        return sum(p.elements + (p.padding if isinstance(p, Cut) else 0) for p in placements)

    def evenly_cut(self, tensors: Iterable[Tensor]) -> float:
        """Return the part of these tensors that all ranks share equally, tensor by tensor."""
        even = total = 0
        for placement, copies in Counter(self._placements(tensors)).items():
            padded = _with_padding(placement)
            total += copies * padded.elements
            if len(padded.pieces().rank) >= self.ranks:
                even += copies * self.ranks * int(_per_rank([padded], self.ranks).min())
        return min(1.0, even / total) if total else 1.0

    def is_split(self, tensor: Tensor) -> bool:
        """Return whether different ranks own different parts of the tensor."""
        if isinstance(placement := self[tensor], Replicated) or sole_owner(placement) is not None:
            return False
        ranks = placement.pieces().rank
        return bool((ranks != ranks[:1]).any())

    @cached_property
    def _owned(self) -> dict[tuple[Tensor, ...], Counts]:
        """Return the cache of `owned`. Updates and saves ask about the same tensors many times."""
        return {}

    def _placements(self, tensors: Iterable[Tensor]) -> list[Placement]:
        return [self.placements[t.name] for t in tensors if t.name in self.placements]


def _with_padding(p: Placement) -> Placement:
    return Cut(p.elements + p.padding, p.offset, p.chunk) if isinstance(p, Cut) and p.padding else p


@lru_cache(maxsize=16)  # Equal blocks have equal placements, and so do their buckets.
def _padded_per_rank(placements: tuple[Placement, ...], ranks: int) -> Counts:
    return _per_rank(map(_with_padding, placements), ranks)


def _per_rank(placements: Iterable[Placement], ranks: int) -> Counts:
    total = np.zeros(ranks, dtype=np.int64)
    for placement, copies in Counter(placements).items():
        if (rank := sole_owner(placement)) is not None:
            total[rank] += copies * placement.elements
        else:
            pieces = placement.pieces()
            np.add.at(total, pieces.rank, copies * pieces.elements)
    return total
