"""What a mesh makes of a tensor: whose piece is which, and whose tokens reach it."""

from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from zsim.job.layout import Layout
from zsim.mesh import Counts, Mesh, RankGroup
from zsim.model.tensors import Tensor

Layouts = tuple[Layout, ...]
"""StageRanks by stage, the dense tensors' before the experts'."""


def by_stage(layouts: Layouts) -> list[Layouts]:
    return [tuple(own) for _, own in groupby(layouts, lambda layout: layout.pipeline_rank)]


def original(tensor: Tensor) -> Tensor:
    return tensor.copy_of or tensor


def cutting_axis(tensor: Tensor) -> str:
    return "expert_tensor" if tensor.is_expert else "tensor"


def layer_group(tensor: Tensor, mesh: Mesh) -> RankGroup:
    """The ranks that hold the whole tensor between them, and work on each other's tokens."""
    return mesh.group("expert_tensor", "expert") if tensor.is_expert else mesh.group("tensor")


def holders(tensor: Tensor, mesh: Mesh) -> RankGroup:
    """The ranks that hold the same piece for other tokens."""
    return mesh.group("expert_data") if tensor.is_expert else mesh.group("data", "context")


def is_first_copy(tensor: Tensor, mesh: Mesh, ranks: Counts) -> NDArray[np.bool_]:
    """Per rank: no earlier rank of its layer group has the same piece."""
    is_first = mesh.coordinates(cutting_axis(tensor))[ranks] == 0
    return np.asarray(is_first | (tensor.shard_dim is not None))


def elements_in_whole(tensor: Tensor, mesh: Mesh, ranks: Counts) -> Counts:
    """A row per rank: where its piece lies in the flattened tensor. Dimensions must divide."""
    whole = np.arange(np.prod(tensor.whole_shape, dtype=int)).reshape(tensor.whole_shape)
    first = np.ravel(whole[tuple(map(slice, tensor.shape))])
    strides = np.array(whole.strides) // whole.itemsize
    offsets = np.zeros_like(ranks)
    if tensor.is_expert:
        rows = tensor.whole_shape[0] // mesh.size("expert")
        offsets += mesh.coordinates("expert")[ranks] * rows * strides[0]
    if (cut := tensor.shard_dim) is not None:
        offsets += mesh.coordinates(cutting_axis(tensor))[ranks] * tensor.shape[cut] * strides[cut]
    return np.asarray(offsets[:, None] + first)
