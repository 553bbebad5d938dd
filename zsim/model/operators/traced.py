"""The operators that only a trace has. They carry their shapes, in terms of the micro-batch."""

import math
from dataclasses import dataclass
from typing import Literal

from zsim.hardware.kernels import Attention, Elementwise, Gemm
from zsim.model.operators.attention import CoreAttention
from zsim.model.operators.linear import Linear
from zsim.model.operators.operator import MatmulOperator, Operator
from zsim.model.operators.recurrences import solve
from zsim.model.tape import (
    ELEMENT_BYTES,
    Gradient,
    Shape,
    Tape,
    Value,
    backward_gemms,
    bias_gradient,
    bytes_of,
    elementwise,
)

Size = int | str
"""A size is a number, or so many for each sample of the micro-batch, as in `512b`."""
AS_PARAMETERS = "as parameters"
"""This dtype stands for whichever the scenario's parameters have."""


@dataclass(frozen=True)
class Output:
    """This describes one result of a traced operator."""

    shape: tuple[Size, ...]
    dtype: str = AS_PARAMETERS
    like: tuple[int, ...] = ()
    """If any are listed, it has the widest dtype of these inputs in place of `dtype`."""
    shares: int | None = None
    """If set, it is a view of this input."""

    def made(self, tape: Tape, inputs: tuple[Value, ...]) -> Value:
        """Return the value that this describes, given the operator's inputs."""
        dtypes = [inputs[place].dtype for place in self.like] or [_dtype(self.dtype, tape)]
        value = Value(_sized(self.shape, tape), max(dtypes, key=ELEMENT_BYTES.__getitem__))
        if self.shares is not None:
            shared = inputs[self.shares]
            value.base = shared.base or shared
            value.role = "activation" if shared.role == "activation" else "weight copy"
        return value


@dataclass(frozen=True)
class Derivative:
    """This says how backward makes the gradients `of` some inputs."""

    of: tuple[int, ...]
    saves: tuple[int, ...] = ()
    """These are indices into the inputs followed by the outputs."""
    kernels: int = 1
    """With none, it passes on the gradient of the output."""
    temporaries: int = 0
    """Each is as large as the largest of the values."""


@dataclass(frozen=True, kw_only=True)
class Parameter(Operator):
    """Hand one of the module's parameters to an operator that takes any value."""

    name: str

    def run(self, tape: Tape, *_: Value) -> Value:
        return self.parameter(tape, self.name)


@dataclass(frozen=True, kw_only=True)
class Buffer(Operator):
    """Produce a tensor that the model keeps between steps, and that is no activation."""

    result: Output

    def run(self, tape: Tape, *_: Value) -> Value:
        return self.result.made(tape, ())


@dataclass(frozen=True, kw_only=True)
class Cast(Operator):
    """Cast to `target`, or to the dtype of a second input. It is free where nothing changes."""

    target: str

    def run(self, tape: Tape, *inputs: Value) -> Value:
        return tape.cast(inputs[0], inputs[1].dtype if inputs[1:] else _dtype(self.target, tape))


@dataclass(frozen=True, kw_only=True)
class Generic(Operator):
    """Run any PyTorch operator whose time is that of reading and writing its values."""

    name: str
    results: tuple[Output, ...]
    derivatives: tuple[Derivative, ...] = ()
    also_differentiable: tuple[int, ...] = ()
    """These outputs get a gradient, as the first always does."""
    kind: Literal["pointwise", "view", "input"] = "pointwise"
    widens: bool = False
    """If true, autocast runs it in fp32."""

    def run(self, tape: Tape, *inputs: Value) -> tuple[Value, ...]:
        if self.widens and tape.workload.precision.autocast:
            half = tape.workload.precision.autocast
            inputs = tuple(tape.cast(v, "fp32") if v.dtype == half else v for v in inputs)
        outputs = tuple(result.made(tape, inputs) for result in self.results)
        values = (*inputs, *outputs)
        gradients = [_gradient(each, values, outputs[0]) for each in self.derivatives]
        work = (Elementwise(bytes_of(values)),) if self.kind == "pointwise" else ()
        tape.record(self.name, inputs, outputs, work, gradients, kind=self.kind)
        for place in self.also_differentiable:
            outputs[place].needs_gradient = outputs[0].needs_gradient
        return outputs


@dataclass(frozen=True, kw_only=True)
class TracedLinear(Linear):
    """Run a linear layer on an input of any shape, since a trace leaves out mere reshapes."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (source,) = inputs
        width = self.parameter(tape, "weight").shape[0 if self.transposed else 1]
        if source.shape[-1:] != (width,):
            source = tape.view(source, (source.elements // width, width))
        return super().run(tape, source)


@dataclass(frozen=True, kw_only=True)
class Matmul(MatmulOperator):
    """Multiply two values, and add a third if there is one."""

    sizes: tuple[Size, Size, Size, Size]
    """These are the batch, the rows, the columns and the inner dimension."""
    kind: Literal["matmul", "attention"] = "matmul"
    groups: int = 0
    """If set, the rows are spread over so many experts. Autocast leaves a grouped GEMM alone."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        batch, rows, columns, inner = _sized(self.sizes, tape)
        dtype = inputs[1].dtype if self.groups else self.dtype or inputs[1].dtype
        left, right = (tape.autocast(value, dtype) for value in inputs[:2])
        if self.groups:
            batch = math.gcd(rows, self.groups)
            rows //= batch
        kernel = Gemm(rows, columns, inner, dtype, batch, bool(self.groups))
        bias = inputs[2] if inputs[2:] else None
        return tape.matmul("product", left, right, kernel, bias, kind=self.kind)


@dataclass(frozen=True, kw_only=True)
class TriangularSolve(Operator):
    """Solve triangular systems, as Gated DeltaNet does in each chunk."""

    sizes: tuple[Size]
    """This is the number of systems."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (batch,), (triangle, source) = _sized(self.sizes, tape), inputs
        return solve(tape, triangle, source, batch, "matmul")


@dataclass(frozen=True, kw_only=True)
class Convolution(MatmulOperator):
    """Convolve an input with a weight and perhaps a bias, in the time of the equivalent GEMM."""

    shape: tuple[Size, ...]
    sizes: tuple[Size, Size, Size, Size]
    """These are the groups, the positions, and one group's outputs and inputs at a position."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        groups, rows, columns, inner = _sized(self.sizes, tape)
        dtype = self.dtype or inputs[1].dtype
        source, weight = (tape.autocast(value, dtype) for value in inputs[:2])
        output = Value(_sized(self.shape, tape), dtype)
        kernel, both = Gemm(rows, columns, inner, dtype, groups), (source, weight)
        # PyTorch saves both operands, whichever gradient is wanted.
        pairs = zip(both, backward_gemms(kernel), strict=True)
        gradients = [Gradient((operand,), both, (gemm,)) for operand, gemm in pairs]
        gradients += bias_gradient(inputs[2] if inputs[2:] else None, output)
        operands = (*both, *inputs[2:])
        return tape.record("convolution", operands, (output,), (kernel,), gradients, kind="matmul")


@dataclass(frozen=True, kw_only=True)
class TracedAttention(CoreAttention):
    """Run `scaled_dot_product_attention` on queries, keys, values and perhaps a mask."""

    sizes: tuple[Size, Size, Size]
    """These are the numbers of sequences, queries and keys."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        batch, queries, keys = _sized(self.sizes, tape)
        dtype, implementation = self.dtype or inputs[2].dtype, tape.workload.attention
        operands = tuple(tape.cast(value, dtype) for value in inputs)
        kernel = Attention(
            *(batch, self.heads, self.kv_heads, queries, keys, self.head_dim, self.value_dim),
            *(dtype, self.causal, None, implementation),
        )
        if implementation == "unfused":
            rows = batch * queries, batch * keys, batch * keys
            pairs = zip(operands, rows, strict=False)
            flat = (tape.view(value, (n, value.elements // n)) for value, n in pairs)
            return self._unfused(tape, kernel, *flat)
        output = Value((batch * queries, self.heads * self.value_dim), dtype)
        outputs = output, Value((batch * queries, self.heads), "fp32")
        # A learned mask gets a gradient for every score, which is then summed.
        learned = any(mask.needs_gradient for mask in operands[3:])
        scores = Value((batch, self.heads, queries, keys), dtype).bytes if learned else 0
        backward = kernel._replace(backward=True)
        gradient = Gradient(operands, (*operands, *outputs), (backward,), scores)
        return tape.record(
            "attention", operands, outputs, (kernel,), (gradient,), kind="attention", kept=self.kept
        )


def _gradient(derivative: Derivative, values: tuple[Value, ...], output: Value) -> Gradient:
    of = tuple(values[place] for place in derivative.of)
    needs = tuple(values[place] for place in derivative.saves)
    if not derivative.kernels:
        return Gradient(of, needs, in_place=True)
    largest = max(output.bytes, of[0].bytes)
    sizes = output.bytes + bytes_of((*of, *needs)), *[2 * largest] * (derivative.kernels - 1)
    return Gradient(of, needs, elementwise(*sizes), derivative.temporaries * largest)


def _sized(sizes: tuple[Size, ...], tape: Tape) -> Shape:
    batch = tape.workload.micro_batch
    return tuple(size if isinstance(size, int) else int(size[:-1]) * batch for size in sizes)


def _dtype(name: str, tape: Tape) -> str:
    return tape.workload.precision.parameter if name == AS_PARAMETERS else name
