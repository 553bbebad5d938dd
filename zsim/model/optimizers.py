"""Update rules: the state that each keeps, the tensors it applies to, and what it costs."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from zsim.hardware.devices import Device
from zsim.hardware.kernels import Elementwise, Gemm, Kernel, kernel_seconds
from zsim.model.precision import FP32, WIDTHS, Precision
from zsim.model.tensors import Tensor, Tensors

NEWTON_SCHULZ_STEPS = 5
_MUON_UPDATE_KERNELS = 4
"""Muon's loop launches these for each matrix: momentum, Nesterov's step, decay and the update."""
_ADAFACTOR_TRAFFIC, _ADAFACTOR_KERNELS = 114, 27
"""These were counted in Hugging Face's, a chain of fp32 operators on one tensor at a time."""


class UpdateRule(NamedTuple):
    """A rule names an optimizer's moments, and says how they are stored and used."""

    moments: tuple[str, ...]
    couples: Literal["norm", "matrix"] | None = None
    """If set, an element's update needs its tensor's norm, or the whole matrix."""
    storage: Literal["floats", "8 bits", "factors"] = "floats"
    """Moments stored as factors have one number for each row and each column of a matrix."""


_ADAM_MOMENTS = ("first moment", "second moment")

RULES = {
    "adamw": UpdateRule(_ADAM_MOMENTS),
    "adam": UpdateRule(_ADAM_MOMENTS),
    "adamw-8bit": UpdateRule(_ADAM_MOMENTS, storage="8 bits"),
    "adafactor": UpdateRule(("second moment",), storage="factors"),
    "sgd": UpdateRule(()),
    "sgd-momentum": UpdateRule(("momentum",)),
    "lamb": UpdateRule(_ADAM_MOMENTS, couples="norm"),
    "muon": UpdateRule(("momentum",), couples="matrix"),
}


@dataclass(frozen=True, eq=False)
class ParameterGroup:
    """The tensors of a group share one optimizer and its hyperparameters."""

    name: str
    tensors: Tensors
    """They are in module order, and include the frozen ones."""
    optimizer: str
    lr: float
    weight_decay: float
    betas: tuple[float, float]
    eps: float
    momentum: float
    paged: bool = False

    @property
    def rule(self) -> UpdateRule:
        """Return the optimizer's update rule."""
        return RULES[self.optimizer]

    @property
    def trainable(self) -> Tensors:
        """Return the tensors that are updated."""
        return tuple(t for t in self.tensors if t.trainable)

    def moment_width(self, precision: Precision) -> int:
        """Return one moment's bytes per element of a large matrix, without scales or factors."""
        floats = FP32 if self.paged else precision.moment_bytes
        return {"floats": floats, "8 bits": 1, "factors": 0}[self.rule.storage]


def update_cost(
    group: ParameterGroup, implementation: str, precision: Precision, device: Device
) -> tuple[int, float]:
    """Return the bytes of memory traffic per element, and the seconds of launches per tensor."""
    if group.rule.storage == "factors":
        return _ADAFACTOR_TRAFFIC, _ADAFACTOR_KERNELS * device.launch_seconds
    moments = len(group.rule.moments) * group.moment_width(precision)
    state = precision.parameter_bytes + precision.master_bytes + moments
    touched = precision.gradient_bytes + 2 * state
    if group.paged or group.rule.storage == "8 bits":  # bitsandbytes: a kernel for each tensor.
        return touched, device.launch_seconds
    passes = 1 if implementation == "fused" else 3
    launches = 8 if implementation == "for-loop" else 0.1
    return touched * passes, launches * device.launch_seconds


def orthogonalization_seconds(tensor: Tensor, device: Device) -> float:
    """Return the time of Muon's Newton-Schulz iterations on a matrix, or on a stack of them."""
    short, long = sorted(tensor.shape[-2:])
    return _iterations_seconds(short, long, math.prod(tensor.shape[:-2]), device)


@lru_cache(maxsize=256)
def _iterations_seconds(short: int, long: int, stacked: int, device: Device) -> float:
    """Each iteration is A = X X', B = b A + c A A and X = a X + B X, in bf16.

    On a small matrix the kernels leave processors idle, and wait for the CPU to launch them.
    """
    square, whole = (WIDTHS["bf16"] * stacked * short * side for side in (short, long))
    iteration: list[Kernel] = [
        Gemm(short, short, long, "bf16", stacked),
        Gemm(short, short, short, "bf16", stacked),
        Elementwise(3 * square),
        Gemm(short, long, short, "bf16", stacked),
        Elementwise(3 * whole),
    ]
    normalization = [Elementwise(passes * whole) for passes in (3, 1, 2)]  # Cast, norm, divide.
    kernels = [*normalization, *iteration * NEWTON_SCHULZ_STEPS]
    busy = sum(kernel_seconds(kernel, device) for kernel in kernels)
    return max(busy, (len(kernels) + _MUON_UPDATE_KERNELS) * device.dispatch_seconds)
