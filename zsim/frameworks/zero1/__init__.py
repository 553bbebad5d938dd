"""PyTorch's ZeroRedundancyOptimizer on top of DDP: whole tensors, broadcast by their owners.

Start at `ZeroRedundancyHooks.update` in `hooks.py`. This file gives each tensor its owner.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from zsim.frameworks.ddp import PYTORCH, DdpOptions, ddp_fixes, planned_options, rebuilt_buckets
from zsim.frameworks.framework import (
    Change,
    Choice,
    Framework,
    Guarantees,
    SearchSpace,
    StatedOptions,
)
from zsim.frameworks.zero1.checkpoints import FORMATS
from zsim.frameworks.zero1.hooks import OverlappedZeroHooks, ZeroRedundancyHooks
from zsim.io.errors import ScenarioError
from zsim.job.job import Job
from zsim.job.layout import Layout, map_of, partition_of, require_whole, shard_ranks, zero_stage_of
from zsim.mesh import ParallelDims
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.partition.choice import Partition
from zsim.scenario.options import KEY
from zsim.training.hooks import Hooks
from zsim.training.stage import Stage


class ZeroOptions(DdpOptions):
    """These are DDP's options, with the arguments of `ZeroRedundancyOptimizer`."""

    parameters_as_bucket_view: bool = False
    """One broadcast per rank instead of one per tensor."""
    overlap_with_ddp: bool = False
    """Ranks own DDP buckets, and update each as its all-reduce ends."""
    shard_buckets: bool = False
    """With `overlap_with_ddp`, cut large buckets between ranks."""


def _build_hooks(job: Job) -> Hooks:
    zero_stage, overlaps = zero_stage_of(job, 1, [1]), job.options.overlap_with_ddp
    partition = _overlapped_partition(job) if overlaps else partition_of(job, "greedy")
    ownership = map_of(job, partition, shard_ranks(job, zero_stage))
    require_whole(job, ownership, "ZeroRedundancyOptimizer")
    if job.options.shard_buckets and not overlaps:
        job.remarks.notes.append("shard_buckets has no effect without overlap_with_ddp.")
    if not overlaps and partition.name != "greedy":
        job.remarks.notes.append(
            f"ZeroRedundancyOptimizer itself uses greedy, not {partition.name}."
        )
    layout = Layout(job, zero_stage, partition, ownership, job.precision.master_bytes)
    hooks = OverlappedZeroHooks if overlaps else ZeroRedundancyHooks
    return hooks(Stage(job, layout, buckets=rebuilt_buckets(job)))


def _overlapped_partition(job: Job) -> Partition:
    training, stated = job.settings.training, job.settings.sharding.partition
    obstacles = {
        "takes one parameter group only": len(job.groups) > 1,
        "updates bucket by bucket, so it cannot clip": job.settings.optimizer.clip_norm,
        "updates before an overflow can be known, so it cannot use fp16": job.precision.scales_loss,
        "updates in every synchronized backward, so it needs no_sync": training.accumulation > 1
        and not job.options.no_sync,
        "assigns whole DDP buckets, so it takes no partition": stated.strategy or stated.groups,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise ScenarioError(obstacle, f"{KEY}.overlap_with_ddp")

    def ddp_buckets(_: Tensors, ranks: int) -> Mapping[str, int]:
        return _bucket_owners(rebuilt_buckets(job), ranks, job.options.shard_buckets)

    return Partition(strategy=ddp_buckets)


def _bucket_owners(buckets: tuple[Tensors, ...], ranks: int, shard: bool) -> Mapping[str, int]:
    """Return each tensor's owner. Ranks take buckets in turn, or with `shard` balanced pieces."""
    if not shard:
        return {t.name: index % ranks for index, bucket in enumerate(buckets) for t in bucket}
    share = sum(map(elements_of, buckets)) / ranks
    loads = np.zeros(ranks)
    owners: dict[str, int] = {}
    for bucket in sorted(buckets, key=elements_of):
        pieces: list[list[Tensor]] = [[]]
        for tensor in bucket:
            if pieces[-1] and elements_of(pieces[-1]) + tensor.elements >= share:
                pieces.append([])
            pieces[-1].append(tensor)
        taken = np.zeros(ranks)
        for piece in pieces:
            owner = int(np.lexsort((loads, taken))[0])
            taken[owner] = 1
            loads[owner] += elements_of(piece)
            owners |= {t.name: owner for t in piece}
    return owners


def _fixes(layout: Layout) -> Iterator[Change]:
    if layout.job.settings.checkpoint.resume in ("host", "in-place"):
        yield {"checkpoint.resume": "device"}
    yield from ddp_fixes(layout)


def _planned_options(choice: Choice, dims: ParallelDims, job: Job) -> StatedOptions:
    return planned_options(choice, dims, job) | {"parameters_as_bucket_view": True}


FRAMEWORK = Framework(
    name="torch-zero",
    follows=PYTORCH,
    options=ZeroOptions,
    build_hooks=_build_hooks,
    checkpoints=FORMATS,
    precision="bf16-autocast",
    fixes=_fixes,
    search_space=SearchSpace(
        stages=(1,),
        options=_planned_options,
        guarantees=lambda *_: Guarantees(state_on_device=True),
        partitions=("greedy", "balanced"),
    ),
)
