"""Fits named constants to measurements, and judges a fit by what it never saw."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

NOISE = 0.05
"""Errors beyond this count linearly, so that an odd row cannot pull a constant far."""

Constants = dict[str, dict[str, float]]
"""These are keyed by owner, then by name, like the files in zsim/hardware/data."""
Key = tuple[str, str]
Values = dict[Key, float]


class Prior(NamedTuple):
    """A constant stays at `value` if no measurement moves it, and always within its bounds."""

    value: float
    highest: float = np.inf
    lowest: float = 0.0


def by_owner(values: Values) -> Constants:
    """Return the values nested by owner, then by name."""
    constants: Constants = {}
    for (owner, name), value in values.items():
        constants.setdefault(owner, {})[name] = value
    return constants


def rounded(constants: Constants) -> Constants:
    """Return the constants to four significant digits."""
    return {
        owner: {name: float(f"{value:.4g}") for name, value in own.items()}
        for owner, own in constants.items()
    }


def solve(priors: dict[Key, Prior], errors: Callable[[Values], np.ndarray], pull: float) -> Values:
    """Return the constants that make `errors` small. A prior weighs `pull`, and a row 1."""
    start, highest, lowest = np.log(np.maximum(list(priors.values()), 1e-30)).T

    def values(x: np.ndarray) -> Values:
        return dict(zip(priors, np.exp(start + x).tolist(), strict=True))

    found = least_squares(
        lambda x: np.r_[errors(values(x)), pull * x],
        np.zeros(len(start)),
        bounds=(lowest - start, highest - start),
        loss="soft_l1",
        f_scale=NOISE,
        ftol=1e-4,
        max_nfev=40,
    )
    return values(found.x)


def series_weights(rows: pd.DataFrame, series: list[str]) -> np.ndarray:
    """Return weights under which n rows of a series, which err alike, count as the root of n."""
    return rows.groupby(series).source.transform("size").to_numpy() ** -0.25


def left_out(
    rows: pd.DataFrame,
    column: str,
    fit: Callable[[pd.DataFrame], Constants],
    errors: Callable[[pd.DataFrame, Constants], np.ndarray],
) -> pd.Series:
    """Return each row's error under a fit without any row that has its value in `column`."""
    parts = [
        pd.Series(errors(own, fit(rows[rows[column] != value])), own.index)
        for value, own in rows.groupby(column)
    ]
    return pd.concat(parts)


def spread(errors: Iterable[float]) -> tuple[str, str]:
    """Return the median and the 90th percentile of the errors' sizes."""
    sizes = np.abs(list(errors))
    return f"{np.median(sizes):.1%}", f"{np.quantile(sizes, 0.9):.1%}"
