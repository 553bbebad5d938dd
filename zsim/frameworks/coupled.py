"""Update rules that need a whole tensor, on a map that splits it."""

from collections import defaultdict

import numpy as np

from zsim.errors import ScenarioError
from zsim.frameworks.layout import Layout
from zsim.hardware.cluster import Durations
from zsim.model.compute import orthogonalization_seconds
from zsim.model.optimizers import ParameterGroup
from zsim.model.tensors import Tensors
from zsim.program.operations import Category, Effect
from zsim.program.writer import Writer

_DIRECTION_BYTES = 2  # Muon orthogonalizes in bf16.


def write_coupling(layout: Layout, out: Writer, group: ParameterGroup, prepare: Durations) -> None:
    """Everything before the final update of the group's split tensors."""
    split = tuple(filter(layout.ownership.is_split, group.tensors))
    if not split:
        return
    gather = layout.job.settings.optimizer.gather
    if group.rule.couples == "matrix" and gather == "none":
        raise ScenarioError(
            f"Muon needs whole matrices and the partition splits {split[0].name!r}; set this to "
            "all-gather or all-to-all, or use a whole-tensor partition such as balanced",
            "optimizer.gather",
        )
    out.compute("update direction", prepare, effect=Effect.PREPARE, tensors=split)
    if group.rule.couples == "norm":
        size, effect = 2 * 4 * len(split), Effect.TENSOR_NORMS
        out.wait(
            out.collective(
                "trust ratios", "all_reduce", size, layout.shard_group, effect=effect, tensors=split
            )
        )
    elif gather == "all-gather":
        _gather_on_every_owner(layout, out, split)
    else:
        _send_to_workers(layout, out, split)


def _gather_on_every_owner(layout: Layout, out: Writer, matrices: Tensors) -> None:
    """Each rank gathers the matrices it has a part of, one by one, and keeps its part."""
    ownership, device = layout.ownership, layout.job.cluster.device
    seconds = np.zeros(ownership.ranks)
    for matrix in matrices:
        seconds[ownership[matrix].pieces().rank] += orthogonalization_seconds(matrix, device)
    largest = ownership.largest(matrices, whole=True) * _DIRECTION_BYTES
    held = out.allocate("gathered matrix", Category.COMMUNICATION, largest)
    size = int(ownership.touched(matrices, whole=True).max()) * _DIRECTION_BYTES
    turns = int(ownership.touched(matrices).max())
    out.wait(
        out.collective(
            "matrices",
            "all_gather",
            size,
            layout.shard_group,
            effect=Effect.DIRECTION,
            tensors=matrices,
            turns=turns,
        )
    )
    out.compute(
        "orthogonalize", seconds, effect=Effect.ORTHOGONALIZE, tensors=matrices, releases=(held,)
    )


def _send_to_workers(layout: Layout, out: Writer, matrices: Tensors) -> None:
    """Matrices of one shape go in batches, one to each rank, and come back orthogonalized."""
    group = layout.shard_group
    by_shape = defaultdict(list)
    for matrix in matrices:
        by_shape[matrix.shape].append(matrix)
    for alike in by_shape.values():
        size = alike[0].elements * _DIRECTION_BYTES
        seconds = orthogonalization_seconds(alike[0], layout.job.cluster.device)
        for first in range(0, len(alike), group.size):
            batch = tuple(alike[first : first + group.size])
            layout.workers.update({matrix.name: rank for rank, matrix in enumerate(batch)})
            held = out.allocate("gathered matrix", Category.COMMUNICATION, 2 * size)
            out.wait(
                out.collective(
                    "matrices", "all_to_all", size, group, effect=Effect.DIRECTION, tensors=batch
                )
            )
            working = np.arange(group.size) < len(batch)
            out.compute(
                "orthogonalize", working * seconds, effect=Effect.ORTHOGONALIZE, tensors=batch
            )
            out.wait(
                out.collective(
                    "updates",
                    "all_to_all",
                    size,
                    group,
                    effect=Effect.RESULT,
                    tensors=batch,
                    releases=(held,),
                )
            )
