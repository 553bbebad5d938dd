"""The dtypes that each kind of state is stored in, quantized weights included."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Self, TypeVar, overload

from pydantic import BeforeValidator

from zsim.io.schema import Section, choose
from zsim.model.tensors import COMPUTE_DTYPE, Tensor, Tensors, elements_of

WIDTHS = {"fp32": 4, "bf16": 2, "fp16": 2}
FP32 = WIDTHS["fp32"]
Amount = TypeVar("Amount")
"""An amount is a number, or a vector of them over ranks."""
_DTYPE_ALIASES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}

PRECISIONS: dict[str, dict[str, str]] = {
    "bf16-master": {"parameter": "bf16", "gradient": "bf16", "master": "fp32"},
    "fp16-master": {"parameter": "fp16", "gradient": "fp16", "master": "fp32"},
    "bf16-autocast": {"parameter": "fp32", "gradient": "fp32", "autocast": "bf16"},
    "fp16-autocast": {"parameter": "fp32", "gradient": "fp32", "autocast": "fp16"},
    "bf16-true": {"parameter": "bf16", "gradient": "bf16", "moments": "bf16"},
    "fp32": {"parameter": "fp32", "gradient": "fp32"},
}
NF4, NF4_DOUBLE, INT8 = "nf4", "nf4 with quantized scales", "int8"
PACKED_WIDTHS = {NF4: 0.5, NF4_DOUBLE: 0.5, INT8: 1.0}
"""These are the bytes per element without the scales, which no framework shards."""

_BLOCK, _BLOCK_OF_SCALES = 64, 256
_SCALE = 4
_CODE_BOOK, _CODE_BOOK_OF_SCALES = 16 * _SCALE, 256 * _SCALE


def _spelling(value: object) -> str:
    text = str(value).lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(text, text)


Dtype = Annotated[str, BeforeValidator(lambda value: choose(_spelling(value), WIDTHS, "dtype"))]

FrozenDtype = Annotated[
    str, BeforeValidator(lambda value: choose(_spelling(value), (*WIDTHS, INT8, NF4), "dtype"))
]


class Precision(Section):
    """A precision gives the dtypes of parameters, gradients and optimizer state."""

    parameter: Dtype
    """The copy that forward and backward read."""
    gradient: Dtype
    """Gradients as they are accumulated and sent."""
    master: Dtype | None = None
    """The optimizer's own copy of the parameters, if it keeps one."""
    moments: Dtype = "fp32"
    """Each of the optimizer's moments."""
    autocast: Dtype | None = None
    """The dtype that matrices are cast to for each product."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        if isinstance(value, dict) and str(value.get("master")).lower() == "none":
            return value | {"master": None}
        if not isinstance(value, str):
            return value
        if (name := _spelling(value)) in ("bf16", "fp16"):
            choices = " or ".join(preset for preset in PRECISIONS if preset.startswith(name))
            raise ValueError(
                f"{value!r} does not say whether there is a master copy; write {choices}"
            )
        return PRECISIONS[choose(name, PRECISIONS, "precision")]

    @classmethod
    def with_master(cls, dtype: str) -> Self:
        """Return the precision that computes in `dtype`, with an fp32 master if it needs one."""
        return cls.model_validate(dtype if dtype == "fp32" else f"{dtype}-master")

    @property
    def name(self) -> str:
        """Return the preset's name, or else a list of the dtypes."""
        named = (name for name, fields in PRECISIONS.items() if self == Precision(**fields))
        return next(named, ", ".join(f"{field} {dtype}" for field, dtype in self if dtype))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Precision) and dict(self) == dict(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __str__(self) -> str:
        return self.name

    @property
    def compute(self) -> str:
        """Return the dtype that GEMMs run in."""
        return self.autocast or self.parameter

    def dtype_of(self, tensor: Tensor) -> str:
        """Return the dtype in which forward finds `tensor`."""
        return self.compute if tensor.dtype == COMPUTE_DTYPE else tensor.dtype or self.parameter

    def width_of(self, tensor: Tensor) -> float:
        """Return the bytes per element of `tensor` as forward finds it."""
        dtype = self.dtype_of(tensor)
        return WIDTHS.get(dtype) or PACKED_WIDTHS[dtype]

    @overload
    def weight_bytes(self, tensors: Iterable[Tensor]) -> int: ...

    @overload
    def weight_bytes(
        self, tensors: Iterable[Tensor], count: Callable[[Tensors], Amount]
    ) -> Amount: ...

    def weight_bytes(self, tensors: Iterable[Tensor], count: Any = elements_of) -> Any:
        """Return the bytes of `tensors` in forward, or of the elements that `count` gives."""
        return sized(tensors, self.width_of, count)

    def for_trained(self, dtype: str | None) -> "Precision":
        """Return the precision of trained tensors with a `dtype` of their own, such as adapters.

        PyTorch keeps their gradients and moments in it too. GEMMs run as for the rest.
        """
        if dtype is None or dtype == self.parameter:
            return self
        master = None if dtype == "fp32" else self.master
        moments = self.moments if master else dtype
        return Precision(
            parameter=dtype, gradient=dtype, master=master, moments=moments, autocast=self.compute
        )

    @property
    def is_mixed_or_fp32(self) -> bool:
        """Return whether parameters are fp32 or have a master copy, and autocast is off."""
        return not self.autocast and (self.parameter == "fp32" or bool(self.master))

    @property
    def scales_loss(self) -> bool:
        """Return whether the loss is scaled, which needs an overflow check before each update."""
        return self.compute == "fp16"

    @property
    def parameter_bytes(self) -> int:
        """Return the bytes per element of a parameter."""
        return WIDTHS[self.parameter]

    @property
    def gradient_bytes(self) -> int:
        """Return the bytes per element of a gradient."""
        return WIDTHS[self.gradient]

    @property
    def master_bytes(self) -> int:
        """Return the bytes per element of the master copy, or 0 without one."""
        return WIDTHS[self.master] if self.master else 0

    @property
    def moment_bytes(self) -> int:
        """Return the bytes per element of one moment."""
        return WIDTHS[self.moments]


def sized(
    tensors: Iterable[Tensor], width: Callable[[Tensor], float], count: Callable[[Tensors], Amount]
) -> Amount:
    """Return the bytes of the elements that `count` gives, at a `width` that may be half a byte."""
    alike = defaultdict(list)
    for tensor in tensors:
        alike[tensor.dtype, tensor.trainable].append(tensor)
    counter: Any = count
    sizes = (-(-counter(tuple(some)) * round(8 * width(some[0])) // 8) for some in alike.values())
    total: Amount = sum(sizes) if alike else count(())  # type: ignore[assignment]
    return total


def width_beside(tensor: Tensor, width: int) -> int:
    """Return the `width` of a gradient or a moment, or fp32's if `tensor` is stored in that."""
    return FP32 if tensor.dtype == "fp32" else width


def bytes_beside(tensors: Iterable[Tensor], width: int, count: Any = elements_of) -> Any:
    """Return the bytes of the gradients or moments of `tensors`, or of what `count` gives."""
    return sized(tensors, lambda tensor: width_beside(tensor, width), count)


def scale_bytes(shape: tuple[int, ...], dtype: str | None) -> int:
    """Return the bytes that bitsandbytes keeps beside a packed matrix, or 0 for floats."""
    blocks = -(-math.prod(shape) // _BLOCK)
    if dtype == NF4:
        return blocks * _SCALE + _CODE_BOOK
    if dtype == NF4_DOUBLE:  # One byte for each scale, their own scales, and their mean.
        outer = -(-blocks // _BLOCK_OF_SCALES)
        return blocks + (outer + 1) * _SCALE + _CODE_BOOK + _CODE_BOOK_OF_SCALES
    return shape[0] * _SCALE if dtype == INT8 else 0
