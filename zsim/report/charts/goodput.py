"""Goodput against the time between saves."""

import numpy as np

from zsim.analysis.goodput import Risk
from zsim.io.units import format_seconds
from zsim.report.charts.chart import Axis, Chart, Dots, Line, Mark, Marker
from zsim.report.charts.colours import BLUE, INK, ORANGE
from zsim.report.console import TextTable

_RANGE = 12
_MARKERS: dict[str, Marker] = {"best": "ring", "stated": "diamond"}
_ROUND_MINUTES = (0.5, 2, 5, 10, 30, 60, 120, 360, 720, 1440, 4320, 14400)
_ROUND_SECONDS = (1, 3, 10, *(60 * minutes for minutes in _ROUND_MINUTES))


def goodput_chart(risk: Risk, seed: int) -> Chart:
    """Return Daly's curve beside simulated failures, with the best and the stated interval."""
    best = risk.best_interval
    low = max(min(best / _RANGE, risk.interval), risk.step_time)
    high = max(best * _RANGE, risk.interval)
    smooth, tried = np.geomspace(low, high, 200), np.geomspace(low, high, 13)
    simulated = [risk.simulated_goodput(interval, seed) for interval in tried]
    marks: list[Mark] = [
        Line("Daly's formula", BLUE, smooth, [100 * risk.expected_goodput(s) for s in smooth]),
        Dots("simulated failures", ORANGE, tried, 100 * np.array(simulated)),
    ]
    for name, interval in risk.intervals.items():
        goodput = risk.expected_goodput(interval)
        text = f"{name}: {format_seconds(interval)}, {goodput:.2%}"
        marks.append(Dots(text, INK, [interval], [100 * goodput], _MARKERS[name]))
    ticks = [(s, format_seconds(s)) for s in _ROUND_SECONDS if low <= s <= high]
    rows = [
        [format_seconds(interval), f"{risk.expected_goodput(interval):.2%}", f"{goodput:.2%}"]
        for interval, goodput in zip(tried, simulated, strict=True)
    ]
    return Chart(
        f"Save every {format_seconds(best)}",
        f"stall {format_seconds(risk.stall)}, restart {format_seconds(risk.restart)}, "
        f"{format_seconds(risk.time_between_failures)} between failures",
        Axis("training time between saves", ticks=ticks, log=True),
        Axis("goodput: share of the run that is kept (%)"),
        marks,
        TextTable(("time between saves", "Daly's formula", "simulated"), rows),
    )
