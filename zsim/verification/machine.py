"""All stages of a sharded run, and what passes between them."""

from collections import defaultdict, deque
from collections.abc import Iterable

from zsim.model.tensors import Tensor
from zsim.program.operations import Collective, Effect, Message
from zsim.verification import pieces
from zsim.verification.order import Happening
from zsim.verification.rules import Values
from zsim.verification.stage import StageRanks

Calls = list[tuple[StageRanks, Collective]]


class Machine:
    """A rank meets those in the same row of the other stages."""

    def __init__(self, stages: list[StageRanks]) -> None:
        self.stages = stages
        self._wires: defaultdict[tuple[int, int, str], deque[Values]] = defaultdict(deque)
        self._joint = {
            Effect.NORM: _sum_norms,
            Effect.OVERFLOW: _share_overflow,
            Effect.COPIES: _sum_copies,
            Effect.LOCAL_COPIES: _sum_copies,
        }

    def run(self, happenings: Iterable[Happening]) -> None:
        for happening in happenings:
            calls: Calls = []
            for number, event in happening.items():
                if isinstance(event, Message):
                    self._carry(number, event)
                elif isinstance(event, Collective) and event.effect in self._joint:
                    calls.append((self.stages[number], event))
                else:
                    self.stages[number].follow(event)
            if calls:
                self._joint[calls[0][1].effect](calls)

    def _carry(self, number: int, message: Message) -> None:
        passes, way = self.stages[number].passes, (message.effect, message.chunk)
        if message.op == "send":
            self._wires[number, message.peer, message.name].append(passes.send(way))
        else:
            passes.arrived[way].append(self._wires[message.peer, number, message.name].popleft())


def _total(terms: Iterable[Values]) -> Values:
    first, *rest = terms
    return sum(rest, first)


def _sum_norms(calls: Calls) -> None:
    total = _total(stage.network.sum(stage.take_squares(op), op.group) for stage, op in calls)
    for stage, op in calls:
        stage.summed_squares[op.name, op.tensors] = total


def _share_overflow(calls: Calls) -> None:
    total = _total(stage.network.sum(stage.overflow, op.group) for stage, op in calls)
    for stage, _ in calls:
        stage.overflow = total


def _sum_copies(calls: Calls) -> None:
    copies: defaultdict[Tensor, list[Values]] = defaultdict(list)
    for stage, op in calls:
        gradients = stage.settled if op.effect is Effect.COPIES else stage.local
        for tensor in op.tensors:
            own = gradients[:, stage.network.spans[tensor]]
            own[:] = stage.network.sum(own, op.group)
            copies[pieces.original(tensor)].append(own)
    for views in copies.values():
        total = _total(views)
        for view in views:
            view[:] = total
