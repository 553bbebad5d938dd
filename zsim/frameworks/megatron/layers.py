"""Megatron's own layers: sibling projections are one matrix, registered in its own order."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from zsim.model.model import Graph, Model, with_tensors
from zsim.model.operators.attention import CoreAttention
from zsim.model.operators.linear import Linear
from zsim.model.operators.operator import Operator, Operators
from zsim.model.operators.pointwise import Slice
from zsim.model.tensors import Module, Segment, Tensor
from zsim.model.workload import LayerStyle

Siblings = dict[str, list[Linear]]


def fuse_projections(model: Model) -> Model:
    """Join sibling projections into one tensor, unless they are trained or stored unalike.

    A joined tensor has one adapter, of LoRA's stated rank.
    """
    model = with_tensors(model, dict(_adapters_of_stated_rank(model)))
    lists: dict[tuple[int, tuple[str, ...]], Operators] = {}
    graphs: list[Graph] = []
    modules: list[Module] = []
    registered: list[Module] = []
    for graph, segments in model.graphs_with_segments():
        named = {m.name.removeprefix(graph.prefix): m for m in _modules_of(segments)}
        siblings = _siblings(graph.operators, named)
        if (key := (id(graph.operators), tuple(siblings))) not in lists:
            lists[key] = _fused_operators(graph.operators, siblings, named)
        graphs.append(graph._replace(operators=lists[key]))
        own = _fused_modules(segments, siblings, graph.prefix)
        modules += own
        registered += _as_registered(own, lists[key], graph.prefix)
    tensors = tuple({t: None for module in registered for t in module.tensors})
    return model.with_modules(modules, tensors=tensors, graphs=tuple(graphs))


def _adapters_of_stated_rank(model: Model) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each factor of the experts' adapters whose rank PEFT doubles, and Megatron's own."""
    factors = [t for t in model.tensors if t.is_adapter and t.is_expert and ".lora_" in t.name]
    for down, up in zip(factors[::2], factors[1::2], strict=True):
        if (parts := up.shape[1] // model.adapter_rank) > 1:
            yield down, _resized(down, down.shape[0] // parts, down.shape[1])
            yield up, _resized(up, up.shape[0], model.adapter_rank)


def _resized(tensor: Tensor, *shape: int) -> Tensor:
    return replace(tensor, shape=shape, whole_shape=shape)


def _modules_of(segments: Iterable[Segment]) -> list[Module]:
    return [module for segment in segments for module in segment.modules]


def _siblings(operators: Operators, modules: dict[str, Module]) -> Siblings:
    groups = defaultdict(list)
    for operator in operators:
        if isinstance(operator, Linear) and operator.fuses_into:
            groups[operator.fuses_into].append(operator)

    def can_fuse(group: list[Linear]) -> bool:
        kinds = {tuple((t.trainable, t.dtype) for t in modules[op.module].tensors) for op in group}
        return len(kinds) == 1 and len({op.adapted for op in group}) == 1

    return {name: group for name, group in groups.items() if can_fuse(group)}


def _fused_operators(
    operators: Operators, siblings: Siblings, modules: dict[str, Module]
) -> Operators:
    fused: list[Operator] = []
    head_dim = next((op.head_dim for op in operators if isinstance(op, CoreAttention)), 1)
    for operator in operators:
        if not isinstance(operator, Linear) or (name := operator.fuses_into) not in siblings:
            fused.append(operator)
        elif name and operator is (group := siblings[name])[0]:
            widths = tuple(modules[op.module].tensors[0].shape[0] for op in group)
            outputs = tuple(op.outputs[0] for op in group)
            unit = head_dim if len(group) == 3 else 1  # Queries, keys and values.
            fused += [
                replace(operator, module=name, outputs=(name,), fuses_into=None),
                Slice(module=name, inputs=(name,), outputs=outputs, widths=widths, unit=unit),
            ]
    return tuple(fused)


def _fused_modules(segments: Iterable[Segment], siblings: Siblings, prefix: str) -> list[Module]:
    target = {
        prefix + op.module + part: prefix + name + part
        for name, ops in siblings.items()
        for op in ops
        for part in ("", ".lora_A", ".lora_B")
    }
    parts = defaultdict(list)
    for module in _modules_of(segments):
        parts[target.get(module.name, module)].append(module)
    return [own[0] if len(own) == 1 else _joined(str(name), own) for name, own in parts.items()]


def _joined(name: str, parts: list[Module]) -> Module:
    def stacked(tensors: tuple[Tensor, ...]) -> Tensor:
        first, leaf = tensors[0], tensors[0].name.rpartition(".")[2]
        if name.endswith(".lora_A"):  # The siblings share it.
            tensors = tensors[:1]
        rows = sum(t.shape[0] for t in tensors)
        fuses = tuple(t.name for t in tensors)
        return replace(_resized(first, rows, *first.shape[1:]), name=f"{name}.{leaf}", fuses=fuses)

    alike = zip(*(module.tensors for module in parts), strict=True)
    return Module(name, "linear", tuple(map(stacked, alike)))


def _as_registered(modules: list[Module], operators: Operators, prefix: str) -> list[Module]:
    """Return the modules in call order, but attention's output projection before its others."""
    first = output = None
    attended = False
    for operator in operators:
        attended = attended or isinstance(operator, CoreAttention)
        if isinstance(operator, Linear):
            first = first or prefix + operator.module
            if attended:
                output = prefix + operator.module
                break
    names = [module.name for module in modules]
    if first is None or output is None:
        return modules
    ordered = list(modules)
    ordered.insert(names.index(first), ordered.pop(names.index(output)))
    return ordered


MEGATRON_LAYERS = LayerStyle(
    rewrite=fuse_projections,
    regathers_inputs=True,
    overlaps_input_gradient=True,
    checkpoint_stops_early=False,
    pads_vocabulary_per_rank=True,
    merges_expert_adapters=False,
    overwrites_activations=False,
    stepwise_loss=True,
    splits_kv_heads=True,
    repeats_kv_heads=False,
    balances_all_to_all=True,
    experts_need_sequence_parallel=True,
    modular_mixers=True,
    differentiates_inputs=False,
)
