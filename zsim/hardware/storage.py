"""The file system that all ranks share."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Storage:
    """All ranks share this file system. Its rates are bytes per second, in all and per process."""
    bandwidth: float = 10e9
    rank_bandwidth: float = 2e9

    def seconds(self, sizes: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return when each rank finishes, if all start together and the busy ones share equally."""
        order = np.argsort(sizes)
        busy = np.arange(len(sizes), 0, -1)
        rate = np.minimum(self.rank_bandwidth, self.bandwidth / busy)
        finish = np.empty(len(sizes))
        finish[order] = np.cumsum(np.diff(sizes[order], prepend=0) / rate)
        return finish
