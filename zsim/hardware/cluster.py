"""The machines that a job runs on, and the mesh that its ranks stand on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zsim.hardware.devices import Device, Fabric, Link
from zsim.hardware.storage import Storage
from zsim.mesh import Counts, Footprint, Mesh, ParallelDims, RankGroup, footprint

__all__ = ["Cluster", "Counts", "Durations", "RankGroup"]

Durations = NDArray[np.floating[Any]]
"""Seconds per rank."""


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
    fabric: Fabric = Fabric()  # noqa: RUF009 - a named tuple is immutable
    host_reserve: int = 0
    """Of each node's host memory, what the job's tensors cannot have."""
    dims: ParallelDims = ParallelDims()  # noqa: RUF009 - a named tuple is immutable

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(self.ranks, self.dims)

    @property
    def nodes(self) -> int:
        return -(-self.ranks // self.ranks_per_node)

    @property
    def ranks_per_domain(self) -> int:
        """Those that `intra_node` joins: a node, or a larger NVLink domain."""
        return max(self.ranks_per_node, self.fabric.nvlink_domain)

    @property
    def node_of_rank(self) -> Counts:
        return np.arange(self.ranks) // self.ranks_per_node

    @property
    def world(self) -> RankGroup:
        return RankGroup(self.ranks, axis="data" if self.mesh.size("data") == self.ranks else "all")

    def footprint(self, group: RankGroup) -> Footprint:
        return footprint(group, self.ranks, self.ranks_per_node)
