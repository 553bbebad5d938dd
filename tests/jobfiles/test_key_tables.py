"""Each tool's table of keys, against the keys recorded from the tool's own argument classes."""

import json
import tomllib
from collections import Counter
from pathlib import Path

import pytest

import zsim
from zsim.jobfiles.table import key_table

RECORDED = Path(__file__).parents[1] / "data/keys"
TABLES = sorted((Path(zsim.__file__).parent / "jobfiles/tools/keys").glob("*.toml"))
each_table = pytest.mark.parametrize("path", TABLES, ids=lambda path: path.stem)


def recorded(path):
    """A table of the keys that scripts add to a tool's has the tool's recording."""
    return json.loads((RECORDED / f"{path.stem.removesuffix('_script')}.json").read_text())


@each_table
def test_every_key_of_the_tool_is_classified(path):
    table, recording = key_table(path.stem), recorded(path)
    assert recording["release"].startswith(table.release)

    def is_covered(name):
        parts = name.split(".")
        return (
            name in table.sections
            or table.covering(name)
            or any(".".join(parts[:n]) in table.keys for n in range(1, len(parts) + 1))
        )

    assert [name for name in recording["keys"] if not is_covered(name)] == []


@each_table
def test_a_default_is_the_tool_s_own(path):
    """A recorded null is filled in later by the tool's code, which the table may follow."""
    keys = key_table(path.stem).keys
    differing = {
        name: (keys[name].default, default)
        for name, default in recorded(path)["keys"].items()
        if name in keys and keys[name].name == name
        if None not in (default, keys[name].default) and keys[name].default != default
    }
    assert differing == {}


@each_table
def test_a_key_is_classified_once_and_a_gap_says_why(path):
    data = tomllib.loads(path.read_text())
    rows = {**data.get("read", {}), **data.get("gaps", {})}
    names = Counter([*data.get("read", ()), *data.get("gaps", ())])
    names.update(alias for row in rows.values() for alias in row.get("aliases", ()))
    names.update(name for group in data.get("harmless", {}).values() for name in group)
    assert [name for name, count in names.items() if count > 1] == []
    assert all(row["reason"] and row["memory"] for row in data.get("gaps", {}).values())
