"""FSDP1's state dicts. Each first gathers every flat parameter whole, in its stored dtype."""

from zsim.frameworks.checkpoints import files, sharded
from zsim.frameworks.checkpoints.files import Saved, held_bytes
from zsim.frameworks.checkpoints.formats import Format, Formats
from zsim.frameworks.checkpoints.gathered import gather
from zsim.frameworks.loop import TrainingLoop
from zsim.program.operations import Category, Copy


def _save_full(loop: TrainingLoop, saved: Saved) -> None:
    out, kept = loop.out, saved.files.total
    whole = out.allocate("gathered state", Category.CHECKPOINT, kept, "host")
    _gather_units(loop, saved)
    out.copy("copy to host", kept, "pcie")
    out.copy("write", kept, "storage", releases=(whole,))


def _save_sharded(loop: TrainingLoop, saved: Saved) -> None:
    _cut_by_rows(loop, saved)
    sharded.save_distributed(loop, saved)


def _save_async(loop: TrainingLoop, saved: Saved) -> Copy:
    _cut_by_rows(loop, saved)
    return sharded.save_async(loop, saved)


def _cut_by_rows(loop: TrainingLoop, saved: Saved) -> None:
    """A sharded state dict has each tensor's rows, and so is a second copy of the rank's state."""
    if loop.layout.shard_group.size > 1:
        held = loop.out.allocate("state dict", Category.CHECKPOINT, held_bytes(loop.layouts))
        _gather_units(loop, saved)
        loop.out.free(held)


def _gather_units(loop: TrainingLoop, saved: Saved) -> None:
    largest = max(loop.layout.stored_bytes(flat, loop.padded_elements) for flat in loop.buckets)
    gather(loop, loop.layout.shard_group, saved.files.size, largest, len(loop.buckets))


FORMATS: Formats = {
    "consolidated": Format("FULL_STATE_DICT", _save_full, files.one_file, "everything"),
    "sharded": Format("SHARDED_STATE_DICT", _save_sharded, files.distributed_files, "own ranges"),
    "async": Format("async SHARDED_STATE_DICT", _save_async, files.distributed_files, "own ranges"),
}
