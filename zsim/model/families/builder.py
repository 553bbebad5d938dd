"""Writes a segment's operators and its tensors together, so that the two cannot disagree."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from zsim.model.images import Patching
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

    def add_each(
        self, kind: type[Operator], module: str, *inputs: str, **fields: Any
    ) -> tuple[str, ...]:
        """Add an operator that has an output for each input, and as wide."""
        names = tuple(self._new(self.widths[name]) for name in inputs)
        self.operators.append(kind(module=module, inputs=inputs, outputs=names, **fields))
        return names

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
        self,
        module: str,
        source: str,
        style: NormStyle,
        bias: bool = False,
        width: int = 0,
        **fields: Any,
    ) -> str:
        """Add a norm over runs of `width` features, or over all of them."""
        shape = (width or self.widths[source],)
        self.declare(module, "norm", weight=shape, **({"bias": shape} if bias else {}))
        return self.add(Norm, module, source, style=style, **fields)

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

        places = {name: number for number, name in enumerate(self.registered)}

        def place(module: str) -> int:
            while module and module not in places:
                module = module.rpartition(".")[0]
            return places.get(module, len(self.registered))

        return sorted(self.shapes, key=place)

    def rename(self, old: str, new: str) -> None:
        """Give a module, and all that lies in it, another name."""
        moved = partial(_moved, old=old, new=new)
        self.operators = [replace(op, module=moved(op.module)) for op in self.operators]
        self.calls = {moved(name): kind for name, kind in self.calls.items()}
        self.shapes = {moved(name): shapes for name, shapes in self.shapes.items()}
        self.ties = {moved(name): moved(other) for name, other in self.ties.items()}

    def _new(self, width: int) -> str:
        name = f"v{len(self.widths)}"
        self.widths[name] = width
        return name


def _moved(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old) if f"{name}.".startswith(f"{old}.") else name


class Tower(NamedTuple):
    """A vision tower lies in a model's `before`, and has these blocks there."""

    patching: Patching
    blocks: tuple[str, ...]


class ModelSpec(NamedTuple):
    """A family returns this: its blocks, and the segments before and after them."""

    architecture: Architecture
    before: Builder
    block_prefix: str
    blocks: list[Builder]
    after: Builder
    tower: Tower | None = None

    def renamed(self, old: str, new: str) -> "ModelSpec":
        """Rename a module in both ends, and return the model with its blocks moved along."""
        self.before.rename(old, new)
        self.after.rename(old, new)
        return self._replace(block_prefix=_moved(self.block_prefix, old, new))


def build_model(name: str, spec: ModelSpec) -> Model:
    """Return the model that `spec` describes. Blocks with one builder share their operators."""
    architecture, before, block_prefix, blocks, after, tower = spec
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
    model = replace(assemble(name, rows, calls), architecture=architecture, graphs=graphs)
    if tower is None:
        return model
    # Values pass over a tower's blocks, so they share one graph with the segments around them.
    first = graphs[0]._replace(segments=len(tower.blocks) + 2)
    names = frozenset((*tower.blocks, *(prefix[:-1] for prefix, _ in parts if prefix)))
    return replace(model, graphs=(first, *graphs[1:]), blocks=names, patching=tower.patching)
