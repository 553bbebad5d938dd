"""Interprets a program's effects on real numbers, on every rank."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from zsim.frameworks.layout import Layout
from zsim.model.tensors import Tensors
from zsim.program.operations import Collective, Compute, Effect, Free
from zsim.verification import rules
from zsim.verification.network import Network
from zsim.verification.optimizer import ShardedOptimizer
from zsim.verification.order import Event
from zsim.verification.problem import Places, Problem
from zsim.verification.rules import Values


class Machine:
    def __init__(self, problem: Problem, layout: Layout, state: Values, loss_scale: float) -> None:
        """`state` has a row for each of the optimizer's QUANTITIES; ranks take their own part."""
        self.problem = problem
        self.network = network = Network(problem, layout)
        self.optimizer = ShardedOptimizer(problem, network, state)
        held = network.owned | (not layout.shards_parameters)
        self.parameters = np.where(held, problem.compute_copy(state[0]), np.nan)
        self.cache = np.full_like(self.parameters, np.nan)
        self.local, self.settled, self.squares = np.zeros((3, *self.parameters.shape))
        self.loss_scale = np.full(network.ranks, loss_scale)
        self.begin_step(np.zeros((0, *self.parameters.shape)))

    def begin_step(self, data: Values) -> None:
        self.data, self.micro_batch = data, np.zeros(self.problem.size, dtype=np.intp)
        self.read = np.full_like(self.parameters, np.nan)
        """The parameters as forward last read them."""
        self.summed_squares = np.zeros(self.network.ranks)
        self.squares[:] = 0
        self.overflow = np.zeros(self.network.ranks)

    def run(self, events: Iterable[Event]) -> None:
        optimizer = self.optimizer
        actions: dict[Effect, Callable[[Any], None]] = {
            Effect.NONE: lambda _: None,
            Effect.FORWARD: self._forward,
            Effect.BACKWARD: self._backward,
            Effect.PARTIAL_GRADIENT: self._reduce,
            Effect.GRADIENT: self._reduce,
            Effect.MEASURE_OWNED: self._measure,
            Effect.MEASURE_WHOLE: self._measure,
            Effect.NORM: self._sum_norms,
            Effect.OVERFLOW: self._share_overflow,
            Effect.PREPARE: lambda op: optimizer.prepare(op.tensors, *self.decided_gradient()),
            Effect.TENSOR_NORMS: optimizer.sum_tensor_norms,
            Effect.DIRECTION: optimizer.assemble,
            Effect.ORTHOGONALIZE: lambda op: optimizer.orthogonalize(op.tensors),
            Effect.RESULT: optimizer.return_results,
            Effect.UPDATE: lambda op: self.update(op.tensors),
            Effect.PARAMETER: self._share_parameters,
            Effect.CACHED_PARAMETER: self._restore_from_cache,
        }
        for event in events:
            if isinstance(event, Free):
                self._drop(event.drops)
            else:
                actions[event.effect](event)

    def end_step(self) -> None:
        if self.problem.job.precision.scales_loss:
            self.loss_scale = rules.next_loss_scale(self.loss_scale, self.overflow > 0)

    def decided_gradient(self) -> tuple[Values, Values]:
        """Each rank's gradient as it would clip it, and whether it would skip the step."""
        squares = self.summed_squares + self.squares.sum(axis=1)
        factor = rules.clip_factor(squares, self.problem.clip_norm) * self._to_mean()
        return self.settled * factor[:, None], self.overflow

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
        return np.asarray(1 / (self.loss_scale * len(self.data) * self.network.ranks))

    def _forward(self, work: Compute) -> None:
        places = self.network.places(work.tensors)
        self.read[:, places] = self.parameters[:, places]

    def _backward(self, work: Compute) -> None:
        places = self.network.places(work.gradients)
        data = self.data[self.micro_batch[places], :, places].T
        gradient = self.problem.gradient(data, self.read[:, places], self.parameters[:, places])
        self.local[:, places] += gradient * self.loss_scale[:, None]
        self.micro_batch[places] += 1

    def _reduce(self, collective: Collective) -> None:
        network, places = self.network, self.network.carried(collective)
        total = network.sum(self.local[:, places], collective.group)
        if collective.op == "reduce_scatter":
            total[~network.owned[:, places]] = np.nan
        elif collective.op == "reduce":
            total[np.arange(network.ranks) % collective.group.size != collective.root] = np.nan
        if collective.effect is Effect.GRADIENT:
            self.settled[:, places] += total
            total[:] = 0
        self.local[:, places] = total

    def _measure(self, work: Compute) -> None:
        places = self.network.places(work.tensors)
        seen = self.network.owned[:, places] | (work.effect is Effect.MEASURE_WHOLE)
        squares = np.where(seen, self.settled[:, places] * self._to_mean()[:, None], 0) ** 2
        self.squares[:, places] = squares
        if self.problem.job.precision.scales_loss:
            self.overflow = np.maximum(self.overflow, ~np.isfinite(squares).all(axis=1))

    def _sum_norms(self, collective: Collective) -> None:
        places = self.network.places(collective.tensors)
        own = self.squares[:, places].sum(axis=1)
        self.summed_squares += self.network.sum(own, collective.group)
        self.squares[:, places] = 0

    def _share_overflow(self, collective: Collective) -> None:
        self.overflow = self.network.sum(self.overflow, collective.group)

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
