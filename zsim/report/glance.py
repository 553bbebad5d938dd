"""An answer at a glance: the findings that matter most, in at most 16 lines of 100 columns."""

from collections.abc import Callable, Sequence
from textwrap import wrap
from typing import NamedTuple

from rich.console import Console, Group, RenderableType
from rich.text import Text

from zsim.io.errors import printable
from zsim.report.console import PIPED_WIDTH, labelled
from zsim.report.sentences import listed_keys

MOST_LINES = 16
_FEWEST_ROWS = 2

Finding = tuple[str, str]


class Rows(NamedTuple):
    """This is a table that can be drawn with only its most important rows."""

    total: int
    first: Callable[[int], RenderableType]


def glance(
    answer: Text,
    findings: Sequence[Finding],
    needed: Sequence[str],
    wanted: Sequence[str],
    next_step: str,
    rows: Rows | None = None,
) -> Group:
    """Return the answer, the rows and findings that there is room for, and what to try next.

    Findings with a `needed` label are always shown, if need be cut short. The table then takes
    what it can, and `wanted` findings are shown only whole. Both list labels by importance.
    """
    findings = _with_one_gap([each for each in findings if each[1]])
    labels = {label for label, _ in findings} & {*needed, *wanted}
    width = PIPED_WIDTH - max(map(len, ("Next", *labels))) - 2
    lines = [_wrapped(text, width) for _, text in findings]
    room = MOST_LINES - _height(answer) - 1 - len(_wrapped(next_step, width))
    table = [rows.first(min(rows.total, _FEWEST_ROWS))] if rows else []
    room -= sum(_height(each) + 1 for each in table)

    shown: dict[int, str] = {}
    places = [n for label in needed for n, each in enumerate(findings) if each[0] == label]
    for left, place in zip(reversed(range(len(places))), places, strict=True):
        share = max(1, room - left)  # Each later one keeps a line.
        shown[place] = (
            findings[place][1] if len(lines[place]) <= share else _cut(lines[place], share)
        )
        room -= min(share, len(lines[place]))
    for count in range(_FEWEST_ROWS + 1, min(rows.total, MOST_LINES) + 1) if rows else ():
        if rows and (more := _height(longer := rows.first(count)) - _height(table[0])) <= room:
            table, room = [longer], room - more
    for place in (n for label in wanted for n, each in enumerate(findings) if each[0] == label):
        if len(lines[place]) <= room:
            shown[place], room = findings[place][1], room - len(lines[place])

    kept = [(findings[place][0], shown[place]) for place in sorted(shown)]
    above = [part for each in table for part in (each, "")]
    return Group(answer, "", *above, labelled([*kept, ("Next", next_step)]))


def _with_one_gap(findings: list[Finding]) -> list[Finding]:
    """Return the findings with only the first gap in full, and the keys of the others."""
    places = [place for place, (label, _) in enumerate(findings) if label == "Gap"]
    if len(places) < 2:
        return findings
    first, *keys = (findings[place][1].partition(" (")[0] for place in places)
    also = ("Gap", f"also {listed_keys([key for key in keys if key != first] or keys)}")
    return [*findings[: places[1]], also, *findings[places[-1] + 1 :]]


def _wrapped(text: str, width: int) -> list[str]:
    paragraphs = printable(text).splitlines()
    return [line for each in paragraphs for line in wrap(each, width, break_on_hyphens=False)]


def _cut(lines: list[str], count: int) -> str:
    return "\n".join([*lines[: count - 1], f"{lines[count - 1][:-4].rpartition(' ')[0]} ..."])


def _height(part: RenderableType) -> int:
    return len(Console(width=PIPED_WIDTH).render_lines(part))
