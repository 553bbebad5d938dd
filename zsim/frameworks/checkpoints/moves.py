"""Which old rank's state each rank of another job needs, on any two meshes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from zsim.frameworks.checkpoints.files import saved_weights, state_widths
from zsim.frameworks.checkpoints.pieces import corners, first_ranks, is_replica
from zsim.frameworks.layout import Layout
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


class _Pieces(NamedTuple):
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


def blocks_between(old: Sequence[Layout], new: Sequence[Layout]) -> Iterator[Block]:
    """Into the first shard group of each new data group. Any other group repeats them."""
    sources = {pieces.name: pieces for layout in old for pieces in _pieces(layout, once=True)}
    known: dict[tuple[object, ...], Moves] = {}  # Blocks and tensor ranks repeat each other.
    for after in (pieces for layout in new for pieces in _pieces(layout, once=False)):
        before = sources[after.name]
        low = np.maximum(after.low[:, None], before.low)
        high = np.minimum(after.high[:, None], before.high)
        for j, i in np.argwhere((low < high).all(axis=2)).tolist():
            sides = [
                (p.placement, _box(p, k, low[j, i], high[j, i]))
                for p, k in ((before, i), (after, j))
            ]
            if (key := tuple(sides)) not in known:
                known[key] = moves_between(*(within(*side) for side in sides))
            moves = known[key]
            moves = moves._replace(
                old_rank=before.ranks[i, moves.old_rank], new_rank=after.ranks[j, moves.new_rank]
            )
            region = ", ".join(f"{a}:{b}" for a, b in zip(low[j, i], high[j, i], strict=True))
            yield Block(after.name, f"[{region}]", moves, before.width)


def _box(pieces: _Pieces, row: int, low: Counts, high: Counts) -> Box:
    corner = pieces.low[row]
    sizes = (pieces.high[row] - corner, low - corner, high - corner)
    return Box(pieces.offset, *(tuple(each.tolist()) for each in sizes))


def _pieces(layout: Layout, once: bool) -> Iterator[_Pieces]:
    """Under the model's own names, and without a vocabulary's padding."""
    whole = {t.name: t for t in layout.job.whole.model.tensors}
    firsts, widths = first_ranks(layout), state_widths(layout)
    groups = np.array([layout.shard_group.members(first) for first in firsts.tolist()])
    for tensor in saved_weights(layout) if layout.shards_parameters else widths:
        if once and tensor.copy_of:
            continue
        kept = ~is_replica(layout, tensor, firsts) if once else slice(None)
        width = widths.get(tensor, 0) + layout.stored_width_of(tensor) * layout.shards_parameters
        offset = 0
        for part in (whole[name] for name in tensor.fuses or ((tensor.copy_of or tensor).name,)):
            shape = _share_of(part, tensor)
            low = corners(layout, tensor, shape, firsts[kept])
            high = np.minimum(low + np.array(shape, dtype=np.int64), np.array(part.shape, np.int64))
            placement = layout.ownership[tensor]
            yield _Pieces(part.name, placement, offset, low, high, groups[kept], width)
            offset += int(np.prod(shape))


def _share_of(part: Tensor, piece: Tensor) -> tuple[int, ...]:
    """A fused piece holds an equal share of the rows of each of its parts, one after the other."""
    if not piece.fuses:
        return piece.shape
    return -(-part.shape[0] * piece.shape[0] // piece.whole_shape[0]), *piece.shape[1:]
