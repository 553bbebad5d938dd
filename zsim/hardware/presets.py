"""Device presets, each with the node it usually comes in, from the files in data/.

data/README.md says what each file holds, and where its figures come from.
"""

import csv
import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files

from zsim.hardware.devices import AttentionCurve, Device, GemmCurve, Link
from zsim.io.units import GIB

Constants = Mapping[str, Mapping[str, float]]
"""These are keyed by `every chip`, a chip, an attention kernel, a link or a network, then name."""

IMPLEMENTATIONS = ("flash1", "flash2", "flash3", "cudnn")
USUAL_ATTENTION = {
    "volta": "flash1",
    "ampere": "flash2",
    "ada": "flash2",
    "geforce": "flash2",
    "hopper": "cudnn",
    "blackwell": "cudnn",
    "cdna3": "cudnn",
}
"""This gives each chip's usual kernel. On AMD's, `cudnn` stands for the vendor's own."""
NETWORKS = ("infiniband", "roce", "efa", "slingshot")
_DISPATCH_SECONDS = 1e-5
"""This is assumed, since the CPU limits none of the published runs of plain PyTorch layers."""

_DATA = files(__package__) / "data"
SHEETS = {
    row["name"]: row for row in csv.DictReader((_DATA / "devices.csv").read_text().splitlines())
}
KERNELS, SUSTAINED, LINKS, ERRORS, RL = (
    json.loads((_DATA / f"{name}.json").read_text())
    for name in ("kernels", "sustained", "links", "errors", "rl")
)


@dataclass(frozen=True)
class Node:
    """This is the machine that a device usually comes in, with one NIC for each device."""

    device: Device
    ranks: int
    intra_node: Link
    nic_bandwidth: float
    host_memory: int
    nvlink_domain: int = 0


def device_of(name: str, kernels: Constants = KERNELS, sustained: Constants = SUSTAINED) -> Device:
    """Return a preset's device under the given constants, so that a fit can try others."""
    sheet = SHEETS[name]
    chip = {**kernels["every chip"], **kernels[sheet["chip"]]}
    run = {**sustained["every chip"], **sustained.get(sheet["chip"], {})}
    chip["flash1"] = chip["flash2"] * run["flash1_rate"]
    clock = run["sustained_clock"] * _share_of_relative(sheet)
    usual = USUAL_ATTENTION[sheet["chip"]]
    return Device(
        name,
        memory=round(float(sheet["memory_gib"]) * GIB),
        peak_flops=float(sheet["tflops"]) * 1e12,
        fp32_flops=float(sheet["fp32_tflops"]) * 1e12,
        fp8_flops=float(sheet["fp8_tflops"] or 0) * 1e12,
        int8_flops=float(sheet["int8_tops"] or 0) * 1e12,
        memory_bandwidth=float(sheet["memory_gbs"]) * 1e9,
        pcie_bandwidth=float(sheet["host_link_gbs"]) * 1e9,
        matmul_efficiency=min(1.0, chip["matmul_efficiency"] * clock),
        attention_efficiency=min(1.0, chip[usual] * clock),
        memory_efficiency=chip["memory_efficiency"],
        launch_seconds=chip["launch_seconds"],
        dispatch_seconds=_DISPATCH_SECONDS,
        wrapper_cost=run["wrapper_cost"],
        overlap_slowdown=run["overlap_slowdown"],
        fp8_needs_transposes=sheet["chip"] != "blackwell",
        has_bf16=sheet["chip"] != "volta",
        processors=int(sheet["processors"]),
        gemm=GemmCurve(*(chip[field] for field in GemmCurve._fields)),
        attention=tuple(
            AttentionCurve(kernel, chip[kernel] / chip[usual], **kernels[kernel])
            for kernel in sorted(IMPLEMENTATIONS, key=lambda kernel: kernel != usual)
        ),
        relative=sheet["relative"] or None,
    )


def _share_of_relative(sheet: Mapping[str, str]) -> float:
    """Return how much nearer its peak the device gets than its relative, or 1 if unpublished."""
    pair = (sheet, SHEETS[sheet["relative"] or sheet["name"]])
    if not all(each["best_tflops"] for each in pair):
        return 1.0
    own, relatives = (float(each["best_tflops"]) / float(each["tflops"]) for each in pair)
    return own / relatives


def network_of(kind: str, bandwidth: float) -> Link:
    """Return a node's link to one of the `NETWORKS`."""
    return Link(bandwidth, **LINKS[kind])


def _node(sheet: Mapping[str, str]) -> Node:
    return Node(
        device_of(sheet["name"]),
        int(sheet["ranks_per_node"]),
        Link(
            float(sheet["link_gbs"]) * 1e9, peers=int(sheet["peers"] or 0), **LINKS[sheet["link"]]
        ),
        float(sheet["nic_gbits"]) * 1e9 / 8,
        int(sheet["host_gib"]) * GIB,
        int(sheet["domain"] or 0),
    )


_CPU = Device(
    "cpu",
    64 * GIB,
    1e11,
    1e11,
    20e9,
    20e9,
    reserve=0,
    fragmentation=0,
    strands_blocks=False,
    unified_memory=True,
)
NODES = {name: _node(sheet) for name, sheet in SHEETS.items()}
NODES["cpu"] = Node(_CPU, 8, Link(2e9), 1.25e9 / 8, 512 * GIB)
