"""FSDP1's state dicts. Each first gathers every flat parameter whole, in its stored dtype."""

from zsim.frameworks.checkpoints import files, sharded
from zsim.frameworks.checkpoints.files import Files, bytes_saved, held_bytes
from zsim.frameworks.checkpoints.formats import Format, Formats
from zsim.frameworks.checkpoints.gathered import gather_and_write
from zsim.frameworks.loop import TrainingLoop
from zsim.program.operations import Category, Copy


def _save_full(loop: TrainingLoop, saved: Files) -> None:
    travels, turns = bytes_saved(loop.layout, saved), len(loop.buckets)
    gather_and_write(loop, travels, _largest_unit(loop), turns, saved.total, saved.total)


def _save_sharded(loop: TrainingLoop, saved: Files) -> None:
    _cut_by_rows(loop, saved)
    sharded.save_distributed(loop, saved)


def _save_async(loop: TrainingLoop, saved: Files) -> Copy:
    _cut_by_rows(loop, saved)
    return sharded.save_async(loop, saved)


def _cut_by_rows(loop: TrainingLoop, saved: Files) -> None:
    """A sharded state dict has each tensor's rows, and so is a second copy of the rank's state."""
    out, group = loop.out, loop.layout.shard_group
    if group.size > 1:
        held = (
            out.allocate("state dict", Category.CHECKPOINT, held_bytes(loop.layouts)),
            out.allocate("gather buffer", Category.CHECKPOINT, _largest_unit(loop)),
        )
        size, turns = bytes_saved(loop.layout, saved), len(loop.buckets)
        out.wait(out.collective("state", "all_gather", size, group, turns=turns, releases=held))


def _largest_unit(loop: TrainingLoop) -> int:
    return max(loop.layout.stored_bytes(flat, loop.padded_elements) for flat in loop.buckets)


FORMATS: Formats = {
    "consolidated": Format("FULL_STATE_DICT", _save_full, files.one_file, "everything"),
    "sharded": Format("SHARDED_STATE_DICT", _save_sharded, files.distributed_files, "own ranges"),
    "async": Format("async SHARDED_STATE_DICT", _save_async, files.distributed_files, "own ranges"),
}
