"""Sets of moments, as arrays with a row `(start, end)` per interval, in order and apart."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zsim.report.views.lanes import TOUCHING

Intervals = NDArray[np.float64]


def covered(spans: pd.DataFrame) -> Intervals:
    """The moments in any of `spans`."""
    if spans.empty:
        return np.empty((0, 2))
    ordered = spans.sort_values("start")
    starts, ends = ordered["start"].to_numpy(), ordered["end"].cummax().to_numpy()
    apart = starts[1:] > ends[:-1] + TOUCHING
    return np.column_stack([starts[np.r_[True, apart]], ends[np.r_[apart, True]]])


def without(kept: Intervals, removed: Intervals) -> Intervals:
    edges = np.unique(np.r_[kept.ravel(), removed.ravel()])
    pieces = np.column_stack([edges[:-1], edges[1:]])
    middles = pieces.mean(axis=1)
    inside = _holds(kept, middles) & ~_holds(removed, middles)
    return pieces[inside & (np.diff(edges) > TOUCHING)]


def _holds(intervals: Intervals, moments: NDArray[np.float64]) -> NDArray[np.bool_]:
    """A moment is inside if an odd number of edges come before it."""
    return np.asarray(np.searchsorted(intervals.ravel(), moments) % 2 == 1)
