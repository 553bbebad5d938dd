"""What all operators share."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from zsim.model.tape import Tape, Value
from zsim.model.workload import Split

HIDDEN_STATES = "hidden states"
"""The name of the value that a graph receives from the graph before it."""
TpPlacement = Literal["replicate", "partial_grad", "shard_tokens", "shard_features", "partial"]
"""How a value lies on the tensor axis: as PyTorch's Replicate, Shard(0), Shard(-1) and Partial.

A `partial_grad` value is replicated, but each rank makes only one term of its gradient.
"""
Sharded = tuple["Operator", list[TpPlacement], TpPlacement]
"""One tensor rank's operator, the placements that its inputs need, and that of its outputs."""


@dataclass(frozen=True, kw_only=True)
class Operator:
    """One step of forward, as plain data. Shapes and dtypes follow from its inputs and weights."""

    module: str
    """The module that it runs in, below its graph's prefix."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """Names of values, which hold within one graph."""
    checkpoint: str | None = None
    """The region that backward runs again, if it lies in one."""
    kept: bool = False
    """Whether its result is kept through that, as selective recomputation does."""
    is_attention: ClassVar[bool] = False
    is_loss: ClassVar[bool] = False

    def run(self, tape: Tape, *inputs: Value) -> Value | tuple[Value, ...]:
        """Record its calls, and return its outputs."""
        raise NotImplementedError

    def shard(self, found: list[TpPlacement], split: Split) -> Sharded:
        """Return how the operator runs under tensor parallelism, given its inputs' placements.

        The default suits an operator that works on each token, or on each head, by itself.
        """
        if "shard_features" in found:
            needs: list[TpPlacement] = ["partial_grad" if p == "shard_tokens" else p for p in found]
            return self, needs, "shard_features"
        common = "replicate" if "replicate" in found else between_layers(split)
        return self, [common] * len(found), common

    def spans_vocabulary(self) -> bool:
        """Return whether its sharded dimension is the vocabulary, which may be padded."""
        return False

    def is_kept(self, nth: int) -> bool:
        """Return whether selective recomputation keeps the block's `nth` operator of this kind."""
        return False

    def shard_dims(self) -> dict[str, int]:
        """For each of its module's parameters that the tensor axis divides, the dimension."""
        return {}

    def parameter(self, tape: Tape, name: str) -> Value:
        return tape.parameters[self.path(name)]

    def optional_parameter(self, tape: Tape, name: str) -> Value | None:
        return tape.parameters.get(self.path(name))

    def path(self, name: str) -> str:
        return f"{self.module}.{name}" if self.module else name


@dataclass(frozen=True, kw_only=True)
class MatmulOperator(Operator):
    """An operator made of matrix products, which autocast runs in 16 bits."""

    dtype: str | None = None
    """What its operands are cast to."""
    fp8: bool = False
    """Whether they are then cast to fp8 as well."""


Operators = tuple[Operator, ...]


def between_layers(split: Split) -> TpPlacement:
    """Return the placement of the hidden states outside the tensor-parallel layers."""
    return "shard_tokens" if split.sequence else "replicate"
