"""The strategies that give tensors owners. Each is a pure function of a `PartitionRequest`."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import accumulate

from zsim.model.tensors import Tensor, Tensors
from zsim.partition.packing import Bins, fullest, largest_first, pack
from zsim.partition.placement import Cut, Placement, Ranges, Replicated, Strided, Whole

_HYBRID_SLACK = 0.01


@dataclass(frozen=True, kw_only=True)
class PartitionRequest:
    """A framework hands this to a strategy: the tensors to place, and how it groups them."""

    ranks: int
    tensors: Tensors
    """They are in module order, frozen ones included."""
    groups: tuple[Tensors, ...]
    """These are the same tensors by optimizer group."""
    flats: tuple[Tensors, ...]
    """These are the buffers that `slice` cuts. They hold exactly the tensors that need an owner."""
    buckets: tuple[Tensors, ...]
    """These are the same tensors as in `flats`, by gradient bucket."""
    elsewhere: Callable[[], Collection[str]] = frozenset
    """This returns the names of the job's other tensors, which other stages or groups hold."""
    tensor_alignment: int = 1
    """In a flat buffer, each tensor starts on a multiple of this."""
    flat_multiple: int = 1
    """A flat buffer is padded to a multiple of this and of the rank count."""
    stride: int = 1
    weight: Callable[[Tensor], int] = lambda tensor: tensor.elements
    """This returns a trainable tensor's load on its owner: bytes of state, or `update_weight`."""
    update_weight: Callable[[Tensor], int] = lambda tensor: tensor.elements
    """This returns the nanoseconds that it takes to update a whole tensor."""

    @property
    def sharded(self) -> Tensors:
        """Return the tensors that need an owner, in module order."""
        needed = {t for flat in self.flats for t in flat}
        return tuple(t for t in self.tensors if t in needed)

    def only(self, kept: Collection[Tensor]) -> "PartitionRequest":
        """Return the same request for the tensors in `kept` alone."""

        def within(lists: tuple[Tensors, ...]) -> tuple[Tensors, ...]:
            return tuple(filter(None, (tuple(t for t in ts if t in kept) for ts in lists)))

        return replace(
            self,
            elsewhere=lambda: {*self.elsewhere(), *(t.name for t in self.tensors if t not in kept)},
            tensors=tuple(t for t in self.tensors if t in kept),
            groups=within(self.groups),
            flats=within(self.flats),
            buckets=within(self.buckets),
        )


Placements = dict[str, Placement]
Strategy = Callable[[PartitionRequest], Placements]


def greedy(request: PartitionRequest) -> Placements:
    """Give whole tensors, largest first, to the least loaded rank, as ZeroRedundancyOptimizer."""
    loads = [(0, rank) for rank in range(min(request.ranks, len(request.tensors)))]
    placements: Placements = {}
    for group in request.groups:
        for tensor in sorted(group, key=lambda t: -t.elements):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + tensor.elements, rank))
            placements[tensor.name] = Whole(tensor.elements, rank)
    return placements


def round_robin(request: PartitionRequest) -> Placements:
    """Assign whole tensors in module order, each `stride` ranks after the last."""
    return {
        t.name: Whole(t.elements, index * request.stride % request.ranks)
        for index, t in enumerate(request.sharded)
    }


def sorted_round_robin(request: PartitionRequest) -> Placements:
    """Assign whole tensors round-robin by descending shape, as KellerJordan/Muon."""
    tensors = sorted(request.sharded, key=lambda t: t.shape, reverse=True)
    return {t.name: Whole(t.elements, index % request.ranks) for index, t in enumerate(tensors)}


def snake(request: PartitionRequest) -> Placements:
    """Assign whole tensors back and forth, smallest first, as Megatron's layer-wise optimizer."""
    needed = set(request.sharded)
    tensors = [t for group in request.groups for t in group if t in needed]
    placements: Placements = {}
    for index, tensor in enumerate(sorted(tensors, key=lambda t: t.elements)):
        lap, position = divmod(index, request.ranks)
        placements[tensor.name] = Whole(
            tensor.elements, request.ranks - 1 - position if lap % 2 else position
        )
    return placements


def round_robin_scalar(request: PartitionRequest) -> Placements:
    """Give element i of the flattened model to rank i mod W. This map is for teaching."""
    tensors = request.sharded
    offsets = accumulate((t.elements for t in tensors), initial=0)
    return {
        t.name: Strided(t.elements, offset % request.ranks, request.ranks)
        for t, offset in zip(tensors, offsets, strict=False)
    }


def flat_slice(request: PartitionRequest) -> Placements:
    """Flatten each optimizer group (each block in stage 3) and cut it equally."""
    return _cut_each(request.flats, request)


def bucket_slice(request: PartitionRequest) -> Placements:
    """Flatten each gradient bucket and cut it equally, as Megatron."""
    return _cut_each(request.buckets, request)


def tensor_slice(request: PartitionRequest) -> Placements:
    """Flatten each tensor and cut it equally, as DeepSpeed's stage 3."""
    return {t.name: cut_rows(t.elements, 1, request.ranks) for t in request.sharded}


def rows(request: PartitionRequest) -> Placements:
    """Cut each tensor on its first dimension, as FSDP2."""
    return {
        t.name: cut_rows(math.prod(t.shape[:1]), math.prod(t.shape[1:]), request.ranks)
        for t in request.sharded
    }


def replicated(request: PartitionRequest) -> Placements:
    """Shard nothing: every rank keeps and updates the whole tensor."""
    return {t.name: Replicated(t.elements, request.ranks) for t in request.sharded}


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def cut_rows(count: int, width: int, ranks: int) -> Cut:
    """Return `count` rows of `width` elements, padded so that each rank has as many."""
    padded = _round_up(count, ranks) * width
    return Cut(count * width, 0, padded // ranks, padded - count * width)


def _cut_each(flats: tuple[Tensors, ...], request: PartitionRequest) -> Placements:
    placements: Placements = {}
    for flat in filter(None, flats):
        aligned = (_round_up(t.elements, request.tensor_alignment) for t in flat[:-1])
        starts = list(accumulate(aligned, initial=0))
        size = _round_up(
            starts[-1] + flat[-1].elements, math.lcm(request.flat_multiple, request.ranks)
        )
        for t, start, end in zip(flat, starts, [*starts[1:], size], strict=True):
            placements[t.name] = Cut(
                t.elements, start, size // request.ranks, end - start - t.elements
            )
    return placements


def balanced(request: PartitionRequest) -> Placements:
    """Pack whole tensors as evenly as a search can, and never worse than greedy."""
    tensors = [t for t in request.sharded if t.trainable]
    start = greedy(request)
    baseline = [int(start[t.name].pieces().rank[0]) for t in tensors]
    owners = pack([request.weight(t) for t in tensors], request.ranks, baseline)
    return _whole(tensors, owners) | _frozen(request)


def hybrid(request: PartitionRequest) -> Placements:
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
    split_up = _split_to_level({t: weights[t] for t in tensors[:split]}, loads)
    return split_up | _whole(tensors[split:], owners) | _frozen(request)


def _split_to_level(weights: dict[Tensor, int], loads: list[int]) -> Placements:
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


def _frozen(request: PartitionRequest) -> Placements:
    """Place the frozen tensors, which their owners store where parameters are sharded."""
    tensors = [t for t in request.sharded if not t.trainable]
    return _whole(tensors, largest_first([t.elements for t in tensors], request.ranks))


def _whole(tensors: list[Tensor], owners: Bins) -> Placements:
    return {t.name: Whole(t.elements, rank) for t, rank in zip(tensors, owners, strict=True)}
