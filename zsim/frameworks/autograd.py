"""Writes one segment's forward or backward: its compute, activations and new gradients."""

from typing import Literal, Protocol

from zsim.frameworks.job import Job
from zsim.frameworks.route import ModuleCall, SegmentPass
from zsim.model.backward import LiveBytes
from zsim.model.tape import LayerCollective
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.model.timing import streaming_seconds
from zsim.program.operations import COMPUTE, Allocate, Category, Collective, Effect
from zsim.program.writer import Writer

Half = Literal["input", "weight"]
_SAVED, _TEMPORARIES = "activations", "temporaries of the running layer"
_COPIES = "autocast copies of weights"
_EMPTY = LiveBytes()


class Hooks(Protocol):
    """What autograd tells a framework, and asks of it."""

    out: Writer
    gradients: dict[Tensor, Allocate]
    accumulates_in_place: bool

    @property
    def autograd_width(self) -> int: ...

    def enter_module(self, call: ModuleCall) -> None: ...

    def gradient_ready(self, tensor: Tensor) -> None: ...

    def leave_module(self, call: ModuleCall) -> None: ...


class Autograd:
    """Activations are one pool, so any number of micro-batches can be in flight."""

    def __init__(self, job: Job, hooks: Hooks) -> None:
        self.job, self.hooks, self.out = job, hooks, hooks.out
        self._partial_gradients: dict[Tensor, Allocate] = {}
        self._cached = self._passed_on = 0
        self._level = _EMPTY
        """Where the activations stand, from where the pass began."""

    def forward(self, segment_pass: SegmentPass) -> None:
        saved, cached = segment_pass.footprint.saved, segment_pass.footprint.cached
        self.out.adjust(_SAVED, Category.ACTIVATION, saved.activations)
        self.out.adjust(_COPIES, Category.PARAMETER, saved.weight_copies + cached)
        self._cached += cached
        temporaries = segment_pass.footprint.forward_peak.bytes - saved.bytes - cached
        self.out.scratch(_TEMPORARIES, Category.ACTIVATION, max(temporaries, 0))
        for call in segment_pass.calls:
            self.hooks.enter_module(call)
            self._compute(segment_pass.segment.name, call, Effect.FORWARD)
            self.hooks.leave_module(call)

    def end_forward(self) -> None:
        """Autocast forgets the copies that backward does not need."""
        self.out.adjust(_COPIES, Category.PARAMETER, -self._cached)
        self._cached = 0

    def reference_forward(self, segment_pass: SegmentPass) -> None:
        """Of a model that gets no gradient, and that the framework's hooks do not see."""
        footprint = segment_pass.footprint
        peak, passed_on = footprint.forward_peak.bytes, footprint.saved.bytes
        self.out.scratch(_TEMPORARIES, Category.ACTIVATION, max(peak, 0))
        self.out.adjust(_TEMPORARIES, Category.ACTIVATION, passed_on)
        self._passed_on += passed_on
        for call in segment_pass.calls:
            self._compute(f"{segment_pass.segment.name} of the reference", call, Effect.NONE)

    def end_reference(self) -> None:
        self.out.adjust(_TEMPORARIES, Category.ACTIVATION, -self._passed_on)
        self._passed_on = 0

    def backward(self, segment_pass: SegmentPass, half: Half | None = None) -> None:
        """All of backward, or the `half` that makes the input's or the weights' gradients."""
        freed, held = segment_pass.footprint.freed, segment_pass.footprint.held_for_weights
        if half == "weight":
            for call in (call for call in segment_pass.calls if call.kind == "backward"):
                self._module_backward(segment_pass, call, half)
            self.out.adjust(_SAVED, Category.ACTIVATION, -held)
            return
        for call in segment_pass.calls:
            self._module_backward(segment_pass, call, half)
        # The gradient that it hands on may leave the level above where it began.
        change = (held if half else 0) - freed.activations
        self._move_to(LiveBytes(min(change, 0), -freed.weight_copies))
        self.out.adjust(_SAVED, Category.ACTIVATION, max(change, 0))
        self._level = _EMPTY

    def _module_backward(
        self, segment_pass: SegmentPass, call: ModuleCall, half: Half | None
    ) -> None:
        hooks, name = self.hooks, segment_pass.segment.name
        if half != "weight":
            if call.lead and (not call.peak or call.lead.bytes > call.peak.bytes):
                self._move_to(call.lead)
            if call.peak:
                self._move_to(call.peak)
        hooks.enter_module(call)
        if call.kind == "recompute":
            self._compute(f"{name} again", call, Effect.FORWARD)
        elif half == "input":
            self._compute(name, call, Effect.BACKWARD, half)
        else:
            self._compute(name, call, Effect.BACKWARD, half, call.complete)
            self._allocate_gradients(call)
            for tensor in call.ready:
                hooks.gradient_ready(tensor)
        hooks.leave_module(call)

    def _move_to(self, level: LiveBytes) -> None:
        """What stands above the pass's start is temporary; what lies below it has been released."""
        (old, old_copies), (new, copies), out = self._level, level, self.out
        below, above = min(new, 0) - min(old, 0), max(new, 0) - max(old, 0)
        changes = [(below, _SAVED), (above, _TEMPORARIES)]
        for change, name in changes if below < above else reversed(changes):
            if change:
                out.adjust(name, Category.ACTIVATION, change)
        if copies != old_copies:
            out.adjust(_COPIES, Category.PARAMETER, copies - old_copies)
        self._level = level

    def _compute(
        self,
        name: str,
        call: ModuleCall,
        effect: Effect,
        half: Half | None = None,
        gradients: Tensors = (),
    ) -> None:
        """The call's kernels, with the collectives inside it, which belong to the input's half."""
        out, pending = self.out, 0.0
        for seconds, weight_seconds, exchanges in call.stretches:
            if half != "weight":
                pending += seconds
            if half != "input":
                pending += weight_seconds
            if exchanges and half != "weight":
                beside = seconds if half else seconds + weight_seconds
                if pending > beside:
                    out.layer(name, pending - beside, effect, call.module.tensors)
                started = [self._start(exchange, blocks=not beside) for exchange in exchanges]
                if beside:
                    out.layer(name, beside, effect, call.module.tensors)
                out.wait(*started)
                pending = 0.0
        if gradients:
            pending += self._adding_seconds(gradients)
        if pending or gradients or not call.stretches[-1].collectives:
            out.layer(name, pending, effect, call.module.tensors, gradients)

    def _start(self, exchange: LayerCollective, blocks: bool) -> Collective:
        group = self.job.cluster.mesh.group(*exchange.axes)
        stream = f"{exchange.axes[-1].replace('_', ' ')} communication"
        name, op, size = exchange.name, exchange.op, exchange.bytes
        return self.out.collective(name, op, size, group, COMPUTE if blocks else stream)

    def _adding_seconds(self, tensors: Tensors) -> float:
        """Adding a new gradient to one that is held reads both and writes the sum."""
        hooks = self.hooks
        added = elements_of(
            t for t in tensors if hooks.accumulates_in_place or t in hooks.gradients
        )
        width = self.job.precision.parameter_bytes + 2 * hooks.autograd_width
        return streaming_seconds(added * width, self.job.cluster.device)

    def _allocate_gradients(self, call: ModuleCall) -> None:
        out, gradients, in_place = self.out, self.hooks.gradients, self.hooks.accumulates_in_place
        width = self.job.precision.parameter_bytes if in_place else self.hooks.autograd_width
        for tensor in call.partial + call.complete:
            size = tensor.elements * width
            held = self._partial_gradients.pop(tensor, None)
            if held:  # A tied weight's second gradient, and their sum.
                out.scratch("gradients of a tied weight", Category.GRADIENT, 2 * size)
            if tensor in call.partial:
                self._partial_gradients[tensor] = held or out.allocate(
                    "gradients", Category.GRADIENT, size
                )
            elif not in_place and tensor not in gradients:
                gradients[tensor] = held or out.allocate("gradients", Category.GRADIENT, size)
            elif held:
                out.free(held)
            else:
                out.scratch("gradient being added", Category.GRADIENT, size)
