"""The page's charts, as Plotly figures in plain data. Plotly reads tags, so text is escaped."""

from collections.abc import Sequence
from html import escape
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd

from zsim.report.plan import layout_name
from zsim.report.runs import run_names
from zsim.report.sentences import ROLE_NAMES
from zsim.report.views import colours
from zsim.report.views.lanes import lanes_of
from zsim.report.views.levels import levels_of
from zsim.report.views.shares import highest_per_column
from zsim.result.memory import in_phases
from zsim.result.outcome import Outcome
from zsim.result.summary import Row
from zsim.result.verdict import Fit
from zsim.study.partitions import Candidate
from zsim.study.planning.search import Search
from zsim.units import GIB, byte_unit, format_bytes

Chart = dict[str, Any]
_MOST_SPANS_IN_A_LANE = 2000
_SPAN_DETAILS = "%{customdata[0]}<br>%{customdata[1]}: %{customdata[2]:.3f} ms, from %{base:.3f} ms"
_LINES = (
    colours.BLUE,
    colours.ORANGE,
    colours.GREEN,
    colours.SKY,
    colours.PURPLE,
    colours.MUTED,
)


def _chart(traces: list[Chart], x: str, y: str, height: int = 380, **layout: Any) -> Chart:
    axis = {"gridcolor": colours.FAINT, "zeroline": False, "automargin": True}
    base = {
        "height": height,
        "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": colours.INK},
        "legend": {"orientation": "h", "y": 1.01, "yanchor": "bottom", "traceorder": "normal"},
        "showlegend": True,
        "hoverlabel": {"namelength": -1},
        "xaxis": axis | {"title": {"text": x}} | layout.pop("xaxis", {}),
        "yaxis": axis | {"title": {"text": y}} | layout.pop("yaxis", {}),
    }
    return {"data": traces, "layout": base | layout}


def _rounded(values: Any) -> list[float]:
    return [float(f"{value:.7g}") for value in values]


def timeline_chart(outcome: Outcome) -> Chart:
    view = lanes_of(outcome, most=4)
    spans = pd.concat(_thinned(lane.spans).assign(lane=i) for i, lane in enumerate(view.lanes))
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": ROLE_NAMES.get(role, role),
            "y": own["lane"].tolist(),
            "base": _rounded((own["start"] - view.start) * 1e3),
            "x": _rounded(own["seconds"] * 1e3),
            "customdata": [
                [escape(name), phase, ms]
                for name, phase, ms in zip(
                    own["name"], own["phase"], _rounded(own["seconds"] * 1e3), strict=True
                )
            ],
            "hovertemplate": _SPAN_DETAILS,
            # Plotly widens opaque bars to whole pixels, so that hairlines would hide each other.
            "marker": {"color": f"{colour}FE", "line": {"width": 0}},
            "width": 0.8,
        }
        for role, colour in colours.ROLES.items()
        if len(own := spans[spans["role"] == role])
    ]
    names = [f"{lane.who}<br>{lane.stream}" for lane in view.lanes]
    lanes = {
        "tickvals": list(range(len(names))),
        "ticktext": names,
        "autorange": "reversed",
        "fixedrange": True,
        "showgrid": False,
    }
    time = {"range": [0, (view.end - view.start) * 1e3], "showgrid": True, "exponentformat": "none"}
    return _chart(
        traces,
        "time in the step (ms)",
        "",
        130 + 42 * len(names),
        yaxis=lanes,
        xaxis=time,
        barmode="overlay",
    )


def _thinned(spans: pd.DataFrame) -> pd.DataFrame:
    """In a crowded lane, neighbours of one role become one bar with their total time."""
    spans = spans.assign(seconds=spans["end"] - spans["start"])
    if len(spans) <= _MOST_SPANS_IN_A_LANE:
        return spans
    slot = np.arange(len(spans)) // -(-2 * len(spans) // _MOST_SPANS_IN_A_LANE)
    merged = spans.groupby([slot, "role"]).agg(
        start=("start", "min"),
        seconds=("seconds", "sum"),
        name=("name", "first"),
        phase=("phase", "first"),
        merged=("name", "size"),
    )
    names = [
        f"{name} and {n - 1} more" if n > 1 else name
        for name, n in zip(merged["name"], merged["merged"], strict=True)
    ]
    return merged.assign(name=names).reset_index("role")


def _capacity(fit: Fit, size: int, span: Sequence[float]) -> list[Chart]:
    line = {"color": colours.VERMILION, "width": 2}
    name = f"capacity {format_bytes(fit.capacity)}"
    shown = fit.capacity < 4 * fit.point.bytes or "legendonly"
    return [
        {
            "x": list(span),
            "y": [fit.capacity / size] * 2,
            "mode": "lines",
            "name": name,
            "line": line,
            "visible": shown,
        }
    ]


def memory_chart(outcome: Outcome, fit: Fit) -> Chart:
    view, (unit, size) = levels_of(outcome, fit), byte_unit(fit.point.bytes)
    traces: list[Chart] = [
        {
            "x": _rounded(view.places),
            "y": _rounded(layer / size),
            "name": category.value,
            "stackgroup": "live",
            "line": {"width": 0, "shape": "hv", "color": colours.CATEGORIES[category]},
            "fillcolor": colours.CATEGORIES[category],
            "hovertemplate": f"%{{y:.2f}} {unit}",
        }
        for category, layer in view.layers.items()
    ]
    marks = [
        {
            "x": m.place,
            "y": m.bytes / size,
            "text": f"{m.name}<br>{format_bytes(m.bytes)}",
            "ax": -45 if m.name == "steady peak" or m.place > 0.75 else 25,
            "ay": -25,
        }
        for m in view.marks
    ]
    ticks = {
        "tickvals": [(s.left + s.right) / 2 for s in view.stretches],
        "ticktext": [s.caption.replace("\n", "<br>") for s in view.stretches],
        "showgrid": False,
        "range": [0, 1],
        "unifiedhovertitle": {"text": "live"},
    }
    return _chart(
        traces + _capacity(fit, size, (0, 1)),
        "",
        unit,
        430,
        xaxis=ticks,
        annotations=marks,
        hovermode="x unified",
    )


def _by_rank(series: dict[str, Any], size: int) -> list[Chart]:
    traces = []
    dashes = cycle(("solid", "dash", "dot"))
    for (name, values), colour, dash in zip(series.items(), cycle(_LINES), dashes):
        firsts, highest = highest_per_column(values)
        line = {"shape": "hvh", "color": colour, "dash": dash}
        mode = "lines+markers" if len(firsts) <= 16 else "lines"
        traces.append(
            {
                "x": firsts.tolist(),
                "y": _rounded(highest / size),
                "name": escape(name),
                "mode": mode,
                "line": line,
            }
        )
    return traces


def phase_chart(outcome: Outcome) -> Chart:
    fit = outcome.verdict.device
    unit, size = byte_unit(fit.point.bytes)
    peaks = {p: outcome.memory.peaks("device", in_phases((p,))) for p in outcome.run.phases}
    traces = _by_rank(peaks, size) + _capacity(fit, size, (0, outcome.job.cluster.ranks - 1))
    return _chart(
        traces, "rank", f"peak ({unit})", yaxis={"rangemode": "tozero"}, hovermode="x unified"
    )


def balance_chart(shown: Sequence[Candidate]) -> Chart:
    loads = {c.name + " (in use)" * c.is_own: c.loads.state_bytes for c in shown}
    unit, size = byte_unit(max(int(values.max()) for values in loads.values()))
    return _chart(
        _by_rank(loads, size),
        "rank",
        f"optimizer state ({unit})",
        yaxis={"rangemode": "tozero"},
        hovermode="x unified",
    )


def runs_chart(rows: Sequence[Row]) -> Chart:
    done = [
        (escape(n), row) for n, row in zip(run_names(rows), rows, strict=True) if not row["error"]
    ]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": part.replace("_", " "),
            "y": list(range(len(done))),
            "x": [row[part] for _, row in done],
            "marker": {"color": colour},
        }
        for part, colour in colours.STEP_PARTS.items()
    ]
    names = {
        "tickvals": list(range(len(done))),
        "ticktext": [n for n, _ in done],
        "autorange": "reversed",
    }
    return _chart(traces, "step time (s)", "", 130 + 26 * len(done), yaxis=names, barmode="stack")


def frontier_chart(found: Search) -> Chart:
    def points(rows: list[Row], **look: Any) -> Chart:
        return look | {
            "x": [row["peak_bytes"] / GIB for row in rows],
            "y": [row["step_time"] for row in rows],
            "text": [
                escape(f"{layout_name(r)}; batch {r['micro_batch']}, recompute {r['recompute']}")
                for r in rows
            ],
            "hovertemplate": "%{text}<br>%{y:.3f} s, %{x:.1f} GiB<extra></extra>",
        }

    fitting = [row for _, row in found.fitting] or [row for _, row in found.tried]
    traces = [
        points(
            rows, name=name, mode="markers", marker={"color": colour, "size": 8, "symbol": symbol}
        )
        for symbol, (name, colour) in enumerate(colours.FRAMEWORKS.items())
        if (rows := [row for row in fitting if row["framework"] == name])
    ]
    edge = points(
        found.frontier()[::-1],
        name="frontier",
        mode="lines",
        line={"color": colours.INK, "shape": "hv", "width": 1},
    )
    return _chart([*traces, edge], "highest rank's peak (GiB)", "step time (s)", 430)
