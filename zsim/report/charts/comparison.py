"""Several runs side by side: those of a comparison, and the plans of a search."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np

from zsim.frameworks.registry import FRAMEWORKS
from zsim.io.units import GIB, format_bytes, format_seconds
from zsim.planner.goals import Cheapest, fits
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
from zsim.report.charts.colours import (
    FAINT,
    GREY,
    INK,
    MUTED,
    SERIES,
    STEP_PARTS,
    VERDICTS,
    VERMILION,
)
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
_MISSES: dict[str, tuple[str, Marker]] = {
    "too large": (MUTED, "cross"),
    "overflows the host": (VERMILION, "cross"),
    "too slow": (GREY, "circle"),
}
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
    """Chart step time against memory, for the plans that were simulated.

    A plan stands at its peak plus its own margin, so it fits if it is left of its device's line.
    """
    fitting, by_cost = [row for _, row in search.fitting], isinstance(search.goal, Cheapest)
    misses = [row for _, row in search.misses]
    near = [row for row in misses if _needed(row) < _NEAR * row["capacity_bytes"] or not fitting]
    drawn = fitting + near
    times = [row["step_time"] for row in drawn]
    low, high = min(times) / 1.1, max(times) * 1.1
    marks = _limit_marks(drawn, low, high)
    spans = [(row["peak_bytes"] / GIB, _needed(row) / GIB, np.nan) for row in drawn]
    marks.append(Line("margin above the peak", GREY, np.ravel(spans), np.repeat(times, 3), width=1))
    for why, (colour, marker) in _MISSES.items():
        if rows := [row for row in near if _why_not(row) == why]:
            marks.append(_plan_dots(why, rows, colour, marker))
    for name, colour, marker in zip(FRAMEWORKS, cycle(SERIES), cycle(MARKERS[:-1])):
        if rows := [row for row in fitting if row["framework"] == name]:
            marks.append(_plan_dots(name, rows, colour, marker))
    frontier = _frontier(fitting)
    title = "No plan will do" if by_cost else "No plan fits"
    if fitting:
        if not by_cost:
            corners = [_needed(row) / GIB for row in frontier], [r["step_time"] for r in frontier]
            marks.append(Line("fastest for its memory", INK, *corners, steps=True, width=1))
        if tied := [fitting[place] for place in search.ties]:
            marks.append(_plan_dots("ties with the winner", tied, GREY, "ring"))
        marks.append(_plan_dots("winner", fitting[:1], INK, "ring"))
        best = f"{layout_name(fitting[0])}, {format_seconds(fitting[0]['step_time'])} a step"
        title = f"{'Cheapest' if by_cost else 'Fastest'}: {best}"
    widest = max(max(row["capacity_bytes"], _needed(row)) for row in drawn)
    wide = high > _WIDE * low
    ticks = [(time, f"{time:g}") for time in _ROUND_TIMES] if wide else None
    far = len(misses) - len(near)
    limits = sorted({(_usable(row), row["device"]) for row in drawn})
    heights = np.geomspace(low, high, max(12, len(limits) + 1))
    return Chart(
        title,
        f"{len(search.tried):,} simulated {plan_subject(search)}, at a "
        f"global batch of {search.global_batch:,} sequences. Each stands at the highest rank's "
        "peak, in any phase, plus its own margin for the allocator"
        + (f"; {far:,} that need over {_NEAR} x the capacity are not drawn" if far else ""),
        Axis("peak and margin (GiB)", (0, 1.05 * widest / GIB)),
        Axis("step time (s)", (low, high), ticks, log=wide),
        marks,
        plans_table(frontier[::-1] or sorted(near, key=_needed)[:20], by_cost),
        height=3.7,
        notes=[
            Note(device if limits[1:] else f"{format_bytes(size)} usable", size / GIB, float(y))
            for (size, device), y in zip(limits, heights, strict=False)
        ],
    )


def _needed(row: Row) -> int:
    return int(row["peak_bytes"] + row["margin_bytes"])


def _usable(row: Row) -> int:
    return int(row["capacity_bytes"] - row["reserve_bytes"])


def _why_not(row: Row) -> str:
    if _needed(row) > _usable(row):
        return "too large"
    return "too slow" if fits(row) else "overflows the host"


def _frontier(ranked: list[Row]) -> list[Row]:
    """Return the plans that need less memory than all better ones, the smallest first."""
    frontier: list[Row] = []
    for row in ranked:
        if not frontier or _needed(row) < _needed(frontier[0]):
            frontier.insert(0, row)
    return frontier


def _limit_marks(rows: list[Row], low: float, high: float) -> list[Mark]:
    marks: list[Mark] = []
    for usable, capacity in sorted({(_usable(row), row["capacity_bytes"]) for row in rows}):
        marks += [
            Boxes("reserve", FAINT, usable / GIB, capacity / GIB, low, high),
            Line("capacity less the reserve", VERMILION, [usable / GIB] * 2, [low, high]),
        ]
    return marks


def _plan_dots(name: str, rows: list[Row], colour: str, marker: Marker) -> Dots:
    tips = [
        f"{layout_name(row)}\nmicro-batch {row['micro_batch']}, recompute {row['recompute']}\n"
        f"{format_seconds(row['step_time'])} a step on {row['device']}\n"
        f"peak {format_bytes(row['peak_bytes'])}, margin {format_bytes(row['margin_bytes'])}"
        for row in rows
    ]
    sizes, times = [_needed(row) / GIB for row in rows], [row["step_time"] for row in rows]
    return Dots(name, colour, sizes, times, marker, tips=tips)
