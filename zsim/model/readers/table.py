"""An inventory as CSV, as spreadsheets save it."""

import csv
import io
import re
from dataclasses import replace
from pathlib import Path

from zsim.errors import ScenarioError
from zsim.files import read_text
from zsim.model.readers.inline import Inventory, InventoryRow
from zsim.model.tensors import Model
from zsim.schema import parse

_SYNONYMS = {"trainable": "requires_grad", "parameter": "name", "tensor": "name"}
_SHAPE = re.compile(r"(?:torch\.Size)?[(\[\s]*(.*?)[)\]\s]*", re.DOTALL)
_TIMES = re.compile("[x\N{MULTIPLICATION SIGN}*]", re.IGNORECASE)
_GROUPING = re.compile(r"(?<=\d),(?=\d{3}(,|$))")
_LONGEST_SHAPE = 200


def read_csv(path: Path) -> Model:
    columns, lines = _table(path)
    rows = []
    for line, cells in lines:
        try:
            if any(cells[len(columns) :]):
                raise ScenarioError("more cells than columns; put a shape with commas in quotes")
            stated = {
                c: cell
                for c, cell in zip(columns, cells, strict=False)
                if cell and c in InventoryRow.model_fields
            }
            rows.append(parse(InventoryRow, stated | _shape(stated)))
        except ScenarioError as error:
            raise ScenarioError(error.message, error.key, str(path), line) from None
    unread = [column for column in columns if column and column not in InventoryRow.model_fields]
    notes = (f"These columns of {path.name} are not read: {', '.join(unread)}.",) * bool(unread)
    return replace(Inventory(params=tuple(rows)).build(path.stem), notes=notes)


def _shape(row: dict[str, str]) -> dict[str, list[str]]:
    if not (match := "shape" in row and _SHAPE.fullmatch(row["shape"][:_LONGEST_SHAPE])):
        return {}
    text = match[1]
    if _TIMES.search(text):  # Then a comma can only group digits.
        sizes = [_GROUPING.sub("", size.strip()) for size in _TIMES.split(text)]
    else:
        sizes = [size for size in re.split(r"[,;\s]+", text) if size]
    if any(size.startswith("0") for size in sizes):
        raise ScenarioError(f"{text!r} has a zero or grouped digits; write it as 4096x128", "shape")
    return {"shape": sizes}


def _table(path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header is the first row with `name` and `shape`, under any usual delimiter."""
    text = read_text(path)
    for delimiter in ",;\t":
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        try:
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise ScenarioError(f"not CSV: {error}", file=str(path), line=reader.line_num) from None
        for index, (line, cells) in enumerate(lines):
            spelt = (re.sub(r"[\s-]", "_", cell.lower()) for cell in cells)
            columns = [_SYNONYMS.get(column, column) for column in spelt]
            if {"name", "shape"} <= set(columns):
                if twice := {c for c in columns if c and columns.count(c) > 1}:
                    raise ScenarioError("this column is given twice", min(twice), str(path), line)
                return columns, [row for row in lines[index + 1 :] if any(row[1])]
    raise ScenarioError("no header row with the columns name and shape", file=str(path))
