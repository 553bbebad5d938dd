"""Update rules: the state that each keeps, and the groups of tensors it is applied to."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from zsim.model.tensors import Tensor, Tensors

NEWTON_SCHULZ_STEPS = 5


class Rule(NamedTuple):
    moments: tuple[str, ...]
    couples: Literal["norm", "matrix"] | None = None
    """What an element's update needs from the rest of its tensor."""


_ADAM_MOMENTS = ("first moment", "second moment")

RULES = {
    "adamw": Rule(_ADAM_MOMENTS),
    "adam": Rule(_ADAM_MOMENTS),
    "sgd": Rule(()),
    "sgd-momentum": Rule(("momentum",)),
    "lamb": Rule(_ADAM_MOMENTS, couples="norm"),
    "muon": Rule(("momentum",), couples="matrix"),
}


@dataclass(frozen=True, eq=False)
class ParameterGroup:
    name: str
    tensors: Tensors
    """In module order, frozen ones included."""
    optimizer: str
    lr: float
    weight_decay: float
    betas: tuple[float, float]
    eps: float
    momentum: float

    @property
    def rule(self) -> Rule:
        return RULES[self.optimizer]

    @property
    def trainable(self) -> Tensors:
        return tuple(t for t in self.tensors if t.trainable)


def orthogonalization_flops(tensor: Tensor) -> int:
    """Muon's Newton-Schulz iterations. Leading dimensions are a stack of matrices."""
    short, long = sorted(tensor.shape[-2:])
    stacked = math.prod(tensor.shape[:-2])
    return stacked * NEWTON_SCHULZ_STEPS * (4 * long * short**2 + 2 * short**3)
