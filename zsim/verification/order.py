"""A program's operations may take effect in two extreme orders, and both must be correct."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache

from zsim.mesh import Mesh, RankGroup
from zsim.program.operations import (
    COMPUTE,
    STEP_PHASES,
    Collective,
    Compute,
    Effect,
    Free,
    Label,
    Message,
    Operation,
    Pass,
    Program,
    Timed,
    Wait,
)


class PassEnd:
    """This event ends the pass that a `Label` began."""


Event = Timed | Free | Label | PassEnd
StageEvents = dict[int, Event]
"""This maps one stage to its event, or each stage of a collective to its call."""


class Deadlock(Exception):
    """No stage can go on, since each waits for another."""


class EventOrder:
    """This orders the events of all stages, so that a missing wait shows.

    An operation on a side stream takes effect as it is issued or, if `late`, only when something
    waits for it. Either way, a message arrives when it is waited for.
    """

    def __init__(self, program: Program, mesh: Mesh, late: bool) -> None:
        self.mesh, self.late = mesh, late
        self._passes: defaultdict[int, defaultdict[int, list[Pass]]]
        self._passes = defaultdict(lambda: defaultdict(list))
        training = [p for p in program if p.phase in ("init", *STEP_PHASES)]
        for each in training:
            self._passes[each.step][each.pipeline_rank].append(each)
        lists = {id(p.operations): p.operations for p in training}
        timed = (op for ops in lists.values() for op in ops if isinstance(op, Timed))
        streams = {op.stream for op in timed if _matters(op)} - {COMPUTE}
        self._essentials = {key: _essentials(ops, streams) for key, ops in lists.items()}
        self._streams: defaultdict[int, _DeferredStreams] = defaultdict(_DeferredStreams)
        self._in_flight: Counter[tuple[int, int, str]] = Counter()
        self._stages_in = cache(self._find_stages)

    @property
    def steps(self) -> list[int]:
        """Return the steps' numbers. Start-up is step 0."""
        return sorted(self._passes)

    def events(self, step: int) -> Iterator[StageEvents]:
        """Yield a step's events, each stage's until it must wait. Ask for the steps in order."""
        queued = {s: deque(self._stage_events(s, own)) for s, own in self._passes[step].items()}
        while any(queued.values()):
            moved = False
            for stage, events in queued.items():
                while events and (peers := self._rendezvous(stage, queued)):
                    moved = True
                    yield {each: queued[each].popleft() for each in peers}
            if not moved:
                stage, call = next((s, events[0]) for s, events in queued.items() if events)
                assert isinstance(call, Collective)
                raise Deadlock(f"stage {stage} waits forever in {call.op} '{call.name}'")

    def _rendezvous(self, stage: int, queued: dict[int, deque[Event]]) -> tuple[int, ...]:
        """Return the stages that take part in this one's next event, or none if it must wait."""
        event = queued[stage][0]
        if isinstance(event, Message) and event.op == "send":
            self._in_flight[stage, event.peer, event.name] += 1
        elif isinstance(event, Message):
            if not self._in_flight[event.peer, stage, event.name]:
                return ()
            self._in_flight[event.peer, stage, event.name] -= 1
        elif isinstance(event, Collective):
            stages = self._stages_in(event.group, stage)
            calls = (queued[other][0] if queued[other] else None for other in stages)
            return stages if all(_same_call(event, call) for call in calls) else ()
        return (stage,)

    def _find_stages(self, group: RankGroup, stage: int) -> tuple[int, ...]:
        members = group.members(int(self.mesh.ranks_of(stage)[0]))
        return tuple(sorted(set(self.mesh.coordinates("pipeline")[members].tolist())))

    def _stage_events(self, stage: int, passes: list[Pass]) -> Iterator[Event]:
        streams = self._streams[stage]
        for each in passes:
            # The reference model's passes change no training state.
            label = each.label if each.label and each.label.model == "trained" else None
            if label:
                yield label
            for operation in self._essentials[id(each.operations)]:
                if isinstance(operation, Timed) and self._is_deferred(operation):
                    streams.issue(operation)
                    continue
                if isinstance(operation, Timed | Wait):
                    yield from streams.finish(operation.after)
                if isinstance(operation, Timed | Free):
                    yield operation
            if label:
                yield PassEnd()

    def _is_deferred(self, operation: Timed) -> bool:
        waits = operation.op == "recv" if isinstance(operation, Message) else self.late
        return waits and operation.stream != COMPUTE


def _same_call(one: Collective, other: Event | None) -> bool:
    return isinstance(other, Collective) and (one.group, one.effect) == (other.group, other.effect)


def _matters(operation: Timed) -> bool:
    return operation.effect is not Effect.NONE or bool(operation.after)


def _essentials(operations: list[Operation], streams: set[str]) -> list[Operation]:
    """Return the operations that change a value or order a change, merging adjacent layers."""
    kept: list[Operation] = []
    for op in operations:
        last = kept[-1] if kept else None
        if isinstance(op, Compute) and isinstance(last, Compute) and _continues(last, op):
            tensors, gradients = last.tensors + op.tensors, last.gradients + op.gradients
            kept[-1] = replace(last, tensors=tensors, gradients=gradients)
        elif (
            (isinstance(op, Timed) and (_matters(op) or op.stream in streams))
            or (isinstance(op, Wait) and any(each.stream in streams for each in op.after))
            or (isinstance(op, Free) and op.drops)
        ):
            kept.append(op)
    return kept


def _continues(last: Compute, layer: Compute) -> bool:
    is_layer = layer.effect in (Effect.FORWARD, Effect.BACKWARD)
    return is_layer and last.effect is layer.effect and not layer.after


class _DeferredStreams:
    def __init__(self) -> None:
        self.queues: defaultdict[str, deque[Timed]] = defaultdict(deque)
        self.pending: defaultdict[Timed, int] = defaultdict(int)

    def issue(self, operation: Timed) -> None:
        self.queues[operation.stream].append(operation)
        self.pending[operation] += 1

    def finish(self, operations: Iterable[Timed]) -> Iterator[Timed]:
        for awaited in operations:
            while self.pending[awaited]:
                first = self.queues[awaited.stream].popleft()
                self.pending[first] -= 1
                yield from self.finish(first.after)
                yield first
