"""The update rules are computed in float64, as torch.optim defines them."""

import math

import numpy as np
from numpy.typing import NDArray

from zsim.model.optimizers import NEWTON_SCHULZ_STEPS, ParameterGroup

Values = NDArray[np.float64]
Mask = NDArray[np.bool_]
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_SMALLEST_NORM = 1e-7
_CLIP_EPSILON = 1e-6
_SMALLEST_SQUARE, _FORGETTING = 1e-30, -0.8


def direction(
    group: ParameterGroup, weights: Values, gradient: Values, moments: Values, step: Values
) -> tuple[Values, Values]:
    """Return what a rule subtracts per unit of learning rate, and the new moments.

    `moments` has two rows, whatever the rule uses, and `step` counts from 1.
    """
    first, second = moments
    if group.optimizer in ("sgd", "sgd-momentum", "adam"):
        gradient = gradient + group.weight_decay * weights
    if group.optimizer == "sgd":
        return gradient, moments
    if group.optimizer == "sgd-momentum":
        first = group.momentum * first + gradient
        return first, np.stack([first, second])
    if group.optimizer == "muon":
        first = group.momentum * first + (1 - group.momentum) * gradient
        return group.momentum * first + (1 - group.momentum) * gradient, np.stack([first, second])
    beta1, beta2 = group.betas
    first = beta1 * first + (1 - beta1) * gradient
    second = beta2 * second + (1 - beta2) * gradient**2
    change = first / (1 - beta1**step) / (np.sqrt(second / (1 - beta2**step)) + group.eps)
    decay = 0.0 if group.optimizer == "adam" else group.weight_decay
    return change + decay * weights, np.stack([first, second])


def adafactor(
    group: ParameterGroup,
    weights: Values,
    gradient: Values,
    moments: Values,
    step: Values,
    shape: tuple[int, ...],
) -> tuple[Values, Values]:
    """Return the same as `direction` for one tensor, with Hugging Face Trainer's Adafactor.

    A matrix's `moments` repeat, for each element, its row's factor and its column's.
    """
    flat, axes = moments.shape, len(shape)
    gradient, new = (
        np.broadcast_to(v, flat[1:]).reshape(*flat[1:-1], *shape)
        for v in (gradient, step**_FORGETTING)
    )
    squares, moments = gradient**2 + _SMALLEST_SQUARE, moments.reshape(*flat[:-1], *shape)
    if axes < 2:
        rows, columns = moments[0], (1 - new) * moments[1] + new * squares
        estimate = columns
    else:
        rows = (1 - new) * moments[0] + new * squares.mean(axis=-1, keepdims=True)
        columns = (1 - new) * moments[1] + new * squares.mean(axis=-2, keepdims=True)
        estimate = rows / rows.mean(axis=-2, keepdims=True) * columns
    change = gradient / np.sqrt(estimate)
    size = np.sqrt((change**2).mean(axis=tuple(range(-axes, 0)), keepdims=True))
    change = (change / np.maximum(size, 1)).reshape(flat[1:]) + group.weight_decay * weights
    return change, np.stack([rows, columns]).reshape(flat)


def trust_ratio(weight_squares: Values, direction_squares: Values) -> Values:
    """Return LAMB's factor for one tensor, from two sums of squares."""
    usable = (weight_squares > 0) & (direction_squares > 0)
    return np.sqrt(np.where(usable, weight_squares, 1) / np.where(usable, direction_squares, 1))


def orthogonalized(matrices: Values) -> Values:
    """Return Muon's Newton-Schulz iteration of each matrix, with its rate adjustment."""
    rows, columns = matrices.shape[-2:]
    x = matrices.mT if rows > columns else matrices
    x = x / np.maximum(np.sqrt((x**2).sum(axis=(-2, -1), keepdims=True)), _SMALLEST_NORM)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    result: Values = x.mT if rows > columns else x
    return result * math.sqrt(max(1, rows / max(columns, 1)))


def clip_factor(squares: Values, limit: float | None) -> Values:
    """Return the factor that clips a gradient of this squared norm to `limit`."""
    if limit is None:
        return np.ones_like(squares)
    return np.minimum(1.0, limit / (np.sqrt(squares) + _CLIP_EPSILON))


def rate_factor(step: Values) -> Values:
    """Return the learning rate's factor: two steps of warm-up, then an inverse square root."""
    return np.minimum(step / 2, np.sqrt(2 / np.maximum(step, 1)))


def next_loss_scale(scale: Values, overflowed: Mask) -> Values:
    """Return the scale halved after an overflow, or else doubled, so that it always moves."""
    return np.where(overflowed, scale / 2, scale * 2)
