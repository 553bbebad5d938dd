"""The collective that takes a value from one placement on the tensor axis to another."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from zsim.model.operators.fp8 import cast_with_known_scale
from zsim.model.operators.operator import Operator
from zsim.model.tape import ELEMENT_BYTES, Exchange, Tape, Value


class Placement(Enum):
    WHOLE = auto()
    """The same on every tensor rank, and so is its gradient."""
    SHARED = auto()
    """The same on every tensor rank, but each makes only a part of its gradient."""
    TOKENS = auto()
    """Each rank has some of the rows."""
    FEATURES = auto()
    """Each rank has some of the columns."""
    PARTIAL = auto()
    """Each rank has one term of a sum."""


_COLLECTIVES: dict[tuple[Placement, Placement], tuple[str | None, str | None]] = {
    (Placement.WHOLE, Placement.SHARED): (None, "all_reduce"),
    (Placement.TOKENS, Placement.SHARED): ("all_gather", "reduce_scatter"),
    (Placement.FEATURES, Placement.SHARED): ("all_gather", "reduce_scatter"),
    (Placement.PARTIAL, Placement.WHOLE): ("all_reduce", None),
    (Placement.PARTIAL, Placement.TOKENS): ("reduce_scatter", "all_gather"),
    (Placement.WHOLE, Placement.TOKENS): (None, "all_gather"),
    (Placement.TOKENS, Placement.WHOLE): ("all_gather", None),
    (Placement.FEATURES, Placement.WHOLE): ("all_gather", None),
}


@dataclass(frozen=True, kw_only=True)
class Redistribute(Operator):
    source: Placement
    target: Placement
    fp8: bool = False
    """Whether its all-gather, in forward or in backward, carries fp8."""

    def run(self, tape: Tape, *inputs: Value) -> Value:
        (value,), split = inputs, tape.workload.split
        rows, width = value.rows, value.width
        if self.source is Placement.TOKENS:
            rows *= split.tensor
        if self.source is Placement.FEATURES:
            width *= split.tensor
        elements = rows * width
        if self.target is Placement.TOKENS:
            rows = -(-rows // split.tensor)
        forward, backward = (
            self._exchange(tape, op, elements, value.dtype) if op else None
            for op in _COLLECTIVES[self.source, self.target]
        )
        if self.fp8 and self.source is Placement.TOKENS:
            value = cast_with_known_scale(tape, value)
        feeds_product = self.target is Placement.SHARED and self.source is not Placement.FEATURES
        if backward and feeds_product and split.style == "megatron":
            backward = backward._replace(beside="previous", pieces=0)  # The weight's gradient.
        output = tape.exchange(value, (rows, width), forward, backward, self.kept)
        if forward and feeds_product and split.style == "megatron":
            # Megatron saves only its own tokens, and gathers again beside the input's gradient.
            again = forward._replace(beside="next", pieces=0)
            output.remade_by = replace(tape.nodes[-1], work=(again,))
        return output

    def _exchange(self, tape: Tape, op: str, elements: int, dtype: str) -> Exchange:
        size = elements * ELEMENT_BYTES["fp8" if self.fp8 and op == "all_gather" else dtype]
        exchange, split = Exchange(op, size, ("tensor",), "activations"), tape.workload.split
        if not split.tensor_overlap or op == "all_reduce":
            return exchange
        if op == "all_gather":
            return exchange._replace(beside="next", pieces=split.tensor)
        return exchange._replace(beside="previous", pieces=split.tensor)
