"""What all plots share: the frame, labels and saving. It changes no matplotlib setting."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from zsim.errors import ScenarioError, suggestion
from zsim.files import replacing
from zsim.report.console import printable
from zsim.report.views.colours import GREY, INK, MUTED

SMALL = 9
"""Points, for ticks, legends and notes."""
IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


def new_figure(width: float = 10, height: float = 5) -> Figure:
    """In inches. It needs no display, and pyplot never learns of it."""
    return Figure(figsize=(width, height), layout="constrained", facecolor="white")


def new_axes(width: float = 10, height: float = 5) -> Axes:
    return new_figure(width, height).add_subplot()


def label(text: str, longest: int = 200) -> str:
    """A user's text as matplotlib will show it: `$` starts no formula, and it stays on one line."""
    plain = printable(text).replace("\n", " ")
    if len(plain) > longest:
        kept = (longest - 1) // 2
        plain = f"{plain[:kept]}…{plain[-kept:]}"
    return plain.replace("$", r"\$")


def dress(axes: Axes, title: str = "", subtitle: str = "", x: str = "", y: str = "") -> None:
    """Give an Axes the house frame, its headings and its axis labels. All text goes via `label`."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(which="both", color=GREY, labelcolor=INK, labelsize=SMALL)
    axes.set_axisbelow(True)
    axes.set_xlabel(label(x), color=MUTED, fontsize=SMALL + 1)
    axes.set_ylabel(label(y), color=MUTED, fontsize=SMALL + 1)
    axes.set_title(
        label(title, 110), loc="left", color=INK, size=12, weight="bold", pad=24 if subtitle else 8
    )
    if subtitle:
        axes.annotate(
            label(subtitle, 150),
            (0, 1),
            (0, 8),
            xycoords="axes fraction",
            textcoords="offset points",
            color=MUTED,
            size=SMALL,
        )


def legend_below(axes: Axes, handles: Sequence[Artist], columns: int = 6) -> None:
    """Under the axis label, at a fixed distance whatever the figure's height."""
    offset = ScaledTranslation(0, -0.55, axes.figure.dpi_scale_trans)
    axes.legend(
        handles=handles,
        loc="upper left",
        bbox_to_anchor=(0, 0),
        bbox_transform=axes.transAxes + offset,
        ncols=columns,
        frameon=False,
        fontsize=SMALL,
        borderaxespad=0,
    )


def image_suffix(path: Path) -> str:
    """Call it before the work, to refuse a format early."""
    if (suffix := path.suffix.lower()) not in IMAGE_SUFFIXES:
        message = f"unknown image format {suffix!r}; {suggestion(suffix, IMAGE_SUFFIXES)}"
        raise ScenarioError(message, file=str(path))
    return suffix


def save(drawing: Axes | Figure, path: Path) -> Path:
    """Write the whole figure in the format that the suffix names."""
    suffix = image_suffix(path)
    figure = drawing.figure
    if not isinstance(figure, Figure):
        figure = figure.figure
    undated = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}.get(suffix)
    with replacing(path) as draft:
        figure.savefig(draft, format=suffix[1:], dpi=150, metadata=undated)
    return path
