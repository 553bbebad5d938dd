"""The work between a transformer's matrix products: the bytes it keeps and the bytes it moves.

The counts follow the kernels that eager PyTorch runs for Hugging Face's model code. A model given
by its sizes is taken as Llama's code if its MLP is gated, and otherwise as GPT with fused kernels.
"""

from typing import NamedTuple

from zsim.model.architecture import Architecture
from zsim.model.precision import FP32
from zsim.model.tensors import Model, Segment
from zsim.model.workload import Workload


class Tally(NamedTuple):
    """Bytes per token."""

    saved: float = 0
    forward: float = 0
    """Read and written."""
    backward: float = 0


def elementwise(model: Model, segment: Segment, workload: Workload) -> Tally:
    if not model.architecture:
        return Tally()
    code = _Code(model.architecture, segment, workload)
    if segment.is_block:
        parts = [*code.norms(), code.attention(), code.scores(), code.mlp(), code.residuals()]
    elif segment is model.segments[-1]:
        parts = [*code.norms(), code.head(), code.loss()]
    else:
        parts = code.norms()
    return Tally(*map(sum, zip(*parts, strict=True)))


def upcasts_logits(architecture: Architecture, workload: Workload) -> bool:
    """Whether the loss makes fp32 copies of the logits, instead of being one fused kernel."""
    eager_loss = architecture.family or architecture.gated_mlp
    return bool(eager_loss and architecture.causal and not workload.compile)


class _Code:
    def __init__(self, architecture: Architecture, segment: Segment, workload: Workload) -> None:
        self.a, self.segment, self.workload = architecture, segment, workload
        self.width = workload.precision.compute_bytes
        self.stream = workload.precision.parameter_bytes
        """Of the residual stream, which autocast leaves in fp32."""
        self.eager = not workload.compile
        self.trained = [t for t in segment.tensors if t.trainable]

    def norms(self) -> list[Tally]:
        norms = (
            m
            for m in self.segment.modules
            if m.kind == "norm" and "predictions" not in m.name.rpartition(".")[2]
        )
        heads = {"q_norm": self.a.heads, "k_norm": self.a.kv_heads}
        return [
            self._norm(
                m.tensors[0].elements * heads.get(m.name.rpartition(".")[2], 1),
                m.tensors[0].trainable,
            )
            for m in norms
        ]

    def _norm(self, size: int, trains: bool) -> Tally:
        if not (self.a.gated_mlp and self.eager):
            return Tally(size * self.stream, 2 * size * self.stream, 4 * size * self.stream)
        # RMSNorm as six kernels in fp32. Gemma keeps the normalized values in fp32 too.
        normalized = (FP32 if self.a.family == "gemma2" else self.stream) * trains
        return Tally(size * (FP32 + normalized), 9 * size * FP32, 20 * size * FP32)

    def _input(self, products: int, trains: bool) -> int:
        """A product keeps its input only for its weight's gradient; autocast casts it for each."""
        apart = self.workload.precision.autocast and self.a.gated_mlp and self.eager
        return self.a.hidden * self.width * (products if apart else 1) * trains

    def attention(self) -> Tally:
        a, unfused = self.a, self.workload.attention == "unfused"
        queries, keys = a.heads * a.head_dim * self.width, a.kv_heads * a.head_dim * self.width
        saved = 2 * queries + 2 * (queries if unfused else keys)
        if a.family in ("phi3", "gpt_neox") and self.eager and not unfused:
            # The values are a view that keeps the fused projection whole, and the output is copied.
            saved += 2 * queries + keys
        rotated = (queries + keys) * (a.gated_mlp or a.family == "gpt_neox")
        passes = (10, 12) if self.eager else (2, 2)
        return Tally(saved + self._input(3, bool(self.trained)), *(n * rotated for n in passes))

    def scores(self) -> Tally:
        if self.workload.attention == "flash":
            return Tally(self.a.heads * FP32)
        a, count = self.a, self.a.heads * self.workload.sequence_length
        wide = FP32 * (self.width != FP32 and (a.gated_mlp or a.family == "gpt_neox"))
        capped = self.width * (a.family == "gemma2")
        dropped = (1 + self.width) * bool(a.attention_dropout)
        moved = count * (self.width + wide)
        return Tally(count * (self.width + wide + capped + dropped), 8 * moved, 10 * moved)

    def mlp(self) -> Tally:
        a = self.a
        if a.gated_mlp:
            kept, forward, backward = (3, 5, 9) if self.eager else (2, 3, 5)
        elif a.activation == "gelu_new" and self.eager:  # A formula of eight kernels.
            kept, forward, backward = 4, 18, 30
        else:
            kept, forward, backward = 1, 2, 3
        trains = any({a.ffn, 2 * a.ffn} & set(t.shape) for t in self.trained)
        inner = a.ffn * self.width * a.active_experts
        routed = a.hidden * (self.width + FP32) * a.active_experts * (a.experts > 1)
        saved = inner * (kept + trains) + self._input(2, trains) + routed
        return Tally(saved, forward * inner + 4 * routed, backward * inner + 4 * routed)

    def residuals(self) -> Tally:
        masks = 2 * self.a.hidden * bool(self.a.residual_dropout)
        moved = 2 * 3 * self.a.hidden * self.stream
        return Tally(masks, moved + 2 * masks * self.width, moved + 2 * masks * self.width)

    def head(self) -> Tally:
        transform = self.a.hidden * self.width * 2 * (self.a.family == "bert")
        return Tally(self._input(1, bool(self.trained)) + transform)

    def loss(self) -> Tally:
        vocab = self.a.vocab
        if not upcasts_logits(self.a, self.workload):
            return Tally(vocab * self.width, 2 * vocab * self.width, 3 * vocab * self.width)
        capped = vocab * self.width * (self.a.family == "gemma2")
        return Tally(
            vocab * FP32 + capped,
            vocab * (self.width + 4 * FP32),
            vocab * (self.width + 5 * FP32),
        )
