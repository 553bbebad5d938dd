"""Charts as images, drawn by matplotlib. No setting of matplotlib's is changed."""

import io
import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from textwrap import wrap
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.path import Path as Outline
from matplotlib.text import Text
from matplotlib.ticker import NullLocator
from matplotlib.transforms import ScaledTranslation

from zsim.io.errors import ScenarioError, suggestion
from zsim.report.charts.chart import (
    Axis,
    Boxes,
    Chart,
    Curve,
    Dots,
    Labels,
    Line,
    Mark,
    StackedArea,
)
from zsim.report.charts.colours import FAINT, GREY, INK, MUTED, text_on
from zsim.report.console import printable

WIDTH = 10
"""A figure is this many inches wide."""
_PANEL_WIDTH = 4.4
_FRAME_HEIGHT = 1.9
_CHARACTERS_PER_INCH = 14
_HAIRLINE = 0.01
"""No label fits a box with less than this share of the width, so none is made and measured."""
_MARKERS = {
    "circle": "o",
    "square": "s",
    "triangle": "^",
    "diamond": "D",
    "cross": "x",
    "star": "*",
    "ring": "o",
}
_DASHES = {"solid": "-", "dash": "--", "dot": ":", "dashdot": "-.", None: "none"}
SMALL = 9
"""Ticks, legends and notes have this size, in points."""
_Y_AXIS_INCHES = 0.9
IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


def size_of(chart: Chart) -> tuple[float, float]:
    """Return the width and height, in inches, of a figure that holds this chart alone."""
    return WIDTH, chart.height + _FRAME_HEIGHT


def draw(chart: Chart, axes: Axes | None = None) -> Axes:
    """Draw a chart with its legend on `axes`, or on a new figure, and return the axes."""
    axes = axes or new_figure(*size_of(chart)).add_subplot()
    _draw_panel(chart, axes, WIDTH)
    handles = [_legend_handle(mark) for mark in chart.legend]
    if handles:
        legend_below(axes, handles, _legend_columns(handles, WIDTH - 1.5))
    return axes


def draw_all(charts: Sequence[Chart], columns: int = 3) -> Figure | Axes:
    """Draw one chart alone, or several as panels in rows of `columns`, over one legend."""
    charts = [chart for chart in charts if not chart.is_empty] or charts[:1]
    if len(charts) == 1:
        return draw(charts[0])
    columns = 2 if len(charts) == 4 else min(columns, len(charts))
    rows, width = math.ceil(len(charts) / columns), max(WIDTH, columns * _PANEL_WIDTH)
    figure = new_figure(width, rows * (max(chart.height for chart in charts) + 1.3) + 0.5)
    lines = max(len(_subtitle_lines(chart.subtitle, width / columns)) for chart in charts)
    for index, chart in enumerate(charts):
        _draw_panel(chart, figure.add_subplot(rows, columns, index + 1), width / columns, lines)
    marks = {mark.name: mark for chart in charts for mark in chart.legend}
    handles = [_legend_handle(mark) for mark in marks.values()]
    figure.legend(
        handles=handles,
        loc="outside lower center",
        ncols=_legend_columns(handles, width),
        frameon=False,
        fontsize=SMALL,
    )
    return figure


def _draw_panel(chart: Chart, axes: Axes, inches: float, lines: int = 0) -> None:
    layers = [mark for mark in chart.marks if isinstance(mark, StackedArea)]
    if layers:
        heights, colours = [layer.heights for layer in layers], [layer.colour for layer in layers]
        axes.stackplot(layers[0].x, np.array(heights), colors=colours, step="post", linewidth=0)
    for mark in chart.marks:
        if isinstance(mark, Boxes):
            _draw_boxes(mark, axes)
        elif isinstance(mark, Labels):
            _draw_labels(mark, axes)
        elif isinstance(mark, Line | Dots | Curve):
            axes.add_line(_line(mark))
    _set_axis(axes, "x", chart.x)
    _set_axis(axes, "y", chart.y)
    for note in chart.notes:
        to_left = chart.runs_left(note)
        axes.annotate(
            _escaped(note.text),
            (note.x, note.y),
            (-4 if to_left else 4, 6),
            textcoords="offset points",
            ha="right" if to_left else "left",
            color=INK,
            size=SMALL,
            bbox={"facecolor": "white", "alpha": 0.85, "linewidth": 0, "pad": 1},
        )
    for heading in chart.headings:
        axes.annotate(
            _escaped(heading.text, int((inches - 0.6) * _CHARACTERS_PER_INCH)),
            (0, heading.y),
            (3, 1),
            xycoords=("axes fraction", "data"),
            textcoords="offset points",
            va="bottom",
            color=INK,
            weight="bold" if heading.strong else "normal",
            size=SMALL,
            in_layout=False,
        )
    style_axes(axes, chart.title, chart.subtitle, chart.x.title, chart.y.title, inches, lines)


def _set_axis(axes: Axes, name: str, axis: Axis) -> None:
    target = axes.xaxis if name == "x" else axes.yaxis
    if axis.log:
        axes.set(**{f"{name}scale": "log"})
    if axis.ticks is not None:
        texts = ["\n".join(map(_escaped, text.split("\n"))) for _, text in axis.ticks]
        target.set_ticks([place for place, _ in axis.ticks], texts)
        target.set_minor_locator(NullLocator())
        target.set_tick_params(length=0, pad=5)
    if axis.limits:
        axes.set(**{f"{name}lim": axis.limits})
    else:
        axes.autoscale(axis="x" if name == "x" else "y")
    if axis.grid:
        target.grid(color=FAINT)


def _draw_boxes(boxes: Boxes, axes: Axes) -> None:
    left, right, low, high = boxes.edges()
    corners = np.stack([[left, low], [right, low], [right, high], [left, high]]).transpose(2, 0, 1)
    # One unsnapped path: boxes that touch show no seam, and hairlines shade by their true share.
    outline = Outline.make_compound_path_from_polys(corners)
    shapes = PathCollection([outline], linewidth=0, snap=False, **_fill(boxes))
    axes.add_collection(shapes)


def _draw_labels(labels: Labels, axes: Axes) -> None:
    extent = max(labels.right) - min(labels.left)
    for text, left, right, y in zip(labels.texts, labels.left, labels.right, labels.y, strict=True):
        if right - left > _HAIRLINE * extent:
            axes.add_artist(_BoxLabel(text, left, right, y, labels.colour))


class _BoxLabel(Text):
    """This text is drawn only if it fits its box, at the figure's current size and zoom."""

    def __init__(self, text: str, left: float, right: float, y: float, colour: str) -> None:
        super().__init__(
            (left + right) / 2, y, _escaped(text), color=text_on(colour), size=SMALL - 1
        )
        self.set(ha="center", va="center_baseline", in_layout=False)
        self.ends = [(left, y), (right, y)]

    def draw(self, renderer: RendererBase) -> None:
        (left, _), (right, _) = self.get_transform().transform(self.ends)
        if right - left > self.get_window_extent(renderer).width + 2:
            super().draw(renderer)


def _fill(boxes: Boxes) -> dict[str, Any]:
    if boxes.hatched:
        return {"facecolor": "white", "edgecolor": boxes.colour, "hatch": "//////"}
    return {"facecolor": boxes.colour}


def _line(mark: Line | Dots | Curve) -> Line2D:
    line = Line2D(mark.x, mark.y, color=mark.colour, label=_escaped(mark.name))
    if isinstance(mark, Line):
        line.set(linewidth=mark.width, linestyle="--" if mark.dashed else "-")
        line.set_drawstyle("steps-post" if mark.steps else "default")
    elif isinstance(mark, Curve):
        line.set(linestyle=_DASHES[mark.dash], linewidth=1.3, markersize=mark.size)
        line.set(marker=_MARKERS[mark.marker] if mark.marker else "none", markeredgewidth=1)
        line.set_markerfacecolor("white" if mark.hollow else mark.colour)
    else:
        line.set(linestyle="none", marker=_MARKERS[mark.marker], markersize=5)
        if mark.marker == "ring":
            line.set(markersize=13, markerfacecolor="none")
    return line


def _legend_handle(mark: Mark) -> Artist:
    if isinstance(mark, Line | Dots | Curve):
        return _line(mark)
    look = _fill(mark) if isinstance(mark, Boxes) else {"facecolor": mark.colour}
    return Patch(label=_escaped(mark.name), linewidth=0, **look)


def _legend_columns(handles: Sequence[Artist], inches: float) -> int:
    """Return the most columns that fit, each as wide as its longest name."""
    widths = np.array([len(str(h.get_label())) / _CHARACTERS_PER_INCH + 0.55 for h in handles])
    for columns in range(len(handles), 1, -1):
        if sum(column.max() for column in np.array_split(widths, columns)) <= inches:
            return columns
    return 1


def new_figure(width: float = 10, height: float = 5) -> Figure:
    """Return a figure of this many inches, which needs no display and is unknown to pyplot."""
    return Figure(figsize=(width, height), layout="constrained", facecolor="white")


def _escaped(text: str, longest: int = 200) -> str:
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


def style_axes(
    axes: Axes,
    title: str = "",
    subtitle: str = "",
    x: str = "",
    y: str = "",
    inches: float = 10,
    lines: int = 0,
) -> None:
    """Give the axes zsim's frame, their labels, and headings that wrap within `inches`.

    The subtitle gets room for at least `lines`, so that neighbours' titles stand level.
    """
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(which="both", color=GREY, labelcolor=INK, labelsize=SMALL)
    axes.set_axisbelow(True)
    axes.set_xlabel(_escaped(x), color=MUTED, fontsize=SMALL + 1)
    axes.set_ylabel(_escaped(y), color=MUTED, fontsize=SMALL + 1)
    above = wrap(_escaped(title), int((inches - _Y_AXIS_INCHES) * 10))
    below = _subtitle_lines(subtitle, inches)
    below += [""] * (lines - len(below))
    room = 10 + 12.5 * len(below)
    axes.set_title("\n".join(above), loc="left", color=INK, size=12, weight="bold", pad=room)
    axes.annotate(
        "\n".join(below),
        (0, 1),
        (0, 6),
        xycoords="axes fraction",
        textcoords="offset points",
        va="bottom",
        color=MUTED,
        size=SMALL,
        in_layout=False,
    )


def _subtitle_lines(subtitle: str, inches: float) -> list[str]:
    return wrap(_escaped(subtitle, 500), int((inches - _Y_AXIS_INCHES) * 14))


def legend_below(axes: Axes, handles: Sequence[Artist], columns: int = 6) -> None:
    """Put a legend under the axis label, at a fixed distance whatever the figure's height."""
    offset = ScaledTranslation(0, -0.55, axes.figure.dpi_scale_trans)
    axes.legend(
        handles=handles,
        loc="upper left",
        bbox_to_anchor=(0, 0),
        bbox_transform=axes.transAxes + offset,
        ncols=columns,
        frameon=False,
        fontsize=SMALL,
        borderaxespad=0,
    )


def image_suffix(path: Path) -> str:
    """Return the path's image format, or raise `ScenarioError` if zsim cannot write it."""
    if (suffix := path.suffix.lower()) not in IMAGE_SUFFIXES:
        message = f"unknown image format {suffix!r}; {suggestion(suffix, IMAGE_SUFFIXES)}"
        raise ScenarioError(message, file=str(path))
    return suffix


def image_bytes(drawing: Axes | Figure, suffix: str) -> bytes:
    """Return the whole figure in the format that the suffix names."""
    figure = drawing.figure
    if not isinstance(figure, Figure):
        figure = figure.figure
    undated = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}.get(suffix)
    figure.savefig(image := io.BytesIO(), format=suffix[1:], dpi=150, metadata=undated)
    return image.getvalue()
