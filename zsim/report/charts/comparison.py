"""Several runs side by side: those of a comparison, and the plans of a search."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np

from zsim.frameworks.registry import FRAMEWORKS
from zsim.io.units import GIB, format_bytes, format_seconds
from zsim.planner.goals import Cheapest
from zsim.planner.search import Search
from zsim.report.charts.chart import (
    MARKERS,
    Axis,
    Boxes,
    Chart,
    Dots,
    Heading,
    Line,
    Mark,
    Marker,
    Note,
    time_unit,
)
from zsim.report.charts.colours import GREY, INK, SERIES, STEP_PARTS, VERDICTS, VERMILION
from zsim.report.comparison import ComparedRun, verdict_text
from zsim.report.console import TextTable
from zsim.report.plan import layout_name, plan_subject, plans_table
from zsim.result.summary import Row

_MOST_RUNS = 40
_HALF_BAR = 0.22
_WIDE = 5
"""Times that differ by more than this factor get a log scale."""
_NEAR = 1.5
"""Plans that need more than this many times the capacity are left out, unless none fits."""
_ROUND_TIMES = [digit * 10.0**power for power in range(-4, 5) for digit in (1, 2, 5)]


def runs_charts(ranked: Sequence[ComparedRun]) -> list[Chart]:
    """Chart the runs' speed, memory and step, in order. One that does not fit is hatched."""
    runs = ranked[:_MOST_RUNS]
    charts = [_speed_chart(runs), _memory_chart(runs), _step_chart(runs)]
    if len(runs) < len(ranked):
        charts[0] = replace(charts[0], subtitle=f"the first {len(runs)} of {len(ranked):,} runs")
    return charts


def _speed_chart(runs: Sequence[ComparedRun]) -> Chart:
    speeds = [run.row["tokens_per_second"] for run in runs]
    factor, unit = (1e3, "thousand tokens/s") if max(speeds) >= 1e4 else (1, "tokens/s")
    texts = [f"{speed:,.0f} tokens/s" for speed in speeds]
    bars = _by_verdict(runs, [speed / factor for speed in speeds], texts)
    return _bar_chart("Speed", "longer is better", unit, runs, bars, texts, max(speeds) / factor)


def _step_chart(runs: Sequence[ComparedRun]) -> Chart:
    unit, scale = time_unit(max(run.row["step_time"] for run in runs))
    marks: list[Mark] = []
    for place, run in enumerate(runs):
        left = 0.0
        for part, colour in STEP_PARTS.items():
            name, right = part.replace("_", " "), left + run.row[part] * scale
            tip = f"{run.name}\n{name}: {format_seconds(run.row[part])}"
            sides = left, right, place - _HALF_BAR, place + _HALF_BAR
            if run.starts:
                marks.append(Boxes(name, colour, *sides, tips=[tip]))
            else:
                marks.append(Boxes("", colour, *sides, hatched=True, tips=[tip]))
            left = right
    texts = [format_seconds(run.row["step_time"]) for run in runs]
    longest = max(run.row["step_time"] for run in runs) * scale
    subtitle = "of the mean rank; a longer step may hold more tokens"
    chart = _bar_chart("Step time", subtitle, f"time ({unit})", runs, marks, texts, longest)
    rows = [[run.name, *(format_seconds(run.row[part]) for part in STEP_PARTS)] for run in runs]
    headers = ["run", *(part.replace("_", " ") for part in STEP_PARTS)]
    return replace(chart, table=TextTable(headers, rows))


def _memory_chart(runs: Sequence[ComparedRun]) -> Chart:
    texts = [format_bytes(run.row["peak_bytes"]) for run in runs]
    peaks = [run.row["peak_bytes"] / GIB for run in runs]
    capacities = [run.row["capacity_bytes"] / GIB for run in runs]
    heights = np.arange(len(runs))[:, None] + [-_HALF_BAR, 1.5 * _HALF_BAR, np.nan]
    marks = [
        *_by_verdict(runs, peaks, texts),
        Line("capacity", INK, np.repeat(capacities, 3), heights.ravel()),
    ]
    subtitle = "the highest rank, in any phase"
    return _bar_chart("Device memory", subtitle, "GiB", runs, marks, texts, max(peaks + capacities))


def _by_verdict(runs: Sequence[ComparedRun], lengths: list[float], texts: list[str]) -> list[Mark]:
    return [
        Boxes(
            run.row["verdict"],
            VERDICTS[run.row["verdict"]],
            *(0, length, place - _HALF_BAR, place + _HALF_BAR),
            hatched=not run.starts,
            tips=[f"{run.name}\n{text}, {verdict_text(run.row)}"],
        )
        for place, (run, length, text) in enumerate(zip(runs, lengths, texts, strict=True))
    ]


def _bar_chart(
    title: str,
    subtitle: str,
    unit: str,
    runs: Sequence[ComparedRun],
    marks: list[Mark],
    texts: list[str],
    longest: float,
) -> Chart:
    headings = []
    for place, (run, text) in enumerate(zip(runs, texts, strict=True)):
        figure = text if run.starts else f"{text} (does not fit)"
        headings.append(Heading(f"{figure}: {run.name}", place - _HALF_BAR))
    rows = [[run.name, text, verdict_text(run.row)] for run, text in zip(runs, texts, strict=True)]
    return Chart(
        title,
        subtitle,
        Axis(unit, (0, 1.04 * longest)),
        Axis(limits=(len(runs) - 0.6, -0.8), ticks=(), grid=False),
        marks,
        TextTable(("run", title.lower(), "verdict"), rows),
        height=0.2 + 0.46 * len(runs),
        headings=headings,
    )


def frontier_chart(search: Search) -> Chart:
    """Chart step time against peak memory, for the plans that were simulated."""
    fitting, capacity = [row for _, row in search.fitting], search.tried[0][1]["capacity_bytes"]
    by_cost = isinstance(search.goal, Cheapest)
    near = [row for _, row in search.misses if row["peak_bytes"] < _NEAR * capacity or not fitting]
    why = "too slow or too large" if by_cost else "does not fit"
    marks: list[Mark] = [_plan_dots(why, near, GREY, "cross")] if near else []
    for name, colour, marker in zip(FRAMEWORKS, cycle(SERIES), cycle(MARKERS[:-1])):
        if rows := [row for row in fitting if row["framework"] == name]:
            marks.append(_plan_dots(name, rows, colour, marker))
    if frontier := search.frontier()[::-1]:
        peaks, times = (
            [row["peak_bytes"] / GIB for row in frontier],
            [row["step_time"] for row in frontier],
        )
        if not by_cost:
            marks.append(Line("fastest for its memory", INK, peaks, times, steps=True, width=1))
        if tied := [search.fitting[place][1] for place in search.ties]:
            marks.append(_plan_dots("ties with the winner", tied, GREY, "ring"))
        marks.append(_plan_dots("winner", frontier[-1:], INK, "ring"))
    times = [row["step_time"] for row in fitting + near]
    low, high = min(times) / 1.1, max(times) * 1.1
    capacities = {row["capacity_bytes"] for row in fitting + near}
    for each in sorted(capacities):
        marks.append(Line("capacity", VERMILION, [each / GIB] * 2, [low, high]))
    widest = max(*capacities, *(row["peak_bytes"] for row in fitting + near))
    wide = high > _WIDE * low
    ticks = [(time, f"{time:g}") for time in _ROUND_TIMES] if wide else None
    title = "No plan will do" if by_cost else "No plan fits"
    if fitting:
        best = f"{layout_name(fitting[0])}, {format_seconds(fitting[0]['step_time'])} a step"
        title = f"{'Cheapest' if by_cost else 'Fastest'}: {best}"
    far = len(search.misses) - len(near)
    return Chart(
        title,
        f"{len(search.tried):,} simulated {plan_subject(search)}, at a "
        f"global batch of {search.global_batch:,} sequences"
        + (f"; {far:,} that need over {_NEAR} x the capacity are not drawn" if far else ""),
        Axis("highest rank's peak, in any phase (GiB)", (0, 1.05 * widest / GIB)),
        Axis("step time (s)", (low, high), ticks, log=wide),
        marks,
        plans_table(
            frontier[::-1] or sorted(near, key=lambda row: row["peak_bytes"])[:20], by_cost
        ),
        height=3.7,
        notes=[Note(f"capacity {format_bytes(capacity)} ", capacity / GIB, low)],
    )


def _plan_dots(name: str, rows: list[Row], colour: str, marker: Marker) -> Dots:
    tips = [
        f"{layout_name(row)}\nmicro-batch {row['micro_batch']}, recompute {row['recompute']}\n"
        f"{format_seconds(row['step_time'])} a step, peak {format_bytes(row['peak_bytes'])}"
        for row in rows
    ]
    peaks, times = [row["peak_bytes"] / GIB for row in rows], [row["step_time"] for row in rows]
    return Dots(name, colour, peaks, times, marker, tips=tips)
