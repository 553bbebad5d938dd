"""PyTorch's ZeroRedundancyOptimizer on top of DDP: whole tensors, broadcast by their owners."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from zsim.errors import ScenarioError
from zsim.frameworks.checkpoints import formats
from zsim.frameworks.ddp import PYTORCH, Ddp, DdpOptions, offered, rebuilt_buckets, savings
from zsim.frameworks.framework import Change, Framework
from zsim.frameworks.job import Job
from zsim.frameworks.layout import (
    Layout,
    map_of,
    partition_of,
    require_whole,
    shard_ranks,
    stage_of,
)
from zsim.frameworks.loop import TrainingLoop
from zsim.frameworks.offers import Choice, Habits, Offer, Stated
from zsim.frameworks.options import KEY
from zsim.mesh import ParallelDims
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.partition.choice import Partition
from zsim.partition.placement import Whole
from zsim.program.operations import Collective

_PLACEHOLDER_BYTES = 4  # A rank with an empty bucket sends one float32.


class ZeroOptions(DdpOptions):
    parameters_as_bucket_view: bool = False
    """One broadcast per rank instead of one per tensor."""
    overlap_with_ddp: bool = False
    """Ranks own DDP buckets, and update each as its all-reduce ends."""
    shard_buckets: bool = False
    """With `overlap_with_ddp`, cut large buckets between ranks."""


class TorchZero(Ddp):
    def __init__(self, job: Job, layout: Layout) -> None:
        super().__init__(job, layout)
        tensors = {t.name: t for t in self.model.tensors}
        self.shares: defaultdict[int, list[Tensor]] = defaultdict(list)
        for name, placement in self.ownership.placements.items():
            if isinstance(placement, Whole):
                self.shares[placement.rank].append(tensors[name])

    def share_parameters(self) -> None:
        width = self.precision.parameter_bytes
        sent = []
        if self.options.parameters_as_bucket_view:
            for owner in range(self.ownership.ranks):
                tensors = tuple(t for t in self.shares.get(owner, ()) if t.trainable)
                size = elements_of(tensors) * width if tensors else _PLACEHOLDER_BYTES
                sent.append(self.broadcast(tensors, size, owner))
        else:
            for owner, share in sorted(self.shares.items()):
                sizes = {t: self.precision.weight_bytes([t]) for t in share}
                sent += [self.broadcast((t,), size, owner, t.name) for t, size in sizes.items()]
        self.out.wait(*sent[-1:])


class OverlappedZero(Ddp):
    """`hook_with_zero_step`: as backward ends, each bucket is updated and broadcast in turn."""

    def __init__(self, job: Job, layout: Layout) -> None:
        super().__init__(job, layout)
        self.learns_order = False
        skipped = 3 if self.options.static_graph else 2
        job.remarks.notes.append(
            f"With overlap_with_ddp PyTorch makes no update in its first {skipped} steps; "
            "the simulation starts after them."
        )

    def after_backward(self) -> None:
        """The update follows each bucket's all-reduce, not the last one's."""

    def update(self) -> None:
        width = self.precision.parameter_bytes
        sent: list[Collective] = []
        for bucket in self.buckets:
            self.out.wait(self.reductions[bucket])
            self.updater.apply(bucket)
            owned = self.ownership.owned(bucket)
            for owner, own in self.ownership.by_owner(bucket).items():
                sent.append(self.broadcast(own, owned[owner] * width, owner))
        self.out.wait(*sent[-1:])
        self.drop_gradients(self.gradients)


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


def _loop(job: Job) -> TrainingLoop:
    stage, overlaps = stage_of(job, 1, [1]), job.options.overlap_with_ddp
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
    return (OverlappedZero if overlaps else TorchZero)(job, layout)


def _savings(layout: Layout) -> Iterator[Change]:
    if layout.job.settings.checkpoint.resume in ("host", "in-place"):
        yield {"checkpoint.resume": "device"}
    yield from savings(layout)


def _offered(choice: Choice, shape: ParallelDims, job: Job) -> Stated:
    return offered(choice, shape, job) | {"parameters_as_bucket_view": True}


OFFER = Offer(
    stages=(1,),
    options=_offered,
    habits=lambda *_: Habits(state_on_device=True),
    partitions=("greedy", "balanced"),
)

FRAMEWORK = Framework(
    name="torch-zero",
    follows=PYTORCH,
    options=ZeroOptions,
    loop=_loop,
    checkpoints=formats.TORCH_ZERO,
    precision="bf16-autocast",
    savings=_savings,
    offer=OFFER,
)
