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
    slow_nodes: Mapping[int, float] = field(default_factory=dict)
    """Bytes take so many times as long to enter or leave each of these nodes."""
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

    @cached_property
    def network_slowness(self) -> NDArray[np.float64]:
        """Return for each rank how many times as long its node's network takes."""
        by_node = np.ones(self.nodes)
        by_node[list(self.slow_nodes)] = list(self.slow_nodes.values())
        return by_node[self.node_of_rank]

    def slowest_nodes(self, group: RankGroup) -> Counts:
        """Return for each rank the slowest slow node whose network its group crosses, or -1."""
        if group not in self._slowest_nodes:
            # The last group may be short of members.
            tiles = np.minimum(group.tiles(self.ranks), self.ranks - 1)
            slowest = tiles[np.arange(len(tiles)), self.network_slowness[tiles].argmax(axis=1)]
            crosses = np.ptp(tiles // self.ranks_per_domain, axis=1) > 0
            is_slowed = crosses & (self.network_slowness[slowest] > 1)
            nodes = np.where(is_slowed, slowest // self.ranks_per_node, -1)
            self._slowest_nodes[group] = nodes[group.tile_of(np.arange(self.ranks))]
        return self._slowest_nodes[group]

    def slowness_of(self, group: RankGroup, rank: int) -> float:
        """Return how many times as long the network takes for the group that `rank` is in."""
        if not self.slow_nodes:
            return 1.0
        return self.slow_nodes.get(int(self.slowest_nodes(group)[rank]), 1.0)

    @cached_property
    def _slowest_nodes(self) -> dict[RankGroup, Counts]:
        return {}

    @property
    def world(self) -> RankGroup:
        """Return the group of all ranks."""
        return RankGroup(self.ranks, axis="data" if self.mesh.size("data") == self.ranks else "all")
