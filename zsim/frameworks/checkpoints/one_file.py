"""Full state dicts as accelerate saves and loads them: the weights, and then the optimizer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from zsim.frameworks.checkpoints.files import (
    Saved,
    at_target,
    full_weights,
    saved_weights,
    weight_bytes,
)
from zsim.frameworks.checkpoints.gathered import assemble
from zsim.frameworks.checkpoints.pieces import whole_elements
from zsim.frameworks.checkpoints.resuming import NewMoments, loading_space
from zsim.frameworks.layout import Layout
from zsim.frameworks.loop import TrainingLoop
from zsim.mesh import Counts
from zsim.model.tensors import Tensors
from zsim.program.operations import Allocate, Category


def save_tensor_by_tensor(loop: TrainingLoop, saved: Saved) -> None:
    """Write a save in which every rank gathers each tensor, and the target alone keeps it."""
    unit = _largest_tensor(loop)

    def weights(layout: Layout) -> Tensors:
        return full_weights(layout, saved_weights(layout))

    save_full_dicts(
        loop,
        saved,
        lambda: assemble(loop, saved.layouts, weights, unit, with_state=False),
        lambda: assemble(loop, saved.layouts, lambda _: (), unit, with_state=True),
        usually_in_turns=True,
    )


def save_full_dicts(
    loop: TrainingLoop,
    saved: Saved,
    gather_weights: Callable[[], None],
    gather_state: Callable[[], None],
    usually_in_turns: bool,
) -> None:
    """Write the two gathers. In turns, the weights are written and freed before the second."""
    out, files, stated = loop.out, saved.files, loop.job.settings.checkpoint.save_in_turns
    in_turns = usually_in_turns if stated is None else stated
    held: list[Allocate] = []
    for size, gather in (
        (files.weights + files.frozen, gather_weights),
        (files.optimizer, gather_state),
    ):
        held.append(out.allocate("gathered state", Category.CHECKPOINT, size, "host"))
        gather()
        out.copy("copy to host", size, "pcie")
        if in_turns:
            out.copy("write", size, "storage", releases=(held.pop(),))
    if held:
        out.copy("write", files.total, "storage", releases=tuple(held))


def load_by_broadcast(loop: TrainingLoop, read: Counts) -> None:
    """Write a resume in which the target reads each file and broadcasts it tensor by tensor."""
    out, job, layout = loop.out, loop.job, loop.layout
    weights, unit = weights_file_bytes(loop), _largest_tensor(loop)
    state, turns = int(read.max()) - weights, len(job.whole.model.tensors)
    moments = NewMoments(loop)
    held = [read_file(loop, at_target(job, weights))]
    on_device = layout.state_space == "device" and not job.cluster.device.unified_memory
    if layout.shards_parameters and on_device:  # Each filled shard is also copied to the host.
        own = (e.per_rank(e.stored_parameter_bytes(saved_weights(e))) for e in loop.layouts)
        held.append(out.allocate("host copies", Category.CHECKPOINT, np.sum([*own], 0), "host"))
    broadcast_file(loop, weights, unit, turns, *held)
    file = read_file(loop, at_target(job, state))
    if not moments.in_place:  # An update with zero gradients makes the moments, to be filled.
        moments.make()
        if not any(each.category is Category.GRADIENT for each in out.live):
            own = (
                e.per_rank(e.stored_parameter_bytes(e.job.model.trainable)) for e in loop.layouts
            )
            out.scratch("zero gradients", Category.GRADIENT, np.sum([*own], 0), layout.state_space)
    broadcast_file(loop, state, unit, turns, file)


def weights_file_bytes(loop: TrainingLoop) -> int:
    """Return the size of the file of weights, which holds those of every pipeline rank."""
    whole = loop.job.whole
    tensors = whole.model.tensors
    if whole.settings.checkpoint.exclude_frozen_parameters:
        tensors = whole.model.trainable
    return weight_bytes(loop.layout, full_weights(loop.layout, tensors))


def read_file(loop: TrainingLoop, size: Counts) -> Allocate:
    """Write a `torch.load` of `size` bytes on each rank, and return the memory that holds them."""
    held = loop.out.allocate("loaded checkpoint", Category.CHECKPOINT, size, loading_space(loop))
    loop.out.copy("read", size, "storage")
    return held


def broadcast_file(loop: TrainingLoop, size: int, unit: int, turns: int, *held: Allocate) -> None:
    """Write the target's broadcast of a file through `unit` bytes of each device; free `held`."""
    out, job = loop.out, loop.job
    buffer = out.allocate("broadcast buffer", Category.CHECKPOINT, unit if size else 0)
    out.copy("copy to device", at_target(job, size), "pcie")
    fields: dict[str, Any] = {"root": job.settings.checkpoint.target_rank, "turns": turns}
    fields["releases"] = (*held, buffer)
    out.wait(out.collective("loaded checkpoint", "broadcast", size, loop.world, **fields))


def _largest_tensor(loop: TrainingLoop) -> int:
    largest = max(
        max(layout.ownership.padded_elements([t]), whole_elements(t))
        for layout in loop.layouts
        for t in layout.job.model.tensors
    )
    return largest * max(loop.layout.stored_width, loop.precision.moment_bytes)
