"""Writing the full weights: gathered from the running job, or merged from its files.

On a mesh they are gathered over the data axes, then over the tensor and expert axes, and each stage
then sends its part to the target's. PyTorch leaves that last step to the script.
"""

from collections.abc import Sequence

from zsim.checkpointing.files import (
    Saved,
    Weights,
    at_target,
    under_every_name,
    weight_bytes,
    without_copies,
)
from zsim.checkpointing.full_state import assemble
from zsim.checkpointing.pieces import whole_elements
from zsim.io.errors import ScenarioError
from zsim.job.layout import Layout
from zsim.model.tensors import Tensors
from zsim.program.operations import Category
from zsim.training.stage import Stage


def gather_on_host(stage: Stage, saved: Saved) -> None:
    """Write an export that collects the weights on the target's host, module by module."""
    if obstacle := stage.gather_obstacle:
        raise ScenarioError(obstacle, "checkpoint.export")
    _collect(stage, saved, all_weights)


def gather_before_saving(stage: Stage, saved: Saved) -> None:
    """Write the gather with which Hugging Face's Trainer begins each save."""
    _collect(stage, saved, weights_to_save)


def gather_on_every_device(stage: Stage, saved: Saved) -> None:
    """Write a plain `state_dict()`, which leaves its stage's full weights on every device."""
    out, job = stage.out, stage.job
    if not stage.layout.shards_parameters:
        message = (
            "every-device gathers sharded weights, and below stage 3 the weights are not sharded, "
            "so state_dict() copies nothing; use gather"
        )
        raise ScenarioError(message, "checkpoint.export")
    own, size = (_size(some, all_weights) for some in (stage.layouts, saved.layouts))
    whole = out.allocate("full state dict", Category.CHECKPOINT, own)
    # Only a flat parameter needs a buffer: it is gathered, and each tensor is cloned out of it.
    unit = _largest_unit(stage) if stage.layout.flats else 0
    stages = out.allocate("gathered state", Category.CHECKPOINT, at_target(job, size - own), "host")
    assemble(stage, saved.layouts, all_weights, unit, with_state=False)
    largest = max(weight_bytes(stage.layout, (t,), whole_elements) for t in stage.model.tensors)
    copied = at_target(job, 0 if job.cluster.device.unified_memory else largest)
    one = out.allocate("host copy of one tensor", Category.CHECKPOINT, copied, "host")
    out.copy("copy to host", at_target(job, size), "pcie")
    out.copy("write", at_target(job, size), "storage", releases=(whole, stages, one))


def merge_files(stage: Stage, saved: Saved) -> None:
    """Write an export in which a script loads the whole checkpoint, and writes its weights."""
    written = _size(saved.layouts, lambda layout: without_copies(layout.job.model.tensors))
    convert_offline(stage, held=saved.files.size, read=saved.files.size, written=written)


def convert_offline(stage: Stage, held: int, read: int, written: int) -> None:
    """Write one process on the target's node that holds, reads and writes so many bytes."""
    out, job = stage.out, stage.job
    merged = out.allocate("merged weights", Category.CHECKPOINT, at_target(job, held), "host")
    out.copy("read", at_target(job, read), "storage")
    out.copy("write", at_target(job, written), "storage", releases=(merged,))


def all_weights(layout: Layout) -> Tensors:
    """Return the tensors of the model's state dict."""
    tensors = layout.job.model.tensors
    return under_every_name(tensors) if layout.master_is_parameter else without_copies(tensors)


def weights_to_save(layout: Layout) -> Tensors:
    """Return those of `all_weights` that a save includes."""
    only_trained = layout.job.settings.checkpoint.exclude_frozen_parameters
    return tuple(t for t in all_weights(layout) if t.trainable or not only_trained)


def bytes_gathered_on_save(layouts: Sequence[Layout]) -> int:
    """Return the bytes that `gather_on_save` writes beside each checkpoint's own files."""
    settings = layouts[0].job.settings.checkpoint
    is_on = settings.gather_on_save and not settings.weights_only
    return _size(layouts, weights_to_save) if is_on else 0


def _size(layouts: Sequence[Layout], weights: Weights) -> int:
    return sum(weight_bytes(each, weights(each), whole_elements) for each in layouts)


def _collect(stage: Stage, saved: Saved, weights: Weights) -> None:
    out, kept = stage.out, at_target(stage.job, _size(saved.layouts, weights))
    whole = out.allocate("gathered state", Category.CHECKPOINT, kept, "host")
    assemble(stage, saved.layouts, weights, _largest_unit(stage), with_state=False)
    out.copy("copy to host", kept, "pcie")
    out.copy("write", kept, "storage", releases=(whole,))


def _largest_unit(stage: Stage) -> int:
    """Return the bytes of the largest module, or of the largest flat parameter."""
    held = set(stage.model.tensors)

    def elements(tensors: Tensors) -> int:
        own = (t for t in tensors if t in held)
        return sum(max(stage.padded_elements((t,)), whole_elements(t)) for t in own)

    units = stage.layout.flats or tuple(module.tensors for module in stage.model.modules)
    return max(stage.layout.stored_bytes(unit, elements) for unit in units)
