"""The bytes that each rank writes in a save."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zsim.checkpointing.pieces import Holders, holders_of, whole_elements
from zsim.job.job import Job
from zsim.job.layout import Layout
from zsim.job.moments import all_moment_bytes, moment_width
from zsim.job.weights import scales_of
from zsim.mesh import Counts
from zsim.model.tensors import Tensor, Tensors
from zsim.partition.placement import Replicated

Count = Callable[[Tensor], int]
"""Which elements of a tensor are meant: those of a rank's piece, or of the whole."""
_OPTIMIZER, _WEIGHTS, _FROZEN = range(3)


class Files(NamedTuple):
    """Each is a vector over all ranks."""

    optimizer: Counts
    weights: Counts
    frozen: Counts

    @property
    def total(self) -> Counts:
        return self.optimizer + self.weights + self.frozen

    @property
    def size(self) -> int:
        return int(self.total.sum())


class Saved(NamedTuple):
    """Of the whole job."""

    layouts: Sequence[Layout]
    files: Files


def summed(files: Iterable[Files]) -> Files:
    return Files(*(sum(line[1:], line[0]) for line in zip(*files, strict=True)))


def piece_elements(tensor: Tensor) -> int:
    return tensor.elements


def state_widths(layout: Layout) -> dict[Tensor, float]:
    """Bytes of optimizer state per element, for each trainable tensor."""
    master = 0 if layout.master_is_parameter else layout.master_width
    return {
        tensor: master + len(group.rule.moments) * moment_width(layout, group, tensor)
        for group in layout.job.groups
        for tensor in group.trainable
    }


def state_bytes(layout: Layout, count: Count = piece_elements) -> int:
    return sum(round(count(tensor) * width) for tensor, width in state_widths(layout).items())


def weight_bytes(layout: Layout, tensors: Tensors, count: Count = piece_elements) -> int:
    """In a file, where quantized weights have their scales with them."""
    scales = sum(scales_of((t,)) * count(t) // t.elements for t in tensors if t.dtype and count(t))
    return layout.stored_bytes(tensors, lambda some: sum(map(count, some))) + scales


def own_state_bytes(layout: Layout) -> Counts:
    """Per rank of the shard group."""
    if layout.master_is_parameter:
        return all_moment_bytes(layout)
    return all_moment_bytes(layout) + layout.master_bytes()


def held_bytes(layouts: Sequence[Layout]) -> Counts:
    """Per rank, the parameters and optimizer state that it keeps of some layouts, and saves."""
    held = (
        each.per_rank(own_state_bytes(each) + each.stored_parameter_bytes(saved_weights(each)))
        for each in layouts
    )
    return sum(held, np.zeros(1, dtype=np.int64))


def saved_frozen(layout: Layout) -> Tensors:
    job = layout.job
    return () if job.settings.checkpoint.exclude_frozen_parameters else job.model.frozen


def saved_weights(layout: Layout) -> Tensors:
    model = layout.job.model
    return model.tensors if saved_frozen(layout) else model.trainable


def rounded(sizes: NDArray[Any]) -> Counts:
    return np.asarray(np.rint(sizes), dtype=np.int64)


def under_every_name(tensors: Tensors) -> Tensors:
    return tuple(t for t in tensors for _ in (t.name, *t.aliases))


def without_copies(tensors: Iterable[Tensor]) -> Tensors:
    """Without the tied embedding's second copy, which the last pipeline rank holds."""
    return tuple(t for t in tensors if not t.copy_of)


def at_target(job: Job, size: int) -> Counts:
    return np.where(np.arange(job.cluster.ranks) == job.settings.checkpoint.target_rank, size, 0)


def at_each_target(layout: Layout, size: int) -> Counts:
    """In each of the layout's data groups, on the rank at the stated target's position."""
    job, group = layout.job, layout.data_group
    ranks, sizes = job.mesh.ranks_of(layout.pipeline_rank), at_target(job, 0)
    sizes[ranks[group.position_of(ranks) == _target_position(layout)]] = size
    return sizes


def full_weights(layout: Layout, tensors: Tensors) -> Tensors:
    """In a full state dict. Gathering makes a separate copy of a tied weight per name."""
    return under_every_name(tensors) if layout.shards_parameters else without_copies(tensors)


def one_file(layout: Layout) -> Files:
    """The target writes the whole model."""
    state = state_bytes(layout, lambda t: 0 if t.copy_of else whole_elements(t))
    weights = (
        weight_bytes(layout, full_weights(layout, tensors), whole_elements)
        for tensors in (layout.job.model.trainable, saved_frozen(layout))
    )
    return Files(*(at_target(layout.job, size) for size in (state, *weights)))


def targets_own_file(layout: Layout) -> Files:
    is_target, trainable = at_target(layout.job, 1), layout.job.model.trainable
    alike = np.ones(layout.ownership.ranks, dtype=np.int64)
    weights = (alike * weight_bytes(layout, some) for some in (trainable, saved_frozen(layout)))
    return Files(*(is_target * layout.per_rank(n) for n in (own_state_bytes(layout), *weights)))


def missing_state(*layouts: Layout) -> dict[str, int]:
    """Elements whose optimizer state no file holds, by tensor."""
    lacking, settings = {}, layouts[0].job.settings.checkpoint
    target = settings.target_rank
    for layout in layouts if settings.only_target else ():
        own = [h for h in holders_of(layout, once=False) if target in h.ranks]
        position = int(layout.shard_group.position_of(np.array(target)))
        for tensor in layout.job.model.trainable:
            if count := whole_elements(tensor) - sum(
                int(h.owned((tensor,))[position]) for h in own
            ):
                lacking[tensor.name] = count
    return lacking


def distributed_files(layout: Layout) -> Files:
    """PyTorch's. It tells tensors apart by name, so a tied weight is written under each."""
    weights, state = under_every_name(saved_weights(layout)), layout.job.model.trainable
    return summed(_dealt(holders, weights, state) for holders in holders_of(layout, once=True))


def model_space_files(layout: Layout) -> Files:
    """Megatron's, with each element once."""
    weights, state = map(without_copies, (saved_weights(layout), layout.job.model.trainable))
    return summed(_dealt(holders, weights, state) for holders in holders_of(layout, once=True))


def bucket_files(layout: Layout) -> Files:
    """Megatron's flat buffers as each rank has them, so with the state of replicas too."""
    if layout.optimizer_sees != "flat pieces":
        return model_space_files(layout)
    state = summed(
        _dealt(holders, (), layout.job.model.trainable)
        for holders in holders_of(layout, once=False)
    )
    return _megatron_weights(layout)._replace(optimizer=state.optimizer)


def gathered_bucket_files(layout: Layout) -> Files:
    """The same buffers, from one rank of each data group."""
    state = at_each_target(layout, state_bytes(layout))
    return _megatron_weights(layout)._replace(optimizer=state)


def gathered_model_space_files(layout: Layout) -> Files:
    """Each element once, with the state from one rank of each data group."""
    files, state = _megatron_weights(layout), at_target(layout.job, 0)
    for holders in holders_of(layout, once=True):
        size = state_bytes(layout, lambda t: 0 if t.copy_of else holders.elements(t))  # noqa: B023
        state[holders.ranks] = at_each_target(layout, size)[holders.ranks]
    return files._replace(optimizer=state)


def deepspeed_files(layout: Layout) -> Files:
    """Stage 3 writes no trainable weights: they are recovered from the master copy.

    From stage 2 on, frozen weights are written as fragments: in stage 2, a second whole copy.
    """
    job, ownership = layout.job, layout.ownership
    first = np.arange(job.cluster.ranks) == 0
    state = layout.per_rank(layout.master_bytes() + all_moment_bytes(layout))
    frozen, as_read = saved_frozen(layout), job.precision.weight_bytes
    if layout.shards_parameters:
        shards = layout.per_rank(as_read(frozen, ownership.stored)) + scales_of(frozen)
        return Files(state, 0 * state, shards)
    weights = as_read(job.model.trainable, ownership.padded_elements)
    fragments = as_read(frozen) if layout.zero_stage == 2 else 0
    optimizer = state if layout.zero_stage else first * state[0]
    return Files(optimizer, first * weights, first * (weight_bytes(layout, frozen) + fragments))


def _target_position(layout: Layout) -> int:
    target = np.array(layout.job.settings.checkpoint.target_rank)
    return int(layout.data_group.position_of(target))


def _megatron_weights(layout: Layout) -> Files:
    weights = without_copies(saved_weights(layout))
    return summed(_dealt(holders, weights, ()) for holders in holders_of(layout, once=True))


def _dealt(holders: Holders, weights: Tensors, with_state: Tensors) -> Files:
    """Owners write their parts. An item that all hold goes to the rank with least so far."""
    layout, elements = holders.layout, holders.elements
    ownership, widths = layout.ownership, state_widths(layout) if with_state else {}
    items = [(_WEIGHTS if t.trainable else _FROZEN, t, layout.stored_width_of(t)) for t in weights]
    items += [(_OPTIMIZER, t, widths[t]) for t in with_state]
    parts: defaultdict[tuple[int, float], list[Tensor]] = defaultdict(list)
    quantized = (t for t in weights if t.dtype and elements(t))
    held_by_all = [(_FROZEN, size) for t in quantized if (size := scales_of((t,)))]
    for line, tensor, width in items:
        in_parts = line == _OPTIMIZER or layout.shards_parameters
        if in_parts and ownership.ranks > 1 and not isinstance(ownership[tensor], Replicated):
            parts[line, width].append(tensor)
        else:
            held_by_all.append((line, round(elements(tensor) * width)))
    lines = np.zeros((3, layout.data_group.size), dtype=np.int64)
    copies = layout.replica_group.size
    for (line, width), tensors in parts.items():
        sizes = rounded(holders.owned(tensors) * width)
        lines[line] += ((sizes + np.arange(copies)[:, None]) // copies).ravel()
    totals = lines.sum(axis=0)
    lightest = np.argsort(totals, kind="stable")[: len(held_by_all)].tolist()
    loads = [(int(totals[rank]), rank) for rank in lightest]
    for line, size in held_by_all:
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + size, rank))
        lines[line, rank] += size
    return Files(*(holders.spread(line, layout.data_group) for line in lines))
