"""Writing the full weights, for inference."""

from zsim.errors import ScenarioError
from zsim.frameworks.checkpoints.files import at_target, bytes_saved, under_every_name, whole_bytes
from zsim.frameworks.checkpoints.formats import Format
from zsim.frameworks.checkpoints.gathered import gather_and_write
from zsim.frameworks.loop import TrainingLoop
from zsim.model.precision import FP32
from zsim.model.tensors import elements_of
from zsim.program.operations import Category

_OUTPUT_SHARD = 5 * 10**9  # zero_to_fp32's max_shard_size.


def export(loop: TrainingLoop, saved: Format) -> None:
    if loop.job.settings.checkpoint.export == "offline":
        _merge_files(loop, saved)
    elif obstacle := loop.obstacle_to_gathering():
        raise ScenarioError(obstacle, "checkpoint.export")
    else:
        _gather(loop)


def _gather(loop: TrainingLoop) -> None:
    """Module by module, where the parameters are sharded."""
    layout, model = loop.layout, loop.model
    tensors = under_every_name(model.tensors) if layout.master_is_parameter else model.tensors
    size = whole_bytes(layout, tensors)
    largest = max(
        layout.stored_bytes(m.tensors, layout.ownership.padded_elements) for m in model.modules
    )
    travels, kept = size * layout.shards_parameters, at_target(layout, size)
    gather_and_write(loop, travels, largest, len(model.modules), kept, kept)


def _merge_files(loop: TrainingLoop, saved: Format) -> None:
    """One process on the target's node: zero_to_fp32, or one that loads the whole checkpoint."""
    out, layout, tensors = loop.out, loop.layout, loop.model.tensors
    held = read = bytes_saved(layout, saved.files(layout))
    written = whole_bytes(layout, tensors)
    if saved.reads == "own file":
        held = read = written = elements_of(tensors) * FP32
        if layout.shards_parameters:
            held = min(held, max(_OUTPUT_SHARD, *(t.elements * FP32 for t in tensors)))
    merged = out.allocate("merged weights", Category.CHECKPOINT, at_target(layout, held), "host")
    out.copy("read", at_target(layout, read), "storage")
    out.copy("write", at_target(layout, written), "storage", releases=(merged,))
