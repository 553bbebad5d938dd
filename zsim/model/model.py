"""A model as zsim sees it, and how every reader builds one from named parameters."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, Literal, NamedTuple

from zsim.gaps import Gap
from zsim.io.errors import ScenarioError
from zsim.model.images import Part, Patching, part_of
from zsim.model.operators.operator import Operator, Operators
from zsim.model.tensors import Module, ModuleKind, Segment, Tensor, Tensors, block_of, matching
from zsim.model.workload import SampleBatch

MOST_TENSORS = 200_000
MOST_ELEMENTS = 10**14
ACTIVATIONS = "training.activation_memory"
LOOKUP_WORDS = ("embed", "wte", "wpe", "shared", "relative_attention_bias")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """These sizes of a transformer decide how it can be parallelized."""

    family: str | None
    """This is Hugging Face's `model_type`, or None for a model given by its sizes alone."""
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    """This is the width of a dense MLP, or of one expert if no MLP is dense."""
    vocab: int
    gated_mlp: bool
    max_positions: int | None = None
    experts: int = 1
    active_experts: int = 1
    expert_ffn: int = 0
    mixer_heads: tuple[tuple[str, int], ...] = ()
    """A hybrid's recurrences have so many heads of each kind."""
    mixer_groups: int | None = None
    """Mamba's heads share their B and C in so many groups."""

    def __post_init__(self) -> None:
        check_tensor_count(self.layers, "model")


class Graph(NamedTuple):
    """A graph holds the operators of consecutive segments. Equal blocks share one tuple of them."""

    prefix: str
    """The names of their modules begin with this, such as `model.layers.3.`."""
    operators: Operators
    segments: int = 1


@dataclass(frozen=True, eq=False)
class Model:
    """A model is its distinct tensors, the modules that use them, and what forward computes."""

    name: str
    tensors: Tensors
    """They are in the order of `named_parameters()`."""
    modules: tuple[Module, ...]
    """They are in call order. A tied tensor is in each module that uses it."""
    ready_order: Tensors
    """Gradients arrive in this order in backward. Frozen tensors keep their place."""
    architecture: Architecture | None = None
    graphs: tuple[Graph, ...] = ()
    """These say what forward computes. Without them activations are unknown."""
    blocks: frozenset[str] | None = None
    """If set, these modules are the blocks, in place of the outermost numbered ones."""
    patching: Patching | None = None
    """If set, it is a vision-language model, whose tower cuts images so."""
    traced_with: SampleBatch | None = None
    """If the operators come from a trace, it was made with this batch."""
    group_numbers: dict[str, int] = field(default_factory=dict)
    """This gives each tensor's optimizer group, where the source states one."""
    notes: tuple[str, ...] = ()
    """These say how the source was read, where that cannot change the answer."""
    gaps: tuple[Gap, ...] = ()
    """These say what the reader left out or had to guess, and what could change the answer."""
    unused: frozenset[str] = frozenset()
    """The loss does not depend on the tensors of these names."""
    adapter_rank: int = 0
    """This is LoRA's stated rank. PEFT gives a matrix that stacks two targets twice as much."""
    reference: Literal["copy", "adapters-off"] | None = None
    """DPO's reference model is a frozen copy, or this model with its adapters off."""
    quantized_as: str | None = None
    """If set, the source stores its linear layers packed in this dtype."""

    @cached_property
    def trainable(self) -> Tensors:
        """Return the tensors that get a gradient."""
        return tuple(t for t in self.tensors if t.trainable)

    @cached_property
    def frozen(self) -> Tensors:
        """Return the tensors that get no gradient."""
        return tuple(t for t in self.tensors if not t.trainable)

    def block_of(self, module: str) -> str | None:
        """Return the name of the block that contains `module`, if any does."""
        if self.blocks is None:
            return block_of(module)
        outward = accumulate(module.split("."), lambda outer, name: f"{outer}.{name}")
        return next((name for name in outward if name in self.blocks), None)

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        """Return the blocks, and the runs of modules around them, in call order."""
        segments: list[Segment] = []
        for block, run in groupby(self.modules, lambda module: self.block_of(module.name)):
            modules = tuple(run)
            in_tower = self.part_of(modules[0].name) != "language"
            name = block or ("input" if not segments else "projector" if in_tower else "head")
            segments.append(Segment(name, bool(block), modules, in_tower))
        return tuple(segments)

    @property
    def layers(self) -> tuple[Segment, ...]:
        """Return the language model's blocks."""
        return tuple(segment for segment in self.segments if segment.is_layer)

    def part_of(self, name: str) -> Part:
        """Return the part that a module or tensor lies in. Most models are all `language`."""
        return part_of(name) if self.patching else "language"

    def named_operators(self) -> Iterator[tuple[str, Operator]]:
        """Yield each operator in call order, with its module's full name."""
        return ((g.prefix + op.module, op) for g in self.graphs for op in g.operators)

    def with_modules(self, modules: Sequence[Module], **changes: Any) -> "Model":
        """Return a copy that calls these modules, with the gradient order that follows."""
        return replace(self, modules=tuple(modules), ready_order=_ready_order(modules), **changes)

    def graphs_with_segments(self) -> Iterator[tuple[Graph, tuple[Segment, ...]]]:
        """Yield each graph with the segments that it covers."""
        first = 0
        for graph in self.graphs:
            yield graph, self.segments[first : first + graph.segments]
            first += graph.segments


def no_activations(reason: str, settle: str = "") -> Gap:
    """Return the gap of a model without operators, which stated activations settle."""
    return Gap(
        key=ACTIVATIONS,
        reason=f"its activations are not counted, since {reason}",
        memory="more",
        settle=settle,
        settled_by=(ACTIVATIONS,),
    )


def rewritten(model: Model, rewrite: Callable[[Operators], Operators]) -> Model:
    """Return the model with each distinct list of operators passed through `rewrite`."""
    distinct = {id(graph.operators): graph.operators for graph in model.graphs}
    new = {key: rewrite(operators) for key, operators in distinct.items()}
    graphs = (graph._replace(operators=new[id(graph.operators)]) for graph in model.graphs)
    return replace(model, graphs=tuple(graphs))


class NamedParameter(NamedTuple):
    """This is one entry of `named_parameters(remove_duplicate=False)`."""

    name: str
    shape: tuple[int, ...]
    trainable: bool = True
    tied_to: str | None = None

    @property
    def module(self) -> str:
        """Return the name of the module that owns it."""
        return self.name.rpartition(".")[0]


def assemble(
    name: str, rows: Sequence[NamedParameter], calls: Mapping[str, ModuleKind] | None = None
) -> Model:
    """Return a model of these parameters, which has no operators yet.

    `calls` lists the modules as forward calls them. Without it they are in the rows' order, and
    each one's kind is guessed from its name and shapes.
    """
    check_tensor_count(len(rows), "model")
    if sum(math.prod(max(size, 1) for size in row.shape) for row in rows) > MOST_ELEMENTS:
        raise ScenarioError(f"the limit is {MOST_ELEMENTS:.0e} parameters", "model")
    by_name = _tensors_by_name(rows, calls or {})
    owned = [
        (module, tuple(dict.fromkeys(by_name[row.name] for row in own)))
        for module, own in groupby(rows, lambda row: row.module)
    ]
    if calls is None:
        modules = [Module(module, _guessed_kind(module, own), own) for module, own in owned]
    else:
        named = dict(owned)
        modules = [Module(module, kind, named[module]) for module, kind in calls.items()]
    tensors = tuple(by_name[row.name] for row in rows if row.tied_to is None)
    return Model(name, tensors, tuple(modules), _ready_order(modules))


def check_tensor_count(count: int, key: str) -> None:
    """Raise a `ScenarioError` at `key` if a model would have too many tensors."""
    if count > MOST_TENSORS:
        message = f"the limit is {MOST_TENSORS:,} tensors, and this has {count:,} or more"
        raise ScenarioError(message, key)


def freeze(model: Model, patterns: Iterable[str], key: str) -> Model:
    """Return the model with the tensors that match these globs frozen."""
    frozen = {t: replace(t, trainable=False) for t in matching(model.tensors, patterns, key)}
    return with_tensors(model, frozen)


def stored_as(model: Model, tensors: Iterable[Tensor], dtype: str | None) -> Model:
    """Return the model with these tensors in `dtype`, or with None in the scenario's precision."""
    return with_tensors(model, {t: replace(t, dtype=dtype) for t in tensors})


def with_tensors(model: Model, replacements: Mapping[Tensor, Tensor]) -> Model:
    """Return the model with some tensors replaced wherever they appear."""
    if not replacements:
        return model

    def swapped(tensors: Tensors) -> Tensors:
        return tuple(replacements.get(t, t) for t in tensors)

    return replace(
        model,
        tensors=swapped(model.tensors),
        modules=tuple(replace(m, tensors=swapped(m.tensors)) for m in model.modules),
        ready_order=swapped(model.ready_order),
    )


def _tensors_by_name(
    rows: Sequence[NamedParameter], kinds: Mapping[str, ModuleKind]
) -> dict[str, Tensor]:
    owners = {row.name: row for row in rows if row.tied_to is None}
    aliases = defaultdict(list)
    seen = set()
    for index, row in enumerate(rows):
        key = f"model.params.{index}"
        if row.name in seen:
            raise ScenarioError(f"{row.name!r} is listed twice; give each row its own name", key)
        seen.add(row.name)
        if row.tied_to is None:
            continue
        if row.tied_to not in owners:
            raise ScenarioError(f"no untied row is named {row.tied_to!r}", f"{key}.tied_to")
        if (shape := owners[row.tied_to].shape) != row.shape:
            message = f"{row.name!r} is {list(row.shape)} but {row.tied_to!r} is {list(shape)}"
            raise ScenarioError(f"{message}; tied tensors have one shape", f"{key}.tied_to")
        aliases[row.tied_to].append(row.name)
    tensors = {}
    for name, row in owners.items():
        stacked = kinds.get(row.module) == "experts"
        tensors[name] = Tensor(name, row.shape, row.trainable, (*aliases[name],), is_expert=stacked)
    return {row.name: tensors[row.tied_to or row.name] for row in rows}


def _guessed_kind(name: str, tensors: Tensors) -> ModuleKind:
    """Guess a module's kind, for a bare list of tensors that states nothing else."""
    leaf = name.rpartition(".")[2].lower()
    if max(len(t.shape) for t in tensors) < 2:
        return "norm"
    if leaf != "embed_out" and any(word in leaf for word in LOOKUP_WORDS):
        return "embedding"
    return "linear"


def _ready_order(modules: Sequence[Module]) -> Tensors:
    """Return backward's order: a bias before its matrix, and a tied tensor at its first use."""
    uses = (t for m in modules for t in (reversed(m.tensors) if m.kind == "norm" else m.tensors))
    return tuple(reversed(dict.fromkeys(uses)))
