"""Measured against fitted times."""

from itertools import cycle, groupby

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from zsim.calibration.fit import Calibration
from zsim.report.plots.style import dress, legend_below, new_figure
from zsim.report.views.colours import BLUE, FAINT, GREEN, GREY, INK, ORANGE, PURPLE, SKY, VERMILION


def plot_calibration(calibration: Calibration) -> Figure:
    figure = new_figure(10, 5 if calibration.residuals else 2.5)
    if not calibration.residuals and calibration.step:
        axes = figure.add_subplot()
        seconds = [calibration.step["measured"], calibration.step["preset"]]
        axes.barh(["measured, and fitted", "preset"], seconds, color=[BLUE, GREY])
        dress(axes, "Step time", x="seconds")
        return figure
    times, errors = figure.subplots(1, 2, sharex=True)
    looks = zip(cycle((BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY)), cycle("os^Dv"))
    series = groupby(calibration.residuals, lambda row: (row["op"], row["ranks"]))
    handles = []
    for ((op, ranks), group), (colour, marker) in zip(series, looks, strict=False):
        rows = list(group)
        sizes, name = [row["bytes"] for row in rows], f"{op}, {ranks:,} ranks"
        handles += times.loglog(
            sizes, [r["seconds"] for r in rows], marker, color=colour, ms=4, label=name
        )
        times.loglog(sizes, [row["fitted"] for row in rows], color=colour, linewidth=1)
        errors.semilogx(
            sizes, [r["fitted"] / r["seconds"] - 1 for r in rows], marker, color=colour, ms=4
        )
    errors.axhline(0, color=INK, linewidth=0.8)
    errors.yaxis.set_major_formatter(PercentFormatter(1))
    times.xaxis.set_major_formatter(EngFormatter("B"))
    times.yaxis.set_major_formatter(EngFormatter("s"))
    dress(times, "Measured (dots) and fitted (lines)", x="buffer", y="time")
    dress(errors, "Residuals", x="buffer", y="fitted over measured")
    for axes in (times, errors):
        axes.grid(color=FAINT)
    legend_below(times, handles, 2)
    return figure
