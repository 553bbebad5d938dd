"""Megatron's checkpoint formats: their files, their saves, their resumes, and what they refuse.

`FORMATS`, at the end, puts them together.

Only the distributed optimizer gathers, and any other saves as `sharded` does. Passing copies of a
single tensor are left out. A resume also needs the flat buffers to fall into the same buckets,
which is not checked; the default `bucket_size` grows with the data ranks.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from zsim.checkpointing.files import (
    Files,
    Saved,
    at_target,
    held_bytes,
    saved_weights,
    sharded_files,
    state_bytes,
    without_copies,
)
from zsim.checkpointing.formats import ASYNC, DISTRIBUTED, Format, Formats, mode_of
from zsim.checkpointing.loading import CHUNKS_AT_ONCE, largest_chunk, reads_own_ranges
from zsim.checkpointing.pieces import holders_of
from zsim.checkpointing.resharding import degrees_of
from zsim.checkpointing.saving import (
    barrier,
    save_distributed,
    save_through_host,
    write_in_background,
)
from zsim.frameworks.megatron.offload import offloaded_shares
from zsim.gaps import Gap
from zsim.job.layout import Layout
from zsim.job.moments import moment_of
from zsim.mesh import Counts
from zsim.model.precision import FP32
from zsim.model.tensors import Tensors
from zsim.program.operations import Allocate, Category, Copy
from zsim.scenario.parallel import DEGREES
from zsim.training.stage import Stage

_STATES = 3  # Megatron gathers the master copy and Adam's two moments, each in fp32.
_GATED, _GATE = re.compile(r"\b(gate_up|gate|up)_proj\b"), re.compile(r"\bgate(_up)?_proj\b")
_KEPT_STATE = Gap(
    key="checkpoint.mode",
    reason="after this resume the offloaded moments are views of the data group's whole state, "
    "which each rank's host then keeps beside every later save",
    memory="more",
    settle="Save as dp_reshardable.",
    phases=("save",),
)


def _model_space_files(layout: Layout) -> Files:
    """Return files that have each element once."""
    weights, state = map(without_copies, (saved_weights(layout), layout.job.model.trainable))
    return sharded_files(layout, weights, state)


def _bucket_files(layout: Layout) -> Files:
    """Return files of the flat buffers as each rank has them, so with replicas' state too."""
    if layout.optimizer_sees != "flat pieces":
        return _model_space_files(layout)
    state = sharded_files(layout, (), layout.job.model.trainable, once=False)
    return _weight_files(layout)._replace(optimizer=state.optimizer)


def _gathered_bucket_files(layout: Layout) -> Files:
    """Return files of the same buffers, which one rank of each data group writes."""
    state = _at_each_target(layout, state_bytes(layout))
    return _weight_files(layout)._replace(optimizer=state)


def _gathered_model_space_files(layout: Layout) -> Files:
    """Return files that have each element once, and the state from one rank of each data group."""
    files, state = _weight_files(layout), at_target(layout.job, 0)
    for holders in holders_of(layout, once=True):
        size = state_bytes(layout, lambda t: 0 if t.copy_of else holders.elements(t))  # noqa: B023
        state[holders.ranks] = _at_each_target(layout, size)[holders.ranks]
    return files._replace(optimizer=state)


def _weight_files(layout: Layout) -> Files:
    return sharded_files(layout, without_copies(saved_weights(layout)), ())


def _save_own_files(stage: Stage, saved: Saved) -> None:
    """Write a distributed checkpoint, for which offloaded state needs no copy on the host."""
    written = saved.files
    if not (offloaded := _offloaded_bytes(stage)).any():
        save_distributed(stage, saved)
        return
    barrier(stage, "save plan")
    on_host = np.minimum(offloaded // stage.layout.replica_group.size, written.optimizer)
    size = written.total - on_host
    size *= not stage.job.cluster.device.unified_memory
    save_through_host(stage, "host copies", size, size, written.total)


def _save_async_own_files(stage: Stage, saved: Saved) -> Copy:
    """Write an async save, which plans first and copies only what the rank will write."""
    return write_in_background(stage, saved, saved.files.total, "pinned")


def _save_through_first_device(stage: Stage, saved: Saved) -> None:
    """Write the gather of each bucket, in fp32, on one device of each data group."""
    if stage.job.splits_model:
        stage.job.remarks.notes.append(
            f"Megatron's {mode_of(stage.layout, FORMATS)} save gathers the state of each data "
            "group on one of its ranks, not the whole model on one."
        )
    _gather_buckets(stage, saved, _at_each_target, device_copies=1)


def _gather_buckets(
    stage: Stage, saved: Saved, where: Callable[[Layout, int], Counts], device_copies: int
) -> None:
    """Write the gather of each bucket on the hosts `where` it is kept, and then the save.

    Their devices hold it once in a gather, twice in PyTorch's all-gather, and not at all over gloo.
    """
    if stage.layout.optimizer_sees != "flat pieces":  # Only the distributed optimizer gathers.
        save_distributed(stage, saved)
        return
    out, held = stage.out, []
    for layout in stage.layouts:
        group, gathers, last = layout.shard_group, where(layout, 1), 0
        for buckets in _buckets_by_buffer(stage, layout):
            size = _STATES * FP32 * sum(buckets)
            held.append(out.allocate("gathered state", Category.CHECKPOINT, gathers * size, "host"))
            spare, last = _host_temporaries(last, buckets, group.size, gathers), buckets[-1]
            temporaries = out.allocate("gather temporaries", Category.CHECKPOINT, spare, "host")
            bucket = FP32 * max(buckets)
            unit = gathers * device_copies * bucket + bucket // group.size if device_copies else 0
            buffer = out.allocate("gather buffer", Category.CHECKPOINT, unit)
            turns = _STATES * len(buckets)
            out.wait(out.collective("state", "all_gather", size, group, calls=turns))
            moved = gathers * size if device_copies else size // group.size
            out.copy("copy to host", moved, "pcie", releases=(temporaries, buffer))
    # The writer pickles the gathered state, or clones each tensor that is a view of it.
    files = saved.files
    held.append(out.allocate("host copies", Category.CHECKPOINT, files.total, "host"))
    out.copy("copy to host", files.weights + files.frozen, "pcie")
    out.copy("write", files.total, "storage", releases=tuple(held))


def _host_temporaries(last: int, buckets: list[int], ranks: int, gathers: Counts) -> Counts:
    """Return the most that each rank holds beside the gathered state, after a bucket of `last`.

    Every rank lays out its slices of a bucket, at first beside the last bucket's. A rank that
    gathers also has what it received, that joined, and the previous join.
    """
    peaks = [_STATES * size // ranks + gathers * 3 * size for size in buckets]
    for old, new in pairwise([last, *buckets]):
        peaks.append(_STATES * (old + new) // ranks + gathers * 2 * old)
    return np.asarray(FP32 * np.max(peaks, axis=0))


def _reads_whole_state(readers: Callable[[Layout, int], Counts], saved: Saved) -> Counts:
    """Return what is read if each rank loads its weights, and the `readers` their group's state."""
    states = (readers(layout, state_bytes(layout)) for layout in saved.layouts)
    return sum(states, reads_own_ranges(saved, with_state=False))


def _load_own_ranges(stage: Stage, read: Counts) -> None:
    """Write a resume in which each rank fills its own tensors."""
    _read(stage, read)
    _adopt(stage, in_turns=False)


def _load_whole_state(stage: Stage, read: Counts) -> None:
    """Write a resume in which each rank loads its data group's state, and keeps its own part."""
    if stage.layout.optimizer_sees != "flat pieces":
        _load_own_ranges(stage, read)
        return
    whole = sum(_on_every_rank(each, state_bytes(each)) for each in stage.layouts)
    held = _on_host(stage, "loaded checkpoint", whole)
    _read(stage, read)
    joined = 0
    for layout in stage.layouts:
        gated = set(_gated(layout.job.model.trainable))
        joined += state_bytes(layout, lambda t: t.elements * (t in gated))  # noqa: B023
    _adopt(stage, held, _on_host(stage, "joined state of gated MLPs", joined), in_turns=True)
    if offloaded_shares(stage.optimizer):
        stage.job.remarks.gaps.append(_KEPT_STATE)


def _load_and_scatter(stage: Stage, read: Counts) -> None:
    """Write a resume in which one rank of each data group loads the state and scatters it."""
    if stage.layout.optimizer_sees != "flat pieces":
        _load_own_ranges(stage, read)
        return
    out, sizes = stage.out, [_at_each_target(each, state_bytes(each)) for each in stage.layouts]
    held = _on_host(stage, "loaded checkpoint", sum(sizes))
    out.scratch("pickled state", Category.CHECKPOINT, np.max(sizes, axis=0), "host")
    _read(stage, read)
    buffers = []
    for layout in stage.layouts:
        # A scatter takes as long as a broadcast: all of it leaves the one rank.
        size, group = state_bytes(layout), layout.shard_group
        out.wait(out.collective("scattered state", "broadcast", size, group, root=0))
        for buckets in _buckets_by_buffer(stage, layout):
            # The sender pads a copy of each bucket while it holds the last one's.
            padded = _at_each_target(layout, 2 * FP32 * max(buckets))
            buffers.append(padded + _on_every_rank(layout, 3 * FP32 * sum(buckets) // group.size))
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
    moved = held_bytes(stage.layouts) - _offloaded_bytes(stage)
    out.copy("copy to device", moved, "pcie", releases=tuple(held))


def _offloaded_bytes(stage: Stage) -> Counts:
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


def _at_each_target(layout: Layout, size: int) -> Counts:
    """Return `size` for the rank at the target's position in each data group, and otherwise 0."""
    job, group = layout.job, layout.data_group
    ranks, sizes = job.mesh.ranks_of(layout.pipeline_rank), at_target(job, 0)
    position = group.position_of(np.array(job.settings.checkpoint.target_rank))
    sizes[ranks[group.position_of(ranks) == position]] = size
    return sizes


def _on_every_rank(layout: Layout, size: int) -> Counts:
    """Return `size` for each rank of the layout's pipeline rank, and 0 for the others."""
    return layout.per_rank(np.full(layout.ownership.ranks, size))


def _buckets_by_buffer(stage: Stage, layout: Layout) -> list[list[int]]:
    """Return the padded elements of a layout's buckets, in a list for each chunk of the model."""
    own = [bucket for bucket in stage.buckets if stage.layout_of(bucket) is layout]
    chunks = (set(chunk.tensors) for chunk in stage.job.chunks)
    buffers = ([stage.padded_elements(b) for b in own if b[0] in chunk] for chunk in chunks)
    return [buckets for buckets in buffers if buckets]


def _other_buffers(old: Sequence[Layout], new: Sequence[Layout]) -> str | None:
    """Return why the move fails, as the state is named by model-parallel rank and bucket."""
    if old[0].optimizer_sees != "flat pieces":
        return _other_owners(old, new)
    before, after = old[0].job, new[0].job
    was, now = degrees_of(before), degrees_of(after)
    changes = [
        f"{axis} from {was[axis]} to {now[axis]}"
        for axis in DEGREES
        if axis != "context" and was[axis] != now[axis]
    ]
    if not changes and before.pipeline.blocks != after.pipeline.blocks:
        changes = ["the blocks in each chunk"]
    if not changes:
        return _other_owners(old, new)
    return (
        "the optimizer's state is saved as each rank's flat buffers, so only the data axes may "
        f"change, and this changes {' and '.join(changes)}; save once with checkpoint.mode "
        "fully_reshardable, or load the weights alone"
    )


def _other_owners(old: Sequence[Layout], new: Sequence[Layout]) -> str | None:
    """Return why the move fails, as the layer-wise optimizer saves for a fixed number of ranks."""
    before, after = old[0], new[0]
    is_layer_wise = before.zero_stage and before.optimizer_sees == "tensors"
    if not is_layer_wise or before.data_group.size == after.data_group.size:
        return None
    return (
        f"the layer-wise optimizer saves for a fixed {before.data_group.size} ranks along data "
        f"and context, and the new job has {after.data_group.size}"
    )


_BUCKETS = replace(
    DISTRIBUTED,
    save=_save_own_files,
    files=_bucket_files,
    obstacle=_other_buffers,
    resume=_load_own_ranges,
)
_GATHERED_BUCKETS = Format(
    "gathered on one host",
    _save_through_first_device,
    _gathered_bucket_files,
    partial(_reads_whole_state, _at_each_target),
    _load_and_scatter,
    obstacle=_other_buffers,
)
_EVERY_HOST = Format(
    "gathered on every host",
    partial(_gather_buckets, where=_on_every_rank, device_copies=2),
    _model_space_files,
    partial(_reads_whole_state, _on_every_rank),
    _load_whole_state,
    obstacle=_other_owners,
)

FORMATS: Formats = {
    "sharded": _BUCKETS,
    "consolidated": _GATHERED_BUCKETS,
    "async": replace(_BUCKETS, call=ASYNC.call, save=_save_async_own_files),
    "dp_reshardable": _BUCKETS,
    "fully_sharded_model_space": replace(
        _BUCKETS,
        files=_model_space_files,
        obstacle=_other_owners,
        note="Megatron-Core 0.16.1 refuses the flattened ranges of fully_sharded_model_space; it "
        "is simulated as it was meant to work.",
    ),
    "dp_zero_gather_scatter": _GATHERED_BUCKETS,
    "fully_reshardable": _EVERY_HOST,
    "fully_reshardable_mem_efficient": replace(
        _EVERY_HOST,
        call=_GATHERED_BUCKETS.call,
        save=partial(_gather_buckets, where=_at_each_target, device_copies=0),
        files=_gathered_model_space_files,
    ),
}
