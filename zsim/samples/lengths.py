"""The lengths of a job's samples, from their file or from their log-normal distribution."""

import math
from pathlib import Path
from statistics import NormalDist

import numpy as np

from zsim.io.errors import ScenarioError
from zsim.mesh import Counts
from zsim.samples.length_file import LONGEST, read_lengths
from zsim.scenario.data import Lengths

USUAL_SAMPLES = 10_000
"""A distribution stands for so many samples, unless their number is stated."""
_USUAL_SIGMA = 0.6
_DEVIATIONS = np.linspace(-7, 7, 2801)
_BELOW = np.array([NormalDist().cdf(z) for z in _DEVIATIONS])
_DENSITY = np.exp(-(_DEVIATIONS**2) / 2)


def sample_lengths(
    lengths: Lengths, folder: Path, limit: int, count: int | None = None, key: str = "data.lengths"
) -> Counts:
    """Return the tokens of `count` samples, cut at `lengths.max` but not at `limit`.

    A file is repeated or thinned to that count. A distribution gives its evenly spaced quantiles,
    so its figures have no noise. Both come in a fixed order. `key` is where `lengths` was stated.
    """
    if lengths.file:
        values = read_lengths(_found(lengths.file, folder), lengths.column)
        if count and count < len(values):
            values = values[np.arange(count) * len(values) // count]
        values = np.resize(values, count or len(values))
    else:
        values = _log_normal(lengths, min(limit, lengths.max or limit), count or USUAL_SAMPLES, key)
    return np.minimum(values, lengths.max) if lengths.max else values


def _found(name: str, folder: Path) -> Path:
    """Return the file beside the scenario, or else in the working folder, where flags are typed."""
    path = Path(name).expanduser() if name.startswith("~/") else Path(name)
    try:
        return path if not (folder / path).exists() and path.exists() else folder / path
    except OSError:  # Reading it will say why.
        return folder / path


def _log_normal(lengths: Lengths, cut: int, count: int, key: str) -> Counts:
    if lengths.mean and lengths.mean > cut:
        message = f"this is the mean after the cut, so it cannot exceed the limit of {cut:,}"
        raise ScenarioError(message, f"{key}.mean")
    if lengths.mean == cut:
        return np.full(count, cut)
    median, sigma = lengths.median or _median_for(lengths.mean or 1, cut), _USUAL_SIGMA
    if lengths.p90:
        sigma = math.log(lengths.p90 / median) / NormalDist().inv_cdf(0.9)
    drawn = np.interp(np.linspace(0.5 / count, 1 - 0.5 / count, count), _BELOW, sigma * _DEVIATIONS)
    np.multiply(np.exp(drawn, out=drawn), median, out=drawn)  # In place, for a million samples.
    values = np.rint(drawn, out=drawn).clip(1, LONGEST, out=drawn).astype(np.int64)
    np.random.default_rng(0).shuffle(values)
    return values


def _median_for(mean: float, cut: int) -> float:
    """Return the median of the usual log-normal that has this mean once it is cut."""
    low, high, spread = mean / 2, 100.0 * cut, np.exp(_USUAL_SIGMA * _DEVIATIONS)
    while high > low * (1 + 1e-6):
        middle = math.sqrt(low * high)
        is_short = np.average(np.minimum(middle * spread, cut), weights=_DENSITY) < mean
        low, high = (middle, high) if is_short else (low, middle)
    return high
