"""One optimizer over the whole model, on one rank. It knows no map and no program."""

import numpy as np

from zsim.model.optimizers import ParameterGroup
from zsim.model.tensors import Tensor
from zsim.verification import rules
from zsim.verification.problem import FIRST_LOSS_SCALE, Problem, StepData
from zsim.verification.rules import Values


class Reference:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.master = problem.start.copy()
        self.moments = np.zeros((2, problem.size))
        self.steps = np.zeros(())
        self.loss_scale = np.array(FIRST_LOSS_SCALE)

    @property
    def parameters(self) -> Values:
        return self.problem.compute_copy(self.master)

    def train(self, batch: StepData) -> None:
        problem, parameters = self.problem, self.parameters
        segments = [problem.places(segment.tensors) for segment in problem.model.segments]
        activations = [batch.inputs]
        for places in segments:
            activations.append(problem.forward(activations[-1], parameters[places].sum()))
        flowing = problem.loss_gradient(activations.pop())
        uses, signal = np.zeros((2, problem.size))
        for places in reversed(segments):
            flowing, own = problem.backward(activations.pop(), flowing)
            uses[places] += 1
            signal[places] += own.mean()
        data = batch.data.mean(axis=(0, 1))
        self.update(problem.gradient(data, parameters, parameters, uses, signal))

    def update(self, gradient: Values) -> None:
        problem = self.problem
        squares = (gradient[problem.trainable] ** 2).sum()
        if problem.job.precision.scales_loss:
            self.loss_scale = rules.next_loss_scale(self.loss_scale, ~np.isfinite(squares))
            if not np.isfinite(squares):
                return
        self.steps = self.steps + 1
        gradient = gradient * rules.clip_factor(squares, problem.clip_norm)
        for group in problem.groups:
            for tensor in group.trainable:
                self._update_tensor(group, tensor, gradient[problem.spans[tensor]])

    def _update_tensor(self, group: ParameterGroup, tensor: Tensor, gradient: Values) -> None:
        span = self.problem.spans[tensor]
        weights = self.master[span]
        given = group, weights, gradient, self.moments[:, span], self.steps
        if group.rule.storage == "factors":
            change, self.moments[:, span] = rules.adafactor(*given, tensor.shape)
        else:
            change, self.moments[:, span] = rules.direction(*given)
        if group.rule.couples == "norm":
            change = change * rules.trust_ratio((weights**2).sum(), (change**2).sum())
        elif group.rule.couples == "matrix":
            block = self.problem.blocks.get(tensor.name, tensor.shape)
            change = _orthogonalized(change.reshape(tensor.shape), *block[-2:]).ravel()
            change = change + group.weight_decay * weights
        self.master[span] = weights - group.lr * rules.rate_factor(self.steps) * change


def _orthogonalized(matrices: Values, rows: int, columns: int) -> Values:
    """Each block of that many rows and columns by itself."""
    *stack, height, width = matrices.shape
    if (rows, columns) == (height, width):
        return rules.orthogonalized(matrices)
    blocks = matrices.reshape(*stack, height // rows, rows, width // columns, columns)
    return rules.orthogonalized(blocks.swapaxes(-2, -3)).swapaxes(-2, -3)
