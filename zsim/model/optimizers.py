"""Update rules: the state that each keeps, and the groups of tensors it is applied to."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from zsim.model.precision import FP32, Precision
from zsim.model.tensors import Tensor, Tensors

NEWTON_SCHULZ_STEPS = 5


class Rule(NamedTuple):
    moments: tuple[str, ...]
    couples: Literal["norm", "matrix"] | None = None
    """What an element's update needs from the rest of its tensor."""
    storage: Literal["floats", "8 bits", "factors"] = "floats"
    """Of the moments. Factors are one number for each row and each column of a matrix."""


_ADAM_MOMENTS = ("first moment", "second moment")

RULES = {
    "adamw": Rule(_ADAM_MOMENTS),
    "adam": Rule(_ADAM_MOMENTS),
    "adamw-8bit": Rule(_ADAM_MOMENTS, storage="8 bits"),
    "adafactor": Rule(("second moment",), storage="factors"),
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
    paged: bool = False

    @property
    def rule(self) -> Rule:
        return RULES[self.optimizer]

    @property
    def trainable(self) -> Tensors:
        return tuple(t for t in self.tensors if t.trainable)

    def moment_width(self, precision: Precision) -> int:
        """Bytes per element of one moment of a large matrix, but for scales and factors."""
        floats = FP32 if self.paged else precision.moment_bytes
        return {"floats": floats, "8 bits": 1, "factors": 0}[self.rule.storage]


def orthogonalization_flops(tensor: Tensor) -> int:
    """Muon's Newton-Schulz iterations. Leading dimensions are a stack of matrices."""
    short, long = sorted(tensor.shape[-2:])
    stacked = math.prod(tensor.shape[:-2])
    return stacked * NEWTON_SCHULZ_STEPS * (4 * long * short**2 + 2 * short**3)
