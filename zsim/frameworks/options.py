"""A framework's own settings. Each is modelled, known to have no effect, or refused."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from zsim.errors import ScenarioError, suggestion
from zsim.frameworks.job import Remarks
from zsim.schema import Section, parse

KEY = "sharding.options"


class Options(Section):
    """The fields are the modelled options."""

    ignored: ClassVar[Mapping[str, str]] = {}
    """Options that move no bytes and take no time worth modelling, each with the reason."""
    inert: ClassVar[Mapping[str, str]] = {}
    """Options that look as if they matter and do not. Setting one earns a note."""
    refused: ClassVar[Mapping[str, str]] = {}
    """Options that zsim cannot simulate when they are switched on, each with what it is."""


O = TypeVar("O", bound=Options)  # noqa: E741


def parse_options(options: type[O], stated: Any, remarks: Remarks, key: str = KEY) -> O:
    if not isinstance(stated, Mapping):
        raise ScenarioError(f"must be keys with values, not {stated!r:.60}", key)
    for name, value in stated.items():
        if name in options.inert:
            remarks.notes.append(f"{name} has no effect: {options.inert[name]}.")
        elif name in options.refused and _is_on(value):
            raise ScenarioError(
                f"zsim does not model {options.refused[name]}; remove it", f"{key}.{name}"
            )
        elif name not in (
            known := [*options.model_fields, *options.ignored, *options.inert, *options.refused]
        ):
            raise ScenarioError(f"unknown option; {suggestion(str(name), known)}", f"{key}.{name}")
    return parse(options, {k: v for k, v in stated.items() if k in options.model_fields}, key)


def _is_on(value: Any) -> bool:
    if isinstance(value, Mapping) and "enabled" in value:
        value = value["enabled"]
    return bool(value) and str(value).lower() not in ("false", "auto", "none", "no_shard")
