"""Charts as images, drawn by matplotlib. No setting of matplotlib's is changed."""

import io
import math
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.path import Path as Outline
from matplotlib.text import Text
from matplotlib.ticker import NullLocator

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
from zsim.report.charts.colours import FAINT, INK, text_on
from zsim.report.framing import (
    USUAL,
    Y_AXIS,
    Frame,
    escaped,
    legend_columns,
    shortened,
    width_of,
    wrapped,
)

WIDTH = 10
"""A figure is this many inches wide."""
_PANEL_WIDTH = 4.4
_FRAME_HEIGHT = 1.9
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
IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


def size_of(chart: Chart) -> tuple[float, float]:
    """Return the width and height, in inches, of a figure that holds this chart alone."""
    return WIDTH, chart.height + _FRAME_HEIGHT


def draw(chart: Chart, axes: Axes | None = None) -> Axes:
    """Draw a chart with its legend on `axes`, or on a new figure, and return the axes."""
    axes = axes or new_figure(*size_of(chart)).add_subplot()
    _draw_panel(chart, axes, chart.legend)
    return axes


def draw_all(charts: Sequence[Chart], columns: int = 3) -> Figure | Axes:
    """Draw one chart alone, or several as panels in rows of `columns`, over one legend."""
    charts = [chart for chart in charts if not chart.is_empty] or charts[:1]
    if len(charts) == 1:
        return draw(charts[0])
    columns = 2 if len(charts) == 4 else min(columns, len(charts))
    rows, width = math.ceil(len(charts) / columns), max(WIDTH, columns * _PANEL_WIDTH)
    figure = new_figure(width, rows * (max(chart.height for chart in charts) + 1.3) + 0.5)
    room = width / columns - Y_AXIS
    lines = [len(wrapped(escaped(chart.subtitle, 500), room, USUAL.small)) for chart in charts]
    for index, chart in enumerate(charts):
        in_row = lines[index - index % columns :][:columns]
        _draw_panel(chart, figure.add_subplot(rows, columns, index + 1), lines=max(in_row))
    marks = {mark.name: mark for chart in charts for mark in chart.legend}
    handles = [_legend_handle(mark) for mark in marks.values()]
    figure.legend(
        handles=handles,
        loc="outside lower center",
        ncols=legend_columns(handles, width - 0.2, USUAL.small),
        frameon=False,
        fontsize=USUAL.small,
    )
    return figure


def _draw_panel(chart: Chart, axes: Axes, legend: Sequence[Mark] = (), lines: int = 0) -> None:
    frame = Frame(axes)
    small = frame.fonts.small
    layers = [mark for mark in chart.marks if isinstance(mark, StackedArea)]
    if layers:
        heights, colours = [layer.heights for layer in layers], [layer.colour for layer in layers]
        axes.stackplot(layers[0].x, np.array(heights), colors=colours, step="post", linewidth=0)
    for mark in chart.marks:
        if isinstance(mark, Boxes):
            _draw_boxes(mark, axes)
        elif isinstance(mark, Labels):
            _draw_labels(mark, axes, small - 1)
        elif isinstance(mark, Line | Dots | Curve):
            axes.add_line(_line(mark, frame.fonts.marker))
    _set_axis(axes, "x", chart.x)
    _set_axis(axes, "y", chart.y)
    # The colours and the dashes of curves are two keys, which each get columns of their own.
    groups = groupby(legend, lambda mark: isinstance(mark, Curve) and not mark.marker)
    keys = [[_legend_handle(mark, frame.fonts.marker) for mark in group] for _, group in groups]
    frame.fit(chart, keys, lines)
    for note in chart.notes:
        to_left = chart.runs_left(note)
        axes.annotate(
            escaped(note.text),
            (note.x, note.y),
            (-4 if to_left else 4, small - 3),
            textcoords="offset points",
            ha="right" if to_left else "left",
            color=INK,
            size=small,
            bbox={"facecolor": "white", "alpha": 0.85, "linewidth": 0, "pad": 1},
        )
    for heading in chart.headings:
        axes.annotate(
            shortened(heading.text, frame.width + 0.05, small, heading.strong),
            (0, heading.y),
            (3, 1),
            xycoords=("axes fraction", "data"),
            textcoords="offset points",
            va="bottom",
            color=INK,
            weight="bold" if heading.strong else "normal",
            size=small,
            in_layout=False,
        )


def _set_axis(axes: Axes, name: str, axis: Axis) -> None:
    target = axes.xaxis if name == "x" else axes.yaxis
    if axis.log:
        axes.set(**{f"{name}scale": "log"})
    if axis.ticks is not None:
        texts = ["\n".join(map(escaped, text.split("\n"))) for _, text in axis.ticks]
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


def _draw_labels(labels: Labels, axes: Axes, size: float) -> None:
    extent = max(labels.right) - min(labels.left)
    for text, left, right, y in zip(labels.texts, labels.left, labels.right, labels.y, strict=True):
        if right - left > _HAIRLINE * extent:
            axes.add_artist(_BoxLabel(text, left, right, y, labels.colour, size))


class _BoxLabel(Text):
    """This text is drawn only if it fits its box, at the figure's current size and zoom."""

    def __init__(
        self, text: str, left: float, right: float, y: float, colour: str, size: float
    ) -> None:
        super().__init__((left + right) / 2, y, escaped(text), color=text_on(colour), size=size)
        self.set(ha="center", va="center_baseline", in_layout=False)
        self.corners = [(left, y - 0.5), (right, y + 0.5)]
        self.needs = (width_of(self.get_text(), size) + 0.015, 0.9 * size / 72)

    def get_visible(self) -> bool:
        if not self.figure or not super().get_visible():
            return False
        first, second = self.get_transform().transform(self.corners) / self.figure.dpi
        return bool((abs(second - first) > self.needs).all())


def _fill(boxes: Boxes) -> dict[str, Any]:
    if boxes.hatched:
        return {"facecolor": "white", "edgecolor": boxes.colour, "hatch": "//////"}
    return {"facecolor": boxes.colour}


def _line(mark: Line | Dots | Curve, scale: float) -> Line2D:
    line = Line2D(mark.x, mark.y, color=mark.colour, label=escaped(mark.name))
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
    line.set_markersize(scale * line.get_markersize())
    return line


def _legend_handle(mark: Mark, scale: float = 1) -> Artist:
    if isinstance(mark, Line | Dots | Curve):
        return _line(mark, scale)
    look = _fill(mark) if isinstance(mark, Boxes) else {"facecolor": mark.colour}
    return Patch(label=escaped(mark.name), linewidth=0, **look)


def new_figure(width: float = 10, height: float = 5) -> Figure:
    """Return a figure of this many inches, which needs no display and is unknown to pyplot."""
    return Figure(figsize=(width, height), layout="constrained", facecolor="white")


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
