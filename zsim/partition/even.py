"""zsim's own strategies, which search for an even map."""

import math
from bisect import bisect_left

from zsim.model.tensors import Tensor
from zsim.partition.packing import Bins, fullest, largest_first, pack
from zsim.partition.placement import Ranges, Whole
from zsim.partition.request import Placements, Request
from zsim.partition.strategies import greedy

_HYBRID_SLACK = 0.01


def balanced(request: Request) -> Placements:
    """Pack whole tensors as evenly as a search can, and never worse than greedy."""
    tensors = [t for t in request.sharded if t.trainable]
    start = greedy(request)
    rival = [int(start[t.name].pieces().rank[0]) for t in tensors]
    owners = pack([request.weight(t) for t in tensors], request.ranks, rival)
    return _whole(tensors, owners) | _frozen(request)


def hybrid(request: Request) -> Placements:
    """Keep tensors whole, but for the few that must be split to come within 1% of the mean."""
    trainable = [t for t in request.sharded if t.trainable]
    unit = math.gcd(*(request.weight(t) // t.elements for t in trainable if t.elements)) or 1
    weights = {t: request.weight(t) // unit for t in trainable}
    tensors = sorted(trainable, key=lambda t: -weights[t])
    sizes, ranks = [weights[t] for t in tensors], request.ranks
    limit = max(int(sum(sizes) / ranks * (1 + _HYBRID_SLACK)), -(-sum(sizes) // ranks))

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
    poured = _pour({t: weights[t] for t in tensors[:split]}, loads)
    return poured | _whole(tensors[split:], owners) | _frozen(request)


def _pour(weights: dict[Tensor, int], loads: list[int]) -> Placements:
    """Split the tensors over the emptiest ranks, so that those reach one level."""
    volume = sum(weights.values())
    level = bisect_left(
        range(max(loads) + volume + 1), volume, key=lambda top: sum(max(top - n, 0) for n in loads)
    )
    rooms = [[rank, level - load] for rank, load in enumerate(loads) if load < level][::-1]
    placements: Placements = {}
    for tensor, weight in weights.items():
        ranges, start, each = [], 0, weight // tensor.elements
        while start < tensor.elements:
            rank, room = rooms.pop()
            taken = min(-(-room // each), tensor.elements - start)
            ranges.append((start, start + taken, rank))
            start += taken
            if taken * each < room:
                rooms.append([rank, room - taken * each])
        placements[tensor.name] = Ranges(tensor.elements, tuple(ranges))
    return placements


def _frozen(request: Request) -> Placements:
    """Place the frozen tensors, which their owners store where parameters are sharded."""
    tensors = [t for t in request.sharded if not t.trainable]
    return _whole(tensors, largest_first([t.elements for t in tensors], request.ranks))


def _whole(tensors: list[Tensor], owners: Bins) -> Placements:
    return {t.name: Whole(t.elements, rank) for t, rank in zip(tensors, owners, strict=True)}
