"""The file system that all ranks share."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Storage:
    bandwidth: float = 10e9
    """Bytes per second, over all ranks together."""
    rank_bandwidth: float = 2e9
    """Bytes per second that one process reaches."""

    def seconds(self, sizes: NDArray[np.int64]) -> NDArray[np.float64]:
        """When each rank finishes, if all start together and the busy ones share equally."""
        order = np.argsort(sizes)
        busy = np.arange(len(sizes), 0, -1)
        rate = np.minimum(self.rank_bandwidth, self.bandwidth / busy)
        finish = np.empty(len(sizes))
        finish[order] = np.cumsum(np.diff(sizes[order], prepend=0) / rate)
        return finish
