"""A micro-batch's way through the model, as timed calls of its modules."""

from collections import Counter, deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

from zsim.hardware.devices import Device
from zsim.model.backward import LiveBytes
from zsim.model.model import Model
from zsim.model.profile import ModuleWork, SegmentProfile, profiles_of
from zsim.model.tensors import Module, Segment, Tensor, Tensors
from zsim.model.timing import ComputeSpans, timer_of
from zsim.model.workload import Workload

CallKind = Literal["forward", "recompute", "backward"]


@dataclass(eq=False, slots=True)
class ModuleCall:
    """One leaf module runs its forward, its recomputation or its backward."""

    kind: CallKind
    module: Module
    spans: ComputeSpans
    lead: LiveBytes | None = None
    """The peak of activations before its gradients are made, relative to the segment's start."""
    peak: LiveBytes | None = None
    """The peak from then on."""
    tied_pending: Tensors = ()
    """The tied tensors that get a gradient here, and another one later."""
    complete: Tensors = ()
    """The tensors whose gradient is complete here."""
    ready: Tensors = ()
    """The gradients that the framework's hooks see after this call, in the model's ready order."""


class SegmentMemory(NamedTuple):
    """These are a segment's activations, as the fields of `SegmentProfile` describe them."""

    forward_peak: LiveBytes
    saved: LiveBytes
    freed: LiveBytes
    cached: int
    held_for_weights: int
    largest: int


class SegmentPass(NamedTuple):
    """The embedding, a block or the head runs in one direction."""

    segment: Segment
    calls: list[ModuleCall]
    memory: SegmentMemory
    output_bytes: int
    """What forward hands to the next segment."""
    logits: int = 0
    """The elements that it hands to the loss."""


def segment_passes(
    model: Model,
    workload: Workload,
    device: Device,
    stated: int | None = None,
    blocks: int = 0,
    runs_as: Model | None = None,
) -> tuple[list[SegmentPass], list[SegmentPass]]:
    """Return a micro-batch's forward and backward through the model, each in running order.

    `stated` bytes of activations replace the estimate, and last all of backward. A pipeline
    divides them among its `blocks`. The operators are those of `runs_as`, if that is given.
    """
    timer, timed = timer_of(device, workload), dict[int, list[ComputeSpans]]()

    def calls(kind: CallKind, segment: Segment, profiled: list[ModuleWork]) -> list[ModuleCall]:
        if id(profiled) not in timed:  # Equal blocks share their calls.
            timed[id(profiled)] = timer.spans(profiled)
        each = zip(segment.modules, timed[id(profiled)], profiled, strict=False)
        if stated is not None:
            return [ModuleCall(kind, module, own) for module, own, _ in each]
        return [ModuleCall(kind, module, own, call.lead, call.peak) for module, own, call in each]

    forward: list[SegmentPass] = []
    backward: list[SegmentPass] = []
    profiles = profiles_of(runs_as or model, workload)
    for segment, profile in zip(model.segments, profiles, strict=True):
        trains = not workload.evaluates and any(t.trainable for t in segment.tensors)
        needs_backward = bool(backward) or trains or any(profile.freed)
        holds_stated = needs_backward and (segment.is_layer if blocks else not backward)
        memory = _memory(profile, stated and holds_stated * (stated // (blocks or 1)))
        own = calls("forward", segment, profile.forward)
        forward.append(SegmentPass(segment, own, memory, profile.output_bytes, profile.logits))
        if needs_backward:
            own = calls("recompute", segment, profile.recompute)
            own += reversed(calls("backward", segment, profile.backward))
            backward.append(SegmentPass(segment, own, memory, profile.output_bytes))
    backward.reverse()
    _mark_gradients(model, backward)
    return forward, backward


def _memory(profile: SegmentProfile, stated: int | None) -> SegmentMemory:
    levels = profile.forward_peak, profile.saved, profile.freed
    if stated is None:
        return SegmentMemory(*levels, profile.cached, profile.held_for_weights, profile.largest)
    peak, saved, freed = (LiveBytes(stated, level.weight_copies) for level in levels)
    return SegmentMemory(peak, saved, freed, profile.cached, 0, 0)


def _mark_gradients(model: Model, backward: list[SegmentPass]) -> None:
    calls = [c for segment_pass in backward for c in segment_pass.calls if c.kind == "backward"]
    uses = Counter(t for call in calls for t in call.module.tensors if t.trainable)
    waiting = deque(t for t in model.ready_order if t.trainable)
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
        call.tied_pending, call.complete, call.ready = tuple(partial), tuple(complete), tuple(ready)
