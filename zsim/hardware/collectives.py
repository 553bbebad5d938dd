"""What one collective costs when it has the links to itself, given each rank's share of it.

AMD's nodes have a link for each pair of devices, so a group of n uses n - 1 of them. An MI250X's
links are really unequal, and taking them as equal is too slow for the two dies of one module.
"""

import math
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from zsim.hardware.cluster import Cluster
from zsim.hardware.devices import Link
from zsim.mesh import Counts, Footprint, RankGroup, footprint

OPS = ("all_reduce", "reduce_scatter", "all_gather", "broadcast", "reduce", "all_to_all", "send")
_SECONDS = attrgetter("seconds")


class Shares(NamedTuple):
    """This says how unequally ranks share a collective's bytes. By default they are all equal."""

    even: float = 1.0
    """This part of the buffer is cut equally: the least share, times the group's size."""
    mean_buffer: float = 1.0
    """Where the groups carry different buffers, this is their mean over the largest."""
    busiest_node: float = 1.0
    """This is the same mean, taken over the groups on the node that carries most."""


EQUAL = Shares()


def within_group(shares: Counts) -> Shares:
    """Return the `Shares` of a reduce-scatter or all-gather, given each member's elements."""
    total = int(shares.sum())
    return Shares(even=int(shares.min()) * len(shares) / total) if total else EQUAL


def among_replicas(cluster: Cluster, shard_group: RankGroup, shares: Counts) -> Shares:
    """Return the `Shares` of the all-reduces in which each owner sums with its replicas."""
    if shares.min() == shares.max():
        return EQUAL
    ranks = np.arange(cluster.ranks)
    buffers = shares[shard_group.position_of(ranks)] / shares.max()
    nodes = ranks // cluster.ranks_per_domain
    by_node = np.bincount(nodes, buffers) / min(cluster.ranks, cluster.ranks_per_domain)
    return Shares(mean_buffer=float(buffers.mean()), busiest_node=float(by_node.max()))


class Cost(NamedTuple):
    """A collective's time is a latency, which no bandwidth would shorten, and a transfer."""

    latency: float
    transfer: float
    """These seconds on `link` stretch when another collective shares it."""
    link: str
    """This is the slowest link: `intra_node` or `inter_node`."""

    @property
    def seconds(self) -> float:
        """Return the whole time."""
        return self.latency + self.transfer


class _Algorithm(NamedTuple):
    """This counts hops in a row, and buffers that leave a rank and an NVLink domain (or node)."""

    hops_inside: int
    hops_between: int
    inside: float
    between: float
    pipelined: bool = True
    """Whether ranks pass pieces on, so that it takes a large buffer to keep them all busy."""
    fans_out: bool = True
    """Whether a rank can spread its traffic over direct links to all the others."""


class _Load(NamedTuple):
    """This says how much longer traffic between nodes takes than on one sound node's network."""

    nics: float
    uplinks: float
    slowness: float
    """A slow node stretches the time on its NICs, and not that on a switch's uplinks."""


def collective_cost(
    cluster: Cluster,
    op: str,
    size: int,
    group: RankGroup,
    shares: Shares = EQUAL,
    slowness: float = 1.0,
) -> Cost:
    """Return the cost of `op` on a full buffer of `size` bytes, run by all such groups at once.

    In a `send` or a `shift`, each member sends the buffer to the next. Like NCCL, this estimates
    each algorithm that can run under each protocol, and takes the fastest.

    Only the `even` part of a buffer moves as in the textbook. The rest goes to or from its owners
    as one reduce or broadcast each, so all of it crosses every link. `slowness` is that of the
    slowest node whose network the group crosses.
    """
    op = "send" if op == "shift" else op
    if group.size == 1:
        return Cost(0.0, 0.0, "intra_node")
    shape = footprint(group, cluster.ranks, cluster.ranks_per_domain)
    uplinks = _uplink_load(cluster, op, group, shape) * shares.busiest_node
    load = _Load(_nic_load(cluster, op, shape, shares), uplinks, slowness)
    has_both = any(link.low_latency_efficiency for link in (cluster.intra_node, cluster.inter_node))

    def fastest(tile: Footprint) -> Cost:
        costs = (
            _cost(cluster, tile, algorithm, size, load, bulk)
            for algorithm in _algorithms(op, tile, cluster, shares.even)
            for bulk in ((True, False) if has_both else (True,))
        )
        return min(costs, key=_SECONDS)

    # Over PCIe, a tile within one node can be slower than one that crosses the network.
    tiles = (shape, Footprint(group.size, group.size, 1, 1)) if shape.also_inside else (shape,)
    return max(map(fastest, tiles), key=_SECONDS)


def _algorithms(op: str, shape: Footprint, cluster: Cluster, even: float) -> Iterator[_Algorithm]:
    link, tree = cluster.intra_node, cluster.inter_node.tree_efficiency
    ranks, local, nodes = shape.ranks, shape.local, shape.nodes
    if op == "send":
        hops = (1, 0) if nodes == 1 else (0, 1)
        yield _Algorithm(*hops, 1, 1, pipelined=False, fans_out=False)
    elif op in ("broadcast", "reduce"):  # A chain through all ranks.
        yield _Algorithm(ranks - nodes, nodes - 1, 1, 1)
    elif op == "all_to_all":  # A message to each rank; those to other nodes queue at the NIC.
        inside = even * (local - 1 + link.pair_penalty) / ranks + (1 - even)
        between = even * local * (ranks - local) / ranks + (1 - even) * local
        hops_inside = int(local > 1 or not cluster.inter_node.ideal)
        yield _Algorithm(hops_inside, ranks - local, inside, between)
    else:
        yield _ring(2 if op == "all_reduce" else 1, shape, link, even)
    if cluster.fabric.rings_only or (nodes > 1 and cluster.inter_node.ideal):
        return
    depth, across = (nodes - 1).bit_length(), (nodes - 1) / nodes
    if op == "all_reduce" and nodes > 1:  # Two binary trees over the nodes, and a chain in each.
        yield _Algorithm(2 * (local - 1), 2 * depth, 2 / tree, min(nodes - 1, 2) / tree)
    if op == "all_reduce" and link.switch_efficiency and local > 2:
        # Two levels: the switch reduces inside a node, and only the result crosses the network.
        inside = (local + 1) / local * link.efficiency / link.switch_efficiency
        yield _Algorithm(2 * local, 2 * depth, inside, 2 * across)
    if op in ("all_gather", "reduce_scatter") and local == 1 and even == 1:
        yield _Algorithm(0, depth, 0, across / tree)  # Parallel aggregated trees.


def _ring(rounds: int, shape: Footprint, link: Link, even: float) -> _Algorithm:
    """Return a ring. Every step has a hop on the slowest link, and the next step waits for it."""
    steps = rounds * (shape.ranks - 1)
    hops = (steps, 0) if shape.nodes == 1 else (0, steps)
    inside = (steps + rounds * link.pair_penalty) / shape.ranks
    return _Algorithm(*hops, even * inside + (1 - even), even * steps / shape.ranks + (1 - even))


def _nic_load(cluster: Cluster, op: str, shape: Footprint, shares: Shares) -> float:
    """Return how many times as long the traffic takes as it would on all of one node's NICs.

    Groups share an NVLink domain's NICs, and a rank drives only its own. On an ideal link, one
    rank can use all of its node's bandwidth.
    """
    shared = shape.sharing * shares.busiest_node * cluster.ranks_per_node / cluster.ranks_per_domain
    senders = cluster.inter_node.send_efficiency if op == "send" else shape.local
    nics = 1 if cluster.inter_node.ideal else min(cluster.fabric.nics, cluster.ranks_per_node)
    return max(shared, nics / senders)


def _uplink_load(cluster: Cluster, op: str, group: RankGroup, shape: Footprint) -> float:
    """Return the same for a leaf switch's uplinks. A ring leaves each switch only once."""
    nodes, oversubscription = cluster.fabric.nodes_per_switch, cluster.fabric.oversubscription
    if oversubscription == 1:
        return 0.0
    below = max(nodes * cluster.ranks_per_node, cluster.ranks_per_domain)
    leaf = footprint(group, cluster.ranks, below)
    if leaf.nodes == 1:
        return 0.0
    load = leaf.sharing * oversubscription * cluster.ranks_per_node / below
    if op == "all_to_all" and shape.nodes > 1:
        return load * _pairs_across(leaf) / _pairs_across(shape)
    return load


def _pairs_across(shape: Footprint) -> int:
    return shape.local * (shape.ranks - shape.local)


def _cost(
    cluster: Cluster, shape: Footprint, algorithm: _Algorithm, size: int, load: _Load, bulk: bool
) -> Cost:
    intra, inter = cluster.intra_node, cluster.inter_node
    latency = algorithm.hops_inside * _hop_seconds(
        intra, bulk
    ) + algorithm.hops_between * _hop_seconds(inter, bulk)
    crowding = 1 + intra.contention * (shape.local - 2)
    if intra.peers and shape.local > 1:
        # Without a switch, only the links to the ranks that take part carry anything.
        crowding *= max(1, intra.peers / (shape.local - 1 if algorithm.fans_out else 1))
    transfer = partial(_transfer_seconds, bulk=bulk, pipelined=algorithm.pipelined)
    inside = transfer(algorithm.inside * size, intra) * crowding if shape.local > 1 else 0.0
    if shape.nodes == 1:
        return Cost(intra.start_seconds + latency, inside, "intra_node")
    between = transfer(algorithm.between * size * load.nics, inter) * load.slowness
    if load.uplinks:
        between = max(between, transfer(algorithm.between * size * load.uplinks, inter))
    link = "inter_node" if between > inside else "intra_node"
    return Cost(inter.start_seconds + latency, max(inside, between), link)


def _hop_seconds(link: Link, bulk: bool) -> float:
    """Return one hop's latency. The bulk protocol (NCCL's Simple) adds a memory fence."""
    fenced = bulk or not link.low_latency_efficiency
    return link.latency + link.fence_seconds if fenced else link.latency


def _transfer_seconds(size: float, link: Link, bulk: bool, pipelined: bool) -> float:
    """Return the seconds to move bytes. LL and LL128 lose bandwidth to the flags that they send."""
    rate = link.bandwidth * link.efficiency
    if not bulk and link.low_latency_efficiency:
        return size / (rate * link.low_latency_efficiency)
    # The rate rises with the size, since a larger message fills more channels and deeper pipes.
    ramp = math.sqrt(size * link.half_rate_bytes) if pipelined else 0.0
    return (size + ramp) / rate
