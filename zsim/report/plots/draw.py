"""A chart on a matplotlib Axes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.path import Path
from matplotlib.text import Text
from matplotlib.ticker import NullLocator

from zsim.report.charts.chart import Axis, Boxes, Chart, Dots, Labels, Layer, Line, Mark
from zsim.report.plots.style import SMALL, dress, label, legend_below, new_figure, subtitle_lines
from zsim.report.views.colours import FAINT, INK, text_on

WIDTH = 10
"""Inches."""
_PANEL_WIDTH = 4.4
_FRAME_HEIGHT = 1.9
_CHARACTERS_PER_INCH = 14
_HAIRLINE = 0.01
"""Of the marks' extent: no label fits so narrow a box, so none is made and measured."""
_MARKERS = {
    "circle": "o",
    "square": "s",
    "triangle": "^",
    "diamond": "D",
    "cross": "x",
    "star": "*",
    "ring": "o",
}


def size_of(chart: Chart) -> tuple[float, float]:
    """Inches of a figure that holds this chart alone."""
    return WIDTH, chart.height + _FRAME_HEIGHT


def draw(chart: Chart, axes: Axes | None = None) -> Axes:
    axes = axes or new_figure(*size_of(chart)).add_subplot()
    _draw_panel(chart, axes, WIDTH)
    handles = [_handle(mark) for mark in chart.legend]
    if handles:
        legend_below(axes, handles, _legend_columns(handles, WIDTH - 1.5))
    return axes


def draw_all(charts: Sequence[Chart], columns: int = 3) -> Figure | Axes:
    """Several charts become panels in rows of `columns`, over one legend."""
    if len(charts) == 1:
        return draw(charts[0])
    columns = min(columns, len(charts))
    rows, width = math.ceil(len(charts) / columns), max(WIDTH, columns * _PANEL_WIDTH)
    figure = new_figure(width, rows * (max(chart.height for chart in charts) + 1.3) + 0.5)
    lines = max(len(subtitle_lines(chart.subtitle, width / columns)) for chart in charts)
    for index, chart in enumerate(charts):
        _draw_panel(chart, figure.add_subplot(rows, columns, index + 1), width / columns, lines)
    marks = {mark.name: mark for chart in charts for mark in chart.legend}
    handles = [_handle(mark) for mark in marks.values()]
    figure.legend(
        handles=handles,
        loc="outside lower center",
        ncols=_legend_columns(handles, width),
        frameon=False,
        fontsize=SMALL,
    )
    return figure


def _draw_panel(chart: Chart, axes: Axes, inches: float, lines: int = 0) -> None:
    layers = [mark for mark in chart.marks if isinstance(mark, Layer)]
    if layers:
        heights, colours = [layer.heights for layer in layers], [layer.colour for layer in layers]
        axes.stackplot(layers[0].x, np.array(heights), colors=colours, step="post", linewidth=0)
    for mark in chart.marks:
        if isinstance(mark, Boxes):
            _draw_boxes(mark, axes)
        elif isinstance(mark, Labels):
            _draw_labels(mark, axes)
        elif isinstance(mark, Line | Dots):
            axes.add_line(_line(mark))
    _scale(axes, "x", chart.x)
    _scale(axes, "y", chart.y)
    for note in chart.notes:
        to_left = chart.runs_left(note)
        axes.annotate(
            label(note.text),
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
            label(heading.text, int((inches - 0.6) * _CHARACTERS_PER_INCH)),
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
    dress(axes, chart.title, chart.subtitle, chart.x.title, chart.y.title, inches, lines)


def _scale(axes: Axes, name: str, axis: Axis) -> None:
    own = axes.xaxis if name == "x" else axes.yaxis
    if axis.log:
        axes.set(**{f"{name}scale": "log"})
    if axis.ticks is not None:
        own.set_ticks([place for place, _ in axis.ticks], [_lines(text) for _, text in axis.ticks])
        own.set_minor_locator(NullLocator())
        own.set_tick_params(length=0, pad=5)
    if axis.limits:
        axes.set(**{f"{name}lim": axis.limits})
    else:
        axes.autoscale(axis="x" if name == "x" else "y")
    if axis.grid:
        own.grid(color=FAINT)


def _lines(text: str) -> str:
    return "\n".join(map(label, text.split("\n")))


def _draw_boxes(boxes: Boxes, axes: Axes) -> None:
    left, right, low, high = boxes.edges()
    corners = np.stack([[left, low], [right, low], [right, high], [left, high]]).transpose(2, 0, 1)
    # One unsnapped path: boxes that touch show no seam, and hairlines shade by their true share.
    outline = Path.make_compound_path_from_polys(corners)
    shapes = PathCollection([outline], linewidth=0, snap=False, **_fill(boxes))
    axes.add_collection(shapes)


def _draw_labels(labels: Labels, axes: Axes) -> None:
    extent = max(labels.right) - min(labels.left)
    for text, left, right, y in zip(labels.texts, labels.left, labels.right, labels.y, strict=True):
        if right - left > _HAIRLINE * extent:
            axes.add_artist(_BoxLabel(text, left, right, y, labels.colour))


class _BoxLabel(Text):
    """Drawn only if it fits its box, at whatever size and zoom the figure then has."""

    def __init__(self, text: str, left: float, right: float, y: float, colour: str) -> None:
        super().__init__((left + right) / 2, y, label(text), color=text_on(colour), size=SMALL - 1)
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


def _line(mark: Line | Dots) -> Line2D:
    line = Line2D(mark.x, mark.y, color=mark.colour, label=label(mark.name))
    if isinstance(mark, Line):
        line.set(linewidth=mark.width, linestyle="--" if mark.dashed else "-")
        line.set_drawstyle("steps-post" if mark.steps else "default")
    else:
        line.set(linestyle="none", marker=_MARKERS[mark.marker], markersize=5)
        if mark.marker == "ring":
            line.set(markersize=13, markerfacecolor="none")
    return line


def _handle(mark: Mark) -> Artist:
    if isinstance(mark, Line | Dots):
        return _line(mark)
    look = _fill(mark) if isinstance(mark, Boxes) else {"facecolor": mark.colour}
    return Patch(label=label(mark.name), linewidth=0, **look)


def _legend_columns(handles: Sequence[Artist], inches: float) -> int:
    """The most columns that fit, each as wide as its longest name."""
    widths = np.array([len(str(h.get_label())) / _CHARACTERS_PER_INCH + 0.55 for h in handles])
    for columns in range(len(handles), 1, -1):
        if sum(column.max() for column in np.array_split(widths, columns)) <= inches:
            return columns
    return 1
