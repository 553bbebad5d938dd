"""zsim's own strategies, which search for an even map."""

from bisect import bisect_left

from zsim.model.tensors import Tensor, elements_of
from zsim.partition.packing import Bins, fullest, largest_first, pack
from zsim.partition.placement import Ranges, Whole
from zsim.partition.request import Placements, Request
from zsim.partition.strategies import greedy

_HYBRID_SLACK = 0.01


def balanced(request: Request) -> Placements:
    """Whole tensors, packed as evenly as a search can; never worse than greedy."""
    tensors = [t for t in request.sharded if t.trainable]
    start = greedy(request)
    rival = [int(start[t.name].pieces().rank[0]) for t in tensors]
    owners = pack([request.weight(t) for t in tensors], request.ranks, rival)
    return _whole(tensors, owners) | _frozen(request)


def hybrid(request: Request) -> Placements:
    """Whole tensors, but for the few that must be split to come within 1% of the mean."""
    tensors = sorted((t for t in request.sharded if t.trainable), key=lambda t: -t.elements)
    total, ranks = elements_of(tensors), request.ranks
    limit = max(int(total / ranks * (1 + _HYBRID_SLACK)), -(-total // ranks))
    sizes = [t.elements for t in tensors]

    def rest_fits(split: int) -> bool:
        rest = sizes[split:]
        return fullest(rest, pack(rest, ranks, enough=limit)) <= limit

    # If splitting any k tensors lets the rest fit, so does splitting the k largest.
    split = sum(size > limit for size in sizes)
    if not rest_fits(split):
        split = bisect_left(range(len(sizes)), True, lo=split + 1, key=rest_fits)
    owners = pack(sizes[split:], ranks, enough=limit)
    loads = [0] * ranks
    for size, owner in zip(sizes[split:], owners, strict=True):
        loads[owner] += size
    return _pour(tensors[:split], loads) | _whole(tensors[split:], owners) | _frozen(request)


def _pour(tensors: list[Tensor], loads: list[int]) -> Placements:
    """Fill the emptiest ranks to one level."""
    volume = elements_of(tensors)
    level = bisect_left(
        range(max(loads) + volume + 1), volume, key=lambda top: sum(max(top - n, 0) for n in loads)
    )
    rooms = [[rank, level - load] for rank, load in enumerate(loads) if load < level][::-1]
    placements: Placements = {}
    for tensor in tensors:
        ranges, start = [], 0
        while start < tensor.elements:
            rank, room = rooms.pop()
            taken = min(room, tensor.elements - start)
            ranges.append((start, start + taken, rank))
            start += taken
            if taken < room:
                rooms.append([rank, room - taken])
        placements[tensor.name] = Ranges(tensor.elements, tuple(ranges))
    return placements


def _frozen(request: Request) -> Placements:
    """They have no state, but are stored by their owners where parameters are sharded."""
    tensors = [t for t in request.sharded if not t.trainable]
    return _whole(tensors, largest_first([t.elements for t in tensors], request.ranks))


def _whole(tensors: list[Tensor], owners: Bins) -> Placements:
    return {t.name: Whole(t.elements, rank) for t, rank in zip(tensors, owners, strict=True)}
