"""The collective that takes a value from one placement on the tensor axis to another."""

from dataclasses import dataclass, replace

from zsim.model.operators.low_precision import cast_with_known_scale
from zsim.model.operators.operator import Operator, TpPlacement
from zsim.model.tape import ELEMENT_BYTES, LayerCollective, Tape, Value

_COLLECTIVES: dict[tuple[TpPlacement, TpPlacement], tuple[str | None, str | None]] = {
    ("replicate", "partial_grad"): (None, "all_reduce"),
    ("shard_tokens", "partial_grad"): ("all_gather", "reduce_scatter"),
    ("shard_features", "partial_grad"): ("all_gather", "reduce_scatter"),
    ("partial", "replicate"): ("all_reduce", None),
    ("partial", "shard_tokens"): ("reduce_scatter", "all_gather"),
    ("replicate", "shard_tokens"): (None, "all_gather"),
    ("shard_tokens", "replicate"): ("all_gather", None),
    ("shard_features", "replicate"): ("all_gather", None),
}


@dataclass(frozen=True, kw_only=True)
class Redistribute(Operator):
    source: TpPlacement
    target: TpPlacement
    fp8: bool = False
    """Whether its all-gather, in forward or in backward, carries fp8."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (value,), split = inputs, tape.split
        rows, width = value.rows, value.width
        if self.source == "shard_tokens":
            rows *= tape.dims.tensor
        if self.source == "shard_features":
            width *= tape.dims.tensor
        elements = rows * width
        if self.target == "shard_tokens":
            rows = -(-rows // tape.dims.tensor)
        forward, backward = (
            self._collective(tape, op, elements, value.dtype) if op else None
            for op in _COLLECTIVES[self.source, self.target]
        )
        if self.fp8 and self.source == "shard_tokens":
            value = cast_with_known_scale(tape, value)
        feeds_gemm = self.target == "partial_grad" and self.source != "shard_features"
        if backward and feeds_gemm and split.style.overlaps_input_gradient:
            backward = backward._replace(overlaps="previous", pieces=0)  # The weight's gradient.
        output = tape.communicate(value, (rows, width), forward, backward, self.kept)
        if forward and feeds_gemm and split.style.regathers_inputs:
            # The second gather overlaps the GEMM of the input's gradient.
            again = forward._replace(overlaps="next", pieces=0)
            output.remade_by = replace(tape.nodes[-1], work=(again,))
        return output

    def is_kept(self, nth: int) -> bool:
        return (self.source, self.target) == ("partial", "shard_tokens")  # A reduce-scatter.

    def _collective(self, tape: Tape, op: str, elements: int, dtype: str) -> LayerCollective:
        size = elements * ELEMENT_BYTES["fp8" if self.fp8 and op == "all_gather" else dtype]
        collective = LayerCollective(op, size, ("tensor",), "activations")
        if not tape.split.tensor_overlap or op == "all_reduce":
            return collective
        gathers = op == "all_gather"
        return collective._replace(
            overlaps="next" if gathers else "previous", pieces=tape.dims.tensor
        )
