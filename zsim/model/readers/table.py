"""An inventory as CSV, as spreadsheets save it."""

import csv
import io
import re
from dataclasses import replace
from pathlib import Path

from zsim.gaps import Gap
from zsim.io.errors import ScenarioError, counted
from zsim.io.files import read_text
from zsim.io.schema import parse
from zsim.model.model import Model
from zsim.model.readers.inline import Inventory, InventoryRow

_SYNONYMS = {"trainable": "requires_grad", "parameter": "name", "tensor": "name"}
_SHAPE = re.compile(r"(?:torch\.Size)?[(\[\s]*(.*?)[)\]\s]*", re.DOTALL)
_TIMES = re.compile("[x\N{MULTIPLICATION SIGN}*]", re.IGNORECASE)
_BETWEEN = re.compile(r"[,;\s]+")
_GROUPED = re.compile(r"\d{1,3}(?:[,\s]\d{3})+")
_HOLDS_GROUPED = re.compile(r"(?<!\d)\d{1,3}[,\s]\d{3}(?!\d)")
_LONGEST_SHAPE = 200


def is_table(path: Path) -> bool:
    """Return whether the file is CSV or TSV. A `.txt` file is, unless it begins as JSON does."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix in (".csv", ".tsv") or (suffix == ".txt" and read_text(path).lstrip()[:1] != "{")


def read_csv(path: Path) -> Model:
    """Return the model whose parameters the table lists, one to a row."""
    columns, lines = _table(path)
    rows, doubtful = [], []
    for line, cells in lines:
        try:
            if any(cells[len(columns) :]):
                raise ScenarioError(
                    "the row has more cells than columns; put a shape with commas in quotes"
                )
            pairs = zip(columns, cells, strict=False)
            stated = {c: cell for c, cell in pairs if cell and c in InventoryRow.model_fields}
            shape = {"shape": _sizes(stated["shape"])} if "shape" in stated else {}
            rows.append(parse(InventoryRow, stated | shape))
            if _GROUPED.fullmatch(stated["shape"]):
                doubtful.append((line, stated["shape"]))
        except ScenarioError as error:
            raise ScenarioError(error.message, error.key, str(path), line) from None
    unread = [column for column in columns if column and column not in InventoryRow.model_fields]
    notes = (f"These columns of {path.name} are not read: {', '.join(unread)}.",) if unread else ()
    gaps = (_other_reading(path, doubtful),) if doubtful else ()
    return replace(Inventory(params=tuple(rows)).build(path.stem), notes=notes, gaps=gaps)


def _sizes(cell: str) -> list[str]:
    if len(cell) > _LONGEST_SHAPE or not (match := _SHAPE.fullmatch(cell)):
        raise ScenarioError(f"the shape is longer than {_LONGEST_SHAPE} characters", "shape")
    text = match[1]
    if _TIMES.search(text):  # Then a comma or a blank can only group digits.
        return _TIMES.split(text)
    sizes = [size for size in _BETWEEN.split(text) if size]
    if any(size.startswith("0") for size in sizes):
        raise ScenarioError(f"{text!r} has a zero or grouped digits; write it as 4096x128", "shape")
    if len(set(_BETWEEN.findall(text.rstrip(",")))) > 1 and _HOLDS_GROUPED.search(text):
        message = f"{text!r} mixes grouped digits and sizes; write it as 4096x128"
        raise ScenarioError(message, "shape")
    return sizes


def _other_reading(path: Path, doubtful: list[tuple[int, str]]) -> Gap:
    line, cell = doubtful[0]
    sizes = _BETWEEN.split(cell)
    more = f", as could {counted(len(doubtful) - 1, 'more row')}" if doubtful[1:] else ""
    return Gap(
        key="shape",
        reason=f"{path.name}:{line} has {cell}, which is read as {' x '.join(sizes)} but could be "
        f"one dimension of {''.join(sizes)}{more}",
        memory="more",  # Joined, the digits make a larger number than their product.
        settle=f"Write {'x'.join(sizes)} or {''.join(sizes)}.",
    )


def _table(path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header is the first row with `name` and `shape`, under any usual delimiter."""
    text = read_text(path)
    for delimiter in ",;\t":
        stream = io.StringIO(text, newline="")
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise ScenarioError(
                f"this is not CSV: {error}", file=str(path), line=reader.line_num
            ) from None
        for index, (line, cells) in enumerate(lines):
            spelt = (re.sub(r"[\s-]", "_", cell.lower()) for cell in cells)
            columns = [_SYNONYMS.get(column, column) for column in spelt]
            if {"name", "shape"} <= set(columns):
                if twice := {c for c in columns if c and columns.count(c) > 1}:
                    raise ScenarioError("this column is given twice", min(twice), str(path), line)
                return columns, [row for row in lines[index + 1 :] if any(row[1])]
    raise ScenarioError("there is no header row with the columns name and shape", file=str(path))
