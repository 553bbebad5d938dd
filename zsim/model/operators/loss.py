"""Cross-entropy, in the forms that decide how many copies of the logits exist."""

from dataclasses import dataclass

from zsim.hardware.kernels import Product, Sweep
from zsim.model.operators.operator import Multiplying
from zsim.model.precision import FP32
from zsim.model.tape import Exchange, Gradient, Tape, Value, Work

_CHUNKS = 8
"""torchtune's default."""


@dataclass(frozen=True, kw_only=True)
class Loss(Multiplying):
    """Of logits. Autocast runs it in fp32."""

    upcasts: bool = True
    """Whether the model's code casts the logits to fp32 first."""
    is_split: bool = False
    """Whether each tensor rank has only its own part of the vocabulary."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (logits,), workload = inputs, tape.workload
        labels = tape.source("labels", (logits.rows,), "int64")
        totals = _totals(tape, logits.rows) if self.is_split else []
        wide, size = logits.elements * FP32, logits.bytes
        if workload.loss == "in-place":
            # One fp32 copy becomes the softmax, and then the gradient, which is cast back.
            softmax = Value(logits.shape, "fp32")
            gradient = Gradient(inputs, (softmax, labels), (Sweep(3 * wide + size),))
            cast = Sweep(size + wide)
            if workload.split.style == "megatron":  # Its own is a chain of operators.
                passes = 4 if workload.split.loss_fusion or workload.compile else 8
                work: list[Sweep | Exchange] = [cast, Sweep(passes * wide), *totals]
                return _record(tape, inputs, work, gradient, softmax)
            # The model returns its logits too, and accelerate makes a second fp32 copy of them.
            work = [cast, Sweep(wide), *totals, cast]
            return _record(tape, inputs, work, gradient, softmax, scratch=wide)
        if workload.loss == "chunked":
            # Each chunk has a compiled kernel, and is freed as soon as its gradient is made.
            forward, backward = ([Sweep(n * size // _CHUNKS)] * _CHUNKS for n in (1, 2))
            gradient = Gradient(inputs, (logits, labels), tuple(backward), size // _CHUNKS, logits)
            return _record(tape, inputs, [*forward, *totals], gradient)
        if workload.compile:
            gradient = Gradient(inputs, (logits, labels), (Sweep(2 * size),))
            return _record(tape, inputs, [Sweep(2 * size), *totals], gradient)
        source = tape.cast(logits, "fp32" if self.upcasts or self.dtype else None)
        softmax = tape.pointwise("log softmax", source, "output", kind="loss")
        gradient = Gradient((softmax,), (labels,), (Sweep(softmax.bytes),))
        # The model's output holds the logits until the loss is known.
        return _record(tape, (softmax, source, logits), [Sweep(labels.bytes), *totals], gradient)


@dataclass(frozen=True, kw_only=True)
class HeadWithLoss(Multiplying):
    """Liger's fused linear cross-entropy: the logits exist for one chunk of tokens at a time.

    Forward also makes both gradients, and keeps them until backward.
    """

    is_split: bool = False

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (source,), weight = inputs, self.parameter(tape, "weight")
        (vocab, hidden), rows = weight.shape, source.rows
        matrix = tape.autocast(weight, self.dtype)
        dtype = matrix.dtype
        chunk = min(rows, 1 << (-(-rows // -(-vocab // hidden)) - 1).bit_length())
        logits = Value((chunk, vocab), dtype)
        work: list[Work] = [Product(chunk, vocab, hidden, dtype), Sweep(3 * logits.bytes)]
        work += _totals(tape, chunk) if self.is_split else []
        early = [Value(source.shape, source.dtype)]
        later: list[Work] = [Product(chunk, hidden, vocab, dtype)] if source.needs_gradient else []
        if weight.needs_gradient:  # Each chunk's product is added to it in place.
            early.append(Value(weight.shape, weight.dtype))
            later += [Product(vocab, hidden, chunk, dtype), Sweep(weight.bytes)]
        chunks, loss = -(-rows // chunk), Value((1,), "fp32")
        tape.record(
            *("linear", (source, matrix), (logits,), work * chunks), kind="matmul", kept=self.kept
        )
        gradient = Gradient((source, weight), (early[0],), in_place=early[0])
        # The head's own gradient is the one made here, so it must be gone when that is counted.
        handing_over = Value((1,), "fp32")
        tape.record(
            *(
                "early gradients",
                (source, matrix, logits),
                (loss, *early),
                later * chunks,
                (gradient,),
            ),
            kind="loss",
        )
        release = Gradient((loss,), tuple(early[1:]), in_place=True)
        return tape.record("loss", (loss,), (handing_over,), (), (release,), kind="loss")

    def cuts(self) -> dict[str, int]:
        return {"weight": 0, "bias": 0}


def _totals(tape: Tape, rows: int) -> list[Exchange]:
    """Each token's largest logit, its label's logit, and its sum of exponentials."""
    counts = (1, 2) if tape.workload.split.loss_fusion else (1, 1, 1)
    return [Exchange("all_reduce", count * rows * FP32, ("tensor",), "loss") for count in counts]


def _record(
    tape: Tape,
    inputs: tuple[Value, ...],
    work: list[Sweep | Exchange],
    gradient: Gradient,
    kept: Value | None = None,
    scratch: int = 0,
) -> Value:
    outputs = [Value((1,), "fp32"), *([kept] if kept else [])]
    return tape.record("loss", inputs, outputs, work, (gradient,), kind="loss", scratch=scratch)
