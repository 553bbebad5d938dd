"""The way one micro-batch takes through the modules, and what each call costs."""

from collections import Counter, deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

from zsim.frameworks.job import Job
from zsim.model.backward import LiveBytes
from zsim.model.profile import ModuleWork, SegmentProfile, profiles_of
from zsim.model.tensors import Module, Segment, Tensor, Tensors
from zsim.model.timing import ComputeSpans, timer_of

CallKind = Literal["forward", "recompute", "backward"]


@dataclass(eq=False, slots=True)
class ModuleCall:
    """One module's forward, its forward again, or its backward."""

    kind: CallKind
    module: Module
    stretches: ComputeSpans
    lead: LiveBytes | None = None
    peak: LiveBytes | None = None
    """Activations before and while its gradients are made, from where the pass began."""
    partial: Tensors = ()
    """Tied tensors that get a gradient here, and another one later."""
    complete: Tensors = ()
    """Tensors whose gradient is complete here."""
    ready: Tensors = ()
    """Gradients that the framework's hooks see after this call, in the model's ready order."""


class Footprint(NamedTuple):
    """A segment's activations. The fields are those of `SegmentProfile`."""

    forward_peak: LiveBytes
    saved: LiveBytes
    freed: LiveBytes
    cached: int
    held_for_weights: int


class SegmentPass(NamedTuple):
    """One segment in one direction."""

    segment: Segment
    calls: list[ModuleCall]
    footprint: Footprint
    output_bytes: int
    """What forward hands to the next segment."""


class Route:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.forward: list[SegmentPass] = []
        self.backward: list[SegmentPass] = []
        self._stated = job.settings.training.activation_memory
        self._timed: dict[int, list[ComputeSpans]] = {}
        needs_backward = False
        profiles = profiles_of(job.model, job.workload)
        for segment, profile in zip(job.model.segments, profiles, strict=True):
            needs_backward = needs_backward or any(t.trainable for t in segment.tensors)
            self._add(segment, profile, needs_backward)
        self.backward.reverse()
        self._mark_gradients()

    def _add(self, segment: Segment, profile: SegmentProfile, needs_backward: bool) -> None:
        footprint = self._footprint(profile, self._stated_share(segment) if needs_backward else 0)
        calls = self._module_calls("forward", segment, profile.forward)
        self.forward.append(SegmentPass(segment, calls, footprint, profile.output_bytes))
        if needs_backward:
            calls = self._module_calls("recompute", segment, profile.recompute)
            calls += reversed(self._module_calls("backward", segment, profile.backward))
            self.backward.append(SegmentPass(segment, calls, footprint, profile.output_bytes))

    def _stated_share(self, segment: Segment) -> int:
        """Stated activations last all of backward. A pipeline deals them with the blocks."""
        if blocks := sum(self.job.pipeline.blocks):
            return (self._stated or 0) // blocks if segment.is_block else 0
        return 0 if self.backward else self._stated or 0

    def _footprint(self, profile: SegmentProfile, stated: int) -> Footprint:
        levels = profile.forward_peak, profile.saved, profile.freed
        if self._stated is None:
            return Footprint(*levels, profile.cached, profile.held_for_weights)
        peak, saved, freed = (LiveBytes(stated, level.weight_copies) for level in levels)
        return Footprint(peak, saved, freed, profile.cached, 0)

    def _module_calls(
        self, kind: CallKind, segment: Segment, profiled: list[ModuleWork]
    ) -> list[ModuleCall]:
        if id(profiled) not in self._timed:  # Equal blocks share their calls.
            clock = timer_of(self.job.cluster.device, self.job.workload)
            self._timed[id(profiled)] = clock.spans(profiled)
        timed = zip(segment.modules, self._timed[id(profiled)], profiled, strict=False)
        if self._stated is not None:
            return [ModuleCall(kind, module, stretches) for module, stretches, _ in timed]
        return [ModuleCall(kind, module, own, call.lead, call.peak) for module, own, call in timed]

    def _mark_gradients(self) -> None:
        calls = [
            c for segment_pass in self.backward for c in segment_pass.calls if c.kind == "backward"
        ]
        uses = Counter(t for call in calls for t in call.module.tensors if t.trainable)
        waiting = deque(t for t in self.job.model.ready_order if t.trainable)
        for call in calls:
            partial: list[Tensor] = []
            complete: list[Tensor] = []
            for tensor in call.module.tensors:
                if tensor.trainable:
                    uses[tensor] -= 1
                    (partial if uses[tensor] else complete).append(tensor)
            ready = []
            while waiting and not uses[waiting[0]]:
                ready.append(waiting.popleft())
            call.partial, call.complete, call.ready = (
                tuple(partial),
                tuple(complete),
                tuple(ready),
            )
