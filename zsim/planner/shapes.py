"""The ways to split a model that a search tries."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from zsim.frameworks.framework import SearchSpace
from zsim.hardware.cluster import Cluster
from zsim.job.job import Job
from zsim.mesh import ParallelDims
from zsim.parallel.schedules import V_SHAPED

_MOST_TENSOR = 8
_LEAST_LOCAL_TOKENS = 2048
"""Of one sequence on one context rank."""
_LEAST_BLOCKS_A_RANK = 4
SEARCHED = ("tensor", "pipeline", "virtual_stages", "schedule", "context", "expert")
"""The fields of `ParallelDims` that a search varies, which are columns of a plan's row."""


def columns_of(dims: ParallelDims) -> dict[str, Any]:
    """Return the searched fields by name."""
    return {name: getattr(dims, name) for name in SEARCHED}


def blocks_of(job: Job) -> int:
    return sum(1 for segment in job.model.segments if segment.is_block)


def shapes(
    job: Job,
    cluster: Cluster,
    offer: SearchSpace,
    offered: Sequence[str],
    axes: Mapping[str, Sequence[Any]],
) -> Iterator[ParallelDims]:
    """The usual values of the `offered` degrees, or the user's. Some may break a rule."""
    usual, blocks, ranks = _usual_degrees(job, cluster), blocks_of(job), cluster.ranks
    values = (
        [n for n in axes.get(f"parallel.{name}", usual[name]) if n == 1 or name in offered]
        for name in ("tensor", "pipeline", "context", "expert")
    )
    for tensor, pipeline, context, expert in product(*values):
        if ranks % (tensor * pipeline * context):
            continue
        dims = ParallelDims(tensor, context, pipeline, expert)
        if pipeline == 1:
            yield dims
            continue
        for schedule in axes.get("parallel.schedule", offer.schedules):
            usual_chunks = _usual_chunks(blocks, pipeline, schedule, offer.most_chunks)
            for chunks in axes.get("parallel.virtual_stages", usual_chunks):
                yield dims._replace(virtual_stages=chunks, schedule=schedule)


def _usual_degrees(job: Job, cluster: Cluster) -> dict[str, list[int]]:
    """Where zsim cannot tell what a split would save, the scenario's own."""
    model, names = job.model, ("tensor", "pipeline", "context", "expert")
    stated = job.settings.training.activation_memory is not None
    if not model.architecture or not model.graphs or model.traced_with or stated:
        return {name: [getattr(job.cluster.dims, name)] for name in names}
    most = {
        "tensor": min(_MOST_TENSOR, cluster.ranks_per_domain),
        "pipeline": max(2, blocks_of(job) // _LEAST_BLOCKS_A_RANK),
        "context": max(1, job.workload.sequence_length // _LEAST_LOCAL_TOKENS),
        "expert": model.architecture.experts,
    }
    return {name: [n for n in range(1, most[name] + 1) if cluster.ranks % n == 0] for name in names}


def _usual_chunks(blocks: int, ranks: int, schedule: str, most: int) -> list[int]:
    """One, and a few, more and many that share the blocks evenly, with or without the ends."""
    if schedule in V_SHAPED:
        return [2]
    counts = range(2, 1 if schedule == "gpipe" else most + 1)
    even = [n for n in counts if 0 in (blocks % (n * ranks), (blocks + 2) % (n * ranks))]
    several = sorted({even[0], even[len(even) // 2], even[-1]}) if even else []
    return several if schedule == "zero-bubble" else [1, *several]
