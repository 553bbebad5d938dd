"""Packs samples into rows as TRL does: best fit, longest first, a thousand samples at a time.

Other tools' packing is taken to be the same.
"""

from bisect import bisect_left, insort

import numpy as np

from zsim.io.errors import ScenarioError
from zsim.mesh import Counts
from zsim.scenario.data import MOST_SAMPLES

_WINDOW = 1000
_MOST_WINDOWS = 24


def packed_rows(lengths: Counts, limit: int) -> Counts:
    """Return the tokens in each packed row. No sample may be longer than `limit`.

    Of many windows only an evenly spaced few are packed, and their rows stand for the others'.
    """
    windows = -(-len(lengths) // _WINDOW)
    starts = np.unique(np.arange(_MOST_WINDOWS) * windows // _MOST_WINDOWS) * _WINDOW
    rows = np.concatenate([_best_fit(lengths[start : start + _WINDOW], limit) for start in starts])
    return np.resize(rows, round(len(rows) * (lengths.sum() / rows.sum())))


def streamed_rows(lengths: Counts, limit: int) -> Counts:
    """Return the tokens in each row of one stream of all samples, as pre-training cuts it."""
    whole, rest = divmod(int(lengths.sum()), limit)
    if whole > MOST_SAMPLES:
        raise ScenarioError(f"they fill more than {MOST_SAMPLES:,} rows", "data.lengths")
    return np.repeat([limit, rest], [whole, rest > 0])


def _best_fit(lengths: Counts, limit: int) -> Counts:
    rooms: list[int] = []
    for length in sorted(lengths.tolist(), reverse=True):
        place = bisect_left(rooms, length)
        insort(rooms, (rooms.pop(place) if place < len(rooms) else limit) - length)
    return limit - np.array(rooms, np.int64)
