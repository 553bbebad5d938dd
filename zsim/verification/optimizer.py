"""Each rank's optimizer holds the state of its own elements, and updates only those."""

import math
from collections.abc import Iterator

import numpy as np

from zsim.model.optimizers import ParameterGroup
from zsim.model.tensors import Tensor, Tensors
from zsim.program.operations import Collective
from zsim.verification import update_rules
from zsim.verification.problem import Indices, ToyProblem
from zsim.verification.ranks import StageRanks
from zsim.verification.update_rules import Mask, Values

QUANTITIES = ("master", "first moment", "second moment", "step counter")
"""These name the rows of an optimizer's `state`."""


class ShardedOptimizer:
    """These are the optimizers of one stage's ranks. Each method carries out an `Effect`."""

    def __init__(self, problem: ToyProblem, ranks: StageRanks, state: Values) -> None:
        self.problem, self.ranks = problem, ranks
        self.groups = problem.with_rates(g for layout in ranks.layouts for g in layout.job.groups)
        self.state = np.where(ranks.owned, state[:, ranks.global_index], np.nan)
        self.direction = np.full(ranks.owned.shape, np.nan)
        self.prepared: set[Tensor] = set()
        self.orthogonal: set[Tensor] = set()
        self.squares: dict[Tensor, Values] = {}
        self.joined: dict[Tensor, Values] = {}
        """These are the whole tensors' directions, where a rank computes with a piece."""

    def prepare(self, tensors: Tensors, gradient: Values, skipping: Values) -> None:
        """Advance the moments and form the update's direction, except on `skipping` ranks."""
        for group, own in self._by_group(tuple(t for t in tensors if t not in self.prepared)):
            one_by_one = group.rule.storage == "factors"
            for some in [(t,) for t in own] if one_by_one else [own]:
                self._advance(group, some, gradient, skipping)
            self.prepared.update(own)

    def _advance(
        self, group: ParameterGroup, tensors: Tensors, gradient: Values, skipping: Values
    ) -> None:
        indices = self.ranks.indices(tensors)
        before = self.state[:, :, indices]
        step = before[3] + 1
        given = group, before[0], gradient[:, indices], before[1:3], step
        if group.rule.storage == "factors":
            self.direction[:, indices], moments = update_rules.adafactor(*given, tensors[0].shape)
        else:
            self.direction[:, indices], moments = update_rules.direction(*given)
        after = np.stack([before[0], *moments, step])
        self.state[:, :, indices] = np.where(skipping[:, None], before, after)

    def sum_tensor_norms(self, collective: Collective) -> None:
        """Sum the squared norms that LAMB needs over the collective's group."""
        for tensor in collective.tensors:
            own = self.squares.get(tensor, self._own_squares(tensor))
            self.squares[tensor] = self.ranks.sum(own, collective.group)

    def assemble(self, collective: Collective) -> None:
        """Gather each tensor's direction from its owners, to all ranks or to its worker."""
        for tensor in collective.tensors:
            indices = self.ranks.indices((tensor,))
            whole = self.ranks.from_owners(self.direction[:, indices], indices, collective.group)
            gets = self._is_worker(tensor) if collective.op == "all_to_all" else True
            self.direction[:, indices] = np.where(gets, whole, self.direction[:, indices])

    def join_pieces(self, collective: Collective) -> None:
        """Join the directions of a tensor's tensor-parallel pieces."""
        tiles, tile_of = self.ranks.members(collective.group)
        for tensor in collective.tensors:
            whole = np.full((len(tiles), math.prod(tensor.whole_shape)), np.nan)
            pieces = self.direction[:, self.ranks.spans[tensor]]
            whole[tile_of[:, None], self._index_in_tensor(tensor)] = pieces
            self.joined[tensor] = whole[tile_of]

    def orthogonalize(self, tensors: Tensors) -> None:
        """Apply Muon's iteration to the directions, as far as each rank has assembled them."""
        rows = len(self.ranks.ids)
        for tensor in tensors:
            change = self.direction[:, self.ranks.spans[tensor]]
            if (whole := self.joined.pop(tensor, None)) is None:
                matrices = update_rules.orthogonalized(change.reshape(rows, *tensor.shape))
                change[:] = matrices.reshape(change.shape)
            else:
                matrices = update_rules.orthogonalized(whole.reshape(rows, *tensor.whole_shape))
                own = self._index_in_tensor(tensor)
                change[:] = np.take_along_axis(matrices.reshape(whole.shape), own, axis=1)
        self.orthogonal.update(tensors)

    def return_results(self, collective: Collective) -> None:
        """Send each worker's orthogonalized direction back to the owners."""
        for tensor in collective.tensors:
            span = self.ranks.spans[tensor]
            results = np.where(self._is_worker(tensor), self.direction[:, span], 0.0)
            self.direction[:, span] = self.ranks.sum(results, collective.group)

    def update(self, tensors: Tensors, gradient: Values, skipping: Values) -> None:
        """Update the owned master weights, except on `skipping` ranks."""
        self.prepare(tensors, gradient, skipping)
        for group, own in self._by_group(tensors):
            indices = self.ranks.indices(own)
            if group.rule.couples == "norm":
                self._apply_trust_ratio(own)
            elif group.rule.couples == "matrix":
                self.orthogonalize(tuple(t for t in own if t not in self.orthogonal))
                self.direction[:, indices] += group.weight_decay * self.state[0][:, indices]
            rate = group.lr * update_rules.rate_factor(self.state[3][:, indices])
            step = rate * self.direction[:, indices]
            self.state[0][:, indices] -= np.where(skipping[:, None], 0, step)
        self.prepared.difference_update(tensors)
        self.orthogonal.difference_update(tensors)

    def _apply_trust_ratio(self, tensors: Tensors) -> None:
        for tensor in tensors:
            squares = self.squares.pop(tensor, self._own_squares(tensor))
            self.direction[:, self.ranks.spans[tensor]] *= update_rules.trust_ratio(*squares.T)[
                :, None
            ]

    def _own_squares(self, tensor: Tensor) -> Values:
        span = self.ranks.spans[tensor]
        values = np.stack([self.state[0][:, span], self.direction[:, span]], axis=1)
        return np.asarray((values**2).sum(axis=2, where=self.ranks.owned[:, None, span]))

    def _index_in_tensor(self, tensor: Tensor) -> Indices:
        start: int = self.problem.named[tensor.name].start
        return self.ranks.global_index[:, self.ranks.spans[tensor]] - start

    def _is_worker(self, tensor: Tensor) -> Mask:
        layout = self.ranks.layout_of[tensor]
        positions = self.ranks.positions(layout.shard_group)
        return np.asarray(positions == layout.workers[tensor.name])[:, None]

    def _by_group(self, tensors: Tensors) -> Iterator[tuple[ParameterGroup, Tensors]]:
        chosen = set(tensors)
        for group in self.groups:
            if own := tuple(t for t in group.tensors if t in chosen):
                yield group, own
