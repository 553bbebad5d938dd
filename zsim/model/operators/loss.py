"""Cross-entropy, in the forms that decide how many copies of the logits exist.

`in-place` counts accelerate's fp32 copy of the logits under DeepSpeed too, which makes none, and so
errs high there.
"""

from dataclasses import dataclass, replace

from zsim.hardware.kernels import Elementwise, Gemm
from zsim.model.operators.linear import Linear
from zsim.model.operators.operator import MatmulOperator, Operators, Sharded, TpPlacement
from zsim.model.operators.pointwise import Activation
from zsim.model.precision import FP32
from zsim.model.tape import (
    DeviceOp,
    Gradient,
    LayerCollective,
    Tape,
    Value,
    backward_gemms,
    elementwise,
)
from zsim.model.workload import Split

_CHUNKS = 8
"""A chunked loss usually has this many chunks."""
_TILE = 4096, 32768
"""These are the tokens and the words of one of TRL's tiles of logits."""


@dataclass(frozen=True, kw_only=True)
class Loss(MatmulOperator):
    """Compute the cross-entropy of logits. Autocast runs it in fp32."""

    is_loss = True
    upcasts: bool = True
    """If true, the model's code casts the logits to fp32 first."""
    is_split: bool = False
    """If true, each tensor rank has only its own part of the vocabulary."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (logits,), workload = inputs, tape.workload
        labels = tape.source("labels", (logits.rows,), "int64")
        totals = _totals(tape, logits.rows) if self.is_split else []
        wide, size, scratch = logits.elements * FP32, logits.bytes, 0
        outputs = [Value((1,), "fp32")]
        work: tuple[DeviceOp, ...]
        if workload.loss == "in-place":
            # One fp32 copy becomes the softmax, and then the gradient, which is cast back.
            outputs.append(Value(logits.shape, "fp32"))
            gradient = Gradient(inputs, (outputs[1], labels), elementwise(3 * wide + size))
            if tape.split.style.stepwise_loss:
                passes = 4 if tape.split.loss_fusion or workload.compile_loss else 8
                work = *elementwise(size + wide, passes * wide), *totals
            else:  # The model returns its logits too, and accelerate makes another fp32 copy.
                work = *elementwise(size + wide, wide), *totals, Elementwise(size + wide)
                scratch = wide
        elif workload.loss == "chunked" and not workload.compile_loss:
            # Each chunk is cast to fp32 in turn, and its log-probabilities are saved. Backward
            # frees them chunk by chunk, and only the room of the logits' gradient stays taken.
            outputs += [Value(logits.shape, logits.dtype) for _ in range(wide // max(size, 1) or 1)]
            each_chunk = elementwise(*(n // _CHUNKS for n in (size + wide, 2 * wide))) * _CHUNKS
            scratch = wide // _CHUNKS
            back = each_chunk + elementwise(2 * scratch) * _CHUNKS
            gradient = Gradient(inputs, (*outputs[1:], labels), back, 2 * scratch, outputs[1])
            work = *each_chunk, *totals
        elif workload.loss == "chunked":
            # Each chunk has a compiled kernel, and is freed as soon as its gradient is made.
            forward, backward = (elementwise(n * size // _CHUNKS) * _CHUNKS for n in (1, 2))
            gradient = Gradient(inputs, (logits, labels), backward, size // _CHUNKS, logits)
            work = *forward, *totals
        elif workload.loss in ("log-probs", "smoothed"):
            # The loss is outside the model, which returns fp32 logits. They are shifted in a copy.
            source = tape.cast(logits, "fp32")
            shifted = tape.pointwise("shift", source, kind="loss")
            softmax = tape.pointwise("log softmax", shifted, "output", kind="loss")
            if workload.loss == "smoothed":
                softmax = tape.pointwise("negate", softmax, kind="loss")
                inputs, needs = (softmax, source, shifted), (labels, softmax)
            else:  # The logits are kept for the metrics, through the reference's pass.
                inputs, needs = (softmax, source), (labels, source)
            gradient = Gradient((softmax,), needs, elementwise(softmax.bytes))
            work = Elementwise(labels.bytes), *totals
        elif workload.compile_loss:
            gradient = Gradient(inputs, (logits, labels), elementwise(2 * size))
            work = Elementwise(2 * size), *totals
        elif self.is_split and tape.split.style.decomposed_loss:
            source = tape.cast(logits, "fp32")
            softmax = _decomposed_log_softmax(tape, source)
            # Zeros with the labels' terms, the exponential and their sum lie beside the softmax.
            chain = elementwise(wide, 2 * wide, 3 * wide, 2 * wide)
            gradient = Gradient((softmax,), (softmax, labels), chain, 2 * wide)
            inputs, work = (softmax, source, logits), (Elementwise(labels.bytes), *totals)
        else:
            source = tape.cast(logits, "fp32" if self.upcasts or self.dtype else None)
            softmax = tape.pointwise("log softmax", source, "output", kind="loss")
            gradient = Gradient((softmax,), (labels,), elementwise(softmax.bytes))
            # The model's output holds the logits until the loss is known.
            inputs, work = (softmax, source, logits), (Elementwise(labels.bytes), *totals)
        return tape.record("loss", inputs, outputs, work, (gradient,), kind="loss", scratch=scratch)

    def shard(self, found: list[TpPlacement], split: Split) -> Sharded:
        if found == ["shard_features"] and split.loss_parallel:
            return replace(self, is_split=True), found, "replicate"
        return self, ["replicate"], "replicate"


@dataclass(frozen=True, kw_only=True)
class FusedLinearLoss(MatmulOperator):
    """Compute the head and the loss for one chunk of tokens at a time, as Liger does.

    Forward also makes both gradients, and keeps them until backward.
    """

    is_loss = True
    is_split: bool = False

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (source,), weight = inputs, self.parameter(tape, "weight")
        (vocab, hidden), rows = weight.shape, source.rows
        matrix = tape.autocast(weight, self.dtype)
        dtype = matrix.dtype
        chunk = min(rows, 1 << (-(-rows // -(-vocab // hidden)) - 1).bit_length())
        logits = Value((chunk, vocab), dtype)
        work: list[DeviceOp] = [Gemm(chunk, vocab, hidden, dtype), Elementwise(3 * logits.bytes)]
        work += _totals(tape, chunk) if self.is_split else []
        early = [Value(source.shape, source.dtype)]
        later: list[DeviceOp] = [Gemm(chunk, hidden, vocab, dtype)] if source.needs_gradient else []
        if weight.needs_gradient and not tape.workload.evaluates:
            # Each chunk's term is added to it in place.
            early.append(Value(weight.shape, weight.dtype))
            later += [Gemm(vocab, hidden, chunk, dtype), Elementwise(weight.bytes)]
        chunks, loss = -(-rows // chunk), Value((1,), "fp32")
        operands = source, matrix
        tape.record("linear", operands, (logits,), work * chunks, kind="matmul", kept=self.kept)
        gradients = [Gradient((source, weight), (early[0],), in_place=early[0])]
        reads, writes = (*operands, logits), (loss, *early)
        tape.record("early gradients", reads, writes, later * chunks, gradients, kind="loss")
        # The head's own gradient is the one made here, so it must be gone when that is counted.
        release = Gradient((loss,), tuple(early[1:]), in_place=True)
        return tape.record("loss", (loss,), (Value((1,), "fp32"),), (), (release,), kind="loss")

    def shard(self, found: list[TpPlacement], split: Split) -> Sharded:
        return replace(self, is_split=True), ["partial_grad"], "replicate"

    def spans_vocabulary(self) -> bool:
        return True

    def shard_dims(self) -> dict[str, int]:
        return {"weight": 0, "bias": 0}


@dataclass(frozen=True, kw_only=True)
class TiledLinearLoss(FusedLinearLoss):
    """Compute the head and the loss in tiles of tokens and words, as TRL does.

    Forward keeps only its input. Backward makes each tile again, and sums both gradients in fp32.
    """

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (states,), weight = inputs, self.parameter(tape, "weight")
        source = tape.pointwise("select labelled tokens", states, kind="loss")
        (vocab, hidden), dtype = weight.shape, self.dtype or weight.dtype
        tokens, words = min(source.rows, _TILE[0]), _TILE[1]
        scratch = Value((tokens, words), dtype).bytes
        for operand, rows in ((source, tokens), (weight, min(words, vocab))):
            scratch += Value((rows, hidden), dtype).bytes if operand.dtype != dtype else 0
        # Tiles are timed as if they were of one size.
        down, across = -(-source.rows // tokens), -(-vocab // words)
        tile = Gemm(-(-source.rows // down), -(-vocab // across), hidden, dtype)
        size, count = Value((tile.rows, tile.columns), dtype).bytes, down * across
        for_source, for_weight = backward_gemms(tile)
        again: list[DeviceOp] = [tile, Elementwise(2 * size), for_source]
        again += [for_weight] if weight.needs_gradient else []
        sums = (value for value in (source, weight) if value.needs_gradient)
        wide = sum(value.elements * FP32 for value in sums if value.dtype != "fp32")
        gradient = Gradient((source, weight), (source,), tuple(again * count), scratch + wide)
        work: list[DeviceOp] = [tile, Elementwise(size)] * count
        work += _totals(tape, source.rows) if self.is_split else []
        loss = (Value((1,), "fp32"),)
        operands, gradients = (source, weight), (gradient,)
        return tape.record(
            "linear", operands, loss, work, gradients, kind="matmul", scratch=scratch
        )


FUSED_LOSSES = {"fused": FusedLinearLoss, "tiled": TiledLinearLoss}
"""These values of `training.loss` take the head in, and never hold all the logits."""


def _decomposed_log_softmax(tape: Tape, source: Value) -> Value:
    """Record `loss_parallel`'s maximum, shift, exponential, sum and difference."""
    output, size = Value(source.shape, source.dtype), source.bytes
    work = elementwise(size, 2 * size, 2 * size, size, 2 * size)
    passed_on = (Gradient((source,), in_place=True),)
    return tape.record(
        "log softmax", (source,), (output,), work, passed_on, kind="loss", scratch=size
    )


def _totals(tape: Tape, rows: int) -> list[LayerCollective]:
    """Return the all-reduces of each token's largest logit, label's logit and softmax sum."""
    sizes = [count * rows * FP32 for count in ((1, 2) if tape.split.loss_fusion else (1, 1, 1))]
    return [LayerCollective("all_reduce", size, ("tensor",), "loss") for size in sizes]


def fuse_loss(operators: Operators, fused: type[FusedLinearLoss]) -> Operators:
    """Fuse the head, any soft cap and the loss into one operator, unless the head has LoRA."""
    for first, head in enumerate(operators):
        if isinstance(head, Linear) and head.spans_vocabulary() and not head.adapted:
            after = operators[first + 1]
            last = first + 1 + (isinstance(after, Activation) and after.function == "softcap")
            if isinstance(loss := operators[last], Loss):
                op = fused(module=head.module, inputs=head.inputs, outputs=loss.outputs)
                return (*operators[:first], op, *operators[last + 1 :])
    return operators
