"""A job is shrunk to run on real numbers, and keeps its names, ties, groups and mesh axes."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from zsim.frameworks.generic import GenericOptions
from zsim.job.job import Job
from zsim.mesh import AXES, Mesh, ParallelDims
from zsim.model.local import local_model
from zsim.model.model import with_tensors
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.parallel.assignment import assign_layers
from zsim.parallel.schedules import Pipeline
from zsim.partition.choice import STRATEGIES, Partition
from zsim.partition.explicit import EVERY_RANK, Owners
from zsim.partition.placement import Placement, Replicated
from zsim.scenario.options import Scale
from zsim.scenario.remarks import Remarks
from zsim.scenario.settings import CheckpointSection, ShardingSection
from zsim.verification.ranks import Layouts

_KEPT_RANKS = 9
"""A stage with no more ranks than this keeps its size."""
_MOST_STAGES, _MOST_CHUNKS = 4, 3
"""These are enough for a first, a last and middle ones."""
_MOST_MICRO_BATCHES = 4
"""A step can tell apart only the first, the second, a repeat of it, and the last."""
_POWERS = (1, 2, 4, 8, 16, 32)


class ReplicatedMesh(NamedTuple):
    """This is a mesh with the number of replicas of its sharded state."""

    mesh: Mesh
    replicas: int

    @property
    def data_ranks(self) -> int:
        """Return the number of ranks along the data and context axes."""
        return self.mesh.group("data", "context").size

    def traits(self) -> tuple[bool, ...]:
        """Return all that a program can tell of the mesh, other than its sizes."""
        size, group = self.mesh.size, self.mesh.group
        return (
            *(size(axis) > 1 for axis in AXES),
            size("tensor") == size("expert_tensor"),
            size("data") == size("expert_data"),
            group("data", "context") == group("expert_data"),
            self.replicas > 1,
            self.replicas < self.data_ranks,
            self.replicas < size("expert_data"),
        )


def for_audit(job: Job) -> Job:
    """Return the job at its real size, without the micro-batches that only repeat others.

    Four rounds of the pipeline remain, with any that is not full: its warm-up takes at most two.
    """
    real = job.pipeline
    whole_round = math.lcm(real.ranks, real.round_size)
    kept = _MOST_MICRO_BATCHES * whole_round + real.micro_batches % whole_round
    pipeline = replace(real, micro_batches=min(real.micro_batches, kept))
    training = job.settings.training.model_copy(update={"accumulation": pipeline.micro_batches})
    settings = job.settings.model_copy(update={"training": training})
    return replace(job, settings=settings, pipeline=pipeline, rollout=None)


def shrunk(layouts: Layouts, steps: int) -> Job:
    """Return a small copy of the job that runs this many steps."""
    job = layouts[0].job.whole
    settings, pipeline = job.settings, _small_pipeline(job.pipeline)
    grid = small_mesh(ReplicatedMesh(job.mesh, layouts[0].replica_group.size), pipeline.ranks)
    dims = grid.mesh.dims
    small = {t: replace(t, shape=_shape(t, dims), whole_shape=()) for t in job.model.tensors}
    model = with_tensors(job.model, small)
    groups = settings.optimizer.build(model)
    job = replace(_on_mesh(job, grid.mesh, pipeline), model=model, groups=groups)
    real = {t.name: t for layout in layouts for t in layout.job.model.tensors}
    pieces = {real[t.name]: t for t in local_model(model, job.workload).tensors}
    sharding = {"partition": _partition(layouts), "shard_group": grid.data_ranks // grid.replicas}
    training = {"steps": steps, "accumulation": pipeline.micro_batches, "activation_memory": 0}
    sections = {
        "sharding": settings.sharding.model_copy(update=sharding),
        "training": settings.training.model_copy(update=training),
        "checkpoint": CheckpointSection(),
    }
    scale = _scale(pieces, job.precision.gradient_bytes, grid.data_ranks)
    return replace(
        job, settings=settings.model_copy(update=sections), options=job.options.shrunk(scale)
    )


def resharded(layouts: Layouts, steps: int, keeps_pieces: bool) -> Job:
    """Return the same small job on another rank count, under another strategy.

    It has no mesh or, if it `keeps_pieces`, only the axes that divide tensors.
    """
    job = layouts[0].job.whole
    settings = job.settings
    splits = any(x.ownership.is_split(t) for x in layouts for t in x.job.model.trainable)
    partition = Partition(strategy="round-robin" if splits else "tensor-slice")
    if keeps_pieces or any(group.rule.storage == "factors" for group in job.groups):
        # These need whole tensors.
        name = layouts[0].partition.name
        partition = Partition(strategy="greedy" if name == "snake" else "snake")
    gather = "none" if keeps_pieces else "all-gather"
    sections = {
        "sharding": ShardingSection(partition=partition),
        "training": settings.training.model_copy(update={"steps": steps}),
        "optimizer": settings.optimizer.model_copy(update={"gather": gather}),
    }
    dims = job.mesh.dims._replace(context=1, pipeline=1) if keeps_pieces else ParallelDims()
    unit = math.lcm(dims.tensor, dims.expert * dims.expert_tensor)
    ranks = unit * (5 if job.cluster.ranks == 3 * unit else 3)
    return replace(
        _on_mesh(job, Mesh(ranks, dims), Pipeline(job.pipeline.micro_batches)),
        settings=settings.model_copy(update=sections),
        options=GenericOptions(),
    )


def _on_mesh(job: Job, mesh: Mesh, pipeline: Pipeline) -> Job:
    ranks, dims = mesh.ranks, mesh.dims
    cluster = replace(
        job.cluster, ranks=ranks, ranks_per_node=ranks, stragglers={}, slow_nodes={}, dims=dims
    )
    split = replace(
        job.workload.split,
        dims=dims.within_stage,
        sequence=job.workload.split.sequence and dims.tensor > 1,
        vocab_multiple=1,
        untied=pipeline.ranks > 1,
    )
    workload = replace(job.workload, split=split)
    return replace(job, cluster=cluster, workload=workload, pipeline=pipeline, remarks=Remarks())


def _shape(tensor: Tensor, dims: ParallelDims) -> tuple[int, ...]:
    """Return a small shape whose dimensions divide by the ranks that may shard them."""
    units = [math.lcm(dims.tensor, dims.expert_tensor)] * len(tensor.shape)
    if tensor.is_expert:
        units[0] = dims.expert * dims.expert_tensor
    sizes = (min(size, 1 + round(math.log2(size + 1) / 2)) for size in tensor.shape)
    return tuple(size + -size % unit for size, unit in zip(sizes, units, strict=True))


def _scale(small: Mapping[Tensor, Tensor], width: int, ranks: int) -> Scale:
    """Return the scale under which a size threshold keeps its place among the tensors."""
    sizes = {0: 0, elements_of(small): elements_of(small.values())}
    real, tiny = zip(
        *sorted((sizes | {t.elements: s.elements for t, s in small.items()}).items()), strict=True
    )
    rising = np.maximum.accumulate(tiny)
    return Scale(lambda count: max(1, int(np.interp(count, real, rising))), width, ranks)


def _partition(layouts: Layouts) -> Partition:
    """Return the stated strategy, or a scaled copy of a map that a function or a file made."""
    stated = layouts[0].job.settings.sharding.partition
    if all(p.strategy in (None, *STRATEGIES) for p in (stated, *stated.groups.values())):
        return stated
    real = {name: at for layout in layouts for name, at in layout.ownership.placements.items()}

    def scaled_map(tensors: Tensors, ranks: int) -> dict[str, Owners]:
        return {t.name: _scaled_owners(real[t.name], t.elements, ranks) for t in tensors}

    return Partition(strategy=scaled_map)


def _scaled_owners(placement: Placement, elements: int, ranks: int) -> Owners:
    if isinstance(placement, Replicated):
        return EVERY_RANK
    owners = placement.pieces().rank.tolist() or [0]
    edges = [elements * index // len(owners) for index in range(len(owners) + 1)]
    return [(edges[i], edges[i + 1], owner % ranks) for i, owner in enumerate(owners)]


def _small_pipeline(real: Pipeline) -> Pipeline:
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


def small_mesh(real: ReplicatedMesh, stages: int) -> ReplicatedMesh:
    """Return the real mesh if its stages are small, or else the smallest with its traits."""
    dims = real.mesh.dims._replace(pipeline=stages)
    stage_ranks = real.mesh.ranks // real.mesh.size("pipeline")
    kept = ReplicatedMesh(Mesh(stage_ranks * stages, dims), real.replicas)
    if stage_ranks <= _KEPT_RANKS:
        return kept
    if real.mesh.dims == ParallelDims(order=dims.order):
        shard = stage_ranks // real.replicas
        replicas = min(real.replicas, 2 if shard > 1 else 8)
        return ReplicatedMesh(Mesh(min(shard, 8 // replicas) * replicas, dims), replicas)
    names = ("tensor", "context", "expert", "expert_tensor")
    choices = [_POWERS[1:4] if getattr(dims, name) > 1 else (1,) for name in names]
    for ranks, sizes in product(_POWERS, product(*choices)):
        tensor, context, expert, expert_tensor = sizes
        if ranks >= max(tensor * context, expert * expert_tensor):
            small = ParallelDims(tensor, context, stages, expert, expert_tensor, dims.order)
            for replicas in (count for count in _POWERS if count <= ranks // tensor):
                grid = ReplicatedMesh(Mesh(ranks * stages, small), replicas)
                if grid.traits() == real.traits():
                    return grid
    return kept
