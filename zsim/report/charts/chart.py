"""What a chart is made of. All text is plain: each renderer escapes it in its own way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zsim.report.console import TextTable

Values = Sequence[float] | NDArray[Any]
Marker = Literal["circle", "square", "triangle", "diamond", "cross", "star", "ring"]
MARKERS: tuple[Marker, ...] = ("circle", "square", "triangle", "diamond", "star", "cross")
Dash = Literal["solid", "dash", "dot", "dashdot"]
DASHES: tuple[Dash, ...] = ("solid", "dash", "dot", "dashdot")
_MOST_BINS = 256
_MOST_TICKS = 8


@dataclass(frozen=True)
class Axis:
    """This describes one axis of a chart."""

    title: str = ""
    limits: tuple[float, float] | None = None
    """The left or bottom limit comes first; None fits the axis to the marks."""
    ticks: Sequence[tuple[float, str]] | None = None
    """Each tick has a position and a text; None gives round numbers."""
    log: bool = False
    grid: bool = True


@dataclass(frozen=True)
class Mark:
    """A mark is anything that a chart draws in one colour."""

    name: str
    """Marks of one name share an entry in the legend, and an empty name gets none."""
    colour: str
    tips: Sequence[str] = field(default=(), kw_only=True)
    """The page shows one of these tooltips for each box or point."""


@dataclass(frozen=True)
class Boxes(Mark):
    """These rectangles draw spans, bars and bands. A single number holds for all of them."""

    left: Values | float
    right: Values | float
    low: Values | float
    high: Values | float
    hatched: bool = False

    def edges(self) -> tuple[NDArray[np.float64], ...]:
        """Return the left, right, low and high edges, each with an entry for every box."""
        sides = (self.left, self.right, self.low, self.high)
        return tuple(np.broadcast_arrays(*(np.array(side, float, ndmin=1) for side in sides)))


@dataclass(frozen=True)
class Labels(Mark):
    """These texts go over boxes of this colour, where they fit between `left` and `right`."""

    left: Values
    right: Values
    y: Values
    texts: Sequence[str]


@dataclass(frozen=True)
class StackedArea(Mark):
    """This area lies on top of the earlier ones. Each height holds until the next `x`."""

    x: Values
    heights: Values


@dataclass(frozen=True)
class Line(Mark):
    """This line joins its points in order. A NaN breaks it."""

    x: Values
    y: Values
    steps: bool = False
    """If true, each `y` holds until the next `x`."""
    dashed: bool = False
    width: float = 1.5


@dataclass(frozen=True)
class Dots(Mark):
    """These points are drawn with a marker, and are not joined."""

    x: Values
    y: Values
    marker: Marker = "circle"


@dataclass(frozen=True)
class Curve(Mark):
    """This line has a marker on each of its points. A NaN breaks it."""

    x: Values
    y: Values
    marker: Marker | None = "circle"
    dash: Dash | None = "solid"
    """None leaves the markers unjoined."""
    size: float = 5
    """The markers are this many points wide."""
    hollow: bool = False


class Note(NamedTuple):
    """This text stands above a point, and runs towards the middle of the chart."""

    text: str
    x: float
    y: float


class Heading(NamedTuple):
    """This text stands on the height `y` at the left edge, however the chart is zoomed."""

    text: str
    y: float
    strong: bool = False


@dataclass(frozen=True)
class Chart:
    """A chart is plain data, which matplotlib and Plotly both draw."""

    title: str
    subtitle: str
    x: Axis
    y: Axis
    marks: Sequence[Mark]
    """Later marks are drawn over earlier ones."""
    table: TextTable
    """This gives the same figures to readers who cannot see or point at the chart."""
    height: float = 3.2
    """The plotting area is this many inches high."""
    notes: Sequence[Note] = ()
    headings: Sequence[Heading] = ()
    views: Sequence[tuple[str, float, float]] = ()
    """The page offers to zoom to these named ranges of the x axis."""
    is_empty: bool = False
    """If true, it has nothing to show, and is drawn only when asked for by name."""

    @property
    def legend(self) -> list[Mark]:
        """Return the first mark of each name."""
        first: dict[str, Mark] = {}
        for mark in self.marks:
            if mark.name:
                first.setdefault(mark.name, mark)
        return list(first.values())

    def runs_left(self, note: Note) -> bool:
        """Return whether a note is in the right half, so that its text must run left."""
        if self.x.limits is None:
            return False
        left, right = self.x.limits
        return bool(note.x > (np.sqrt(left * right) if self.x.log else (left + right) / 2))


def time_unit(seconds: float) -> tuple[str, float]:
    """Return the unit in which this duration reads best, and how many of it make a second."""
    if seconds >= 2:
        return "s", 1.0
    return ("ms", 1e3) if seconds >= 2e-3 else ("us", 1e6)


def rank_axis(ranks: int) -> Axis:
    """Return an axis of ranks, with ticks at multiples of a power of two."""
    gap = 2 ** max(0, math.ceil(math.log2(ranks / _MOST_TICKS)))
    if ranks > 1000:
        gap *= 2
    ticks = [(rank, f"{rank:,}") for rank in range(0, ranks, gap)]
    return Axis("rank", (-0.5 - ranks / 200, ranks - 0.5), ticks, grid=False)


class RankBins(NamedTuple):
    """This holds the highest value in each run of ranks, for as many bars as a chart can show."""

    firsts: NDArray[np.int64]
    lasts: NDArray[np.int64]
    highest: NDArray[np.float64]

    @classmethod
    def of(cls, values: NDArray[Any], most: int = _MOST_BINS) -> "RankBins":
        """Put a value for each rank into at most `most` bins."""
        firsts = np.arange(0, len(values), math.ceil(len(values) / most))
        lasts = np.append(firsts[1:], len(values)) - 1
        return cls(firsts, lasts, np.maximum.reduceat(values.astype(np.float64), firsts))

    @property
    def names(self) -> list[str]:
        """Return the ranks of each bin, as text."""
        return [
            f"rank {first}" if first == last else f"ranks {first}-{last}"
            for first, last in zip(self.firsts, self.lasts, strict=True)
        ]

    @property
    def remark(self) -> str:
        """Return the end of a subtitle, which says so if a bin holds several ranks."""
        size = self.lasts[0] + 1
        return f"; a column shows the highest of {size:,} ranks" if size > 1 else ""
