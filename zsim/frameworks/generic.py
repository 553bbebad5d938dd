"""The textbook schedule of the ZeRO paper, on any partition.

Start at `GenericHooks`, which serves stages 0 to 2. Two subclasses bring parameters back in
forward instead: for `overlap_parameters`, and for stage 3.

In stage 2 a bucket's whole gradients stay until its reduction ends. A slower backward has fewer in
flight at once, so a larger micro-batch can lower the peak by about 1%.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import UnionType
from typing import Annotated, Self

from zsim.frameworks.framework import Change, Framework, Guarantees, SearchSpace
from zsim.frameworks.megatron.layers import MEGATRON_LAYERS
from zsim.io.errors import ScenarioError
from zsim.io.schema import Capacity, one_of
from zsim.io.units import MIB
from zsim.job.job import Job
from zsim.job.layout import Layout, ShardSet, map_of, partition_of, shard_sets_of, zero_stage_of
from zsim.job.passes import ModuleCall, SegmentPass
from zsim.model.tensors import Segment, Tensor, Tensors, elements_of
from zsim.model.workload import LayerStyle
from zsim.parallel.conventions import Conventions
from zsim.partition.placement import Cut, Ranges, Replicated, Strided
from zsim.program.operations import Allocate, Category, Collective, Effect
from zsim.scenario.options import KEY, Options, Scale
from zsim.scenario.parallel import DEGREES
from zsim.scenario.settings import Settings
from zsim.training import comm
from zsim.training.actions import PASSES, StepPolicy
from zsim.training.gradients import BucketTracker, Gradients, fill_buckets
from zsim.training.hooks import Hooks, PassContext
from zsim.training.stage import Stage

_BUCKETS_IN_FLIGHT = 2
_Reduction = Annotated[str, one_of("collective", "all-reduce", "reduce-scatter")]


class GenericOptions(Options):
    """These choose the collectives, and how they are bucketed and overlapped."""

    gradient_sync: _Reduction | None = None
    """`reduce-scatter`, or `all-reduce` (the default in stage 0)."""
    parameter_sync: Annotated[str, one_of("collective", "broadcast", "all-gather")] | None = None
    """`broadcast` (the default for whole tensors, unless they are overlapped), or `all-gather`."""
    bucket_size: Capacity = 25 * MIB
    """Bytes of gradients at which a bucket closes."""
    overlap: bool = True
    """Whether communication runs beside compute."""
    overlap_parameters: bool = False
    """In stages 1 and 2, parameters return in buckets beside the next forward, as it needs them."""
    equal_shares: bool = False
    """Pad each reduce-scatter and all-gather until every rank's share is the largest one."""

    def shrunk(self, scale: Scale) -> Self:
        return self.model_copy(update={"bucket_size": scale.bytes(self.bucket_size)})


class GenericHooks(Hooks):
    """Stages 0 and 1 keep whole gradients, and reduce them once a step.

    Stage 2 reduces every micro-batch, and keeps only the owned part.
    """

    def __init__(self, stage: Stage) -> None:
        self.shards_gradients = stage.layout.zero_stage >= 2
        width = stage.precision.gradient_bytes
        super().__init__(
            stage, Gradients(stage, width, accumulates_in_buffer=not self.shards_gradients)
        )
        options, self.tied = self.options, stage.job.tied
        self.step_policy = StepPolicy(
            sees_first=PASSES if self.shards_gradients and self.tied else (),  # That .grad stays.
            sees_last=("B", "W") if options.overlap and not self.shards_gradients else (),
            passes_are_steady=True,
        )
        self.tracker = BucketTracker(())
        self.in_flight: deque[Collective] = deque()
        replicates = any(_has(layout, Replicated) for layout in stage.layouts)
        usual = "all-reduce" if replicates or not stage.layout.zero_stage else "reduce-scatter"
        self.all_reduces = (options.gradient_sync or usual) == "all-reduce"
        if replicates and (self.shards_gradients or not self.all_reduces):
            message = "replicated tensors need whole gradients: stage 1 with all-reduce"
            raise ScenarioError(message, f"{KEY}.gradient_sync")
        usual = "all-gather" if _has(stage.layout, Cut | Strided | Ranges) else "broadcast"
        self.broadcasts = (options.parameter_sync or usual) == "broadcast"

    def start(self) -> None:
        stage, trainable, width = self.stage, self.stage.model.trainable, self.gradients.width
        if stage.layout.shards_parameters:
            size = Layout.stored_parameter_bytes
            stage.allocate_shards("parameter shard", Category.PARAMETER, size)
        else:
            stage.allocate_parameters()
        if self.shards_gradients:
            stage.allocate_shards(
                "gradient shard", Category.GRADIENT, lambda x: x.ownership.stored(trainable) * width
            )
        else:
            self.out.allocate("gradients", Category.GRADIENT, elements_of(trainable) * width)
        stage.optimizer.allocate_master()

    def before_pass(self, ctx: PassContext) -> None:
        if ctx.kind != "F":
            self.tracker = BucketTracker(self.stage.buckets, in_order=False)

    def gradient_ready(self, ctx: PassContext, tensor: Tensor) -> None:
        reduces = self.shards_gradients or (ctx.is_last and self.options.overlap)
        if not reduces or tensor in self.tied:
            return
        for bucket in self.tracker.mark_ready(tensor):
            self._reduce(bucket)
            # Without a bound, a slow link would let whole gradients pile up.
            limit = _BUCKETS_IN_FLIGHT if self.options.overlap else 0
            if self.shards_gradients and len(self.in_flight) > limit:
                self.out.wait(self.in_flight.popleft())

    def after_pass(self, ctx: PassContext) -> None:
        if self.shards_gradients:
            self._wait_for_reductions()

    def finalize_gradients(self) -> None:
        stage, width = self.stage, self.gradients.width
        for bucket in () if self.shards_gradients or self.options.overlap else stage.buckets:
            if bucket[0] not in self.tied:
                self._reduce(bucket)
        # A tied embedding's copies have different owners, so they are summed before they go.
        comm.sum_tied_gradients(stage, width, Effect.LOCAL_COPIES)
        for bucket in (bucket for bucket in stage.buckets if bucket[0] in self.tied):
            self._reduce(bucket)
        self._wait_for_reductions()
        comm.sum_over_tensor_group(stage, stage.model.trainable, width)

    def update(self) -> None:
        stage = self.stage
        if self.all_reduces and not self.shards_gradients:
            stage.optimizer.clip_whole_gradients()
        else:
            stage.optimizer.clip_sharded_gradients()
        stage.optimizer.step()
        self._return_parameters()

    def _return_parameters(self) -> None:
        groups = (group for layout in self.stage.layouts for group in layout.job.groups)
        sharded = filter(None, (self._sharded(group.trainable) for group in groups))
        self.out.wait(*(op for tensors in sharded for op in self._from_owners(tensors)))

    def _sharded(self, tensors: Iterable[Tensor]) -> Tensors:
        """Return those of the tensors that some rank must get from another."""
        layout_of = self.stage.layout_of
        return tuple(t for t in tensors if not isinstance(layout_of((t,)).ownership[t], Replicated))

    def _reduce(self, bucket: Tensors) -> None:
        stage, width, releases = self.stage, self.gradients.width, self.gradients.take(bucket)
        if self.all_reduces:
            last = comm.all_reduce(stage, bucket, elements_of(bucket) * width, releases=releases)
        else:
            owned = stage.layout_of(bucket).ownership.stored(bucket)
            if self.options.equal_shares:
                owned[:] = owned.max()
            size = int(owned.sum()) * width
            last = comm.reduce_scatter(stage, bucket, size, owned, releases=releases)[-1]
        self.in_flight.append(last)

    def _wait_for_reductions(self) -> None:
        self.out.wait(*self.in_flight)
        self.in_flight.clear()

    def _from_owners(self, tensors: Tensors) -> list[Collective]:
        """Start to bring one layout's parameters to every rank of its shard group."""
        stage, ownership = self.stage, self.stage.layout_of(tensors).ownership
        if self.broadcasts:
            sizes = stage.precision.weight_bytes(tensors, ownership.owned)
            by_owner = ownership.by_owner(tensors).items()
            return [comm.broadcast(stage, own, sizes[owner], owner) for owner, own in by_owner]
        size, shares = stage.gather_buffer(tensors)
        return [comm.all_gather(stage, tensors, size, shares=shares)]


class OverlappedParameterHooks(GenericHooks):
    """New parameters set out as the next step begins, and each module waits only for its own."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self.step_policy = replace(self.step_policy, sees_first=(*self.step_policy.sees_first, "F"))
        # A bucket has many owners, and one call for each would lose too much to latency.
        self.broadcasts = self.options.parameter_sync == "broadcast"
        self.transfers: list[Collective] = []
        self.arriving: defaultdict[Tensor, list[Collective]] = defaultdict(list)

    def before_step(self, step: int) -> None:
        for transfer in self.transfers:  # Later steps repeat the passes that wait for these.
            self.out.reissue(transfer)
        if step == 1:
            self.transfers = [op for bucket in self._buckets() for op in self._from_owners(bucket)]
            for transfer in self.transfers:
                for tensor in transfer.tensors:
                    self.arriving[tensor].append(transfer)

    def before_module(self, ctx: PassContext, call: ModuleCall) -> None:
        self._wait_for(call.module.tensors)

    def after_pass(self, ctx: PassContext) -> None:
        super().after_pass(ctx)
        self._wait_for(ctx.chunk.trainable)  # Those that no module reads.

    def before_save(self) -> None:
        """Bring the last update's parameters, which no forward has asked for."""
        self.out.wait(*map(self.out.reissue, self.transfers))

    def _return_parameters(self) -> None:
        """Leave them to the next step."""

    def _wait_for(self, tensors: Tensors) -> None:
        if self.arriving:
            self.out.wait(*dict.fromkeys(op for t in tensors for op in self.arriving.pop(t, ())))

    def _buckets(self) -> Iterator[Tensors]:
        """Yield buckets of one layout each, by when forward first needs one of their tensors."""
        stage = self.stage
        cap = self.options.bucket_size / stage.precision.parameter_bytes
        for chunk in stage.job.chunks:
            read = (t for each in chunk.forward for call in each.calls for t in call.module.tensors)
            order = self._sharded(dict.fromkeys(t for t in (*read, *chunk.tensors) if t.trainable))
            place = {tensor: number for number, tensor in enumerate(order)}
            buckets = (b for own in stage.by_layout(order) for b in fill_buckets(own, cap))
            yield from sorted(buckets, key=lambda bucket: place[bucket[0]])


class GenericStage3Hooks(GenericHooks):
    """In stage 3 a segment's parameters are whole only while it runs, or is the next to run."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self.upcoming: deque[Segment] = deque()
        self.gathered: deque[tuple[Allocate, list[Collective]]] = deque()

    def before_pass(self, ctx: PassContext) -> None:
        super().before_pass(ctx)
        passes = ctx.chunk.forward if ctx.kind == "F" else ctx.chunk.backward
        if self.stage.job.pipeline.ranks == 1:  # Backward is next, so prefetching runs on into it.
            passes = ctx.chunk.forward + ctx.chunk.backward if ctx.kind == "F" else []
        if ctx.kind != "W":  # A weight's gradient does not depend on the weight.
            self.upcoming.extend(segment_pass.segment for segment_pass in passes)

    def before_segment(self, ctx: PassContext, segment_pass: SegmentPass) -> None:
        if ctx.kind == "W":
            return
        stage = self.stage
        while self.upcoming and len(self.gathered) <= (1 if self.options.overlap else 0):
            parts = stage.by_layout(self.upcoming.popleft().tensors)
            copied = (part for part in parts if stage.layout_of(part).ownership.ranks > 1)
            size = sum(map(stage.padded_bytes, copied))
            copy = self.out.allocate("gathered parameters", Category.PARAMETER, size)
            self.gathered.append((copy, [op for part in parts for op in self._from_owners(part)]))
        self.out.wait(*self.gathered[0][1])

    def after_segment(self, ctx: PassContext, segment_pass: SegmentPass) -> None:
        if ctx.kind == "W":
            return
        copy, _ = self.gathered.popleft()
        # A tensor that the next segment has prefetched for itself stays whole.
        kept = {t for _, gathers in self.gathered for gather in gathers for t in gather.tensors}
        self.out.free(copy, drops=tuple(t for t in segment_pass.segment.tensors if t not in kept))

    def _return_parameters(self) -> None:
        """Leave them with their owners, from whom each pass gathers them."""


def _has(layout: Layout, placement: type | UnionType) -> bool:
    return any(isinstance(each, placement) for each in layout.ownership.placements.values())


def _build_hooks(job: Job) -> Hooks:
    zero_stage = zero_stage_of(job, 1, range(4))
    laid_out = [_lay_out(shard_set, zero_stage) for shard_set in shard_sets_of(job, zero_stage)]
    buckets = tuple(bucket for _, own in laid_out for bucket in own)
    stage = Stage(job, *(layout for layout, _ in laid_out), buckets=buckets)
    if job.options.overlap_parameters and zero_stage in (1, 2):
        return OverlappedParameterHooks(stage)
    if job.options.overlap_parameters:
        job.remarks.notes.append(f"overlap_parameters has no effect in stage {zero_stage}.")
    return (GenericStage3Hooks if zero_stage == 3 else GenericHooks)(stage)


def _lay_out(shard_set: ShardSet, zero_stage: int) -> tuple[Layout, tuple[Tensors, ...]]:
    """Return the layout and its buckets, none of which spans two chunks."""
    job, model = shard_set.job, shard_set.job.model
    cap = job.options.bucket_size / job.precision.gradient_bytes
    buckets: tuple[Tensors, ...] = ()
    for chunk in reversed(job.chunks):
        trainable = set(chunk.trainable)
        ready = [t for t in model.ready_order if t in trainable]
        buckets += fill_buckets((t for t in ready if t not in job.tied), cap)
        buckets += tuple((t,) for t in ready if t in job.tied)
    request = {"buckets": buckets}
    if zero_stage == 3:
        request = {"buckets": (*buckets, model.frozen), "flats": _first_uses(job)}
    partition = partition_of(job, "slice")
    layout = Layout(
        job,
        zero_stage,
        partition,
        map_of(job, partition, shard_set.shard_ranks, **request),
        job.precision.master_bytes,
        buffers="padded to the largest share" if job.options.equal_shares else "cut as owned",
        of_experts=shard_set.of_experts,
    )
    return layout, buckets


def _first_uses(job: Job) -> tuple[Tensors, ...]:
    """Return for each segment the tensors that no earlier segment uses."""
    segments, held = [s for chunk in job.chunks for s in chunk.segments], set(job.model.tensors)
    first = {t: segment for segment in reversed(segments) for t in segment.tensors if t in held}
    return tuple(tuple(t for t in s.tensors if first.get(t) is s) for s in segments)


def _conventions(settings: Settings, _: GenericOptions) -> Conventions:
    """Return conventions that split matrices in Megatron's way, which is the textbook's."""
    style = MEGATRON_LAYERS if settings.parallel.tensor > 1 else LayerStyle()
    return Conventions(degrees=DEGREES, layer_style=style)


def _fixes(layout: Layout) -> Iterator[Change]:
    yield from ({"sharding.stage": stage} for stage in range(layout.zero_stage + 1, 4))


FRAMEWORK = Framework(
    name="generic",
    follows="the ZeRO paper's schedule",
    options=GenericOptions,
    build_hooks=_build_hooks,
    conventions=_conventions,
    fixes=_fixes,
    search_space=SearchSpace(
        stages=(0, 1, 2, 3),
        options=lambda choice, *_: {"bucket_size": choice.bucket_size},
        guarantees=lambda *_: Guarantees(state_on_device=True),
        partitions=("slice", "balanced", "hybrid"),
        hybrid=True,
        schedules=("1f1b", "zero-bubble", "zero-bubble-v", "dualpipe-v"),
        unasked=False,
    ),
    launchable=False,
)
