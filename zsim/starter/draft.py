"""A scenario whose values each say where they came from."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from zsim.errors import ScenarioError
from zsim.files import relative
from zsim.scenario.settings import VERSION, Settings

_PLAIN = re.compile(
    r"(?!(true|false|null|yes|no|on|off)$)[A-Za-z][\w./-]*|\d[\d.]* [A-Za-z/]+", re.I | re.A
)


class Entry(NamedTuple):
    value: Any
    origin: str
    """Starts with `read`, `derived` or `assumed`."""


class Draft:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}

    def put(self, key: str, value: Any, origin: str) -> None:
        """The first value for a key stands."""
        if value is not None:
            self.entries.setdefault(key, Entry(value, origin))

    def get(self, key: str) -> Any:
        return self.entries[key].value if key in self.entries else None

    def choose_framework(self, name: str, origin: str) -> None:
        if (earlier := self.get("sharding.framework")) not in (None, name):
            raise ScenarioError(f"one file says {earlier} and another {name}; give one of them")
        self.put("sharding.framework", name, origin)

    def text(self, folder: Path) -> str:
        """Paths are written relative to `folder`."""
        tree: dict[str, Any] = {}
        sections = list(Settings.model_fields)
        for key in sorted(self.entries, key=lambda key: sections.index(key.partition(".")[0])):
            *path, last = key.split(".")
            branch = tree
            for name in path:
                branch = branch.setdefault(name, {})
            value, origin = self.entries[key]
            branch[last] = Entry(
                relative(value, folder) if isinstance(value, Path) else value, origin
            )
        lines = _lines(tree, "")
        width = min(max(len(line) for line, _ in lines), 48)
        body = (f"{line:{width}}  # {origin}" if origin else line for line, origin in lines)
        return "\n".join(
            ["# Check the assumed values, then: zsim run FILE", f"version: {VERSION}", *body, ""]
        )


def _lines(tree: dict[str, Any], indent: str) -> list[tuple[str, str]]:
    lines = []
    for key, item in tree.items():
        if isinstance(item, Entry):
            plain = isinstance(item.value, str) and _PLAIN.fullmatch(item.value)
            origin = "".join(c if c.isprintable() else " " for c in item.origin)
            lines.append(
                (f"{indent}{key}: {item.value if plain else json.dumps(item.value)}", origin)
            )
        else:
            lines += [(f"{indent}{key}:", ""), *_lines(item, f"{indent}  ")]
    return lines
