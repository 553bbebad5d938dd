"""Step time against peak memory, for every plan that was simulated."""

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from zsim.report.plan import layout_name
from zsim.report.plots.style import dress, legend_below, new_axes
from zsim.report.views.colours import FAINT, FRAMEWORKS, GREY, INK, VERMILION
from zsim.study.planning.search import Search
from zsim.units import GIB, format_seconds

_MARKERS = "os^Dv*"
_WIDE = 5


def plot_frontier(found: Search, axes: Axes | None = None) -> Axes:
    axes, fitting = axes or new_axes(10, 5.5), [row for _, row in found.fitting]
    capacity = found.tried[0][1]["capacity_bytes"] / GIB
    misses = [row for _, row in found.misses]
    near = [row for row in misses if row["peak_bytes"] / GIB < 1.5 * capacity or not fitting]
    series = [("does not fit", near, GREY, "x")] + [
        (name, [row for row in fitting if row["framework"] == name], colour, marker)
        for (name, colour), marker in zip(FRAMEWORKS.items(), _MARKERS, strict=True)
    ]
    for name, rows, colour, marker in (each for each in series if each[1]):
        peaks, times = [r["peak_bytes"] / GIB for r in rows], [r["step_time"] for r in rows]
        axes.plot(peaks, times, marker, color=colour, markersize=5, alpha=0.85, label=name)
    if edge := found.frontier()[::-1]:
        peaks, times = [r["peak_bytes"] / GIB for r in edge], [r["step_time"] for r in edge]
        axes.step(peaks, times, where="post", color=INK, linewidth=1, label="frontier")
        axes.plot(peaks[-1], times[-1], "o", ms=13, mfc="none", color=INK, label="fastest")
    axes.axvline(capacity, color=VERMILION, linewidth=1.4, label="capacity")
    axes.set_xlim(left=0)
    if axes.get_ylim()[1] > _WIDE * found.tried[0][1]["step_time"]:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(color=FAINT)
    title = "No plan fits"
    if fitting:
        title = f"Fastest: {layout_name(fitting[0])}, {format_seconds(fitting[0]['step_time'])}"
    subtitle = f"{len(found.tried):,} plans at a global batch of {found.global_batch:,} sequences"
    dress(axes, title, subtitle, "highest rank's peak, in any phase (GiB)", "step time (s)")
    legend_below(axes, axes.get_legend_handles_labels()[0], 5)
    return axes
