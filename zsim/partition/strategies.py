"""The strategies that frameworks use. Each is a pure function from a Request to placements."""

import heapq
import math
from itertools import accumulate

from zsim.model.tensors import Tensors
from zsim.partition.placement import Cut, Dealt, Replicated, Whole
from zsim.partition.request import Placements, Request


def greedy(request: Request) -> Placements:
    """Give whole tensors, largest first, to the least loaded rank, as ZeroRedundancyOptimizer."""
    loads = [(0, rank) for rank in range(min(request.ranks, len(request.tensors)))]
    placements: Placements = {}
    for group in request.groups:
        for tensor in sorted(group, key=lambda t: -t.elements):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + tensor.elements, rank))
            placements[tensor.name] = Whole(tensor.elements, rank)
    return placements


def round_robin(request: Request) -> Placements:
    """Assign whole tensors in module order, each `stride` ranks after the last."""
    return {
        t.name: Whole(t.elements, index * request.stride % request.ranks)
        for index, t in enumerate(request.sharded)
    }


def sorted_round_robin(request: Request) -> Placements:
    """Assign whole tensors round-robin by descending shape, as KellerJordan/Muon."""
    tensors = sorted(request.sharded, key=lambda t: t.shape, reverse=True)
    return {t.name: Whole(t.elements, index % request.ranks) for index, t in enumerate(tensors)}


def snake(request: Request) -> Placements:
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


def round_robin_scalar(request: Request) -> Placements:
    """Give element i of the flattened model to rank i mod W. This map is for teaching."""
    tensors = request.sharded
    offsets = accumulate((t.elements for t in tensors), initial=0)
    return {
        t.name: Dealt(t.elements, offset % request.ranks, request.ranks)
        for t, offset in zip(tensors, offsets, strict=False)
    }


def flat_slice(request: Request) -> Placements:
    """Flatten each optimizer group (each block in stage 3) and cut it equally."""
    return _cut_each(request.flats, request)


def bucket_slice(request: Request) -> Placements:
    """Flatten each gradient bucket and cut it equally, as Megatron."""
    return _cut_each(request.buckets, request)


def tensor_slice(request: Request) -> Placements:
    """Flatten each tensor and cut it equally, as DeepSpeed's stage 3."""
    return {t.name: cut_rows(t.elements, 1, request.ranks) for t in request.sharded}


def rows(request: Request) -> Placements:
    """Cut each tensor on its first dimension, as FSDP2."""
    return {
        t.name: cut_rows(math.prod(t.shape[:1]), math.prod(t.shape[1:]), request.ranks)
        for t in request.sharded
    }


def replicated(request: Request) -> Placements:
    """Shard nothing: every rank keeps and updates the whole tensor."""
    return {t.name: Replicated(t.elements, request.ranks) for t in request.sharded}


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def cut_rows(count: int, width: int, ranks: int) -> Cut:
    """Return `count` rows of `width` elements, padded so that each rank has as many."""
    padded = round_up(count, ranks) * width
    return Cut(count * width, 0, padded // ranks, padded - count * width)


def _cut_each(flats: tuple[Tensors, ...], request: Request) -> Placements:
    placements: Placements = {}
    for flat in filter(None, flats):
        aligned = (round_up(t.elements, request.tensor_alignment) for t in flat[:-1])
        starts = list(accumulate(aligned, initial=0))
        size = round_up(
            starts[-1] + flat[-1].elements, math.lcm(request.flat_multiple, request.ranks)
        )
        for t, start, end in zip(flat, starts, [*starts[1:], size], strict=True):
            placements[t.name] = Cut(
                t.elements, start, size // request.ranks, end - start - t.elements
            )
    return placements
