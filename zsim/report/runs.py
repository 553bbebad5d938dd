"""Several runs as rows of text, for the terminal and the page alike."""

import json
from collections.abc import Sequence
from typing import Any

from zsim.result.summary import Row
from zsim.units import format_bytes, format_seconds

_FIGURES = ("verdict", "step", "tokens/s", "steady peak", "save peak", "host peak")


def label_keys(rows: Sequence[Row]) -> list[str]:
    """The labels that tell the runs apart. They come before `step_time` in a row."""
    keys = list(rows[0])[: list(rows[0]).index("step_time")]
    return [key for key in keys if len({repr(row.get(key)) for row in rows}) > 1] or keys[:1]


def run_names(rows: Sequence[Row]) -> list[str]:
    keys = label_keys(rows)

    def part(key: str, value: Any) -> str:
        return value if isinstance(value, str) else f"{last_word(key)} {value_text(value)}"

    return [", ".join(part(key, row[key]) for key in keys) for row in rows]


def runs_table(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    keys = label_keys(rows)
    cells = [[*(value_text(row[key]) for key in keys), *_figures(row)] for row in rows]
    return [*map(last_word, keys), *_FIGURES], cells


def last_word(key: str) -> str:
    return key.rpartition(".")[2]


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _figures(row: Row) -> list[str]:
    if row["error"]:
        return ["failed", *[""] * (len(_FIGURES) - 1)]
    peaks = ("steady_peak_bytes", "checkpoint_peak_bytes", "node_host_peak_bytes")
    return [
        row["verdict"],
        format_seconds(row["step_time"]),
        f"{row['tokens_per_second']:,.0f}",
        *(format_bytes(row[peak]) for peak in peaks),
    ]
