"""Measured against fitted times."""

from itertools import cycle, groupby

from zsim.calibration.fit import Calibration
from zsim.io.units import format_bytes, format_seconds
from zsim.report.calibration import residuals_table
from zsim.report.charts.chart import MARKERS, Axis, Boxes, Chart, Dots, Line, Mark
from zsim.report.charts.colours import BLUE, GREY, INK, SERIES
from zsim.report.console import TextTable

_SIZES = [(2**power, format_bytes(2**power).replace(".00", "")) for power in range(0, 45, 5)]
_TIMES = [(10.0**power, format_seconds(10.0**power)) for power in range(-7, 3)]


def calibration_charts(calibration: Calibration) -> list[Chart]:
    """Chart the collectives' measured and fitted times, or the step's if there are none."""
    if not calibration.residuals and calibration.step:
        return [_step_chart(calibration.step["measured"], calibration.step["preset"])]
    times: list[Mark] = []
    errors: list[Mark] = []
    series = groupby(calibration.residuals, lambda row: (row["op"], row["ranks"]))
    for ((op, ranks), group), colour, marker in zip(series, cycle(SERIES), cycle(MARKERS)):
        rows, name = list(group), f"{op}, {ranks:,} ranks"
        sizes = [row["bytes"] for row in rows]
        times += [
            Dots(name, colour, sizes, [row["seconds"] for row in rows], marker),
            Line("", colour, sizes, [row["fitted"] for row in rows], width=1),
        ]
        residuals = [100 * (row["fitted"] / row["seconds"] - 1) for row in rows]
        errors.append(Dots(name, colour, sizes, residuals, marker))
    sizes = [row["bytes"] for row in calibration.residuals]
    errors.append(Line("", INK, [min(sizes), max(sizes)], [0, 0], width=0.8))
    buffer, table = Axis("buffer", ticks=_SIZES, log=True), residuals_table(calibration)
    time, error = Axis("time", ticks=_TIMES, log=True), Axis("fitted above measured (%)")
    return [
        Chart("Measured (dots) and fitted (lines)", "", buffer, time, times, table),
        Chart("Residuals", "", buffer, error, errors, table),
    ]


def _step_chart(measured: float, preset: float) -> Chart:
    bars = [("measured, and fitted", BLUE, measured), ("preset", GREY, preset)]
    return Chart(
        "Step time",
        "",
        Axis("seconds", (0, 1.05 * max(measured, preset))),
        Axis(limits=(1.6, -0.6), ticks=(), grid=False),
        [
            Boxes(f"{name}: {format_seconds(seconds)}", colour, 0, seconds, row - 0.4, row + 0.4)
            for row, (name, colour, seconds) in enumerate(bars)
        ],
        TextTable(("step", "time"), [[name, format_seconds(seconds)] for name, _, seconds in bars]),
        height=1,
    )
