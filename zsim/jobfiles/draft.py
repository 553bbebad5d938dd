"""A draft is a scenario whose values each say where they came from."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from textwrap import wrap
from typing import Any, NamedTuple

from zsim.gaps import Gap, open_gaps, same_key
from zsim.io.errors import ScenarioError
from zsim.io.files import relative
from zsim.scenario.document import dump_document
from zsim.scenario.settings import VERSION, Settings

_PLAIN = re.compile(
    r"(?!(true|false|null|yes|no|on|off)$)[A-Za-z][\w./-]*|\d[\d.]* [A-Za-z/]+", re.I | re.A
)


class Entry(NamedTuple):
    """An entry is a value and its origin, which starts with `read`, `derived` or `assumed`."""

    value: Any
    origin: str

    @property
    def is_stated(self) -> bool:
        """Return whether the value comes from the user, and is not assumed."""
        return not self.origin.startswith("assumed")

    @property
    def key(self) -> str:
        """Return the user's key that the value comes from, or nothing if there is none."""
        found = re.match(r"(?:read|derived) from (?:--)?(\S+) in ", self.origin)
        return found[1] if found else ""

    def derive(self, value: Any) -> "Entry":
        """Return an entry for another value that follows from this one."""
        return Entry(value, re.sub("^read", "derived", self.origin))


def first_enabled(*entries: Entry) -> Entry:
    """Return the first true entry, or else the first stated one, or else the first."""
    return max(entries, key=lambda entry: (bool(entry.value), entry.is_stated))


class Draft:
    """A draft collects entries by dotted scenario key."""

    def __init__(self, ignored: Sequence[str] = ()) -> None:
        self.ignored = ignored
        """The user knows these keys to be harmless."""
        self.gaps: list[Gap] = []
        self.entries: dict[str, Entry] = {}
        self.warnings: list[str] = []
        """These point to likely mistakes, which the answer already includes."""
        self.notes: list[str] = []
        """These say how the files were read, where that cannot change the answer."""

    def put(self, key: str, value: Any, origin: str) -> None:
        """Set a key, unless it is set already or the value is None."""
        if value is not None:
            self.entries.setdefault(key, Entry(value, origin))

    def revise(self, key: str, value: Any, origin: str) -> None:
        """Set a key even if it is set already, where a tool departs from the shared reading."""
        self.entries[key] = Entry(value, origin)

    def get(self, key: str) -> Any:
        """Return a key's value, or None if it has none."""
        return self.entries[key].value if key in self.entries else None

    def ignores(self, key: str) -> bool:
        """Return whether the user knows this key of theirs to be harmless."""
        return any(same_key(key, name) for name in self.ignored)

    def choose_framework(self, name: str, origin: str) -> None:
        """Set the framework, or raise a `ScenarioError` if another one is set."""
        if (earlier := self.get("sharding.framework")) not in (None, name):
            raise ScenarioError(f"one file says {earlier} and another {name}; give one of them")
        self.put("sharding.framework", name, origin)

    def data(self, folder: Path) -> dict[str, Any]:
        """Return the scenario as nested dicts, with paths relative to `folder`."""
        return _values(self._tree(folder)) | self._doubts(folder)

    def _doubts(self, folder: Path) -> dict[str, Any]:
        def plain(value: Any) -> str:
            return relative(value, folder)

        gaps = [gap.model_dump(exclude_defaults=True) for gap in open_gaps(self.gaps, self.ignored)]
        doubts = {"gaps": json.loads(json.dumps(gaps, default=plain)), "ignore": list(self.ignored)}
        return {key: value for key, value in doubts.items() if value}

    def text(self, folder: Path) -> str:
        """Return the scenario as YAML, with each value's origin in a comment."""
        lines = _lines(self._tree(folder), "")
        width = min(max(len(line) for line, _ in lines), 48)
        body = [f"{line:{width}}  # {origin}" if origin else line for line, origin in lines]
        if doubts := self._doubts(folder):
            body += dump_document(doubts).splitlines()
        for remark in (*self.warnings, *self.notes):
            body += wrap(_printable(remark), 100, initial_indent="# - ", subsequent_indent="#   ")
        return "\n".join(
            ["# Check the assumed values, then: zsim run FILE", f"version: {VERSION}", *body, ""]
        )

    def _tree(self, folder: Path) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        sections = list(Settings.model_fields)
        for key in sorted(self.entries, key=lambda key: sections.index(key.partition(".")[0])):
            *path, last = key.split(".")
            if key == "cluster.device":  # Its allocator may stand beside it.
                path, last = [*path, last], "preset"
            branch = tree
            for name in path:
                branch = branch.setdefault(name, {})
            value, origin = self.entries[key]
            branch[last] = Entry(
                relative(value, folder) if isinstance(value, Path) else value, origin
            )
        if list(tree.get("model", ())) == ["source"]:
            tree["model"] = tree["model"]["source"]
        if list(tree.get("cluster", {}).get("device", ())) == ["preset"]:
            tree["cluster"]["device"] = tree["cluster"]["device"]["preset"]
        return tree


def _values(tree: dict[str, Any]) -> dict[str, Any]:
    return {
        key: item.value if isinstance(item, Entry) else _values(item) for key, item in tree.items()
    }


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


def _lines(tree: dict[str, Any], indent: str) -> list[tuple[str, str]]:
    lines = []
    for key, item in tree.items():
        if isinstance(item, Entry):
            plain = isinstance(item.value, str) and _PLAIN.fullmatch(item.value)
            value = item.value if plain else json.dumps(item.value)
            lines.append((f"{indent}{key}: {value}", _printable(item.origin)))
        else:
            lines += [(f"{indent}{key}:", ""), *_lines(item, f"{indent}  ")]
    return lines
