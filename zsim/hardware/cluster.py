"""The machines that a job runs on, and the groups of ranks that talk to each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zsim.hardware.devices import Device, Link
from zsim.hardware.storage import Storage

Counts = NDArray[np.int64]
"""A whole number per rank."""
Durations = NDArray[np.floating[Any]]
"""Seconds per rank."""


class RankGroup(NamedTuple):
    """Tiles the ranks into groups of `size`, whose members are `stride` apart."""

    size: int
    stride: int = 1

    def tile_of(self, ranks: Counts) -> Counts:
        """For each rank, the number of the group it is in."""
        return ranks // (self.size * self.stride) * self.stride + ranks % self.stride


@dataclass(frozen=True)
class Cluster:
    device: Device
    ranks: int
    ranks_per_node: int
    intra_node: Link
    inter_node: Link
    """The whole node's network."""
    host_memory: int
    host_bandwidth: float
    """Of a node's host memory, which bounds an update on the CPU."""
    storage: Storage
    stragglers: Mapping[int, float] = field(default_factory=dict)
    jitter: float = 0.0
    seed: int = 0

    @property
    def nodes(self) -> int:
        return -(-self.ranks // self.ranks_per_node)

    @property
    def node_of_rank(self) -> Counts:
        return np.arange(self.ranks) // self.ranks_per_node

    @property
    def world(self) -> RankGroup:
        return RankGroup(self.ranks)
