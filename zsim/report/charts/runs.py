"""Several runs side by side: speed, where the step goes, and the peak against the capacity."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from zsim.io.units import GIB, format_bytes, format_seconds
from zsim.report.charts.chart import Axis, Boxes, Chart, Heading, Line, Mark, Table
from zsim.report.charts.scales import time_unit
from zsim.report.runs import Run, verdict_text
from zsim.report.views.colours import INK, STEP_PARTS, VERDICTS

_MOST_RUNS = 40
_HALF_BAR = 0.22


def runs_charts(ranked: Sequence[Run]) -> list[Chart]:
    """In the order given. A run that does not fit is hatched, since it would never take a step."""
    runs = ranked[:_MOST_RUNS]
    charts = [_speed(runs), _memory(runs), _step(runs)]
    if len(runs) < len(ranked):
        charts[0] = replace(charts[0], subtitle=f"the first {len(runs)} of {len(ranked):,} runs")
    return charts


def _speed(runs: Sequence[Run]) -> Chart:
    speeds = [run.row["tokens_per_second"] for run in runs]
    factor, unit = (1e3, "thousand tokens/s") if max(speeds) >= 1e4 else (1, "tokens/s")
    texts = [f"{speed:,.0f} tokens/s" for speed in speeds]
    bars = _by_verdict(runs, [speed / factor for speed in speeds], texts)
    return _chart("Speed", "longer is better", unit, runs, bars, texts, max(speeds) / factor)


def _step(runs: Sequence[Run]) -> Chart:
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
    chart = _chart(
        "Step time",
        "of the mean rank; a longer step may hold more tokens",
        f"time ({unit})",
        runs,
        marks,
        texts,
        longest,
    )
    rows = [[run.name, *(format_seconds(run.row[part]) for part in STEP_PARTS)] for run in runs]
    headers = ["run", *(part.replace("_", " ") for part in STEP_PARTS)]
    return replace(chart, table=Table(headers, rows))


def _memory(runs: Sequence[Run]) -> Chart:
    texts = [format_bytes(run.row["peak_bytes"]) for run in runs]
    peaks = [run.row["peak_bytes"] / GIB for run in runs]
    capacities = [run.row["capacity_bytes"] / GIB for run in runs]
    heights = np.arange(len(runs))[:, None] + [-_HALF_BAR, 1.5 * _HALF_BAR, np.nan]
    marks = [
        *_by_verdict(runs, peaks, texts),
        Line("capacity", INK, np.repeat(capacities, 3), heights.ravel()),
    ]
    subtitle = "the highest rank, in any phase"
    return _chart("Device memory", subtitle, "GiB", runs, marks, texts, max(peaks + capacities))


def _by_verdict(runs: Sequence[Run], lengths: list[float], texts: list[str]) -> list[Mark]:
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


def _chart(
    title: str,
    subtitle: str,
    unit: str,
    runs: Sequence[Run],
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
        Table(("run", title.lower(), "verdict"), rows),
        height=0.2 + 0.46 * len(runs),
        headings=headings,
    )
