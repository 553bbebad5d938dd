"""When FSDP1 gathers, frees and reduces its flat parameters."""

from dataclasses import dataclass

from zsim.frameworks.fsdp1.flats import Flats
from zsim.job.layout import Layout
from zsim.job.passes import ModuleCall, SegmentPass
from zsim.model.precision import WIDTHS
from zsim.model.tensors import Module, Segment, Tensors
from zsim.program.operations import Allocate, Category, Collective, Timed
from zsim.training import comm
from zsim.training.actions import StepPolicy
from zsim.training.gradients import Gradients
from zsim.training.hooks import Hooks, PassContext
from zsim.training.stage import Stage


@dataclass(eq=False)
class FlatParameter:
    """One wrapped module's tensors lie in one vector, which is cut equally among the ranks."""

    tensors: Tensors
    elements: int
    """The vector's length, with all padding."""
    gathered_bytes: int
    shard_bytes: int
    whole: Allocate | None = None
    arriving: Collective | None = None
    kept_gradient: Allocate | None = None
    """The unsharded gradient that accumulates under `no_sync`."""
    gradient_shard: Allocate | None = None


class Fsdp1Hooks(Hooks):
    """Gathers land in the flat parameter itself, and share one communicator with reductions."""

    policy = StepPolicy(passes_are_steady=True)

    def __init__(self, layout: Layout, flats: Flats) -> None:
        stage = Stage(layout.job, layout, buckets=tuple(filter(None, flats.all)))
        super().__init__(stage, Gradients(stage, stage.precision.parameter_bytes))
        self.root = self._unit(flats.root)
        self.inner = {owner: self._unit(tensors) for owner, tensors in flats.inner.items()}
        self.reduce_width = WIDTHS[self.options.reduce_dtype or stage.precision.gradient]
        self.offloads = layout.parameter_space == "host"
        self.ahead: list[FlatParameter] = []
        """The units that this pass has yet to enter, the next one last."""
        self.last_reduction: Timed | None = None

    def start(self) -> None:
        self.stage.allocate_parameter_shards()
        if self.offloads:  # Every unit pins its shard, and a gradient that it never frees.
            shards = [unit.shard_bytes for unit in (self.root, *self.inner.values())]
            self.out.allocate("gradient shard", Category.GRADIENT, sum(shards), "host")
            self.stage.allocate_pinned_rounding(shards * 2)

    def before_pass(self, ctx: PassContext) -> None:
        passes = ctx.chunk.forward if ctx.kind == "F" else ctx.chunk.backward
        entered = (o for each in passes for o in (each.segment, *(c.module for c in each.calls)))
        units = dict.fromkeys(self.inner[owner] for owner in entered if owner in self.inner)
        self.ahead = [*reversed(units), self.root]
        self._enter(ctx, self.root)

    def before_segment(self, ctx: PassContext, segment_pass: SegmentPass) -> None:
        if unit := self.inner.get(segment_pass.segment):
            self._enter(ctx, unit)

    def before_module(self, ctx: PassContext, call: ModuleCall) -> None:
        if unit := self.inner.get(call.module):
            self._enter(ctx, unit)

    def after_module(self, ctx: PassContext, call: ModuleCall) -> None:
        if call.kind != "recompute":
            self._leave(ctx, call.module)

    def after_segment(self, ctx: PassContext, segment_pass: SegmentPass) -> None:
        self._leave(ctx, segment_pass.segment)

    def after_pass(self, ctx: PassContext) -> None:
        if ctx.kind == "F":
            return
        self._finish_backward(ctx, self.root)
        for unit in self.inner.values():  # Backward never reached the frozen ones.
            self._release_after_backward(ctx, unit)
        self.out.wait(self.last_reduction)
        self.last_reduction = None

    def update(self) -> None:
        self.stage.optimizer.measure_shards()
        self.stage.optimizer.step()
        self.out.free(*(unit.gradient_shard for unit in (self.root, *self.inner.values())))

    def _syncs(self, ctx: PassContext) -> bool:
        return ctx.is_last or not self.options.no_sync

    def _unit(self, tensors: Tensors) -> FlatParameter:
        stored = self.stage.layout.stored_bytes(tensors, self.stage.padded_elements)
        shard = stored // self.stage.ownership.ranks
        return FlatParameter(
            tensors, self.stage.padded_elements(tensors), self.stage.padded_bytes(tensors), shard
        )

    def _enter(self, ctx: PassContext, unit: FlatParameter) -> None:
        self._gather(unit)
        self.out.wait(unit.arriving)
        unit.arriving = None
        if self.ahead and self.ahead[-1] is unit:
            self.ahead.pop()
        prefetches = ctx.kind == "F" or self.options.backward_prefetch == "backward_pre"
        if prefetches and self.ahead:
            self._gather(self.ahead[-1])

    def _leave(self, ctx: PassContext, owner: Segment | Module) -> None:
        if not (unit := self.inner.get(owner)):
            return
        if ctx.kind != "F":
            self._finish_backward(ctx, unit)
        elif not self.options.keeps_parameters:
            self._release(unit)

    def _gather(self, unit: FlatParameter) -> None:
        if unit.whole or not unit.tensors:
            return
        out, ranks, size = self.out, self.stage.ownership.ranks, unit.gathered_bytes
        after: tuple[Timed, ...] = ()
        is_copy = self.offloads or unit.shard_bytes != size // ranks
        if self.offloads:
            after = (
                out.copy("parameters to device", unit.shard_bytes, "pcie", stream="to device"),
            )
        # An unsharded parameter that is stored as it is used needs no second copy.
        held = size if ranks > 1 or is_copy else 0
        unit.whole = out.allocate("gathered parameters", Category.PARAMETER, held)
        sent: tuple[Allocate, ...] = ()
        if is_copy and ranks > 1:
            sent = (out.allocate("shard to be gathered", Category.COMMUNICATION, size // ranks),)
        unit.arriving = comm.all_gather(self.stage, unit.tensors, size, after=after, releases=sent)

    def _release(self, unit: FlatParameter) -> None:
        if unit.whole:
            self.out.free(unit.whole, drops=unit.tensors)
            unit.whole = None

    def _release_after_backward(self, ctx: PassContext, unit: FlatParameter) -> None:
        if self._syncs(ctx) or not self.options.keeps_parameters:
            self._release(unit)

    def _finish_backward(self, ctx: PassContext, unit: FlatParameter) -> None:
        gradient = self._flat_gradient(unit)
        self._release_after_backward(ctx, unit)
        if self.options.backward_prefetch == "backward_post" and self.ahead:
            self._gather(self.ahead[-1])
        if gradient and self._syncs(ctx):
            unit.kept_gradient = None
            self._reduce(unit, gradient)
        else:
            unit.kept_gradient = gradient

    def _flat_gradient(self, unit: FlatParameter) -> Allocate | None:
        """Autograd joins the tensors' gradients into one, with zeros for the frozen ones."""
        if not any(t.trainable for t in unit.tensors):
            return None
        size = unit.elements * self.gradients.width
        self.stage.copy_on_device("join the gradients", size * (2 if unit.kept_gradient else 1))
        if unit.kept_gradient:
            self.out.scratch("gradient being added", Category.GRADIENT, size)
        flat = unit.kept_gradient or self.out.allocate("gradients", Category.GRADIENT, size)
        self.gradients.free(unit.tensors)
        return flat

    def _reduce(self, unit: FlatParameter, gradient: Allocate) -> None:
        out, size, held = self.out, unit.elements * self.reduce_width, [gradient]
        if self.reduce_width != self.gradients.width:
            held.append(out.allocate("gradients cast for reducing", Category.COMMUNICATION, size))
        if not unit.gradient_shard and not self.offloads:
            unit.gradient_shard = out.allocate(
                "gradient shard", Category.GRADIENT, unit.shard_bytes
            )
        trained = tuple(t for t in unit.tensors if t.trainable)
        last: Timed = comm.reduce_scatter(self.stage, trained, size, releases=tuple(held))[-1]
        if self.offloads:
            last = out.copy(
                "gradients to host", unit.shard_bytes, "pcie", stream="to host", after=(last,)
            )
        self.last_reduction = last
