"""Records forward as autograd would: each call, what it saves, and what its gradients cost."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from zsim.hardware.kernels import Elementwise, Gemm, Kernel
from zsim.model.precision import PACKED_WIDTHS, WIDTHS
from zsim.model.workload import Workload

Shape = tuple[int, ...]
ELEMENT_BYTES = WIDTHS | {"fp8": 1, "int8": 1, "bool": 1, "int32": 4, "int64": 8}
ELEMENT_BYTES |= {"int16": 2, "complex128": 16}
Axes = tuple[str, ...]


class LayerCollective(NamedTuple):
    """This is a collective inside a layer, over some `axes` of the mesh."""

    op: str
    bytes: int
    """This is the size of the full buffer."""
    axes: Axes
    name: str
    overlaps: Literal["next", "previous"] | None = None
    """It overlaps the next or previous GEMM or attention kernel. With None it blocks."""
    pieces: int = 0
    """If it feeds or is fed by that kernel, both are pipelined in so many pieces."""


DeviceOp = Kernel | LayerCollective
_IN_BACKWARD = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}


@dataclass(eq=False, slots=True)
class Value:
    """A value is a tensor on one rank, with a shape and a dtype but no data."""

    shape: Shape
    dtype: str
    needs_gradient: bool = False
    role: Literal["activation", "parameter", "weight copy"] = "activation"
    base: "Value | None" = None
    """If set, this value is a view of that one."""
    remade_by: "AutogradNode | None" = None
    """If set, backward runs that node again rather than keep this value."""
    gradient_dtype: str | None = None
    """If set, its gradient has this dtype in place of its own."""
    bytes: int = field(init=False)

    def __post_init__(self) -> None:
        width = ELEMENT_BYTES.get(self.dtype) or PACKED_WIDTHS[self.dtype]
        self.bytes = math.ceil(self.elements * width)

    @property
    def elements(self) -> int:
        """Return the number of elements."""
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """Return the size of the last dimension."""
        return self.shape[-1]

    @property
    def rows(self) -> int:
        """Return the product of all dimensions but the last."""
        return math.prod(self.shape[:-1])


class Gradient(NamedTuple):
    """This is one part of a node's backward. It runs if any value in `of` needs a gradient."""

    of: tuple[Value, ...]
    needs: tuple[Value, ...] = ()
    """Forward must save these values for it."""
    work: tuple[DeviceOp, ...] = ()
    scratch: int = 0
    in_place: Value | bool = False
    """If set, it takes no memory: True passes on the output's gradient, a Value is overwritten."""


@dataclass(eq=False, slots=True)
class AutogradNode:
    """A node is one call in forward, with the `gradients` that backward runs for it."""

    name: str
    kind: str
    module: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    work: tuple[DeviceOp, ...]
    gradients: tuple[Gradient, ...]
    scratch: int = 0
    checkpoint: str | None = None
    """If set, it lies in this activation checkpoint, which backward runs again."""
    kept: bool = False
    """If true, its outputs are saved, so that it need not run again."""


class Tape:
    """A tape records what operators run, each node under the current `module` and `checkpoint`."""

    def __init__(self, parameters: Mapping[str, Value], workload: Workload) -> None:
        self.parameters = parameters
        self.follow(workload)
        self.nodes: list[AutogradNode] = []
        self.module = ""
        self.checkpoint: str | None = None
        self.cached: list[Value] = []
        """These values live until forward ends, whoever reads them."""
        self.logits = 0
        """The loss is given this many elements."""

    def follow(self, workload: Workload) -> None:
        """Let the operators from here on see this workload."""
        self.workload, self.split, self.dims = workload, workload.split, workload.split.dims

    def record(
        self,
        name: str,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        work: Sequence[DeviceOp] = (),
        gradients: Sequence[Gradient] = (),
        *,
        kind: str = "pointwise",
        scratch: int = 0,
        kept: bool = False,
    ) -> Value:
        """Add a node, and return its first output. The others get a gradient only if views."""
        if self.workload.evaluates:
            gradients = ()
        if any(value.needs_gradient for gradient in gradients for value in gradient.of):
            for output in outputs:
                if output is outputs[0] or output.base or kind == "split":
                    output.needs_gradient = True
        parts = tuple(inputs), tuple(outputs), tuple(work), tuple(gradients)
        node = AutogradNode(name, kind, self.module, *parts, scratch, self.checkpoint, kept)
        self.nodes.append(node)
        return outputs[0]

    def source(self, name: str, shape: Shape, dtype: str) -> Value:
        """Record a value that depends on no other, such as the token ids."""
        return self.record(name, (), (Value(shape, dtype),), kind="input")

    def view(self, value: Value, shape: Shape, held: Sequence[Value] = ()) -> Value:
        """Record a reshape, which takes no memory and runs no kernel. `held` lives until then."""
        view = Value(shape, value.dtype, role=_derived_role(value), base=value.base or value)
        gradient = Gradient((value,), in_place=True)
        return self.record("view", (value, *held), (view,), (), (gradient,), kind="view")

    def cast(self, value: Value, dtype: str | None) -> Value:
        """Record a copy in `dtype`. Return `value` itself if that is None or its own."""
        if dtype in (None, value.dtype):
            return value
        copy = Value(value.shape, dtype or value.dtype, role=_derived_role(value))
        kernel = (Elementwise(value.bytes + copy.bytes),)
        return self.record("cast", (value,), (copy,), kernel, (Gradient((value,), (), kernel),))

    def autocast(self, value: Value, dtype: str | None) -> Value:
        """Record a cast for a GEMM. Those of trained weights are cached until forward ends."""
        copy = self.cast(value, dtype)
        if copy is not value and value.role == "parameter" and value.needs_gradient:
            self.cached.append(copy)
        return copy

    def pointwise(
        self,
        name: str,
        value: Value,
        saves: Literal["input", "output"] | None = None,
        shape: Shape | None = None,
        kind: str = "pointwise",
    ) -> Value:
        """Record a function of one value, or with a `shape` a reduction or a copy of it."""
        output = Value(shape or value.shape, value.dtype)
        needs = {"input": (value,), "output": (output,), None: ()}[saves]
        moved = value.bytes + output.bytes
        gradient = Gradient((value,), needs, (Elementwise(moved + bytes_of(needs)),))
        return self.record(name, (value,), (output,), (Elementwise(moved),), (gradient,), kind=kind)

    def add(self, left: Value, right: Value, name: str = "add") -> Value:
        """Record a broadcast sum, which saves nothing."""
        output = _broadcast(left, right)
        gradients = [
            Gradient((side,), in_place=True)
            if side.bytes == output.bytes
            else Gradient((side,), (), (Elementwise(side.bytes + output.bytes),))
            for side in (left, right)
        ]
        kernel = Elementwise(bytes_of((left, right, output)))
        return self.record(name, (left, right), (output,), (kernel,), gradients)

    def multiply(self, left: Value, right: Value) -> Value:
        """Record a broadcast product, which saves each side for the other's gradient."""
        output = _broadcast(left, right)

        def gradient(side: Value, other: Value) -> Gradient:
            kernel = Elementwise(2 * output.bytes + other.bytes)
            if side.elements == output.elements:
                return Gradient((side,), (other,), (kernel,))
            return Gradient((side,), (other,), (kernel, Elementwise(output.bytes)), output.bytes)

        kernel = Elementwise(bytes_of((left, right, output)))
        gradients = gradient(left, right), gradient(right, left)
        return self.record("multiply", (left, right), (output,), (kernel,), gradients)

    def dropout(self, value: Value) -> Value:
        """Record dropout, which saves its mask."""
        if self.workload.evaluates:
            return value
        output, mask = Value(value.shape, value.dtype), Value(value.shape, "bool")
        kernel = (Elementwise(2 * value.bytes + mask.bytes),)
        gradient = Gradient((value,), (mask,), kernel)
        return self.record("dropout", (value,), (output, mask), kernel, (gradient,))

    def matmul(
        self,
        name: str,
        left: Value,
        right: Value,
        kernel: Gemm,
        bias: Value | None = None,
        *,
        kind: str = "matmul",
        kept: bool = False,
    ) -> Value:
        """Record `left` times `right`. Each is saved only for the other's gradient."""
        output = Value((kernel.batch * kernel.rows, kernel.columns), left.dtype)
        for_left, for_right = backward_gemms(kernel)
        gradients = [Gradient((left,), (right,), (for_left,))]
        gradients += [Gradient((right,), (left,), (for_right,)), *bias_gradient(bias, output)]
        inputs = (left, right, bias) if bias else (left, right)
        return self.record(name, inputs, (output,), (kernel,), gradients, kind=kind, kept=kept)

    def communicate(
        self,
        value: Value,
        shape: Shape,
        forward: LayerCollective | None,
        backward: LayerCollective | None,
        kept: bool = False,
    ) -> Value:
        """Move `value` between ranks. One that keeps its shape without a transfer is a view."""
        same = shape == value.shape
        in_place = same and (forward is None or forward.op == "all_reduce")
        output = Value(shape, value.dtype, base=(value.base or value) if in_place else None)
        output.gradient_dtype = value.gradient_dtype
        passes_on = same and (backward is None or backward.op == "all_reduce")
        gradient = Gradient((value,), (), (backward,) if backward else (), in_place=passes_on)
        name, work = (forward.op, (forward,)) if forward else ("local part", ())
        return self.record(name, (value,), (output,), work, (gradient,), kind="exchange", kept=kept)

    def collective(
        self, op: str, value: Value, rows: int, size: int, axes: Axes, name: str
    ) -> Value:
        """Record a collective of `size` bytes that leaves `rows`, and its reverse in backward."""
        forward = LayerCollective(op, size, axes, name)
        backward = forward._replace(op=_IN_BACKWARD.get(op, op))
        return self.communicate(value, (rows, value.width), forward, backward)


def elementwise(*sizes: int) -> tuple[Elementwise, ...]:
    """Return a chain of elementwise kernels that read and write these numbers of bytes."""
    return tuple(map(Elementwise, sizes))


def backward_gemms(gemm: Gemm) -> tuple[Gemm, Gemm]:
    """Return the GEMMs that make the gradients of the left operand and of the right."""
    for_left = gemm._replace(columns=gemm.inner, inner=gemm.columns)
    return for_left, gemm._replace(rows=gemm.inner, inner=gemm.rows)


def bias_gradient(bias: Value | None, output: Value) -> list[Gradient]:
    """Return the sum over the output's gradient that a bias needs, if there is one."""
    return [Gradient((bias,), (), elementwise(output.bytes))] if bias else []


def bytes_of(values: Sequence[Value]) -> int:
    """Return the total size of the values."""
    return sum(value.bytes for value in values)


def _derived_role(value: Value) -> Literal["activation", "weight copy"]:
    return "activation" if value.role == "activation" else "weight copy"


def _broadcast(left: Value, right: Value) -> Value:
    larger = left if left.elements >= right.elements else right
    return Value(larger.shape, left.dtype if left.dtype == right.dtype else "fp32")
