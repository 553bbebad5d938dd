"""Writes one segment's forward or backward: its compute, activations and new gradients."""

from typing import Literal, Protocol

from zsim.frameworks.job import Job
from zsim.frameworks.route import Leg, Visit
from zsim.model.compute import streaming_seconds
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.program.operations import Allocate, Category, Effect
from zsim.program.writer import Writer

Half = Literal["input", "weight"]


class Hooks(Protocol):
    """What autograd tells a framework, and asks of it."""

    out: Writer
    gradients: dict[Tensor, Allocate]
    accumulates_in_place: bool

    @property
    def autograd_width(self) -> int: ...

    def enter_module(self, visit: Visit) -> None: ...

    def gradient_ready(self, tensor: Tensor) -> None: ...

    def leave_module(self, visit: Visit) -> None: ...


class Autograd:
    """Activations are one pool, so any number of micro-batches can be in flight."""

    def __init__(self, job: Job, hooks: Hooks) -> None:
        self.job, self.hooks, self.out = job, hooks, hooks.out
        self._partial_gradients: dict[Tensor, Allocate] = {}

    def forward(self, leg: Leg) -> None:
        self._hold(leg.activations.saved, leg.cast_bytes)
        self.out.scratch("activations in use", Category.ACTIVATION, leg.activations.forward_scratch)
        for visit in leg.visits:
            self._visit(leg, visit)

    def backward(self, leg: Leg, half: Half | None = None) -> None:
        """All of backward, or the `half` that makes the input's or the weights' gradients."""
        if half == "weight":
            return
        sizes = leg.activations
        self._hold(sizes.recomputed)
        self.out.scratch("activations in use", Category.ACTIVATION, sizes.backward_scratch)
        for visit in leg.visits:
            self._visit(leg, visit)
        self._hold(-sizes.recomputed - sizes.saved, -leg.cast_bytes)

    def _hold(self, activations: int, cast_bytes: int = 0) -> None:
        self.out.adjust("activations", Category.ACTIVATION, activations)
        self.out.adjust("autocast copies of weights", Category.PARAMETER, cast_bytes)

    def _visit(self, leg: Leg, visit: Visit) -> None:
        self.hooks.enter_module(visit)
        name, tensors = leg.segment.name, visit.module.tensors
        if visit.kind == "backward":
            seconds = visit.seconds + self._adding_seconds(visit.complete)
            self.out.layer(name, seconds, Effect.BACKWARD, tensors, visit.complete)
            self._allocate_gradients(visit)
            for tensor in visit.ready:
                self.hooks.gradient_ready(tensor)
        else:
            name = name if visit.kind == "forward" else f"{name} again"
            self.out.layer(name, visit.seconds, Effect.FORWARD, tensors)
        self.hooks.leave_module(visit)

    def _adding_seconds(self, tensors: Tensors) -> float:
        """Adding a new gradient to one that is held reads both and writes the sum."""
        hooks = self.hooks
        added = elements_of(
            t for t in tensors if hooks.accumulates_in_place or t in hooks.gradients
        )
        width = self.job.precision.parameter_bytes + 2 * hooks.autograd_width
        return streaming_seconds(added * width, self.job.cluster.device)

    def _allocate_gradients(self, visit: Visit) -> None:
        out, gradients, in_place = self.out, self.hooks.gradients, self.hooks.accumulates_in_place
        width = self.job.precision.parameter_bytes if in_place else self.hooks.autograd_width
        for tensor in visit.partial + visit.complete:
            size = tensor.elements * width
            held = self._partial_gradients.pop(tensor, None)
            if held:  # A tied weight's second gradient, and their sum.
                out.scratch("gradients of a tied weight", Category.GRADIENT, 2 * size)
            if tensor in visit.partial:
                self._partial_gradients[tensor] = held or out.allocate(
                    "gradients", Category.GRADIENT, size
                )
            elif not in_place and tensor not in gradients:
                gradients[tensor] = held or out.allocate("gradients", Category.GRADIENT, size)
            elif held:
                out.free(held)
            else:
                out.scratch("gradient being added", Category.GRADIENT, size)
