"""The bytes that each rank writes in a save."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zsim.frameworks.layout import Layout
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


def state_widths(layout: Layout) -> dict[Tensor, int]:
    """Bytes of optimizer state per element, for each trainable tensor."""
    master = 0 if layout.master_is_parameter else layout.master_width
    return {
        tensor: master + len(group.rule.moments) * layout.job.precision.moment_bytes
        for group in layout.job.groups
        for tensor in group.trainable
    }


def whole_state_bytes(layout: Layout) -> int:
    return sum(tensor.elements * width for tensor, width in state_widths(layout).items())


def own_state_bytes(layout: Layout) -> Counts:
    """Per rank of the shard group."""
    return layout.moment_bytes() + layout.master_bytes() * (not layout.master_is_parameter)


def held_bytes(layouts: Sequence[Layout]) -> Counts:
    """Per rank, the parameters and optimizer state that it keeps of some layouts."""
    held = (own_state_bytes(layout) + layout.stored_parameter_bytes() for layout in layouts)
    return sum(map(on_all_ranks, layouts, held), np.zeros(1, dtype=np.int64))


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
    model, ownership, ranks = layout.job.model, layout.ownership, layout.data_group.size
    widths = state_widths(layout)
    weights = under_every_name(model.tensors)
    items = [(1 if t.trainable else 2, t, layout.stored_width) for t in weights]
    items += [(0, tensor, width) for tensor, width in widths.items()]
    parts: dict[tuple[int, int], list[Tensor]] = {}
    held_by_all = []
    for line, tensor, width in items:
        in_parts = line == 0 or layout.shards_parameters
        if in_parts and ownership.ranks > 1 and not isinstance(ownership[tensor], Replicated):
            parts.setdefault((line, width), []).append(tensor)
        else:
            held_by_all.append((line, tensor.elements * width))
    lines = np.zeros((3, ranks), dtype=np.int64)
    copies = layout.replica_group.size
    for (line, width), tensors in parts.items():
        sizes = ownership.owned(tensors) * width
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
    """Stage 3 writes no trainable weights: they are recovered from the master copy."""
    job, ownership = layout.job, layout.ownership
    first = np.arange(job.cluster.ranks) == 0
    state = layout.master_bytes() + layout.moment_bytes()
    frozen, width = job.model.frozen, job.precision.parameter_bytes
    if layout.shards_parameters:
        return Files(state, 0 * state, ownership.stored(frozen) * width)
    weights = ownership.padded_elements(job.model.trainable) * width
    optimizer = state if layout.stage else first * state[0]
    return Files(optimizer, first * weights, first * elements_of(frozen) * width)


def _whole_weights(layout: Layout) -> tuple[Counts, Counts]:
    def written(tensors: Tensors) -> Counts:
        copies = under_every_name(tensors) if layout.shards_parameters else tensors
        return at_target(layout, elements_of(copies) * layout.stored_width)

    return written(layout.job.model.trainable), written(layout.job.model.frozen)
