"""A program's effects are interpreted on real numbers, one pipeline stage at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from zsim.model.tensors import Tensors
from zsim.program.operations import Collective, Compute, Effect, Free, Label
from zsim.verification import update_rules
from zsim.verification.optimizer import ShardedOptimizer
from zsim.verification.order import Event, PassEnd
from zsim.verification.passes import StagePasses
from zsim.verification.problem import Indices, ToyBatch, ToyProblem
from zsim.verification.ranks import Layouts, StageRanks
from zsim.verification.update_rules import Mask, Values


class StageExecutor:
    """This holds one stage's parameters and gradients, and applies each `Effect` to them."""

    def __init__(
        self, problem: ToyProblem, layouts: Layouts, state: Values, loss_scale: float
    ) -> None:
        """Give each rank its part of `state`, which has a row for each of `QUANTITIES`."""
        self.problem = problem
        self.ranks = ranks = StageRanks(problem, layouts)
        self.optimizer = optimizer = ShardedOptimizer(problem, ranks, state)
        held = ranks.owned | (not layouts[0].shards_parameters)
        self.parameters = np.where(held, problem.compute_copy(state[0])[ranks.global_index], np.nan)
        self.cache = np.full_like(self.parameters, np.nan)
        self.local, self.settled, self.squares = np.zeros((3, *self.parameters.shape))
        self.loss_scale = np.full(len(ranks.ids), loss_scale)
        self._actions: dict[Effect, Callable[[Any], None]] = {
            Effect.NONE: lambda _: None,
            Effect.FORWARD: lambda op: self.passes.forward(op, self.parameters),
            Effect.BACKWARD: self._backward,
            Effect.PARTIAL_GRADIENT: self._reduce,
            Effect.GRADIENT: self._reduce,
            Effect.MEASURE_OWNED: self._measure,
            Effect.MEASURE_WHOLE: self._measure,
            Effect.PREPARE: lambda op: optimizer.prepare(op.tensors, *self._clipped_gradient()),
            Effect.TENSOR_NORMS: optimizer.sum_tensor_norms,
            Effect.DIRECTION: optimizer.assemble,
            Effect.PIECES: optimizer.join_pieces,
            Effect.ORTHOGONALIZE: lambda op: optimizer.orthogonalize(op.tensors),
            Effect.RESULT: optimizer.return_results,
            Effect.UPDATE: lambda op: self._update(op.tensors),
            Effect.PARAMETER: self._share_parameters,
            Effect.CACHED_PARAMETER: self._restore_from_cache,
        }

    def begin_step(self, batch: ToyBatch) -> None:
        """Start a step on this batch."""
        self.passes = StagePasses(self.problem, self.ranks, batch)
        self.summed_squares: dict[tuple[str, Tensors], Values] = {}
        """These are keyed by the name and the tensors of the collective that summed them."""
        self.squares[:] = 0
        self.overflow = np.zeros(len(self.ranks.ids))

    def follow(self, event: Event) -> None:
        """Apply an event that involves no other stage."""
        if isinstance(event, Label):
            self.passes.begin(event)
        elif isinstance(event, PassEnd):
            self.passes.finish()
        elif isinstance(event, Free):
            self._drop(event.drops)
        else:
            self._actions[event.effect](event)

    def end_step(self) -> None:
        """Adjust each rank's loss scale."""
        if self.problem.job.precision.scales_loss:
            self.loss_scale = update_rules.next_loss_scale(self.loss_scale, self.overflow > 0)

    def _clipped_gradient(self) -> tuple[Values, Values]:
        """Return each rank's gradient as it would clip it, and whether it would skip the step."""
        squares = sum(self.summed_squares.values(), self.squares.sum(axis=1))
        factor = update_rules.clip_factor(squares, self.problem.clip_norm) * self._to_mean()
        return self.settled * factor[:, None], self.overflow

    def take_squares(self, collective: Collective) -> Values:
        """Take what each rank puts into a sum of squared norms."""
        indices = self.ranks.indices(collective.tensors)
        own: Values = self.squares[:, indices].sum(axis=1)
        self.squares[:, indices] = 0
        return own + self.summed_squares.pop((collective.name, collective.tensors), 0.0)

    def _in_norm(self) -> Mask:
        return self.ranks.is_canonical

    def _update(self, tensors: Tensors) -> None:
        indices = self.ranks.indices(tensors)
        self.optimizer.update(tensors, *self._clipped_gradient())
        self._write_back(indices)
        self.settled[:, indices], self.cache[:, indices] = 0, np.nan

    def _write_back(self, indices: Indices) -> None:
        fresh = self.problem.compute_copy(self.optimizer.state[0][:, indices])
        owned = self.ranks.owned[:, indices]
        self.parameters[:, indices] = np.where(owned, fresh, self.parameters[:, indices])

    def _to_mean(self) -> Values:
        return np.asarray(1 / (self.loss_scale * self.passes.inputs.size))

    def _backward(self, work: Compute) -> None:
        gradient = self.passes.backward(work, self.parameters)
        self.local[:, self.ranks.indices(work.gradients)] += gradient * self.loss_scale[:, None]

    def _reduce(self, collective: Collective) -> None:
        ranks, indices = self.ranks, self.ranks.carried(collective)
        total = ranks.sum(self.local[:, indices], collective.group)
        if collective.op == "reduce_scatter":
            total[~ranks.owned[:, indices]] = np.nan
        elif collective.op == "reduce":
            total[ranks.positions(collective.group) != collective.root] = np.nan
        if collective.effect is Effect.GRADIENT:
            self.settled[:, indices] += total
            total[:] = 0
        self.local[:, indices] = total

    def _measure(self, work: Compute) -> None:
        indices = self.ranks.indices(work.tensors)
        seen = self.ranks.owned[:, indices] | (work.effect is Effect.MEASURE_WHOLE)
        squares = np.where(seen, self.settled[:, indices] * self._to_mean()[:, None], 0) ** 2
        self.squares[:, indices] = np.where(self._in_norm()[:, indices], squares, 0)
        if self.problem.job.precision.scales_loss:
            self.overflow = np.maximum(self.overflow, ~np.isfinite(squares).all(axis=1))

    def _share_parameters(self, collective: Collective) -> None:
        indices = self.ranks.carried(collective)
        values = self.parameters[:, indices]
        self.parameters[:, indices] = self.ranks.from_owners(values, indices, collective.group)

    def _restore_from_cache(self, collective: Collective) -> None:
        indices = self.ranks.indices(collective.tensors)
        self.parameters[:, indices] = self.cache[:, indices]

    def _drop(self, tensors: Tensors) -> None:
        indices = self.ranks.indices(tensors)
        values, cached = self.parameters[:, indices], self.cache[:, indices]
        self.cache[:, indices] = np.where(np.isnan(cached), values, cached)
        self.parameters[:, indices] = np.where(self.ranks.owned[:, indices], values, np.nan)
