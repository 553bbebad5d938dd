"""PyTorch's ZeroRedundancyOptimizer on top of DDP: whole tensors, broadcast by their owners."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from zsim.checkpointing import formats
from zsim.frameworks.ddp import PYTORCH, DdpHooks, DdpOptions, fixes, offered, rebuilt_buckets
from zsim.frameworks.framework import Change, Choice, Framework, Guarantees, SearchSpace, Stated
from zsim.io.errors import ScenarioError
from zsim.job.job import Job
from zsim.job.layout import (
    Layout,
    map_of,
    partition_of,
    require_whole,
    shard_ranks,
    zero_stage_of,
)
from zsim.mesh import ParallelDims
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.partition.choice import Partition
from zsim.partition.placement import Whole
from zsim.program.operations import Collective
from zsim.scenario.options import KEY
from zsim.training import comm
from zsim.training.hooks import Hooks, PassContext

_PLACEHOLDER_BYTES = 4  # A rank with an empty bucket sends one float32.


class ZeroOptions(DdpOptions):
    parameters_as_bucket_view: bool = False
    """One broadcast per rank instead of one per tensor."""
    overlap_with_ddp: bool = False
    """Ranks own DDP buckets, and update each as its all-reduce ends."""
    shard_buckets: bool = False
    """With `overlap_with_ddp`, cut large buckets between ranks."""


class ZeroRedundancyHooks(DdpHooks):
    """DDP all-reduces every gradient, and each rank updates and broadcasts the tensors it owns."""

    def update(self) -> None:
        self.stage.optimizer.measure_whole()
        self.stage.optimizer.step()
        self.out.wait(*self._sync_parameters()[-1:])
        self.gradients.free()

    def _sync_parameters(self) -> list[Collective]:
        """Start a broadcast for each tensor, frozen ones too, or one for each owner's bucket."""
        stage, sent = self.stage, []
        tensors = {t.name: t for t in stage.model.tensors}
        owned: defaultdict[int, list[Tensor]] = defaultdict(list)
        for name, placement in stage.ownership.placements.items():
            if isinstance(placement, Whole):
                owned[placement.rank].append(tensors[name])
        if not self.options.parameters_as_bucket_view:
            return [
                comm.broadcast(stage, (t,), stage.precision.weight_bytes([t]), owner, t.name)
                for owner, own in sorted(owned.items())
                for t in own
            ]
        for owner in range(stage.ownership.ranks):
            bucket = tuple(t for t in owned.get(owner, ()) if t.trainable)
            size = elements_of(bucket) * stage.precision.parameter_bytes
            sent.append(
                comm.broadcast(stage, bucket, size if bucket else _PLACEHOLDER_BYTES, owner)
            )
        return sent


class OverlappedZeroHooks(DdpHooks):
    """With `overlap_with_ddp`, each bucket is updated and broadcast as its all-reduce ends."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.rebuilds_buckets = False
        skipped = 3 if self.options.static_graph else 2
        layout.job.remarks.notes.append(
            f"With overlap_with_ddp PyTorch makes no update in its first {skipped} steps; "
            "the simulation starts after them."
        )

    def after_pass(self, ctx: PassContext) -> None:
        """Wait for nothing: the update follows each bucket's all-reduce, not the last one's."""

    def update(self) -> None:
        stage, sent = self.stage, []
        for bucket in stage.buckets:
            self.out.wait(self.reductions[bucket])
            stage.optimizer.step(bucket)
            sizes = stage.ownership.owned(bucket) * stage.precision.parameter_bytes
            for owner, own in stage.ownership.by_owner(bucket).items():
                sent.append(comm.broadcast(stage, own, sizes[owner], owner))
        self.out.wait(*sent[-1:])
        self.gradients.free()


def _bucket_owners(buckets: tuple[Tensors, ...], ranks: int, shard: bool) -> Mapping[str, int]:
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


def _hooks(job: Job) -> Hooks:
    stage, overlaps = zero_stage_of(job, 1, [1]), job.options.overlap_with_ddp
    partition = _overlapped_partition(job) if overlaps else partition_of(job, "greedy")
    ownership = map_of(job, partition, shard_ranks(job, stage))
    require_whole(job, ownership, "ZeroRedundancyOptimizer")
    if job.options.shard_buckets and not overlaps:
        job.remarks.notes.append("shard_buckets has no effect without overlap_with_ddp.")
    if not overlaps and partition.name != "greedy":
        job.remarks.notes.append(
            f"ZeroRedundancyOptimizer itself uses greedy, not {partition.name}."
        )
    layout = Layout(job, stage, partition, ownership, job.precision.master_bytes)
    return (OverlappedZeroHooks if overlaps else ZeroRedundancyHooks)(layout)


def _fixes(layout: Layout) -> Iterator[Change]:
    if layout.job.settings.checkpoint.resume in ("host", "in-place"):
        yield {"checkpoint.resume": "device"}
    yield from fixes(layout)


def _offered(choice: Choice, shape: ParallelDims, job: Job) -> Stated:
    return offered(choice, shape, job) | {"parameters_as_bucket_view": True}


SEARCH_SPACE = SearchSpace(
    stages=(1,),
    options=_offered,
    guarantees=lambda *_: Guarantees(state_on_device=True),
    partitions=("greedy", "balanced"),
)

FRAMEWORK = Framework(
    name="torch-zero",
    follows=PYTORCH,
    options=ZeroOptions,
    hooks=_hooks,
    checkpoints=formats.TORCH_ZERO,
    precision="bf16-autocast",
    fixes=_fixes,
    search_space=SEARCH_SPACE,
)
