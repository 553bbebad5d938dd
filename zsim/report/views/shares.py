"""Each rank's load under a strategy, in as many columns as a picture can show."""

import numpy as np
from numpy.typing import NDArray

from zsim.study.partitions import Candidate

_COLUMNS = 512


def share_columns(
    candidate: Candidate, ranks: int, update: bool = False
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The first rank of each column, and the highest load in it: bytes, or seconds of update."""
    loads = candidate.loads.update_seconds if update else candidate.loads.state_bytes
    firsts = np.arange(0, ranks, -(-ranks // _COLUMNS))
    every = np.resize(0.0 if loads is None else loads, ranks).astype(np.float64)
    return firsts, np.maximum.reduceat(every, firsts)
