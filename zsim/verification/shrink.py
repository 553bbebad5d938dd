"""A job small enough to run on real numbers, with the names, ties and groups of the real one."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from zsim.frameworks.generic import GenericOptions
from zsim.job.job import Job
from zsim.mesh import Mesh, ParallelDims
from zsim.model.local import local_model
from zsim.model.model import with_tensors
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.parallel.schedules import Pipeline
from zsim.partition.choice import STRATEGIES, Partition
from zsim.partition.explicit import EVERY_RANK, Owners
from zsim.partition.placement import Placement, Replicated
from zsim.scenario.options import Scale
from zsim.scenario.remarks import Remarks
from zsim.scenario.settings import CheckpointSection, ShardingSection
from zsim.verification.pieces import Layouts
from zsim.verification.small_mesh import Grid, small_grid, small_pipeline


def shrunk(layouts: Layouts, steps: int) -> Job:
    job = layouts[0].job.whole
    settings, pipeline = job.settings, small_pipeline(job.pipeline)
    grid = small_grid(Grid(job.mesh, layouts[0].replica_group.size), pipeline.ranks)
    dims = grid.mesh.dims
    small = {t: replace(t, shape=_shape(t, dims), whole_shape=()) for t in job.model.tensors}
    model = with_tensors(job.model, small)
    job = replace(
        _on(job, grid.mesh, pipeline), model=model, groups=settings.optimizer.build(model)
    )
    real = {t.name: t for layout in layouts for t in layout.job.model.tensors}
    pieces = {real[t.name]: t for t in local_model(model, job.workload).tensors}
    sharding = {"partition": _partition(layouts), "shard_group": grid.data_ranks // grid.copies}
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


def moved(layouts: Layouts, steps: int, keeps_pieces: bool) -> Job:
    """The same small job on another rank count, under another strategy.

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
        _on(job, Mesh(ranks, dims), Pipeline(job.pipeline.micro_batches)),
        settings=settings.model_copy(update=sections),
        options=GenericOptions(),
    )


def _on(job: Job, mesh: Mesh, pipeline: Pipeline) -> Job:
    ranks, dims = mesh.ranks, mesh.dims
    cluster = replace(job.cluster, ranks=ranks, ranks_per_node=ranks, stragglers={}, dims=dims)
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
    """Every dimension divides by the ranks that may cut it."""
    units = [math.lcm(dims.tensor, dims.expert_tensor)] * len(tensor.shape)
    if tensor.is_expert:
        units[0] = dims.expert * dims.expert_tensor
    sizes = (min(size, 1 + round(math.log2(size + 1) / 2)) for size in tensor.shape)
    return tuple(size + -size % unit for size, unit in zip(sizes, units, strict=True))


def _scale(small: Mapping[Tensor, Tensor], width: int, ranks: int) -> Scale:
    """A threshold keeps its place among the tensors' sizes and the whole model's."""
    sizes = {0: 0, elements_of(small): elements_of(small.values())}
    real, tiny = zip(
        *sorted((sizes | {t.elements: s.elements for t, s in small.items()}).items()), strict=True
    )
    rising = np.maximum.accumulate(tiny)
    return Scale(lambda count: max(1, int(np.interp(count, real, rising))), width, ranks)


def _partition(layouts: Layouts) -> Partition:
    """A function or a file speaks of the real sizes, so its map is scaled down instead."""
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
