"""Saves in which no state travels between ranks."""

import numpy as np

from zsim.frameworks.checkpoints.files import Files, held_bytes, saved_weights, under_every_name
from zsim.frameworks.layout import Layout
from zsim.frameworks.loop import TrainingLoop
from zsim.hardware.cluster import Counts
from zsim.model.tensors import elements_of
from zsim.partition.placement import Cut
from zsim.program.operations import Category, Copy

_WRITER_STREAM = "checkpoint writer"
_PLAN_BYTES = 8


def save_distributed(loop: TrainingLoop, files: Files) -> None:
    """A host copy of each tensor lives until its file closes."""
    out, layout = loop.out, loop.layout
    _agree(loop, "save plan")
    on_host = layout.job.cluster.device.unified_memory or layout.state_space == "host"
    size = _clones(layout) if on_host and layout.shards_parameters else files.total
    if on_host and not layout.shards_parameters:
        size = (files.total - files.optimizer) * (not layout.job.cluster.device.unified_memory)
    held = out.allocate("host copies", Category.CHECKPOINT, size, "host")
    out.copy("copy to host", size, "pcie")
    out.copy("write", files.total, "storage", releases=(held,))


def save_async(loop: TrainingLoop, files: Files) -> Copy:
    """Training stops only to stage the rank's whole state, replicas included."""
    out, layout = loop.out, loop.layout
    _agree(loop, "save plan")
    staged = held_bytes(loop.layouts)
    held = out.allocate("staged state", Category.CHECKPOINT, staged, "host")
    out.copy("copy to host", staged, "pcie")
    clones = out.allocate("clones of padded shards", Category.CHECKPOINT, _clones(layout), "host")
    return out.copy("write", files.total, "storage", stream=_WRITER_STREAM, releases=(held, clones))


def save_deepspeed(loop: TrainingLoop, files: Files) -> None:
    """torch.save takes one storage at a time to the host: here, one group's flat buffer."""
    layout, job = loop.layout, loop.job
    _agree(loop, "checkpoint tag")
    largest = np.max([layout.ownership.stored(g.trainable) for g in job.groups], axis=0)
    flat = max(elements_of(g.trainable) for g in job.groups) * job.precision.parameter_bytes
    state = largest * job.precision.moment_bytes * (layout.state_space == "device")
    _stream_out(loop, files, np.maximum(state * (files.optimizer > 0), flat * (files.weights > 0)))


def save_alone(loop: TrainingLoop, files: Files) -> None:
    """One rank calls torch.save on what it holds, and no collective is involved."""
    largest = max(t.elements for t in loop.model.tensors) * loop.precision.moment_bytes
    _stream_out(loop, files, largest * (files.total > 0))


def _stream_out(loop: TrainingLoop, files: Files, at_a_time: Counts) -> None:
    out, copies = loop.out, not loop.job.cluster.device.unified_memory
    held = out.allocate("host copy of one tensor", Category.CHECKPOINT, at_a_time * copies, "host")
    out.copy("copy to host", files.total, "pcie")
    out.copy("write", files.total, "storage", releases=(held,))


def _agree(loop: TrainingLoop, name: str) -> None:
    loop.out.wait(loop.out.collective(name, "all_reduce", _PLAN_BYTES, loop.world))


def _clones(layout: Layout) -> Counts:
    """A shard that is only part of its padded storage is cloned for writing."""
    size = np.zeros(layout.ownership.ranks, dtype=np.int64)
    for tensor in under_every_name(saved_weights(layout)) if layout.shards_parameters else ():
        if isinstance(cut := layout.ownership[tensor], Cut) and cut.padding and not cut.offset:
            last, elements = divmod(cut.elements, cut.chunk)
            size[last] += round(elements * layout.stored_width_of(tensor))
    return size
