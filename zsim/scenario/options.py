"""A framework's own settings. Each is modelled, has no effect, is a gap, or is refused."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from zsim.gaps import Gap
from zsim.io.errors import ScenarioError, suggestion
from zsim.io.schema import Section, parse
from zsim.scenario.remarks import Remarks

KEY = "sharding.options"


class Scale(NamedTuple):
    """This says how `verify` shrinks a job: `elements` maps a real count to the small model's."""

    elements: Callable[[float], int]
    gradient_width: int
    ranks: int

    def bytes(self, size: float) -> int:
        """Return the small model's counterpart of so many bytes of gradients."""
        return self.elements(size / self.gradient_width) * self.gradient_width


class Options(Section):
    """This is the base of a framework's options. Its fields are those that zsim models."""

    ignored: ClassVar[Mapping[str, str]] = {}
    """These options move no bytes and take no time worth modelling. Each has its reason."""
    inert: ClassVar[Mapping[str, str]] = {}
    """These options look as if they matter and do not. Setting one gives a note."""
    unmodelled: ClassVar[Mapping[str, str]] = {}
    """The job is simulated without these features. Switching one on makes a gap."""
    memory_of_unmodelled: ClassVar[Mapping[str, str]] = {}
    """This is the `memory` of such a gap, where it is known to be other than `either`."""
    refused: ClassVar[Mapping[str, str]] = {}
    """zsim cannot simulate these features. Switching one on is an error."""

    @classmethod
    def names(cls) -> list[str]:
        """Return every option that zsim knows, modelled or not."""
        return [*cls.model_fields, *cls.ignored, *cls.inert, *cls.unmodelled, *cls.refused]

    @classmethod
    def meet_unknown(cls, name: str, key: str, remarks: Remarks) -> None:
        """Raise a `ScenarioError` for an unknown option, unless the real framework accepts it."""
        raise ScenarioError(f"unknown option; {suggestion(name, cls.names())}", key)

    def shrunk(self, scale: Scale) -> Self:
        """Return a copy with thresholds scaled down, so that a small model still fills buckets."""
        return self


S = TypeVar("S", bound=Section)
O = TypeVar("O", bound=Options)  # noqa: E741


def parse_options(options: type[O], stated: Any, remarks: Remarks) -> O:
    """Return the modelled options among those `stated`, and remark on or refuse the others."""
    return parse(options, _modelled(options, stated, remarks, KEY), KEY)


def _modelled(options: type[Options], stated: Any, remarks: Remarks, key: str) -> dict[str, Any]:
    if not isinstance(stated, Mapping):
        raise ScenarioError(f"must be keys with values, not {stated!r:.60}", key)
    kept = {}
    for name, value in stated.items():
        if field := options.model_fields.get(name):
            nested = isinstance(field.default, Options) and value is not None
            kept[name] = (
                _modelled(type(field.default), value, remarks, f"{key}.{name}") if nested else value
            )
        elif name in options.inert:
            remarks.notes.append(f"{name} has no effect: {options.inert[name]}.")
        elif name in options.refused and _is_on(value):
            raise ScenarioError(
                f"zsim does not model {options.refused[name]}; remove it", f"{key}.{name}"
            )
        elif name in options.unmodelled and _is_on(value):
            reason = f"zsim does not model {options.unmodelled[name]}, and leaves it out"
            memory = options.memory_of_unmodelled.get(name, "either")
            remarks.gaps.append(Gap(key=name, reason=reason, memory=memory))
        elif name not in options.names():
            options.meet_unknown(str(name), f"{key}.{name}", remarks)
    return kept


def agree(section: S, field: str, value: Any, key: str, source: str) -> S:
    """Return `section` with the value that the option `source` sets, or raise if they conflict."""
    if value is None:
        return section
    if section.stated(field) and getattr(section, field) != value:
        message = f"is {getattr(section, field)} here, but {source} makes it {value}; remove one"
        raise ScenarioError(message, f"{key}.{field}")
    return section.model_copy(update={field: value})


def _is_on(value: Any) -> bool:
    if isinstance(value, Mapping) and "enabled" in value:
        value = value["enabled"]
    if isinstance(value, Mapping):
        return any(map(_is_on, value.values()))
    return bool(value) and str(value).lower() not in ("false", "auto", "none", "no_shard", "-1")
