"""Builds a Model from named rows. Every reader ends here."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from zsim.errors import ScenarioError
from zsim.model.model import Model
from zsim.model.tensors import Module, ModuleKind, Tensor, Tensors, matching

MOST_TENSORS = 200_000
MOST_ELEMENTS = 10**14
LOOKUP_WORDS = ("embed", "wte", "wpe", "shared", "relative_attention_bias")


class NamedParameter(NamedTuple):
    """One name in `named_parameters(remove_duplicate=False)`."""

    name: str
    shape: tuple[int, ...]
    trainable: bool = True
    tied_to: str | None = None

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]


def assemble(
    name: str, rows: Sequence[NamedParameter], calls: Mapping[str, ModuleKind] | None = None
) -> Model:
    """`calls` has the modules as forward calls them. Without it they are in the rows' order, and
    each one's kind is guessed from its name and shapes."""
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
    return Model(name, tensors, tuple(modules), ready_order_of(modules))


def check_tensor_count(count: int, key: str) -> None:
    if count > MOST_TENSORS:
        raise ScenarioError(
            f"the limit is {MOST_TENSORS:,} tensors, and this has {count:,} or more", key
        )


def freeze(model: Model, patterns: Iterable[str], key: str) -> Model:
    frozen = {t: replace(t, trainable=False) for t in matching(model.tensors, patterns, key)}
    return with_tensors(model, frozen)


def stored_as(model: Model, tensors: Iterable[Tensor], dtype: str | None) -> Model:
    return with_tensors(model, {t: replace(t, dtype=dtype) for t in tensors})


def with_tensors(model: Model, replacements: Mapping[Tensor, Tensor]) -> Model:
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
    tensors = {
        name: Tensor(
            *(name, row.shape, row.trainable, tuple(aliases[name])),
            is_expert=kinds.get(row.module) == "experts",
        )
        for name, row in owners.items()
    }
    return {row.name: tensors[row.tied_to or row.name] for row in rows}


def _guessed_kind(name: str, tensors: Tensors) -> ModuleKind:
    """Only for a bare list of tensors, which states nothing else."""
    leaf = name.rpartition(".")[2].lower()
    if max(len(t.shape) for t in tensors) < 2:
        return "norm"
    if leaf != "embed_out" and any(word in leaf for word in LOOKUP_WORDS):
        return "embedding"
    return "linear"


def ready_order_of(modules: Sequence[Module]) -> Tensors:
    """Backward's order: a bias before its matrix, and a tied tensor at its first use."""
    uses = (t for m in modules for t in (reversed(m.tensors) if m.kind == "norm" else m.tensors))
    return tuple(reversed(dict.fromkeys(uses)))
