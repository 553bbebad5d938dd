"""A model as zsim sees it: distinct tensors, and the modules that use them in call order."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal

from zsim.errors import ScenarioError, suggestion

ModuleKind = Literal["embedding", "linear", "experts", "norm", "other"]
COMPUTE_DTYPE = "as products"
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
    shard_dim: int | None = None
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
