"""A comparison's runs get their names and their groups from the values that were varied."""

from collections.abc import Hashable, Sequence
from typing import Any

from zsim.report.sentences import value_text
from zsim.result.summary import Row

_CONDITIONS = ("model", "cluster")
"""Runs are alike if they agree in these sections, and differ only in how they train."""


def label_keys(rows: Sequence[Row]) -> list[str]:
    """Return the keys that tell the runs apart. They come before `step_time` in a row."""
    keys = list(rows[0])[: list(rows[0]).index("step_time")]
    return [key for key in keys if len({repr(row.get(key)) for row in rows}) > 1] or keys[:1]


def condition_keys(keys: Sequence[str]) -> list[str]:
    """Return the keys of the model and the cluster, if other keys are compared under them."""
    conditions = [key for key in keys if key.partition(".")[0] in _CONDITIONS]
    return conditions if len(conditions) < len(keys) else []


def short_key(key: str, keys: Sequence[str]) -> str:
    """Return a key's last word, or its last two where another key ends in the same word."""
    last = key.rpartition(".")[2]
    is_shared = sum(each.rpartition(".")[2] == last for each in keys) > 1
    is_shared |= key.startswith("rl.engine.")  # Its ranks and its tensor are not the trainer's.
    return ".".join(key.split(".")[-2:]) if is_shared else last


def name_of(row: Row, keys: Sequence[str]) -> str:
    """Return a run's values of these keys, each with its key unless it speaks for itself."""

    def part(key: str, value: Any) -> str:
        short = short_key(key, keys)
        if key == "cluster.ranks" and isinstance(value, int):
            return f"{value:,} rank{'s' * (value != 1)}"
        is_plain = isinstance(value, str) and value not in ("none", "full") and "." not in short
        return value if is_plain else f"{short} {value_text(value)}"

    return ", ".join(part(key, row[key]) for key in keys)


def run_names(rows: Sequence[Row]) -> list[str]:
    """Return a name for each run, made of the values that tell it from the others."""
    keys = label_keys(rows)
    return [name_of(row, keys) for row in rows]


def names_by(
    rows: Sequence[Row], keys: Sequence[str], facts: Sequence[Hashable]
) -> dict[Any, list[str]]:
    """Return the names of the runs that share each fact, without the keys that it ignores."""
    needed = list(keys)
    for key in reversed(keys):
        rest = [each for each in needed if each != key]
        names = [name_of(row, rest) for row in rows]
        if rest and len(set(zip(names, facts, strict=True))) == len(set(names)):
            needed = rest
    found: dict[Any, dict[str, None]] = {}
    for row, fact in zip(rows, facts, strict=True):
        found.setdefault(fact, {})[name_of(row, needed)] = None
    return {fact: list(names) for fact, names in found.items()}


def groups_of(rows: Sequence[Row]) -> list[list[Row]]:
    """Return the runs in groups of one model on one cluster, in their given order."""
    conditions = condition_keys(label_keys(rows))
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(name_of(row, conditions), []).append(row)
    return list(groups.values())
