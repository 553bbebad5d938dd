"""The sharded run joins its pipeline stages, and saves and loads their optimizer state."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from zsim.io.errors import ScenarioError, rank_list
from zsim.model.tensors import Tensor
from zsim.program.operations import Collective, Effect, Message
from zsim.verification.order import StageEvents
from zsim.verification.problem import Indices, ToyProblem
from zsim.verification.ranks import original
from zsim.verification.stage import StageExecutor
from zsim.verification.update_rules import Values

Calls = list[tuple[StageExecutor, Collective]]


class SavedShard(NamedTuple):
    """One rank saves this part of a tensor's optimizer state."""

    rank: int
    tensor: str
    elements: Indices
    """These are indices into the flattened whole tensor."""
    state: Values


class ShardedRun:
    """This runs all stages. A rank's peers in the other stages have the same row as it."""

    def __init__(self, stages: list[StageExecutor]) -> None:
        self.stages = stages
        self._in_flight: defaultdict[tuple[int, int, str], deque[Values]] = defaultdict(deque)
        self._across_stages = {
            Effect.NORM: _sum_norms,
            Effect.OVERFLOW: _share_overflow,
            Effect.COPIES: _sum_copies,
            Effect.LOCAL_COPIES: _sum_copies,
        }

    def run(self, events: Iterable[StageEvents]) -> None:
        """Apply these events to the stages, in order."""
        for together in events:
            calls: Calls = []
            for number, event in together.items():
                if isinstance(event, Message):
                    self._transfer(number, event)
                elif isinstance(event, Collective) and event.effect in self._across_stages:
                    calls.append((self.stages[number], event))
                else:
                    self.stages[number].follow(event)
            if calls:
                self._across_stages[calls[0][1].effect](calls)

    def save(self) -> list[SavedShard]:
        """Return what the owners of each element's first copy write, rank by rank."""
        return [shard for stage in self.stages for shard in _written(stage)]

    def _transfer(self, number: int, message: Message) -> None:
        passes, channel = self.stages[number].passes, (message.effect, message.chunk)
        if message.op == "send":
            self._in_flight[number, message.peer, message.name].append(passes.send(channel))
        else:
            sent = self._in_flight[message.peer, number, message.name]
            passes.arrived[channel].append(sent.popleft())


def _total(terms: Iterable[Values]) -> Values:
    first, *rest = terms
    return sum(rest, first)


def _sum_norms(calls: Calls) -> None:
    total = _total(stage.ranks.sum(stage.take_squares(op), op.group) for stage, op in calls)
    for stage, op in calls:
        stage.summed_squares[op.name, op.tensors] = total


def _share_overflow(calls: Calls) -> None:
    total = _total(stage.ranks.sum(stage.overflow, op.group) for stage, op in calls)
    for stage, _ in calls:
        stage.overflow = total


def _sum_copies(calls: Calls) -> None:
    copies: defaultdict[Tensor, list[Values]] = defaultdict(list)
    for stage, op in calls:
        gradients = stage.settled if op.effect is Effect.COPIES else stage.local
        for tensor in op.tensors:
            own = gradients[:, stage.ranks.spans[tensor]]
            own[:] = stage.ranks.sum(own, op.group)
            copies[original(tensor)].append(own)
    for views in copies.values():
        total = _total(views)
        for view in views:
            view[:] = total


def _written(stage: StageExecutor) -> Iterator[SavedShard]:
    ranks = stage.ranks
    writes = ranks.owned & ranks.is_canonical
    for layout in ranks.layouts:
        replicas = np.flatnonzero(ranks.positions(layout.replica_group))
        writes[np.ix_(replicas, ranks.indices(layout.job.model.tensors))] = False
    for row, rank in enumerate(ranks.ids.tolist()):
        for tensor in ranks.trainable:
            span = ranks.spans[tensor]
            if len(indices := span.start + np.flatnonzero(writes[row, span])):
                elements = ranks.global_index[row, indices] - stage.problem.named[tensor.name].start
                state = stage.optimizer.state[:, row, indices]
                yield SavedShard(rank, tensor.name, elements, state)


def load_state(problem: ToyProblem, shards: list[SavedShard], strict: bool = True) -> Values:
    """Return the whole state. Missing elements are an error if `strict`, or else start afresh."""
    state, found = problem.fresh_state(), np.zeros(problem.size, dtype=bool)
    for shard in shards:
        state[:, problem.named[shard.tensor]][:, shard.elements] = shard.state
        found[problem.named[shard.tensor]][shard.elements] = True
    missing = [
        f"{tensor.name} elements {rank_list(holes.tolist())}"
        for tensor in problem.model.trainable
        if len(holes := np.flatnonzero(~found[problem.spans[tensor]]))
    ]
    if missing and strict:
        raise ScenarioError(f"the checkpoint lacks the state of {'; '.join(missing)}")
    return state
