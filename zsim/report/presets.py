"""The tables that `zsim presets` prints."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.table import Table

from zsim.io.units import format_bandwidth, format_bytes
from zsim.report.console import table


def presets_table(kind: str, entries: Sequence[Mapping[str, Any]]) -> Table:
    """Return a row for each preset of one kind, with units in place of its keys' endings."""
    keys = list(entries[0])
    headers = [kind, *(key.removesuffix("_bytes").replace("_", " ") for key in keys[1:])]
    rows = [[_cell(key, entry[key]) for key in keys] for entry in entries]
    return table(headers, rows, sum(isinstance(value, str) for value in entries[0].values()))


def _cell(key: str, value: Any) -> str:
    if value is None:
        return "-"
    if key.endswith("_bytes"):
        return format_bytes(value)
    if key.endswith("_bandwidth"):
        return format_bandwidth(value)
    if key.endswith("_flops"):
        return f"{value / 1e12:,.1f} TFLOP/s"
    return value if isinstance(value, str) else f"{value:,}"
