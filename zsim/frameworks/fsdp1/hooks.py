"""When FSDP1 gathers, frees and reduces its flat parameters, and which tensors each one joins.

Offload pins a block for each unit and for its gradient, which a frozen unit gets too. A flat
parameter that mixes packed and float tensors is cut by elements here, not by bytes.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from zsim.io.errors import ScenarioError
from zsim.job.job import Job
from zsim.job.layout import Layout
from zsim.job.passes import ModuleCall, SegmentPass
from zsim.model.precision import WIDTHS
from zsim.model.tensors import Module, Segment, Tensor, Tensors
from zsim.program.operations import Allocate, Category, Collective, Timed
from zsim.scenario.options import KEY
from zsim.training import comm
from zsim.training.actions import StepPolicy
from zsim.training.gradients import UNREDUCED, Gradients
from zsim.training.hooks import Hooks, PassContext
from zsim.training.stage import Stage


class Wrapping(NamedTuple):
    """Says which tensors each wrapped module joins into its flat parameter."""

    root: Tensors
    inner: dict[Segment | Module, Tensors]
    """The tensors of each block, and of each trained module that cannot lie beside frozen ones."""

    @property
    def all(self) -> tuple[Tensors, ...]:
        """Return the tensors of each flat parameter, the root's first."""
        return (self.root, *self.inner.values())


@dataclass(eq=False)
class FlatParameter:
    """One wrapped module's tensors lie in one vector, which is cut equally among the ranks."""

    tensors: Tensors
    elements: int
    """The vector's length, with all padding."""
    gathered_bytes: int
    shard_bytes: int
    unsharded: Allocate | None = None
    all_gather: Collective | None = None
    kept_gradient: Allocate | None = None
    """The unsharded gradient that accumulates under `no_sync`."""
    gradient_shard: Allocate | None = None


class Fsdp1Hooks(Hooks):
    """Gathers land in the flat parameter itself, and share one communicator with reductions."""

    step_policy = StepPolicy(passes_are_steady=True)

    def __init__(self, layout: Layout, wrapping: Wrapping) -> None:
        stage = Stage(layout.job, layout, buckets=tuple(filter(None, wrapping.all)))
        super().__init__(stage, Gradients(stage, stage.precision.parameter_bytes))
        self.root = self._unit(wrapping.root)
        self.inner = {owner: self._unit(tensors) for owner, tensors in wrapping.inner.items()}
        self.reduce_width = WIDTHS[self.options.reduce_dtype or stage.precision.gradient]
        self.offloads = layout.parameter_space == "host"
        self.upcoming: list[FlatParameter] = []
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
        self.upcoming = [*reversed(units), self.root]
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
        self._post_backward(ctx, self.root)
        for unit in self.inner.values():  # Backward never reached the frozen ones.
            self._reshard_after_backward(ctx, unit)
        self.out.wait(self.last_reduction)
        self.last_reduction = None

    def update(self) -> None:
        self.stage.optimizer.clip_sharded_gradients()
        self.stage.optimizer.step()
        self.out.free(*(unit.gradient_shard for unit in (self.root, *self.inner.values())))

    def after_evaluation(self) -> None:
        for unit in (self.root, *self.inner.values()):
            self._reshard(unit)

    def _syncs(self, ctx: PassContext) -> bool:
        return ctx.is_last or not self.options.no_sync

    def _unit(self, tensors: Tensors) -> FlatParameter:
        stage = self.stage
        shard = stage.layout.stored_bytes(tensors, stage.padded_elements) // stage.ownership.ranks
        return FlatParameter(
            tensors, stage.padded_elements(tensors), stage.padded_bytes(tensors), shard
        )

    def _enter(self, ctx: PassContext, unit: FlatParameter) -> None:
        """Wait for the unit's parameters, and start to gather those of the next."""
        self._start_all_gather(unit)
        self.out.wait(unit.all_gather)
        unit.all_gather = None
        if self.upcoming and self.upcoming[-1] is unit:
            self.upcoming.pop()
        prefetches = ctx.kind == "F" or self.options.backward_prefetch == "backward_pre"
        if prefetches and self.upcoming:
            self._start_all_gather(self.upcoming[-1])

    def _leave(self, ctx: PassContext, owner: Segment | Module) -> None:
        if not (unit := self.inner.get(owner)):
            return
        if ctx.kind != "F":
            self._post_backward(ctx, unit)
        elif not self.options.keeps_parameters:
            self._reshard(unit)

    def _start_all_gather(self, unit: FlatParameter) -> None:
        if unit.unsharded or not unit.tensors:
            return
        stage, out, ranks = self.stage, self.out, self.stage.ownership.ranks
        size, shard = unit.gathered_bytes, unit.shard_bytes
        after: tuple[Timed, ...] = ()
        is_copy = self.offloads or shard != size // ranks
        if self.offloads:
            after = (out.copy("parameters to device", shard, "pcie", stream="to device"),)
        # An unsharded parameter that is stored as it is used needs no second copy.
        held = size if ranks > 1 or is_copy else 0
        unit.unsharded = out.allocate("gathered parameters", Category.PARAMETER, held, largest=held)
        sent: tuple[Allocate, ...] = ()
        if is_copy and ranks > 1:
            sent = (out.allocate("shard to be gathered", Category.COMMUNICATION, size // ranks),)
        unit.all_gather = comm.all_gather(stage, unit.tensors, size, after=after, releases=sent)

    def _reshard(self, unit: FlatParameter) -> None:
        if unit.unsharded:
            self.out.free(unit.unsharded, drops=unit.tensors)
            unit.unsharded = None

    def _reshard_after_backward(self, ctx: PassContext, unit: FlatParameter) -> None:
        if self._syncs(ctx) or not self.options.keeps_parameters:
            self._reshard(unit)

    def _post_backward(self, ctx: PassContext, unit: FlatParameter) -> None:
        gradient = self._flat_gradient(unit)
        self._reshard_after_backward(ctx, unit)
        if self.options.backward_prefetch == "backward_post" and self.upcoming:
            self._start_all_gather(self.upcoming[-1])
        if gradient and self._syncs(ctx):
            unit.kept_gradient = None
            self._reduce(unit, gradient)
        else:
            unit.kept_gradient = gradient

    def _flat_gradient(self, unit: FlatParameter) -> Allocate | None:
        """Return the tensors' gradients as autograd joins them, with zeros for the frozen ones."""
        if not any(t.trainable for t in unit.tensors):
            return None
        size = unit.elements * self.gradients.width
        self.stage.copy_on_device("join the gradients", size * (2 if unit.kept_gradient else 1))
        if unit.kept_gradient:
            self.out.scratch("gradient being added", Category.GRADIENT, size)
        accumulates = self.options.no_sync and self.stage.job.pipeline.micro_batches > 1
        name = UNREDUCED if accumulates else "gradients"
        flat = unit.kept_gradient or self.out.allocate(name, Category.GRADIENT, size)
        self.gradients.free(unit.tensors)
        return flat

    def _reduce(self, unit: FlatParameter, gradient: Allocate) -> None:
        out, size, held = self.out, unit.elements * self.reduce_width, [gradient]
        shard = unit.shard_bytes
        if self.reduce_width != self.gradients.width:
            held.append(out.allocate("gradients cast for reducing", Category.COMMUNICATION, size))
        if not unit.gradient_shard and not self.offloads:
            unit.gradient_shard = out.allocate("gradient shard", Category.GRADIENT, shard)
        trained = tuple(t for t in unit.tensors if t.trainable)
        last: Timed = comm.reduce_scatter(self.stage, trained, size, releases=tuple(held))[-1]
        if self.offloads:
            last = out.copy("gradients to host", shard, "pcie", stream="to host", after=(last,))
        self.last_reduction = last


def wrapping_of(job: Job) -> Wrapping:
    """Return the job's wrapping. The root takes the ends, and what several segments share."""
    model = job.model
    place = {tensor: number for number, tensor in enumerate(model.tensors)}
    uses = Counter(t for module in model.modules for t in module.tensors)
    inner: dict[Segment | Module, Tensors] = {}
    wrapped: set[Tensor] = set()

    def wrap(owner: Segment | Module) -> None:
        own = [t for t in owner.tensors if uses[t] == 1 and t not in wrapped]
        if own:
            inner[owner] = tuple(sorted(own, key=place.__getitem__))
            wrapped.update(own)

    wraps = job.options.wrap == "blocks"
    if wraps and _wraps_trained_modules(job):
        for module in (m for m in model.modules if all(t.trainable for t in m.tensors)):
            wrap(module)
    for block in (segment for segment in model.segments if wraps and segment.is_block):
        wrap(block)
    wrapping = Wrapping(tuple(t for t in model.tensors if t not in wrapped), inner)
    _check_uniform(job, wrapping)
    return wrapping


def _wraps_trained_modules(job: Job) -> bool:
    """Return whether PEFT's wrap policy applies, which the Trainer sets for adapters."""
    frozen = job.model.frozen
    if not frozen or not job.options.use_orig_params:
        return bool(frozen)
    trained = job.precision.master or job.precision.parameter
    other_dtype = any(t.dtype and job.precision.dtype_of(t) != trained for t in frozen)
    return other_dtype or any(t.is_adapter for t in job.model.trainable)


def _check_uniform(job: Job, wrapping: Wrapping) -> None:
    for flat in () if job.options.use_orig_params else wrapping.all:
        named = {t.trainable: t.name for t in flat}
        if len(named) > 1:
            message = (
                f"{named[True]!r} is trained and {named[False]!r} is frozen, and they share a "
                "flat parameter; set this to true"
            )
            raise ScenarioError(message, f"{KEY}.use_orig_params")
