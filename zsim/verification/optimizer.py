"""The optimizers of a stage's ranks, each holding the state of its own elements alone."""

import math
from collections.abc import Iterator

import numpy as np

from zsim.model.optimizers import ParameterGroup
from zsim.model.tensors import Tensor, Tensors
from zsim.program.operations import Collective
from zsim.verification import rules
from zsim.verification.network import Network
from zsim.verification.problem import Places, Problem
from zsim.verification.rules import Values

QUANTITIES = ("master", "first moment", "second moment", "step counter")
"""The rows of `state`."""


class ShardedOptimizer:
    def __init__(self, problem: Problem, network: Network, state: Values) -> None:
        self.problem, self.network = problem, network
        self.groups = problem.with_rates(g for layout in network.layouts for g in layout.job.groups)
        self.state = np.where(network.owned, state[:, network.in_whole], np.nan)
        self.change = np.full(network.owned.shape, np.nan)
        self.prepared: set[Tensor] = set()
        self.orthogonal: set[Tensor] = set()
        self.squares: dict[Tensor, Values] = {}
        self.joined: dict[Tensor, Values] = {}
        """Directions of whole tensors, where a rank computes with a piece."""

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
            own = self.squares.get(tensor, self._own_squares(tensor))
            self.squares[tensor] = self.network.sum(own, collective.group)

    def assemble(self, collective: Collective) -> None:
        for tensor in collective.tensors:
            places = self.network.places((tensor,))
            whole = self.network.from_owners(self.change[:, places], places, collective.group)
            gets = self._is_worker(tensor) if collective.op == "all_to_all" else True
            self.change[:, places] = np.where(gets, whole, self.change[:, places])

    def join_pieces(self, collective: Collective) -> None:
        tiles, tile_of = self.network.members(collective.group)
        for tensor in collective.tensors:
            whole = np.full((len(tiles), math.prod(tensor.whole_shape)), np.nan)
            pieces = self.change[:, self.network.spans[tensor]]
            whole[tile_of[:, None], self._in_whole(tensor)] = pieces
            self.joined[tensor] = whole[tile_of]

    def orthogonalize(self, tensors: Tensors) -> None:
        ranks = len(self.network.ranks)
        for tensor in tensors:
            change = self.change[:, self.network.spans[tensor]]
            if (whole := self.joined.pop(tensor, None)) is None:
                matrices = rules.orthogonalized(change.reshape(ranks, *tensor.shape))
                change[:] = matrices.reshape(change.shape)
            else:
                matrices = rules.orthogonalized(whole.reshape(ranks, *tensor.whole_shape))
                own = self._in_whole(tensor)
                change[:] = np.take_along_axis(matrices.reshape(whole.shape), own, axis=1)
        self.orthogonal.update(tensors)

    def return_results(self, collective: Collective) -> None:
        for tensor in collective.tensors:
            span = self.network.spans[tensor]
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
            self.change[:, self.network.spans[tensor]] *= rules.trust_ratio(*squares.T)[:, None]

    def _own_squares(self, tensor: Tensor) -> Values:
        span = self.network.spans[tensor]
        values = np.stack([self.state[0][:, span], self.change[:, span]], axis=1)
        squares: Values = (values**2).sum(axis=2, where=self.network.owned[:, None, span])
        return squares

    def _in_whole(self, tensor: Tensor) -> Places:
        start: int = self.problem.named[tensor.name].start
        return self.network.in_whole[:, self.network.spans[tensor]] - start

    def _is_worker(self, tensor: Tensor) -> Values:
        layout = self.network.layout_of[tensor]
        positions = self.network.positions(layout.shard_group)
        is_worker: Values = (positions == layout.workers[tensor.name])[:, None]
        return is_worker

    def _by_group(self, tensors: Tensors) -> Iterator[tuple[ParameterGroup, Tensors]]:
        chosen = set(tensors)
        for group in self.groups:
            if own := tuple(t for t in group.tensors if t in chosen):
                yield group, own
