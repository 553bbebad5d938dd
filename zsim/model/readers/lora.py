"""LoRA: the model is frozen, and chosen matrices gain a pair of small trainable ones."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from zsim.errors import ScenarioError, suggestion
from zsim.files import naming, read_json
from zsim.model.assembly import check_tensor_count, freeze, ready_order_of
from zsim.model.tensors import Model, Module, Tensor, block_of
from zsim.schema import Count, Patterns, Section, parse

_ALL_LINEAR = "all-linear"
_UNMODELLED = (
    *("use_dora", "rank_pattern", "layers_to_transform", "layer_replication", "lora_bias"),
    *("target_parameters", "exclude_modules", "trainable_token_indices"),
)


class Lora(Section):
    rank: Count
    """The adapters' inner dimension."""
    targets: Patterns = (_ALL_LINEAR,)
    """Endings of module names, a regular expression for whole names, or `all-linear`."""
    modules_to_save: Patterns = ()
    """Modules that get a full trainable copy."""


def read_adapter_config(path: Path) -> tuple[Lora, Any]:
    """PEFT's adapter_config.json, and the base model that it names."""
    config = read_json(path)
    with naming(path):
        if (
            not isinstance(config, Mapping)
            or str(config.get("peft_type", "lora")).strip().lower() != "lora"
        ):
            raise ScenarioError("zsim models LORA adapters only", "peft_type")
        for key in (*_UNMODELLED, "bias"):
            if config.get(key) not in (None, "none", {}, []) and config[key] is not False:
                raise ScenarioError("zsim does not model this setting", key)
        if not config.get("target_modules"):
            raise ScenarioError("this key is required", "target_modules")
        names = {"rank": "r", "targets": "target_modules", "modules_to_save": "modules_to_save"}
        lora = parse(Lora, {ours: config.get(theirs) for ours, theirs in names.items()})
    return lora, config.get("base_model_name_or_path")


def with_adapters(base: Model, lora: Lora) -> Model:
    model = freeze(base, ["*"], "model.lora")
    matrices = [m for m in model.modules if any(len(t.shape) == 2 for t in m.tensors)]
    targets = _named(matrices, lora.targets, "model.lora.targets")
    copied = _named(list(model.modules), lora.modules_to_save, "model.lora.modules_to_save")
    transposed = model.architecture is not None and model.architecture.family == "gpt2"
    modules: list[Module] = []
    added: dict[Tensor, list[Tensor]] = {}
    for module in model.modules:
        new: list[Module] = []
        if module in copied:
            own = (
                Tensor(f"{module.name}.modules_to_save.{t.name.rpartition('.')[2]}", t.shape)
                for t in module.tensors
            )
            new = [replace(module, tensors=tuple(own))]
        elif module in targets:
            new = _adapter(module, lora.rank, transposed and bool(block_of(module.name)))
        # A copy is called in place of its original, which stays in memory.
        kept = (
            replace(module, name=f"{module.name}.original", kind="embedding")
            if module in copied
            else module
        )
        modules += [kept, *new]
        added.setdefault(module.tensors[-1], []).extend(t for m in new for t in m.tensors)
    tensors = tuple(each for t in model.tensors for each in (t, *added.get(t, ())))
    check_tensor_count(len(tensors), "model.lora")
    return replace(
        model, tensors=tensors, modules=tuple(modules), ready_order=ready_order_of(modules)
    )


def _adapter(module: Module, rank: int, transposed: bool) -> list[Module]:
    outputs, inputs = next(t.shape for t in module.tensors if len(t.shape) == 2)
    if transposed or module.kind == "embedding":
        outputs, inputs = inputs, outputs
    down, up = f"{module.name}.lora_A", f"{module.name}.lora_B"
    return [
        Module(down, module.kind, (Tensor(f"{down}.weight", (rank, inputs)),)),
        Module(up, "linear", (Tensor(f"{up}.weight", (outputs, rank)),)),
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
