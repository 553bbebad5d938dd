"""Products in fp8. Weights, outputs and gradients keep their dtypes; the operands are cast."""

from zsim.hardware.kernels import Product, Sweep
from zsim.model.tape import ELEMENT_BYTES, Gradient, Tape, Value

_FP32 = ELEMENT_BYTES["fp32"]


def fp8_product(
    tape: Tape,
    name: str,
    source: Value,
    weight: Value,
    kernel: Product,
    bias: Value | None,
    kept: bool = False,
) -> Value:
    """`kernel` is the product in the dtype that its result has."""
    output = Value((kernel.batch * kernel.rows, kernel.columns), kernel.dtype)
    kernel = kernel._replace(dtype="fp8")
    for_input = kernel._replace(columns=kernel.inner, inner=kernel.columns)
    for_weight = kernel._replace(rows=kernel.inner, inner=kernel.rows)
    operands: tuple[Value, ...]
    if tape.workload.fp8 == "transformer-engine":
        # The weight's casts are made once a step and kept, which is the framework's to count.
        operands = (source if source.dtype == "fp8" else cast_with_known_scale(tape, source),)
        casting = Sweep(output.bytes + 2 * output.elements)
        gradients = [
            Gradient((source,), (weight,), (casting, for_input), 2 * output.elements),
            Gradient((weight,), operands, (for_weight,), output.elements),
        ]
    else:
        operands = _cast_now(tape, source), _cast_now(tape, weight)
        gradients = [
            _cast_again(tape, source, output, weight, for_input, measures=True),
            _cast_again(tape, weight, output, source, for_weight, measures=False),
        ]
    if bias:
        gradients.append(Gradient((bias,), (), (Sweep(output.bytes),)))
    return tape.record(name, operands, (output,), (kernel,), gradients, kind="matmul", kept=kept)


def cast_with_known_scale(tape: Tape, value: Value) -> Value:
    """Transformer Engine's delayed scaling: one kernel writes the cast and its transpose."""
    cast = Value(value.shape, "fp8", gradient_dtype=value.dtype)
    work, gradient = Sweep(value.bytes + 2 * cast.bytes), Gradient((value,), in_place=True)
    return tape.record("cast to fp8", (value,), (cast,), (work,), (gradient,), scratch=cast.bytes)


def _cast_now(tape: Tape, value: Value) -> Value:
    """torchao's dynamic scaling. The cast serves one product, and is not saved."""
    work = _casting(tape, value, measures=True)
    return tape.record("cast to fp8", (value,), (Value(value.shape, "fp8"),), work)


def _cast_again(
    tape: Tape, of: Value, output: Value, other: Value, kernel: Product, measures: bool
) -> Gradient:
    """Compiled code measures the output's gradient once, and remembers forward's scales."""
    casts = _casting(tape, output, measures) + _casting(tape, other, measures=False)
    return Gradient((of,), (other,), (*casts, kernel), output.elements + other.elements)


def _casting(tape: Tape, value: Value, measures: bool) -> tuple[Sweep, ...]:
    """A pass to find the largest magnitude, and one to scale and round."""
    size, count = value.bytes, value.elements
    if tape.workload.fused:
        return (Sweep(size), Sweep(size + count)) if measures else (Sweep(size + count),)
    wide = count * _FP32  # abs, max, to fp32, multiply, clamp, to fp8.
    return tuple(map(Sweep, (2 * size, size, size + wide, 2 * wide, 2 * wide, wide + count)))
