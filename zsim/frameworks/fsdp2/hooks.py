"""When FSDP2 gathers, frees and reduces its units.

A unit is what one call of `fully_shard` wraps. It is all-gathered before it runs, and freed after.
When its backward ends, its gradients are reduce-scattered onto the ranks that own their rows. Each
rank updates its own rows, and the others see them in the next forward's all-gather.

Offload pins a block for each shard and each gradient, and keeps the gradients' between steps.
"""

from collections import Counter
from dataclasses import dataclass, field

from zsim.frameworks.fsdp2.options import Fsdp2Options
from zsim.job.chunks import Chunk
from zsim.job.passes import ModuleCall, SegmentPass
from zsim.model.precision import WIDTHS
from zsim.model.tensors import Tensors, elements_of
from zsim.program.operations import Allocate, Category, Collective, Effect, Timed
from zsim.training import comm
from zsim.training.actions import PASSES, StepPolicy
from zsim.training.gradients import UNREDUCED, Gradients
from zsim.training.hooks import Hooks, PassContext
from zsim.training.stage import Stage


@dataclass(eq=False)
class FsdpUnit:
    """These parameters are gathered and reduced together, as in PyTorch's `FSDPParamGroup`."""

    tensors: Tensors
    reshards_after_forward: bool
    is_read_directly: bool = False
    """If true, `full_tensor()` gathers it when it is needed, with no prefetch and no buffer."""
    all_gather: tuple[list[Collective], Allocate] | None = None
    """The all-gathers that are under way, and their flat buffer."""
    unsharded: Allocate | None = None
    gradient_shards: list[Allocate] = field(default_factory=list)


class ChunkUnits:
    """Wraps a chunk's blocks and its ends, where asked. The root unit takes the rest."""

    def __init__(self, chunk: Chunk, options: Fsdp2Options) -> None:
        uses = Counter(t for segment in chunk.segments for t in segment.tensors)
        ends = [segment for segment in chunk.segments if not segment.is_block]
        wraps_ends = "ends" in options.wrap and all(uses[t] == 1 for e in ends for t in e.tensors)
        self.inner = {
            segment: FsdpUnit(
                tuple(t for t in segment.tensors if uses[t] == 1 and options.shards(t)),
                # The head's backward comes next, so it would be gathered again at once.
                options.reshard_after_forward is not False
                and (segment.is_block or not chunk.ends_model or segment is not chunk.segments[-1]),
            )
            for segment in chunk.segments
            if ("blocks" in options.wrap if segment.is_block else wraps_ends)
        }
        wrapped = {t for unit in self.inner.values() for t in unit.tensors}
        # Where the ends are wrapped, torchtitan leaves the root at its default: it stays whole.
        reshards = "ends" not in options.wrap and bool(options.reshard_after_forward)
        rest = (t for t in chunk.tensors if t not in wrapped and options.shards(t))
        self.root = FsdpUnit(tuple(rest), reshards)
        self.all = [self.root, *self.inner.values()]


class Fsdp2Hooks(Hooks):
    """Follows `fully_shard` without a pipeline."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage, Gradients(stage, stage.precision.parameter_bytes))
        options, always_syncs = self.options, self.options.requires_gradient_sync
        self.step_policy = StepPolicy(
            sees_last=() if always_syncs else PASSES, passes_are_steady=True
        )
        self.units = [ChunkUnits(chunk, options) for chunk in stage.job.chunks]
        # TRL's loss never calls the head, and under PEFT no norm shares the head's unit.
        is_uncalled = stage.job.workload.loss == "tiled" and any(
            tensor.is_adapter for tensor in stage.model.trainable
        )
        last = stage.job.chunks[-1].segments[-1]
        if is_uncalled and not last.is_block and (head := self.units[-1].inner.get(last)):
            head.is_read_directly = True
        self.reduce_width = WIDTHS[options.reduce_dtype or stage.precision.gradient]
        accumulates = stage.job.pipeline.micro_batches > 1 and not always_syncs
        self.held_width = self.reduce_width if accumulates else self.gradients.width
        """The bytes per element of the unsharded gradients that are about to be reduced."""
        if accumulates and stage.job.pipeline.ranks == 1:
            self.gradients.name = UNREDUCED
        self.offloads = stage.layout.parameter_space == "host"
        self.pins = self.offloads and options.pin_memory
        self.upcoming: list[FsdpUnit] = []
        """The units that this pass has yet to enter, in order."""
        self.behind_the_loss: int | None = None
        """So many units wait to be entered until a loss outside the model has run backward."""
        self.last_all_gather_buffer: Allocate | None = None
        self.last_reduce_scatter: tuple[Collective, Allocate] | None = None
        self.last_reduction: Timed | None = None

    def start(self) -> None:
        stage, model = self.stage, self.stage.model
        whole = {t for t in model.frozen if not self.options.shards(t)}
        stage.allocate_parameter_shards(without=whole)
        if whole:
            size = stage.precision.weight_bytes(whole)
            self.out.allocate("4-bit weights that are not sharded", Category.PARAMETER, size)
        if self.pins:  # PyTorch keeps the gradients' pinned blocks cached between steps.
            gradients = [self._shard_bytes((t,)) for t in model.trainable]
            frozen = [self._shard_bytes((t,)) for t in model.frozen if t not in whole]
            self.out.allocate("gradient shard", Category.GRADIENT, sum(gradients), "host")
            stage.allocate_pinned_rounding(gradients * 2 + frozen)

    def before_pass(self, ctx: PassContext) -> None:
        units = self.units[ctx.chunk.index]
        passes = ctx.chunk.forward if ctx.kind == "F" else ctx.chunk.backward
        inner = (units.inner.get(segment_pass.segment) for segment_pass in passes)
        self.upcoming = [units.root, *filter(None, inner)]
        has_loss = ctx.kind != "F" and ctx.chunk.ends_model and passes and passes[0].calls
        self.behind_the_loss = 0 if has_loss and self.options.loss_after_forward else None
        self._enter_next_unit(ctx)

    def before_segment(self, ctx: PassContext, segment_pass: SegmentPass) -> None:
        if segment_pass.segment in self.units[ctx.chunk.index].inner:
            self._enter_next_unit(ctx)
        is_head = ctx.chunk.ends_model and segment_pass.segment is ctx.chunk.segments[-1]
        if is_head and ctx.kind == "F" and self.options.loss_after_forward:
            self._spare_the_loss(self.units[ctx.chunk.index].root)

    def before_module(self, ctx: PassContext, call: ModuleCall) -> None:
        waiting, self.behind_the_loss = self.behind_the_loss, None
        for _ in range(waiting or 0):
            self._enter_next_unit(ctx)

    def _spare_the_loss(self, root: FsdpUnit) -> None:
        """Give back what the end of forward frees, since the head's segment includes the loss.

        The head's own product then seems to run without them, but its backward holds more.
        """
        self.out.free(self.last_all_gather_buffer)
        self.last_all_gather_buffer = None
        if root.reshards_after_forward and root.unsharded:
            self.out.free(root.unsharded)
            root.unsharded = self.out.allocate("gathered parameters", Category.PARAMETER, 0)

    def after_segment(self, ctx: PassContext, segment_pass: SegmentPass) -> None:
        if unit := self.units[ctx.chunk.index].inner.get(segment_pass.segment):
            self._leave(ctx, unit)

    def after_pass(self, ctx: PassContext) -> None:
        units = self.units[ctx.chunk.index]
        if ctx.kind == "F":
            self.out.free(self.last_all_gather_buffer)
            self.last_all_gather_buffer = None
        self._leave(ctx, units.root)
        if ctx.kind != "F":
            self._end_backward(units)

    def update(self) -> None:
        self.stage.optimizer.clip_sharded_gradients()
        self.stage.optimizer.step()
        for unit in (unit for units in self.units for unit in units.all):
            self.out.free(*unit.gradient_shards)  # Later steps repeat the passes that make them.

    def after_evaluation(self) -> None:
        for unit in (unit for units in self.units for unit in units.all):
            self._reshard(unit)

    def _enter_next_unit(self, ctx: PassContext) -> None:
        """Wait for the unit's parameters, and start to gather those of the units after it."""
        if self.behind_the_loss is not None:
            self.behind_the_loss += 1
            return
        unit, is_forward = self.upcoming.pop(0), ctx.kind == "F"
        self._start_all_gather(unit)
        self._wait_and_copy_out(unit, keeps_buffer=is_forward)
        depth = self.options.forward_prefetch if is_forward else self.options.backward_prefetch
        for later in self.upcoming[:depth]:
            if not later.is_read_directly:
                self._start_all_gather(later)

    def _leave(self, ctx: PassContext, unit: FsdpUnit) -> None:
        if ctx.kind != "F":
            self._post_backward(ctx, unit)
        elif unit.reshards_after_forward:
            self._reshard(unit)

    def _post_backward(self, ctx: PassContext, unit: FsdpUnit) -> None:
        self._reshard(unit)
        if ctx.is_last or self.options.requires_gradient_sync:
            self._reduce_scatter(unit)
        else:
            self._keep_gradients(ctx, unit)

    def _end_backward(self, units: ChunkUnits) -> None:
        for unit in units.all:  # Backward never reached the frozen ones.
            self._reshard(unit)
        self._wait_for_reductions()

    def _start_all_gather(self, unit: FsdpUnit) -> None:
        if unit.unsharded or unit.all_gather or not unit.tensors:
            return
        stage, out, gathers = self.stage, self.out, []
        size = stage.padded_bytes(unit.tensors)
        buffer = out.allocate("all-gather buffer", Category.COMMUNICATION, size)
        for tensors in stage.by_layout(unit.tensors):
            after: tuple[Timed, ...] = ()
            if self.offloads:
                shard = self._shard_bytes(tensors)
                after = (out.copy("parameters to device", shard, "pcie", stream="to device"),)
            size = stage.padded_bytes(tensors)
            gathers.append(comm.all_gather(stage, tensors, size, after=after))
        unit.all_gather = gathers, buffer

    def _wait_and_copy_out(self, unit: FsdpUnit, keeps_buffer: bool) -> None:
        """Copy the parameters out of the flat buffer, which forward keeps until the next unit's."""
        if not unit.all_gather:
            return
        (gathers, buffer), unit.all_gather = unit.all_gather, None
        size = sum(gather.bytes for gather in gathers)
        self.out.wait(*gathers)
        self.out.free(self.last_all_gather_buffer)
        if unit.is_read_directly:
            self.out.free(buffer)
            self.last_all_gather_buffer = None
            unit.unsharded = self.out.allocate("gathered parameters", Category.PARAMETER, size)
            return
        unit.unsharded = self.out.allocate("gathered parameters", Category.PARAMETER, size)
        self.stage.copy_on_device("copy out of the all-gather", size)
        self.last_all_gather_buffer = buffer if keeps_buffer else None
        self.out.free(None if keeps_buffer else buffer)

    def _reshard(self, unit: FsdpUnit) -> None:
        if unit.unsharded:
            self.out.free(unit.unsharded, drops=unit.tensors)
            unit.unsharded = None

    def _keep_gradients(self, ctx: PassContext, unit: FsdpUnit) -> None:
        """From the first micro-batch on, unsharded gradients accumulate in the reduce dtype."""
        if ctx.is_first and self.reduce_width != self.gradients.width:
            tensors = [t for t in unit.tensors if t.trainable]
            self.gradients.free(tensors)
            for t in tensors:
                size = t.elements * self.reduce_width
                held = self.out.allocate(self.gradients.name, Category.GRADIENT, size)
                self.gradients.held[t] = held

    def _reduce_scatter(self, unit: FsdpUnit) -> None:
        """Copy the unit's gradients into one buffer, and sum each rank's rows onto that rank."""
        stage, out, width = self.stage, self.out, self.reduce_width
        needs_shards, space = not unit.gradient_shards and not self.pins, stage.layout.state_space
        for tensors in stage.by_layout(tuple(t for t in unit.tensors if t.trainable)):
            size, shard = stage.padded_elements(tensors) * width, self._shard_bytes(tensors)
            for tensor in (t for t in tensors if t.partial_gradient):
                comm.sum_over_tensor_group(stage, (tensor,), self.held_width, Effect.LOCAL_COPIES)
            self._wait_for_last_reduce_scatter()
            buffer = out.allocate("reduce-scatter buffer", Category.COMMUNICATION, size)
            stage.copy_on_device("copy into the reduce-scatter", elements_of(tensors) * width)
            self.gradients.free(tensors)
            if needs_shards:
                own = out.allocate("gradient shard", Category.GRADIENT, shard, space)
                unit.gradient_shards.append(own)
            calls = comm.reduce_scatter(stage, tensors, size)
            self.last_reduce_scatter, self.last_reduction = (calls[0], buffer), calls[-1]
            if self.offloads:
                self.last_reduction = out.copy(
                    "gradients to host", shard, "pcie", stream="to host", after=(calls[-1],)
                )

    def _wait_for_last_reduce_scatter(self) -> None:
        """Wait for it and free its buffer, since only one such buffer is alive at a time."""
        if self.last_reduce_scatter:
            (scatter, buffer), self.last_reduce_scatter = self.last_reduce_scatter, None
            self.out.wait(scatter)
            self.out.free(buffer)

    def _wait_for_reductions(self) -> None:
        self._wait_for_last_reduce_scatter()
        self.out.wait(self.last_reduction)
        self.last_reduction = None

    def _shard_bytes(self, tensors: Tensors) -> int:
        layout = self.stage.layout_of(tensors)
        ownership = layout.ownership
        return layout.stored_bytes(tensors, ownership.padded_elements) // ownership.ranks


def _batches_in_schedule(stage: Stage) -> int:
    batches = stage.job.pipeline.micro_batches
    return min(batches, stage.job.options.n_microbatches or batches)


def allocate_receive_buffers(stage: Stage) -> None:
    """Allocate as `PipelineStage` does: a buffer for every micro-batch, in both directions."""
    each = sum(chunk.input_bytes + chunk.output_bytes for chunk in stage.job.chunks)
    if size := each * _batches_in_schedule(stage):
        stage.out.allocate("receive buffers of the pipeline", Category.COMMUNICATION, size)


class PipelinedFsdp2Hooks(Fsdp2Hooks):
    """Backward leaves parameters and gradients whole. A chunk reduces once, after its last one."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self.held_width = self.reduce_width
        self.step_policy = StepPolicy(
            unshard="ahead" if stage.job.pipeline.overlaps_messages else None,
            reduce="after last backward",
            sees_last=(),
            # With resharding, what a pass gathers depends on the pass before it.
            reuses_passes=not self.options.reshard_after_forward,
            passes_are_steady=True,
        )

    def start(self) -> None:
        super().start()
        allocate_receive_buffers(self.stage)

    def before_step(self, step: int) -> None:
        for chunk in self.stage.job.chunks:
            self._adjust_earlier_runs(chunk, 1)

    def unshard(self, chunk: int) -> None:
        for unit in self.units[chunk].all:
            self._start_all_gather(unit)

    def wait_for_unshard(self, chunk: int) -> None:
        for unit in self.units[chunk].all:
            self._wait_and_copy_out(unit, keeps_buffer=False)

    def reshard(self, chunk: int) -> None:
        for unit in self.units[chunk].all:
            self._reshard(unit)

    def reduce_gradients(self, chunk: int) -> None:
        self._adjust_earlier_runs(self.stage.job.chunks[chunk], -1)
        for unit in self.units[chunk].all:
            self._reshard(unit)
            self._reduce_scatter(unit)
        self._wait_for_reductions()

    def finalize_gradients(self) -> None:
        stage = self.stage
        comm.sum_tied_gradients(stage, stage.layout.stored_width / stage.ownership.ranks)

    def _adjust_earlier_runs(self, chunk: Chunk, sign: int) -> None:
        """Where the schedule runs several times a step, each run leaves its gradient shards."""
        stage = self.stage
        if _batches_in_schedule(stage) < stage.job.pipeline.micro_batches and not self.offloads:
            size = sum(map(self._shard_bytes, stage.by_layout(chunk.trainable)))
            self.out.adjust("gradient shard", Category.GRADIENT, sign * size)

    def _post_backward(self, ctx: PassContext, unit: FsdpUnit) -> None:
        if ctx.kind != "I":
            self._keep_gradients(ctx, unit)

    def _end_backward(self, units: ChunkUnits) -> None:
        """Keep everything, since the schedule says when to reshard and reduce."""
