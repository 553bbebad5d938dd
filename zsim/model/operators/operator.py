"""What all operators share."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from zsim.model.tape import Tape, Value
from zsim.model.workload import Split

HIDDEN_STATES = "hidden states"
"""A graph receives the previous graph's output under this name."""
TpPlacement = Literal["replicate", "partial_grad", "shard_tokens", "shard_features", "partial"]
"""A value lies on the tensor axis as PyTorch's Replicate, Shard(0), Shard(-1) or Partial.

A `partial_grad` value is replicated, but each rank makes only one term of its gradient.
"""
Sharded = tuple["Operator", list[TpPlacement], TpPlacement]
"""This is one rank's operator, the placements that its inputs need, and that of its outputs."""


@dataclass(frozen=True, kw_only=True)
class Operator:
    """An operator is one step of forward, as data. Shapes follow from its inputs and weights."""

    module: str
    """It runs in this module, whose name is relative to its graph's prefix."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """Inputs and outputs are names of values, which hold within one graph."""
    checkpoint: str | None = None
    """If set, it lies in this activation checkpoint, which backward runs again."""
    kept: bool = False
    """If true, selective recomputation saves its result instead."""
    in_tower: bool = False
    """If true, it works on images, and is left out where there are none."""
    is_router: bool = False
    """If true, selective recomputation runs it again, and does not count it among its kind."""
    is_attention: ClassVar[bool] = False
    is_loss: ClassVar[bool] = False

    def run(self, tape: Tape, *inputs: Value) -> Value | tuple[Value, ...]:
        """Record its kernels and collectives on the tape, and return its outputs."""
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
        """Return the dimension along which the tensor axis shards each parameter that it does."""
        return {}

    def parameter(self, tape: Tape, name: str) -> Value:
        """Return its module's parameter of this name."""
        return tape.parameters[self.path(name)]

    def optional_parameter(self, tape: Tape, name: str) -> Value | None:
        """Return its module's parameter of this name, or None if there is none."""
        return tape.parameters.get(self.path(name))

    def path(self, name: str) -> str:
        """Return the name of its module's parameter or child, relative to the graph's prefix."""
        return f"{self.module}.{name}" if self.module else name


@dataclass(frozen=True, kw_only=True)
class MatmulOperator(Operator):
    """Operators of this kind consist of GEMMs, which autocast runs in 16 bits."""

    dtype: str | None = None
    """If set, its operands are cast to this."""
    fp8: bool = False
    """If true, they are then cast to fp8 as well."""


Operators = tuple[Operator, ...]


def between_layers(split: Split) -> TpPlacement:
    """Return the placement of the hidden states outside the tensor-parallel layers."""
    return "shard_tokens" if split.sequence else "replicate"
