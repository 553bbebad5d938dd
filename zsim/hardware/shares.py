"""How unequally the ranks share a collective's bytes, in the few numbers that decide its time."""

from typing import NamedTuple

import numpy as np

from zsim.hardware.cluster import Cluster
from zsim.mesh import Counts, RankGroup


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
    """Describe a reduce-scatter or an all-gather in which each member has the given share."""
    total = int(shares.sum())
    return Shares(even=int(shares.min()) * len(shares) / total) if total else EQUAL


def among_replicas(cluster: Cluster, shard_group: RankGroup, shares: Counts) -> Shares:
    """Describe the all-reduces in which each owner sums its share with its replicas."""
    if shares.min() == shares.max():
        return EQUAL
    ranks = np.arange(cluster.ranks)
    buffers = shares[shard_group.position_of(ranks)] / shares.max()
    nodes = ranks // cluster.ranks_per_domain
    by_node = np.bincount(nodes, buffers) / min(cluster.ranks, cluster.ranks_per_domain)
    return Shares(mean_buffer=float(buffers.mean()), busiest_node=float(by_node.max()))
