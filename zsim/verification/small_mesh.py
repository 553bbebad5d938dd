"""A mesh and a pipeline that are small, and differ from the real ones only in size."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

from zsim.mesh import AXES, Mesh, ParallelDims
from zsim.parallel.assignment import assign_layers
from zsim.parallel.schedules import Pipeline

_KEPT_RANKS = 9
"""Of one stage."""
_MOST_STAGES, _MOST_CHUNKS = 4, 3
"""Enough for a first, a last and middle ones."""
_MOST_MICRO_BATCHES = 4
"""The first, the second, one repeat of it, and the last: all that a loop can tell apart."""
_POWERS = (1, 2, 4, 8, 16, 32)


class Grid(NamedTuple):
    mesh: Mesh
    copies: int
    """Of the sharded state, along data and context."""

    @property
    def data_ranks(self) -> int:
        return self.mesh.group("data", "context").size

    def traits(self) -> tuple[bool, ...]:
        """What a program can tell of it, other than sizes."""
        size, group = self.mesh.size, self.mesh.group
        return (
            *(size(axis) > 1 for axis in AXES),
            size("tensor") == size("expert_tensor"),
            size("data") == size("expert_data"),
            group("data", "context") == group("expert_data"),
            self.copies > 1,
            self.copies < self.data_ranks,
            self.copies < size("expert_data"),
        )


def small_pipeline(real: Pipeline) -> Pipeline:
    if real.ranks == 1:
        return Pipeline(min(real.micro_batches, _MOST_MICRO_BATCHES))
    ranks, chunks = min(real.ranks, _MOST_STAGES), min(real.chunks, _MOST_CHUNKS)
    same_chunks = (ranks, chunks) == (real.ranks, real.chunks)
    if same_chunks and real.micro_batches <= 3 * ranks:
        return real
    # Whole rounds, which every schedule takes.
    batches = min(real.micro_batches // ranks, 2) * ranks or real.micro_batches
    blocks = real.blocks if same_chunks else assign_layers(sum(real.blocks), ranks * chunks)
    return replace(
        real, micro_batches=batches, ranks=ranks, chunks=chunks, round_size=ranks, blocks=blocks
    )


def small_grid(real: Grid, stages: int) -> Grid:
    """The real one's stage if it is small, or else the smallest that has the same traits."""
    dims = real.mesh.dims._replace(pipeline=stages)
    stage_ranks = real.mesh.ranks // real.mesh.size("pipeline")
    kept = Grid(Mesh(stage_ranks * stages, dims), real.copies)
    if stage_ranks <= _KEPT_RANKS:
        return kept
    if real.mesh.dims == ParallelDims(order=dims.order):
        shard = stage_ranks // real.copies
        copies = min(real.copies, 2 if shard > 1 else 8)
        return Grid(Mesh(min(shard, 8 // copies) * copies, dims), copies)
    names = ("tensor", "context", "expert", "expert_tensor")
    choices = [_POWERS[1:4] if getattr(dims, name) > 1 else (1,) for name in names]
    for ranks, sizes in product(_POWERS, product(*choices)):
        tensor, context, expert, expert_tensor = sizes
        if ranks >= max(tensor * context, expert * expert_tensor):
            small = ParallelDims(tensor, context, stages, expert, expert_tensor, dims.order)
            for copies in (count for count in _POWERS if count <= ranks // tensor):
                grid = Grid(Mesh(ranks * stages, small), copies)
                if grid.traits() == real.traits():
                    return grid
    return kept
