"""The parts of the docs that a script writes, each between a pair of comments."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

DOCS = Path(__file__).parent
Row = Sequence[object]


def markdown_table(headers: Sequence[str], rows: Iterable[Row]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def filled(page: str, blocks: Mapping[str, str]) -> str:
    """The page's text with each named block replaced."""
    text = (DOCS / page).read_text()
    for name, content in blocks.items():
        pattern = re.compile(rf"(<!-- {re.escape(name)} -->\n).*?(<!-- end -->)", re.DOTALL)
        text, count = pattern.subn(lambda found, new=content: f"{found[1]}{new}\n{found[2]}", text)
        if count != 1:
            raise LookupError(f"{page} has {count} blocks named {name}")
    return text


def fill(page: str, blocks: Mapping[str, str]) -> None:
    (DOCS / page).write_text(filled(page, blocks))
    print(*blocks.values(), sep="\n\n")
