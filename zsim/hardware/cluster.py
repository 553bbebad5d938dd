"""The machines that a job runs on, and the mesh that its ranks stand on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zsim.hardware.devices import Device, Fabric, Link, Storage
from zsim.mesh import Counts, Mesh, ParallelDims, RankGroup

Durations = NDArray[np.floating[Any]]
"""This holds seconds per rank."""


@dataclass(frozen=True)
class Cluster:
    """A cluster is the job's devices, their links, hosts and storage, and the ranks' mesh."""

    device: Device
    ranks: int
    ranks_per_node: int
    intra_node: Link
    inter_node: Link
    """Its bandwidth is that of all a node's NICs together."""
    host_memory: int
    host_bandwidth: float
    """This is the bandwidth of a node's host memory, which bounds an update on the CPU."""
    storage: Storage
    stragglers: Mapping[int, float] = field(default_factory=dict)
    jitter: float = 0.0
    seed: int = 0
    fabric: Fabric = Fabric()  # noqa: RUF009 - a named tuple is immutable
    host_reserve: int = 0
    """The job's tensors cannot have this much of each node's host memory."""
    dims: ParallelDims = ParallelDims()  # noqa: RUF009 - a named tuple is immutable

    @cached_property
    def mesh(self) -> Mesh:
        """Return the ranks laid out by `dims`."""
        return Mesh(self.ranks, self.dims)

    @property
    def nodes(self) -> int:
        """Return the number of nodes, counting one that is partly used."""
        return -(-self.ranks // self.ranks_per_node)

    @property
    def ranks_per_domain(self) -> int:
        """Return how many ranks `intra_node` joins: a node's, or a larger NVLink domain's."""
        return max(self.ranks_per_node, self.fabric.nvlink_domain)

    @property
    def node_of_rank(self) -> Counts:
        """Return each rank's node."""
        return np.arange(self.ranks) // self.ranks_per_node

    @property
    def world(self) -> RankGroup:
        """Return the group of all ranks."""
        return RankGroup(self.ranks, axis="data" if self.mesh.size("data") == self.ranks else "all")
