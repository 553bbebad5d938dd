"""What another job reads of a distributed checkpoint: every chunk that it overlaps, whole."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from zsim.checkpointing.files import rounded, saved_weights, state_widths
from zsim.checkpointing.moves import Part, overlaps, parts_in
from zsim.checkpointing.pieces import first_ranks, model_group
from zsim.job.layout import Layout
from zsim.mesh import Counts
from zsim.model.tensors import Tensor
from zsim.partition.placement import Placement, Replicated
from zsim.partition.reshard import chunks_between
from zsim.partition.strategies import cut_rows


class Reads(NamedTuple):
    """The bytes that each rank reads, and those of the largest single item among them."""

    total: Counts
    largest: Counts


def chunks_read(old: Sequence[Layout], new: Sequence[Layout]) -> Reads:
    """Return what each rank of the `new` layouts reads of the checkpoint of the `old` ones."""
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
    return Reads(rounded(total), rounded(largest))


def _items(layout: Layout, once: bool) -> Iterator[tuple[tuple[str, bool], Part]]:
    """Yield the parts of weights and of optimizer state, by name and by whether they are state."""
    weights = {t: layout.stored_width_of(t) for t in saved_weights(layout)}
    for is_state, widths in ((False, weights), (True, state_widths(layout))):
        shares = {t: (_chunks(layout, t, is_state), width) for t, width in widths.items()}
        for part in parts_in(layout, shares, once):
            yield (part.name, is_state), part


def _chunks(layout: Layout, tensor: Tensor, is_state: bool) -> Placement:
    ranks = layout.ownership.ranks
    if not (is_state or layout.shards_parameters):
        return Replicated(tensor.elements, ranks)
    if layout.flats:  # FSDP1 cuts each tensor by rows for its sharded state dict.
        return cut_rows(math.prod(tensor.shape[:1]), math.prod(tensor.shape[1:]), ranks)
    return layout.ownership[tensor]
