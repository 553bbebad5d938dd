"""A value per rank, in as many columns as a picture can show."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_COLUMNS = 512


def highest_per_column(values: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The first rank of each column, and the highest value in it."""
    firsts = np.arange(0, len(values), -(-len(values) // _COLUMNS))
    return firsts, np.maximum.reduceat(values.astype(np.float64), firsts)
