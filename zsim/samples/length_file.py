"""Reads a file of sample lengths: one on each line, a list, or a column of a table."""

import csv
import io
import re
from functools import lru_cache
from pathlib import Path

import numpy as np

from zsim.io.errors import ScenarioError, suggestion
from zsim.io.files import naming, read_text
from zsim.io.units import parse_count
from zsim.mesh import Counts

LONGEST = 10**9
_NOT_DIGITS = re.compile(r"[^\d\n]", re.ASCII)
_LIST = re.compile(r"\s*\[([\d\s,]*)\]\s*", re.ASCII)
_ONE_LINE = re.compile(r"\s*(\d+(?:,? \d+){2,})\s*", re.ASCII)
_NUMBER = re.compile(r"[-+]?\d[\d\s.,'_eE+-]*")
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_TOTAL = re.compile(r"(grand )?total|sum", re.IGNORECASE)
_OF_LENGTHS = re.compile(r"len|token|size|count", re.IGNORECASE)
_Row = tuple[int, list[str]]
"""This is a line's number and its cells."""


def read_lengths(path: Path, column: str | None = None) -> Counts:
    """Return the file's lengths in order, without those of empty samples. Do not change them."""
    with naming(path):
        return _parsed(read_text(path), column)


@lru_cache(maxsize=2)
def _parsed(text: str, column: str | None) -> Counts:
    if listed := _LIST.fullmatch(text) or _ONE_LINE.fullmatch(text):
        text = "\n".join(listed[1].replace(",", " ").split())
    if column or _NOT_DIGITS.search(text) or not text.strip():
        lengths = _from_table(text, column)
    else:
        lengths = np.fromstring(text, np.int64, sep="\n")
    if not lengths.any():
        raise ScenarioError("it lists no lengths; write each sample's tokens on a line of its own")
    if lengths.max() > LONGEST:
        raise ScenarioError(f"a sample has at most {LONGEST:,} tokens; are these its lengths?")
    return lengths[lengths > 0]


def _from_table(text: str, column: str | None) -> Counts:
    rows = _rows(text)
    first = next((n for n, (_, cells) in enumerate(rows) if any(map(_NUMBER.match, cells))), None)
    if first is None:
        return np.zeros(0, np.int64)
    header, rows = rows[first - 1][1] if first else [], rows[first:]
    width = max(len(header), len(rows[0][1]))
    place = _place(header, rows, column)
    known: dict[str, int] = {"": 0}
    lengths = []
    for line, cells in rows:
        try:
            if any(cells[width:]):
                raise ValueError("the row has more cells than the first")
            if (cell := cells[place] if place < len(cells) else "") not in known:
                known[cell] = min(parse_count(cell), LONGEST + 1)
            if known[cell] < 0:
                raise ValueError(f"a length cannot be {cell}")
        except ValueError as error:
            raise ScenarioError(str(error), line=line) from None
        lengths.append(known[cell])
    if any(map(_TOTAL.match, rows[-1][1])) and lengths[-1] == sum(lengths[:-1]):
        lengths.pop()
    return np.array(lengths, np.int64)


def _rows(text: str) -> list[_Row]:
    """Return the rows that hold anything but a comment."""
    head = [line.strip() for line in text[:100_000].split("\n") if line.strip()[:1] not in "#"]
    # Commas that only group digits, as in 1,024, divide nothing.
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in head if not _GROUPED.fullmatch(line)]
    delimiter = max("\t;,", key=lambda mark: sum(mark in line for line in unquoted))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise ScenarioError(f"this is not CSV: {error}", line=reader.line_num) from None
    return [(line, cells) for line, cells in rows if any(cells) and not cells[0].startswith("#")]


def _place(header: list[str], rows: list[_Row], column: str | None) -> int:
    """Return the column that is asked for, or else the only one that could hold lengths."""
    key, names = "data.lengths.column", [name.casefold() for name in header]
    if column:
        if column.casefold() not in names:
            hint = suggestion(column, header) if header else "the file has no header"
            raise ScenarioError(f"there is no column {column!r}; {hint}", key)
        return names.index(column.casefold())
    found = ((n, cell) for _, cells in rows[:100] for n, cell in enumerate(cells))
    numeric = sorted({place for place, cell in found if _NUMBER.fullmatch(cell)})
    named = [place for place, name in enumerate(names) if _OF_LENGTHS.search(name)]
    others = [place for place in numeric if not _numbers_rows(rows, place)]
    for places in ([place for place in named if place in numeric], others):
        if len(places) == 1:
            return places[0]
    if max(len(header), len(rows[0][1])) == 1:
        return 0
    if not header:
        message = "a row has several numbers; keep one on each line, or add a header"
        raise ScenarioError(message, line=rows[0][0])
    raise ScenarioError(f"say which column has the lengths: {', '.join(filter(None, header))}", key)


def _numbers_rows(rows: list[_Row], place: int) -> bool:
    """Return whether the column counts up from 0 or 1, as a table's index does."""
    cells = [cell for _, cells in rows[:100] for cell in cells[place : place + 1] if cell]
    return any(cells == [str(start + n) for n in range(len(cells))] for start in (0, 1))
