"""The sizes of a transformer that decide how it can be divided."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import Literal, NamedTuple

from zsim.model.operators.operator import Operators
from zsim.model.tensors import Module, Segment, Tensors, block_of
from zsim.model.workload import SampleBatch


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: str | None
    """Hugging Face's `model_type`; None for a model given by its sizes alone."""
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    """Of a dense MLP, or of one expert where there is none."""
    vocab: int
    gated_mlp: bool
    max_positions: int | None = None
    experts: int = 1
    active_experts: int = 1
    expert_ffn: int = 0


class Graph(NamedTuple):
    """The operators of some segments in a row. Equal blocks share one tuple of them."""

    prefix: str
    """What the names of their modules begin with, such as `model.layers.3.`."""
    operators: Operators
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
    traced_with: SampleBatch | None = None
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


def rewritten(model: Model, rewrite: Callable[[Operators], Operators]) -> Model:
    """The model with each distinct list of operators passed through `rewrite`."""
    distinct = {id(graph.operators): graph.operators for graph in model.graphs}
    new = {key: rewrite(operators) for key, operators in distinct.items()}
    graphs = (graph._replace(operators=new[id(graph.operators)]) for graph in model.graphs)
    return replace(model, graphs=tuple(graphs))
