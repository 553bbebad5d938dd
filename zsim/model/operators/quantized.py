"""Products with a quantized weight, as bitsandbytes runs them. The weight is always frozen."""

from zsim.hardware.kernels import Product, Sweep
from zsim.model.quantization import INT8, scale_bytes
from zsim.model.tape import Gradient, Tape, Value


def quantized_linear(
    tape: Tape, source: Value, weight: Value, columns: int, bias: Value | None, kept: bool
) -> Value:
    dtype = tape.workload.precision.compute
    kernel = Product(source.rows, columns, weight.elements // max(columns, 1), dtype)
    if weight.dtype == INT8:
        return _int8_product(tape, source, weight, kernel, bias, kept)
    # The matrix is unpacked for each product, and dropped at once. The result is cast back.
    matrix = Value(weight.shape, dtype)
    read = weight.bytes + scale_bytes(weight.shape, weight.dtype)
    tape.record("dequantize", (weight,), (matrix,), (Sweep(read + matrix.bytes),))
    matrix.remade_by = tape.nodes[-1]
    output = tape.product("linear", tape.cast(source, dtype), matrix, kernel, bias, kept=kept)
    return tape.cast(output, source.dtype)


def _int8_product(
    tape: Tape, source: Value, weight: Value, kernel: Product, bias: Value | None, kept: bool
) -> Value:
    """LLM.int8(): forward multiplies integers; backward widens the weight, and keeps the input."""
    half, rounded = tape.cast(source, "fp16"), Value(source.shape, INT8)
    outliers, rounding = Sweep(2 * half.bytes), Sweep(half.bytes + rounded.bytes)
    tape.record("quantize", (half,), (rounded,), (outliers, rounding))
    output = Value((source.rows, kernel.columns), source.dtype)
    sums, matrix = Value(output.shape, "int32"), Value(weight.shape, source.dtype)
    back = kernel._replace(columns=kernel.inner, inner=kernel.columns)
    widening = Sweep(weight.bytes + matrix.bytes), Sweep(2 * matrix.bytes)
    gradients = [Gradient((source,), (source,), (*widening, back), matrix.bytes)]
    if bias:
        gradients.append(Gradient((bias,), (), (Sweep(output.bytes),)))
    work = kernel._replace(dtype=INT8), Sweep(sums.bytes + output.bytes)
    return tape.record(
        *("linear", (rounded, weight), (output,), work, gradients),
        kind="matmul",
        scratch=sums.bytes,
        kept=kept,
    )
