"""The scenario's `optimizer` section, and the parameter groups that it describes."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, model_validator

from zsim.io.errors import ScenarioError
from zsim.io.schema import Fraction, NonNegative, Patterns, Positive, Section, choose, one_of
from zsim.model.model import Model
from zsim.model.optimizers import RULES, ParameterGroup
from zsim.model.tensors import Tensor, Tensors, matching

_PAGEABLE = ("adam", "adamw", "adamw-8bit")
_IMPLEMENTATIONS = ("fused", "foreach", "for-loop")
_Beta = Annotated[Fraction, Field(lt=1)]


class Hyperparameters(Section):
    """These change no time or byte; `zsim verify` trains with them."""

    lr: Positive = 1e-3
    """Learning rate."""
    weight_decay: NonNegative = 0.01
    """Weight decay, which is decoupled except under adam and sgd."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    """Decay of Adam's two moments."""
    eps: Positive = 1e-8
    """Added to Adam's denominator."""
    momentum: _Beta = 0.9
    """The momentum of sgd-momentum and muon."""


class GroupSection(Hyperparameters):
    """This section describes one parameter group."""

    match: Patterns
    """Globs over tensor names. A tensor joins the first group that matches it."""
    name: str | None = None
    """How `sharding.partition.groups` refers to it; the default is its position."""
    optimizer: Annotated[str, one_of("optimizer", *RULES)] | None = None
    """Another rule for this group."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"match": value} if isinstance(value, str) else value


class OptimizerSection(Hyperparameters):
    """This section describes the optimizer and its parameter groups."""

    name: Annotated[str, one_of("optimizer", *RULES)] = "adamw"
    """The update rule. Muon takes the matrices, and leaves the rest to AdamW."""
    implementation: Annotated[str, one_of("implementation", *_IMPLEMENTATIONS)] = "fused"
    """PyTorch's `fused`, `foreach` or `for-loop`, which differ in speed and temporaries."""
    paged: bool = False
    """bitsandbytes' paged `adamw` or `adamw-8bit`, whose moments can leave a full device."""
    clip_norm: Positive | None = None
    """The largest norm of the whole gradient."""
    groups: (
        tuple[GroupSection, ...] | Annotated[str, one_of("grouping", "single", "decay")] | None
    ) = None
    """`single`, `decay` (matrices, then the rest), or a list; unmatched tensors form `rest`."""
    gather: Annotated[str, one_of("gather", "none", "all-gather", "all-to-all")] = "none"
    """How Muon assembles a matrix whose state is split."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="before")
    @classmethod
    def _named_grouping(cls, value: Any) -> Any:
        # Checked here because a union would report the fault once for each of its forms.
        if isinstance(value, dict) and isinstance(value.get("groups"), str):
            choose(value["groups"], ("single", "decay"), "grouping", "groups")
        return value

    def build(self, model: Model) -> tuple[ParameterGroup, ...]:
        """Return the parameter groups that have tensors, in order."""
        settings = {field: getattr(self, field) for field in Hyperparameters.model_fields}
        everything = ParameterGroup("all", model.tensors, self.name, **settings)
        groups = [
            part for group in self._split(everything, model) for part in _for_muon(group, model)
        ]
        if self.paged:
            groups = _paged(groups)
        if len({group.name for group in groups}) < len(groups):
            raise ScenarioError("each group needs its own name", "optimizer.groups")
        return tuple(group for group in groups if group.tensors)

    def _split(self, everything: ParameterGroup, model: Model) -> list[ParameterGroup]:
        if isinstance(self.groups, tuple):
            return _by_pattern(everything, self.groups)
        if self.groups == "decay":
            matrices, rest = _divide(model.tensors, {t for t in model.tensors if len(t.shape) >= 2})
            return [
                replace(everything, name="decay", tensors=matrices),
                replace(everything, name="no-decay", tensors=rest, weight_decay=0.0),
            ]
        if self.groups == "single" or not model.group_numbers:
            return [everything]
        numbered: dict[int, list[Tensor]] = {}
        for tensor in model.tensors:
            numbered.setdefault(model.group_numbers.get(tensor.name, 0), []).append(tensor)
        return [
            replace(everything, name=str(n), tensors=tuple(numbered[n])) for n in sorted(numbered)
        ]


def _paged(groups: list[ParameterGroup]) -> list[ParameterGroup]:
    if not any(group.optimizer in _PAGEABLE for group in groups):
        raise ScenarioError(f"only {', '.join(_PAGEABLE)} can be paged", "optimizer.paged")
    return [replace(group, paged=group.optimizer in _PAGEABLE) for group in groups]


def _divide(tensors: Tensors, chosen: set[Tensor]) -> tuple[Tensors, Tensors]:
    return tuple(t for t in tensors if t in chosen), tuple(t for t in tensors if t not in chosen)


def _by_pattern(
    everything: ParameterGroup, sections: tuple[GroupSection, ...]
) -> list[ParameterGroup]:
    groups, rest = [], everything.tensors
    for index, section in enumerate(sections):
        key = f"optimizer.groups.{index}.match"
        own, rest = _divide(rest, matching(everything.tensors, section.match, key))
        if not own:
            raise ScenarioError("earlier groups take every tensor that this one matches", key)
        stated = {f: value for f, value in section if section.stated(f) and f != "match"}
        groups.append(replace(everything, **{"name": str(index), "tensors": own, **stated}))
    return [*groups, replace(everything, name="rest", tensors=rest)]


def _for_muon(group: ParameterGroup, model: Model) -> list[ParameterGroup]:
    """Split a Muon group, since Muon leaves embeddings, the head and vectors to AdamW."""
    if group.optimizer != "muon":
        return [group]
    blocks = [s for s in model.segments if s.is_block] or model.segments
    tables = {t for m in model.modules if m.kind == "embedding" for t in m.tensors}
    inner = {t for block in blocks for t in block.tensors if len(t.shape) >= 2} - tables
    matrices, rest = _divide(group.tensors, inner)
    if not (matrices and rest):
        return [replace(group, optimizer="muon" if matrices else "adamw")]
    prefix = "" if group.name == "all" else f"{group.name}-"
    return [
        replace(group, name=f"{prefix}muon", tensors=matrices),
        replace(group, name=f"{prefix}adam", tensors=rest, optimizer="adamw"),
    ]
