"""Which old rank's state each rank of another job needs, on any two meshes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from zsim.checkpointing.files import saved_weights, state_widths
from zsim.checkpointing.pieces import corners, first_ranks, is_replica
from zsim.job.layout import Layout
from zsim.mesh import Counts
from zsim.model.tensors import Tensor
from zsim.partition.placement import Placement
from zsim.partition.reshard import Box, Moves, moves_between, within


class Block(NamedTuple):
    """The moves of one box of a tensor. Ranges count the box's elements, and ranks are global."""

    tensor: str
    region: str
    """The box, as slices of the whole tensor."""
    moves: Moves
    width: float
    """Bytes per element."""


class Part(NamedTuple):
    """One of the model's tensors in one layout. The arrays have a row for each data group."""

    name: str
    placement: Placement
    offset: int
    """Where it starts in a piece that fuses it with others."""
    low: Counts
    high: Counts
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


def blocks_between(old: Sequence[Layout], new: Sequence[Layout]) -> Iterator[Block]:
    """Into the first shard group of each new data group. Any other group repeats them."""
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
            yield Block(after.name, f"[{region}]", moves, before.width)


def overlaps(before: Part, after: Part) -> Iterator[tuple[int, int, Counts, Counts]]:
    """Yield each old and new data group that share a region of a tensor, and its two corners."""
    low = np.maximum(after.low[:, None], before.low)
    high = np.minimum(after.high[:, None], before.high)
    for j, i in np.argwhere((low < high).all(axis=2)).tolist():
        yield i, j, low[j, i], high[j, i]


def parts_in(
    layout: Layout, shares: Mapping[Tensor, tuple[Placement, float]], once: bool
) -> Iterator[Part]:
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
            yield Part(part.name, placement, offset, low, high, groups[kept], width)
            offset += int(np.prod(shape))


def _sharded(layout: Layout, once: bool) -> Iterator[Part]:
    widths = state_widths(layout)
    if layout.shards_parameters:
        widths = {t: widths.get(t, 0) + layout.stored_width_of(t) for t in saved_weights(layout)}
    return parts_in(layout, {t: (layout.ownership[t], w) for t, w in widths.items()}, once)


def _share_of(part: Tensor, piece: Tensor) -> tuple[int, ...]:
    """A fused piece holds an equal share of the rows of each of its parts, one after the other."""
    if not piece.fuses:
        return piece.shape
    return -(-part.shape[0] * piece.shape[0] // piece.whole_shape[0]), *piece.shape[1:]
