"""Loads a scenario, and applies overrides to it."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

from zsim.io.errors import ScenarioError
from zsim.io.files import read_text, relative
from zsim.io.schema import Patterns, parse, parse_value
from zsim.partition.choice import strategy_name, with_strategies
from zsim.partition.explicit import map_data
from zsim.partition.functions import UserStrategy, from_flag, from_function
from zsim.scenario.cluster import ALLOCATOR, with_calibration
from zsim.scenario.document import dump_document, parse_document
from zsim.scenario.settings import VERSION, Settings

# The key that a section's short form, such as `device: h200`, stands for.
_SHORT_FORMS = {
    "model": "source",
    "device": "preset",
    "partition": "strategy",
    "optimizer": "name",
    "sharding": "framework",
    "options": "file",
    "lengths": "file",
    "prompt_lengths": "file",
    "response_lengths": "file",
}
_FACTS = ("training.micro_batch", "training.precision")
"""Stating one of these can tell what a job is, such as one on pairs. Choosing one cannot."""
_MOST_MAP_CHARACTERS = 200_000
"""Larger maps are written in JSON's syntax, which is YAML too but far quicker to write and read."""
_PATH_KEYS = (
    "model",
    "model.source",
    "model.lora",
    "cluster.calibration",
    "data.lengths",
    "data.lengths.file",
    "rl.prompt_lengths.file",
    "rl.response_lengths.file",
    "sharding.options",
    "sharding.options.file",
    "sharding.partition",
    "sharding.partition.strategy",
)


@dataclass(frozen=True)
class Origin:
    """This says where a scenario came from, and what a job file's reader assumed or remarked."""

    file: Path | None = None
    lines: Mapping[str, int] = field(default_factory=dict)
    folder: Path = field(default_factory=Path.cwd)
    """Paths in the scenario are relative to this."""
    assumed: Mapping[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    given: Any = None
    """A job file was read with these flags, which reading it again needs too."""

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Add file and line to any ScenarioError that has none."""
        try:
            yield
        except ScenarioError as error:
            if self.file and not error.file:
                key = error.key or ""
                while key and key not in self.lines:
                    key = key.rpartition(".")[0]
                error.file, error.line = str(self.file), self.lines.get(key)
            raise


class Scenario:
    """A scenario is the checked description of a job. Get one from `zsim.load`."""

    lay_out: ClassVar[Callable[["Scenario"], object]]
    """This makes a scenario's ownership maps. It takes the frameworks, so `simulation` sets it."""

    def __init__(self, data: Mapping[str, Any], origin: Origin | None = None) -> None:
        self.data, self.origin = _converted(data, from_function), origin or Origin()
        with self.origin.locating():
            self.cluster_data = with_calibration(data.get("cluster"), self.origin.folder)
            self.settings = parse(Settings, {**self.data, "cluster": self.cluster_data})
        for strategy in _user_strategies(self.data):
            strategy.load()

    def replace(self, overrides: Mapping[str, Any]) -> "Scenario":
        """Return a copy with values set by dotted key. None puts a key back to its default."""
        # A plan's row has only the name of the scenario's own function.
        if own := {strategy_name(each): each for each in _user_strategies(self.data)}:
            overrides = _converted(overrides, lambda v: own.get(v, v) if isinstance(v, str) else v)
        return _overridden(self.data, self.origin, overrides)

    def choose(self, overrides: Mapping[str, Any]) -> "Scenario":
        """Return a copy with the settings that a plan or a fix chose.

        Unlike a user's overrides, these say nothing about what the job really is. So a gap goes
        only with the setting that it doubts, and loses extremes that name a changed setting.
        """
        if not self.settings.gaps or not overrides:
            return self.replace(overrides)
        changed = self.replace(overrides).settings

        def differs(key: str) -> bool:
            return "." in key and setting_at(changed, key) != setting_at(self.settings, key)

        kept = []
        for gap, data in zip(self.settings.gaps, self.data["gaps"], strict=True):
            chosen = (key for key in gap.settled_by if setting_at(changed, key) is not None)
            if not any(differs(key) and key not in _FACTS for key in chosen):
                is_stale = any(differs(key) for extreme in gap.extremes for key in extreme)
                kept.append({**data, "extremes": [], "at_most": None} if is_stale else data)
        return self.replace({**overrides, "gaps": kept or None})

    @property
    def overrides(self) -> dict[str, Any]:
        """Return the values that have replaced those of its file, by dotted key."""
        keys = (key for key, line in self.origin.lines.items() if not line and key != "gaps")
        return {key: value_at(self.data, key) for key in keys}

    def text(self, folder: Path | None = None) -> str:
        """Return it as YAML, with the map that a function makes in place of the function.

        With `folder`, its paths are rewritten to work from there.
        """
        data = self._with_written_maps() if _user_strategies(self.data) else self.data
        for key, path in self._paths_from(folder) if folder else ():
            data = _with_value(data, key.split("."), path, key)
        data = {"version": VERSION, **_plain(data)}
        if len(json.dumps(data.get("sharding"))) > _MOST_MAP_CHARACTERS:
            sections = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in data.items())
            return "{" + ",\n ".join(sections) + "}\n"
        return dump_document(data)

    def _with_written_maps(self) -> Mapping[str, Any]:
        def logging(value: Any) -> Any:
            return value.logging() if isinstance(value, UserStrategy) else value

        def written(value: Any) -> Any:
            if not isinstance(value, UserStrategy):
                return value
            return map_data(value.name, value.log or ())

        Scenario.lay_out(logged := Scenario(_converted(self.data, logging), self.origin))
        return _converted(logged.data, written)

    def _paths_from(self, folder: Path) -> Iterator[tuple[str, str]]:
        for key in _PATH_KEYS:
            value = value_at(self.data, key)
            if isinstance(value, str | Path) and (self.origin.folder / value).exists():
                yield key, relative(self.origin.folder / value, folder)

    def __repr__(self) -> str:
        return f"Scenario({self.origin.file or dict(self.data)!r:.200})"


ScenarioLike = Scenario | Mapping[str, Any] | str | PathLike[str]


def load(source: ScenarioLike, overrides: Mapping[str, Any] | None = None) -> Scenario:
    """Read and check a scenario: a file, or a dict shaped like one. `overrides` has dotted keys."""
    if isinstance(source, Scenario):
        return source.replace(overrides) if overrides else source
    if isinstance(source, Mapping):
        return _overridden(source, Origin(), overrides or {})
    if not isinstance(source, str | PathLike):
        raise ScenarioError(f"expected a scenario, a dict or a path, not a {type(source).__name__}")
    path = Path(source)
    data, lines = parse_document(read_text(path), str(path))
    if not isinstance(data, Mapping):
        raise ScenarioError("a scenario needs at least the keys model and cluster", file=str(path))
    return _overridden(data, Origin(path, lines, path.absolute().parent), overrides or {})


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Return the values of `KEY=VALUE` texts by key, each read as YAML.

    The texts are the user's own flags, so a strategy in them may be FILE.py:FUNCTION.
    """
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise ScenarioError(f"expected KEY=VALUE, such as cluster.ranks=8, not {assignment!r}")
        overrides[key.strip()] = parse_document(text, assignment)[0]
    return _converted(overrides, from_flag)


def parse_axes(assignments: Iterable[str]) -> dict[str, list[Any]]:
    """Return the lists of `KEY=A,B` texts by key, each value read as `--set` reads it."""
    axes: dict[str, list[Any]] = {}
    for assignment in assignments:
        key, _, text = assignment.partition("=")
        if not (values := parse_document(f"[{text}]", assignment)[0]):
            raise ScenarioError(f"expected KEY=A,B, such as cluster.ranks=8,16, not {assignment!r}")
        key = key.strip()
        axes.setdefault(key, []).extend(with_strategies(key, each, from_flag) for each in values)
    return axes


def _converted(values: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """Return a scenario's data, or its overrides, with `convert` applied to each strategy."""
    return {key: with_strategies(str(key), value, convert) for key, value in values.items()}


def _user_strategies(data: Mapping[str, Any]) -> list[UserStrategy]:
    found: list[Any] = []
    _converted(data, found.append)
    return [each for each in found if isinstance(each, UserStrategy)]


def _overridden(data: Mapping[str, Any], origin: Origin, overrides: Mapping[str, Any]) -> Scenario:
    lines, assumed = origin.lines, origin.assumed
    data = _without_settled_gaps(data, overrides)
    allocator = value_at(data, ALLOCATOR)
    if (more := overrides.get("ignore")) and (earlier := data.get("ignore")):
        names = (parse_value(Patterns, each, "ignore") for each in (earlier, more))
        overrides = {**overrides, "ignore": [name for each in names for name in each]}
    for key, value in overrides.items():
        data = _with_value(data, key.split("."), value, key)
        lines = {k: n for k, n in lines.items() if not f"{k}.".startswith(f"{key}.")} | {key: 0}
        assumed = {k: text for k, text in assumed.items() if not f"{k}.".startswith(f"{key}.")}
    # The allocator is the job's own setting, so it stays when the device is replaced.
    is_lost = allocator and "cluster.device" in overrides and not value_at(data, ALLOCATOR)
    if is_lost and ALLOCATOR not in overrides:
        data = _with_value(data, ALLOCATOR.split("."), allocator, ALLOCATOR)
    return Scenario(data, replace(origin, lines=lines, assumed=assumed))


def _without_settled_gaps(
    data: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Return the data without the gaps whose `settled_by` names a key that is given a value."""
    if not overrides or not isinstance(gaps := data.get("gaps"), list | tuple):
        return data

    def is_given(key: Any) -> bool:
        within = (value for name, value in overrides.items() if f"{name}.".startswith(f"{key}."))
        return any(value is not None for value in (*within, value_at(overrides, str(key))))

    def is_settled(gap: Any) -> bool:
        keys = gap.get("settled_by") or () if isinstance(gap, Mapping) else ()
        return any(map(is_given, keys if isinstance(keys, list | tuple) else [keys]))

    return _with_value(data, ["gaps"], [gap for gap in gaps if not is_settled(gap)] or None, "gaps")


def value_at(data: Any, key: str) -> Any:
    """Return what nested mappings hold under a dotted key, or None."""
    for name in key.split("."):
        data = data.get(name) if isinstance(data, Mapping) else None
    return data


def setting_at(settings: Settings, key: str) -> Any:
    """Return the checked value of a dotted key, or None."""
    value: Any = settings
    for name in key.split("."):
        value = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
    return value


def _with_value(data: Mapping[str, Any], path: list[str], value: Any, key: str) -> dict[str, Any]:
    first, *rest = path
    if not rest:
        kept = {k: v for k, v in data.items() if str(k) != first}
        return kept if value is None else kept | {first: value}
    if value is None and not data.get(first):
        return dict(data)
    inner = data.get(first) or {}
    if not isinstance(inner, Mapping):
        if first not in _SHORT_FORMS:
            raise ScenarioError(f"{first} is a single value here, so set it as a whole", key)
        inner = {_SHORT_FORMS[first]: inner}
    return {**data, first: _with_value(inner, rest, value, key)}


def _plain(value: Any) -> Any:
    """Return a Python value as a file would hold it."""
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if value is None or type(value) in (bool, int, float, str):
        return value
    return getattr(value, "__name__", str(value))
