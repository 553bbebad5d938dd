"""The bytes that each rank writes in a save.

Sizes leave out framing, which is 5 to 18 kB for each of DeepSpeed's files, and the padding between
Megatron's tensors. On a mesh the first tensor rank writes a replicated tensor, though PyTorch may
pick another.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zsim.checkpointing.pieces import PieceHolders, holders_of, whole_elements
from zsim.job.job import Job
from zsim.job.layout import Layout
from zsim.job.moments import all_moment_bytes, moment_width
from zsim.job.weights import scales_of
from zsim.mesh import Counts
from zsim.model.tensors import Tensor, Tensors
from zsim.partition.placement import Replicated

ElementCount = Callable[[Tensor], int]
"""It counts the elements of a tensor that are meant: those of a rank's piece, or of the whole."""
Weights = Callable[[Layout], Tensors]
"""It chooses which of a layout's weights are meant."""
_OPTIMIZER, _WEIGHTS, _FROZEN = range(3)


class Files(NamedTuple):
    """Holds the bytes that are written, each as a vector over all ranks."""

    optimizer: Counts
    weights: Counts
    frozen: Counts

    @property
    def total(self) -> Counts:
        """Return the bytes that each rank writes."""
        return self.optimizer + self.weights + self.frozen

    @property
    def size(self) -> int:
        """Return the bytes of the whole checkpoint."""
        return int(self.total.sum())


class Saved(NamedTuple):
    """A checkpoint has the layouts of all the job's stages, and the files that they write."""

    layouts: Sequence[Layout]
    files: Files


def summed(files: Iterable[Files]) -> Files:
    """Return the sum of several sets of files, rank by rank."""
    return Files(*(sum(sizes[1:], sizes[0]) for sizes in zip(*files, strict=True)))


def piece_elements(tensor: Tensor) -> int:
    """Return the elements of one rank's piece of the tensor."""
    return tensor.elements


def state_widths(layout: Layout) -> dict[Tensor, float]:
    """Return the bytes of optimizer state per element, for each trainable tensor."""
    master = 0 if layout.master_is_parameter else layout.master_width
    return {
        tensor: master + len(group.rule.moments) * moment_width(layout, group, tensor)
        for group in layout.job.groups
        for tensor in group.trainable
    }


def state_bytes(layout: Layout, count: ElementCount = piece_elements) -> int:
    """Return the bytes of the layout's optimizer state, over all its owners."""
    return sum(round(count(tensor) * width) for tensor, width in state_widths(layout).items())


def weight_bytes(layout: Layout, tensors: Tensors, count: ElementCount = piece_elements) -> int:
    """Return the bytes of weights in a file, where quantized ones have their scales with them."""
    scales = sum(scales_of((t,)) * count(t) // t.elements for t in tensors if t.dtype and count(t))
    return layout.stored_bytes(tensors, lambda some: sum(map(count, some))) + scales


def own_state_bytes(layout: Layout) -> Counts:
    """Return the bytes of optimizer state on each rank of the shard group."""
    if layout.master_is_parameter:
        return all_moment_bytes(layout)
    return all_moment_bytes(layout) + layout.master_bytes()


def held_bytes(layouts: Sequence[Layout]) -> Counts:
    """Return the bytes of weights and optimizer state that each rank holds and that are saved."""
    state = (layout.per_rank(own_state_bytes(layout)) for layout in layouts)
    return sum(state, held_weight_bytes(layouts, saved_weights))


def held_weight_bytes(layouts: Sequence[Layout], weights: Weights) -> Counts:
    """Return the bytes that each rank stores of the chosen weights."""
    held = [layout.per_rank(layout.stored_parameter_bytes(weights(layout))) for layout in layouts]
    return np.asarray(np.sum(held, axis=0))


def saved_frozen(layout: Layout) -> Tensors:
    """Return the frozen tensors that a checkpoint includes."""
    job = layout.job
    return () if job.settings.checkpoint.exclude_frozen_parameters else job.model.frozen


def saved_weights(layout: Layout) -> Tensors:
    """Return all the tensors that a checkpoint includes."""
    model = layout.job.model
    return model.tensors if saved_frozen(layout) else model.trainable


def rounded(sizes: NDArray[Any]) -> Counts:
    """Return the sizes as the nearest integers."""
    return np.asarray(np.rint(sizes), dtype=np.int64)


def under_every_name(tensors: Tensors) -> Tensors:
    """Return the tensors, with a tied weight repeated for each of its names."""
    return tuple(t for t in tensors for _ in (t.name, *t.aliases))


def without_copies(tensors: Iterable[Tensor]) -> Tensors:
    """Return the tensors, but for the tied embedding's copy on the last pipeline rank."""
    return tuple(t for t in tensors if not t.copy_of)


def at_target(job: Job, size: int) -> Counts:
    """Return `size` for the checkpoint's target rank, and 0 for the others."""
    return np.where(np.arange(job.cluster.ranks) == job.settings.checkpoint.target_rank, size, 0)


def full_weights(layout: Layout, tensors: Tensors) -> Tensors:
    """Return a full state dict's tensors. Gathering copies a tied weight for each of its names."""
    return under_every_name(tensors) if layout.shards_parameters else without_copies(tensors)


def one_file(layout: Layout) -> Files:
    """Return the files of a save in which the target writes the whole model."""
    state = state_bytes(layout, lambda t: 0 if t.copy_of else whole_elements(t))
    weights = (
        weight_bytes(layout, full_weights(layout, tensors), whole_elements)
        for tensors in (layout.job.model.trainable, saved_frozen(layout))
    )
    return Files(*(at_target(layout.job, size) for size in (state, *weights)))


def weights_file(layout: Layout) -> Files:
    """Return the files of a save in which the target writes the full weights, and no state."""
    return one_file(layout)._replace(optimizer=at_target(layout.job, 0))


def targets_own_file(layout: Layout) -> Files:
    """Return the files of a save in which the target writes only what it holds."""
    is_target, trainable = at_target(layout.job, 1), layout.job.model.trainable
    alike = np.ones(layout.ownership.ranks, dtype=np.int64)
    weights = (alike * weight_bytes(layout, some) for some in (trainable, saved_frozen(layout)))
    return Files(*(is_target * layout.per_rank(n) for n in (own_state_bytes(layout), *weights)))


def missing_state(*layouts: Layout) -> dict[str, int]:
    """Return the elements whose optimizer state no file holds, by tensor name."""
    lacking, settings = {}, layouts[0].job.settings.checkpoint
    if settings.weights_only:
        return {t.name: whole_elements(t) for each in layouts for t in each.job.model.trainable}
    target = settings.target_rank
    for layout in layouts if settings.only_target else ():
        own = [h for h in holders_of(layout, once=False) if target in h.ranks]
        position = int(layout.shard_group.position_of(np.array(target)))
        for tensor in layout.job.model.trainable:
            written = sum(int(h.owned((tensor,))[position]) for h in own)
            if count := whole_elements(tensor) - written:
                lacking[tensor.name] = count
    return lacking


def distributed_files(layout: Layout) -> Files:
    """Return a distributed checkpoint's files, which have a tied weight under each of its names."""
    return sharded_files(
        layout, under_every_name(saved_weights(layout)), layout.job.model.trainable
    )


def sharded_files(layout: Layout, weights: Tensors, state: Tensors, once: bool = True) -> Files:
    """Return files of some `weights` and some tensors' `state`, with replicas unless `once`."""
    return summed(_assign_writers(each, weights, state) for each in holders_of(layout, once))


def _assign_writers(holders: PieceHolders, weights: Tensors, with_state: Tensors) -> Files:
    """Return who writes what: owners their shards, and the least loaded rank what all hold."""
    layout, elements = holders.layout, holders.elements
    ownership, widths = layout.ownership, state_widths(layout) if with_state else {}
    items = [(_WEIGHTS if t.trainable else _FROZEN, t, layout.stored_width_of(t)) for t in weights]
    items += [(_OPTIMIZER, t, widths[t]) for t in with_state]
    parts: defaultdict[tuple[int, float], list[Tensor]] = defaultdict(list)
    quantized = (t for t in weights if t.dtype and elements(t))
    held_by_all = [(_FROZEN, size) for t in quantized if (size := scales_of((t,)))]
    for kind, tensor, width in items:
        in_parts = kind == _OPTIMIZER or layout.shards_parameters
        if in_parts and ownership.ranks > 1 and not isinstance(ownership[tensor], Replicated):
            parts[kind, width].append(tensor)
        else:
            held_by_all.append((kind, round(elements(tensor) * width)))
    written = np.zeros((3, layout.data_group.size), dtype=np.int64)
    copies = layout.replica_group.size
    for (kind, width), tensors in parts.items():
        sizes = rounded(holders.owned(tensors) * width)
        written[kind] += ((sizes + np.arange(copies)[:, None]) // copies).ravel()
    totals = written.sum(axis=0)
    lightest = np.argsort(totals, kind="stable")[: len(held_by_all)].tolist()
    loads = [(int(totals[rank]), rank) for rank in lightest]
    for kind, size in held_by_all:
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + size, rank))
        written[kind, rank] += size
    return Files(*(holders.spread(sizes, layout.data_group) for sizes in written))
