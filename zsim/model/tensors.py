"""A model as zsim sees it: distinct tensors, and the modules that use them in call order."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, Literal, NamedTuple

from zsim.errors import ScenarioError, suggestion
from zsim.model.architecture import Architecture

if TYPE_CHECKING:
    from zsim.model.operators.operator import Operators
    from zsim.model.sample import Sample

ModuleKind = Literal["embedding", "linear", "experts", "norm", "other"]
AS_PRODUCTS = "as products"
"""As a tensor's dtype: whichever the scenario's products run in."""


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    """One logical parameter. Tied weights are one Tensor, with their other names in `aliases`."""

    name: str
    shape: tuple[int, ...]
    trainable: bool = True
    aliases: tuple[str, ...] = ()
    dtype: str | None = None
    """Set where it is not stored as the scenario's precision says."""
    is_expert: bool = False
    """Whether its first dimension runs through the experts, one after the other."""
    fuses: tuple[str, ...] = ()
    """The names of the tensors that were joined to make it."""
    is_adapter: bool = False
    """Whether LoRA added it."""
    whole_shape: tuple[int, ...] = ()
    """Of one rank's piece, the shape of the tensor that it is cut from."""
    cut: int | None = None
    """The dimension that the tensor axis divides; for an expert, the expert-tensor axis."""
    partial_gradient: bool = False
    """Whether each tensor rank holds all of it, and makes only a part of its gradient."""
    copy_of: "Tensor | None" = None
    """Of a tied head on another pipeline rank, the embedding."""
    known_as: tuple[str, ...] = ()
    """Its names in the model's operators, where a wrapper has given it others."""
    elements: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "elements", math.prod(self.shape))
        object.__setattr__(self, "whole_shape", self.whole_shape or self.shape)

    @property
    def names(self) -> tuple[str, ...]:
        """All that it answers to."""
        return *self.known_as, self.name, *self.aliases, *self.fuses


Tensors = tuple[Tensor, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Module:
    name: str
    kind: ModuleKind
    tensors: Tensors


@dataclass(frozen=True, eq=False)
class Segment:
    """Modules called in a row: one block, or what lies before, between or after the blocks."""

    name: str
    is_block: bool
    modules: tuple[Module, ...]

    @cached_property
    def tensors(self) -> Tensors:
        return tuple(dict.fromkeys(t for module in self.modules for t in module.tensors))


class Graph(NamedTuple):
    """The operators of some segments in a row. Equal blocks share one tuple of them."""

    prefix: str
    """What the names of their modules begin with, such as `model.layers.3.`."""
    operators: "Operators"
    segments: int = 1


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    tensors: Tensors
    """In module order, as `named_parameters()` lists them."""
    modules: tuple[Module, ...]
    """In call order. A tied tensor is in each module that uses it."""
    ready_order: Tensors
    """As gradients arrive in backward. Frozen tensors keep their place."""
    architecture: Architecture | None = None
    graphs: tuple[Graph, ...] = ()
    """What forward computes. Without them activations are unknown."""
    blocks: frozenset[str] | None = None
    """The modules that are blocks, where those are not simply the outermost numbered ones."""
    traced_with: "Sample | None" = None
    """What it was fed, if its operators come from a trace."""
    group_numbers: dict[str, int] = field(default_factory=dict)
    """The optimizer group of each tensor, where the source states one."""
    notes: tuple[str, ...] = ()
    """What the reader had to assume."""
    warnings: tuple[str, ...] = ()
    """What the source may have meant otherwise."""
    reference: Literal["copy", "adapters-off"] | None = None
    """How DPO's frozen model, which also runs every micro-batch forward, is had."""
    quantized_as: str | None = None
    """The dtype that the source saves its linear layers in, if it packs them."""

    @cached_property
    def trainable(self) -> Tensors:
        return tuple(t for t in self.tensors if t.trainable)

    @cached_property
    def frozen(self) -> Tensors:
        return tuple(t for t in self.tensors if not t.trainable)

    def block_of(self, module: str) -> str | None:
        if self.blocks is None:
            return block_of(module)
        outward = accumulate(module.split("."), lambda outer, name: f"{outer}.{name}")
        return next((name for name in outward if name in self.blocks), None)

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        runs = [
            (b, tuple(run)) for b, run in groupby(self.modules, lambda m: self.block_of(m.name))
        ]
        return tuple(
            Segment(block or ("head" if index else "input"), bool(block), modules)
            for index, (block, modules) in enumerate(runs)
        )

    def graphs_with_segments(self) -> Iterator[tuple[Graph, tuple[Segment, ...]]]:
        first = 0
        for graph in self.graphs:
            yield graph, self.segments[first : first + graph.segments]
            first += graph.segments


def rewritten(model: Model, rewrite: "Callable[[Operators], Operators]") -> Model:
    """The model with each distinct list of operators passed through `rewrite`."""
    distinct = {id(graph.operators): graph.operators for graph in model.graphs}
    new = {key: rewrite(operators) for key, operators in distinct.items()}
    graphs = (graph._replace(operators=new[id(graph.operators)]) for graph in model.graphs)
    return replace(model, graphs=tuple(graphs))


def block_of(module: str) -> str | None:
    """The outermost numbered module around `module`, such as `model.layers.3`."""
    parts = module.split(".")
    return next((".".join(parts[: i + 1]) for i, p in enumerate(parts) if p.isdigit()), None)


def elements_of(tensors: Iterable[Tensor]) -> int:
    return sum(t.elements for t in tensors)


def matching(tensors: Tensors, patterns: Iterable[str], key: str) -> set[Tensor]:
    """The tensors that have a name which matches a glob. Each glob must match something."""
    found: set[Tensor] = set()
    for pattern in patterns:
        hits = {t for t in tensors if any(fnmatchcase(n, pattern) for n in t.names)}
        if not hits:
            hint = suggestion(pattern, (t.name for t in tensors))
            raise ScenarioError(f"the pattern {pattern!r} matches no tensor; {hint}", key)
        found |= hits
    return found
