"""What zsim knows of a device, a link and the storage. `presets` has their values."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zsim.io.units import MIB


@dataclass(frozen=True)
class Link:
    """A link joins devices or nodes. The scenario's `LinkSection` describes its fields."""

    bandwidth: float
    latency: float = 2e-6
    efficiency: float = 0.8
    start_seconds: float = 0.0
    half_rate_bytes: float = 0.0
    switch_efficiency: float = 0.0
    pair_penalty: float = 0.0
    contention: float = 0.0
    tree_efficiency: float = 0.92
    low_latency_efficiency: float = 0.0
    fence_seconds: float = 0.0
    send_efficiency: float = 1.0
    peers: int = 0
    ideal: bool = False


def ideal_link(bandwidth: float, latency: float = 0.0) -> Link:
    """Return a link on which a transfer takes its bytes over `bandwidth`, and `latency` a hop."""
    return Link(bandwidth, latency, efficiency=1.0, tree_efficiency=1.0, ideal=True)


class Fabric(NamedTuple):
    """This says how the nodes are wired. The scenario's `FabricSection` describes its fields."""

    nvlink_domain: int = 0
    nics: int = 1
    nodes_per_switch: int = 1
    oversubscription: float = 1.0
    rings_only: bool = False


class GemmCurve(NamedTuple):
    """These constants say how far a GEMM falls short of `matmul_efficiency`."""

    medium_tile_rate: float = 1.0
    """This is the rate of 128 x 128 tiles over that of 128 x 256 ones."""
    small_tile_rate: float = 1.0
    """This is the same for 64 x 64 tiles."""
    ramp_depth: float = 0.0
    """Starting a tile and storing it cost as much as this many more inner elements."""
    idle_share: float = 0.0
    """This share of the slots that the last wave leaves empty is lost time."""
    sharpness: float = 1.0
    """At 1 the times of arithmetic and memory traffic add, and at infinity the longer counts."""
    grouped_rate: float = 1.0
    """This is the rate of a grouped GEMM over that of a plain one."""
    eight_bit_rate: float = 1.0
    """This is the share of the 8-bit peak that is reached, over that of the 16-bit peak."""


class AttentionCurve(NamedTuple):
    """These constants describe one fused attention kernel on one chip."""

    implementation: str
    rate: float = 1.0
    """This is its rate over that of the device's usual kernel."""
    backward_cost: float = 2.5
    """This is backward's time over forward's. Five GEMMs against two would give 2.5."""
    ramp_keys: float = 0.0
    """Starting a block of queries and storing it cost as much as this many more keys."""
    tail_waves: float = 0.0
    """Blocks differ in length, so the last ones run alone: as long as this many more waves."""
    softmax_width: float = 0.0
    """A score's softmax costs as much as this many more elements of the head."""


@dataclass(frozen=True)
class Device:
    """A device is one GPU. The scenario's `DeviceSection` describes the fields that users set."""

    name: str
    memory: int
    peak_flops: float
    fp32_flops: float
    memory_bandwidth: float
    pcie_bandwidth: float
    fp8_flops: float = 0.0
    int8_flops: float = 0.0
    matmul_efficiency: float = 0.8
    attention_efficiency: float = 0.5
    memory_efficiency: float = 0.8
    launch_seconds: float = 5e-6
    dispatch_seconds: float = 0.0
    wrapper_cost: float = 1.0
    overlap_slowdown: float = 0.1
    reserve: int = 1280 * MIB
    allocator: str = "default"
    fragmentation: float = 0.05
    strands_blocks: bool = True
    """Whether the default allocator's margin has room for one more of the largest tensor."""
    unified_memory: bool = False
    """Whether device and host memory are one pool."""
    fp8_needs_transposes: bool = True
    """Whether fp8 GEMMs take one layout only, so that a transposed copy is kept too."""
    has_bf16: bool = True
    """Whether its matrix units take bf16, which came with Ampere."""
    processors: int = 1
    """It has so many streaming multiprocessors or compute units. Each takes one tile at a time."""
    gemm: GemmCurve = GemmCurve()  # noqa: RUF009 - a named tuple is immutable
    attention: tuple[AttentionCurve, ...] = (AttentionCurve("flash"),)
    """The usual kernel is first, and stands in for any that is not listed."""
    relative: str | None = None
    """If set, this preset's measured kernels stand in for the device's own."""

    def with_margin(self, peak: int, largest_tensor: int) -> int:
        """Return the bytes that the allocator may need for a peak.

        A small tensor can pin a large segment, so the largest tensor may need a new one.
        Expandable segments give such pages back.
        """
        is_stranded = self.strands_blocks and self.allocator == "default"
        return peak + round(peak * self.fragmentation) + is_stranded * largest_tensor

    def notes(self, dtype: str) -> list[str]:
        """Return what a run that computes in `dtype` on this device should tell its reader."""
        notes = []
        if self.relative:
            notes.append(
                f"The {self.name} has its own capacity and peak rates, but its kernels' "
                f"efficiencies are those measured on the {self.relative}; `zsim calibrate` fits "
                "your own."
            )
        if self.runs_as_fp32(dtype) and dtype != "fp32":
            notes.append(
                f"The {self.name} has no bf16 units, so bf16 is timed at its fp32 rate. If the "
                "job runs in fp16, set training.precision=fp16-master."
            )
        return notes

    def runs_as_fp32(self, dtype: str) -> bool:
        """Return whether GEMMs in `dtype` get no more than the fp32 rate."""
        return dtype == "fp32" or (dtype == "bf16" and not self.has_bf16)


@dataclass(frozen=True)
class Storage:
    """All ranks share this file system. Its rates are bytes per second, in all and per process."""

    bandwidth: float = 10e9
    rank_bandwidth: float = 2e9
    read_bandwidth: float | None = None
    """If set, this takes the place of `bandwidth` in reads."""

    def seconds(self, sizes: NDArray[np.int64], reading: bool = False) -> NDArray[np.float64]:
        """Return when each rank finishes, if all start together and the busy ones share equally."""
        shared = self.read_bandwidth if reading and self.read_bandwidth else self.bandwidth
        order = np.argsort(sizes)
        busy = np.arange(len(sizes), 0, -1)
        rate = np.minimum(self.rank_bandwidth, shared / busy)
        finish = np.empty(len(sizes))
        finish[order] = np.cumsum(np.diff(sizes[order], prepend=0) / rate)
        return finish
