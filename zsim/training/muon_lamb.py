"""Muon and LAMB need a whole tensor for its update, which a map or a mesh may divide."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from zsim.hardware.cluster import Durations
from zsim.hardware.collectives import EQUAL, Shares
from zsim.io.errors import ScenarioError
from zsim.job.layout import Layout, joined
from zsim.mesh import Counts, RankGroup
from zsim.model.optimizers import ParameterGroup, orthogonalization_seconds
from zsim.model.tensors import Tensor, Tensors
from zsim.program.operations import Category, Effect
from zsim.program.writer import Writer

_DIRECTION_BYTES = 2  # Muon orthogonalizes in bf16.
_SQUARES_BYTES = 2 * 4  # The norms of a tensor's weights and of its direction.
_ALONE = RankGroup(1)


def piece_group(layout: Layout, group: ParameterGroup, tensor: Tensor) -> RankGroup:
    """Return the ranks whose pieces of a tensor its rule needs. Muon takes experts one by one."""
    axes = (
        ["expert_tensor" if tensor.is_expert else "tensor"] if tensor.shard_dim is not None else []
    )
    if tensor.is_expert and (group.rule.couples == "norm" or len(tensor.shape) <= 2):
        axes.append("expert")
    return layout.job.mesh.group(*axes) if axes and group.rule.couples else _ALONE


def blockwise(layout: Layout) -> Tensors:
    """Return the pieces that Muon takes for whole matrices, as Megatron's default mode does."""
    return tuple(
        tensor
        for group in layout.job.groups
        for tensor in group.trainable
        if piece_group(layout, group, tensor) != joining_group(layout, group, tensor)
    )


def joining_group(layout: Layout, group: ParameterGroup, tensor: Tensor) -> RankGroup:
    """Return the `piece_group` if the pieces are brought together, and else the rank alone."""
    if group.rule.couples == "matrix" and layout.job.settings.optimizer.gather == "none":
        return _ALONE
    return piece_group(layout, group, tensor)


def is_coupled(layout: Layout, group: ParameterGroup, tensor: Tensor) -> bool:
    """Return whether the tensor's update needs data from other ranks."""
    return layout.ownership.is_split(tensor) or joining_group(layout, group, tensor).size > 1


def largest_matrix(layout: Layout, group: ParameterGroup, matrices: Tensors) -> Counts:
    """Return the elements of the largest matrix that each rank orthogonalizes."""
    by_ranks = _by_joining_group(layout, group, matrices).items()
    sizes = [layout.ownership.largest(some, whole=True) * ranks.size for ranks, some in by_ranks]
    return np.asarray(np.max(sizes, axis=0))


def write_coupling(layout: Layout, out: Writer, group: ParameterGroup, prepare: Durations) -> None:
    """Write the collectives and compute that precede the update of a group's divided tensors."""
    job, gather = layout.job, layout.job.settings.optimizer.gather
    split = tuple(filter(layout.ownership.is_split, group.tensors))
    if group.rule.couples == "matrix" and gather == "none":
        if split:
            raise ScenarioError(
                f"Muon needs whole matrices and the partition splits {split[0].name!r}; set this "
                "to all-gather or all-to-all, or use a whole-tensor partition such as balanced",
                "optimizer.gather",
            )
        if any(piece_group(layout, group, t).size > 1 for t in group.tensors):
            job.remarks.notes.append(
                "Muon orthogonalizes each rank's piece of a matrix by itself, so the update "
                "depends on the mesh. optimizer.gather joins the pieces first."
            )
            job.remarks.drop_repeats()  # Weighing a map writes the update again, after the run.
    if not (coupled := tuple(t for t in group.tensors if is_coupled(layout, group, t))):
        return
    out.compute("update direction", prepare, effect=Effect.PREPARE, tensors=coupled)
    if group.rule.couples == "norm":
        sums = [(layout.shard_group, split), *_by_joining_group(layout, group, coupled).items()]
        for ranks, some in sums:
            if some and ranks.size > 1:
                size = _SQUARES_BYTES * len(some)
                _call(out, "trust ratios", "all_reduce", size, ranks, Effect.TENSOR_NORMS, some)
    elif gather == "all-gather":
        _gather_on_every_owner(layout, out, group, coupled)
    else:
        _send_to_workers(layout, out, group, split)
        if unsplit := tuple(t for t in coupled if not layout.ownership.is_split(t)):
            _gather_on_every_owner(layout, out, group, unsplit)


def _by_joining_group(
    layout: Layout, group: ParameterGroup, tensors: Tensors
) -> dict[RankGroup, Tensors]:
    lists = defaultdict(list)
    for tensor in tensors:
        lists[joining_group(layout, group, tensor)].append(tensor)
    return {ranks: tuple(some) for ranks, some in lists.items()}


def _call(
    out: Writer,
    name: str,
    op: str,
    size: int,
    ranks: RankGroup,
    effect: Effect,
    tensors: Tensors,
    **fields: Any,
) -> None:
    out.wait(out.collective(name, op, size, ranks, effect=effect, tensors=tensors, **fields))


def _seconds(layout: Layout, matrix: Tensor) -> float:
    """Return the time to orthogonalize a matrix. Each rank with a piece of it does all of it."""
    return orthogonalization_seconds(joined(matrix), layout.job.cluster.device)


def _gather_on_every_owner(
    layout: Layout, out: Writer, group: ParameterGroup, matrices: Tensors
) -> None:
    """Each rank gathers the matrices it has a part of, one by one, and keeps its part."""
    ownership = layout.ownership

    def gather(
        name: str, ranks: RankGroup, effect: Effect, some: Tensors, pieces: int, shares: Shares
    ) -> None:
        if some and ranks.size > 1:
            size = int(ownership.touched(some, whole=True).max()) * pieces * _DIRECTION_BYTES
            turns = int(ownership.touched(some).max())
            _call(out, name, "all_gather", size, ranks, effect, some, calls=turns, shares=shares)

    seconds = np.zeros(ownership.ranks)
    for matrix in matrices:
        seconds[ownership[matrix].pieces().rank] += _seconds(layout, matrix)
    largest = largest_matrix(layout, group, matrices) * _DIRECTION_BYTES
    held = out.allocate("gathered matrix", Category.COMMUNICATION, largest)
    split = tuple(filter(ownership.is_split, matrices))
    gather(
        "matrices", layout.shard_group, Effect.DIRECTION, split, 1, _gather_shares(layout, split)
    )
    for ranks, some in _by_joining_group(layout, group, matrices).items():
        gather("pieces of matrices", ranks, Effect.PIECES, some, ranks.size, EQUAL)
    out.compute(
        "orthogonalize", seconds, effect=Effect.ORTHOGONALIZE, tensors=matrices, releases=(held,)
    )


def _gather_shares(layout: Layout, matrices: Tensors) -> Shares:
    """The rank that lacks most of the matrices that it touches sets the time."""
    touched = layout.ownership.touched(matrices, whole=True)
    size, lacking = int(touched.max()), int((touched - layout.ownership.stored(matrices)).max())
    return Shares(even=min(1.0, (size - lacking) * len(touched) / size)) if size else EQUAL


def _exchange(layout: Layout, batch: Tensors) -> tuple[int, Shares]:
    """Return the bytes and the shares of the all-to-all that brings each matrix to its worker.

    Beyond the least piece, a worker receives the rest of its matrix, and an owner sends the rest
    of all its pieces.
    """
    pieces = np.array([layout.ownership.stored([matrix]) for matrix in batch])
    least = int(pieces.min())
    rest = int(max((pieces - least).sum(axis=axis).max() for axis in (0, 1)))
    if not rest:
        return batch[0].elements * _DIRECTION_BYTES, EQUAL
    even = least * layout.ownership.ranks
    return (even + rest) * _DIRECTION_BYTES, Shares(even=even / (even + rest))


def _send_to_workers(layout: Layout, out: Writer, group: ParameterGroup, matrices: Tensors) -> None:
    """Matrices of one shape go in batches, one to each rank, and come back orthogonalized."""
    shard, by_shape = layout.shard_group, defaultdict(list)
    for matrix in matrices:
        by_shape[matrix.shape, matrix.shard_dim, joining_group(layout, group, matrix)].append(
            matrix
        )
    for (*_, ranks), alike in by_shape.items():
        size, seconds = alike[0].elements * _DIRECTION_BYTES, _seconds(layout, alike[0])
        for first in range(0, len(alike), shard.size):
            batch = tuple(alike[first : first + shard.size])
            layout.workers.update({matrix.name: rank for rank, matrix in enumerate(batch)})
            held = out.allocate("gathered matrix", Category.COMMUNICATION, (1 + ranks.size) * size)
            sent, shares = _exchange(layout, batch)
            exchange = partial(out.collective, op="all_to_all", size=sent, group=shard)
            fields: dict[str, Any] = {"tensors": batch, "shares": shares}
            out.wait(exchange("matrices", effect=Effect.DIRECTION, **fields))
            if ranks.size > 1:
                whole = size * ranks.size
                _call(out, "pieces of matrices", "all_gather", whole, ranks, Effect.PIECES, batch)
            working = np.arange(shard.size) < len(batch)
            out.compute(
                "orthogonalize", working * seconds, effect=Effect.ORTHOGONALIZE, tensors=batch
            )
            out.wait(exchange("updates", effect=Effect.RESULT, releases=(held,), **fields))
