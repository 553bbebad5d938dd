"""The textbook schedule of the ZeRO paper, on any partition."""

from collections import deque
from collections.abc import Hashable, Iterator
from typing import Annotated, Self

from zsim.errors import ScenarioError
from zsim.frameworks.buckets import Countdown, closed_after
from zsim.frameworks.checkpoints import formats
from zsim.frameworks.framework import Change, Framework
from zsim.frameworks.job import Job
from zsim.frameworks.layout import Holding, Layout, holdings_of, map_of, partition_of, stage_of
from zsim.frameworks.loop import TrainingLoop
from zsim.frameworks.megatron.layers import MEGATRON_LAYERS
from zsim.frameworks.offers import Habits, Offer
from zsim.frameworks.options import KEY, Options, Scale
from zsim.frameworks.parallel.conventions import Conventions
from zsim.frameworks.route import SegmentPass
from zsim.frameworks.update import has_replicated
from zsim.hardware.shares import EQUAL, Shares, within_group
from zsim.mesh import Counts
from zsim.model.tensors import Segment, Tensor, Tensors, elements_of
from zsim.model.workload import LayerStyle
from zsim.partition.placement import Replicated, Whole
from zsim.program.operations import Allocate, Category, Collective, Effect
from zsim.scenario.parallel import DEGREES
from zsim.scenario.settings import Settings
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

    accumulates_in_place = passes_are_steady = True

    def __init__(self, job: Job, layouts: list[Layout], buckets: tuple[Tensors, ...]) -> None:
        super().__init__(job, *layouts)
        self.buckets, self.countdown = buckets, Countdown(buckets)
        self.tied_buckets = [bucket for bucket in buckets if bucket[0] in job.tied]
        """A tied embedding's copies have different owners, so they are summed before they go."""
        self.in_flight: deque[Collective] = deque()
        stage, replicates = self.layout.stage, any(map(has_replicated, layouts))
        self.all_reduces = self.options.gradient_sync == "all-reduce" or (
            (stage == 0 or replicates) and not self.options.gradient_sync
        )
        if replicates and (stage > 1 or not self.all_reduces):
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

    @property
    def reduces_in_pass(self) -> bool:
        return bool(self.completes_gradients and self.options.overlap)

    def variant(self) -> Hashable:
        return self.reduces_in_pass

    def before_backward(self) -> None:
        self.countdown = Countdown(self.buckets, in_order=False)

    def gradient_ready(self, tensor: Tensor) -> None:
        if self.reduces_in_pass and tensor not in self.job.tied:
            self.in_flight.extend(map(self.reduce, self.countdown.completed_by(tensor)))

    def after_pass(self) -> None:
        if self.is_last_pass:
            self.begin()
            self.finish_reductions()
            self.sum_tied_gradients(self.precision.gradient_bytes, Effect.LOCAL_COPIES)
            self.in_flight.extend(map(self.reduce, self.tied_buckets))
            self.drain()
            self.sum_over_tensor_group(self.model.trainable, self.precision.gradient_bytes)

    def finish_reductions(self) -> None:
        if not self.options.overlap:
            self.in_flight.extend(
                self.reduce(b) for b in self.buckets if b not in self.tied_buckets
            )

    def drain(self) -> None:
        self.out.wait(*self.in_flight)
        self.in_flight.clear()

    def reduce(self, bucket: Tensors) -> Collective:
        width, releases = self.precision.gradient_bytes, self.take_gradients(bucket)
        if self.all_reduces:
            return self.all_reduce(bucket, elements_of(bucket) * width, releases=releases)
        owned = self.layout_of(bucket).ownership.stored(bucket)
        if self.options.equal_shares:
            owned[:] = owned.max()
        return self.reduce_scatter(bucket, int(owned.sum()) * width, owned, releases=releases)[-1]

    def update(self) -> None:
        self.measure()
        self.updater.apply()
        sharded = (
            tuple(t for t in group.trainable if not isinstance(layout.ownership[t], Replicated))
            for layout in self.layouts
            for group in layout.job.groups
        )
        self.out.wait(*(op for tensors in sharded if tensors for op in self.share_out(tensors)))

    def measure(self) -> None:
        if self.all_reduces:
            self.updater.measure_whole()
        else:
            self.updater.measure_shards()

    def share_out(self, tensors: Tensors) -> list[Collective]:
        """Tensors of one layout."""
        ownership, weight_bytes = self.layout_of(tensors).ownership, self.precision.weight_bytes
        if self.broadcasts:
            owned = weight_bytes(tensors, ownership.owned)
            by_owner = ownership.by_owner(tensors).items()
            return [self.broadcast(own, owned[owner], owner) for owner, own in by_owner]
        size, shares = self.parameter_buffer(tensors)
        return [self.all_gather(tensors, size, shares=shares)]

    def parameter_buffer(self, tensors: Tensors) -> tuple[int, Shares]:
        owned = self.precision.weight_bytes(tensors, self.layout_of(tensors).ownership.stored)
        if self.options.equal_shares:
            return int(owned.max()) * len(owned), EQUAL
        return self.padded_bytes(tensors), within_group(owned)


class ShardedGradients(ShardedState):
    """Stage 2: every micro-batch is reduced, and only the owned part is kept."""

    accumulates_in_place = False

    def allocate_gradients(self) -> None:
        def size(layout: Layout) -> Counts:
            return layout.ownership.stored(self.model.trainable) * self.precision.gradient_bytes

        self.allocate_shares("gradient shard", Category.GRADIENT, size)

    def variant(self) -> Hashable:
        return bool(self.job.tied) and self.micro_batch == 0  # Their gradient then stays.

    def gradient_ready(self, tensor: Tensor) -> None:
        for bucket in () if tensor in self.job.tied else self.countdown.completed_by(tensor):
            self.in_flight.append(self.reduce(bucket))
            # Without a bound, a slow link would let whole gradients pile up.
            if len(self.in_flight) > (_BUCKETS_IN_FLIGHT if self.options.overlap else 0):
                self.out.wait(self.in_flight.popleft())

    def after_backward(self) -> None:
        self.drain()

    def finish_reductions(self) -> None:
        """Each pass has finished its own."""

    def measure(self) -> None:
        self.updater.measure_shards()


class ShardedParameters(ShardedGradients):
    """Stage 3: a segment's parameters exist whole only while it runs, or is next to."""

    def __init__(self, job: Job, layouts: list[Layout], buckets: tuple[Tensors, ...]) -> None:
        super().__init__(job, layouts, buckets)
        self.upcoming: deque[Segment] = deque()
        self.gathered: deque[tuple[Allocate, list[Collective]]] = deque()
        self.turns_at_once = job.pipeline.ranks == 1
        """Whether backward follows its forward directly, so that prefetching can run into it."""

    def allocate_parameters(self) -> None:
        self.allocate_shares("parameter shard", Category.PARAMETER, Layout.stored_parameter_bytes)

    def before_forward(self) -> None:
        passes = self.chunk.forward + (self.chunk.backward if self.turns_at_once else [])
        self.upcoming.extend(segment_pass.segment for segment_pass in passes)

    def before_backward(self) -> None:
        super().before_backward()
        if not self.turns_at_once and self.kind != "W":
            self.upcoming.extend(segment_pass.segment for segment_pass in self.chunk.backward)

    def enter_segment(self, segment_pass: SegmentPass, backward: bool) -> None:
        if self.kind == "W":  # A weight's gradient does not depend on the weight.
            return
        while self.upcoming and len(self.gathered) <= (1 if self.options.overlap else 0):
            parts = self.by_layout(self.upcoming.popleft().tensors)
            copied = (part for part in parts if self.layout_of(part).ownership.ranks > 1)
            size = sum(map(self.padded_bytes, copied))
            copy = self.out.allocate("gathered parameters", Category.PARAMETER, size)
            self.gathered.append((copy, [op for part in parts for op in self.share_out(part)]))
        self.out.wait(*self.gathered[0][1])

    def leave_segment(self, segment_pass: SegmentPass, backward: bool) -> None:
        if self.kind == "W":
            return
        copy, _ = self.gathered.popleft()
        # A tensor that the next segment has prefetched for itself stays whole.
        kept = {t for _, gathers in self.gathered for gather in gathers for t in gather.tensors}
        self.out.free(copy, drops=tuple(t for t in segment_pass.segment.tensors if t not in kept))

    def update(self) -> None:
        self.measure()
        self.updater.apply()


def _loop(job: Job) -> TrainingLoop:
    stage = stage_of(job, 1, range(4))
    held = [_laid_out(holding, stage) for holding in holdings_of(job, stage)]
    loop = (ShardedState, ShardedState, ShardedGradients, ShardedParameters)[stage]
    return loop(job, [layout for layout, _ in held], tuple(b for _, some in held for b in some))


def _laid_out(holding: Holding, stage: int) -> tuple[Layout, tuple[Tensors, ...]]:
    """With its buckets, none of which spans two chunks."""
    job, model = holding.job, holding.job.model
    cap = job.options.bucket_size / job.precision.gradient_bytes
    buckets: tuple[Tensors, ...] = ()
    for chunk in reversed(job.chunks):
        trainable = set(chunk.trainable)
        ready = [t for t in model.ready_order if t in trainable]
        buckets += closed_after((t for t in ready if t not in job.tied), cap)
        buckets += tuple((t,) for t in ready if t in job.tied)
    request = {"buckets": buckets}
    if stage == 3:
        request = {"buckets": (*buckets, model.frozen), "flats": _first_uses(job)}
    partition = partition_of(job, "slice")
    ownership = map_of(job, partition, holding.shard_ranks, **request)
    width = job.precision.master_bytes
    return Layout(job, stage, partition, ownership, width, of_experts=holding.of_experts), buckets


def _first_uses(job: Job) -> tuple[Tensors, ...]:
    segments, held = [s for chunk in job.chunks for s in chunk.segments], set(job.model.tensors)
    first = {t: segment for segment in reversed(segments) for t in segment.tensors if t in held}
    return tuple(tuple(t for t in s.tensors if first.get(t) is s) for s in segments)


def _conventions(settings: Settings, _: GenericOptions) -> Conventions:
    """Matrices are split in Megatron's way, which is the textbook's."""
    style = MEGATRON_LAYERS if settings.parallel.tensor > 1 else LayerStyle()
    return Conventions(degrees=DEGREES, layer_style=style)


def _savings(layout: Layout) -> Iterator[Change]:
    yield from ({"sharding.stage": stage} for stage in range(layout.stage + 1, 4))


OFFER = Offer(
    stages=(0, 1, 2, 3),
    options=lambda choice, *_: {"bucket_size": choice.bucket_size},
    habits=lambda *_: Habits(state_on_device=True),
    partitions=("slice", "balanced", "hybrid"),
    hybrid=True,
    schedules=("1f1b", "zero-bubble", "zero-bubble-v", "dualpipe-v"),
    unasked=False,
)

FRAMEWORK = Framework(
    name="generic",
    follows="the ZeRO paper's schedule",
    options=GenericOptions,
    loop=_loop,
    checkpoints=formats.GENERIC,
    conventions=_conventions,
    savings=_savings,
    offer=OFFER,
    launchable=False,
)
