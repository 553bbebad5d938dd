"""Norms, activation functions and the other work between GEMMs.

Eager kernels follow Hugging Face's code call by call, since each call decides what is saved.
"""

from dataclasses import dataclass, replace
from typing import Literal

from zsim.hardware.kernels import Elementwise
from zsim.model.operators.operator import Operator, Sharded, TpPlacement
from zsim.model.precision import FP32
from zsim.model.tape import Gradient, LayerCollective, Shape, Tape, Value, bytes_of
from zsim.model.workload import Split

NormStyle = Literal["layer", "rms", "rms-fp32"]
"""`rms-fp32` applies its weight before it casts back, as Gemma and gpt-oss do."""


@dataclass(frozen=True, kw_only=True)
class Norm(Operator):
    """Normalize each run of features as wide as the weight, which may be one head."""

    style: NormStyle
    spans_heads: bool = False
    """If true, it runs over all heads together, so tensor ranks add up their squares."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (source,) = inputs
        weight = self.parameter(tape, "weight")
        statistics = (source.elements // max(weight.elements, 1), 1)
        if self.spans_heads and tape.dims.tensor > 1:
            total = LayerCollective("all_reduce", FP32 * source.rows, ("tensor",), "norm")
            source = tape.communicate(source, source.shape, total, total)
        # The Hub has a kernel only for Llama's norm.
        has_kernel = self.style == "rms" or tape.workload.fused
        if self.style == "layer" or (has_kernel and tape.workload.fuses("norm")):
            return self._one_kernel(tape, source, weight, statistics)
        unit = normalized(tape, tape.cast(source, "fp32"), statistics)
        if self.style == "rms-fp32":
            return tape.cast(tape.multiply(unit, weight), source.dtype)
        return tape.multiply(tape.cast(unit, source.dtype), weight)

    def shard_dims(self) -> dict[str, int]:
        return {"weight": 0} if self.spans_heads else {}

    def _one_kernel(self, tape: Tape, source: Value, weight: Value, statistics: Shape) -> Value:
        output = Value(source.shape, source.dtype)
        kept = [Value(statistics, "fp32") for _ in range(2 if self.style == "layer" else 1)]
        in_place = self.style == "rms" and _overwrites_inputs(tape)
        backward = (Elementwise(4 * source.bytes),)
        gradient = Gradient((source, weight), (source, *kept), backward, in_place=in_place)
        work = (Elementwise(2 * source.bytes),)
        return tape.record("norm", (source,), (output, *kept), work, (gradient,), kind="norm")


@dataclass(frozen=True, kw_only=True)
class Activation(Operator):
    """Apply `function`. If `gated`, apply it to the first input or half, and scale the second."""

    function: str
    gated: bool = False

    def run(self, tape: Tape, *inputs: Value) -> Value:
        return activate(tape, self.function, self.gated, *inputs)


@dataclass(frozen=True, kw_only=True)
class Add(Operator):
    """Add two values."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        return tape.add(inputs[0], inputs[1])


@dataclass(frozen=True, kw_only=True)
class Multiply(Operator):
    """Multiply the first input by the second, which may have one number for each token."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        return tape.multiply(inputs[0], inputs[1])


@dataclass(frozen=True, kw_only=True)
class Dropout(Operator):
    """Apply dropout, and save its mask."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        return tape.dropout(inputs[0])


@dataclass(frozen=True, kw_only=True)
class Slice(Operator):
    """Split each row into parts of these `widths`."""

    widths: tuple[int, ...]
    unit: int = 1
    """Tensor parallelism leaves each part at least this wide: one head."""

    def run(self, tape: Tape, *inputs: Value) -> tuple[Value, ...]:
        return slices(tape, inputs[0], self.widths)

    def shard(self, found: list[TpPlacement], split: Split) -> Sharded:
        if found != ["shard_features"]:
            return super().shard(found, split)
        widths = [width // split.dims.tensor for width in self.widths]
        own = replace(self, widths=tuple(max(width, self.unit) for width in widths))
        # A rank with only a part of a head gathers the rest.
        return own, ["partial_grad"] if min(widths) < self.unit else found, "shard_features"


@dataclass(frozen=True, kw_only=True)
class Concat(Operator):
    """Copy the inputs side by side into rows of `columns`, repeating the narrower as needed."""

    columns: int

    def run(self, tape: Tape, *inputs: Value) -> Value:
        output = Value((inputs[0].rows, self.columns), inputs[0].dtype)
        work = (Elementwise(bytes_of((*inputs, output))),)
        return tape.record("join", inputs, (output,), work, (Gradient(inputs, (), work),))

    def shard(self, found: list[TpPlacement], split: Split) -> Sharded:
        ranks = split.dims.tensor if "shard_features" in found else 1
        return replace(self, columns=self.columns // ranks), *super().shard(found, split)[1:]


@dataclass(frozen=True, kw_only=True)
class FirstToken(Operator):
    """Select the first token of each sequence."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (source,) = inputs
        output = Value((tape.workload.micro_batch, source.width), source.dtype)
        gradient = Gradient((source,), (), (Elementwise(source.bytes),))
        return tape.record("first token", inputs, (output,), (), (gradient,))

    def shard(self, found: list[TpPlacement], split: Split) -> Sharded:
        return self, ["replicate"], "replicate"


def normalized(tape: Tape, source: Value, statistics: Shape) -> Value:
    """Record, call by call, the division of each run of features by its root mean square."""
    squares = tape.pointwise("square", source, "input")
    variance = tape.pointwise("add", tape.pointwise("mean", squares, shape=statistics))
    return tape.multiply(source, tape.pointwise("rsqrt", variance, "output"))


def slices(tape: Tape, source: Value, widths: tuple[int, ...]) -> tuple[Value, ...]:
    """Record a split into parts. Eager parts are views, which keep the whole alive."""
    fused = tape.workload.fused
    base = None if fused else source.base or source
    parts = tuple(Value((source.rows, width), source.dtype, base=base) for width in widths)
    gradient = Gradient((source,), (), () if fused else (Elementwise(2 * source.bytes),))
    tape.record("slice", (source,), parts, (), (gradient,), kind="split")
    return parts


def activate(tape: Tape, function: str, gated: bool, *inputs: Value) -> Value:
    """Record an activation function as `Activation` describes it, fused or call by call."""
    source = inputs[0]
    width = source.width // 2 if gated and len(inputs) == 1 else source.width
    if tape.workload.fuses("activation"):
        output = Value((source.rows, width), source.dtype)
        gradients = [Gradient(inputs, inputs, (Elementwise(2 * bytes_of(inputs) + output.bytes),))]
        if len(inputs) == 2 and _overwrites_inputs(tape):  # One kernel writes over both inputs.
            first = gradients[0]._replace(of=inputs[:1], in_place=source)
            gradients = [first, Gradient(inputs[1:], inputs, in_place=inputs[1])]
        work = (Elementwise(bytes_of((*inputs, output))),)
        return tape.record(function, inputs, (output,), work, gradients)
    if not gated:
        return _eager(tape, function, source)
    gate, up = inputs if len(inputs) == 2 else slices(tape, source, (width, width))
    if function == "clamped_silu":
        gate, up = (tape.pointwise("clamp", half, "input") for half in (gate, up))
        return tape.multiply(_eager(tape, "quick_gelu", gate), tape.pointwise("add", up))
    return tape.multiply(_eager(tape, function, gate), up)


def _overwrites_inputs(tape: Tape) -> bool:
    return tape.workload.kernels != "eager" and tape.split.style.overwrites_activations


def _eager(tape: Tape, function: str, source: Value) -> Value:
    """Most functions are one kernel. Some are formulas in Python, and each term is saved."""
    step = tape.pointwise
    if function == "gelu_new":
        half = step("scale", source)
        inner = step("scale", tape.add(source, step("scale", step("cube", source, "input"))))
        return tape.multiply(half, step("add", step("tanh", inner, "output")))
    if function == "gelu_fast":
        half, scaled = step("scale", source), step("scale", source)
        inner = tape.multiply(scaled, step("add", tape.multiply(step("scale", source), source)))
        return tape.multiply(half, step("add", step("tanh", inner, "output")))
    if function == "quick_gelu":
        return tape.multiply(source, step("sigmoid", step("scale", source), "output"))
    if function == "relu2":
        return step("square", step("relu", source, "output"), "input")
    if function == "softcap":
        return step("scale", step("tanh", step("scale", source), "output"))
    return step(function, source, "output" if function in ("relu", "tanh", "sigmoid") else "input")
