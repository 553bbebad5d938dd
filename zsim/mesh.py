"""Ranks numbered over named axes, the groups along those axes, and how a group lies on nodes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]
"""This holds a whole number per rank."""

DENSE_AXES = ("tensor", "context", "data", "pipeline")
EXPERT_AXES = ("expert_tensor", "expert", "expert_data", "pipeline")
"""These form a second grid over the same ranks."""
AXES = (*DENSE_AXES, *EXPERT_AXES[:-1])
_IN_EXPERT_GRID = {"tensor": "expert_tensor", "data": "expert_data"}


@dataclass(frozen=True)
class RankGroup:
    """This tiles all ranks into process groups, as an array's shape and strides would.

    `RankGroup(4, 8)` has four members, eight ranks apart. Tuples give a group over axes that are
    not adjacent, fastest first. A member's *position* is its place in ascending rank order.
    """

    shape: int | tuple[int, ...]
    strides: int | tuple[int, ...] = 1
    axis: str = field(default="data", compare=False)
    """Tables show this name. Groups with the same members are equal under any name."""
    among: tuple[int, ...] | None = None
    """If set, only these positions take part."""

    @cached_property
    def dimensions(self) -> tuple[tuple[int, int], ...]:
        """Return the size and the stride of each dimension."""
        sizes, strides = (np.atleast_1d(each).tolist() for each in (self.shape, self.strides))
        return tuple(zip(sizes, strides, strict=True))

    @cached_property
    def size(self) -> int:
        """Return the number of members that take part."""
        return len(self.among) if self.among else math.prod(size for size, _ in self.dimensions)

    @property
    def stride(self) -> int:
        """Return the stride of the fastest dimension."""
        return self.dimensions[0][1]

    def position_of(self, ranks: Counts) -> Counts:
        """Return each rank's position in its group."""
        positions, weight = ranks * 0, 1
        for size, stride in self.dimensions:
            positions, weight = positions + ranks // stride % size * weight, weight * size
        return positions

    def tile_of(self, ranks: Counts) -> Counts:
        """Return the number of the group that each rank is in."""
        for size, stride in reversed(self.dimensions):
            ranks = ranks // (size * stride) * stride + ranks % stride
        return ranks

    def members(self, rank: int) -> Counts:
        """Return the ranks of the group that `rank` is in, ascending."""
        first = rank - sum(rank // stride % size * stride for size, stride in self.dimensions)
        return first + self._offsets

    def tiles(self, ranks: int) -> Counts:
        """Return the members of every group among so many ranks, a row for each."""
        firsts = np.flatnonzero(self.position_of(np.arange(ranks)) == 0)
        return firsts[:, None] + self._offsets

    def only(self, *positions: int) -> "RankGroup":
        """Return the group of these positions alone, such as a pipeline's first and last."""
        return replace(self, among=tuple(sorted(set(positions))))

    def named(self, axis: str) -> "RankGroup":
        """Return the same group under another name."""
        return replace(self, axis=axis)

    def split(self, size: int) -> tuple["RankGroup", "RankGroup"]:
        """Return groups of `size` neighbouring members, and the groups that lie across those."""
        inner, outer, left = [], [], size
        for length, stride in self.dimensions:
            taken = min(left, length)
            if left % taken or length % taken:
                raise ValueError(f"{self} cannot be split into groups of {size}")
            inner.append((taken, stride))
            outer.append((length // taken, stride * taken))
            left //= taken
        return _group_over(inner, self.axis), _group_over(outer, self.axis)

    @cached_property
    def _offsets(self) -> Counts:
        offsets = np.zeros(1, dtype=np.int64)
        for size, stride in self.dimensions:
            offsets = (np.arange(size)[:, None] * stride + offsets).ravel()
        return offsets[list(self.among)] if self.among else offsets


def _group_over(dimensions: list[tuple[int, int]], axis: str) -> RankGroup:
    """Return the group in its simplest form, so that groups with the same members are equal."""
    merged: list[tuple[int, int]] = []
    for size, stride in sorted((d for d in dimensions if d[0] > 1), key=lambda d: d[1]):
        if merged and math.prod(merged[-1]) == stride:
            merged[-1] = merged[-1][0] * size, merged[-1][1]
        else:
            merged.append((size, stride))
    if len(merged) > 1:
        sizes, strides = zip(*merged, strict=True)
        return RankGroup(sizes, strides, axis)
    size, stride = merged[0] if merged else (1, 1)
    return RankGroup(size, stride, axis)


class ParallelDims(NamedTuple):
    """These are a job's degrees of parallelism. The data axes take the ranks that are left."""

    tensor: int = 1
    context: int = 1
    pipeline: int = 1
    expert: int = 1
    expert_tensor: int = 1
    order: tuple[str, ...] = ("tensor", "context", "expert", "data", "pipeline")
    """The fastest axis comes first. The default is both Megatron's and torchtitan's."""
    virtual_stages: int = 1
    schedule: str | None = None
    """This is None without a pipeline."""

    @property
    def enabled(self) -> set[str]:
        """Return which of tensor, pipeline, context and expert parallelism are in use."""
        return {n for n in ("tensor", "pipeline", "context", "expert") if getattr(self, n) > 1}

    @property
    def ranks_per_replica(self) -> int:
        """Return how many ranks work on one micro-batch."""
        return self.tensor * self.context * self.pipeline

    @property
    def within_stage(self) -> "ParallelDims":
        """Return only the degrees that divide a layer, which decide its shapes and its work."""
        return ParallelDims(self.tensor, self.context, 1, self.expert, self.expert_tensor)


@dataclass(frozen=True)
class Mesh:
    """A mesh lays ranks on a dense grid and an expert grid, whose degrees must divide `ranks`."""

    ranks: int
    dims: ParallelDims = ParallelDims()  # noqa: RUF009 - a named tuple is immutable
    _groups: dict[tuple[str, ...], RankGroup] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def size(self, axis: str) -> int:
        """Return the number of ranks along an axis."""
        return self._dimensions[axis][0]

    def group(self, *axes: str) -> RankGroup:
        """Return the ranks that differ only along `axes`, which must belong to one grid."""
        if axes not in self._groups:
            varied = [axis for axis in axes if self.size(axis) > 1] or axes[:1]
            self._groups[axes] = _group_over([self._dimensions[a] for a in axes], "+".join(varied))
        return self._groups[axes]

    def coordinates(self, axis: str) -> Counts:
        """Return each rank's place along an axis."""
        size, stride = self._dimensions[axis]
        return np.arange(self.ranks) // stride % size

    def ranks_of(self, pipeline_rank: int) -> Counts:
        """Return the ranks of one pipeline stage, ascending."""
        size, stride = self._dimensions["pipeline"]
        return np.arange(self.ranks).reshape(-1, size, stride)[:, pipeline_rank].ravel()

    @cached_property
    def _dimensions(self) -> dict[str, tuple[int, int]]:
        order = self.dims.order
        experts = [_IN_EXPERT_GRID.get(axis, axis) for axis in order if axis != "context"]
        dense = [axis for axis in order if axis != "expert"]
        return dict([*self._grid(experts), *self._grid(dense)])

    def _grid(self, axes: list[str]) -> Iterator[tuple[str, tuple[int, int]]]:
        stated = {axis: getattr(self.dims, axis) for axis in axes if axis in ParallelDims._fields}
        left, stride = self.ranks // math.prod(stated.values()), 1
        for axis in axes:
            size = stated.get(axis, left)
            yield axis, (size, stride)
            stride *= size


class Footprint(NamedTuple):
    """This says how a group lies on the nodes. Where its tiles differ, the widest counts."""

    ranks: int
    local: int
    """So many of its ranks share one node."""
    nodes: int
    sharing: int
    """So many groups like it use one node's network at once."""
    also_inside: bool = False
    """Whether another of its tiles lies within one node, while this one leaves it."""


@lru_cache(maxsize=1024)
def footprint(group: RankGroup, ranks: int, ranks_per_node: int) -> Footprint:
    """Return how a group lies on nodes, or on NVLink domains if given their size instead."""
    nodes = group.tiles(ranks) // ranks_per_node
    enters = np.diff(nodes, axis=1, prepend=-1) > 0
    spans = enters.sum(axis=1)
    widest = nodes[spans.argmax()]
    crossing = nodes[enters & (spans > 1)[:, None]]
    sharing = int(np.bincount(crossing).max()) if len(crossing) else 1
    local, also_inside = int(np.bincount(widest).max()), bool(spans.min() == 1 < spans.max())
    return Footprint(group.size, local, int(spans.max()), sharing, also_inside)
