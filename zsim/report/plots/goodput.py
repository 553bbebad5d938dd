"""Goodput against the time between saves."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator, PercentFormatter

from zsim.report.plots.style import SMALL, dress, legend_below, new_axes
from zsim.report.views.colours import BLUE, FAINT, INK, ORANGE
from zsim.study.goodput import Risk
from zsim.units import format_seconds

_RANGE = 12
_ROUND_SECONDS = (
    1,
    3,
    10,
    30,
    120,
    300,
    600,
    1800,
    3600,
    7200,
    21600,
    43200,
    86400,
    259200,
    864000,
)


def plot_goodput(risk: Risk, stated: float | None, seed: int, axes: Axes | None = None) -> Axes:
    axes, best = axes or new_axes(9, 4.8), risk.best_interval
    low, high = min(best / _RANGE, stated or best), max(best * _RANGE, stated or best)
    smooth, tried = np.geomspace(low, high, 200), np.geomspace(low, high, 13)
    expected = [risk.expected_goodput(interval) for interval in smooth]
    simulated = [risk.simulated_goodput(interval, seed) for interval in tried]
    (line,) = axes.plot(smooth, expected, color=BLUE, label="Daly's formula")
    (dots,) = axes.plot(tried, simulated, "o", color=ORANGE, label="simulated failures")
    for name, interval in (("best", best), ("stated", stated)):
        if interval:
            goodput = risk.expected_goodput(interval)
            axes.annotate(
                f"{name}: {format_seconds(interval)}, {goodput:.2%}",
                (interval, goodput),
                (0, -40 if name == "best" else -65),
                textcoords="offset points",
                ha="center",
                size=SMALL,
                arrowprops={"arrowstyle": "-", "color": INK},
            )
    axes.set_xscale("log")
    ticks = [seconds for seconds in _ROUND_SECONDS if low <= seconds <= high]
    axes.set_xticks(ticks, [format_seconds(seconds) for seconds in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(color=FAINT)
    dress(
        axes,
        f"Save every {format_seconds(best)}",
        f"stall {format_seconds(risk.stall)}, restart {format_seconds(risk.restart)}, "
        f"{format_seconds(risk.time_between_failures)} between failures",
        "training time between saves",
        "goodput: share of the run that is kept",
    )
    legend_below(axes, [line, dots])
    return axes
