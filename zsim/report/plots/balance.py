"""Each rank's load under each strategy, in bands on one scale."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from zsim.frameworks.layout import Layout
from zsim.report.plots.style import SMALL, dress, label, legend_below, new_axes
from zsim.report.views.colours import BLUE, GREY, INK, SKY
from zsim.report.views.shares import highest_per_column
from zsim.study.partitions import Candidate, candidates
from zsim.units import format_bytes, format_seconds

_BAND = 1.2
_SEPARATE_BARS = 64


def plot_balance(
    layout: Layout, axes: Axes | None = None, update: bool = False, shown: Sequence[Candidate] = ()
) -> Axes:
    """Bytes of optimizer state or, with `update`, the time to update it."""
    shown = shown or candidates(layout)
    update = update or not shown[0].loads.state_bytes.any()
    axes = axes or new_axes(10, 1.8 + 0.75 * len(shown))
    ranks = max(len(candidate.loads.state_bytes) for candidate in shown)
    values = (c.loads.update_seconds if update else c.loads.state_bytes for c in shown)
    columns = [highest_per_column(np.resize(0.0 if v is None else v, ranks)) for v in values]
    top = max(float(loads.max()) for _, loads in columns) or 1.0
    floors = -_BAND * np.arange(len(shown))
    for candidate, (firsts, loads), floor in zip(shown, columns, floors, strict=True):
        colour = BLUE if candidate.is_own else SKY
        if ranks <= _SEPARATE_BARS:
            axes.bar(firsts, loads / top, 0.85, floor, color=colour)
        else:
            edges = np.append(firsts, ranks) - 0.5
            axes.stairs(floor + loads / top, edges, baseline=floor, fill=True, color=colour)
        axes.axhline(floor, color=GREY, linewidth=0.6)
        ratio = candidate.loads.update_imbalance if update else candidate.loads.state_imbalance
        if ratio:
            axes.axhline(floor + loads.max() / ratio / top, color=INK, lw=0.8, ls="--")
        axes.annotate(
            _caption(candidate, float(loads.max()), ratio, update),
            (1.01, floor),
            xycoords=("axes fraction", "data"),
            size=SMALL,
            color=INK,
            va="bottom",
        )
    axes.set_yticks(floors + 0.3, [label(candidate.name, 28) for candidate in shown])
    axes.set(xlim=(-0.5 - ranks / 200, ranks - 0.5), ylim=(floors[-1], 1.05))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    grouped = "; a column shows the busiest of its ranks" * (len(columns[0][0]) < ranks)
    dress(
        axes,
        f"{'Update time' if update else 'Optimizer state'} of each rank, by partition",
        f"{layout.job.model.name} on {ranks:,} ranks, all on one scale{grouped}",
        "rank",
    )
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)
    mean = Line2D([], [], color=INK, lw=0.8, ls="--", label="mean")
    legend_below(axes, [Patch(color=BLUE, label="in use"), Patch(color=SKY, label="others"), mean])
    return axes


def _caption(candidate: Candidate, busiest: float, ratio: float | None, update: bool) -> str:
    if ratio is None:
        return "splits matrices:\nneeds optimizer.gather"
    amount = format_seconds(busiest) if update else format_bytes(busiest)
    return f"busiest {amount}\n{ratio:.2f} x the mean\n{candidate.balance.split_tensors:,} split"
