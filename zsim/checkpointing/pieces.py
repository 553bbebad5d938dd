"""The piece of each whole tensor that a rank computes with under tensor and expert parallelism."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zsim.job.layout import Layout
from zsim.mesh import Counts, RankGroup
from zsim.model.tensors import Tensor, Tensors


class PieceHolders(NamedTuple):
    """These ranks of one layout hold equally large pieces, since a cut may be uneven."""

    layout: Layout
    ranks: Counts
    short: dict[Tensor, int]
    """The elements of each piece that is smaller than the one in the ownership map."""

    def elements(self, tensor: Tensor) -> int:
        """Return the elements of their piece of the tensor."""
        return self.short.get(tensor, tensor.elements)

    def owned(self, tensors: Iterable[Tensor]) -> Counts:
        """Return the elements of these pieces that each rank of the shard group owns."""
        tensors, ownership = tuple(tensors), self.layout.ownership
        total = ownership.owned(t for t in tensors if t not in self.short)
        for tensor in (t for t in tensors if self.short.get(t)):
            pieces = ownership[tensor].pieces()
            kept = pieces._replace(stop=np.minimum(pieces.stop, self.short[tensor])).elements
            np.add.at(total, pieces.rank, np.maximum(kept, 0))
        return total

    def spread(self, values: Counts, group: RankGroup) -> Counts:
        """Return a vector over `group` as one over all ranks, with zero for the other ranks."""
        sizes = np.zeros(self.layout.job.cluster.ranks, dtype=np.int64)
        sizes[self.ranks] = values[group.position_of(self.ranks)]
        return sizes


def whole_elements(tensor: Tensor) -> int:
    """Return the tensor's elements before tensor or expert parallelism cut it."""
    return math.prod(tensor.whole_shape)


def model_group(layout: Layout) -> RankGroup:
    """Return the ranks that have one piece each of the layout's tensors."""
    axes = ("expert_tensor", "expert") if layout.of_experts else ("tensor",)
    return layout.job.mesh.group(*axes)


def first_ranks(layout: Layout) -> Counts:
    """Return the first rank of each of the layout's data groups."""
    return model_group(layout).members(int(layout.job.mesh.ranks_of(layout.pipeline_rank)[0]))


def corners(layout: Layout, tensor: Tensor, shape: tuple[int, ...], ranks: Counts) -> Counts:
    """Return a row for each rank: the index in the whole `tensor` at which its block starts."""
    mesh, index = layout.job.mesh, np.zeros((len(ranks), len(shape)), dtype=np.int64)
    axis = "expert_tensor" if tensor.is_expert else "tensor"
    if tensor.is_expert:
        index[:, 0] = mesh.group("expert").position_of(ranks)
    if tensor.shard_dim is not None:
        place = mesh.group(axis).position_of(ranks)
        index[:, tensor.shard_dim] = index[:, tensor.shard_dim] * mesh.size(axis) + place
    return index * np.array(shape, dtype=np.int64)


def is_replica(layout: Layout, tensor: Tensor, ranks: Counts) -> NDArray[np.bool_]:
    """Return for each rank whether the first of its tensor group holds the same piece."""
    group = layout.job.mesh.group("expert_tensor" if tensor.is_expert else "tensor")
    return np.asarray((group.position_of(ranks) > 0) & (tensor.shard_dim is None))


def holders_of(layout: Layout, once: bool) -> list[PieceHolders]:
    """Return the layout's ranks, grouped by the sizes of their pieces.

    With `once`, a tensor that is replicated over the tensor axis counts only on its first rank.
    """
    mesh, firsts = layout.job.mesh, first_ranks(layout)
    ranks = mesh.ranks_of(layout.pipeline_rank)
    if len(firsts) == 1:
        return [PieceHolders(layout, ranks, {})]
    kinds = _by_geometry(layout.job.model.tensors)
    sizes = np.zeros((len(firsts), len(kinds)), dtype=np.int64)
    for column, (tensor, *_) in enumerate(kinds):
        left = np.array(tensor.whole_shape) - corners(layout, tensor, tensor.shape, firsts)
        sizes[:, column] = np.clip(left, 0, tensor.shape).prod(axis=1)
        if once:
            sizes[is_replica(layout, tensor, firsts), column] = 0
    positions = defaultdict(list)
    for position, row in enumerate(sizes.tolist()):
        positions[tuple(row)].append(position)
    rank_positions = model_group(layout).position_of(ranks)
    return [
        PieceHolders(
            layout,
            ranks[np.isin(rank_positions, alike)],
            {t: n for kind, n in zip(kinds, row, strict=True) for t in kind if n < t.elements},
        )
        for row, alike in positions.items()
    ]


def _by_geometry(tensors: Tensors) -> list[list[Tensor]]:
    kinds = defaultdict(list)
    for t in tensors:
        kinds[t.shape, t.whole_shape, t.shard_dim, t.is_expert].append(t)
    return list(kinds.values())
