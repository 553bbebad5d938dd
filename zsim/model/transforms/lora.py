"""LoRA: the model is frozen, and chosen matrices gain a pair of small trainable ones."""

import re
from collections.abc import Collection
from dataclasses import replace

from zsim.errors import ScenarioError, suggestion
from zsim.model.assembly import check_tensor_count, freeze, ready_order_of
from zsim.model.operators.linear import Linear, Lookup
from zsim.model.operators.operator import Operator, Operators
from zsim.model.precision import Dtype
from zsim.model.tensors import Graph, Model, Module, Tensor, block_of
from zsim.schema import Count, Patterns, Section

_ALL_LINEAR = "all-linear"


class Lora(Section):
    rank: Count
    """The adapters' inner dimension."""
    targets: Patterns = (_ALL_LINEAR,)
    """Endings of module names, a regular expression for whole names, or `all-linear`."""
    modules_to_save: Patterns = ()
    """Modules that get a full trainable copy."""
    dtype: Dtype | None = None
    """Of the adapters; the default is the scenario's precision. PEFT's own default is fp32."""


def with_adapters(base: Model, lora: Lora) -> Model:
    model = freeze(base, ["*"], "model.lora")
    matrices = [m for m in model.modules if any(len(t.shape) == 2 for t in m.tensors)]
    matrices = [m for m in matrices if m.kind != "experts"]
    copied = _named(list(model.modules), lora.modules_to_save, "model.lora.modules_to_save")
    targets = _named(matrices, lora.targets, "model.lora.targets") - copied
    transposed = {
        graph.prefix + op.module
        for graph in model.graphs
        for op in graph.operators
        if isinstance(op, Linear) and op.transposed
    }
    modules: list[Module] = []
    added: dict[Tensor, list[Tensor]] = {}
    for module in model.modules:
        new: list[Module] = []
        if module in copied:  # The copy is called in place of its original, which stays in memory.
            new = [_copy(module, lora.dtype)]
            modules.append(replace(module, name=f"{module.name}.original", kind="embedding"))
        else:
            new = _adapter(module, lora, module.name in transposed) if module in targets else []
            modules.append(module)
        modules += new
        added.setdefault(module.tensors[-1], []).extend(t for m in new for t in m.tensors)
    tensors = tuple(each for t in model.tensors for each in (t, *added.get(t, ())))
    check_tensor_count(len(tensors), "model.lora")
    graphs = _adapted_graphs(model, {m.name for m in targets}, {m.name for m in copied})
    ready = ready_order_of(modules)
    return replace(model, tensors=tensors, modules=tuple(modules), ready_order=ready, graphs=graphs)


def _adapted_graphs(model: Model, targets: set[str], copied: set[str]) -> tuple[Graph, ...]:
    lists: dict[object, Operators] = {}
    graphs = []
    for graph in model.graphs:
        names = {op.module: graph.prefix + op.module for op in graph.operators}
        own_targets = tuple(name for name, whole in names.items() if whole in targets)
        own_copies = tuple(name for name, whole in names.items() if whole in copied)
        if (key := (id(graph.operators), own_targets, own_copies)) not in lists:
            lists[key] = tuple(_adapted(op, own_targets, own_copies) for op in graph.operators)
        graphs.append(graph._replace(operators=lists[key]))
    return tuple(graphs)


def _adapted(operator: Operator, targets: Collection[str], copied: Collection[str]) -> Operator:
    if operator.module in copied:
        return replace(operator, module=f"{operator.module}.modules_to_save")
    if operator.module in targets and isinstance(operator, Linear | Lookup):
        return replace(operator, adapted=True)
    return operator


def _copy(module: Module, dtype: str | None) -> Module:
    name = f"{module.name}.modules_to_save"
    tensors = (
        Tensor(f"{name}.{t.name.rpartition('.')[2]}", t.shape, dtype=dtype) for t in module.tensors
    )
    return Module(name, module.kind, tuple(tensors))


def _adapter(module: Module, lora: Lora, transposed: bool) -> list[Module]:
    outputs, inputs = next(t.shape for t in module.tensors if len(t.shape) == 2)
    if transposed or module.kind == "embedding":
        outputs, inputs = inputs, outputs
    down, up = f"{module.name}.lora_A", f"{module.name}.lora_B"
    return [
        Module(
            down, module.kind, (Tensor(f"{down}.weight", (lora.rank, inputs), dtype=lora.dtype),)
        ),
        Module(up, "linear", (Tensor(f"{up}.weight", (outputs, lora.rank), dtype=lora.dtype),)),
    ]


def _named(modules: list[Module], patterns: tuple[str, ...], key: str) -> set[Module]:
    found: set[Module] = set()
    for pattern in patterns:
        if not (hits := [module for module in modules if _matches(module, pattern, key)]):
            leaves = dict.fromkeys(module.name.rpartition(".")[2] for module in modules)
            raise ScenarioError(
                f"{pattern!r} matches no module; {suggestion(pattern, leaves)}", key
            )
        found.update(hits)
    return found


def _matches(module: Module, pattern: str, key: str) -> bool:
    if pattern == _ALL_LINEAR:
        return module.kind == "linear" and bool(block_of(module.name))
    try:
        return f".{module.name}".endswith(f".{pattern}") or bool(re.fullmatch(pattern, module.name))
    except re.error as error:
        raise ScenarioError(f"{pattern!r} is no regular expression: {error}", key) from None
