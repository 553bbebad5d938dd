"""The text around a plot, measured and fitted to the room that its Axes has. Lengths are inches."""

import logging
from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from matplotlib import rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.gridspec import GridSpec
from matplotlib.layout_engine import ConstrainedLayoutEngine, TightLayoutEngine
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Bbox, ScaledTranslation

from zsim.io.errors import printable
from zsim.report.charts.chart import Chart
from zsim.report.charts.colours import GREY, INK, MUTED


class Fonts(NamedTuple):
    """These are the sizes of a plot's texts, in points."""

    title: float
    label: float
    small: float
    """Ticks, legends and notes have this size."""
    marker: float
    """Markers are scaled by this factor."""


USUAL, COLUMN = Fonts(12, 10, 9, 1), Fonts(8.5, 7.5, 7, 0.7)
_NARROW = 4.2
"""A plot with less room than this gets the fonts of a paper's column."""
Y_AXIS = 0.9
"""The y axes of panels, which line up with each other, are taken to be this wide."""
_EDGE, _LAST_TICK = 0.05, 0.12
_LINE = 1.25 / 72
"""A line of text is this high for each point of its size."""
_HINTING = 1.05
"""Text on a grid of pixels can be this much wider than its outline."""
_LOWEST_PLOT = 1.1
_TIGHTEST_ROWS = 0.48
"""A chart's named rows stay apart down to this share of its own height."""
_LONGEST_Y_TITLE = 1.5


def escaped(text: str, longest: int = 200) -> str:
    """Return a user's text on one line, in which `$` starts no formula.

    A character that no font of `font.family` has is spelt out, as Python would escape it.
    """
    known = _characters_in(tuple(rcParams["font.family"]))
    plain = printable(text).replace("\n", " ")
    plain = "".join(c if ord(c) in known else ascii(c)[1:-1] for c in plain)
    if len(plain) > longest:
        kept = (longest - 1) // 2
        plain = f"{plain[:kept]}…{plain[-kept:]}"
    return plain.replace("$", r"\$")


@cache
def _characters_in(families: tuple[str, ...]) -> frozenset[int]:
    fonts = (get_font(findfont(FontProperties(family=[family]))) for family in families)
    return frozenset(code for font in fonts for code in font.get_charmap())


def width_of(text: str, size: float, bold: bool = False) -> float:
    """Return the width of the text's longest line."""
    font = FontProperties(size=size, weight="bold" if bold else "normal")
    lines = text.replace(r"\$", "$").split("\n")
    points = max(text_to_path.get_text_width_height_descent(s, font, False)[0] for s in lines)
    return _HINTING * points / 72


def shortened(text: str, inches: float, size: float, bold: bool = False) -> str:
    """Return a user's text, escaped, and without its middle if it is wider than `inches`."""
    longest = 200
    while (width := width_of(short := escaped(text, longest), size, bold)) > inches and longest > 5:
        longest = max(5, min(longest - 1, int(len(short) * inches / width) + 1))
    return short


def wrapped(text: str, inches: float, size: float, bold: bool = False) -> list[str]:
    """Return escaped text as lines of at most `inches`. Only a longer word is broken."""
    lines: list[str] = []
    for word in text.split():
        if lines and width_of(f"{lines[-1]} {word}", size, bold) <= inches:
            lines[-1] += f" {word}"
            continue
        rest = word
        while (width := width_of(rest, size, bold)) > inches and len(rest) > 2:
            cut = max(2, int(0.9 * len(rest) * inches / width))
            cut += rest[cut : cut + 1] == "$"
            lines.append(rest[:cut])
            rest = rest[cut:]
        lines.append(rest)
    return lines


class Frame:
    """A frame fits a chart's titles, ticks and legend into its Axes' part of the figure."""

    def __init__(self, axes: Axes) -> None:
        self.axes, figure = axes, axes.figure
        self.figure = figure if isinstance(figure, Figure) else figure.figure
        self.spec = axes.get_subplotspec()
        engines = ConstrainedLayoutEngine | TightLayoutEngine
        self.is_laid_out = bool(self.spec) and isinstance(self.figure.get_layout_engine(), engines)
        whole = self.spec and self.spec.get_geometry()[:2] == (1, 1)
        self.is_alone = bool(whole) and figure is self.figure and len(figure.axes) == 1
        room = self._cell().width if self.is_laid_out else self._inches(axes.bbox).width + 0.6
        self.fonts = COLUMN if room < _NARROW else USUAL
        self.width = 0.0
        """The plotting area is this wide, once `fit` has run."""

    def fit(self, chart: Chart, keys: Sequence[Sequence[Artist]] = (), lines: int = 0) -> None:
        """Add the chart's texts and a legend for each group of `keys`, and make room for them.

        The subtitle gets room for at least `lines`, so that neighbours' titles stand level.
        """
        axes, fonts = self.axes, self.fonts
        style_axes(axes, fonts=fonts)
        longest = _LONGEST_Y_TITLE if fonts is COLUMN else np.inf
        axes.set_ylabel("\n".join(wrapped(escaped(chart.y.title), longest, fonts.label)))
        left, cell, area = self._depth("y"), self._cell(), self._inches(axes.bbox)
        x0, x1 = cell.x0 + _EDGE + left, cell.x1 - _EDGE - _LAST_TICK
        if not self.spec:
            x0, x1 = area.intervalx
        elif not self.is_laid_out:
            x0, x1 = max(x0, area.x0), min(x1, area.x1)
        elif not self.is_alone:
            x0, x1 = cell.x0 + max(_EDGE + left, Y_AXIS), cell.x1
        self.width = max(x1 - x0, 0.5)
        axes.set_xlabel("\n".join(wrapped(escaped(chart.x.title), self.width, fonts.label)))
        self._part_ticks("x", self.width)
        # In a column, the titles and the legend also use the room over and under the y axis.
        outdent = left if fonts is COLUMN and self.is_alone else 0.0
        across, bottom = self.width + outdent, self._depth("x")
        if keys:
            gap = bottom + 0.04 if fonts is COLUMN else max(0.55, bottom)
            handles, columns = _arranged(keys, across, fonts.small)
            legend = legend_below(axes, handles, columns, fonts.small, (-outdent, -gap))
            bottom = gap + self._inches(legend.get_window_extent()).height
        title = wrapped(escaped(chart.title), across, fonts.title, bold=True)
        subtitle = wrapped(escaped(chart.subtitle, 500), across, fonts.small)
        subtitle += [""] * (lines - len(subtitle))
        least = self._least_height(chart)
        frame = bottom + 2 * _EDGE + _LINE * fonts.title * len(title)
        if self.spec and not self.is_alone and cell.height < frame + self._pad(subtitle) + least:
            subtitle = []
        top = self._pad(subtitle) + _LINE * fonts.title * len(title)
        height = self._make_room(x0, x1, bottom + _EDGE, top + _EDGE, least)
        if height < 0.85 * least:
            message = "%r is crowded: give its Axes %.1f inches more height."
            logging.getLogger("zsim").warning(message, chart.title, least - height)
        self._part_ticks("y", height)
        self._add_titles(title, subtitle, -outdent / self.width)

    def _least_height(self, chart: Chart) -> float:
        names = [text for _, text in chart.y.ticks or () if text[:1].isalpha()]
        rows = _TIGHTEST_ROWS * chart.height if chart.headings or len(names) > 1 else 0
        y_title = width_of(self.axes.get_ylabel(), self.fonts.label)
        return max(min(_LOWEST_PLOT, chart.height), rows * self.fonts.small / COLUMN.small, y_title)

    def _pad(self, subtitle: Sequence[str]) -> float:
        return self.fonts.small / USUAL.small * (10 + 12.5 * len(subtitle)) / 72

    def _add_titles(self, title: Sequence[str], subtitle: Sequence[str], x: float) -> None:
        axes, pad = self.axes, 72 * self._pad(subtitle)
        look = {"color": INK, "size": self.fonts.title, "weight": "bold", "x": x}
        axes.set_title("\n".join(title), look, "left", pad, y=1)
        above = axes.transAxes + ScaledTranslation(0, 6 / 72, self.figure.dpi_scale_trans)
        text = _Subtitle(x, 1, "\n".join(subtitle), color=MUTED, size=self.fonts.small)
        text.set(transform=above, va="bottom", in_layout=False, clip_on=False)
        axes.add_artist(text)

    def _make_room(self, x0: float, x1: float, bottom: float, top: float, least: float) -> float:
        """Return the plot's height. A figure that holds nothing else grows until that is enough."""
        if not self.spec:
            return self._inches(self.axes.bbox).height
        if self.is_alone and self.figure.get_figheight() < bottom + least + top:
            self.figure.set_figheight(bottom + least + top)
        cell, area = self._cell(), self._inches(self.axes.bbox)
        y0, y1 = cell.y0 + bottom, cell.y1 - top
        if self.is_laid_out or min(y1 - y0, x1 - x0) < least / 3:
            return float(y1 - y0)
        if min(y1, area.y1) - max(y0, area.y0) >= least:
            y0, y1 = max(y0, area.y0), min(y1, area.y1)
        to_figure = self.figure.dpi_scale_trans + self.axes.figure.transSubfigure.inverted()
        self.axes.set_position(Bbox.from_extents(x0, y0, x1, y1).transformed(to_figure))
        self.axes.set_in_layout(True)  # So that a later `tight_layout` still counts it.
        return float(y1 - y0)

    def _cell(self) -> Bbox:
        """Return the part of the figure that belongs to the Axes and to no neighbour."""
        if not self.spec:
            return self._inches(self.axes.bbox)
        grid, figure = self.spec.get_gridspec(), self.axes.figure
        bottoms, tops, lefts, rights = grid.get_grid_positions(figure)  # type: ignore[arg-type]
        outer = Bbox.unit()
        if not isinstance(grid, GridSpec):
            outer = Bbox.from_extents(lefts[0], bottoms[-1], rights[-1], tops[0])
        xs = np.r_[outer.x0, (rights[:-1] + lefts[1:]) / 2, outer.x1]
        ys = np.r_[outer.y1, (bottoms[:-1] + tops[1:]) / 2, outer.y0]
        if self.is_laid_out:
            widths, heights = np.cumsum(rights - lefts), np.cumsum(tops - bottoms)
            xs[1:] = outer.x0 + outer.width * widths / widths[-1]
            ys[1:] = outer.y1 - outer.height * heights / heights[-1]
        rows, columns = self.spec.rowspan, self.spec.colspan
        corners = xs[columns.start], ys[rows.stop], xs[columns.stop], ys[rows.start]
        return self._inches(Bbox.from_extents(*corners).transformed(figure.transSubfigure))

    def _inches(self, box: Bbox) -> Bbox:
        return Bbox(box.get_points() / self.figure.dpi)

    def _depth(self, name: Literal["x", "y"]) -> float:
        """Return how far an axis' ticks and title reach out from the plotting area."""
        box, area = getattr(self.axes, f"{name}axis").get_tightbbox(), self.axes.bbox
        pixels = 0 if box is None else area.y0 - box.y0 if name == "x" else area.x0 - box.x0
        return float(pixels / self.figure.dpi)

    def _part_ticks(self, name: Literal["x", "y"], inches: float) -> None:
        """Drop each number that would touch the one before it. Names on the x axis are turned."""
        axis, size = getattr(self.axes, f"{name}axis"), self.fonts.small
        limits, scaled = tuple(axis.get_view_interval()), axis.get_transform().transform
        first, last = np.sort(scaled(np.array(limits)))
        if not (labels := axis.get_ticklabels()):  # A shared axis is labelled by its neighbour.
            return
        ticks = zip(axis.get_ticklocs(), labels, strict=True)
        shown = [(p, label.get_text()) for p, label in ticks if min(limits) <= p <= max(limits)]
        kept, end = [], -np.inf
        for place, text in sorted(shown):
            middle = inches * (scaled(np.array([place]))[0] - first) / (last - first)
            half = (width_of(text, size) + 0.03 if name == "x" else 1.1 * size / 72) / 2
            if middle - half >= end or (name == "y" and text[:1].isalpha()):
                kept.append((place, text))
                end = middle + half
        if len(kept) == len(shown):
            return
        if name == "x" and any(text[:1].isalpha() for _, text in shown):
            axis.set_tick_params(labelrotation=90)
        else:
            axis.set_ticks(*zip(*kept, strict=True))


class _Subtitle(Text):
    """This text goes when the title over it is cleared, as for a figure with a caption."""

    def get_visible(self) -> bool:
        return (
            super().get_visible()
            and isinstance(self.axes, Axes)
            and bool(self.axes.get_title("left"))
        )


def style_axes(axes: Axes, title: str = "", x: str = "", y: str = "", fonts: Fonts = USUAL) -> None:
    """Give the axes zsim's frame, their labels and a title."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(which="both", color=GREY, labelcolor=INK, labelsize=fonts.small)
    axes.set_axisbelow(True)
    axes.set_xlabel(escaped(x), color=MUTED, fontsize=fonts.label)
    axes.set_ylabel(escaped(y), color=MUTED, fontsize=fonts.label)
    axes.set_title(escaped(title), loc="left", color=INK, size=fonts.title, weight="bold", pad=10)


def _spacing(size: float) -> dict[str, float]:
    """Return a legend's distances, in multiples of its font's size."""
    names = ("handlelength", "handletextpad", "columnspacing", "labelspacing", "borderpad")
    lengths = (2.0, 0.8, 2.0, 0.5, 0.4) if size >= USUAL.small else (1.9, 0.5, 1.0, 0.3, 0.1)
    return dict(zip(names, lengths, strict=True))


def legend_columns(handles: Sequence[Artist], inches: float, size: float) -> int:
    """Return the most columns that fit. Long names are wrapped, where that saves height."""
    key, gap, between, _, border = (size / 72 * each for each in _spacing(size).values())
    room, names = inches - 2 * border, [str(handle.get_label()) for handle in handles]

    def layout(longest: float) -> tuple[int, int, list[list[str]]]:
        texts = [wrapped(name, longest - key - gap, size) or [""] for name in names]
        widths = np.array([key + gap + between + width_of("\n".join(t), size) for t in texts])
        fitting = (
            n
            for n in range(len(names), 1, -1)
            if sum(each.max() for each in np.array_split(widths, n)) <= room + between
        )
        columns = next(fitting, 1)
        lines = np.array_split(np.array([len(text) for text in texts]), columns)
        return max(each.sum() for each in lines), columns, texts

    _, columns, texts = min(layout(room), layout((room - between) / 2), key=lambda each: each[0])
    for handle, text in zip(handles, texts, strict=True):
        handle.set_label("\n".join(text))
    return columns


def _arranged(
    keys: Sequence[Sequence[Artist]], inches: float, size: float
) -> tuple[list[Artist], int]:
    """Return a legend's handles and columns. If there is room, each group starts a column."""
    handles = [handle for group in keys for handle in group]
    columns = legend_columns(handles, inches, size)
    if 1 < len(keys) <= columns < len(handles):
        rows = max(map(len, keys))
        blank = Line2D([], [], linestyle="none", label=" ")
        padded = [each for group in keys for each in [*group, *[blank] * (rows - len(group))]]
        key, gap, between, _, _ = (size / 72 * each for each in _spacing(size).values())
        widest = (max(width_of(str(each.get_label()), size) for each in group) for group in keys)
        if sum(key + gap + between + width for width in widest) <= inches:
            return padded, len(keys)
    return handles, columns


def legend_below(
    axes: Axes,
    handles: Sequence[Artist],
    columns: int = 6,
    size: float = USUAL.small,
    offset: tuple[float, float] = (0, -0.55),
) -> Legend:
    """Put a legend under the axis label, at a fixed distance whatever the figure's height."""
    return axes.legend(
        handles=handles,
        loc="upper left",
        bbox_to_anchor=(0, 0),
        bbox_transform=axes.transAxes + ScaledTranslation(*offset, axes.figure.dpi_scale_trans),
        ncols=columns,
        frameon=False,
        fontsize=size,
        borderaxespad=0,
        **_spacing(size),
    )
