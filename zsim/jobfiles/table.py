"""A tool's table of keys, which says of each that it is read, harmless or a gap.

A table is a TOML file in `tools/keys`. The README there describes its parts.
"""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.resources import files
from typing import Any, Literal

Role = Literal["read", "harmless", "gap"]


@dataclass(frozen=True, kw_only=True)
class Key:
    """This is one key of a tool, under the name that its present release prefers."""

    name: str
    role: Role
    aliases: tuple[str, ...] = ()
    default: Any = None
    """This is what the tool does without the key, or None if it has no plain default."""
    setting: str = ""
    """The key's value is that of this scenario key, in reading and in writing."""
    type: str = "count"
    """This names the getter of `Keys` that reads a key with a `setting`."""
    memory: str = "either"
    reason: str = ""
    settle: str = ""
    harmless_values: tuple[Any, ...] = ()
    """A gap's key makes no gap with these values, nor with its default."""
    extremes: tuple[dict[str, Any], ...] = ()
    """These overrides bound the truth where the key makes a gap."""


@dataclass(frozen=True, kw_only=True)
class KeyTable:
    """These are all the keys of one release of a tool."""

    tool: str
    release: str
    unknown_keys: Literal["refused", "ignored", "own"]
    """The tool stops at a key that it does not know, passes over it, or leaves it to a script."""
    keys: Mapping[str, Key] = field(repr=False)
    """A key is found under its name and under each alias."""
    retired: Mapping[str, str] = field(repr=False)
    """Only older releases have these names. Each has the last release that took it."""

    def spellings(self, name: str) -> tuple[str, ...]:
        """Return all the names of a key, starting with this one."""
        key = self.keys.get(name)
        return tuple(dict.fromkeys((name, key.name, *key.aliases))) if key else (name,)

    @cached_property
    def sections(self) -> frozenset[str]:
        """These names have keys of the table nested under them."""
        return frozenset(section for name in self.keys for section in _sections_of(name))

    def covering(self, name: str) -> Key | None:
        """Return the name's own key, or else the nearest one around it that stands for it too."""
        own = (
            self.keys.get(f"{section}.*" if section in self.sections else section)
            for section in _sections_of(name)
        )
        return self.keys.get(name) or next(filter(None, own), None)

    @property
    def regular(self) -> list[Key]:
        """Return the keys that stand for a scenario key as they are."""
        return [key for name, key in self.keys.items() if key.setting and name == key.name]


def _sections_of(name: str) -> list[str]:
    """Return the sections around a dotted name, the innermost first."""
    return [name.rsplit(".", depth)[0] for depth in range(1, name.count(".") + 1)]


@cache
def key_table(name: str) -> KeyTable:
    """Return the table in `tools/keys/NAME.toml`, whose keys win over those that it includes."""
    data = tomllib.loads((files("zsim.jobfiles") / "tools" / "keys" / f"{name}.toml").read_text())
    included = [key_table(other) for other in data.get("includes", ())]
    own = [
        Key(name=key, role="harmless") for keys in data.get("harmless", {}).values() for key in keys
    ]
    for role, part in (("read", "read"), ("gap", "gaps")):
        own += (_key(key, role, row) for key, row in data.get(part, {}).items())
    keys = {spelling: key for table in included for spelling, key in table.keys.items()}
    keys |= {spelling: key for key in own for spelling in (key.name, *key.aliases)}
    retired = {key: last for table in included for key, last in table.retired.items()}
    return KeyTable(
        tool=data["tool"],
        release=data["release"],
        unknown_keys=data["unknown_keys"],
        keys=keys,
        retired={key: last for key, last in retired.items() if key not in {k.name for k in own}}
        | data.get("retired", {}),
    )


def _key(name: str, role: Any, row: dict[str, Any]) -> Key:
    lists: dict[str, Any] = {
        part: tuple(row[part]) for part in ("aliases", "harmless_values", "extremes") if part in row
    }
    return Key(name=name, role=role, **row | lists)
