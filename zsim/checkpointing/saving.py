"""Saves in which no state travels between ranks.

An asynchronous save's planning, and the steps that its writer slows, are not counted.
"""

import numpy as np

from zsim.checkpointing.files import Saved, held_bytes, saved_weights, under_every_name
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
    """Write a distributed checkpoint. A host copy of each tensor lives until its file closes."""
    layout, files = stage.layout, saved.files
    barrier(stage, "save plan")
    on_host = layout.job.cluster.device.unified_memory or layout.state_space == "host"
    size = _clones(stage) if on_host and layout.shards_parameters else files.total
    if on_host and not layout.shards_parameters:
        size = np.where(layout.job.cluster.device.unified_memory, 0, files.total - files.optimizer)
    save_through_host(stage, "host copies", size, size, files.total)


def save_async(stage: Stage, saved: Saved) -> Copy:
    """Write an `async_save`, which stalls only to copy the rank's whole state to the host."""
    return write_in_background(stage, saved, held_bytes(stage.layouts), "pageable")


def write_in_background(stage: Stage, saved: Saved, staged: Counts, usual: str) -> Copy:
    """Copy `staged` bytes to the host, by default to `usual` memory, and start to write them."""
    out, remarks, stated = stage.out, stage.job.remarks, stage.job.settings.checkpoint.staging
    barrier(stage, "save plan")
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


def save_alone(stage: Stage, saved: Saved) -> None:
    """Write a save in which one rank calls `torch.save` on what it holds, with no collective."""
    largest = max(t.elements for t in stage.model.tensors) * stage.precision.moment_bytes
    torch_save(stage, saved.files.total, largest, saved.files.total)


def torch_save(stage: Stage, written: Counts, at_a_time: Size, copied: Counts) -> None:
    """Write a `torch.save`, whose `copied` bytes pass through the host `at_a_time`."""
    copies = (written > 0) & (not stage.job.cluster.device.unified_memory)
    save_through_host(stage, "host copy of one tensor", at_a_time * copies, copied, written)


def save_through_host(stage: Stage, name: str, held: Size, copied: Size, written: Counts) -> None:
    """Write a copy to the host and then the write to storage, with `held` bytes on the host."""
    allocation = stage.out.allocate(name, Category.CHECKPOINT, held, "host")
    stage.out.copy("copy to host", copied, "pcie")
    stage.out.copy("write", written, "storage", releases=(allocation,))


def barrier(stage: Stage, name: str) -> None:
    """Write a small all-reduce at which all ranks wait for each other."""
    stage.out.wait(stage.out.collective(name, "all_reduce", _PLAN_BYTES, stage.job.cluster.world))


def _clones(stage: Stage) -> Counts:
    """Return the bytes of the shards that fill only part of their storage, and so are cloned."""
    total = np.zeros(stage.job.cluster.ranks, dtype=np.int64)
    for layout in stage.layouts if stage.layout.shards_parameters else ():
        size = np.zeros(layout.ownership.ranks, dtype=np.int64)
        for tensor in under_every_name(saved_weights(layout)):
            if isinstance(cut := layout.ownership[tensor], Cut) and cut.padding and not cut.offset:
                last, elements = divmod(cut.elements, cut.chunk)
                size[last] += round(elements * layout.stored_width_of(tensor))
        total += layout.per_rank(size)
    return total
