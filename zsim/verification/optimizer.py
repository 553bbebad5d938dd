"""The optimizers of all ranks, each holding the state of its own elements alone."""

from collections.abc import Iterator

import numpy as np

from zsim.model.optimizers import ParameterGroup
from zsim.model.tensors import Tensor, Tensors
from zsim.program.operations import Collective
from zsim.verification import rules
from zsim.verification.network import Network
from zsim.verification.problem import Problem
from zsim.verification.rules import Values

QUANTITIES = ("master", "first moment", "second moment", "step counter")
"""The rows of `state`."""


class ShardedOptimizer:
    def __init__(self, problem: Problem, network: Network, state: Values) -> None:
        self.problem, self.network, self.groups = problem, network, problem.job.groups
        self.state = np.where(network.owned, state[:, None], np.nan)
        self.change = np.full(network.owned.shape, np.nan)
        self.prepared: set[Tensor] = set()
        self.orthogonal: set[Tensor] = set()
        self.squares: dict[Tensor, Values] = {}

    def prepare(self, tensors: Tensors, gradient: Values, skipping: Values) -> None:
        for group, own in self._by_group(tuple(t for t in tensors if t not in self.prepared)):
            one_by_one = group.rule.storage == "factors"
            for some in [(t,) for t in own] if one_by_one else [own]:
                self._advance(group, some, gradient, skipping)
            self.prepared.update(own)

    def _advance(
        self, group: ParameterGroup, tensors: Tensors, gradient: Values, skipping: Values
    ) -> None:
        places = self.network.places(tensors)
        before = self.state[:, :, places]
        step = before[3] + 1
        given = group, before[0], gradient[:, places], before[1:3], step
        if group.rule.storage == "factors":
            self.change[:, places], moments = rules.adafactor(*given, tensors[0].shape)
        else:
            self.change[:, places], moments = rules.direction(*given)
        after = np.stack([before[0], *moments, step])
        self.state[:, :, places] = np.where(skipping[:, None], before, after)

    def sum_tensor_norms(self, collective: Collective) -> None:
        for tensor in collective.tensors:
            self.squares[tensor] = self.network.sum(self._own_squares(tensor), collective.group)

    def assemble(self, collective: Collective) -> None:
        for tensor in collective.tensors:
            places = self.network.places((tensor,))
            whole = self.network.from_owners(self.change[:, places], places, collective.group)
            gets = self._is_worker(tensor) if collective.op == "all_to_all" else True
            self.change[:, places] = np.where(gets, whole, self.change[:, places])

    def orthogonalize(self, tensors: Tensors) -> None:
        for tensor in tensors:
            span, ranks = self.problem.spans[tensor], self.network.ranks
            matrices = rules.orthogonalized(self.change[:, span].reshape(ranks, *tensor.shape))
            self.change[:, span] = matrices.reshape(ranks, tensor.elements)
        self.orthogonal.update(tensors)

    def return_results(self, collective: Collective) -> None:
        for tensor in collective.tensors:
            span = self.problem.spans[tensor]
            results = np.where(self._is_worker(tensor), self.change[:, span], 0.0)
            self.change[:, span] = self.network.sum(results, collective.group)

    def update(self, tensors: Tensors, gradient: Values, skipping: Values) -> None:
        self.prepare(tensors, gradient, skipping)
        for group, own in self._by_group(tensors):
            places = self.network.places(own)
            if group.rule.couples == "norm":
                self._trust(own)
            elif group.rule.couples == "matrix":
                self.orthogonalize(tuple(t for t in own if t not in self.orthogonal))
                self.change[:, places] += group.weight_decay * self.state[0][:, places]
            rate = group.lr * rules.rate_factor(self.state[3][:, places])
            self.state[0][:, places] -= np.where(
                skipping[:, None], 0, rate * self.change[:, places]
            )
        self.prepared.difference_update(tensors)
        self.orthogonal.difference_update(tensors)

    def _trust(self, tensors: Tensors) -> None:
        for tensor in tensors:
            squares = self.squares.pop(tensor, self._own_squares(tensor))
            self.change[:, self.problem.spans[tensor]] *= rules.trust_ratio(*squares.T)[:, None]

    def _own_squares(self, tensor: Tensor) -> Values:
        span = self.problem.spans[tensor]
        values = np.stack([self.state[0][:, span], self.change[:, span]], axis=1)
        squares: Values = (values**2).sum(axis=2, where=self.network.owned[:, None, span])
        return squares

    def _is_worker(self, tensor: Tensor) -> Values:
        layout = self.network.layout
        seats = np.arange(self.network.ranks) % layout.shard_group.size
        is_worker: Values = (seats == layout.workers[tensor.name])[:, None]
        return is_worker

    def _by_group(self, tensors: Tensors) -> Iterator[tuple[ParameterGroup, Tensors]]:
        chosen = set(tensors)
        for group in self.groups:
            if own := tuple(t for t in group.tensors if t in chosen):
                yield group, own
