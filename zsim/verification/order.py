"""The two extreme orders in which a program's streams may take effect, over all its stages."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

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


class Finished(NamedTuple):
    """The end of the pass that its `Label` began."""

    label: Label


Event = Timed | Free | Label | Finished
Happening = dict[int, Event]
"""One stage's event or, for a collective between stages, each one's call."""


class Deadlock(Exception):
    pass


class Order:
    """An operation on a side stream takes effect as it is issued or, if `late`, only when
    something waits for it. A program that lacks a wait goes wrong in one of the two.

    In both, a message leaves as it is sent and arrives when it is waited for.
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
        self._streams: defaultdict[int, _Streams] = defaultdict(_Streams)
        self._underway: Counter[tuple[int, int, str]] = Counter()
        self._stages_in = cache(self._find_stages)

    @property
    def steps(self) -> list[int]:
        """Start-up is step 0."""
        return sorted(self._passes)

    def happenings(self, step: int) -> Iterator[Happening]:
        """Each stage runs until it needs another. Steps must be asked for in turn."""
        ahead = {s: deque(self._events(s, own)) for s, own in self._passes[step].items()}
        while any(ahead.values()):
            moved = False
            for stage, events in ahead.items():
                while events and (met := self._meeting(stage, ahead)):
                    moved = True
                    yield {each: ahead[each].popleft() for each in met}
            if not moved:
                stage, call = next((s, events[0]) for s, events in ahead.items() if events)
                assert isinstance(call, Collective)
                raise Deadlock(f"stage {stage} waits for ever in {call.op} '{call.name}'")

    def _meeting(self, stage: int, ahead: dict[int, deque[Event]]) -> tuple[int, ...]:
        """The stages that go on with this one's next event; none if it must wait."""
        event = ahead[stage][0]
        if isinstance(event, Message) and event.op == "send":
            self._underway[stage, event.peer, event.name] += 1
        elif isinstance(event, Message):
            if not self._underway[event.peer, stage, event.name]:
                return ()
            self._underway[event.peer, stage, event.name] -= 1
        elif isinstance(event, Collective):
            stages = self._stages_in(event.group, stage)
            calls = (ahead[other][0] if ahead[other] else None for other in stages)
            return stages if all(_same_call(event, call) for call in calls) else ()
        return (stage,)

    def _find_stages(self, group: RankGroup, stage: int) -> tuple[int, ...]:
        members = group.members(int(self.mesh.ranks_of(stage)[0]))
        return tuple(sorted(set(self.mesh.coordinates("pipeline")[members].tolist())))

    def _events(self, stage: int, passes: list[Pass]) -> Iterator[Event]:
        streams = self._streams[stage]
        for each in passes:
            # The reference model's passes change no training state.
            label = each.label if each.label and each.label.model == "policy" else None
            if label:
                yield label
            for operation in self._essentials[id(each.operations)]:
                if isinstance(operation, Timed) and self._is_put_off(operation):
                    streams.issue(operation)
                    continue
                if isinstance(operation, Timed | Wait):
                    yield from streams.finish(operation.after)
                if isinstance(operation, Timed | Free):
                    yield operation
            if label:
                yield Finished(label)

    def _is_put_off(self, operation: Timed) -> bool:
        waits = operation.op == "recv" if isinstance(operation, Message) else self.late
        return waits and operation.stream != COMPUTE


def _same_call(one: Collective, other: Event | None) -> bool:
    return isinstance(other, Collective) and (one.group, one.effect) == (other.group, other.effect)


def _matters(operation: Timed) -> bool:
    return operation.effect is not Effect.NONE or bool(operation.after)


def _essentials(operations: list[Operation], streams: set[str]) -> list[Operation]:
    """Without what neither changes a value nor orders a change. Layers in a row become one."""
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


class _Streams:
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
