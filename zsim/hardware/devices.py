"""Device presets, each with the node it usually comes in."""

from dataclasses import dataclass

from zsim.units import GIB, MIB, TIB


@dataclass(frozen=True)
class Link:
    bandwidth: float
    """Bytes per second in each direction, as sold."""
    latency: float
    """Seconds per hop."""
    efficiency: float = 0.8
    """The share of `bandwidth` that a large collective reaches."""


@dataclass(frozen=True)
class Device:
    name: str
    memory: int
    peak_flops: float
    """Dense 16-bit matrix operations per second."""
    memory_bandwidth: float
    pcie_bandwidth: float
    matmul_efficiency: float = 0.7
    launch_seconds: float = 8e-6
    overlap_slowdown: float = 0.1
    """Compute seconds lost per second that a collective runs beside it."""
    reserve: int = 2 * GIB
    """The runtime's context and the communication library's buffers."""
    fragmentation: float = 0.05
    """The allocator's margin, as a share of the peak."""
    unified_memory: bool = False
    """Whether device and host memory are one pool."""


@dataclass(frozen=True)
class Node:
    device: Device
    ranks: int
    intra_node: Link
    network_per_device: Link
    host_memory: int


def _node(device: Device, link_gbs: float, network_gbits: float, host_memory: int) -> Node:
    return Node(
        device, 8, Link(link_gbs * 1e9, 2e-6), Link(network_gbits / 8e-9, 8e-6), host_memory
    )


_CPU = Device("cpu", 64 * GIB, 1e11, 20e9, 20e9, reserve=0, fragmentation=0, unified_memory=True)

NODES = {
    node.device.name: node
    for node in (
        _node(Device("v100-16gb", 16 * GIB, 125e12, 900e9, 16e9), 150, 12.5, 512 * GIB),
        _node(Device("v100-32gb", 32 * GIB, 125e12, 900e9, 16e9), 150, 12.5, 512 * GIB),
        _node(Device("a100-40gb", 40 * GIB, 312e12, 1555e9, 31e9), 300, 200, TIB),
        _node(Device("a100-80gb", 80 * GIB, 312e12, 2039e9, 31e9), 300, 200, 2 * TIB),
        _node(Device("h100-80gb", 80 * GIB, 989e12, 3350e9, 63e9), 450, 400, 2 * TIB),
        _node(Device("h200", 140 * GIB, 989e12, 4800e9, 63e9), 450, 400, 2 * TIB),
        _node(Device("b200", 180 * GIB, 2250e12, 8000e9, 121e9), 900, 400, 2 * TIB),
        _node(Device("l40s", 46068 * MIB, 362e12, 864e9, 31e9), 31, 400, TIB),
        _node(Device("rtx4090", 24 * GIB, 165.15e12, 1008e9, 31e9), 31, 12.5, 512 * GIB),
        _node(Device("mi300x", 192 * GIB, 1300e12, 5300e9, 63e9), 448, 400, 2 * TIB),
        _node(_CPU, 2, 1.25, 512 * GIB),
    )
}
