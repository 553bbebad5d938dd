"""Full state dicts as accelerate saves and loads them: the weights, and then the optimizer."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from zsim.checkpointing.files import (
    ElementCount,
    Saved,
    Weights,
    at_target,
    full_weights,
    held_weight_bytes,
    piece_elements,
    saved_weights,
    state_bytes,
    weight_bytes,
)
from zsim.checkpointing.loading import NewMoments, loading_space
from zsim.checkpointing.pieces import model_group, whole_elements
from zsim.hardware.collectives import Shares
from zsim.job.layout import Layout
from zsim.mesh import Counts, RankGroup
from zsim.model.tensors import Tensor, Tensors
from zsim.program.operations import Allocate, Category, Size
from zsim.training.stage import Stage


def save_tensor_by_tensor(stage: Stage, saved: Saved) -> None:
    """Write a save in which every rank gathers each tensor, and the target alone keeps it."""
    unit = _largest_tensor(stage)

    def weights(layout: Layout) -> Tensors:
        return full_weights(layout, saved_weights(layout))

    save_full_dicts(
        stage,
        saved,
        lambda: assemble(stage, saved.layouts, weights, unit, with_state=False),
        lambda: assemble(stage, saved.layouts, lambda _: (), unit, with_state=True),
        usually_in_turns=True,
    )


def save_full_dicts(
    stage: Stage,
    saved: Saved,
    gather_weights: Callable[[], None],
    gather_state: Callable[[], None],
    usually_in_turns: bool,
) -> None:
    """Write the two gathers. In turns, the weights are written and freed before the second."""
    out, files, stated = stage.out, saved.files, stage.job.settings.checkpoint.save_in_turns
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


def load_by_broadcast(stage: Stage, read: Counts) -> None:
    """Write a resume in which the target reads each file and broadcasts it tensor by tensor."""
    out, job, layout = stage.out, stage.job, stage.layout
    weights, unit = weights_file_bytes(stage), _largest_tensor(stage)
    state, turns = int(read.max()) - weights, len(job.whole.model.tensors)
    moments = NewMoments(stage)
    held = [read_file(stage, at_target(job, weights))]
    on_device = layout.state_space == "device" and not job.cluster.device.unified_memory
    if layout.shards_parameters and on_device:  # Each filled shard is also copied to the host.
        own = held_weight_bytes(stage.layouts, saved_weights)
        held.append(out.allocate("host copies", Category.CHECKPOINT, own, "host"))
    broadcast_file(stage, weights, unit, turns, *held)
    file = read_file(stage, at_target(job, state))
    if not moments.in_place:  # An update with zero gradients makes the moments, to be filled.
        moments.make()
        if not any(each.category is Category.GRADIENT for each in out.live):
            own = held_weight_bytes(stage.layouts, lambda each: each.job.model.trainable)
            out.scratch("zero gradients", Category.GRADIENT, own, layout.state_space)
    broadcast_file(stage, state, unit, turns, file)


def weights_file_bytes(stage: Stage) -> int:
    """Return the size of the file of weights, which holds those of every pipeline rank."""
    whole = stage.job.whole
    tensors = whole.model.tensors
    if whole.settings.checkpoint.exclude_frozen_parameters:
        tensors = whole.model.trainable
    return weight_bytes(stage.layout, full_weights(stage.layout, tensors))


def read_file(stage: Stage, size: Counts) -> Allocate:
    """Write a `torch.load` of `size` bytes on each rank, and return the memory that holds them."""
    held = stage.out.allocate("loaded checkpoint", Category.CHECKPOINT, size, loading_space(stage))
    stage.out.copy("read", size, "storage")
    return held


def broadcast_file(stage: Stage, size: int, unit: int, turns: int, *held: Allocate) -> None:
    """Write the target's broadcast of a file through `unit` bytes of each device; free `held`."""
    out, job = stage.out, stage.job
    buffer = out.allocate("broadcast buffer", Category.CHECKPOINT, unit if size else 0)
    out.copy("copy to device", at_target(job, size), "pcie")
    fields: dict[str, Any] = {"root": job.settings.checkpoint.target_rank, "calls": turns}
    fields["releases"] = (*held, buffer)
    out.wait(out.collective("loaded checkpoint", "broadcast", size, job.cluster.world, **fields))


def _largest_tensor(stage: Stage) -> int:
    largest = max(
        max(layout.ownership.padded_elements([t]), whole_elements(t))
        for layout in stage.layouts
        for t in layout.job.model.tensors
    )
    return largest * max(stage.layout.stored_width, stage.precision.moment_bytes)


def assemble(
    stage: Stage, layouts: Sequence[Layout], weights: Weights, unit: int, with_state: bool
) -> None:
    """Gather over the data axes, then over the axes that cut tensors, then from other stages."""

    def state(layout: Layout, count: ElementCount) -> int:
        return state_bytes(layout, lambda t: 0 if t.copy_of else count(t)) if with_state else 0

    def size(layout: Layout, count: ElementCount) -> int:
        return state(layout, count) + weight_bytes(layout, weights(layout), count)

    def if_cut(tensor: Tensor) -> int:
        return 0 if tensor.shape == tensor.whole_shape else whole_elements(tensor)

    for layout in stage.layouts:
        tensors = layout.job.model.tensors
        turns = len(tensors) if with_state else len(stage.model.modules)
        sharded = (size if layout.shards_parameters else state)(layout, piece_elements)
        even = 1.0 if layout.flats else layout.ownership.evenly_cut(tensors)
        gather(stage, layout.shard_group, sharded, unit, turns, even)
        gather(stage, model_group(layout), size(layout, if_cut), unit, turns)
    sent: Counter[int] = Counter()
    job, out = stage.job, stage.out
    target = int(job.mesh.coordinates("pipeline")[job.settings.checkpoint.target_rank])
    for layout in layouts:
        if layout.pipeline_rank != target and job.pipeline_rank in (target, layout.pipeline_rank):
            sent[layout.pipeline_rank] += size(layout, whole_elements)
    for sender, count in sent.items():
        if job.pipeline_rank == target:
            out.wait(out.recv("state", count, sender))
        else:
            out.wait(out.send("state", count, target))


def gather(
    stage: Stage, group: RankGroup, size: int, unit: Size, turns: int, even: float = 1.0
) -> None:
    """Gather `size` bytes in `turns`, through a device buffer of `unit` bytes.

    The `even` part of them comes equally from all ranks, and the rest from its owners.
    """
    out = stage.out
    if size and group.size > 1:
        held = (out.allocate("gather buffer", Category.CHECKPOINT, unit),)
        fields: dict[str, Any] = {"calls": turns, "shares": Shares(even), "releases": held}
        out.wait(out.collective("state", "all_gather", size, group, **fields))
