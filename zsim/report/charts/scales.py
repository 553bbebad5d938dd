"""Axes that several charts share."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zsim.report.charts.chart import Axis, Boxes

_COLUMNS = 256
_SEPARATE_BARS = 64
_MOST_TICKS = 8


def time_unit(seconds: float) -> tuple[str, float]:
    """The unit in which a stretch this long reads best, and how many make a second."""
    if seconds >= 2:
        return "s", 1.0
    return ("ms", 1e3) if seconds >= 2e-3 else ("us", 1e6)


def rank_axis(ranks: int) -> Axis:
    gap = 2 ** max(0, math.ceil(math.log2(ranks / _MOST_TICKS)))
    if ranks > 1000:
        gap *= 2
    ticks = [(rank, f"{rank:,}") for rank in range(0, ranks, gap)]
    return Axis("rank", (-0.5 - ranks / 200, ranks - 0.5), ticks, grid=False)


class Columns(NamedTuple):
    """A value per rank, in as many columns as a picture can show."""

    firsts: NDArray[np.int64]
    lasts: NDArray[np.int64]
    highest: NDArray[np.float64]

    @classmethod
    def of(cls, values: NDArray[Any], most: int = _COLUMNS) -> "Columns":
        firsts = np.arange(0, len(values), math.ceil(len(values) / most))
        lasts = np.append(firsts[1:], len(values)) - 1
        return cls(firsts, lasts, np.maximum.reduceat(values.astype(np.float64), firsts))

    @property
    def names(self) -> list[str]:
        return [
            f"rank {first}" if first == last else f"ranks {first}-{last}"
            for first, last in zip(self.firsts, self.lasts, strict=True)
        ]

    @property
    def remark(self) -> str:
        """To end a subtitle with."""
        size = self.lasts[0] + 1
        return f"; a column shows the highest of {size:,} ranks" if size > 1 else ""

    def bars(self, name: str, colour: str, floor: float, scale: float, tips: list[str]) -> Boxes:
        half = 0.42 if len(self.firsts) <= _SEPARATE_BARS else 0.5
        left, right = self.firsts - half, self.lasts + half
        return Boxes(name, colour, left, right, floor, floor + self.highest * scale, tips=tips)
