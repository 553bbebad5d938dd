"""GEMMs in fp8, and with frozen weights that bitsandbytes has quantized.

A 4-bit product always unpacks its matrix here, though bitsandbytes has a fused kernel for up to 512
tokens. int8's outlier columns, and its waits for the CPU, cost nothing.
"""

from typing import Any

from zsim.hardware.kernels import Elementwise, Gemm
from zsim.model.precision import FP32, INT8, scale_bytes
from zsim.model.tape import (
    DeviceOp,
    Gradient,
    Tape,
    Value,
    backward_gemms,
    bias_gradient,
    elementwise,
)


def fp8_matmul(
    tape: Tape,
    name: str,
    source: Value,
    weight: Value,
    kernel: Gemm,
    bias: Value | None,
    kept: bool = False,
) -> Value:
    """Record a GEMM on operands cast to fp8. The result and the gradients keep their dtypes."""
    output = Value((kernel.batch * kernel.rows, kernel.columns), kernel.dtype)
    kernel = kernel._replace(dtype="fp8")
    for_input, for_weight = backward_gemms(kernel)
    operands: tuple[Value, ...]
    if tape.workload.fp8 == "transformer-engine":
        # The weight's casts are made once a step and kept, which is the framework's to count.
        operands = (source if source.dtype == "fp8" else cast_with_known_scale(tape, source),)
        casting = Elementwise(output.bytes + 2 * output.elements)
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
    gradients += bias_gradient(bias, output)
    return tape.record(name, operands, (output,), (kernel,), gradients, kind="matmul", kept=kept)


def cast_with_known_scale(tape: Tape, value: Value) -> Value:
    """Cast to fp8 with delayed scaling: one kernel writes the cast and its transpose."""
    cast = Value(value.shape, "fp8", gradient_dtype=value.dtype)
    work, gradient = Elementwise(value.bytes + 2 * cast.bytes), Gradient((value,), in_place=True)
    return tape.record("cast to fp8", (value,), (cast,), (work,), (gradient,), scratch=cast.bytes)


def _cast_now(tape: Tape, value: Value) -> Value:
    """Cast to fp8 with torchao's dynamic scaling. The cast serves one GEMM, and is not saved."""
    work = _casting(tape, value, measures=True)
    return tape.record("cast to fp8", (value,), (Value(value.shape, "fp8"),), work)


def _cast_again(
    tape: Tape, of: Value, output: Value, other: Value, kernel: Gemm, measures: bool
) -> Gradient:
    """Compiled code measures the output's gradient once, and remembers forward's scales."""
    casts = _casting(tape, output, measures) + _casting(tape, other, measures=False)
    return Gradient((of,), (other,), (*casts, kernel), output.elements + other.elements)


def _casting(tape: Tape, value: Value, measures: bool) -> tuple[Elementwise, ...]:
    """Return the kernels that find the largest magnitude, and then scale and round."""
    size, count = value.bytes, value.elements
    if tape.workload.fused:
        return elementwise(size, size + count) if measures else elementwise(size + count)
    wide = count * FP32  # abs, max, to fp32, multiply, clamp, to fp8.
    return elementwise(2 * size, size, size + wide, 2 * wide, 2 * wide, wide + count)


def quantized_linear(
    tape: Tape, source: Value, weight: Value, columns: int, bias: Value | None, kept: bool
) -> Value:
    """Record a linear layer whose frozen weight is packed in nf4 or int8."""
    dtype = tape.workload.precision.compute
    kernel = Gemm(source.rows, columns, weight.elements // max(columns, 1), dtype)
    if weight.dtype == INT8:
        return _int8_matmul(tape, source, weight, kernel, bias, kept)
    # The matrix is unpacked for each GEMM, and dropped at once. The result is cast back.
    matrix = Value(weight.shape, dtype)
    read = weight.bytes + scale_bytes(weight.shape, weight.dtype)
    tape.record("dequantize", (weight,), (matrix,), (Elementwise(read + matrix.bytes),))
    matrix.remade_by = tape.nodes[-1]
    output = tape.matmul("linear", tape.cast(source, dtype), matrix, kernel, bias, kept=kept)
    return tape.cast(output, source.dtype)


def _int8_matmul(
    tape: Tape, source: Value, weight: Value, kernel: Gemm, bias: Value | None, kept: bool
) -> Value:
    """LLM.int8(): forward multiplies integers; backward widens the weight, and keeps the input."""
    half, rounded = tape.cast(source, "fp16"), Value(source.shape, INT8)
    work: tuple[DeviceOp, ...] = elementwise(2 * half.bytes, half.bytes + rounded.bytes)
    tape.record("quantize", (half,), (rounded,), work)  # One kernel finds the outliers.
    output = Value((source.rows, kernel.columns), source.dtype)
    sums, matrix = Value(output.shape, "int32"), Value(weight.shape, source.dtype)
    work = *elementwise(weight.bytes + matrix.bytes, 2 * matrix.bytes), backward_gemms(kernel)[0]
    gradients = [Gradient((source,), (source,), work, matrix.bytes), *bias_gradient(bias, output)]
    forward = kernel._replace(dtype=INT8), Elementwise(sums.bytes + output.bytes)
    marks: dict[str, Any] = {"kind": "matmul", "scratch": sums.bytes, "kept": kept}
    return tape.record("linear", (rounded, weight), (output,), forward, gradients, **marks)
