"""Saves in which no state travels between ranks."""

import numpy as np

from zsim.frameworks.checkpoints.files import (
    Saved,
    held_bytes,
    saved_frozen,
    saved_weights,
    under_every_name,
)
from zsim.frameworks.loop import TrainingLoop
from zsim.mesh import Counts
from zsim.partition.placement import Cut
from zsim.program.operations import Category, Copy, Size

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
    """Write the model's file and then the optimizer's, which go to the host storage by storage.

    From stage 2 on, every rank first copies the frozen weights that it holds to its host.
    """
    out, layout, job, files = loop.out, loop.layout, loop.job, saved.files
    agree(loop, "checkpoint tag")
    frozen, as_read = saved_frozen(layout), job.precision.weight_bytes
    fragments: Size = 0
    on_device = loop.parameter_space == "device" and not job.cluster.device.unified_memory
    if layout.stage > 1 and on_device:
        fragments = files.frozen if layout.shards_parameters else as_read(frozen)
    held = out.allocate("host copies of frozen weights", Category.CHECKPOINT, fragments, "host")
    out.copy("copy to host", fragments, "pcie")
    storages = (*(group.trainable for group in job.groups), *((t,) for t in frozen))
    largest = 0 if layout.shards_parameters else max(map(as_read, storages))
    model = files.weights + files.frozen
    _stream_out(loop, model, largest, np.maximum(model - fragments, 0))
    out.free(held)
    share = np.max([layout.ownership.stored(g.trainable) for g in job.groups], axis=0)
    moment = share * job.precision.moment_bytes if layout.state_space == "device" else 0
    _stream_out(loop, files.optimizer, moment, files.optimizer)


def save_alone(loop: TrainingLoop, saved: Saved) -> None:
    """One rank calls torch.save on what it holds, and no collective is involved."""
    largest = max(t.elements for t in loop.model.tensors) * loop.precision.moment_bytes
    _stream_out(loop, saved.files.total, largest, saved.files.total)


def _stream_out(loop: TrainingLoop, written: Counts, at_a_time: Size, copied: Counts) -> None:
    out, copies = loop.out, (written > 0) & (not loop.job.cluster.device.unified_memory)
    held = out.allocate("host copy of one tensor", Category.CHECKPOINT, at_a_time * copies, "host")
    out.copy("copy to host", copied, "pcie")
    out.copy("write", written, "storage", releases=(held,))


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
