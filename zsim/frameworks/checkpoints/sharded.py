"""Saves in which no state travels between ranks."""

import numpy as np

from zsim.frameworks.checkpoints.files import (
    Files,
    Saved,
    held_bytes,
    saved_weights,
    under_every_name,
)
from zsim.frameworks.loop import TrainingLoop
from zsim.hardware.cluster import Counts
from zsim.model.tensors import elements_of
from zsim.partition.placement import Cut
from zsim.program.operations import Category, Copy

_WRITER_STREAM = "checkpoint writer"
_PLAN_BYTES = 8
# PyTorch's blog on asynchronous checkpoints measured 6.3 s for a 7B model. This is that stall
# if each rank stages an eighth of 12 bytes a parameter, which is assumed.
_PAGEABLE_BANDWIDTH = 1.6e9
_ON_PAGEABLE = (
    "The async stall is a rough figure: staging into new pageable memory is taken at 1.6 GB/s a "
    "rank, inferred from one published stall. Planning, and the steps that the writer slows, are "
    "not counted; checkpoint.stall takes a measured one."
)
_ON_PINNED = (
    "No measurement supports the async stall: it is a copy at PCIe's rate into pinned memory kept "
    "from an earlier save, and so a lower bound; checkpoint.stall takes a measured one."
)


def save_distributed(loop: TrainingLoop, saved: Saved) -> None:
    """A host copy of each tensor lives until its file closes."""
    out, layout, files = loop.out, loop.layout, saved.files
    agree(loop, "save plan")
    on_host = layout.job.cluster.device.unified_memory or layout.state_space == "host"
    size = _clones(loop) if on_host and layout.shards_parameters else files.total
    if on_host and not layout.shards_parameters:
        size = np.where(layout.job.cluster.device.unified_memory, 0, files.total - files.optimizer)
    held = out.allocate("host copies", Category.CHECKPOINT, size, "host")
    out.copy("copy to host", size, "pcie")
    out.copy("write", files.total, "storage", releases=(held,))


def save_async(loop: TrainingLoop, saved: Saved) -> Copy:
    """Training stops only to stage the rank's whole state, replicas included."""
    return _stage_and_write(loop, saved, held_bytes(loop.layouts), "pageable")


def save_async_own_files(loop: TrainingLoop, saved: Saved) -> Copy:
    """Megatron plans first, and stages only what the rank will write."""
    return _stage_and_write(loop, saved, saved.files.total, "pinned")


def _stage_and_write(loop: TrainingLoop, saved: Saved, staged: Counts, usual: str) -> Copy:
    out, remarks, stated = loop.out, loop.job.remarks, loop.job.settings.checkpoint.staging
    agree(loop, "save plan")
    held = out.allocate("staged state", Category.CHECKPOINT, staged, "host")
    if not stated:
        remarks.assumptions["checkpoint.staging"] = usual
    if (stated or usual) == "pageable":
        out.copy("copy to host", staged, "pcie", seconds=staged / _PAGEABLE_BANDWIDTH)
        remarks.notes.append(_ON_PAGEABLE)
    else:
        out.copy("copy to host", staged, "pcie")
        remarks.notes.append(_ON_PINNED)
    clones = out.allocate("clones of padded shards", Category.CHECKPOINT, _clones(loop), "host")
    written = saved.files.total
    return out.copy("write", written, "storage", stream=_WRITER_STREAM, releases=(held, clones))


def save_deepspeed(loop: TrainingLoop, saved: Saved) -> None:
    """torch.save takes one storage at a time to the host: here, one group's flat buffer."""
    layout, job, files = loop.layout, loop.job, saved.files
    agree(loop, "checkpoint tag")
    largest = np.max([layout.ownership.stored(g.trainable) for g in job.groups], axis=0)
    flat = max(elements_of(g.trainable) for g in job.groups) * job.precision.parameter_bytes
    moment = largest * job.precision.moment_bytes if layout.state_space == "device" else 0
    state, weights = np.where(files.optimizer > 0, moment, 0), np.where(files.weights > 0, flat, 0)
    _stream_out(loop, files, np.maximum(state, weights))


def save_alone(loop: TrainingLoop, saved: Saved) -> None:
    """One rank calls torch.save on what it holds, and no collective is involved."""
    largest = max(t.elements for t in loop.model.tensors) * loop.precision.moment_bytes
    _stream_out(loop, saved.files, np.where(saved.files.total > 0, largest, 0))


def _stream_out(loop: TrainingLoop, files: Files, at_a_time: Counts) -> None:
    out, copies = loop.out, not loop.job.cluster.device.unified_memory
    held = out.allocate("host copy of one tensor", Category.CHECKPOINT, at_a_time * copies, "host")
    out.copy("copy to host", files.total, "pcie")
    out.copy("write", files.total, "storage", releases=(held,))


def agree(loop: TrainingLoop, name: str) -> None:
    """All ranks meet."""
    loop.out.wait(loop.out.collective(name, "all_reduce", _PLAN_BYTES, loop.world))


def _clones(loop: TrainingLoop) -> Counts:
    """A shard that is only part of its padded storage is cloned for writing."""
    total = np.zeros(loop.job.cluster.ranks, dtype=np.int64)
    for layout in loop.layouts if loop.layout.shards_parameters else ():
        size = np.zeros(layout.ownership.ranks, dtype=np.int64)
        for tensor in under_every_name(saved_weights(layout)):
            if isinstance(cut := layout.ownership[tensor], Cut) and cut.padding and not cut.offset:
                last, elements = divmod(cut.elements, cut.chunk)
                size[last] += round(elements * layout.stored_width_of(tensor))
        total += layout.per_rank(size)
    return total
