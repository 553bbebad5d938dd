"""Both runs solve this toy training problem, and the unsharded run gives the right answer."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zsim.job.job import Job
from zsim.model.local import local_model
from zsim.model.optimizers import ParameterGroup
from zsim.model.tensors import Tensor, Tensors
from zsim.model.workload import Split
from zsim.verification import update_rules
from zsim.verification.update_rules import Values

Indices = NDArray[np.intp]
FIRST_LOSS_SCALE = 1024.0
OVERFLOW_STEPS = (3, 8)
_TYPICAL_NORM = 4.0
"""One rank's gradient is this many times the clipping limit, so most steps are clipped."""


class FlatTensors:
    """This lays tensors end to end. `indices(tensors)` returns their elements' indices."""

    def __init__(self, tensors: Tensors) -> None:
        *starts, self.size = accumulate((t.elements for t in tensors), initial=0)
        self.spans = {t: slice(s, s + t.elements) for t, s in zip(tensors, starts, strict=True)}
        self.indices = cache(self._indices)

    def tensor_at(self, index: int) -> Tensor:
        """Return the tensor that has the element at this index."""
        return next(tensor for tensor, span in self.spans.items() if index < span.stop)

    def _indices(self, tensors: Iterable[Tensor]) -> Indices:
        spans = (self.spans[tensor] for tensor in dict.fromkeys(tensors))
        return np.concatenate([np.arange(0), *(np.arange(s.start, s.stop) for s in spans)])


class ToyBatch(NamedTuple):
    """A step's data is indexed by micro-batch, then by each rank's share of the tokens."""

    inputs: Values
    data: Values
    """This has a value for each element of the model."""


class ToyProblem(FlatTensors):
    """This toy model has the job's whole tensors, and one number for an activation.

    Each segment adds the sum of its weights to that number. Backward hands a number back the same
    way, and a weight's gradient depends on both as they pass its segment.
    """

    def __init__(
        self,
        job: Job,
        rate_step: float = 0.0,
        blocks: Mapping[str, tuple[int, ...]] | None = None,
        overflowing: str | None = None,
    ) -> None:
        """Raise each group's rate by `rate_step` over the last's, so that a mix-up shows.

        `blocks` has the shapes in which Muon takes some matrices, if not whole. Under fp16 the last
        element of `overflowing`, or of all, is sometimes infinite.
        """
        self.job, self.blocks = job, blocks or {}
        unsplit = replace(job.workload, split=Split(style=job.workload.split.style))
        self.model = local_model(job.whole.model, unsplit)
        super().__init__(self.model.tensors)
        self.named = {tensor.name: span for tensor, span in self.spans.items()}
        groups = job.settings.optimizer.build(self.model)
        self._rates = {group.name: 1 + i * rate_step for i, group in enumerate(groups)}
        self.groups = self.with_rates(groups)
        self.trainable = self.indices(self.model.trainable)
        self._overflow = self.named[overflowing].stop - 1 if overflowing else self.trainable[-1]
        self.start = np.random.default_rng(job.cluster.seed).normal(size=self.size)
        self.clip_norm = job.settings.optimizer.clip_norm
        self._spread = (self.clip_norm or 1.0) * _TYPICAL_NORM / math.sqrt(len(self.trainable))

    def fresh_state(self) -> Values:
        """Return the first weights, with rows of zeros for two moments and the step counter."""
        return np.vstack([self.start, np.zeros((3, self.size))])

    def with_rates(self, groups: Iterable[ParameterGroup]) -> tuple[ParameterGroup, ...]:
        """Return the parameter groups with their distinct learning rates."""
        return tuple(replace(g, lr=g.lr * self._rates.get(g.name, 1)) for g in groups)

    def batch(self, step: int, shares: int) -> ToyBatch:
        """Return a step's seeded random data."""
        shape = (self.job.pipeline.micro_batches, shares, self.size)
        random = np.random.default_rng([self.job.cluster.seed, step])
        batch = ToyBatch(random.uniform(-2, 2, shape[:2]), random.uniform(-2, 2, shape))
        if self.job.precision.scales_loss and step in OVERFLOW_STEPS:
            batch.data[0, -1, self._overflow] = np.inf
        return batch

    def forward(self, activation: Values, sum_of_weights: Values) -> Values:
        """Return a segment's output."""
        return activation + sum_of_weights / math.sqrt(self.size)

    def loss_gradient(self, activation: Values) -> Values:
        """Return the loss's gradient with respect to the model's output."""
        return np.cos(activation)

    def backward(self, activation: Values, arriving: Values) -> tuple[Values, Values]:
        """Return the gradient of a segment's input, and the signal for its weights' gradients."""
        onward = arriving + np.cos(activation) / len(self.model.segments)
        return onward, np.sin(activation) * arriving

    def gradient(
        self, data: Values, in_forward: Values, in_backward: Values, uses: Values, signal: Values
    ) -> Values:
        """Return the weights' gradient. It uses what each pass read, so a stale copy shows.

        `signal` is summed over an element's `uses`. The result is linear in `data` and `signal`, so
        their means over some shares give those shares' mean gradient.
        """
        each_use = data + 0.3 * in_forward * (1 + data / 4) + 0.2 * in_backward
        return self._spread * (uses * each_use + 0.5 * signal)

    def compute_copy(self, master: Values) -> Values:
        """Return the parameters that forward reads, rounded if they have a master copy."""
        precision = self.job.precision
        if not precision.master or precision.parameter == "fp32":
            return master
        fraction, exponent = np.frexp(master)
        digits = 2.0 ** (8 if precision.parameter == "bf16" else 11)
        return np.asarray(np.ldexp(np.round(fraction * digits) / digits, exponent))


class UnshardedRun:
    """This trains the whole model on one rank, and knows no ownership map and no program."""

    def __init__(self, problem: ToyProblem) -> None:
        self.problem = problem
        self.master = problem.start.copy()
        self.moments = np.zeros((2, problem.size))
        self.steps = np.zeros(())
        self.loss_scale = np.array(FIRST_LOSS_SCALE)

    @property
    def parameters(self) -> Values:
        """Return the parameters that forward reads."""
        return self.problem.compute_copy(self.master)

    def train(self, batch: ToyBatch) -> None:
        """Run one step on this batch."""
        problem, parameters = self.problem, self.parameters
        segments = [problem.indices(segment.tensors) for segment in problem.model.segments]
        activations = [batch.inputs]
        for indices in segments:
            activations.append(problem.forward(activations[-1], parameters[indices].sum()))
        grad = problem.loss_gradient(activations.pop())
        uses, signal = np.zeros((2, problem.size))
        for indices in reversed(segments):
            grad, own = problem.backward(activations.pop(), grad)
            uses[indices] += 1
            signal[indices] += own.mean()
        data = batch.data.mean(axis=(0, 1))
        self.update(problem.gradient(data, parameters, parameters, uses, signal))

    def update(self, gradient: Values) -> None:
        """Clip the gradient and update the weights, or skip the step if it overflowed."""
        problem = self.problem
        squares = (gradient[problem.trainable] ** 2).sum()
        if problem.job.precision.scales_loss:
            self.loss_scale = update_rules.next_loss_scale(self.loss_scale, ~np.isfinite(squares))
            if not np.isfinite(squares):
                return
        self.steps = self.steps + 1
        gradient = gradient * update_rules.clip_factor(squares, problem.clip_norm)
        for group in problem.groups:
            for tensor in group.trainable:
                self._update_tensor(group, tensor, gradient[problem.spans[tensor]])

    def _update_tensor(self, group: ParameterGroup, tensor: Tensor, gradient: Values) -> None:
        span = self.problem.spans[tensor]
        weights = self.master[span]
        given = group, weights, gradient, self.moments[:, span], self.steps
        if group.rule.storage == "factors":
            change, self.moments[:, span] = update_rules.adafactor(*given, tensor.shape)
        else:
            change, self.moments[:, span] = update_rules.direction(*given)
        if group.rule.couples == "norm":
            change = change * update_rules.trust_ratio((weights**2).sum(), (change**2).sum())
        elif group.rule.couples == "matrix":
            block = self.problem.blocks.get(tensor.name, tensor.shape)
            change = _orthogonalized_blocks(change.reshape(tensor.shape), *block[-2:]).ravel()
            change = change + group.weight_decay * weights
        self.master[span] = weights - group.lr * update_rules.rate_factor(self.steps) * change


def _orthogonalized_blocks(matrices: Values, rows: int, columns: int) -> Values:
    """Orthogonalize each block of that many rows and columns by itself."""
    *stack, height, width = matrices.shape
    if (rows, columns) == (height, width):
        return update_rules.orthogonalized(matrices)
    blocks = matrices.reshape(*stack, height // rows, rows, width // columns, columns)
    return update_rules.orthogonalized(blocks.swapaxes(-2, -3)).swapaxes(-2, -3)
