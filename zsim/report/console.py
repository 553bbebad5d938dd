"""The terminal. Nothing printed here is read as markup, so users' names stay text."""

import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from zsim.io.errors import printable

_STYLES = {
    "verified": "bold green",
    "failed": "bold red",
    "cannot resume": "bold red",
    "fits": "bold green",
    "usual": "bold green",
    "slow": "bold yellow",
    "fast": "bold yellow",
    "tensors": "bold red",
    "fragmentation": "bold red",
    "other-process": "bold red",
    "tight": "bold yellow",
    "unknown": "bold yellow",
    "out-of-memory": "bold red",
}
PIPED_WIDTH = 100
_UNBROKEN_CHARACTERS = 16


class TextTable(NamedTuple):
    """This is a table whose cells are already text, for the terminal and the page alike."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


def show(screen: RenderableType) -> None:
    """Print a screen, without the blanks that pad a table's lines."""
    width = None if sys.stdout.isatty() else PIPED_WIDTH
    terminal = Console(file=sys.stdout, width=width, markup=False, highlight=False, emoji=False)
    with terminal.capture() as captured:
        terminal.print(screen, crop=False)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def verdict_line(word: str, sentence: str) -> Text:
    """Return a screen's first line: the answer in one word, and why."""
    return Text.assemble((word, _STYLES[word]), ": ", printable(sentence))


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> Table:
    """Return a table with its first `text_columns` set left, and its figures right.

    It runs past the terminal's edge before it breaks a number or a short word.
    """
    cells = [[printable(cell) for cell in row] for row in rows]
    grid = Table(box=None, pad_edge=False, header_style="bold", caption_justify="left")
    for index, header in enumerate(headers):
        words = " ".join([header, *(row[index] for row in cells)]).split()
        grid.add_column(
            Text(printable(header)),
            min_width=min(max(map(len, words), default=0), _UNBROKEN_CHARACTERS),
            justify="left" if index < text_columns else "right",
            overflow="fold",
        )
    for row in cells:
        grid.add_row(*map(Text, row))
    return grid


def labelled(lines: Iterable[tuple[str, str]]) -> Table:
    """Return paragraphs with a label in the margin."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in lines:
        grid.add_row(Text(printable(label)), Text(printable(text)))
    return grid
