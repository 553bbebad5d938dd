"""What a chart is made of. All text is plain: each renderer escapes it in its own way."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = Sequence[float] | NDArray[Any]
Marker = Literal["circle", "square", "triangle", "diamond", "cross", "star", "ring"]
MARKERS: tuple[Marker, ...] = ("circle", "square", "triangle", "diamond", "star", "cross")


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Axis:
    title: str = ""
    limits: tuple[float, float] | None = None
    """From the left or the bottom; None fits the marks."""
    ticks: Sequence[tuple[float, str]] | None = None
    """Places and their text; None is round numbers."""
    log: bool = False
    grid: bool = True


@dataclass(frozen=True)
class Mark:
    name: str
    """In the legend, where marks of one name share an entry. Empty keeps it out."""
    colour: str
    tips: Sequence[str] = field(default=(), kw_only=True)
    """What the page says of each box or point under the pointer."""


@dataclass(frozen=True)
class Boxes(Mark):
    """Rectangles: spans, bars and bands. A single number holds for all of them."""

    left: Numbers | float
    right: Numbers | float
    low: Numbers | float
    high: Numbers | float
    hatched: bool = False

    def edges(self) -> tuple[NDArray[np.float64], ...]:
        """Left, right, low and high, each with an entry per box."""
        sides = (self.left, self.right, self.low, self.high)
        return tuple(np.broadcast_arrays(*(np.array(side, float, ndmin=1) for side in sides)))


@dataclass(frozen=True)
class Labels(Mark):
    """Text to write over boxes of this colour, where it fits between `left` and `right`."""

    left: Numbers
    right: Numbers
    y: Numbers
    texts: Sequence[str]


@dataclass(frozen=True)
class Layer(Mark):
    """An area stacked on the layers before it. Each height holds until the next `x`."""

    x: Numbers
    heights: Numbers


@dataclass(frozen=True)
class Line(Mark):
    x: Numbers
    y: Numbers
    """A NaN breaks the line."""
    steps: bool = False
    """Each `y` holds until the next `x`."""
    dashed: bool = False
    width: float = 1.5


@dataclass(frozen=True)
class Dots(Mark):
    x: Numbers
    y: Numbers
    marker: Marker = "circle"


class Note(NamedTuple):
    """Text above a point, running towards the middle of the chart."""

    text: str
    x: float
    y: float


class Heading(NamedTuple):
    """Text that stands on the height `y` at the left edge, however the chart is zoomed."""

    text: str
    y: float
    strong: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    subtitle: str
    x: Axis
    y: Axis
    marks: Sequence[Mark]
    """Later ones are drawn over earlier ones."""
    table: Table
    """The same figures, for readers who cannot see or point at the chart."""
    height: float = 3.2
    """Inches of the plotting area."""
    notes: Sequence[Note] = ()
    headings: Sequence[Heading] = ()
    views: Sequence[tuple[str, float, float]] = ()
    """Named stretches of the x axis, which the page offers to zoom to."""

    @property
    def legend(self) -> list[Mark]:
        """The first mark of each name."""
        first: dict[str, Mark] = {}
        for mark in self.marks:
            if mark.name:
                first.setdefault(mark.name, mark)
        return list(first.values())

    def runs_left(self, note: Note) -> bool:
        if self.x.limits is None:
            return False
        left, right = self.x.limits
        return bool(note.x > (np.sqrt(left * right) if self.x.log else (left + right) / 2))
