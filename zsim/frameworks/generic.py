"""The textbook schedule of the ZeRO paper, on any partition."""

from collections import deque
from typing import Annotated, Self

import numpy as np

from zsim.errors import ScenarioError
from zsim.frameworks.buckets import Countdown, closed_after
from zsim.frameworks.checkpoints import formats
from zsim.frameworks.framework import Framework
from zsim.frameworks.job import Job
from zsim.frameworks.layout import Layout, map_of, partition_of, shard_ranks, stage_of
from zsim.frameworks.loop import TrainingLoop
from zsim.frameworks.options import KEY, Options, Scale
from zsim.frameworks.route import Leg
from zsim.frameworks.update import has_replicated
from zsim.model.tensors import Segment, Tensor, Tensors, elements_of
from zsim.partition.placement import Replicated, Whole
from zsim.program.operations import Allocate, Category, Collective
from zsim.schema import Capacity, one_of
from zsim.units import MIB

_BUCKETS_IN_FLIGHT = 2


class GenericOptions(Options):
    gradient_sync: Annotated[str, one_of("collective", "all-reduce", "reduce-scatter")] | None = (
        None
    )
    """`reduce-scatter`, or `all-reduce` (the default in stage 0)."""
    parameter_sync: Annotated[str, one_of("collective", "broadcast", "all-gather")] | None = None
    """`broadcast` (the default for whole tensors), or `all-gather`."""
    bucket_size: Capacity = 25 * MIB
    """Bytes of gradients at which a bucket closes."""
    overlap: bool = True
    """Whether communication runs beside compute."""
    equal_shares: bool = False
    """Pad each reduce-scatter and all-gather until every rank's share is the largest one."""

    def shrunk(self, scale: Scale) -> Self:
        return self.model_copy(update={"bucket_size": scale.bytes(self.bucket_size)})


class ShardedState(TrainingLoop):
    """Stages 0 and 1: whole gradients stay on every rank, and are reduced once per step."""

    accumulates_in_place = True

    def __init__(self, job: Job, layout: Layout, buckets: tuple[Tensors, ...]) -> None:
        super().__init__(job, layout)
        self.buckets, self.countdown = buckets, Countdown(buckets)
        self.in_flight: deque[Collective] = deque()
        needs_whole = layout.stage == 0 or has_replicated(layout)
        self.all_reduces = self.options.gradient_sync == "all-reduce" or (
            needs_whole and not self.options.gradient_sync
        )
        if has_replicated(layout) and (layout.stage > 1 or not self.all_reduces):
            message = "replicated tensors need whole gradients: stage 1 with all-reduce"
            raise ScenarioError(message, f"{KEY}.gradient_sync")
        whole = all(isinstance(p, Whole | Replicated) for p in self.ownership.placements.values())
        self.broadcasts = (
            self.options.parameter_sync or ("broadcast" if whole else "")
        ) == "broadcast"

    def start(self) -> None:
        self.allocate_parameters()
        self.allocate_gradients()
        self.updater.allocate_master()

    def allocate_gradients(self) -> None:
        size = elements_of(self.model.trainable) * self.precision.gradient_bytes
        self.out.allocate("gradients", Category.GRADIENT, size)

    def before_backward(self) -> None:
        self.countdown = Countdown(self.buckets)

    def gradient_ready(self, tensor: Tensor) -> None:
        if self.is_last_micro_batch and self.options.overlap:
            self.in_flight.extend(map(self.reduce, self.countdown.completed_by(tensor)))

    def after_backward(self) -> None:
        if self.is_last_micro_batch:
            self.in_flight.extend(map(self.reduce, self.buckets[self.countdown.sent :]))
        self.out.wait(*self.in_flight)
        self.in_flight.clear()

    def reduce(self, bucket: Tensors) -> Collective:
        width, releases = self.precision.gradient_bytes, self.take_gradients(bucket)
        if self.all_reduces:
            return self.all_reduce(bucket, elements_of(bucket) * width, releases=releases)
        return self.reduce_scatter(bucket, self.shares(bucket) * width, releases=releases)[-1]

    def shares(self, tensors: Tensors) -> int:
        """Elements in a buffer that is dealt out to, or collected from, the owners."""
        if self.options.equal_shares:
            return int(self.ownership.stored(tensors).max()) * self.ownership.ranks
        return self.ownership.padded_elements(tensors)

    def update(self) -> None:
        self.measure()
        self.updater.apply()
        sharded = (
            tuple(t for t in g.trainable if not isinstance(self.ownership[t], Replicated))
            for g in self.job.groups
        )
        self.out.wait(*(op for tensors in sharded if tensors for op in self.share_out(tensors)))

    def measure(self) -> None:
        if self.all_reduces:
            self.updater.measure_whole()
        else:
            self.updater.measure_shards()

    def share_out(self, tensors: Tensors) -> list[Collective]:
        width = self.precision.parameter_bytes
        if not self.broadcasts:
            return [self.all_gather(tensors, self.shares(tensors) * width)]
        owned = self.ownership.owned(tensors)
        owners = np.flatnonzero(owned).tolist()
        return [self.broadcast(tensors, owned[owner] * width, owner) for owner in owners]


class ShardedGradients(ShardedState):
    """Stage 2: every micro-batch is reduced, and only the owned part is kept."""

    accumulates_in_place = False

    def allocate_gradients(self) -> None:
        size = self.ownership.stored(self.model.trainable) * self.precision.gradient_bytes
        self.out.allocate("gradient shard", Category.GRADIENT, size)

    def gradient_ready(self, tensor: Tensor) -> None:
        for bucket in self.countdown.completed_by(tensor):
            self.in_flight.append(self.reduce(bucket))
            # Without a bound, a slow link would let whole gradients pile up.
            if len(self.in_flight) > (_BUCKETS_IN_FLIGHT if self.options.overlap else 0):
                self.out.wait(self.in_flight.popleft())

    def measure(self) -> None:
        self.updater.measure_shards()


class ShardedParameters(ShardedGradients):
    """Stage 3: a segment's parameters exist whole only while it runs, or is next to."""

    def __init__(self, job: Job, layout: Layout, buckets: tuple[Tensors, ...]) -> None:
        super().__init__(job, layout, buckets)
        self.upcoming: deque[Segment] = deque()
        self.gathered: deque[tuple[Allocate, list[Collective]]] = deque()

    def allocate_parameters(self) -> None:
        size = self.ownership.stored(self.model.tensors) * self.precision.parameter_bytes
        self.out.allocate("parameter shard", Category.PARAMETER, size)

    def before_forward(self) -> None:
        self.upcoming.extend(leg.segment for leg in self.route.forward + self.route.backward)

    def enter_segment(self, leg: Leg, backward: bool) -> None:
        while self.upcoming and len(self.gathered) <= self.options.overlap:
            tensors = self.upcoming.popleft().tensors
            size = self.ownership.padded_elements(tensors) * self.precision.parameter_bytes
            copy = self.out.allocate(
                "gathered parameters", Category.PARAMETER, size * (self.ownership.ranks > 1)
            )
            self.gathered.append((copy, self.share_out(tensors)))
        self.out.wait(*self.gathered[0][1])

    def leave_segment(self, leg: Leg, backward: bool) -> None:
        copy, _ = self.gathered.popleft()
        # A tensor that the next segment has prefetched for itself stays whole.
        kept = {t for _, gathers in self.gathered for gather in gathers for t in gather.tensors}
        self.out.free(copy, drops=tuple(t for t in leg.segment.tensors if t not in kept))

    def update(self) -> None:
        self.measure()
        self.updater.apply()


def _loop(job: Job) -> TrainingLoop:
    stage, model = stage_of(job, 1, range(4)), job.model
    cap = job.options.bucket_size / job.precision.gradient_bytes
    buckets = closed_after((t for t in model.ready_order if t.trainable), cap)
    request = {"buckets": buckets}
    if stage == 3:
        request = {"buckets": (*buckets, model.frozen), "flats": _first_uses(model.segments)}
    partition = partition_of(job, "slice")
    ownership = map_of(job, partition, shard_ranks(job, stage), **request)
    layout = Layout(job, stage, partition, ownership, job.precision.master_bytes)
    return (ShardedState, ShardedState, ShardedGradients, ShardedParameters)[stage](
        job, layout, buckets
    )


def _first_uses(segments: tuple[Segment, ...]) -> tuple[Tensors, ...]:
    first = {t: segment for segment in reversed(segments) for t in segment.tensors}
    return tuple(tuple(t for t in segment.tensors if first[t] is segment) for segment in segments)


FRAMEWORK = Framework(
    name="generic",
    follows="the ZeRO paper's schedule",
    options=GenericOptions,
    loop=_loop,
    checkpoints=formats.GENERIC,
)
