"""This module resolves OmegaConf's references, such as `${batch_size}`, among a job's keys."""

import re
from collections.abc import Mapping
from typing import Any

from zsim.jobfiles.keys import Keys

_REFERENCE = re.compile(r"\$\{(?:oc\.(select|env):)?([\w.]+)(?:, *([^${}]*))?\}")
_MOST_DEPTH = 8
_MOST_CHARACTERS = 4096


def resolve_references(keys: Keys, environment: Mapping[str, list[str]]) -> None:
    """Replace each reference by its value. One that has none stays, and fails if it is read."""

    def target(found: re.Match[str]) -> Any:
        kind, name, default = found.groups()
        if kind == "env":
            return " ".join(environment[name]) if name in environment else default or found[0]
        if name in keys.statements:
            return keys.statements[name][0].value
        row = keys.table.keys.get(name) if keys.table else None
        if row and row.default is not None:
            return row.default
        return None if default == "null" else default or found[0]

    def resolved(value: Any) -> Any:
        for _ in range(_MOST_DEPTH):
            if not isinstance(value, str) or "${" not in value or len(value) > _MOST_CHARACTERS:
                break
            whole = _REFERENCE.fullmatch(value)
            value = target(whole) if whole else _REFERENCE.sub(lambda f: str(target(f)), value)
        return value

    for statements in keys.statements.values():
        statements[0] = statements[0]._replace(value=resolved(statements[0].value))
