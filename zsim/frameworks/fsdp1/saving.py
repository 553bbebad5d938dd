"""FSDP1's state dicts. Saving or loading one gathers every flat parameter whole, in turn."""

from dataclasses import replace

import numpy as np

from zsim.frameworks.checkpoints import files, one_file, resuming, sharded
from zsim.frameworks.checkpoints.files import Saved, at_target, held_bytes, state_widths
from zsim.frameworks.checkpoints.formats import Format, Formats
from zsim.frameworks.checkpoints.gathered import gather
from zsim.frameworks.loop import TrainingLoop
from zsim.mesh import Counts
from zsim.program.operations import Allocate, Category, Copy


def _save_full(loop: TrainingLoop, saved: Saved) -> None:
    state = int(saved.files.optimizer.sum())
    one_file.save_full_dicts(
        loop,
        saved,
        lambda: _gather_units(loop, saved.files.size - state),
        lambda: _gather_units(loop, state),
        usually_in_turns=False,
    )


def _load_full(loop: TrainingLoop, read: Counts) -> None:
    """Every rank reads the weights. The target alone reads the state, and broadcasts it."""
    out, job, weights = loop.out, loop.job, one_file.weights_file_bytes(loop)
    state, moments = int(read.max()) - weights, resuming.NewMoments(loop)
    held = one_file.read_file(loop, np.full(job.cluster.ranks, weights))
    _gather_units(loop, weights)
    out.copy("copy to device", weights, "pcie", releases=(held,))
    held = one_file.read_file(loop, at_target(job, state))
    moments.make()
    # All the moments of one of the optimizer's parameters arrive together.
    widths = state_widths(loop.layout)
    units = [(t,) for t in widths] if loop.options.use_orig_params else loop.buckets
    unit = max(round(sum(t.elements * widths.get(t, 0) for t in each)) for each in units)
    one_file.broadcast_file(loop, state, unit, len(widths), held)
    moments.settle()


def _save_sharded(loop: TrainingLoop, saved: Saved) -> None:
    loop.out.free(_cut_by_rows(loop, saved.files.size))
    sharded.save_distributed(loop, saved)


def _save_async(loop: TrainingLoop, saved: Saved) -> Copy:
    loop.out.free(_cut_by_rows(loop, saved.files.size))
    return sharded.save_async(loop, saved)


def _load_sharded(loop: TrainingLoop, read: Counts) -> None:
    held = _cut_by_rows(loop, int(held_bytes(loop.layouts)[0]) * loop.ownership.ranks)
    resuming.load_chunks(loop, read)
    loop.out.free(held)


def _cut_by_rows(loop: TrainingLoop, size: int) -> Allocate:
    """A sharded state dict has each tensor's rows, and so is a second copy of the rank's state."""
    copy = held_bytes(loop.layouts) if loop.layout.shard_group.size > 1 else 0
    held = loop.out.allocate("state dict", Category.CHECKPOINT, copy)
    _gather_units(loop, size)
    return held


def _gather_units(loop: TrainingLoop, size: int) -> None:
    largest = max(loop.layout.stored_bytes(flat, loop.padded_elements) for flat in loop.buckets)
    gather(loop, loop.layout.shard_group, size, largest, len(loop.buckets))


_SHARDED = Format(
    "SHARDED_STATE_DICT", _save_sharded, files.distributed_files, "own ranges", resume=_load_sharded
)
FORMATS: Formats = {
    "consolidated": Format(
        "FULL_STATE_DICT", _save_full, files.one_file, "all weights", resume=_load_full
    ),
    "sharded": _SHARDED,
    "async": replace(_SHARDED, call="async SHARDED_STATE_DICT", save=_save_async),
}
