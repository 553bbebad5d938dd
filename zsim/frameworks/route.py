"""The way one micro-batch takes through the modules, and what each visit costs."""

from collections import Counter, deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

from zsim.frameworks.job import Job
from zsim.model.liveness import Level
from zsim.model.profile import Call, Profile, profiles_of
from zsim.model.tensors import Module, Segment, Tensor, Tensors
from zsim.model.timing import Stretches, clock_of

VisitKind = Literal["forward", "recompute", "backward"]


@dataclass(eq=False, slots=True)
class Visit:
    kind: VisitKind
    module: Module
    stretches: Stretches
    lead: Level | None = None
    peak: Level | None = None
    """Activations before and while its gradients are made, from where the leg began."""
    partial: Tensors = ()
    """Tied tensors that get a gradient here, and another one later."""
    complete: Tensors = ()
    """Tensors whose gradient is complete here."""
    ready: Tensors = ()
    """Gradients that the framework's hooks see after this visit, in the model's ready order."""


class Footprint(NamedTuple):
    """A segment's activations. The fields are those of `Profile`."""

    forward_peak: Level
    saved: Level
    freed: Level
    cached: int
    held_for_weights: int


class Leg(NamedTuple):
    """One segment in one direction."""

    segment: Segment
    visits: list[Visit]
    footprint: Footprint
    output_bytes: int
    """What forward hands to the next segment."""


class Route:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.forward: list[Leg] = []
        self.backward: list[Leg] = []
        self._stated = job.settings.training.activation_memory
        self._timed: dict[int, list[Stretches]] = {}
        needs_backward = False
        profiles = profiles_of(job.model, job.workload)
        for segment, profile in zip(job.model.segments, profiles, strict=True):
            needs_backward = needs_backward or any(t.trainable for t in segment.tensors)
            self._add(segment, profile, needs_backward)
        self.backward.reverse()
        self._mark_gradients()

    def _add(self, segment: Segment, profile: Profile, needs_backward: bool) -> None:
        footprint = self._footprint(profile, self._stated_share(segment) if needs_backward else 0)
        visits = self._visits("forward", segment, profile.forward)
        self.forward.append(Leg(segment, visits, footprint, profile.output_bytes))
        if needs_backward:
            visits = self._visits("recompute", segment, profile.recompute)
            visits += reversed(self._visits("backward", segment, profile.backward))
            self.backward.append(Leg(segment, visits, footprint, profile.output_bytes))

    def _stated_share(self, segment: Segment) -> int:
        """Stated activations last all of backward. A pipeline deals them with the blocks."""
        if blocks := sum(self.job.pipeline.blocks):
            return (self._stated or 0) // blocks if segment.is_block else 0
        return 0 if self.backward else self._stated or 0

    def _footprint(self, profile: Profile, stated: int) -> Footprint:
        levels = profile.forward_peak, profile.saved, profile.freed
        if self._stated is None:
            return Footprint(*levels, profile.cached, profile.held_for_weights)
        peak, saved, freed = (Level(stated, level.weight_copies) for level in levels)
        return Footprint(peak, saved, freed, profile.cached, 0)

    def _visits(self, kind: VisitKind, segment: Segment, calls: list[Call]) -> list[Visit]:
        if id(calls) not in self._timed:  # Equal blocks share their calls.
            self._timed[id(calls)] = clock_of(self.job.cluster.device).stretches(calls)
        timed = zip(segment.modules, self._timed[id(calls)], calls, strict=False)
        if self._stated is not None:
            return [Visit(kind, module, stretches) for module, stretches, _ in timed]
        return [Visit(kind, module, own, call.lead, call.peak) for module, own, call in timed]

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
