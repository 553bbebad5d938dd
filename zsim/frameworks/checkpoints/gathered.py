"""Saves that rebuild whole tensors, one unit at a time, and keep them in host memory."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from zsim.frameworks.checkpoints.files import (
    Count,
    Saved,
    at_each_target,
    full_weights,
    piece_elements,
    saved_weights,
    state_bytes,
    weight_bytes,
)
from zsim.frameworks.checkpoints.pieces import model_group, whole_elements
from zsim.frameworks.layout import Layout
from zsim.frameworks.loop import TrainingLoop
from zsim.hardware.cluster import Counts
from zsim.mesh import RankGroup
from zsim.model.tensors import Tensor, Tensors
from zsim.program.operations import Category, Size

Weights = Callable[[Layout], Tensors]


def save_gathered(loop: TrainingLoop, saved: Saved) -> None:
    """The full state dict: every rank gathers each tensor, and the target alone keeps it."""
    largest = max(
        max(layout.ownership.padded_elements([t]), whole_elements(t))
        for layout in loop.layouts
        for t in layout.job.model.tensors
    )
    unit = largest * max(loop.layout.stored_width, loop.precision.moment_bytes)

    def weights(layout: Layout) -> Tensors:
        return full_weights(layout, saved_weights(layout))

    whole = loop.out.allocate("gathered state", Category.CHECKPOINT, saved.files.total, "host")
    assemble(loop, saved.layouts, weights, unit, with_state=True)
    loop.out.copy("copy to host", saved.files.total, "pcie")
    loop.out.copy("write", saved.files.total, "storage", releases=(whole,))


def assemble(
    loop: TrainingLoop, layouts: Sequence[Layout], weights: Weights, unit: int, with_state: bool
) -> None:
    """Gather over the data axes, then over the axes that cut tensors, then from other stages."""

    def state(layout: Layout, count: Count) -> int:
        return state_bytes(layout, lambda t: 0 if t.copy_of else count(t)) if with_state else 0

    def size(layout: Layout, count: Count) -> int:
        return state(layout, count) + weight_bytes(layout, weights(layout), count)

    def if_cut(tensor: Tensor) -> int:
        return 0 if tensor.shape == tensor.whole_shape else whole_elements(tensor)

    for layout in loop.layouts:
        tensors = layout.job.model.tensors
        turns = len(tensors) if with_state else len(loop.model.modules)
        sharded = (size if layout.shards_parameters else state)(layout, piece_elements)
        gather(loop, layout.shard_group, sharded, unit, turns)
        gather(loop, model_group(layout), size(layout, if_cut), unit, turns)
    sent: Counter[int] = Counter()
    job, out = loop.job, loop.out
    target = int(job.mesh.coordinates("pipeline")[job.settings.checkpoint.target_rank])
    for layout in layouts:
        if layout.pipeline_rank != target and job.pipeline_rank in (target, layout.pipeline_rank):
            sent[layout.pipeline_rank] += size(layout, whole_elements)
    for stage, count in sent.items():
        if job.pipeline_rank == target:
            out.wait(out.recv("state", count, stage))
        else:
            out.wait(out.send("state", count, target))


def save_on_first_host(loop: TrainingLoop, saved: Saved) -> None:
    """Megatron gathers over gloo, so nothing lands on a device."""
    _gather_buckets(loop, saved, at_each_target, through_device=False)


def save_through_first_device(loop: TrainingLoop, saved: Saved) -> None:
    """Megatron gathers each bucket in fp32 on one device of each data group."""
    _gather_buckets(loop, saved, at_each_target, through_device=True)


def save_on_every_host(loop: TrainingLoop, saved: Saved) -> None:
    """Megatron all-gathers each bucket in fp32, and every rank keeps its data group's state."""
    _gather_buckets(loop, saved, on_every_rank, through_device=True)


def on_every_rank(layout: Layout, size: int) -> Counts:
    return layout.per_rank(np.full(layout.ownership.ranks, size))


def _gather_buckets(
    loop: TrainingLoop, saved: Saved, where: Callable[[Layout, int], Counts], through_device: bool
) -> None:
    out = loop.out
    kept = np.sum([where(layout, state_bytes(layout)) for layout in loop.layouts], axis=0)
    whole = out.allocate("gathered state", Category.CHECKPOINT, kept, "host")
    for layout in loop.layouts:
        if buckets := [b for b in loop.buckets if loop.layout_of(b) is layout]:
            largest = max(map(loop.padded_elements, buckets)) * loop.precision.moment_bytes
            unit = where(layout, largest) if through_device else 0
            gather(loop, layout.shard_group, state_bytes(layout), unit, len(buckets))
    out.copy("copy to host", kept, "pcie")
    out.copy("write", saved.files.total, "storage", releases=(whole,))


def gather(loop: TrainingLoop, group: RankGroup, size: int, unit: Size, turns: int) -> None:
    """`size` bytes are gathered in `turns`, through a device buffer of `unit` bytes."""
    out = loop.out
    if size and group.size > 1:
        held = (out.allocate("gather buffer", Category.CHECKPOINT, unit),)
        out.wait(out.collective("state", "all_gather", size, group, turns=turns, releases=held))
