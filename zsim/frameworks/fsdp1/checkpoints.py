"""FSDP1's state dicts. Saving or loading one gathers every flat parameter whole, in turn."""

from dataclasses import replace

import numpy as np

from zsim.checkpointing.files import (
    Saved,
    at_target,
    distributed_files,
    held_bytes,
    one_file,
    state_widths,
)
from zsim.checkpointing.formats import Format, Formats
from zsim.checkpointing.full_state import (
    broadcast_file,
    gather,
    read_file,
    save_full_dicts,
    weights_file_bytes,
)
from zsim.checkpointing.loading import NewMoments, load_chunks, reads_own_ranges
from zsim.checkpointing.saving import save_async, save_distributed
from zsim.mesh import Counts
from zsim.program.operations import Allocate, Category, Copy
from zsim.training.stage import Stage


def _save_full(stage: Stage, saved: Saved) -> None:
    state = int(saved.files.optimizer.sum())
    save_full_dicts(
        stage,
        saved,
        lambda: _gather_units(stage, saved.files.size - state),
        lambda: _gather_units(stage, state),
        usually_in_turns=False,
    )


def _reads_full(saved: Saved) -> Counts:
    """Return what is read: every rank loads the weights, and the target alone the state."""
    files = saved.files
    return files.optimizer + int((files.weights + files.frozen).sum())


def _load_full(stage: Stage, read: Counts) -> None:
    """Write a resume in which the target broadcasts the state that it has read."""
    out, job, weights = stage.out, stage.job, weights_file_bytes(stage)
    state, moments = int(read.max()) - weights, NewMoments(stage)
    held = read_file(stage, np.full(job.cluster.ranks, weights))
    _gather_units(stage, weights)
    out.copy("copy to device", weights, "pcie", releases=(held,))
    held = read_file(stage, at_target(job, state))
    moments.make()
    # All the moments of one of the optimizer's parameters arrive together.
    widths = state_widths(stage.layout)
    units = [(t,) for t in widths] if stage.job.options.use_orig_params else stage.buckets
    unit = max(round(sum(t.elements * widths.get(t, 0) for t in each)) for each in units)
    broadcast_file(stage, state, unit, len(widths), held)
    moments.settle()


def _save_sharded(stage: Stage, saved: Saved) -> None:
    stage.out.free(_cut_by_rows(stage, saved.files.size))
    save_distributed(stage, saved)


def _save_async(stage: Stage, saved: Saved) -> Copy:
    stage.out.free(_cut_by_rows(stage, saved.files.size))
    return save_async(stage, saved)


def _load_sharded(stage: Stage, read: Counts) -> None:
    held = _cut_by_rows(stage, int(held_bytes(stage.layouts)[0]) * stage.ownership.ranks)
    load_chunks(stage, read)
    stage.out.free(held)


def _cut_by_rows(stage: Stage, size: int) -> Allocate:
    """Allocate a sharded state dict, which copies the rank's state as rows of each tensor."""
    copy = held_bytes(stage.layouts) if stage.layout.shard_group.size > 1 else 0
    held = stage.out.allocate("state dict", Category.CHECKPOINT, copy)
    _gather_units(stage, size)
    return held


def _gather_units(stage: Stage, size: int) -> None:
    largest = max(stage.layout.stored_bytes(flat, stage.padded_elements) for flat in stage.buckets)
    gather(stage, stage.layout.shard_group, size, largest, len(stage.buckets))


_SHARDED = Format(
    "SHARDED_STATE_DICT", _save_sharded, distributed_files, reads_own_ranges, _load_sharded
)
FORMATS: Formats = {
    "consolidated": Format("FULL_STATE_DICT", _save_full, one_file, _reads_full, _load_full),
    "sharded": _SHARDED,
    "async": replace(_SHARDED, call="async SHARDED_STATE_DICT", save=_save_async),
}
