"""Saves that rebuild whole tensors, one unit at a time, and keep them in host memory."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from zsim.checkpointing.files import (
    Count,
    Saved,
    at_each_target,
    piece_elements,
    state_bytes,
    weight_bytes,
)
from zsim.checkpointing.pieces import model_group, whole_elements
from zsim.checkpointing.sharded import save_distributed
from zsim.hardware.collectives import Shares
from zsim.job.layout import Layout
from zsim.mesh import Counts, RankGroup
from zsim.model.precision import FP32
from zsim.model.tensors import Tensor, Tensors
from zsim.program.operations import Category, Size
from zsim.training.stage import Stage

Weights = Callable[[Layout], Tensors]
_STATES = 3  # Megatron gathers the master copy and Adam's two moments, each in fp32.


def assemble(
    stage: Stage, layouts: Sequence[Layout], weights: Weights, unit: int, with_state: bool
) -> None:
    """Gather over the data axes, then over the axes that cut tensors, then from other stages."""

    def state(layout: Layout, count: Count) -> int:
        return state_bytes(layout, lambda t: 0 if t.copy_of else count(t)) if with_state else 0

    def size(layout: Layout, count: Count) -> int:
        return state(layout, count) + weight_bytes(layout, weights(layout), count)

    def if_cut(tensor: Tensor) -> int:
        return 0 if tensor.shape == tensor.whole_shape else whole_elements(tensor)

    for layout in stage.layouts:
        tensors = layout.job.model.tensors
        turns = len(tensors) if with_state else len(stage.model.modules)
        sharded = (size if layout.shards_parameters else state)(layout, piece_elements)
        even = 1.0 if layout.flats else layout.ownership.evenly_cut(tensors)
        gather(stage, layout.shard_group, sharded, unit, turns, even)
        gather(stage, model_group(layout), size(layout, if_cut), unit, turns)
    sent: Counter[int] = Counter()
    job, out = stage.job, stage.out
    target = int(job.mesh.coordinates("pipeline")[job.settings.checkpoint.target_rank])
    for layout in layouts:
        if layout.pipeline_rank != target and job.pipeline_rank in (target, layout.pipeline_rank):
            sent[layout.pipeline_rank] += size(layout, whole_elements)
    for sender, count in sent.items():
        if job.pipeline_rank == target:
            out.wait(out.recv("state", count, sender))
        else:
            out.wait(out.send("state", count, target))


def save_on_first_host(stage: Stage, saved: Saved) -> None:
    """Write Megatron's gather over gloo, in which nothing lands on a device."""
    _gather_buckets(stage, saved, at_each_target, device_copies=0)


def save_through_first_device(stage: Stage, saved: Saved) -> None:
    """Write Megatron's gather of each bucket, in fp32, on one device of each data group."""
    _gather_buckets(stage, saved, at_each_target, device_copies=1)


def save_on_every_host(stage: Stage, saved: Saved) -> None:
    """Write Megatron's all-gather of each bucket, after which every rank has its group's state.

    PyTorch all-gathers into a list through a flat tensor, so a device holds the bucket twice.
    """
    _gather_buckets(stage, saved, on_every_rank, device_copies=2)


def on_every_rank(layout: Layout, size: int) -> Counts:
    """Return `size` for each rank of the layout's pipeline rank, and 0 for the others."""
    return layout.per_rank(np.full(layout.ownership.ranks, size))


def buckets_by_buffer(stage: Stage, layout: Layout) -> list[list[int]]:
    """Return the padded elements of a layout's buckets, in a list for each chunk of the model."""
    own = [bucket for bucket in stage.buckets if stage.layout_of(bucket) is layout]
    chunks = (set(chunk.tensors) for chunk in stage.job.chunks)
    buffers = ([stage.padded_elements(b) for b in own if b[0] in chunk] for chunk in chunks)
    return [buckets for buckets in buffers if buckets]


def _gather_buckets(
    stage: Stage, saved: Saved, where: Callable[[Layout, int], Counts], device_copies: int
) -> None:
    if stage.layout.optimizer_sees != "flat pieces":  # Only the distributed optimizer gathers.
        save_distributed(stage, saved)
        return
    out, held = stage.out, []
    for layout in stage.layouts:
        group, gathers, last = layout.shard_group, where(layout, 1), 0
        for buckets in buckets_by_buffer(stage, layout):
            size = _STATES * FP32 * sum(buckets)
            held.append(out.allocate("gathered state", Category.CHECKPOINT, gathers * size, "host"))
            spare, last = _host_temporaries(last, buckets, group.size, gathers), buckets[-1]
            temporaries = out.allocate("gather temporaries", Category.CHECKPOINT, spare, "host")
            bucket = FP32 * max(buckets)
            unit = gathers * device_copies * bucket + bucket // group.size if device_copies else 0
            buffer = out.allocate("gather buffer", Category.CHECKPOINT, unit)
            turns = _STATES * len(buckets)
            out.wait(out.collective("state", "all_gather", size, group, calls=turns))
            moved = gathers * size if device_copies else size // group.size
            out.copy("copy to host", moved, "pcie", releases=(temporaries, buffer))
    # The writer pickles the gathered state, or clones each tensor that is a view of it.
    files = saved.files
    held.append(out.allocate("host copies", Category.CHECKPOINT, files.total, "host"))
    out.copy("copy to host", files.weights + files.frozen, "pcie")
    out.copy("write", files.total, "storage", releases=tuple(held))


def _host_temporaries(last: int, buckets: list[int], ranks: int, gathers: Counts) -> Counts:
    """Return the most that each rank holds beside the gathered state, after a bucket of `last`.

    Every rank lays out its slices of a bucket, at first beside the last bucket's. A rank that
    gathers also has what it received, that joined, and the previous join.
    """
    peaks = [_STATES * size // ranks + gathers * 3 * size for size in buckets]
    for old, new in pairwise([last, *buckets]):
        peaks.append(_STATES * (old + new) // ranks + gathers * 2 * old)
    return np.asarray(FP32 * np.max(peaks, axis=0))


def gather(
    stage: Stage, group: RankGroup, size: int, unit: Size, turns: int, even: float = 1.0
) -> None:
    """Gather `size` bytes in `turns`, through a device buffer of `unit` bytes.

    The `even` part of them comes equally from all ranks, and the rest from its owners.
    """
    out = stage.out
    if size and group.size > 1:
        held = (out.allocate("gather buffer", Category.CHECKPOINT, unit),)
        fields: dict[str, Any] = {"calls": turns, "shares": Shares(even), "releases": held}
        out.wait(out.collective("state", "all_gather", size, group, **fields))
