"""Several runs side by side: where the step goes, and the peak against the capacity."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from zsim.report.plots.style import SMALL, dress, label, legend_below, new_figure
from zsim.report.runs import run_names
from zsim.report.views.colours import FAINT, INK, STEP_PARTS, VERDICTS
from zsim.result.summary import Row
from zsim.units import GIB, format_seconds

_MOST_RUNS = 60


def plot_runs(rows: Sequence[Row]) -> Figure:
    done = [(n, row) for n, row in zip(run_names(rows), rows, strict=True) if not row["error"]]
    names, shown = zip(*done[:_MOST_RUNS], strict=True)
    figure = new_figure(11, 1.9 + 0.32 * len(shown))
    time, memory = figure.subplots(1, 2, sharey=True)
    places, left = np.arange(len(shown)), np.zeros(len(shown))
    for part, colour in STEP_PARTS.items():
        seconds = np.array([row[part] for row in shown])
        bars = time.barh(places, seconds, 0.7, left, color=colour)
        left = left + seconds
    time.bar_label(bars, [format_seconds(total) for total in left], padding=3, size=SMALL)
    time.set_xlim(0, left.max() * 1.15)
    time.set_yticks(places, [label(name, 50) for name in names])
    time.set_ylim(len(shown) - 0.4, -0.6)
    colours = [VERDICTS[row["verdict"]] for row in shown]
    memory.barh(places, [row["peak_bytes"] / GIB for row in shown], 0.7, color=colours)
    memory.vlines([row["capacity_bytes"] / GIB for row in shown], places - 0.5, places + 0.5, INK)
    cut = f"the first {_MOST_RUNS} of {len(done)} runs" * (len(done) > _MOST_RUNS)
    dress(time, "Step time", cut, "seconds")
    dress(memory, "Highest rank's peak, in any phase", x="GiB")
    for axes in (time, memory):
        axes.grid(axis="x", color=FAINT)
    legend_below(time, [Patch(color=c, label=p.replace("_", " ")) for p, c in STEP_PARTS.items()])
    words = {row["verdict"] for row in shown}
    verdicts = [Patch(color=c, label=word) for word, c in VERDICTS.items() if word in words]
    legend_below(memory, [*verdicts, Line2D([], [], color=INK, label="capacity")], 4)
    return figure
