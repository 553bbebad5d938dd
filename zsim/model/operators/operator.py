"""What all operators share."""

from dataclasses import dataclass
from typing import Literal

from zsim.model.tape import Tape, Value

STREAM = "stream"
"""The name of the value that a graph receives from the graph before it."""
Cut = Literal["outputs", "inputs"]
"""The side of a weight that tensor parallelism divides: Megatron's column and row parallel."""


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

    def run(self, tape: Tape, *inputs: Value) -> Value | tuple[Value, ...]:
        """Record its calls, and return its outputs."""
        raise NotImplementedError

    def cuts(self) -> dict[str, int]:
        """For each of its module's parameters that the tensor axis divides, the dimension."""
        return {}

    def parameter(self, tape: Tape, name: str) -> Value:
        return tape.parameters[self.path(name)]

    def optional_parameter(self, tape: Tape, name: str) -> Value | None:
        return tape.parameters.get(self.path(name))

    def path(self, name: str) -> str:
        return f"{self.module}.{name}" if self.module else name


@dataclass(frozen=True, kw_only=True)
class Multiplying(Operator):
    """An operator made of matrix products, which autocast runs in 16 bits."""

    dtype: str | None = None
    """What its operands are cast to."""
    fp8: bool = False
    """Whether they are then cast to fp8 as well."""


Operators = tuple[Operator, ...]
