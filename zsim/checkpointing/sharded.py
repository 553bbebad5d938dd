"""Saves in which no state travels between ranks."""

import numpy as np

from zsim.checkpointing.files import (
    Saved,
    held_bytes,
    saved_frozen,
    saved_weights,
    under_every_name,
)
from zsim.mesh import Counts
from zsim.partition.placement import Cut
from zsim.program.operations import Category, Copy, Size
from zsim.training.stage import Stage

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


def save_distributed(stage: Stage, saved: Saved) -> None:
    """A host copy of each tensor lives until its file closes."""
    out, layout, files = stage.out, stage.layout, saved.files
    agree(stage, "save plan")
    on_host = layout.job.cluster.device.unified_memory or layout.state_space == "host"
    size = _clones(stage) if on_host and layout.shards_parameters else files.total
    if on_host and not layout.shards_parameters:
        size = np.where(layout.job.cluster.device.unified_memory, 0, files.total - files.optimizer)
    held = out.allocate("host copies", Category.CHECKPOINT, size, "host")
    out.copy("copy to host", size, "pcie")
    out.copy("write", files.total, "storage", releases=(held,))


def save_async(stage: Stage, saved: Saved) -> Copy:
    """Training stops only to stage the rank's whole state, replicas included."""
    return _stage_and_write(stage, saved, held_bytes(stage.layouts), "pageable")


def save_async_own_files(stage: Stage, saved: Saved) -> Copy:
    """Megatron plans first, and stages only what the rank will write."""
    return _stage_and_write(stage, saved, saved.files.total, "pinned")


def _stage_and_write(stage: Stage, saved: Saved, staged: Counts, usual: str) -> Copy:
    out, remarks, stated = stage.out, stage.job.remarks, stage.job.settings.checkpoint.staging
    agree(stage, "save plan")
    held = out.allocate("staged state", Category.CHECKPOINT, staged, "host")
    if not stated:
        remarks.assumptions["checkpoint.staging"] = usual
    if (stated or usual) == "pageable":
        out.copy("copy to host", staged, "pcie", seconds=staged / _PAGEABLE_BANDWIDTH)
        remarks.notes.append(_ON_PAGEABLE)
    else:
        out.copy("copy to host", staged, "pcie")
        remarks.notes.append(_ON_PINNED)
    clones = out.allocate("clones of padded shards", Category.CHECKPOINT, _clones(stage), "host")
    written = saved.files.total
    return out.copy("write", written, "storage", stream=_WRITER_STREAM, releases=(held, clones))


def save_deepspeed(stage: Stage, saved: Saved) -> None:
    """Write the model's file and then the optimizer's, which go to the host storage by storage.

    From stage 2 on, every rank first copies the frozen weights that it holds to its host.
    """
    out, layout, job, files = stage.out, stage.layout, stage.job, saved.files
    agree(stage, "checkpoint tag")
    frozen, as_read = saved_frozen(layout), job.precision.weight_bytes
    fragments: Size = 0
    on_device = stage.layout.parameter_space == "device" and not job.cluster.device.unified_memory
    if layout.zero_stage > 1 and on_device:
        fragments = files.frozen if layout.shards_parameters else as_read(frozen)
    held = out.allocate("host copies of frozen weights", Category.CHECKPOINT, fragments, "host")
    out.copy("copy to host", fragments, "pcie")
    storages = (*(group.trainable for group in job.groups), *((t,) for t in frozen))
    largest = 0 if layout.shards_parameters else max(map(as_read, storages))
    model = files.weights + files.frozen
    _stream_out(stage, model, largest, np.maximum(model - fragments, 0))
    out.free(held)
    share = np.max([layout.ownership.stored(g.trainable) for g in job.groups], axis=0)
    moment = share * job.precision.moment_bytes if layout.state_space == "device" else 0
    _stream_out(stage, files.optimizer, moment, files.optimizer)


def save_alone(stage: Stage, saved: Saved) -> None:
    """One rank calls torch.save on what it holds, and no collective is involved."""
    largest = max(t.elements for t in stage.model.tensors) * stage.precision.moment_bytes
    _stream_out(stage, saved.files.total, largest, saved.files.total)


def _stream_out(stage: Stage, written: Counts, at_a_time: Size, copied: Counts) -> None:
    out, copies = stage.out, (written > 0) & (not stage.job.cluster.device.unified_memory)
    held = out.allocate("host copy of one tensor", Category.CHECKPOINT, at_a_time * copies, "host")
    out.copy("copy to host", copied, "pcie")
    out.copy("write", written, "storage", releases=(held,))


def agree(stage: Stage, name: str) -> None:
    """All ranks meet."""
    stage.out.wait(stage.out.collective(name, "all_reduce", _PLAN_BYTES, stage.job.cluster.world))


def _clones(stage: Stage) -> Counts:
    """A shard that is only part of its padded storage is cloned for writing."""
    total = np.zeros(stage.job.cluster.ranks, dtype=np.int64)
    for layout in stage.layouts if stage.layout.shards_parameters else ():
        size = np.zeros(layout.ownership.ranks, dtype=np.int64)
        for tensor in under_every_name(saved_weights(layout)):
            if isinstance(cut := layout.ownership[tensor], Cut) and cut.padding and not cut.offset:
                last, elements = divmod(cut.elements, cut.chunk)
                size[last] += round(elements * layout.stored_width_of(tensor))
        total += layout.per_rank(size)
    return total
