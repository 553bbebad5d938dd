"""Writes a segment's operators and its tensors together, so that the two cannot disagree."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from zsim.model.model import (
    Architecture,
    Graph,
    Model,
    NamedParameter,
    assemble,
    check_tensor_count,
)
from zsim.model.operators.linear import Embedding, Linear
from zsim.model.operators.operator import HIDDEN_STATES, Operator
from zsim.model.operators.pointwise import Add, Dropout, Norm, NormStyle, Slice
from zsim.model.tape import Shape
from zsim.model.tensors import ModuleKind

Config = Mapping[str, Any]


class Builder:
    """A builder collects one segment's operators. Its methods take and return names of values.

    Call them in the order of forward. `registered` lists prefixes of module names in the order of
    `named_parameters()`, where that differs from the order of the calls.
    """

    def __init__(self, hidden: int, registered: Sequence[str] = ()) -> None:
        self.registered = registered
        self.operators: list[Operator] = []
        self.widths = {HIDDEN_STATES: hidden}
        self.calls: dict[str, ModuleKind] = {}
        self.shapes: dict[str, dict[str, Shape]] = {}
        self.ties: dict[str, str] = {}
        """This maps a tensor's name here to the full name of the tensor that it is tied to."""

    def add(
        self, kind: type[Operator], module: str, *inputs: str, width: int = 0, **fields: Any
    ) -> str:
        """Add an operator whose one output is `width` wide, or as wide as its first input."""
        name = self._new(width or self.widths[inputs[0]])
        self.operators.append(kind(module=module, inputs=inputs, outputs=(name,), **fields))
        return name

    def declare(self, module: str, kind: ModuleKind | None, **shapes: Shape) -> None:
        """Register a module's parameters. A module without a `kind` is never called."""
        self.shapes[module] = shapes
        if kind:
            self.calls[module] = kind

    def linear(
        self, module: str, source: str, width: int, bias: bool = False, **fields: Any
    ) -> str:
        """Add a linear layer with `width` output features. `fields` are those of `Linear`."""
        shape = (width, self.widths[source])
        weight = shape[::-1] if fields.get("transposed") else shape
        self.declare(module, "linear", weight=weight, **({"bias": (width,)} if bias else {}))
        return self.add(Linear, module, source, width=width, **fields)

    def norm(
        self, module: str, source: str, style: NormStyle, bias: bool = False, width: int = 0
    ) -> str:
        """Add a norm over runs of `width` features, or over all of them."""
        shape = (width or self.widths[source],)
        self.declare(module, "norm", weight=shape, **({"bias": shape} if bias else {}))
        return self.add(Norm, module, source, style=style)

    def lookup(self, module: str, ids: str, rows: int, is_vocabulary: bool = False) -> str:
        """Add an embedding table with so many `rows`."""
        hidden = self.widths[HIDDEN_STATES]
        self.declare(module, "embedding", weight=(rows, hidden))
        return self.add(Embedding, module, ids, width=hidden, is_vocabulary=is_vocabulary)

    def slices(self, module: str, source: str, *widths: int, unit: int = 1) -> tuple[str, ...]:
        """Split the features of `source` into parts of these widths."""
        names = tuple(map(self._new, widths))
        operator = Slice(module=module, inputs=(source,), outputs=names, widths=widths, unit=unit)
        self.operators.append(operator)
        return names

    def dropout(self, module: str, source: str, rate: float) -> str:
        """Add dropout, unless the rate is 0."""
        return self.add(Dropout, module, source) if rate else source

    def residual(self, states: str, update: str, dropout: float = 0.0) -> str:
        """Add a sublayer's `update` to the hidden states, after any dropout."""
        return self.add(Add, "", states, self.dropout("", update, dropout))

    def modules_as_registered(self) -> list[str]:
        """Return the modules' names in the order of `named_parameters()`."""

        def place(module: str) -> int:
            fits = [n for n in self.registered if module == n or module.startswith(f"{n}.")]
            return self.registered.index(max(fits, key=len)) if fits else len(self.registered)

        return sorted(self.shapes, key=place)

    def _new(self, width: int) -> str:
        name = f"v{len(self.widths)}"
        self.widths[name] = width
        return name


class ModelSpec(NamedTuple):
    """A family returns this: its blocks, and the segments before and after them."""

    architecture: Architecture
    before: Builder
    block_prefix: str
    blocks: list[Builder]
    after: Builder


def build_model(name: str, spec: ModelSpec) -> Model:
    """Return the model that `spec` describes. Blocks with one builder share their operators."""
    architecture, before, block_prefix, blocks, after = spec
    numbered = ((f"{block_prefix}.{number}.", block) for number, block in enumerate(blocks))
    parts = [("", before), *numbered, ("", after)]
    leaves = {
        part: [
            (f"{module}.{leaf}", shape)
            for module in part.modules_as_registered()
            for leaf, shape in part.shapes[module].items()
        ]
        for part in {before, *blocks, after}
    }
    check_tensor_count(sum(len(leaves[part]) for _, part in parts), "model")
    rows = [
        NamedParameter(prefix + leaf, shape, tied_to=part.ties.get(leaf))
        for prefix, part in parts
        for leaf, shape in leaves[part]
    ]
    calls = {prefix + module: kind for prefix, part in parts for module, kind in part.calls.items()}
    operators = {part: tuple(part.operators) for part in leaves}
    graphs = tuple(Graph(prefix, operators[part]) for prefix, part in parts)
    return replace(assemble(name, rows, calls), architecture=architecture, graphs=graphs)
