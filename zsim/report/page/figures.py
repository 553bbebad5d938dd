"""A chart as a Plotly figure, in plain data. Plotly reads tags, so all text is escaped."""

import math
from collections.abc import Iterable
from functools import lru_cache
from html import escape
from textwrap import fill
from typing import Any

import numpy as np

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
from zsim.report.charts.colours import FAINT, GREY, IN_THE_DARK, INK, PAPER, text_on

Json = dict[str, Any]
_PIXELS_PER_INCH = 96
_FRAME_PIXELS = 60
_TIP_CHARACTERS = 40
"""A tooltip wraps at this width, so that it fits on a phone."""
_SYMBOLS = {"triangle": "triangle-up", "cross": "x", "ring": "circle-open"}


def figure_of(chart: Chart, dark: bool) -> Json:
    """Return a chart as Plotly's data and layout, in the light or the dark theme."""

    def themed(colour: str) -> str:
        return IN_THE_DARK.get(colour, colour) if dark else colour

    entries = [mark.name for mark in chart.legend]
    traces = [
        _trace(mark, themed(mark.colour), themed(PAPER))
        | _tips(mark)
        | {"meta": entries.index(mark.name) if mark.name else None}
        for mark in chart.marks
    ]
    frame = {"gridcolor": themed(FAINT), "linecolor": themed(GREY)}
    notes = [
        {
            "text": _text(note.text),
            "x": _place(chart.x, note.x),
            "y": _place(chart.y, note.y),
            "xanchor": "right" if chart.runs_left(note) else "left",
            "yshift": 5,
            "bgcolor": themed(PAPER),
        }
        for note in chart.notes
    ]
    headings = [
        {
            "text": f"<b>{_text(heading.text)}</b>" if heading.strong else _text(heading.text),
            "xref": "paper",
            "x": 0,
            "y": heading.y,
            "xanchor": "left",
        }
        for heading in chart.headings
    ]
    layout = {
        "height": round(chart.height * _PIXELS_PER_INCH) + _FRAME_PIXELS,
        "margin": {"l": 4, "r": 12, "t": 4, "b": 4},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": themed(INK)},
        "paper_bgcolor": themed(PAPER),
        "plot_bgcolor": themed(PAPER),
        "showlegend": False,
        "barmode": "overlay",
        "uniformtext": {"mode": "hide", "minsize": 11},
        "hovermode": "closest",
        "hoverlabel": {"align": "left", "bgcolor": themed(PAPER), "font": {"color": themed(INK)}},
        "xaxis": frame | _axis(chart.x) | {"autotickangles": [0, 90]},
        "yaxis": frame | _axis(chart.y) | {"fixedrange": True, "ticklabelstandoff": 4},
        "annotations": [a | {"showarrow": False, "yanchor": "bottom"} for a in notes + headings],
    }
    return {"data": traces, "layout": layout}


def _axis(axis: Axis) -> Json:
    described: Json = {
        "title": {"text": _text(axis.title), "standoff": 6},
        "type": "log" if axis.log else "linear",
        "showgrid": axis.grid,
        "showline": True,
        "zeroline": False,
        "automargin": True,
        "exponentformat": "none",
    }
    if axis.limits:
        described["range"] = [_place(axis, limit) for limit in axis.limits]
    if axis.ticks is not None:
        described["tickvals"] = [float(place) for place, _ in axis.ticks]
        described["ticktext"] = [_text(text) for _, text in axis.ticks]
    return described


def _place(axis: Axis, value: float) -> float:
    return math.log10(value) if axis.log else float(value)


def _trace(mark: Mark, colour: str, paper: str) -> Json:
    match mark:
        case Boxes():
            return _boxes(mark, colour)
        case Labels():
            return _labels(mark, colour)
        case StackedArea():
            line = {"width": 0, "shape": "hv", "color": colour}
            stacked = {"stackgroup": "layers", "fillcolor": colour, "mode": "lines"}
            return {"x": _rounded(mark.x), "y": _rounded(mark.heights), "line": line} | stacked
        case Line():
            line = {
                "color": colour,
                "width": mark.width * 4 / 3,
                "shape": "hv" if mark.steps else "linear",
                "dash": "dash" if mark.dashed else "solid",
            }
            return {"x": _rounded(mark.x), "y": _rounded(mark.y), "mode": "lines", "line": line}
        case Curve():
            return _curve(mark, colour, paper)
        case Dots():
            symbol = _SYMBOLS.get(mark.marker, mark.marker)
            size = 18 if mark.marker == "ring" else 8
            marker = {"color": colour, "symbol": symbol, "size": size}
            points = {"x": _rounded(mark.x), "y": _rounded(mark.y)}
            return points | {"mode": "markers", "marker": marker}
    raise TypeError(f"no Plotly trace for {type(mark).__name__}")


def _curve(curve: Curve, colour: str, paper: str) -> Json:
    shape = curve.marker or "circle"
    return {
        "x": _rounded(curve.x),
        "y": _rounded(curve.y),
        "mode": "lines+markers" if curve.dash else "markers",
        "line": {"color": colour, "width": 2, "dash": curve.dash or "solid"},
        "marker": {
            "color": paper if curve.hollow else colour,
            "line": {"color": colour, "width": 1.5},
            "symbol": _SYMBOLS.get(shape, shape),
            "size": 1.5 * curve.size,
        },
    }


def _boxes(boxes: Boxes, colour: str) -> Json:
    left, right, low, high = boxes.edges()
    # Plotly widens opaque bars to whole pixels, so that hairlines would hide each other.
    marker: Json = {"color": f"{colour}FE", "line": {"width": 0}}
    if boxes.hatched:
        marker["pattern"] = {"shape": "/", "size": 5, "solidity": 0.4, "fgcolor": colour}
    return {
        "type": "bar",
        "orientation": "h",
        "base": _rounded(left),
        "x": _rounded(right - left),
        "y": _rounded((low + high) / 2),
        "width": _rounded(abs(high - low)),
        "marker": marker,
    }


def _labels(labels: Labels, colour: str) -> Json:
    """Return labels as the text of invisible bars, which Plotly hides until a zoom makes room."""
    return {
        "type": "bar",
        "orientation": "h",
        "base": _rounded(labels.left),
        "x": _rounded(np.subtract(labels.right, labels.left)),
        "y": _rounded(labels.y),
        "width": 1,
        "marker": {"color": "rgba(0,0,0,0)", "line": {"width": 0}},
        "text": [_text(text) for text in labels.texts],
        "textposition": "inside",
        "insidetextanchor": "middle",
        "textangle": 0,
        "textfont": {"size": 11, "color": text_on(colour)},
    }


def _tips(mark: Mark) -> Json:
    if not mark.tips:
        return {"hoverinfo": "skip"}
    tips = ("\n".join(map(_wrapped, tip.split("\n"))) for tip in mark.tips)
    return {"hoverinfo": "text", "hovertext": [_text(tip) for tip in tips]}


@lru_cache(maxsize=4096)
def _wrapped(line: str) -> str:
    return fill(line, _TIP_CHARACTERS, break_on_hyphens=False)


def _text(text: str) -> str:
    return escape(text, quote=False).replace("\n", "<br>")


def _rounded(values: Iterable[float]) -> list[float | None]:
    return [None if math.isnan(value) else float(f"{value:.7g}") for value in values]
