"""The steady step, a lane per class of ranks and stream."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from zsim.report import sentences
from zsim.report.plots.style import SMALL, dress, label, legend_below, new_axes
from zsim.report.views.colours import FAINT, GREY, ROLES
from zsim.report.views.lanes import joined, lanes_of
from zsim.result.outcome import Outcome
from zsim.units import format_seconds

_CLASS_GAP = 0.6
_WAIT = {"facecolor": "white", "edgecolor": GREY, "hatch": "/////", "linewidth": 0}


def plot_timeline(outcome: Outcome, axes: Axes | None = None) -> Axes:
    view = lanes_of(outcome)
    axes = axes or new_axes(10, 2.1 + 0.3 * len(view.lanes))
    unit, scale = ("s", 1.0) if view.end - view.start >= 2 else ("ms", 1e3)
    first_ranks = sorted({int(lane.ranks[0]) for lane in view.lanes})
    rows = [i + _CLASS_GAP * first_ranks.index(lane.ranks[0]) for i, lane in enumerate(view.lanes)]
    seen = set()
    for row, lane in zip(rows, view.lanes, strict=True):
        for role, spans in lane.spans.groupby("role"):
            seen.add(role)
            starts, ends = joined(spans)
            bars = list(zip((starts - view.start) * scale, (ends - starts) * scale, strict=True))
            # Unsnapped, so that thousands of hairlines shade the lane by their true share.
            axes.broken_barh(bars, (row - 0.4, 0.8), snap=False, **_look(str(role)))
    names = [
        f"{lane.who}:  {lane.stream}" if lane.stream == view.lanes[0].stream else lane.stream
        for lane in view.lanes
    ]
    axes.set_yticks(rows, [label(name) for name in names], size=SMALL)
    axes.set(xlim=(0, (view.end - view.start) * scale), ylim=(rows[-1] + 0.8, -0.8))
    axes.grid(axis="x", color=FAINT)
    between = f"; {view.left_out:,} ranks in between are not drawn" * bool(view.left_out)
    dress(
        axes,
        f"{sentences.short_job(outcome)}: {format_seconds(outcome.step_time)} a step",
        sentences.split_sentence(outcome) + between,
        f"time in step {outcome.steady_step} ({unit})",
    )
    axes.tick_params(axis="y", length=0)
    names = [role for role in ROLES if role in seen]
    legend_below(axes, [Patch(label=sentences.ROLE_NAMES.get(n, n), **_look(n)) for n in names])
    return axes


def _look(role: str) -> dict[str, Any]:
    return _WAIT if role == "wait" else {"facecolor": ROLES[role], "linewidth": 0}
