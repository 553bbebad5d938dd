"""What one collective costs when it has the links to itself."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from zsim.hardware.cluster import Cluster, RankGroup
from zsim.hardware.devices import Link

OPS = ("all_reduce", "reduce_scatter", "all_gather", "broadcast", "reduce", "all_to_all")


class Cost(NamedTuple):
    latency: float
    """Seconds that no bandwidth would shorten."""
    transfer: float
    """Seconds on `link`, which stretch when another collective shares it."""
    link: str
    """The slowest link: `intra_node` or `inter_node`."""

    @property
    def seconds(self) -> float:
        return self.latency + self.transfer


class _Shape(NamedTuple):
    """How a group lies on the nodes."""

    ranks: int
    local: int
    """Its ranks on one node."""
    nodes: int
    sharing: int
    """Groups that use one node's network at once."""


class _Algorithm(NamedTuple):
    """Hops in a row, and multiples of the buffer that cross one rank's link and one node's."""

    hops_inside: int
    hops_between: int
    inside: float
    between: float


def collective_cost(cluster: Cluster, op: str, size: int, group: RankGroup) -> Cost:
    """The cost of `op` on a full buffer of `size` bytes, run by every tile of `group` at once.

    Like NCCL, it estimates each algorithm that can run, and takes the fastest.
    """
    if group.size == 1:
        return Cost(0.0, 0.0, "intra_node")
    local = max(1, min(group.size, cluster.ranks_per_node // group.stride))
    if (
        local == group.size
        and cluster.nodes > 1
        and cluster.ranks_per_node % (local * group.stride)
    ):
        local = -(-local // 2)  # Some tile straddles two nodes, and all wait for it.
    shape = _Shape(
        group.size, local, -(-group.size // local), min(group.stride, cluster.ranks_per_node)
    )
    costs = (_cost(cluster, shape, size, each) for each in _algorithms(op, shape, cluster))
    return min(costs, key=lambda cost: cost.seconds)


def _algorithms(op: str, shape: _Shape, cluster: Cluster) -> Iterator[_Algorithm]:
    link, tree = cluster.intra_node, cluster.inter_node.tree_efficiency
    ranks, local, nodes, _ = shape
    rounds, depth = 2 if op == "all_reduce" else 1, (nodes - 1).bit_length()
    if op in ("broadcast", "reduce"):  # A chain through all ranks.
        yield _Algorithm(ranks - nodes, nodes - 1, 1, 1)
        return
    if op == "all_to_all":
        yield _Algorithm(1, min(depth, 1), (local - 1) / ranks, local * (ranks - local) / ranks)
        return
    ring, padded = rounds * (ranks - 1) / ranks, rounds * (ranks - 1 + link.pair_penalty) / ranks
    # Every step of a ring has a hop on the slowest link, and the next step waits for it.
    steps = rounds * (ranks - 1)
    yield _Algorithm(steps * (nodes == 1), steps * (nodes > 1), padded, ring)
    across = rounds * (nodes - 1) / nodes
    if op == "all_reduce" and nodes > 1:  # Two binary trees over the nodes, and a chain in each.
        between = min(nodes - 1, 2) / tree
        yield _Algorithm(2 * (local - 1), 2 * depth, 2 / tree, between)
    if op == "all_reduce" and link.switch_efficiency and local > 2:
        # Two levels: the switch reduces inside a node, and only the result crosses the network.
        inside = (local + 1) / local * link.efficiency / link.switch_efficiency
        yield _Algorithm(2 * local, 2 * depth, inside, across)
    if op != "all_reduce" and local == 1:  # Parallel aggregated trees, for one rank a node.
        yield _Algorithm(0, depth, 0, across / tree)


def _cost(cluster: Cluster, shape: _Shape, size: int, algorithm: _Algorithm) -> Cost:
    intra, inter = cluster.intra_node, cluster.inter_node
    latency = algorithm.hops_inside * intra.latency + algorithm.hops_between * inter.latency
    crowding = 1 + intra.contention * (shape.local - 2)
    inside = _moving(algorithm.inside * size, intra) * crowding if shape.local > 1 else 0.0
    if shape.nodes == 1:
        return Cost(intra.start_seconds + latency, inside, "intra_node")
    between = _moving(algorithm.between * size * shape.sharing, inter)
    link = "inter_node" if between > inside else "intra_node"
    return Cost(inter.start_seconds + latency, max(inside, between), link)


def _moving(size: float, link: Link) -> float:
    """The rate rises with the size, since a larger message fills more channels and deeper pipes."""
    return (size + math.sqrt(size * link.half_rate_bytes)) / (link.bandwidth * link.efficiency)
