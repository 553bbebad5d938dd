"""What one collective costs when it has the links to itself."""

from typing import NamedTuple

from zsim.hardware.cluster import Cluster, RankGroup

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


def collective_cost(cluster: Cluster, op: str, size: int, group: RankGroup) -> Cost:
    """The cost of `op` on a full buffer of `size` bytes, run by every tile of `group` at once."""
    if group.size == 1:
        return Cost(0.0, 0.0, "intra_node")
    rounds = 2 if op == "all_reduce" else 1
    share = 1 if op in ("broadcast", "reduce") else (group.size - 1) / group.size
    wire_bytes = rounds * share * size
    intra, inter = cluster.intra_node, cluster.inter_node
    inside = wire_bytes / (intra.bandwidth * intra.efficiency)
    local = max(1, min(group.size, cluster.ranks_per_node // group.stride))
    nodes = -(-group.size // local)
    latency = rounds * ((local - 1) * intra.latency + (nodes - 1).bit_length() * inter.latency)
    between = wire_bytes * cluster.ranks_per_node / local / (inter.bandwidth * inter.efficiency)
    if nodes > 1 and between > inside:
        return Cost(latency, between, "inter_node")
    return Cost(latency, inside, "intra_node")
