"""The mesh and the ownership map decide which rank holds and owns each element of a tensor."""

from collections import defaultdict
from functools import cache
from itertools import groupby

import numpy as np

from zsim.job.layout import Layout
from zsim.mesh import Counts, Mesh, RankGroup
from zsim.model.tensors import Tensor
from zsim.program.operations import Collective
from zsim.verification.problem import FlatTensors, Indices, ToyProblem
from zsim.verification.update_rules import Mask, Values

Layouts = tuple[Layout, ...]
"""A job's layouts go stage by stage, the dense tensors' before the experts'."""


class StageRanks(FlatTensors):
    """These are the ranks of one pipeline stage, with what each holds and owns.

    Arrays here and in its users have a row per rank, and a column per element of a rank's local
    tensors. NaN marks what a rank does not hold.
    """

    def __init__(self, problem: ToyProblem, layouts: Layouts) -> None:
        self.layouts, self.job = layouts, layouts[0].job
        self.layout_of = {t: layout for layout in layouts for t in layout.job.model.tensors}
        super().__init__(tuple(self.layout_of))
        self.trainable = tuple(t for t in self.spans if t.trainable)
        mesh = self.job.mesh
        self.ids = ranks = mesh.ranks_of(self.job.pipeline_rank)
        self.members = cache(self._members)
        shape = len(ranks), self.size
        self.global_index = np.zeros(shape, dtype=np.intp)
        """This gives each element's index in the whole model's vector."""
        self.is_first, self.is_canonical, self.owned = np.zeros((3, *shape), dtype=bool)
        """These mark the first copy in a layer group, the first in the model, and owned state."""
        sources = defaultdict(list)
        for tensor, span in self.spans.items():
            start = problem.named[original(tensor).name].start
            self.global_index[:, span] = start + _indices_in_whole(tensor, mesh, ranks)
            self.is_first[:, span] = _is_first_copy(tensor, mesh, ranks)[:, None]
            self.is_canonical[:, span] = self.is_first[:, span] & (not tensor.copy_of)
            self.owned[:, span] = self._owned(tensor)
            alone = tensor.partial_gradient
            sources[RankGroup(1) if alone else layer_group(tensor, mesh)].append(tensor)
        self.sources = {group: self.indices(tuple(own)) for group, own in sources.items()}
        """A layer's own collectives bring each of these groups' tokens into these gradients."""

    def positions(self, group: RankGroup) -> Counts:
        """Return each rank's position in its group."""
        return group.position_of(self.ids)

    def carried(self, collective: Collective) -> Indices:
        """Return the indices of the elements that a collective carries."""
        indices = self.indices(collective.tensors)
        if collective.owners is None or not collective.tensors:
            return indices
        shard = self.layout_of[collective.tensors[0]].shard_group
        rows = np.isin(self.positions(shard), collective.owners)
        return indices[self.owned[:, indices][rows].any(axis=0)]

    def sum(self, values: Values, group: RankGroup) -> Values:
        """Return, for each rank, the sum over its group's members in this stage."""
        tiles, tile_of = self.members(group)
        total: Values = values[tiles].sum(axis=1)[tile_of]
        return total

    def from_owners(self, values: Values, indices: Indices, group: RankGroup) -> Values:
        """Return `values`, which lie at `indices`, with the owners' sent to the group."""
        owned = self.owned[:, indices]
        arrived = self.sum(owned * 1.0, group) > 0
        sent = self.sum(np.where(owned, values, 0.0), group)
        return np.where(arrived & ~owned, sent, values)

    def _members(self, group: RankGroup) -> tuple[Indices, Indices]:
        """Return the rows of each group, and each row's group."""
        tiles, tile_of = np.unique(group.tile_of(self.ids), return_inverse=True)
        return np.argsort(tile_of, kind="stable").reshape(len(tiles), -1), tile_of

    def _owned(self, tensor: Tensor) -> Mask:
        layout = self.layout_of[tensor]
        owned = np.zeros((layout.ownership.ranks, tensor.elements), dtype=bool)
        if tensor in layout.ownership:
            starts, stops, owners, stride = layout.ownership[tensor].pieces()
            for start, stop, owner in zip(starts, stops, owners, strict=True):
                owned[owner, start:stop:stride] = True
        return owned[self.positions(layout.shard_group)]


def by_stage(layouts: Layouts) -> list[Layouts]:
    """Return the layouts of each pipeline stage."""
    return [tuple(own) for _, own in groupby(layouts, lambda layout: layout.pipeline_rank)]


def original(tensor: Tensor) -> Tensor:
    """Return the tensor itself, or the one that it is a tied copy of."""
    return tensor.copy_of or tensor


def tensor_axis(tensor: Tensor) -> str:
    """Return the mesh axis along which tensor parallelism shards this tensor."""
    return "expert_tensor" if tensor.is_expert else "tensor"


def layer_group(tensor: Tensor, mesh: Mesh) -> RankGroup:
    """Return the ranks that hold the tensor between them, and work on each other's tokens."""
    return mesh.group("expert_tensor", "expert") if tensor.is_expert else mesh.group("tensor")


def _is_first_copy(tensor: Tensor, mesh: Mesh, ranks: Counts) -> Mask:
    """Return, for each rank, whether it is its layer group's first to hold its piece."""
    is_first = mesh.coordinates(tensor_axis(tensor))[ranks] == 0
    return np.asarray(is_first | (tensor.shard_dim is not None))


def _indices_in_whole(tensor: Tensor, mesh: Mesh, ranks: Counts) -> Counts:
    """Return each rank's indices into the flattened whole tensor. Dimensions must divide."""
    whole = np.arange(np.prod(tensor.whole_shape, dtype=int)).reshape(tensor.whole_shape)
    first = np.ravel(whole[tuple(map(slice, tensor.shape))])
    strides = np.array(whole.strides) // whole.itemsize
    offsets = np.zeros_like(ranks)
    if tensor.is_expert:
        rows = tensor.whole_shape[0] // mesh.size("expert")
        offsets += mesh.coordinates("expert")[ranks] * rows * strides[0]
    if (cut := tensor.shard_dim) is not None:
        offsets += mesh.coordinates(tensor_axis(tensor))[ranks] * tensor.shape[cut] * strides[cut]
    return np.asarray(offsets[:, None] + first)
