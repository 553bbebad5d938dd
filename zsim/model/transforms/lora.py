"""LoRA: the model is frozen, and chosen matrices gain a pair of small trainable ones."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from zsim.io.errors import ScenarioError, suggestion
from zsim.io.schema import Count, Fraction, Patterns, Section
from zsim.model.model import Graph, Model, check_tensor_count, freeze
from zsim.model.operators.experts import Experts
from zsim.model.operators.linear import Embedding, Linear
from zsim.model.operators.operator import Operator, Operators
from zsim.model.precision import Dtype
from zsim.model.tensors import Module, Tensor, block_of
from zsim.model.transforms.dtypes import inner_linear_names

_ALL_LINEAR = "all-linear"
_OLD_NAMES = {"gate_up_proj": ("gate_proj", "up_proj")}
_OLD_NAMES_IN_MIXTRAL = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
"""Recipes still call a stack's matrices by the names that they had as linear layers."""
_ALWAYS_STACKED = ("gpt_oss", "qwen3_vl_moe", "qwen3_5_moe", "qwen3_5_moe_text", "nemotron_h")
_Names = tuple[str, ...]


class Lora(Section):
    """These settings choose the matrices that get LoRA adapters, and the adapters' form."""

    rank: Count
    """The adapters' inner dimension."""
    targets: Patterns = (_ALL_LINEAR,)
    """Endings of module names, a regular expression for whole names, or `all-linear`."""
    target_parameters: Patterns = ()
    """The same for the names of stacked experts' matrices, such as `experts.down_proj`."""
    modules_to_save: Patterns = ()
    """Modules that get a full trainable copy."""
    dtype: Dtype | None = None
    """The adapters' dtype; the default is the scenario's precision. PEFT's own default is fp32."""
    dropout: Fraction = 0.0
    """Above 0, each adapter of a linear layer saves a copy of its input, and a mask."""
    reference_pass: bool = False
    """DPO: each micro-batch also runs forward with the adapters off."""


class _Target(NamedTuple):
    """A target is a matrix that can be adapted, under one of its names."""

    name: str
    tensor: Tensor
    is_linear: bool
    """If true, `all-linear` takes it."""
    parts: int = 1
    """So many targets share the tensor, whose adapter has the rank of all of them together."""


def with_adapters(base: Model, lora: Lora) -> Model:
    """Return the model frozen, with trainable adapters and copies where `lora` asks for them."""
    model = freeze(base, ["*"], "model.lora")
    copied = _saved_modules(model, lora)
    ranks = _ranks(model, lora)
    matrices = ((n, op) for n, op in model.named_operators() if isinstance(op, Linear | Experts))
    transposed = {name for name, op in matrices if op.transposed}
    added: dict[Tensor, list[Tensor]] = {}
    adapted: set[str] = set()
    calls: dict[str, list[Module]] = {}
    for module in {m.name: m for m in model.modules}.values():
        called = module.name
        new: list[Module] = []
        if module.name in copied:  # The copy is called in place of its original, which stays.
            new = [_copy(module, lora.dtype)]
            module = replace(module, name=f"{module.name}.original", kind="embedding")
        for tensor in module.tensors:
            name = tensor.name if module.kind == "experts" else module.name
            if rank := ranks.get(name):
                flips = module.name in transposed or module.kind == "embedding"
                new += _adapter(name, module, tensor, rank, flips, lora.dtype)
                adapted.add(name)
        # The adapters of experts are used before the experts are.
        calls[called] = [*new, module] if module.kind == "experts" else [module, *new]
        added.setdefault(module.tensors[-1], []).extend(t for m in new for t in m.tensors)
    modules = [each for module in model.modules for each in calls[module.name]]
    tensors = tuple(each for t in model.tensors for each in (t, *added.get(t, ())))
    check_tensor_count(len(tensors), "model.lora")
    graphs = _adapted_graphs(model, adapted, copied, lora)
    reference = "adapters-off" if lora.reference_pass else model.reference
    return model.with_modules(
        modules, tensors=tensors, graphs=graphs, reference=reference, adapter_rank=lora.rank
    )


def is_target(model: Model, pattern: str) -> bool:
    """Return whether one of LoRA's `targets` matches a matrix of the model."""
    return bool(target_names(model, [pattern]))


def target_names(model: Model, patterns: Sequence[str]) -> list[str]:
    """Return the names of the matrices that any of LoRA's `targets` matches, in call order."""
    key = "model.lora.targets"
    return [t.name for t in _targets(model) if any(_matches(t, each, key) for each in patterns)]


def without_adapters(operators: Operators) -> Operators:
    """Return the operators with their adapters switched off."""

    def plain(operator: Operator) -> Operator:
        if isinstance(operator, Experts):
            return replace(operator, adapted=())
        if isinstance(operator, Linear | Embedding):
            return replace(operator, adapted=False)
        return operator

    return tuple(map(plain, operators))


def _saved_modules(model: Model, lora: Lora) -> set[str]:
    """Return the leaf modules that get a copy. A name may stand for all that lies in a module."""
    if not lora.modules_to_save:
        return set()
    outward = {m.name: list(accumulate(m.name.split("."), "{}.{}".format)) for m in model.modules}
    wholes = {name: m.tensors[0] for m in model.modules for name in outward[m.name]}
    targets = [_Target(name, tensor, False) for name, tensor in wholes.items()]
    named = {t.name for t in _named(targets, lora.modules_to_save, "model.lora.modules_to_save")}
    return {leaf for leaf, names in outward.items() if not named.isdisjoint(names)}


def _ranks(model: Model, lora: Lora) -> dict[str, int]:
    """Return each adapter's rank, by the name of its module or of its stack of experts."""
    stacks = [_Target(t.name, t, False) for t in model.tensors if t.is_expert and len(t.shape) == 3]
    named = _named(stacks, lora.target_parameters, "model.lora.target_parameters")
    ranks = {target.name: lora.rank for target in named}
    chosen = _named(_targets(model), lora.targets, "model.lora.targets")
    halves = [target.tensor for target in chosen if target.parts > 1]
    for target in chosen:
        if target.parts > 1 and halves.count(target.tensor) < target.parts:
            message = f"{target.name} is a part of {target.tensor.name}; name its other part too"
            raise ScenarioError(message, "model.lora.targets")
        name = target.tensor.name if target.tensor.is_expert else target.name
        ranks[name] = lora.rank * target.parts
    return ranks


def _targets(model: Model) -> list[_Target]:
    """PEFT reaches experts and routers only in families where they once were linear layers."""
    family = model.architecture and model.architecture.family
    old_names = _OLD_NAMES_IN_MIXTRAL if family == "mixtral" else _OLD_NAMES
    inner = inner_linear_names(model)
    targets: list[_Target] = []
    for module in model.modules:
        matrices = [t for t in module.tensors if len(t.shape) == (3 if t.is_expert else 2)]
        if module.kind != "experts":
            is_linear = module.kind == "linear" and bool(block_of(module.name))
            if (
                family in _ALWAYS_STACKED
                or model.traced_with
                or model.part_of(module.name) != "language"
            ):
                is_linear = module.name in inner
            targets += (_Target(module.name, tensor, is_linear) for tensor in matrices[:1])
        elif family not in _ALWAYS_STACKED:
            for tensor in matrices:
                leaf = tensor.name.rpartition(".")[2]
                names = old_names.get(leaf, (leaf,))
                targets += (_Target(f"{module.name}.{n}", tensor, True, len(names)) for n in names)
    return targets


def _adapted_graphs(
    model: Model, adapted: set[str], copied: set[str], lora: Lora
) -> tuple[Graph, ...]:
    lists: dict[object, Operators] = {}
    graphs = []
    for graph in model.graphs:
        names = [name for op in graph.operators for name in _names_in(op)]
        targets = tuple(name for name in names if graph.prefix + name in adapted)
        copies = tuple(name for name in names if graph.prefix + name in copied)
        if (key := (id(graph.operators), targets, copies)) not in lists:
            lists[key] = tuple(_adapted(op, targets, copies, lora) for op in graph.operators)
        graphs.append(graph._replace(operators=lists[key]))
    return tuple(graphs)


def _names_in(operator: Operator) -> list[str]:
    stacks = (operator.inward, "down_proj") if isinstance(operator, Experts) else ()
    return [operator.module, *map(operator.path, stacks)]


def _adapted(operator: Operator, targets: _Names, copied: _Names, lora: Lora) -> Operator:
    if operator.module in copied:
        return replace(operator, module=f"{operator.module}.modules_to_save")
    if isinstance(operator, Experts):
        stacks = (name for name in (operator.inward, "down_proj") if operator.path(name) in targets)
        return replace(operator, adapted=tuple(stacks))
    if operator.module in targets and isinstance(operator, Linear):
        return replace(operator, adapted=True, adapter_dropout=lora.dropout > 0)
    if operator.module in targets and isinstance(operator, Embedding):
        return replace(operator, adapted=True)
    return operator


def _copy(module: Module, dtype: str | None) -> Module:
    name = f"{module.name}.modules_to_save"
    make = partial(Tensor, dtype=dtype, is_adapter=True)
    leaves = ((t.name.rpartition(".")[2], t) for t in module.tensors)
    tensors = (make(f"{name}.{leaf}", t.shape, is_expert=t.is_expert) for leaf, t in leaves)
    return Module(name, module.kind, tuple(tensors))


def _adapter(
    name: str, module: Module, matrix: Tensor, rank: int, flips: bool, dtype: str | None
) -> list[Module]:
    """Return the two factors, or nothing for a bias. A stack's have each expert's rows in turn."""
    if len(matrix.shape) < 2:
        return []
    experts = matrix.shape[0] if matrix.is_expert else 1
    outputs, inputs = matrix.shape[:-3:-1] if flips else matrix.shape[-2:]
    shapes = {"lora_A": (experts * rank, inputs), "lora_B": (experts * outputs, rank)}
    factors = []
    for side, shape in shapes.items():
        tensor = Tensor(f"{name}.{side}.weight", shape, dtype=dtype, is_adapter=True)
        tensor = replace(tensor, is_expert=matrix.is_expert)
        kind = "linear" if (module.kind, side) == ("embedding", "lora_B") else module.kind
        factors.append(Module(f"{name}.{side}", kind, (tensor,)))
    return factors


def _named(targets: list[_Target], patterns: Iterable[str], key: str) -> list[_Target]:
    found: dict[_Target, None] = {}
    for pattern in patterns:
        if not (hits := [target for target in targets if _matches(target, pattern, key)]):
            leaves = dict.fromkeys(target.name.rpartition(".")[2] for target in targets)
            hint = suggestion(pattern, leaves)
            raise ScenarioError(f"{pattern!r} matches no module; {hint}", key)
        found |= dict.fromkeys(hits)
    return list(found)


def _matches(target: _Target, pattern: str, key: str) -> bool:
    if pattern == _ALL_LINEAR:
        return target.is_linear
    try:
        return f".{target.name}".endswith(f".{pattern}") or bool(re.fullmatch(pattern, target.name))
    except re.error as error:
        raise ScenarioError(f"{pattern!r} is no regular expression: {error}", key) from None
