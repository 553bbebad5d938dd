"""Parts of a page as HTML, with the charts and Plotly packed inside."""

import base64
import gzip
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from jinja2 import Environment, PackageLoader
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from zsim.report.charts.chart import Boxes, Chart, Dots, Line, Mark, Table
from zsim.report.page.figures import figure_of
from zsim.report.sentences import capitalized
from zsim.report.views import colours

_PALETTE = {
    "paper": colours.PAPER,
    "ink": colours.INK,
    "muted": colours.MUTED,
    "grey": colours.GREY,
    "faint": colours.FAINT,
    **colours.VERDICTS,
}
_GLYPHS = {
    "circle": "●",
    "square": "■",
    "triangle": "▲",
    "diamond": "◆",
    "cross": "✕",
    "star": "★",
    "ring": "○",
}
_KEY = re.compile(r"--\w|\w[-_/=]\w|[a-z]\.[a-z]")
_QUANTITY = re.compile(r"\S*\d (?:[KMGT]iB|B|GB/s|[mu]?s|min|h|d)\b\S*")
_WORDS = re.compile(rf"{_QUANTITY.pattern}|\S+|\s+")
_SHORT_KEY = 14
"""Characters that fit any cell."""
_JOINT = re.compile(r"(?<=[a-z0-9][.=/])(?=[a-z])")


class Pick(NamedTuple):
    """What a reader gets for choosing a row."""

    heading: str
    notes: Sequence[str]
    texts: Mapping[str, str]
    """By name. Each has a button that copies it."""


class Picker(NamedTuple):
    caption: str
    table: Table
    picks: Sequence[Pick]
    """One for each row."""


@dataclass(frozen=True)
class Part:
    heading: str = ""
    caption: str = ""
    lines: Sequence[tuple[str, str]] = ()
    charts: Sequence[Chart] = ()
    side_by_side: bool = False
    tables: Sequence[tuple[str, Table]] = ()
    """Each under its caption."""
    picker: Picker | None = None
    code: str = ""


def page(title: str, word: str, sentence: str, parts: Sequence[Part]) -> str:
    figures = [
        {"light": figure_of(chart, dark=False), "dark": figure_of(chart, dark=True)}
        for part in parts
        for chart in part.charts
    ]
    return (
        _templates()
        .get_template("report.html")
        .render(
            title=title,
            word=word,
            sentence=capitalized(sentence),
            parts=parts,
            palette=_PALETTE,
            library=_library(),
            figures=_packed(json.dumps(figures, allow_nan=False)),
        )
    )


def fragment(word: str, sentence: str, lines: Sequence[tuple[str, str]]) -> str:
    """For a notebook: no script, and no style that could reach the rest of the page."""
    template = _templates().get_template("fragment.html")
    return template.render(word=word, sentence=sentence, lines=lines)


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {"prose": _prose, "themed": _themed, "swatch": _swatch}
    return templates


def _prose(text: str) -> Markup:
    """Escaped, with each key, name or quantity marked so that no line ends inside it."""

    def marked(word: str) -> Markup:
        if not _KEY.search(word) and not _QUANTITY.match(word):
            return escape(word)
        if len(word) <= _SHORT_KEY:
            return Markup('<span class="key">{}</span>').format(word)
        return Markup('<span class="long-key">{}</span>').format(
            Markup("<wbr>").join(_JOINT.split(word))
        )

    return Markup().join(map(marked, _WORDS.findall(text)))


def _themed(colour: str) -> str:
    return f"light-dark({colour}, {colours.IN_THE_DARK.get(colour, colour)})"


def _swatch(mark: Mark) -> tuple[str, str]:
    """A legend entry's class in the style sheet, and its character."""
    match mark:
        case Dots():
            return "dots", _GLYPHS[mark.marker]
        case Line():
            return "dashed" if mark.dashed else "line", ""
        case Boxes(hatched=True):
            return "hatched", ""
    return "", ""


@cache
def _library() -> str:
    return _packed(get_plotlyjs())


def _packed(text: str) -> str:
    """Plotly alone is nearly 5 MB unpacked."""
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
