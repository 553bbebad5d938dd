"""The bytes that each rank writes in a save."""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zsim.frameworks.layout import Layout
from zsim.frameworks.moments import moment_width
from zsim.frameworks.weights import scales_of
from zsim.hardware.cluster import Counts
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.partition.placement import Replicated


class Files(NamedTuple):
    """Each is a vector over all ranks. On a mesh, every data group repeats the same."""

    optimizer: Counts
    weights: Counts
    frozen: Counts

    @property
    def total(self) -> Counts:
        return self.optimizer + self.weights + self.frozen


def bytes_saved(layout: Layout, files: Files) -> int:
    """Of the layout's part of the model."""
    return int(files.total[layout.data_group.members(0)].sum())


def state_widths(layout: Layout) -> dict[Tensor, float]:
    """Bytes of optimizer state per element, for each trainable tensor."""
    master = 0 if layout.master_is_parameter else layout.master_width
    return {
        tensor: master + len(group.rule.moments) * moment_width(layout, group, tensor)
        for group in layout.job.groups
        for tensor in group.trainable
    }


def whole_state_bytes(layout: Layout) -> int:
    return sum(round(tensor.elements * width) for tensor, width in state_widths(layout).items())


def own_state_bytes(layout: Layout) -> Counts:
    """Per rank of the shard group."""
    return layout.moment_bytes() + layout.master_bytes() * (not layout.master_is_parameter)


def held_bytes(layouts: Sequence[Layout]) -> Counts:
    """Per rank, the parameters and optimizer state that it keeps of some layouts, and saves."""
    held = (
        own_state_bytes(each) + each.stored_parameter_bytes(saved_weights(each)) for each in layouts
    )
    return sum(map(on_all_ranks, layouts, held), np.zeros(1, dtype=np.int64))


def saved_frozen(layout: Layout) -> Tensors:
    job = layout.job
    return () if job.settings.checkpoint.exclude_frozen_parameters else job.model.frozen


def saved_weights(layout: Layout) -> Tensors:
    model = layout.job.model
    return model.tensors if saved_frozen(layout) else model.trainable


def whole_bytes(layout: Layout, tensors: Tensors) -> int:
    """Of weights in a file, where quantized ones have their scales with them."""
    return layout.stored_bytes(tensors, elements_of) + scales_of(tensors)


def rounded(sizes: NDArray[Any]) -> Counts:
    return np.asarray(np.rint(sizes), dtype=np.int64)


def under_every_name(tensors: Tensors) -> Tensors:
    return tuple(t for t in tensors for _ in (t.name, *t.aliases))


def at_target(layout: Layout, size: int) -> Counts:
    """On a mesh each data group has a target: the rank at the stated one's position."""
    job, group = layout.job, layout.data_group
    positions = group.position_of(np.arange(job.cluster.ranks))
    return np.where(positions == positions[job.settings.checkpoint.target_rank], size, 0)


def target_seat(layout: Layout) -> int:
    """The target's position in its shard group."""
    target = np.array(layout.job.settings.checkpoint.target_rank)
    return int(layout.shard_group.position_of(target))


def on_all_ranks(layout: Layout, values: Counts) -> Counts:
    """A vector over the shard group, repeated for every other."""
    return values[layout.shard_group.position_of(np.arange(layout.job.cluster.ranks))]


def one_file(layout: Layout) -> Files:
    """The target writes everything. Gathering makes a separate copy of a tied weight per name."""
    return Files(at_target(layout, whole_state_bytes(layout)), *_whole_weights(layout))


def targets_own_file(layout: Layout) -> Files:
    own = own_state_bytes(layout)[target_seat(layout)]
    return Files(at_target(layout, own), *_whole_weights(layout))


def missing_state(layout: Layout) -> dict[str, int]:
    """Elements whose optimizer state no file holds, by tensor."""
    settings, lacking = layout.job.settings.checkpoint, {}
    seat = target_seat(layout)
    for tensor in layout.job.model.trainable if settings.only_target else ():
        pieces = layout.ownership[tensor].pieces()
        if count := tensor.elements - int(pieces.elements[pieces.rank == seat].sum()):
            lacking[tensor.name] = count
    return lacking


def distributed_files(layout: Layout) -> Files:
    """Owners write their parts. An item that all hold goes to the rank with least so far."""
    ownership, ranks = layout.ownership, layout.data_group.size
    widths = state_widths(layout)
    weights = under_every_name(saved_weights(layout))
    items = [(1 if t.trainable else 2, t, layout.stored_width_of(t)) for t in weights]
    items += [(0, tensor, width) for tensor, width in widths.items()]
    parts: dict[tuple[int, float], list[Tensor]] = {}
    held_by_all = [(2, size) for t in weights if t.dtype and (size := scales_of((t,)))]
    for line, tensor, width in items:
        in_parts = line == 0 or layout.shards_parameters
        if in_parts and ownership.ranks > 1 and not isinstance(ownership[tensor], Replicated):
            parts.setdefault((line, width), []).append(tensor)
        else:
            held_by_all.append((line, round(tensor.elements * width)))
    lines = np.zeros((3, ranks), dtype=np.int64)
    copies = layout.replica_group.size
    for (line, width), tensors in parts.items():
        sizes = rounded(ownership.owned(tensors) * width)
        lines[line] += ((sizes + np.arange(copies)[:, None]) // copies).ravel()
    totals = lines.sum(axis=0)
    lightest = np.argsort(totals, kind="stable")[: len(held_by_all)].tolist()
    loads = [(int(totals[rank]), rank) for rank in lightest]
    for line, size in held_by_all:
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + size, rank))
        lines[line, rank] += size
    return Files(*lines[:, layout.data_group.position_of(np.arange(layout.job.cluster.ranks))])


def deepspeed_files(layout: Layout) -> Files:
    """Stage 3 writes no trainable weights: they are recovered from the master copy.

    From stage 2 on, frozen weights are written as fragments: in stage 2, a second whole copy.
    """
    job, ownership = layout.job, layout.ownership
    first = np.arange(job.cluster.ranks) == 0
    state = layout.master_bytes() + layout.moment_bytes()
    frozen, weight_bytes = saved_frozen(layout), job.precision.weight_bytes
    if layout.shards_parameters:
        return Files(state, 0 * state, weight_bytes(frozen, ownership.stored) + scales_of(frozen))
    weights = weight_bytes(job.model.trainable, ownership.padded_elements)
    fragments = weight_bytes(frozen) if layout.stage == 2 else 0
    optimizer = state if layout.stage else first * state[0]
    return Files(optimizer, first * weights, first * (whole_bytes(layout, frozen) + fragments))


def _whole_weights(layout: Layout) -> tuple[Counts, Counts]:
    def written(tensors: Tensors) -> Counts:
        copies = under_every_name(tensors) if layout.shards_parameters else tensors
        return at_target(layout, whole_bytes(layout, copies))

    return written(layout.job.model.trainable), written(saved_frozen(layout))
