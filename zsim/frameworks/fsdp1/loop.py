"""When FSDP1 gathers, frees and reduces its flat parameters."""

from dataclasses import dataclass
from functools import partial

from zsim.frameworks.fsdp1.flats import Flats
from zsim.frameworks.job import Job
from zsim.frameworks.layout import Layout
from zsim.frameworks.loop import TrainingLoop
from zsim.frameworks.pinned import allocate_rounding
from zsim.frameworks.route import ModuleCall, SegmentPass
from zsim.model.precision import WIDTHS
from zsim.model.tensors import Module, Segment, Tensors
from zsim.program.operations import Allocate, Category, Collective, Timed


@dataclass(eq=False)
class Unit:
    tensors: Tensors
    elements: int
    """With all padding."""
    gathered_bytes: int
    shard_bytes: int
    whole: Allocate | None = None
    arriving: Collective | None = None
    kept_gradient: Allocate | None = None
    """Under `no_sync`."""
    gradient_shard: Allocate | None = None


class Fsdp1(TrainingLoop):
    """Gathers land in the flat parameter itself, and share one communicator with reductions."""

    passes_are_steady = True

    def __init__(self, job: Job, layout: Layout, flats: Flats) -> None:
        super().__init__(job, layout)
        self.buckets = tuple(filter(None, flats.all))
        self.root = self._unit(flats.root)
        self.inner = {owner: self._unit(tensors) for owner, tensors in flats.inner.items()}
        self.reduce_width = WIDTHS[self.options.reduce_dtype or self.precision.gradient]
        self.parameter_space = layout.state_space
        self.ahead: list[Unit] = []
        """The units that this pass has yet to enter, the next one last."""
        self.last_reduction: Timed | None = None

    @property
    def autograd_width(self) -> int:
        return self.precision.parameter_bytes

    @property
    def synchronizes(self) -> bool:
        return self.is_last_micro_batch or not self.options.no_sync

    def start(self) -> None:
        trained = Category.MASTER if self.precision.master else Category.PARAMETER
        for name, category, tensors in (
            ("parameter shard", trained, self.model.trainable),
            ("frozen parameter shard", Category.PARAMETER, self.model.frozen),
        ):
            if tensors:
                size = partial(Layout.stored_parameter_bytes, tensors=tensors)
                self.allocate_shares(name, category, size, self.parameter_space)
        if self.parameter_space == "host":
            # Every unit, frozen or not, pins its shard and a gradient that it never frees.
            shards = [unit.shard_bytes for unit in (self.root, *self.inner.values())]
            self.out.allocate("gradient shard", Category.GRADIENT, sum(shards), "host")
            allocate_rounding(self.job, self.out, shards * 2)

    def before_forward(self) -> None:
        self._plan(self.chunk.forward)
        self._enter(self.root, prefetches=True)

    def before_backward(self) -> None:
        self._plan(self.chunk.backward)
        self._enter(self.root, self._prefetches_on_entering)

    def enter_segment(self, segment_pass: SegmentPass, backward: bool) -> None:
        if unit := self.inner.get(segment_pass.segment):
            self._enter(unit, self._prefetches_on_entering)

    def enter_module(self, call: ModuleCall) -> None:
        if unit := self.inner.get(call.module):
            self._enter(unit, self._prefetches_on_entering)

    def leave_module(self, call: ModuleCall) -> None:
        if call.kind != "recompute":
            self._leave(call.module, backward=call.kind == "backward")

    def leave_segment(self, segment_pass: SegmentPass, backward: bool) -> None:
        self._leave(segment_pass.segment, backward)

    def after_backward(self) -> None:
        self._finish_backward(self.root)
        for unit in self.inner.values():  # Frozen ones that backward never reached.
            self._release_after_backward(unit)
        self.out.wait(self.last_reduction)
        self.last_reduction = None

    def update(self) -> None:
        self.updater.measure_shards()
        self.updater.apply()
        self.out.free(*(unit.gradient_shard for unit in (self.root, *self.inner.values())))

    @property
    def _prefetches_on_entering(self) -> bool:
        return self.kind == "F" or self.options.backward_prefetch == "backward_pre"

    def _unit(self, tensors: Tensors) -> Unit:
        stored = self.layout.stored_bytes(tensors, self.padded_elements)
        shard = stored // self.ownership.ranks
        return Unit(tensors, self.padded_elements(tensors), self.padded_bytes(tensors), shard)

    def _plan(self, passes: list[SegmentPass] | tuple[SegmentPass, ...]) -> None:
        entered = (
            o
            for segment_pass in passes
            for o in (segment_pass.segment, *(c.module for c in segment_pass.calls))
        )
        units = dict.fromkeys(self.inner[owner] for owner in entered if owner in self.inner)
        self.ahead = [*reversed(units), self.root]

    def _enter(self, unit: Unit, prefetches: bool) -> None:
        self._gather(unit)
        self.out.wait(unit.arriving)
        unit.arriving = None
        if self.ahead and self.ahead[-1] is unit:
            self.ahead.pop()
        if prefetches and self.ahead:
            self._gather(self.ahead[-1])

    def _leave(self, owner: Segment | Module, backward: bool) -> None:
        if not (unit := self.inner.get(owner)):
            return
        if backward:
            self._finish_backward(unit)
        elif not self.options.keeps_parameters:
            self._release(unit)

    def _gather(self, unit: Unit) -> None:
        if unit.whole or not unit.tensors:
            return
        out, ranks, size = self.out, self.ownership.ranks, unit.gathered_bytes
        after: tuple[Timed, ...] = ()
        is_copy = self.parameter_space == "host" or unit.shard_bytes != size // ranks
        if self.parameter_space == "host":
            after = (
                out.copy("parameters to device", unit.shard_bytes, "pcie", stream="to device"),
            )
        # An unsharded parameter that is stored as it is used needs no second copy.
        held = size if ranks > 1 or is_copy else 0
        unit.whole = out.allocate("gathered parameters", Category.PARAMETER, held)
        sent: tuple[Allocate, ...] = ()
        if is_copy and ranks > 1:
            sent = (out.allocate("shard to be gathered", Category.COMMUNICATION, size // ranks),)
        unit.arriving = self.all_gather(unit.tensors, size, after=after, releases=sent)

    def _release(self, unit: Unit) -> None:
        if unit.whole:
            self.out.free(unit.whole, drops=unit.tensors)
            unit.whole = None

    def _release_after_backward(self, unit: Unit) -> None:
        if self.synchronizes or not self.options.keeps_parameters:
            self._release(unit)

    def _finish_backward(self, unit: Unit) -> None:
        gradient = self._flat_gradient(unit)
        self._release_after_backward(unit)
        if self.options.backward_prefetch == "backward_post" and self.ahead:
            self._gather(self.ahead[-1])
        if gradient and self.synchronizes:
            unit.kept_gradient = None
            self._reduce(unit, gradient)
        else:
            unit.kept_gradient = gradient

    def _flat_gradient(self, unit: Unit) -> Allocate | None:
        """Autograd joins the tensors' gradients into one, with zeros for the frozen ones."""
        if not any(t.trainable for t in unit.tensors):
            return None
        size = unit.elements * self.autograd_width
        self.copy_on_device("join the gradients", size * (2 if unit.kept_gradient else 1))
        if unit.kept_gradient:
            self.out.scratch("gradient being added", Category.GRADIENT, size)
        flat = unit.kept_gradient or self.out.allocate("gradients", Category.GRADIENT, size)
        self.drop_gradients(unit.tensors)
        return flat

    def _reduce(self, unit: Unit, gradient: Allocate) -> None:
        out, size, held = self.out, unit.elements * self.reduce_width, [gradient]
        if self.reduce_width != self.autograd_width:
            held.append(out.allocate("gradients cast for reducing", Category.COMMUNICATION, size))
        if not unit.gradient_shard and self.parameter_space == "device":
            unit.gradient_shard = out.allocate(
                "gradient shard", Category.GRADIENT, unit.shard_bytes
            )
        trained = tuple(t for t in unit.tensors if t.trainable)
        last: Timed = self.reduce_scatter(trained, size, releases=tuple(held))[-1]
        if self.parameter_space == "host":
            last = out.copy(
                "gradients to host", unit.shard_bytes, "pcie", stream="to host", after=(last,)
            )
        self.last_reduction = last
