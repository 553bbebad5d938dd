"""How Megatron loads a checkpoint into a new job. Each loader is given what ranks read."""

import re

import numpy as np

from zsim.checkpointing.files import (
    at_each_target,
    held_bytes,
    saved_weights,
    state_bytes,
)
from zsim.checkpointing.gathered import buckets_by_buffer, on_every_rank
from zsim.checkpointing.resuming import CHUNKS_AT_ONCE, largest_chunk
from zsim.frameworks.megatron.offload import offloaded_shares
from zsim.job.layout import Layout
from zsim.job.moments import moment_of
from zsim.mesh import Counts
from zsim.model.precision import FP32
from zsim.model.tensors import Tensors
from zsim.program.operations import Allocate, Category
from zsim.training.stage import Stage

_GATED, _GATE = re.compile(r"\b(gate_up|gate|up)_proj\b"), re.compile(r"\bgate(_up)?_proj\b")
_ON_KEPT_STATE = (
    "After this resume the offloaded moments are views of the data group's whole state, so each "
    "rank's host keeps both whole moments for the rest of training. dp_reshardable avoids it."
)


def load_own_ranges(stage: Stage, read: Counts) -> None:
    """Write a resume in which each rank fills its own tensors."""
    _read(stage, read)
    _adopt(stage, in_turns=False)


def load_whole_state(stage: Stage, read: Counts) -> None:
    """Write a resume in which each rank loads its data group's state, and keeps its own part."""
    if stage.layout.optimizer_sees != "flat pieces":
        load_own_ranges(stage, read)
        return
    whole = sum(on_every_rank(each, state_bytes(each)) for each in stage.layouts)
    held = _on_host(stage, "loaded checkpoint", whole)
    _read(stage, read)
    joined = 0
    for layout in stage.layouts:
        gated = set(_gated(layout.job.model.trainable))
        joined += state_bytes(layout, lambda t: t.elements * (t in gated))  # noqa: B023
    _adopt(stage, held, _on_host(stage, "joined state of gated MLPs", joined), in_turns=True)
    if offloaded_shares(stage.optimizer):
        stage.job.remarks.notes.append(_ON_KEPT_STATE)


def load_and_scatter(stage: Stage, read: Counts) -> None:
    """Write a resume in which one rank of each data group loads the state and scatters it."""
    if stage.layout.optimizer_sees != "flat pieces":
        load_own_ranges(stage, read)
        return
    out, sizes = stage.out, [at_each_target(each, state_bytes(each)) for each in stage.layouts]
    held = _on_host(stage, "loaded checkpoint", sum(sizes))
    out.scratch("pickled state", Category.CHECKPOINT, np.max(sizes, axis=0), "host")
    _read(stage, read)
    buffers = []
    for layout in stage.layouts:
        # A scatter takes as long as a broadcast: all of it leaves the one rank.
        size, group = state_bytes(layout), layout.shard_group
        out.wait(out.collective("scattered state", "broadcast", size, group, root=0))
        for buckets in buckets_by_buffer(stage, layout):
            # The sender pads a copy of each bucket while it holds the last one's.
            padded = at_each_target(layout, 2 * FP32 * max(buckets))
            buffers.append(padded + on_every_rank(layout, 3 * FP32 * sum(buckets) // group.size))
    # By then an offloaded optimizer has let go of its gradients on the host.
    freed = sum(s.layout.per_rank(s.on_host * FP32) for s in offloaded_shares(stage.optimizer))
    spare = np.maximum(np.max(buffers, axis=0) - freed, 0)
    _adopt(stage, held, _on_host(stage, "scatter buffers", spare), in_turns=True)


def _read(stage: Stage, read: Counts) -> None:
    """Write the load into tensors that exist. A new job has made no fp32 gradients yet."""
    out = stage.out
    out.free(*(each for each in list(out.live) if each.name == "fp32 gradients"))
    for share in offloaded_shares(stage.optimizer):  # A step on random gradients makes the state.
        size = (share.on_host + share.on_device) * stage.precision.parameter_bytes
        size = share.layout.per_rank(size + share.on_device * FP32 * share.holds_master)
        out.scratch("random gradients", Category.CHECKPOINT, size)
    held = _on_host(stage, "loaded chunks", CHUNKS_AT_ONCE * largest_chunk(stage))
    out.copy("read", read, "storage", releases=(held,))


def _adopt(stage: Stage, *loaded: Allocate, in_turns: bool) -> None:
    """Write the joining of gated MLPs' halves and the optimizer's `load_state_dict`.

    Where what was loaded does not refer to the old state, the dense tensors' optimizer frees that
    before the experts' begins: they go `in_turns`.
    """
    out, held, shares = stage.out, list(loaded), offloaded_shares(stage.optimizer)
    joined = sum(each.per_rank(_joined_bytes(each)) for each in stage.layouts)
    held.append(out.allocate("joined gated MLP weights", Category.CHECKPOINT, joined))
    again = [each.per_rank(_moments_again(each)) for each in stage.layouts]
    size = np.max(again, axis=0) if in_turns else np.sum(again, axis=0)
    if shares:  # Each of two calls of `load_state_dict` also builds the master copy anew.
        stay = [s.layout.per_rank(s.on_device) for s in shares]
        size = np.max(stay, axis=0) * shares[0].moment_width + np.sum(stay, axis=0) * FP32
        masters = sum(s.layout.per_rank(2 * FP32 * s.on_host) for s in shares)
        held.append(_on_host(stage, "new master copies", masters))
    held.append(out.allocate("optimizer state allocated again", Category.CHECKPOINT, size))
    moved = held_bytes(stage.layouts) - offloaded_bytes(stage)
    out.copy("copy to device", moved, "pcie", releases=tuple(held))


def offloaded_bytes(stage: Stage) -> Counts:
    """Return the bytes of each rank's saved state that lie on its host alone."""
    total = np.zeros(stage.job.cluster.ranks, dtype=np.int64)
    for share in offloaded_shares(stage.optimizer):
        width = share.moment_width + FP32 * share.holds_master
        total += share.layout.per_rank(share.on_host * width)
    return total


def _joined_bytes(layout: Layout) -> Counts:
    """Return the copy of the weights, and of their master copy where that has their shape."""
    gated = _gated(saved_weights(layout))
    size = layout.stored_parameter_bytes(gated)
    if layout.optimizer_sees == "flat pieces":
        return size
    return size + layout.ownership.owned(t for t in gated if t.trainable) * layout.master_width


def _moments_again(layout: Layout) -> Counts:
    """Return what Transformer Engine's FusedAdam allocates beside the moments that it is given."""
    adam = (group for group in layout.job.groups if group.optimizer in ("adam", "adamw"))
    none = np.zeros(layout.ownership.ranks, dtype=np.int64)
    return sum((2 * moment_of(layout, group).total for group in adam), none)


def _gated(tensors: Tensors) -> Tensors:
    """Return the gate and up projections, which Megatron keeps as one matrix and saves as two."""
    found = tuple(t for t in tensors if _GATED.search(t.name) and not t.is_adapter)
    return found if any(_GATE.search(t.name) for t in found) else ()


def _on_host(stage: Stage, name: str, size: Counts | int) -> Allocate:
    return stage.out.allocate(name, Category.CHECKPOINT, size, "host")
