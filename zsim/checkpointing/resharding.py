"""What a job with other ranks or another mesh needs of a checkpoint, and who wrote it.

Moves are listed into the first shard group of each part of the model, and other groups repeat them.
A move's region is the slices of the whole tensor that an old and a new piece share, and its range
counts that region's elements. A fused matrix is listed as its parts, taken to lie one after the
other in each piece.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from zsim.checkpointing.files import rounded, saved_weights, state_widths
from zsim.checkpointing.pieces import corners, first_ranks, is_replica, model_group
from zsim.job.job import Job
from zsim.job.layout import Layout
from zsim.mesh import Counts
from zsim.model.tensors import Tensor
from zsim.partition.placement import Placement, Replicated
from zsim.partition.reshard import Box, Moves, chunks_between, moves_between, within
from zsim.partition.strategies import cut_rows
from zsim.scenario.parallel import DEGREES

_EXPERT_DEGREES = ("expert", "expert_tensor")


class RegionMoves(NamedTuple):
    """Holds the moves of one box of a tensor. Ranges count its elements, and ranks are global."""

    tensor: str
    region: str
    """The box, as slices of the whole tensor."""
    moves: Moves
    width: float
    """Bytes per element."""


class PlacedTensor(NamedTuple):
    """Says where one tensor lies in one layout. The arrays have a row for each data group."""

    name: str
    placement: Placement
    offset: int
    """Where it starts in a piece that fuses it with others."""
    low: Counts
    high: Counts
    """The corners of each data group's piece in the whole tensor."""
    ranks: Counts
    """The data group's first shard group."""
    width: float

    def box(self, row: int, low: Counts, high: Counts) -> Box:
        """Return a region of the whole tensor as a box in one data group's piece."""
        corner = self.low[row]
        sizes = (self.high[row] - corner, low - corner, high - corner)
        return Box(self.offset, *(tuple(each.tolist()) for each in sizes))

    def side(self, row: int, low: Counts, high: Counts) -> tuple[Placement, Box]:
        """Return that box together with the placement that it lies in."""
        return self.placement, self.box(row, low, high)


def blocks_between(old: Sequence[Layout], new: Sequence[Layout]) -> Iterator[RegionMoves]:
    """Yield the moves into each new data group's first shard group. Other groups repeat them."""
    sources = {part.name: part for layout in old for part in _sharded(layout, once=True)}
    known: dict[tuple[object, ...], Moves] = {}  # Blocks and tensor ranks repeat each other.
    for after in (part for layout in new for part in _sharded(layout, once=False)):
        before = sources[after.name]
        for i, j, low, high in overlaps(before, after):
            if (sides := (before.side(i, low, high), after.side(j, low, high))) not in known:
                known[sides] = moves_between(*(within(*side) for side in sides))
            moves = known[sides]
            moves = moves._replace(
                old_rank=before.ranks[i, moves.old_rank], new_rank=after.ranks[j, moves.new_rank]
            )
            region = ", ".join(f"{a}:{b}" for a, b in zip(low, high, strict=True))
            yield RegionMoves(after.name, f"[{region}]", moves, before.width)


def overlaps(
    before: PlacedTensor, after: PlacedTensor
) -> Iterator[tuple[int, int, Counts, Counts]]:
    """Yield each old and new data group that share a region of a tensor, and its two corners."""
    low = np.maximum(after.low[:, None], before.low)
    high = np.minimum(after.high[:, None], before.high)
    for j, i in np.argwhere((low < high).all(axis=2)).tolist():
        yield i, j, low[j, i], high[j, i]


def placed_tensors(
    layout: Layout, shares: Mapping[Tensor, tuple[Placement, float]], once: bool
) -> Iterator[PlacedTensor]:
    """Yield tensors, given with their placement and width, under the model's own names.

    A vocabulary's padding is left out, and with `once` so are replicas and tied copies.
    """
    whole = {t.name: t for t in layout.job.whole.model.tensors}
    firsts = first_ranks(layout)
    groups = np.array([layout.shard_group.members(first) for first in firsts.tolist()])
    for tensor, (placement, width) in shares.items():
        if once and tensor.copy_of:
            continue
        kept = ~is_replica(layout, tensor, firsts) if once else slice(None)
        offset = 0
        for part in (whole[name] for name in tensor.fuses or ((tensor.copy_of or tensor).name,)):
            shape = _share_of(part, tensor)
            low = corners(layout, tensor, shape, firsts[kept])
            high = np.minimum(low + np.array(shape, dtype=np.int64), np.array(part.shape, np.int64))
            yield PlacedTensor(part.name, placement, offset, low, high, groups[kept], width)
            offset += int(np.prod(shape))


def _sharded(layout: Layout, once: bool) -> Iterator[PlacedTensor]:
    widths = state_widths(layout)
    if layout.shards_parameters:
        widths = {t: widths.get(t, 0) + layout.stored_width_of(t) for t in saved_weights(layout)}
    return placed_tensors(layout, {t: (layout.ownership[t], w) for t, w in widths.items()}, once)


def _share_of(part: Tensor, piece: Tensor) -> tuple[int, ...]:
    """Return the shape of `part` in a piece, which may fuse equal shares of several tensors."""
    if not piece.fuses:
        return piece.shape
    return -(-part.shape[0] * piece.shape[0] // piece.whole_shape[0]), *piece.shape[1:]


class ChunkReads(NamedTuple):
    """Holds the bytes that each rank reads, and those of the largest item among them."""

    total: Counts
    largest: Counts


def chunks_read(old: Sequence[Layout], new: Sequence[Layout]) -> ChunkReads:
    """Return what the `new` ranks read of the `old` checkpoint: every chunk they overlap, whole."""
    total, largest = np.zeros((2, new[0].job.cluster.ranks))
    sources = {key: part for layout in old for key, part in _items(layout, once=True)}
    known: dict[tuple[object, ...], tuple[Counts, Counts]] = {}  # Blocks repeat each other.
    for layout in new:
        sums, tops = np.zeros((2, len(first_ranks(layout)), layout.ownership.ranks))
        for key, after in _items(layout, once=False):
            before, is_state = sources[key], key[1]
            # Each moment, and the master copy, is an item of its own.
            widest = max(layout.master_width, layout.job.precision.moment_bytes)
            item_width = min(before.width, widest) if is_state else before.width
            for i, j, low, high in overlaps(before, after):
                whole = before.box(i, before.low[i], before.high[i])
                sides = (before.side(i, low, high), after.side(j, low, high), whole)
                if (case := (*sides, layout.ownership.ranks)) not in known:
                    known[case] = chunks_between(*sides, layout.ownership.ranks)
                elements, most = known[case]
                sums[j] += elements * before.width
                tops[j] = np.maximum(tops[j], most * item_width)
        ranks = layout.job.mesh.ranks_of(layout.pipeline_rank)
        seats = model_group(layout).position_of(ranks), layout.shard_group.position_of(ranks)
        total[ranks] += sums[seats]
        largest[ranks] = np.maximum(largest[ranks], tops[seats])
    return ChunkReads(rounded(total), rounded(largest))


def _items(layout: Layout, once: bool) -> Iterator[tuple[tuple[str, bool], PlacedTensor]]:
    """Yield the parts of weights and of optimizer state, by name and by whether they are state."""
    weights = {t: layout.stored_width_of(t) for t in saved_weights(layout)}
    for is_state, widths in ((False, weights), (True, state_widths(layout))):
        shares = {t: (_chunks(layout, t, is_state), width) for t, width in widths.items()}
        for part in placed_tensors(layout, shares, once):
            yield (part.name, is_state), part


def _chunks(layout: Layout, tensor: Tensor, is_state: bool) -> Placement:
    ranks = layout.ownership.ranks
    if not (is_state or layout.shards_parameters):
        return Replicated(tensor.elements, ranks)
    if layout.flats:  # A sharded state dict cuts flat parameters again, into tensors' rows.
        return cut_rows(math.prod(tensor.shape[:1]), math.prod(tensor.shape[1:]), ranks)
    return layout.ownership[tensor]


def degrees_of(job: Job) -> dict[str, int]:
    """Return the job's parallel degrees. The experts' are 1 in a model that has none."""
    degrees = {axis: job.mesh.size(axis) for axis in DEGREES}
    has_experts = any(t.is_expert for t in job.whole.model.tensors)
    return degrees if has_experts else degrees | dict.fromkeys(_EXPERT_DEGREES, 1)
