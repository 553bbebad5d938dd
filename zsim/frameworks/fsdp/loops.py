"""When FSDP2 gathers, frees and reduces its units."""

from collections.abc import Hashable
from functools import partial

from zsim.frameworks.fsdp.units import Unit, Units, units_of
from zsim.frameworks.job import Job
from zsim.frameworks.layout import Layout
from zsim.frameworks.loop import TrainingLoop
from zsim.frameworks.pinned import allocate_rounding
from zsim.frameworks.route import SegmentPass
from zsim.model.precision import WIDTHS
from zsim.model.tensors import Tensors, elements_of
from zsim.program.operations import Allocate, Category, Collective, Effect, Timed

_ACTIVE_CHUNKS = 3  # PyTorch's max_active_stages.


class Fsdp(TrainingLoop):
    passes_are_steady = wraps_reference_whole = True

    def __init__(self, job: Job, *layouts: Layout) -> None:
        super().__init__(job, *layouts)
        self.units_of = {chunk: units_of(chunk, self.options) for chunk in job.chunks}
        self.stored_width = self.layout.stored_width
        self.reduce_width = WIDTHS[self.options.reduce_dtype or self.precision.gradient]
        self.parameter_space = self.layout.state_space
        self.offloads = self.parameter_space == "host"
        self.pins = self.offloads and self.options.pin_memory
        self.ahead: list[Unit] = []
        self.last_flat: Allocate | None = None
        self.last_input: tuple[Collective, Allocate] | None = None
        self.unfinished: list[Timed] = []

    @property
    def autograd_width(self) -> int:
        return self.precision.parameter_bytes

    @property
    def held_width(self) -> int:
        """Bytes per element of the whole gradients that are about to be reduced."""
        pipeline = self.job.pipeline
        kept = pipeline.micro_batches > 1 and not self.options.requires_gradient_sync
        return self.reduce_width if kept or pipeline.ranks > 1 else self.autograd_width

    @property
    def units(self) -> Units:
        return self.units_of[self.chunk]

    def start(self) -> None:
        category = Category.MASTER if self.precision.master else Category.PARAMETER
        self._allocate_shards("parameter shard", category, self.model.trainable)
        if self.model.frozen:
            self._allocate_shards("frozen parameter shard", Category.PARAMETER, self.model.frozen)
        if self.pins:  # PyTorch keeps the gradients' pinned blocks cached between steps.
            gradients = [self._shard_bytes((t,)) for t in self.model.trainable]
            frozen = [self._shard_bytes((t,)) for t in self.model.frozen]
            self.out.allocate("gradient shard", Category.GRADIENT, sum(gradients), "host")
            allocate_rounding(self.job, self.out, gradients * 2 + frozen)

    def _allocate_shards(self, name: str, category: Category, tensors: Tensors) -> None:
        size = partial(Layout.stored_parameter_bytes, tensors=tensors)
        self.allocate_shares(name, category, size, self.parameter_space)

    def variant(self) -> Hashable:
        return self.micro_batch == 0, self.reduces_in_pass

    @property
    def reduces_in_pass(self) -> bool:
        return bool(self.is_last_micro_batch or self.options.requires_gradient_sync)

    def before_forward(self) -> None:
        self.ahead = self.units.all
        self.unshard(self.units.root, backward=False)

    def before_backward(self) -> None:
        root, inner = self.units
        reached = (segment_pass.segment for segment_pass in self.chunk.backward)
        self.ahead = [root, *(inner[segment] for segment in reached if segment in inner)]
        self.unshard(root, backward=True)

    def enter_segment(self, segment_pass: SegmentPass, backward: bool) -> None:
        if unit := self.units.inner.get(segment_pass.segment):
            self.unshard(unit, backward)

    def leave_segment(self, segment_pass: SegmentPass, backward: bool) -> None:
        root, unit = self.units.root, self.units.inner.get(segment_pass.segment)
        if unit and backward:
            self.finish_backward(unit)
        elif unit and unit.reshards:
            self.reshard(unit)
        if segment_pass is self.chunk.forward[-1]:
            self.out.free(self.last_flat)
            self.last_flat = None
            if root.reshards:
                self.reshard(root)

    def after_backward(self) -> None:
        self.finish_backward(self.units.root)
        for unit in self.units.all:  # Frozen ones that backward never reached.
            self.reshard(unit)
        self.await_reductions()

    def update(self) -> None:
        self.updater.measure_shards()
        self.updater.apply()
        for unit in (unit for units in self.units_of.values() for unit in units.all):
            self.out.free(*unit.gradient_shards)

    def gather(self, unit: Unit) -> None:
        if unit.whole or unit.gathering or not unit.tensors:
            return
        size = self.padded_bytes(unit.tensors)
        flat = self.out.allocate("all-gather buffer", Category.COMMUNICATION, size)
        gathers = []
        for tensors in self.by_layout(unit.tensors):
            after: tuple[Timed, ...] = ()
            if self.offloads:
                shard = self._shard_bytes(tensors)
                after = (self.out.copy("parameters to device", shard, "pcie", stream="to device"),)
            gathers.append(self.all_gather(tensors, self.padded_bytes(tensors), after=after))
        unit.gathering = gathers, flat

    def copy_out(self, unit: Unit, keeps_flat: bool) -> None:
        """Forward keeps the flat buffer until the next unit's copy-out."""
        if not unit.gathering:
            return
        (gathers, flat), unit.gathering = unit.gathering, None
        size = sum(gather.bytes for gather in gathers)
        self.out.wait(*gathers)
        self.out.free(self.last_flat)
        unit.whole = self.out.allocate("gathered parameters", Category.PARAMETER, size)
        self.copy_on_device("copy out of the all-gather", size)
        self.last_flat = flat if keeps_flat else None
        self.out.free(None if keeps_flat else flat)

    def unshard(self, unit: Unit, backward: bool) -> None:
        self.gather(unit)
        self.copy_out(unit, keeps_flat=not backward)
        self.ahead.pop(0)
        depth = self.options.backward_prefetch if backward else self.options.forward_prefetch
        for upcoming in self.ahead[:depth]:
            self.gather(upcoming)

    def reshard(self, unit: Unit) -> None:
        if unit.whole:
            self.out.free(unit.whole, drops=unit.tensors)
            unit.whole = None

    def finish_backward(self, unit: Unit) -> None:
        self.reshard(unit)
        if self.reduces_in_pass:
            self.reduce(unit)
        else:
            self.keep_gradients(unit)

    def keep_gradients(self, unit: Unit) -> None:
        """From the first micro-batch on, they accumulate in the reduce dtype."""
        if self.micro_batch == 0 and self.reduce_width != self.autograd_width:
            tensors = [t for t in unit.tensors if t.trainable]
            self.drop_gradients(tensors)
            for t in tensors:
                self.gradients[t] = self.out.allocate(
                    "gradients", Category.GRADIENT, t.elements * self.reduce_width
                )

    def reduce(self, unit: Unit) -> None:
        out, is_first = self.out, not unit.gradient_shards
        for tensors in self.by_layout(tuple(t for t in unit.tensors if t.trainable)):
            size, shard = (
                self.padded_elements(tensors) * self.reduce_width,
                self._shard_bytes(tensors),
            )
            for tensor in (t for t in tensors if t.partial_gradient):
                self.sum_over_tensor_group((tensor,), self.held_width, Effect.LOCAL_COPIES)
            self._free_last_input()
            flat = out.allocate("reduce-scatter buffer", Category.COMMUNICATION, size)
            self.copy_on_device(
                "copy into the reduce-scatter", elements_of(tensors) * self.reduce_width
            )
            self.drop_gradients(tensors)
            if is_first and not self.pins:
                space = self.layout.state_space
                unit.gradient_shards += [
                    out.allocate("gradient shard", Category.GRADIENT, shard, space)
                ]
            calls = self.reduce_scatter(tensors, size)
            self.last_input = calls[0], flat
            self.unfinished = [calls[-1]]
            if self.offloads:
                self.unfinished = [
                    out.copy(
                        "gradients to host", shard, "pcie", stream="to host", after=(calls[-1],)
                    )
                ]

    def await_reductions(self) -> None:
        self._free_last_input()
        self.out.wait(*self.unfinished)
        self.unfinished = []

    def _shard_bytes(self, tensors: Tensors) -> int:
        layout = self.layout_of(tensors)
        ownership = layout.ownership
        return layout.stored_bytes(tensors, ownership.padded_elements) // ownership.ranks

    def _free_last_input(self) -> None:
        if self.last_input:
            scatter, flat = self.last_input
            self.out.wait(scatter)
            self.out.free(flat)
            self.last_input = None


class PipelinedFsdp(Fsdp):
    """Backward leaves parameters and gradients whole. Each chunk reduces once, after its last."""

    def __init__(self, job: Job, *layouts: Layout) -> None:
        super().__init__(job, *layouts)
        self.active: list[int] = []
        self.upcoming: list[list[int]] = []
        """Per turn, the next few chunks to run, which a schedule of several chunks keeps whole."""
        soonest: list[int] = []
        for _, action, _ in reversed(self.turns if job.pipeline.overlaps_messages else ()):
            others = [chunk for chunk in soonest if chunk != action.chunk]
            soonest = [action.chunk, *others][:_ACTIVE_CHUNKS]
            self.upcoming.append(soonest)
        self.upcoming.reverse()

    def variant(self) -> Hashable:
        if self.options.reshard_after_forward:  # What a pass gathers depends on the one before.
            return self.turn
        return self.micro_batch == 0

    def before_pass(self) -> None:
        if not self.upcoming:
            return
        wanted, every = self.upcoming[self.turn], list(self.units_of.values())
        if set(wanted) == set(self.active) and not any(u.gathering for u in self.units.all):
            return
        self.begin()
        for unit in (u for chunk in self.active if chunk not in wanted for u in every[chunk].all):
            self.reshard(unit)
        for unit in (u for chunk in wanted if chunk not in self.active for u in every[chunk].all):
            self.gather(unit)
        for unit in self.units.all:
            self.copy_out(unit, keeps_flat=False)
        self.active = wanted

    def finish_backward(self, unit: Unit) -> None:
        if self.makes_gradients:
            self.keep_gradients(unit)

    def after_backward(self) -> None:
        self.finish_backward(self.units.root)

    def after_pass(self) -> None:
        if self.completes_gradients:
            self.begin()
            for unit in self.units.all:
                self.reshard(unit)
                self.reduce(unit)
            self.await_reductions()
        if self.is_last_pass:
            self.sum_tied_gradients(self.stored_width / self.ownership.ranks)
