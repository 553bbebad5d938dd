"""A job small enough to run on real numbers, with the names, ties and groups of the real one."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from zsim.frameworks.generic import GenericOptions
from zsim.frameworks.job import Job, Remarks
from zsim.frameworks.layout import Layout
from zsim.frameworks.options import Scale
from zsim.frameworks.pipeline.schedules import Pipeline
from zsim.model.assembly import with_tensors
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.partition.choice import STRATEGIES, Partition
from zsim.partition.explicit import EVERY_RANK, Owners
from zsim.partition.placement import Placement, Replicated
from zsim.scenario.checkpoint import CheckpointSection
from zsim.scenario.settings import ShardingSection

_KEPT_RANKS = 9
_MOST_MICRO_BATCHES = 4
"""The first, the second, one repeat of it, and the last: all that a loop can tell apart."""


def shrunk(layout: Layout, steps: int) -> Job:
    job, settings = layout.job, layout.job.settings
    small = {t: replace(t, shape=tuple(map(_dimension, t.shape))) for t in job.model.tensors}
    # Each group gets a rate of its own, so that mixing them up always shows.
    groups = tuple(
        replace(group, tensors=tuple(small[t] for t in group.tensors), lr=group.lr * (1 + i / 4))
        for i, group in enumerate(job.groups)
    )
    shard, copies = layout.shard_group.size, layout.replica_group.size
    if shard * copies > _KEPT_RANKS:
        copies = min(copies, 2 if shard > 1 else 8)
        shard = min(shard, 8 // copies)
    sharding = {"partition": _partition(layout, small), "shard_group": shard}
    accumulation = min(settings.training.accumulation, _MOST_MICRO_BATCHES)
    training = {"steps": steps, "accumulation": accumulation, "activation_memory": 0}
    sections = {
        "sharding": settings.sharding.model_copy(update=sharding),
        "training": settings.training.model_copy(update=training),
        "checkpoint": CheckpointSection(),
    }
    return replace(
        _on_ranks(job, shard * copies),
        settings=settings.model_copy(update=sections),
        options=job.options.shrunk(_scale(small, job.precision.gradient_bytes, shard * copies)),
        model=with_tensors(job.model, small),
        groups=groups,
        pipeline=Pipeline(accumulation),
    )


def moved(layout: Layout, steps: int) -> Job:
    """The same small job on another rank count, under another strategy."""
    job, settings = layout.job, layout.job.settings
    splits = any(map(layout.ownership.is_split, job.model.trainable))
    partition = Partition(strategy="round-robin" if splits else "tensor-slice")
    if any(group.rule.storage == "factors" for group in job.groups):  # It needs whole tensors.
        partition = Partition(strategy="greedy" if layout.partition.name == "snake" else "snake")
    sections = {
        "sharding": ShardingSection(partition=partition),
        "training": settings.training.model_copy(update={"steps": steps}),
        "optimizer": settings.optimizer.model_copy(update={"gather": "all-gather"}),
    }
    ranks = 5 if job.cluster.ranks == 3 else 3
    return replace(
        _on_ranks(job, ranks),
        settings=settings.model_copy(update=sections),
        options=GenericOptions(),
    )


def _on_ranks(job: Job, ranks: int) -> Job:
    cluster = replace(job.cluster, ranks=ranks, ranks_per_node=ranks, stragglers={})
    return replace(job, cluster=cluster, remarks=Remarks(), part_of=None)


def _dimension(size: int) -> int:
    return min(size, 1 + round(math.log2(size + 1) / 2))


def _scale(small: Mapping[Tensor, Tensor], width: int, ranks: int) -> Scale:
    """A threshold keeps its place among the tensors' sizes and the whole model's."""
    sizes = {0: 0, elements_of(small): elements_of(small.values())}
    real, tiny = zip(
        *sorted((sizes | {t.elements: s.elements for t, s in small.items()}).items()), strict=True
    )
    rising = np.maximum.accumulate(tiny)
    return Scale(lambda count: max(1, int(np.interp(count, real, rising))), width, ranks)


def _partition(layout: Layout, small: Mapping[Tensor, Tensor]) -> Partition:
    """A function or a file speaks of the real sizes, so its map is scaled down instead."""
    stated = layout.job.settings.sharding.partition
    if all(p.strategy in (None, *STRATEGIES) for p in (stated, *stated.groups.values())):
        return stated
    real = {small[t]: layout.ownership[t] for t in small if t in layout.ownership}

    def scaled_map(tensors: Tensors, ranks: int) -> dict[str, Owners]:
        return {t.name: _scaled_owners(real[t], t.elements, ranks) for t in tensors}

    return Partition(strategy=scaled_map)


def _scaled_owners(placement: Placement, elements: int, ranks: int) -> Owners:
    if isinstance(placement, Replicated):
        return EVERY_RANK
    owners = placement.pieces().rank.tolist() or [0]
    edges = [elements * index // len(owners) for index in range(len(owners) + 1)]
    return [(edges[i], edges[i + 1], owner % ranks) for i, owner in enumerate(owners)]
