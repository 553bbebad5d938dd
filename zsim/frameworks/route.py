"""The way one micro-batch takes through the modules, and what each visit costs."""

from collections import Counter, deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

from zsim.frameworks.job import Job
from zsim.model.activations import SegmentActivations, segment_activations
from zsim.model.compute import SegmentSeconds, segment_seconds
from zsim.model.tensors import Module, Segment, Tensor, Tensors, elements_of
from zsim.model.workload import Recomputation


@dataclass(eq=False, slots=True)
class Visit:
    kind: Literal["forward", "recompute", "backward"]
    module: Module
    seconds: float
    partial: Tensors = ()
    """Tied tensors that get a gradient here, and another one later."""
    complete: Tensors = ()
    """Tensors whose gradient is complete here."""
    ready: Tensors = ()
    """Gradients that the framework's hooks see after this visit, in the model's ready order."""


class Leg(NamedTuple):
    """One segment in one direction."""

    segment: Segment
    visits: list[Visit]
    activations: SegmentActivations
    cast_bytes: int
    """Autocast's 16-bit copies of the matrices, which backward needs too."""


class Route:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.forward: list[Leg] = []
        self.backward: list[Leg] = []
        self._costs: dict[object, tuple[SegmentSeconds, SegmentActivations]] = {}
        needs_backward = False
        for segment, mode in job.workload.recomputation(job.model).items():
            needs_backward = needs_backward or any(t.trainable for t in segment.tensors)
            self._add(segment, mode, needs_backward)
        self.backward.reverse()
        self._mark_gradients()

    def _add(self, segment: Segment, mode: Recomputation, needs_backward: bool) -> None:
        seconds, activations = self._cost(segment, mode)
        matrices = (
            t for m in segment.modules if m.kind in ("linear", "experts") for t in m.tensors
        )
        precision = self.job.precision
        cast = elements_of(matrices) * precision.compute_bytes if precision.autocast else 0
        if (stated := self.job.settings.training.activation_memory) and needs_backward:
            activations = SegmentActivations(saved=0 if self.backward else stated)
        if not needs_backward:
            scratch = activations.saved + activations.forward_scratch
            activations, cast = SegmentActivations(forward_scratch=scratch), 0
        modules = segment.modules
        forward = [Visit("forward", m, s) for m, s in zip(modules, seconds.forward, strict=True)]
        self.forward.append(Leg(segment, forward, activations, cast))
        if needs_backward:
            again = [
                Visit("recompute", m, s) for m, s in zip(modules, seconds.recompute, strict=False)
            ]
            back = [Visit("backward", m, s) for m, s in zip(modules, seconds.backward, strict=True)]
            self.backward.append(Leg(segment, again + back[::-1], activations, cast))

    def _cost(
        self, segment: Segment, mode: Recomputation
    ) -> tuple[SegmentSeconds, SegmentActivations]:
        job = self.job
        shapes = tuple(
            (m.kind, *((t.shape, t.trainable) for t in m.tensors)) for m in segment.modules
        )
        key = (mode, shapes) if segment.is_block else segment  # Equal blocks are costed once.
        if key not in self._costs:
            seconds = segment_seconds(job.model, segment, mode, job.workload, job.cluster.device)
            activations = SegmentActivations()
            if job.settings.training.activation_memory is None:
                activations = segment_activations(job.model, segment, mode, job.workload)
            self._costs[key] = seconds, activations
        return self._costs[key]

    def _mark_gradients(self) -> None:
        visits = [v for leg in self.backward for v in leg.visits if v.kind == "backward"]
        uses = Counter(t for visit in visits for t in visit.module.tensors if t.trainable)
        waiting = deque(t for t in self.job.model.ready_order if t.trainable)
        for visit in visits:
            partial: list[Tensor] = []
            complete: list[Tensor] = []
            for tensor in visit.module.tensors:
                if tensor.trainable:
                    uses[tensor] -= 1
                    (partial if uses[tensor] else complete).append(tensor)
            ready = []
            while waiting and not uses[waiting[0]]:
                ready.append(waiting.popleft())
            visit.partial, visit.complete, visit.ready = (
                tuple(partial),
                tuple(complete),
                tuple(ready),
            )
