"""Gated DeltaNet and Mamba-2, which run chunk by chunk in place of attention.

The eager forms follow transformers' PyTorch code call by call, in fp32. The fused forms follow
flash-linear-attention's `chunk_gated_delta_rule` and mamba's `mamba_split_conv1d_scan_combined`.

The fused rate is fitted to four timings of DeltaNet on a GB200 in flash-linear-attention's README,
and is within 15% of each. A fifth and smallest takes twice as long as predicted. Mamba-2 borrows
that rate.
"""

from dataclasses import dataclass
from typing import NamedTuple

from zsim.hardware.kernels import Gemm, Scan
from zsim.model.operators.operator import Operator
from zsim.model.operators.pointwise import normalized, slices
from zsim.model.tape import (
    ELEMENT_BYTES,
    DeviceOp,
    Gradient,
    Tape,
    Value,
    backward_gemms,
    bytes_of,
    elementwise,
)
from zsim.model.tensors import Tensors

_KIND = "recurrence"
_BACKWARD_TRAFFIC = 2.75
"""flash-linear-attention's published backward takes this many times as long as its forward."""
_FORWARD_KERNELS, _BACKWARD_KERNELS = 6, 10


class _Chunks(NamedTuple):
    """This lays out the eager forms' values: a row for each head of each token, padded."""

    tape: Tape
    sequences: int
    heads: int
    size: int
    per_sequence: int
    """One sequence has so many chunks."""

    @classmethod
    def of(cls, tape: Tape, by_head: Value, size: int) -> "_Chunks":
        sequences = tape.workload.micro_batch
        return cls(tape, sequences, by_head.width, size, -(-by_head.rows // sequences // size))

    @property
    def batch(self) -> int:
        return self.sequences * self.heads * self.per_sequence

    def padded(self, value: Value, width: int) -> Value:
        return self.tape.pointwise("pad", value, shape=(self.batch * self.size, width))

    def gemm(self, rows: int, columns: int, inner: int) -> Gemm:
        """Return a product in each chunk of each head, which autocast runs in 16 bits."""
        return Gemm(
            rows, columns, inner, self.tape.workload.precision.autocast or "fp32", self.batch
        )

    def product(self, left: Value, right: Value, kernel: Gemm) -> Value:
        left, right = (self.tape.cast(value, kernel.dtype) for value in (left, right))
        return self.tape.matmul("product", left, right, kernel, kind=_KIND)

    def exp(self, value: Value) -> Value:
        return self.tape.pointwise("exp", value, "output")

    def decays(self, steps: Value, kernels: int) -> Value:
        """Return the decay between each two tokens of a chunk, which takes so many kernels."""
        for _ in range(kernels):
            steps = self.tape.pointwise("decay", steps, shape=(self.batch * self.size, self.size))
        return self.exp(steps)


@dataclass(frozen=True, kw_only=True)
class Recurrence(Operator):
    """A recurrence carries a state along the sequence. Its inputs' widths give its heads."""

    chunk: int

    @property
    def state_elements(self) -> int:
        """Return the size of the state that one head carries."""
        raise NotImplementedError

    def shard_dims(self) -> dict[str, int]:
        return dict.fromkeys(("A_log", "dt_bias", "D"), 0)

    def _steps(self, tape: Tape, source: Value) -> Value:
        """Record the softplus of each head's biased step."""
        biased = tape.add(source, self.parameter(tape, "dt_bias"))
        return tape.pointwise("softplus", biased, "input")


@dataclass(frozen=True, kw_only=True)
class GatedDeltaRule(Recurrence):
    """Run Gated DeltaNet on its queries, keys and values together, its rates and its decays."""

    key_dim: int
    value_dim: int
    chunk: int = 64

    @property
    def state_elements(self) -> int:
        return self.key_dim * self.value_dim

    def run(self, tape: Tape, *inputs: Value) -> Value:
        mixed, rates, decays = inputs
        beta = tape.pointwise("sigmoid", rates, "output")
        steps = self._steps(tape, tape.cast(decays, "fp32"))
        decays = tape.multiply(steps, self.parameter(tape, "A_log"))
        values = beta.width * self.value_dim
        widths = (*[(mixed.width - values) // 2] * 2, values)
        if tape.workload.fuses_recurrence:
            return self._fused(tape, mixed, widths[0] // self.key_dim, beta, decays)
        return self._eager(
            _Chunks.of(tape, beta, self.chunk), *slices(tape, mixed, widths), beta, decays
        )

    def _fused(self, tape: Tape, mixed: Value, key_heads: int, beta: Value, decays: Value) -> Value:
        (rows, heads), k, v, c = beta.shape, self.key_dim, self.value_dim, self.chunk
        if tape.split.style.modular_mixers:  # Queries and keys are repeated for each value head.
            key_heads = heads
        output = Value((rows, heads * v), mixed.dtype)
        # It saves unit queries and keys, values and the inverted triangle; scales and decays too.
        narrow = Value((rows, 2 * key_heads * k + heads * (v + c)), mixed.dtype)
        wide = Value((rows, 2 * key_heads + heads), "fp32")
        each = rows * heads * ELEMENT_BYTES[mixed.dtype]
        flops = rows * heads * (6 * c * k + 4 * c * v + 6 * k * v)
        rebuilding = rows * heads * (2 * c * k + 2 * c * v + 4 * k * v)
        traffic = each * (11 * k + 6 * v + 2 * c + 2 * k * v // c)
        forward, backward = _kernels(flops, rebuilding, traffic, mixed.dtype)
        operands, scratch = (mixed, beta, decays), each * (k + 2 * v + k * v // c)
        temporaries = each * (5 * k + 4 * v + 2 * k * v // c) - mixed.bytes
        gradient = Gradient(operands, (narrow, wide, beta), backward, temporaries)
        outputs = output, narrow, wide
        return tape.record(
            "delta rule", operands, outputs, forward, (gradient,), kind=_KIND, scratch=scratch
        )

    def _eager(self, chunks: _Chunks, *operands: Value) -> Value:
        tape, k, v, c = chunks.tape, self.key_dim, self.value_dim, self.chunk
        queries, keys, values, beta, decays = operands
        dtype, shape, rows = values.dtype, values.shape, beta.elements

        def unit(value: Value) -> Value:
            if value.elements < rows * k:
                value = tape.pointwise("repeat", value, shape=(rows, k))
            return normalized(tape, tape.cast(value, "fp32"), (rows, 1))

        queries, keys = tape.pointwise("scale", unit(queries)), unit(keys)
        queries, keys = chunks.padded(queries, k), chunks.padded(keys, k)
        values = chunks.padded(tape.cast(values, "fp32"), v)
        beta = chunks.padded(tape.cast(beta, "fp32"), 1)
        values, weighted = tape.multiply(values, beta), tape.multiply(keys, beta)
        decays = tape.pointwise("cumulative sum", chunks.padded(decays, 1))
        pairs, scoring = chunks.decays(decays, kernels=2), chunks.gemm(c, c, k)

        def scored(*pair: Value) -> Value:
            """What was in fp32 all along was never laid out by head, so the product copies it."""
            left, right = (tape.pointwise("copy", v) if dtype == "fp32" else v for v in pair)
            return tape.multiply(chunks.product(left, right, scoring), pairs)

        system, scores = scored(weighted, keys), scored(queries, keys)
        weighted = tape.multiply(weighted, chunks.exp(decays))
        values, weighted = (solve(tape, system, each, chunks.batch) for each in (values, weighted))
        queries, keys = (tape.multiply(each, chunks.exp(decays)) for each in (queries, keys))
        output = self._loop(chunks, values, weighted, queries, keys, scores)
        return tape.pointwise("join", tape.cast(output, dtype), shape=shape)

    def _loop(self, chunks: _Chunks, values: Value, *factors: Value) -> Value:
        """Record the loop over chunks as one call, which keeps a state for each of them."""
        tape, k, v, c = chunks.tape, self.key_dim, self.value_dim, self.chunk
        sizes = (c, v, k), (c, v, k), (c, v, c), (k, v, c)
        gemms = [
            chunks.gemm(*each)._replace(batch=chunks.batch // chunks.per_sequence) for each in sizes
        ]
        factors = tuple(tape.cast(each, gemms[0].dtype) for each in factors)
        output, corrected = Value(values.shape, "fp32"), Value(values.shape, gemms[0].dtype)
        states = [Value((chunks.batch, k, v), "fp32")]
        if tape.workload.precision.autocast:  # Two products each cast the state.
            states.append(Value((2 * chunks.batch, k, v), gemms[0].dtype))
            states.append(Value(values.shape, gemms[0].dtype))
        piece, state = output.bytes // chunks.per_sequence, states[0].bytes // chunks.per_sequence
        steps = elementwise(3 * piece, 3 * piece, 2 * piece, 2 * state, 3 * state)
        operands = values, *factors
        # The gradient of one chunk's slice is as large as the whole tensor, and is added up.
        slicing = elementwise(*(n * each.bytes for each in (*operands, output) for n in (1, 3)))
        backward: tuple[DeviceOp, ...] = (
            *(g for gemm in gemms for g in backward_gemms(gemm)),
            *steps,
            *slicing,
        )
        saved = *factors, corrected, *states
        gradient = Gradient(operands, saved, backward * chunks.per_sequence, output.bytes)
        forward: tuple[DeviceOp, ...] = (*gemms, *steps)
        work = forward * chunks.per_sequence
        outputs = (output, corrected, *states)
        return tape.record("chunk by chunk", operands, outputs, work, (gradient,), kind=_KIND)


@dataclass(frozen=True, kw_only=True)
class SelectiveScan(Recurrence):
    """Run Mamba-2 on its inputs together with each group's B and C, and on its steps."""

    head_dim: int
    state_dim: int

    @property
    def state_elements(self) -> int:
        return self.head_dim * self.state_dim

    def run(self, tape: Tape, *inputs: Value) -> Value:
        mixed, steps = inputs
        inner = steps.width * self.head_dim
        grouped = (mixed.width - inner) // 2
        if tape.workload.fuses_recurrence:
            return self._fused(tape, mixed, steps, grouped // self.state_dim)
        operands = slices(tape, mixed, (inner, grouped, grouped))
        return self._eager(_Chunks.of(tape, steps, self.chunk), *operands, steps)

    def _fused(self, tape: Tape, mixed: Value, steps: Value, groups: int) -> Value:
        (rows, heads), n, q = steps.shape, self.state_dim, self.chunk
        inner = heads * self.head_dim
        output = Value((rows, inner), mixed.dtype)
        # Each chunk has a state in fp32 and in 16 bits, and each group has fp32 scores.
        states, scores = 6 * rows * inner * n // q, 4 * rows * groups * q
        flops = 2 * rows * (groups * q * n + q * inner + 2 * n * inner)
        traffic = 2 * (mixed.bytes + states + scores) + output.bytes
        rebuilding = 2 * rows * n * (groups * q + inner)
        forward, backward = _kernels(flops, rebuilding, traffic, mixed.dtype)
        operands = mixed, steps, *(self.parameter(tape, name) for name in self.shard_dims())
        # One function's backward holds what the convolution's and the norm's would have freed.
        temporaries = 2 * (states + scores + output.bytes) + mixed.bytes
        gradient = Gradient(operands, (mixed, steps), backward, temporaries)
        scratch = states + scores + 8 * steps.elements
        return tape.record(
            "selective scan", operands, (output,), forward, (gradient,), kind=_KIND, scratch=scratch
        )

    def _eager(self, chunks: _Chunks, source: Value, *rest: Value) -> Value:
        tape, p, n, q = chunks.tape, self.head_dim, self.state_dim, self.chunk
        steps = tape.pointwise("clamp", self._steps(tape, rest[-1]), "input")
        shape, rows = source.shape, steps.elements

        def copy(value: Value) -> Value:
            """einsum lays out each operand for a batched product."""
            return tape.pointwise("copy", value)

        source = tape.cast(source, "fp32")
        b, c = (tape.pointwise("repeat", tape.cast(v, "fp32"), shape=(rows, n)) for v in rest[:2])
        skip = tape.multiply(chunks.padded(source, p), self.parameter(tape, "D"))
        source = chunks.padded(tape.multiply(source, tape.cast(steps, "fp32")), p)
        steps = tape.multiply(tape.cast(steps, "fp32"), self.parameter(tape, "A_log"))
        steps, b, c = chunks.padded(steps, 1), chunks.padded(b, n), chunks.padded(c, n)
        pairs = chunks.decays(steps, kernels=3)
        scores = chunks.product(copy(c), copy(b), chunks.gemm(q, q, n))
        within = chunks.product(tape.multiply(scores, pairs), copy(source), chunks.gemm(q, p, q))
        decayed = copy(tape.multiply(b, chunks.exp(steps)))
        states = chunks.product(decayed, copy(source), chunks.gemm(p, n, q))
        # Every chunk's state is decayed into every later one, in a single product.
        heads, count = chunks.sequences * chunks.heads, chunks.per_sequence + 1
        states = tape.pointwise("join", states, shape=(heads * count, p * n))
        between = chunks.exp(tape.pointwise("decay", steps, shape=(heads * count, count)))
        states = chunks.product(
            between, states, chunks.gemm(count, p * n, count)._replace(batch=heads)
        )
        states = tape.pointwise("copy", states, shape=(chunks.batch * p, n))
        earlier = chunks.product(copy(c), states, chunks.gemm(q, p, n))
        output = tape.add(within, tape.multiply(earlier, chunks.exp(steps)))
        return tape.pointwise("join", tape.add(output, skip), shape=shape)


def is_recurrent(tensors: Tensors) -> bool:
    """Return whether a model, traced or not, has recurrences. All name their decay alike."""
    return any(tensor.name.endswith(".A_log") for tensor in tensors)


def solve(tape: Tape, triangle: Value, source: Value, batch: int, kind: str = _KIND) -> Value:
    """Record `batch` triangular solves. Each has half the arithmetic of a product."""
    size = round((triangle.elements / batch) ** 0.5)
    kernel = Gemm(size, source.elements // (batch * size), max(1, size // 2), "fp32", batch)
    output, operands = Value(source.shape, source.dtype), (triangle, source)
    outer = backward_gemms(kernel)[0]._replace(columns=size)
    backward: tuple[DeviceOp, ...] = (kernel, outer, *elementwise(2 * triangle.bytes))
    gradient = Gradient(operands, (triangle, output), backward, triangle.bytes)
    work: tuple[DeviceOp, ...] = (*elementwise(2 * bytes_of(operands)), kernel)
    return tape.record("triangular solve", operands, (output,), work, (gradient,), kind=kind)


def _kernels(
    flops: int, rebuilding: int, traffic: int, dtype: str
) -> tuple[tuple[DeviceOp, ...], tuple[DeviceOp, ...]]:
    """Return a fused recurrence's forward and backward, each as a few equal kernels."""

    def spread(flops: int, traffic: float, count: int) -> tuple[DeviceOp, ...]:
        return (Scan(flops // count, round(traffic / count), dtype),) * count

    backward = spread(2 * flops + rebuilding, _BACKWARD_TRAFFIC * traffic, _BACKWARD_KERNELS)
    return spread(flops, traffic, _FORWARD_KERNELS), backward
