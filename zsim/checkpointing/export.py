"""Writing the full weights, for inference."""

from zsim.checkpointing.files import (
    Saved,
    at_target,
    weight_bytes,
    without_copies,
)
from zsim.checkpointing.formats import Format
from zsim.checkpointing.full_weights import gather_on_every_device, gather_on_host
from zsim.checkpointing.pieces import whole_elements
from zsim.model.precision import FP32
from zsim.model.tensors import elements_of
from zsim.program.operations import Category
from zsim.training.stage import Stage

_OUTPUT_SHARD = 5 * 10**9  # zero_to_fp32's max_shard_size.


def export(stage: Stage, chosen: Format, saved: Saved) -> None:
    """Write the export that the scenario asks for."""
    way = stage.job.settings.checkpoint.export
    if way == "offline":
        _merge_files(stage, chosen, saved)
    elif way == "every-device":
        gather_on_every_device(stage, saved)
    else:
        gather_on_host(stage, saved)


def _merge_files(stage: Stage, chosen: Format, saved: Saved) -> None:
    """One process on the target's node: zero_to_fp32, or one that loads the whole checkpoint."""
    out, job, tensors = stage.out, stage.job, stage.model.tensors
    held = read = saved.files.size
    written = sum(
        weight_bytes(each, without_copies(each.job.model.tensors), whole_elements)
        for each in saved.layouts
    )
    if chosen.reads == "own file":
        held = read = written = elements_of(tensors) * FP32
        if stage.layout.shards_parameters:
            held = min(held, max(_OUTPUT_SHARD, *(t.elements * FP32 for t in tensors)))
    merged = out.allocate("merged weights", Category.CHECKPOINT, at_target(job, held), "host")
    out.copy("read", at_target(job, read), "storage")
    out.copy("write", at_target(job, written), "storage", releases=(merged,))
