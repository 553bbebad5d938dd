"""What all plots share: the frame, labels and saving. It changes no matplotlib setting."""

import io
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from textwrap import wrap

from matplotlib import rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.transforms import ScaledTranslation

from zsim.io.errors import ScenarioError, suggestion
from zsim.report.console import printable
from zsim.report.views.colours import GREY, INK, MUTED

SMALL = 9
"""Points, for ticks, legends and notes."""
_MARGIN = 0.9
"""Inches of a panel that its y axis takes."""
IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


def new_figure(width: float = 10, height: float = 5) -> Figure:
    """In inches. It needs no display, and pyplot never learns of it."""
    return Figure(figsize=(width, height), layout="constrained", facecolor="white")


def label(text: str, longest: int = 200) -> str:
    """A user's text as matplotlib will show it: `$` starts no formula, and it stays on one line.

    A character that no font of `font.family` has is spelt out, as Python would escape it.
    """
    known = _characters_in(tuple(rcParams["font.family"]))
    plain = printable(text).replace("\n", " ")
    plain = "".join(c if ord(c) in known else ascii(c)[1:-1] for c in plain)
    if len(plain) > longest:
        kept = (longest - 1) // 2
        plain = f"{plain[:kept]}…{plain[-kept:]}"
    return plain.replace("$", r"\$")


@cache
def _characters_in(families: tuple[str, ...]) -> frozenset[int]:
    fonts = (get_font(findfont(FontProperties(family=[family]))) for family in families)
    return frozenset(code for font in fonts for code in font.get_charmap())


def dress(
    axes: Axes,
    title: str = "",
    subtitle: str = "",
    x: str = "",
    y: str = "",
    inches: float = 10,
    lines: int = 0,
) -> None:
    """Give an Axes the house frame, its axis labels, and headings that wrap within `inches`.

    The subtitle gets room for at least `lines`, so that neighbours' titles stand level.
    """
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(which="both", color=GREY, labelcolor=INK, labelsize=SMALL)
    axes.set_axisbelow(True)
    axes.set_xlabel(label(x), color=MUTED, fontsize=SMALL + 1)
    axes.set_ylabel(label(y), color=MUTED, fontsize=SMALL + 1)
    above = wrap(label(title), int((inches - _MARGIN) * 10))
    below = subtitle_lines(subtitle, inches)
    below += [""] * (lines - len(below))
    room = 10 + 12.5 * len(below)
    axes.set_title("\n".join(above), loc="left", color=INK, size=12, weight="bold", pad=room)
    axes.annotate(
        "\n".join(below),
        (0, 1),
        (0, 6),
        xycoords="axes fraction",
        textcoords="offset points",
        va="bottom",
        color=MUTED,
        size=SMALL,
        in_layout=False,
    )


def subtitle_lines(subtitle: str, inches: float) -> list[str]:
    return wrap(label(subtitle, 500), int((inches - _MARGIN) * 14))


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


def image_bytes(drawing: Axes | Figure, suffix: str) -> bytes:
    """The whole figure in the format that the suffix names."""
    figure = drawing.figure
    if not isinstance(figure, Figure):
        figure = figure.figure
    undated = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}.get(suffix)
    figure.savefig(image := io.BytesIO(), format=suffix[1:], dpi=150, metadata=undated)
    return image.getvalue()
