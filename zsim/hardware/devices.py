"""Device presets, each with the node it usually comes in.

Capacities and peak rates are the vendors' figures. Efficiencies and latencies are in fitted.json,
which benchmarks/fit.py writes; docs/accuracy.md says which have measurements behind them.
"""

import json
import re
from dataclasses import dataclass, replace
from importlib.resources import files

from zsim.units import GIB, MIB, TIB


@dataclass(frozen=True)
class Link:
    """The fields are described in the scenario's `LinkSection`."""

    bandwidth: float
    latency: float = 2e-6
    efficiency: float = 0.8
    start_seconds: float = 0.0
    half_rate_bytes: float = 0.0
    switch_efficiency: float = 0.0
    pair_penalty: float = 0.0
    contention: float = 0.0
    tree_efficiency: float = 0.92  # Assumed; `zsim calibrate` fits it.


@dataclass(frozen=True)
class Device:
    """The fields are described in the scenario's `DeviceSection`."""

    name: str
    memory: int
    peak_flops: float
    fp32_flops: float
    memory_bandwidth: float
    pcie_bandwidth: float
    matmul_efficiency: float = 0.8
    attention_efficiency: float = 0.5
    memory_efficiency: float = 0.8
    launch_seconds: float = 5e-6
    overlap_slowdown: float = 0.1
    reserve: int = 2 * GIB
    fragmentation: float = 0.05
    unified_memory: bool = False
    """Whether device and host memory are one pool."""


@dataclass(frozen=True)
class Node:
    device: Device
    ranks: int
    intra_node: Link
    network_per_device: Link
    host_memory: int


_FITTED = json.loads(files(__package__).joinpath("fitted.json").read_text())
# name: memory, TFLOP/s in 16 and 32 bits, GB/s of memory, PCIe and link, Gbit/s of NIC, host memory
_SHEETS = {
    "v100-16gb": (16 * GIB, 125, 15.7, 900, 16, 150, 12.5, 512 * GIB),
    "v100-32gb": (32 * GIB, 125, 15.7, 900, 16, 150, 12.5, 512 * GIB),
    "a100-40gb": (40 * GIB, 312, 19.5, 1555, 31, 300, 200, TIB),
    "a100-80gb": (80 * GIB, 312, 19.5, 2039, 31, 300, 200, 2 * TIB),
    "h100-80gb": (80 * GIB, 989, 67, 3350, 63, 450, 400, 2 * TIB),
    "h200": (140 * GIB, 989, 67, 4800, 63, 450, 400, 2 * TIB),
    "b200": (180 * GIB, 2250, 75, 8000, 121, 900, 400, 2 * TIB),
    "l40s": (46068 * MIB, 362, 91.6, 864, 31, 31, 400, TIB),
    "rtx4090": (24 * GIB, 165.15, 82.6, 1008, 31, 31, 12.5, 512 * GIB),
    "mi300x": (192 * GIB, 1300, 163.4, 5300, 63, 448, 400, 2 * TIB),
}


def _node(name: str) -> Node:
    memory, half, single, streaming, pcie, link, nic, host_memory = _SHEETS[name]
    device = Device(name, memory, half * 1e12, single * 1e12, streaming * 1e9, pcie * 1e9)
    fitted = _FITTED.get(name) or {"device": {}, "intra_node": {}, "inter_node": {}}
    return Node(
        replace(device, **fitted["device"]),
        8,
        Link(link * 1e9, **fitted["intra_node"]),
        Link(nic * 1e9 / 8, **fitted["inter_node"]),
        host_memory,
    )


_CPU = Device(
    "cpu", 64 * GIB, 1e11, 1e11, 20e9, 20e9, reserve=0, fragmentation=0, unified_memory=True
)
NODES = {name: _node(name) for name in _SHEETS}
NODES["cpu"] = Node(_CPU, 8, Link(2e9), Link(1.25e9 / 8, 8e-6), 512 * GIB)


def is_plug_in_card(name: str) -> bool:
    """Such a card has lower rates and other links than the preset of its chip."""
    return bool(re.search(r"pcie|\bnvl\b", name.lower()))


def presets_like(name: str) -> list[str]:
    """The presets that a name such as `NVIDIA A100-SXM4-80GB` could mean."""
    words = set(re.split(r"[\s_-]+", re.sub(r"(rtx|\d)[\s_-](?=4090|gb)", r"\1", name.lower())))
    chips = [preset for preset in NODES if preset.partition("-")[0] in words]
    sizes = {word for word in words if re.fullmatch(r"\d+gi?b", word)}
    return [p for p in chips if not sizes or "-" not in p or p.partition("-")[2] in sizes]
