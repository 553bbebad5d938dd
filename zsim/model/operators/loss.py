"""Cross-entropy, in the forms that decide how many copies of the logits exist."""

from dataclasses import dataclass, replace

from zsim.hardware.kernels import Elementwise, Gemm
from zsim.model.operators.linear import Linear
from zsim.model.operators.operator import MatmulOperator, Operator, Operators, Sharded, TpPlacement
from zsim.model.operators.pointwise import Activation
from zsim.model.precision import FP32
from zsim.model.tape import DeviceOp, Gradient, LayerCollective, Tape, Value
from zsim.model.workload import Split

_CHUNKS = 8
"""torchtune's default."""


@dataclass(frozen=True, kw_only=True)
class Loss(MatmulOperator):
    """Of logits. Autocast runs it in fp32."""

    is_loss = True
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
            gradient = Gradient(inputs, (softmax, labels), (Elementwise(3 * wide + size),))
            cast = Elementwise(size + wide)
            if tape.split.style.stepwise_loss:
                passes = 4 if tape.split.loss_fusion or workload.compile else 8
                work: list[Elementwise | LayerCollective] = [
                    cast,
                    Elementwise(passes * wide),
                    *totals,
                ]
                return _record(tape, inputs, work, gradient, softmax)
            # The model returns its logits too, and accelerate makes a second fp32 copy of them.
            work = [cast, Elementwise(wide), *totals, cast]
            return _record(tape, inputs, work, gradient, softmax, scratch=wide)
        if workload.loss == "chunked":
            # Each chunk has a compiled kernel, and is freed as soon as its gradient is made.
            forward, backward = ([Elementwise(n * size // _CHUNKS)] * _CHUNKS for n in (1, 2))
            gradient = Gradient(inputs, (logits, labels), tuple(backward), size // _CHUNKS, logits)
            return _record(tape, inputs, [*forward, *totals], gradient)
        if workload.compile:
            gradient = Gradient(inputs, (logits, labels), (Elementwise(2 * size),))
            return _record(tape, inputs, [Elementwise(2 * size), *totals], gradient)
        source = tape.cast(logits, "fp32" if self.upcasts or self.dtype else None)
        softmax = tape.pointwise("log softmax", source, "output", kind="loss")
        gradient = Gradient((softmax,), (labels,), (Elementwise(softmax.bytes),))
        # The model's output holds the logits until the loss is known.
        return _record(
            tape, (softmax, source, logits), [Elementwise(labels.bytes), *totals], gradient
        )

    def shard(self, found: list[TpPlacement], split: Split) -> Sharded:
        if found == ["shard_features"] and split.loss_parallel:
            return replace(self, is_split=True), found, "replicate"
        return self, ["replicate"], "replicate"


@dataclass(frozen=True, kw_only=True)
class FusedLinearLoss(MatmulOperator):
    """Liger's fused linear cross-entropy: the logits exist for one chunk of tokens at a time.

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
        if weight.needs_gradient:  # Each chunk's product is added to it in place.
            early.append(Value(weight.shape, weight.dtype))
            later += [Gemm(vocab, hidden, chunk, dtype), Elementwise(weight.bytes)]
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

    def shard(self, found: list[TpPlacement], split: Split) -> Sharded:
        return replace(self, is_split=True), ["partial_grad"], "replicate"

    def spans_vocabulary(self) -> bool:
        return True

    def shard_dims(self) -> dict[str, int]:
        return {"weight": 0, "bias": 0}


def _totals(tape: Tape, rows: int) -> list[LayerCollective]:
    """Each token's largest logit, its label's logit, and its sum of exponentials."""
    counts = (1, 2) if tape.split.loss_fusion else (1, 1, 1)
    return [
        LayerCollective("all_reduce", count * rows * FP32, ("tensor",), "loss") for count in counts
    ]


def _record(
    tape: Tape,
    inputs: tuple[Value, ...],
    work: list[Elementwise | LayerCollective],
    gradient: Gradient,
    kept: Value | None = None,
    scratch: int = 0,
) -> Value:
    outputs = [Value((1,), "fp32"), *([kept] if kept else [])]
    return tape.record("loss", inputs, outputs, work, (gradient,), kind="loss", scratch=scratch)


def fuse_loss(operators: Operators) -> Operators:
    """A soft cap between the two goes into the kernel. An adapted head cannot be fused."""
    for first, head in enumerate(operators):
        if isinstance(head, Linear) and head.is_head and not head.adapted:
            last = first + (2 if _is_softcap(operators[first + 1]) else 1)
            if isinstance(loss := operators[last], Loss):
                fused = FusedLinearLoss(
                    module=head.module, inputs=head.inputs, outputs=loss.outputs
                )
                return (*operators[:first], fused, *operators[last + 1 :])
    return operators


def _is_softcap(operator: Operator) -> bool:
    return isinstance(operator, Activation) and operator.function == "softcap"
