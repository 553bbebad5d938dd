"""Gathering the full weights from the running job, and writing them."""

from collections.abc import Callable, Sequence

from zsim.checkpointing.files import (
    Saved,
    at_target,
    under_every_name,
    weight_bytes,
    without_copies,
)
from zsim.checkpointing.gathered import assemble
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
    _collect(stage, saved, _all_weights)


def gather_before_saving(stage: Stage, saved: Saved) -> None:
    """Write the gather with which Hugging Face's Trainer begins each save."""
    job = stage.job
    # The Trainer gathers adapters whatever the ds_config says.
    only_trained = job.settings.checkpoint.exclude_frozen_parameters
    if not only_trained and (obstacle := stage.gather_obstacle):
        raise ScenarioError(obstacle, "checkpoint.gather_on_save")
    # Below stage 3, accelerate has every rank of DeepSpeed clone the whole model to its host.
    if job.settings.sharding.framework == "deepspeed" and not stage.layout.shards_parameters:
        size = weight_bytes(stage.layout, _all_weights(stage.layout))
        clones = stage.out.allocate("cloned weights", Category.CHECKPOINT, size, "host")
        stage.out.copy("copy to host", size, "pcie")
        written = (
            weight_bytes(stage.layout, _trained_weights(stage.layout)) if only_trained else size
        )
        stage.out.copy("write", at_target(job, written), "storage", releases=(clones,))
    else:
        _collect(stage, saved, _trained_weights if only_trained else _all_weights)


def gather_on_every_device(stage: Stage, saved: Saved) -> None:
    """Write a plain `state_dict()`, which leaves its stage's full weights on every device."""
    out, job = stage.out, stage.job
    if not stage.layout.shards_parameters:
        message = (
            "every-device gathers sharded weights, and below stage 3 the weights are not sharded, "
            "so state_dict() copies nothing; use gather"
        )
        raise ScenarioError(message, "checkpoint.export")
    own, size = (_size(some, _all_weights) for some in (stage.layouts, saved.layouts))
    whole = out.allocate("full state dict", Category.CHECKPOINT, own)
    # Only FSDP1 needs a buffer: it gathers a flat parameter, and clones each tensor out of it.
    unit = _largest_unit(stage) if stage.layout.flats else 0
    stages = out.allocate("gathered state", Category.CHECKPOINT, at_target(job, size - own), "host")
    assemble(stage, saved.layouts, _all_weights, unit, with_state=False)
    largest = max(weight_bytes(stage.layout, (t,), whole_elements) for t in stage.model.tensors)
    copied = at_target(job, 0 if job.cluster.device.unified_memory else largest)
    one = out.allocate("host copy of one tensor", Category.CHECKPOINT, copied, "host")
    out.copy("copy to host", at_target(job, size), "pcie")
    out.copy("write", at_target(job, size), "storage", releases=(whole, stages, one))


def _all_weights(layout: Layout) -> Tensors:
    tensors = layout.job.model.tensors
    return under_every_name(tensors) if layout.master_is_parameter else without_copies(tensors)


def _trained_weights(layout: Layout) -> Tensors:
    return tuple(t for t in _all_weights(layout) if t.trainable)


def _size(layouts: Sequence[Layout], weights: Callable[[Layout], Tensors]) -> int:
    return sum(weight_bytes(each, weights(each), whole_elements) for each in layouts)


def _collect(stage: Stage, saved: Saved, weights: Callable[[Layout], Tensors]) -> None:
    out, kept = stage.out, at_target(stage.job, _size(saved.layouts, weights))
    whole = out.allocate("gathered state", Category.CHECKPOINT, kept, "host")
    assemble(stage, saved.layouts, weights, _largest_unit(stage), with_state=False)
    out.copy("copy to host", kept, "pcie")
    out.copy("write", kept, "storage", releases=(whole,))


def _largest_unit(stage: Stage) -> int:
    """Return the bytes of the largest module, or of FSDP1's largest flat parameter."""
    held = set(stage.model.tensors)

    def elements(tensors: Tensors) -> int:
        return sum(
            max(stage.padded_elements((t,)), whole_elements(t)) for t in tensors if t in held
        )

    units = stage.layout.flats or tuple(module.tensors for module in stage.model.modules)
    return max(stage.layout.stored_bytes(unit, elements) for unit in units)
