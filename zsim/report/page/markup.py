"""A page's sections as HTML, with the charts and Plotly packed inside."""

import base64
import gzip
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from jinja2 import Environment, PackageLoader
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from zsim.report.charts import colours
from zsim.report.charts.chart import Boxes, Chart, Curve, Dots, Line, Mark
from zsim.report.console import TextTable
from zsim.report.page.figures import figure_of
from zsim.report.sentences import capitalized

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
"""This many characters fit any cell."""
_JOINT = re.compile(r"(?<=[a-z0-9][.=/])(?=[a-z])")


class Pick(NamedTuple):
    """This is what a reader is shown on choosing a row of a `Picker`."""

    heading: str
    notes: Sequence[str]
    texts: Mapping[str, str]
    """Each text stands under its name, with a button that copies it."""


class Picker(NamedTuple):
    """This is a table whose rows can be chosen, with a pick for each row."""

    caption: str
    table: TextTable
    picks: Sequence[Pick]
    chosen: int = 0
    """The page opens on the row at this index."""


@dataclass(frozen=True)
class PageSection:
    """This is one section of a page. It shows whichever fields are set, in their order."""

    heading: str = ""
    caption: str = ""
    lines: Sequence[tuple[str, str]] = ()
    charts: Sequence[Chart] = ()
    side_by_side: bool = False
    tables: Sequence[tuple[str, TextTable]] = ()
    """Each table comes with its caption."""
    picker: Picker | None = None
    code: str = ""

    def without_empty_parts(self) -> "PageSection | None":
        """Return the section without its empty charts and tables, or None if nothing is left."""
        charts = [chart for chart in self.charts if not chart.is_empty]
        tables = [(caption, table) for caption, table in self.tables if table.rows]
        if charts or tables or self.lines or self.picker or self.code:
            return replace(self, charts=charts, tables=tables)
        return None


def page(title: str, word: str, sentence: str, sections: Sequence[PageSection]) -> str:
    """Return a whole page that opens with the verdict and needs no network."""
    sections = [shown for section in sections if (shown := section.without_empty_parts())]
    figures = [
        {"light": figure_of(chart, dark=False), "dark": figure_of(chart, dark=True)}
        for section in sections
        for chart in section.charts
    ]
    template = _templates().get_template("report.html")
    return template.render(
        title=title,
        word=word,
        sentence=capitalized(sentence),
        sections=sections,
        palette=_PALETTE,
        library=_library(),
        figures=_packed(json.dumps(figures, allow_nan=False)),
    )


def fragment(word: str, sentence: str, lines: Sequence[tuple[str, str]]) -> str:
    """Return HTML for a notebook, with no script and no style that could reach other cells."""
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
    """Escape text, and mark each key, name or quantity so that no line ends inside it."""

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
    """Return a legend entry's class in the style sheet, and its character."""
    match mark:
        case Dots():
            return "dots", _GLYPHS[mark.marker]
        case Curve(marker=None):
            return "line" if mark.dash == "solid" else f"dashed {mark.dash}", ""
        case Curve(marker=str(marker)):
            return "dots", _GLYPHS["ring" if mark.hollow else marker]
        case Line():
            return "dashed" if mark.dashed else "line", ""
        case Boxes(hatched=True):
            return "hatched", ""
    return "", ""


@cache
def _library() -> str:
    return _packed(get_plotlyjs())


def _packed(text: str) -> str:
    """Compress text for the page, since Plotly alone is nearly 5 MB."""
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
