"""Memory through the run, stacked by category, against the capacity."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from zsim.report import sentences
from zsim.report.plots.style import SMALL, dress, legend_below, new_axes
from zsim.report.views.colours import CATEGORIES, FAINT, INK, MUTED, VERMILION
from zsim.report.views.levels import Levels, levels_of
from zsim.result.outcome import Outcome
from zsim.result.verdict import Fit
from zsim.units import byte_unit, format_bytes

_FAR_ABOVE = 4
"""A capacity this many times the peak is named, not drawn, so that the stack stays readable."""


def plot_memory(outcome: Outcome, axes: Axes | None = None, host: bool = False) -> Axes:
    """The rank with the highest peak or, for the `host`, the node."""
    fit = outcome.verdict.host if host else outcome.verdict.device
    view, axes = levels_of(outcome, fit), axes or new_axes(10, 5.4)
    drawn = fit.capacity < _FAR_ABOVE * fit.point.bytes or not fit.point.bytes
    top = max(fit.point.bytes, fit.capacity * drawn)
    unit, size = byte_unit(top)
    if view.layers:
        layers = [np.append(layer, layer[-1]) / size for layer in view.layers.values()]
        colours = [CATEGORIES[category] for category in view.layers]
        axes.stackplot(np.append(view.places, 1), layers, colors=colours, step="post", linewidth=0)
    axes.set(xlim=(0, 1), ylim=(0, top * 1.18 / size))
    capacity = _draw_capacity(axes, fit, size, drawn)
    _draw_marks(axes, view, size)
    for stretch in view.stretches[1:]:
        axes.axvline(stretch.left, color=MUTED, linewidth=0.6, linestyle=":")
    axes.set_xticks(
        [(s.left + s.right) / 2 for s in view.stretches], [s.caption for s in view.stretches]
    )
    axes.grid(axis="y", color=FAINT)
    dress(
        axes,
        sentences.capitalized(sentences.peak_sentence(fit)),
        f"{sentences.short_job(outcome)}; each part of the run has its own time scale",
        y=f"{fit.space} memory ({unit})",
    )
    axes.tick_params(axis="x", length=0)
    legend_below(
        axes, [Patch(color=CATEGORIES[c], label=c.value) for c in view.layers] + capacity, 5
    )
    return axes


def _draw_capacity(axes: Axes, fit: Fit, size: int, drawn: bool) -> list[Artist]:
    text = f"capacity {format_bytes(fit.capacity)}"
    if not drawn:
        return [Patch(color="none", label=f"{text}, far above")]
    height = fit.capacity / size
    line = axes.axhline(height, color=VERMILION, linewidth=1.4, label=text)
    if not fit.reserve:
        return [line]
    text, floor = f"runtime's reserve {format_bytes(fit.reserve)}", height - fit.reserve / size
    return [line, axes.axhspan(floor, height, color=VERMILION, alpha=0.18, lw=0, label=text)]


def _draw_marks(axes: Axes, view: Levels, size: int) -> None:
    for mark in view.marks:
        axes.plot(mark.place, mark.bytes / size, "o", color=INK, markersize=4, clip_on=False)
        # The steady peak's text runs left and the later ones' right, so that they do not meet.
        to_left = mark.name == "steady peak" or mark.place > 0.85
        axes.annotate(
            f"{mark.name}\n{format_bytes(mark.bytes)}",
            (mark.place, mark.bytes / size),
            (-5 if to_left else 5, 4),
            textcoords="offset points",
            ha="right" if to_left else "left",
            color=INK,
            size=SMALL,
            bbox={"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1},
        )
