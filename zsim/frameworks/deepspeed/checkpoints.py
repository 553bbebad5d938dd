"""DeepSpeed's `save_checkpoint`, which writes a file for each rank, and the ways to its weights."""

from collections.abc import Sequence

import numpy as np

from zsim.checkpointing.export import (
    all_weights,
    convert_offline,
    gather_before_saving,
    weights_to_save,
)
from zsim.checkpointing.files import (
    Files,
    Saved,
    at_target,
    own_state_bytes,
    saved_frozen,
    weight_bytes,
)
from zsim.checkpointing.formats import Format, Formats
from zsim.checkpointing.loading import load_files
from zsim.checkpointing.saving import barrier, save_through_host, torch_save
from zsim.job.layout import Layout
from zsim.job.moments import all_moment_bytes
from zsim.job.weights import scales_of
from zsim.mesh import Counts
from zsim.model.precision import FP32
from zsim.model.tensors import elements_of
from zsim.program.operations import Category, Size
from zsim.training.stage import Stage

_OUTPUT_SHARD = 5 * 10**9  # zero_to_fp32's max_shard_size.


def _files(layout: Layout) -> Files:
    """Return the files. Stage 3 writes no trainable weights, since it has their master copy.

    From stage 2 on, frozen weights are written as fragments: in stage 2, a second whole copy.
    """
    job, ownership = layout.job, layout.ownership
    first = np.arange(job.cluster.ranks) == 0
    state = layout.per_rank(layout.master_bytes() + all_moment_bytes(layout))
    frozen, as_read = saved_frozen(layout), job.precision.weight_bytes
    if layout.shards_parameters:
        shards = layout.per_rank(as_read(frozen, ownership.stored)) + scales_of(frozen)
        return Files(state, 0 * state, shards)
    weights = as_read(job.model.trainable, ownership.padded_elements)
    fragments = as_read(frozen) if layout.zero_stage == 2 else 0
    optimizer = state if layout.zero_stage else first * state[0]
    return Files(optimizer, first * weights, first * (weight_bytes(layout, frozen) + fragments))


def _save(stage: Stage, saved: Saved) -> None:
    """Write the model's file and then the optimizer's, which go to the host storage by storage.

    From stage 2 on, every rank first copies the frozen weights that it holds to its host.
    """
    out, layout, job, files = stage.out, stage.layout, stage.job, saved.files
    barrier(stage, "checkpoint tag")
    frozen, as_read = saved_frozen(layout), job.precision.weight_bytes
    fragments: Size = 0
    on_device = layout.parameter_space == "device" and not job.cluster.device.unified_memory
    if layout.zero_stage > 1 and on_device:
        fragments = files.frozen if layout.shards_parameters else as_read(frozen)
    held = out.allocate("host copies of frozen weights", Category.CHECKPOINT, fragments, "host")
    out.copy("copy to host", fragments, "pcie")
    storages = (*(group.trainable for group in job.groups), *((t,) for t in frozen))
    largest = 0 if layout.shards_parameters else max(map(as_read, storages))
    model = files.weights + files.frozen
    torch_save(stage, model, largest, np.maximum(model - fragments, 0))
    out.free(held)
    share = np.max([layout.ownership.stored(g.trainable) for g in job.groups], axis=0)
    moment = share * job.precision.moment_bytes if layout.state_space == "device" else 0
    torch_save(stage, files.optimizer, moment, files.optimizer)


def _reads(saved: Saved) -> Counts:
    """Return what each rank reads: its own file, and below stage 3 the model's too."""
    files, layout = saved.files, saved.layouts[0]
    if layout.shards_parameters:
        return files.total
    return layout.per_rank(own_state_bytes(layout) + (files.weights + files.frozen).sum())


def _other_slices(old: Sequence[Layout], new: Sequence[Layout]) -> str | None:
    if [each.ownership for each in old] == [each.ownership for each in new]:
        return None
    return "each file holds one rank's flat slices; convert it with ds_to_universal first"


def _gather_on_save(stage: Stage, saved: Saved) -> None:
    """Write Trainer's gather. Below stage 3, every rank clones the whole model to its host."""
    layout = stage.layout
    if layout.shards_parameters:
        gather_before_saving(stage, saved)
        return
    size = weight_bytes(layout, all_weights(layout))
    written = at_target(stage.job, weight_bytes(layout, weights_to_save(layout)))
    save_through_host(stage, "cloned weights", size, size, written)


def _zero_to_fp32(stage: Stage, _: Saved) -> None:
    """Write the script that merges the master copy. In stage 3 it holds one output file at most."""
    tensors = stage.model.tensors
    held = size = elements_of(tensors) * FP32
    if stage.layout.shards_parameters:
        held = min(size, max(_OUTPUT_SHARD, *(t.elements * FP32 for t in tensors)))
    convert_offline(stage, held, read=size, written=size)


FORMATS: Formats = {
    "sharded": Format(
        "save_checkpoint",
        _save,
        _files,
        _reads,
        load_files,
        obstacle=_other_slices,
        gather_on_save=_gather_on_save,
        merge=_zero_to_fp32,
    )
}
