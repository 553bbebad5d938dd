"""What all plots share: colours, the frame, labels and saving. It changes no matplotlib setting."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from zsim.errors import ScenarioError, suggestion
from zsim.files import replacing
from zsim.report.console import printable

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, VERMILION = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PURPLE, YELLOW = "#56B4E9", "#CC79A7", "#F0E442"
PALETTE = (BLUE, ORANGE, GREEN, VERMILION, SKY, PURPLE, YELLOW)
INK, MUTED, GREY, FAINT = "#1F2328", "#59636E", "#A8B0B9", "#E6E9ED"
VERDICT_COLOURS = {"fits": BLUE, "tight": ORANGE, "unknown": GREY, "out-of-memory": VERMILION}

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
