"""Tensor parallelism: a collective appears wherever a value is not placed as its reader needs."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from zsim.model.operators.low_precision import cast_with_known_scale
from zsim.model.operators.operator import (
    HIDDEN_STATES,
    Operator,
    Operators,
    TpPlacement,
    between_layers,
)
from zsim.model.tape import ELEMENT_BYTES, LayerCollective, Tape, Value
from zsim.model.workload import Split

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
    """Move a value from one placement on the tensor axis to another."""

    source: TpPlacement
    target: TpPlacement
    fp8: bool = False
    """If true, its all-gather, in forward or in backward, carries fp8."""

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
        gemm: Literal["next", "previous"] = "next" if op == "all_gather" else "previous"
        return collective._replace(overlaps=gemm, pieces=tape.dims.tensor)


def tensor_parallel(operators: Operators, split: Split) -> tuple[Operators, set[str]]:
    """Return one rank's operators, and the modules that see only some of the tokens or heads.

    The hidden states enter and leave a graph in the same placement.
    """
    usual = between_layers(split)
    placements = {HIDDEN_STATES: usual}
    sharded: list[Operator] = []
    partial_modules: set[str] = set()

    def redistributed(name: str, target: TpPlacement, module: str) -> str:
        """Return the name of the value as `target`. All its readers share one collective."""
        source, new = placements[name], f"{name} {target}"
        if source == target:
            return name
        if (source, target) == ("partial", "partial_grad"):
            return redistributed(redistributed(name, usual, module), target, module)
        if new not in placements:
            # A sum is finished in the module that made its terms.
            module = sharded[-1].module if source == "partial" else module
            move = partial(Redistribute, module=module, source=source, target=target)
            sharded.append(move(inputs=(name,), outputs=(new,)))
            placements[new] = target
        return new

    for operator in operators:
        own, needs, gives = operator.shard([placements[name] for name in operator.inputs], split)
        inputs = [redistributed(*pair, own.module) for pair in zip(own.inputs, needs, strict=True)]
        sharded.append(replace(own, inputs=tuple(inputs)))
        placements |= dict.fromkeys(own.outputs, gives)
        adds_bias_to_own_tokens = gives == "partial" and split.sequence
        if gives in ("shard_tokens", "shard_features") or adds_bias_to_own_tokens:
            partial_modules.add(own.module)
    if not any(operator.is_loss for operator in operators):
        redistributed(sharded[-1].outputs[0], usual, sharded[-1].module)
    return tuple(sharded), partial_modules
