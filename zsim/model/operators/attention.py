"""Attention: fused or with stored scores, on one rank or over the context axis.

With Ulysses, recomputed attention keeps the queries, keys and values from before the exchange, and
holds both forms while it rebuilds a block. Where one block's unfused scores make the peak, that
costs up to 2% more than no recomputation.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from zsim.hardware.kernels import Attention, Elementwise, Gemm
from zsim.model.operators.operator import MatmulOperator, Operator, Sharded, TpPlacement
from zsim.model.operators.pointwise import activate
from zsim.model.tape import DeviceOp, Gradient, LayerCollective, Tape, Value
from zsim.model.workload import Split

_CONTEXT, _KV = ("context",), "keys and values"


@dataclass(frozen=True, kw_only=True)
class Rotary(Operator):
    """Apply rotary position embeddings to queries or keys."""

    share: float = 1.0
    """This fraction of each head is rotated."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (source,) = inputs
        output, size = Value(source.shape, source.dtype), round(source.bytes * self.share)
        work, scratch = [Elementwise(2 * source.bytes)], 0
        if not tape.workload.fuses("rotary"):  # Times cosine, negate half, join, times sine, add.
            work, scratch = [Elementwise(passes * size) for passes in (2, 1, 2, 2, 3)], 2 * size
            if self.share < 1:
                work.append(Elementwise(2 * source.bytes))
        gradient = Gradient(inputs, (), tuple(work), scratch)
        return tape.record("rotary", inputs, (output,), work, (gradient,), scratch=scratch)


@dataclass(frozen=True, kw_only=True)
class SharedTables(Operator):
    """Hold what all blocks share: rotary tables, and masks that recomputation needs again.

    They are counted once, at the head. The hidden states pass through untouched.
    """

    rotary_width: int = 0
    masks: int = 1
    windows: tuple[int, ...] = ()
    masks_images: bool = False

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (states,) = inputs
        tables = self.tables(tape, states)
        output = Value(states.shape, states.dtype, base=states.base or states)
        gradient = Gradient(inputs, tuple(tables), in_place=True)
        return tape.record("tables", inputs, (output, *tables), (), (gradient,), kind="input")

    def tables(self, tape: Tape, states: Value) -> list[Value]:
        """Return the values that it holds."""
        workload = tape.workload
        length = workload.local_length
        tables = [Value((2 * length, self.rotary_width), states.dtype)]
        if workload.recompute != "none" and not workload.fused:
            if workload.attention == "unfused":
                shape = (self.masks, workload.micro_batch, length, length)
                tables.append(Value(shape, states.dtype))
            elif (
                workload.attention == "flash" and self.masks_images and workload.inputs.images != 0
            ):
                tables.append(Value((self.masks, workload.micro_batch, length, length), "bool"))
            elif workload.attention == "flash" and tape.dims.context == 1:
                tables += [Value((length, length), "bool") for w in self.windows if length >= w]
        return tables


@dataclass(frozen=True, kw_only=True)
class CoreAttention(MatmulOperator):
    """Compute attention from queries, keys and values, without the projections around it."""

    is_attention = True
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    causal: bool = True
    window: int | None = None
    dropout: bool = False
    softcap: bool = False
    sinks: bool = False
    """If true, its module has a learned logit for each head, as in gpt-oss."""
    wide_softmax: bool = True
    """If true, unfused attention takes its softmax in fp32."""
    copies_output: bool = False
    """If true, the queries lie head by head, so eager code copies the output back."""
    one_by_one: bool = False
    """If true, the model's code calls PyTorch for each sequence, and joins the results."""
    masks_images: bool = False
    """If true, an image's tokens attend to each other both ways, which takes a dense mask."""

    def sequences(self, tape: Tape) -> tuple[int, int]:
        """Return how many sequences attend to themselves on this rank, and their length."""
        return tape.workload.micro_batch, tape.workload.local_length

    def run(self, tape: Tape, *inputs: Value) -> Value:
        workload, split = tape.workload, tape.split
        operands = [tape.cast(value, self.dtype or inputs[2].dtype) for value in inputs]
        (batch, length), heads, kv_heads = self.sequences(tape), self.heads, self.kv_heads
        by_heads = tape.dims.context > 1 and split.context_exchange == "all-to-all"
        if by_heads:
            operands = [_trade_tokens_for_heads(tape, value) for value in operands]
            length = workload.sequence_length
            heads, kv_heads = (max(1, count // tape.dims.context) for count in (heads, kv_heads))
        kernel = Attention(
            *(batch, heads, kv_heads, length, length),
            *(self.head_dim, self.value_dim, operands[0].dtype, self.causal, self.window),
            workload.attention,
        )
        attend = self._unfused if workload.attention == "unfused" else self._fused
        output = attend(tape, kernel, *operands)
        return _trade_tokens_for_heads(tape, output) if by_heads else output

    def shard(self, found: list[TpPlacement], split: Split) -> Sharded:
        heads, kv_heads = (max(1, n // split.dims.tensor) for n in (self.heads, self.kv_heads))
        return replace(self, heads=heads, kv_heads=kv_heads), *super().shard(found, split)[1:]

    def is_kept(self, nth: int) -> bool:
        return True

    def shard_dims(self) -> dict[str, int]:
        return {"sinks": 0} if self.sinks else {}

    def _fused(self, tape: Tape, kernel: Attention, *operands: Value) -> Value:
        workload, (queries, keys, values) = tape.workload, operands
        rows, saved = queries.rows, []
        is_dense = workload.has_dense_mask and not (self.softcap or self.sinks)
        if is_dense or self._needs_mask(tape, kernel):
            keys, values = (_repeated(tape, value, kernel) for value in (keys, values))
            masks = kernel.batch if is_dense or self._sees_images(tape) else 1
            saved.append(Value((masks, kernel.queries, kernel.keys), kernel.dtype))
        output = Value((rows, self.heads * self.value_dim), kernel.dtype)
        saved.append(Value((rows, self.heads), "fp32"))
        if is_dense:  # The kernel skips nothing that such a mask hides.
            kernel = kernel._replace(causal=False, window=None, kv_heads=kernel.heads)
        elif (document := workload.document_length) and document < workload.sequence_length:
            kernel = _by_document(kernel, document, workload.sequence_length)
        forward, backward, buffers = _over_context(tape, kernel, keys.bytes, values.bytes)
        operands = queries, keys, values
        gradient = Gradient(operands, (*operands, output, *saved), backward, 2 * buffers)
        marks: dict[str, Any] = {"kind": "attention", "scratch": buffers, "kept": self.kept}
        tape.record("attention", operands, (output, *saved), forward, (gradient,), **marks)
        joins = self.one_by_one and workload.attention == "flash"
        copies = joins or (self.copies_output and not workload.fused)
        return tape.pointwise("copy", output) if copies else output

    def _needs_mask(self, tape: Tape, kernel: Attention) -> bool:
        """PyTorch's own fused attention knows no window, so Hugging Face hands it a dense mask."""
        workload = tape.workload
        runs_on_sdpa = workload.attention == "flash" and not (self.softcap or self.sinks)
        plain = not workload.fused and tape.dims.context == 1
        slides = self.window is not None and kernel.keys >= self.window
        return runs_on_sdpa and plain and (slides or self._sees_images(tape))

    def _sees_images(self, tape: Tape) -> bool:
        return self.masks_images and tape.workload.inputs.images != 0

    def _unfused(self, tape: Tape, kernel: Attention, *operands: Value) -> Value:
        ranks, (queries, keys, values) = tape.dims.context, operands
        if ranks > 1 and tape.split.context_exchange != "all-to-all":
            keys, values = (
                tape.collective("all_gather", v, v.rows * ranks, v.bytes * ranks, _CONTEXT, _KV)
                for v in (keys, values)
            )
            kernel = kernel._replace(keys=kernel.keys * ranks)
        keys, values = (_repeated(tape, value, kernel) for value in (keys, values))
        # A batched GEMM copies a slice of a fused projection.
        if kernel.batch > 1 and not self.one_by_one:
            operands = queries, keys, values
            queries, keys, values = (tape.pointwise("copy", v) if v.base else v for v in operands)
        batch, dtype = kernel.batch * kernel.heads, kernel.dtype
        scoring = Gemm(kernel.queries, kernel.keys, self.head_dim, dtype, batch)
        scores = tape.matmul("scores", queries, keys, scoring, kind="attention")
        weights = self._softmax(tape, scores)
        if self.dropout:
            weights = tape.dropout(weights)
        mixing = Gemm(kernel.queries, self.value_dim, kernel.keys, dtype, batch)
        output = tape.matmul("mix", tape.cast(weights, dtype), values, mixing, kind="attention")
        return tape.pointwise("copy", output, shape=(queries.rows, self.heads * self.value_dim))

    def _softmax(self, tape: Tape, scores: Value) -> Value:
        if tape.workload.fused:
            return tape.pointwise("softmax", scores, "output", kind="attention")
        scores = tape.pointwise("scale", scores)
        if self.softcap:
            scores = activate(tape, "softcap", False, scores)
        if self.causal:  # Under autocast the mask is fp32, and so is the sum.
            scores = tape.add(scores, Value((1, 1), "fp32" if self.dtype else scores.dtype), "mask")
        if self.sinks:
            scores = tape.pointwise("join", scores, shape=(scores.rows, scores.width + 1))
            scores = tape.pointwise("subtract", scores)
        if self.wide_softmax:
            scores = tape.cast(scores, "fp32")
        return tape.pointwise("softmax", scores, "output", kind="attention")


def _by_document(kernel: Attention, document: int, sequence: int) -> Attention:
    """Return the kernel on equal sequences with as many pairs of tokens as the documents."""
    whole, rest = divmod(sequence, document)
    count = math.ceil(sequence / document)
    typical = math.sqrt((whole * document**2 + rest**2) / count)
    length = max(1, round(typical * kernel.queries / sequence))
    return kernel._replace(batch=kernel.batch * count, queries=length, keys=length)


def _repeated(tape: Tape, value: Value, kernel: Attention) -> Value:
    """Repeat keys or values for each query head. One head of one sequence stays a view."""
    copies = kernel.heads // kernel.kv_heads
    is_view = kernel.kv_heads == 1 and (kernel.batch == 1 or kernel.implementation != "unfused")
    if copies == 1 or is_view:
        return value
    return tape.pointwise("repeat", value, shape=(value.rows, value.width * copies))


def _trade_tokens_for_heads(tape: Tape, value: Value) -> Value:
    return tape.collective("all_to_all", value, value.rows, value.bytes, _CONTEXT, "heads")


def _over_context(
    tape: Tape, kernel: Attention, *sizes: int
) -> tuple[tuple[DeviceOp, ...], tuple[DeviceOp, ...], int]:
    """Return forward, backward, and the bytes that buffer other ranks' keys and values.

    `sizes` are the bytes of a rank's own. Each rank has one early and one late piece of the
    sequence, so against any rank's keys it does the work of one causal block. The transfers are
    Transformer Engine's.
    """
    split, ranks, own = tape.split, tape.dims.context, sum(sizes)
    if ranks == 1 or split.context_exchange == "all-to-all":
        return (kernel,), (kernel._replace(backward=True),), 0
    ahead = kernel._replace(window=kernel.window and -(-kernel.window // ranks))
    back = ahead._replace(backward=True)
    if split.context_exchange == "all-gather":
        gathers = [LayerCollective("all_gather", s * ranks, _CONTEXT, _KV) for s in sizes]
        scatters = [gather._replace(op="reduce_scatter") for gather in gathers]
        return (*gathers, *[ahead] * ranks), (*gathers, *[back] * ranks, *scatters), own * ranks
    hop = LayerCollective("shift", own, _CONTEXT, _KV, "next")
    with_gradients = hop._replace(bytes=2 * own)
    # Each block's output is merged into the running one; backward adds up its gradients.
    merge = Elementwise(3 * kernel.batch * kernel.queries * kernel.heads * kernel.value_dim * 2)
    forward = (*(hop, ahead, merge) * (ranks - 1), ahead)
    backward = (hop, back, merge, *(with_gradients, back, merge) * (ranks - 2), hop, back, merge)
    return forward, backward, own * min(ranks - 1, 2)
