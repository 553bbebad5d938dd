"""A model's distinct tensors, the modules that use them, and runs of those modules."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from glob import escape
from typing import Literal

from zsim.io.errors import ScenarioError, suggestion

ModuleKind = Literal["embedding", "linear", "experts", "norm", "other"]
COMPUTE_DTYPE = "as products"
"""This dtype stands for whichever the scenario's GEMMs run in."""


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    """A tensor is one logical parameter. Tied weights are one, with other names in `aliases`."""

    name: str
    shape: tuple[int, ...]
    trainable: bool = True
    aliases: tuple[str, ...] = ()
    dtype: str | None = None
    """If set, it is stored in this dtype and not as the scenario's precision says."""
    is_expert: bool = False
    """If true, its first dimension runs through the experts, one after the other."""
    fuses: tuple[str, ...] = ()
    """It was made by concatenating the tensors of these names."""
    is_adapter: bool = False
    """If true, LoRA added it."""
    whole_shape: tuple[int, ...] = ()
    """If it is one rank's shard, the whole tensor has this shape."""
    shard_dim: int | None = None
    """The tensor axis shards this dimension; for an expert, the expert-tensor axis does."""
    partial_gradient: bool = False
    """If true, each tensor rank holds all of it, and makes only a part of its gradient."""
    copy_of: "Tensor | None" = None
    """If it is a tied head on another pipeline rank, this is the embedding."""
    known_as: tuple[str, ...] = ()
    """The model's operators use these names for it, where a wrapper has given it others."""
    elements: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "elements", math.prod(self.shape))
        object.__setattr__(self, "whole_shape", self.whole_shape or self.shape)

    @property
    def names(self) -> tuple[str, ...]:
        """Return every name that refers to it."""
        return *self.known_as, self.name, *self.aliases, *self.fuses


Tensors = tuple[Tensor, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Module:
    """A module is a leaf of the model, with the tensors that it uses when it is called."""

    name: str
    kind: ModuleKind
    tensors: Tensors


@dataclass(frozen=True, eq=False)
class Segment:
    """A segment is one block's modules, or those before, between or after the blocks."""

    name: str
    is_block: bool
    modules: tuple[Module, ...]
    in_tower: bool = False
    """If true, it belongs to a vision-language model's tower or projector."""

    @property
    def is_layer(self) -> bool:
        """Return whether it is a block of the language model, which a pipeline may cut at."""
        return self.is_block and not self.in_tower

    @cached_property
    def tensors(self) -> Tensors:
        """Return its distinct tensors in call order."""
        return tuple(dict.fromkeys(t for module in self.modules for t in module.tensors))


def block_of(module: str) -> str | None:
    """Return the outermost numbered module around `module`, such as `model.layers.3`."""
    parts = module.split(".")
    return next((".".join(parts[: i + 1]) for i, p in enumerate(parts) if p.isdigit()), None)


def elements_of(tensors: Iterable[Tensor]) -> int:
    """Return the total number of elements in the tensors."""
    return sum(t.elements for t in tensors)


def matching(tensors: Tensors, patterns: Iterable[str], key: str) -> set[Tensor]:
    """Return the tensors with a name that matches a glob. Each glob must match something."""
    found: set[Tensor] = set()
    for pattern in patterns:
        hits = {t for t in tensors if any(fnmatchcase(n, pattern) for n in t.names)}
        if not hits:
            hint = suggestion(pattern, (t.name for t in tensors))
            raise ScenarioError(f"the pattern {pattern!r} matches no tensor; {hint}", key)
        found |= hits
    return found


def globs_for(chosen: Iterable[Tensor], tensors: Tensors) -> list[str]:
    """Return the fewest patterns of whole modules that match the `chosen` among the tensors."""

    def modules(name: str) -> list[str]:
        return [f"{escape(name[:n])}.*" for n, letter in enumerate(name) if letter == "."]

    names = {t.name: None for t in chosen}
    others = {glob for t in tensors if t.name not in names for n in t.names for glob in modules(n)}
    globs = (next((g for g in modules(n) if g not in others), escape(n)) for n in names)
    return list(dict.fromkeys(globs))
