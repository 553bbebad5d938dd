"""Writing the full weights, for inference."""

from zsim.errors import ScenarioError
from zsim.frameworks.checkpoints.files import (
    Saved,
    at_target,
    under_every_name,
    weight_bytes,
    without_copies,
)
from zsim.frameworks.checkpoints.formats import Format
from zsim.frameworks.checkpoints.gathered import assemble
from zsim.frameworks.checkpoints.pieces import whole_elements
from zsim.frameworks.layout import Layout
from zsim.frameworks.loop import TrainingLoop
from zsim.model.precision import FP32
from zsim.model.tensors import Tensors, elements_of
from zsim.program.operations import Category

_OUTPUT_SHARD = 5 * 10**9  # zero_to_fp32's max_shard_size.


def export(loop: TrainingLoop, chosen: Format, saved: Saved) -> None:
    if loop.job.settings.checkpoint.export == "offline":
        _merge_files(loop, chosen, saved)
    elif obstacle := loop.obstacle_to_gathering():
        raise ScenarioError(obstacle, "checkpoint.export")
    else:
        _gather(loop, saved)


def _exported(layout: Layout) -> Tensors:
    tensors = layout.job.model.tensors
    return under_every_name(tensors) if layout.master_is_parameter else without_copies(tensors)


def _gather(loop: TrainingLoop, saved: Saved) -> None:
    """Module by module, where the parameters are sharded or cut."""
    out, held = loop.out, set(loop.model.tensors)

    def buffer_elements(tensors: Tensors) -> int:
        return sum(max(loop.padded_elements((t,)), whole_elements(t)) for t in tensors if t in held)

    largest = max(loop.layout.stored_bytes(m.tensors, buffer_elements) for m in loop.model.modules)
    size = sum(weight_bytes(each, _exported(each), whole_elements) for each in saved.layouts)
    kept = at_target(loop.job, size)
    whole = out.allocate("gathered state", Category.CHECKPOINT, kept, "host")
    assemble(loop, saved.layouts, _exported, largest, with_state=False)
    out.copy("copy to host", kept, "pcie")
    out.copy("write", kept, "storage", releases=(whole,))


def _merge_files(loop: TrainingLoop, chosen: Format, saved: Saved) -> None:
    """One process on the target's node: zero_to_fp32, or one that loads the whole checkpoint."""
    out, job, tensors = loop.out, loop.job, loop.model.tensors
    held = read = saved.files.size
    written = sum(
        weight_bytes(each, without_copies(each.job.model.tensors), whole_elements)
        for each in saved.layouts
    )
    if chosen.reads == "own file":
        held = read = written = elements_of(tensors) * FP32
        if loop.layout.shards_parameters:
            held = min(held, max(_OUTPUT_SHARD, *(t.elements * FP32 for t in tensors)))
    merged = out.allocate("merged weights", Category.CHECKPOINT, at_target(job, held), "host")
    out.copy("read", at_target(job, read), "storage")
    out.copy("write", at_target(job, written), "storage", releases=(merged,))
