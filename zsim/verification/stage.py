"""Interprets a program's effects on real numbers, on the ranks of one stage."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zsim.model.tensors import Tensors
from zsim.program.operations import Collective, Compute, Effect, Free, Label
from zsim.verification import rules
from zsim.verification.network import Network
from zsim.verification.optimizer import ShardedOptimizer
from zsim.verification.order import Event, Finished
from zsim.verification.passes import Passes
from zsim.verification.pieces import Layouts
from zsim.verification.problem import Places, Problem, StepData
from zsim.verification.rules import Values


class StageRanks:
    def __init__(
        self, problem: Problem, layouts: Layouts, state: Values, loss_scale: float
    ) -> None:
        """`state` has a row for each of the optimizer's QUANTITIES; ranks take their own part."""
        self.problem = problem
        self.network = network = Network(problem, layouts)
        self.optimizer = optimizer = ShardedOptimizer(problem, network, state)
        held = network.owned | (not layouts[0].shards_parameters)
        self.parameters = np.where(held, problem.compute_copy(state[0])[network.in_whole], np.nan)
        self.cache = np.full_like(self.parameters, np.nan)
        self.local, self.settled, self.squares = np.zeros((3, *self.parameters.shape))
        self.loss_scale = np.full(len(network.ranks), loss_scale)
        self._actions: dict[Effect, Callable[[Any], None]] = {
            Effect.NONE: lambda _: None,
            Effect.FORWARD: lambda op: self.passes.forward(op, self.parameters),
            Effect.BACKWARD: self._backward,
            Effect.PARTIAL_GRADIENT: self._reduce,
            Effect.GRADIENT: self._reduce,
            Effect.MEASURE_OWNED: self._measure,
            Effect.MEASURE_WHOLE: self._measure,
            Effect.PREPARE: lambda op: optimizer.prepare(op.tensors, *self.decided_gradient()),
            Effect.TENSOR_NORMS: optimizer.sum_tensor_norms,
            Effect.DIRECTION: optimizer.assemble,
            Effect.PIECES: optimizer.join_pieces,
            Effect.ORTHOGONALIZE: lambda op: optimizer.orthogonalize(op.tensors),
            Effect.RESULT: optimizer.return_results,
            Effect.UPDATE: lambda op: self.update(op.tensors),
            Effect.PARAMETER: self._share_parameters,
            Effect.CACHED_PARAMETER: self._restore_from_cache,
        }

    def begin_step(self, batch: StepData) -> None:
        self.passes = Passes(self.problem, self.network, batch)
        self.summed_squares: dict[tuple[str, Tensors], Values] = {}
        """By the name and the tensors of the collective that summed them."""
        self.squares[:] = 0
        self.overflow = np.zeros(len(self.network.ranks))

    def follow(self, event: Event) -> None:
        """Anything that cannot reach another stage."""
        if isinstance(event, Label):
            self.passes.begin(event)
        elif isinstance(event, Finished):
            self.passes.finish()
        elif isinstance(event, Free):
            self._drop(event.drops)
        else:
            self._actions[event.effect](event)

    def end_step(self) -> None:
        if self.problem.job.precision.scales_loss:
            self.loss_scale = rules.next_loss_scale(self.loss_scale, self.overflow > 0)

    def decided_gradient(self) -> tuple[Values, Values]:
        """Each rank's gradient as it would clip it, and whether it would skip the step."""
        squares = sum(self.summed_squares.values(), self.squares.sum(axis=1))
        factor = rules.clip_factor(squares, self.problem.clip_norm) * self._to_mean()
        return self.settled * factor[:, None], self.overflow

    def take_squares(self, collective: Collective) -> Values:
        """What each rank puts into a sum of norms."""
        places = self.network.places(collective.tensors)
        own: Values = self.squares[:, places].sum(axis=1)
        self.squares[:, places] = 0
        return own + self.summed_squares.pop((collective.name, collective.tensors), 0.0)

    def in_norm(self) -> NDArray[np.bool_]:
        return self.network.counted

    def update(self, tensors: Tensors) -> None:
        places = self.network.places(tensors)
        self.optimizer.update(tensors, *self.decided_gradient())
        self.write_back(places)
        self.settled[:, places], self.cache[:, places] = 0, np.nan

    def write_back(self, places: Places) -> None:
        fresh = self.problem.compute_copy(self.optimizer.state[0][:, places])
        owned = self.network.owned[:, places]
        self.parameters[:, places] = np.where(owned, fresh, self.parameters[:, places])

    def _to_mean(self) -> Values:
        return np.asarray(1 / (self.loss_scale * self.passes.inputs.size))

    def _backward(self, work: Compute) -> None:
        gradient = self.passes.backward(work, self.parameters)
        self.local[:, self.network.places(work.gradients)] += gradient * self.loss_scale[:, None]

    def _reduce(self, collective: Collective) -> None:
        network, places = self.network, self.network.carried(collective)
        total = network.sum(self.local[:, places], collective.group)
        if collective.op == "reduce_scatter":
            total[~network.owned[:, places]] = np.nan
        elif collective.op == "reduce":
            total[network.positions(collective.group) != collective.root] = np.nan
        if collective.effect is Effect.GRADIENT:
            self.settled[:, places] += total
            total[:] = 0
        self.local[:, places] = total

    def _measure(self, work: Compute) -> None:
        places = self.network.places(work.tensors)
        seen = self.network.owned[:, places] | (work.effect is Effect.MEASURE_WHOLE)
        squares = np.where(seen, self.settled[:, places] * self._to_mean()[:, None], 0) ** 2
        self.squares[:, places] = np.where(self.in_norm()[:, places], squares, 0)
        if self.problem.job.precision.scales_loss:
            self.overflow = np.maximum(self.overflow, ~np.isfinite(squares).all(axis=1))

    def _share_parameters(self, collective: Collective) -> None:
        places = self.network.carried(collective)
        values = self.parameters[:, places]
        self.parameters[:, places] = self.network.from_owners(values, places, collective.group)

    def _restore_from_cache(self, collective: Collective) -> None:
        places = self.network.places(collective.tensors)
        self.parameters[:, places] = self.cache[:, places]

    def _drop(self, tensors: Tensors) -> None:
        places = self.network.places(tensors)
        values, cached = self.parameters[:, places], self.cache[:, places]
        self.cache[:, places] = np.where(np.isnan(cached), values, cached)
        self.parameters[:, places] = np.where(self.network.owned[:, places], values, np.nan)
