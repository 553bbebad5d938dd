"""The scenario's `cluster` section."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from zsim.errors import ScenarioError
from zsim.hardware.cluster import Cluster
from zsim.hardware.devices import Device
from zsim.hardware.presets import NODES, is_unknown_card, presets_like
from zsim.hardware.storage import Storage
from zsim.schema import (
    Bandwidth,
    Bytes,
    Capacity,
    Count,
    Fraction,
    Index,
    NonNegative,
    Positive,
    Seconds,
    Section,
    choose,
)

MAX_RANKS = 131_072
MAX_JITTER_RANKS = 256
_Share = Annotated[Positive, Field(le=1)]


def _preset(value: object) -> str:
    if is_unknown_card(str(value)):
        raise ValueError(
            f"no preset is a {value}; start from its chip's and replace its rates and links"
        )
    if len(like := presets_like(str(value))) > 1:
        raise ValueError(f"{value!r} comes in several sizes; write {' or '.join(like)}")
    return like[0] if like else choose(value, NODES, "device")


class DeviceSection(Section):
    preset: Annotated[str, BeforeValidator(_preset)] = "h100-80gb"
    """The device whose values the other keys replace."""
    memory: Capacity | None = None
    """Capacity of one device, as CUDA reports it."""
    reserve: Bytes | None = None
    """What the runtime's context and the communication library take."""
    fragmentation: Fraction | None = None
    """The margin for the allocator, as a share of the peak."""
    peak_flops: Positive | None = None
    """Dense 16-bit operations per second."""
    fp32_flops: Positive | None = None
    """The same in fp32, without TF32."""
    fp8_flops: Positive | None = None
    """The same in fp8."""
    matmul_efficiency: _Share | None = None
    """The share of the peak that the arithmetic of a matrix product reaches."""
    attention_efficiency: _Share | None = None
    """The same for the device's usual flash attention; other kernels keep their ratio to it."""
    memory_efficiency: _Share | None = None
    """The share of the memory bandwidth that elementwise kernels reach."""
    launch_seconds: Seconds | None = None
    """The device's time to launch one kernel."""
    dispatch_seconds: Seconds | None = None
    """The CPU's time to issue one eager kernel, which counts where the device would be faster."""
    overlap_slowdown: NonNegative | None = None
    """Compute seconds lost per second that a collective runs beside it."""
    memory_bandwidth: Bandwidth | None = None
    """Of the device's own memory."""
    pcie_bandwidth: Bandwidth | None = None
    """Between device and host, in each direction."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"preset": value} if isinstance(value, str) else value

    def build(self) -> Device:
        device = replace(NODES[self.preset].device, **_stated(self))
        return replace(device, relative=None) if self.stated("matmul_efficiency") else device


class LinkSection(Section):
    bandwidth: Bandwidth | None = None
    """In each direction, as sold."""
    latency: Seconds | None = None
    """Per hop."""
    efficiency: _Share | None = None
    """The share of the bandwidth that a large collective reaches."""
    start_seconds: Seconds | None = None
    """To start a collective."""
    half_rate_bytes: Bytes | None = None
    """The traffic at which a collective reaches half its full rate."""
    switch_efficiency: Fraction | None = None
    """The share of the bandwidth at which the switch reduces; 0 if it cannot."""
    pair_penalty: NonNegative | None = None
    """Extra hops' worth of traffic in a ring, which matters most between two ranks."""
    contention: NonNegative | None = None
    """On a shared bus, the time that each rank beyond two adds, as a share of two ranks' time."""
    tree_efficiency: _Share | None = None
    """Between nodes, the rate of a tree over that of a ring."""


class StorageSection(Section):
    bandwidth: Bandwidth | None = None
    """Over all ranks together."""
    rank_bandwidth: Bandwidth | None = None
    """What one process reaches."""


class ClusterSection(Section):
    ranks: Count
    """Data-parallel ranks, one per device."""
    device: DeviceSection = DeviceSection()
    """A preset's name, or a preset with some values replaced."""
    calibration: str | None = None
    """A file from `zsim calibrate`, whose values the other keys replace."""
    ranks_per_node: Count | None = None
    """The default is the preset's usual node."""
    intra_node: LinkSection = LinkSection()
    """The link between a node's devices, per device."""
    inter_node: LinkSection = LinkSection()
    """The network, per node."""
    host_memory: Capacity | None = None
    """Per node."""
    host_bandwidth: Bandwidth = 100e9
    """Of a node's host memory, which bounds an offloaded update."""
    storage: StorageSection = StorageSection()
    """The file system that checkpoints go to."""
    stragglers: dict[Index, Positive] = Field(default_factory=dict)
    """For some ranks, how many times as long they compute."""
    jitter: Fraction = 0.0
    """Relative standard deviation of every compute span."""
    seed: Index = 0
    """Seeds the jitter."""

    def build(self) -> Cluster:
        self._check_ranks()
        node = NODES[self.device.preset]
        per_node = min(self.ranks_per_node or node.ranks, self.ranks)
        network = replace(
            node.network_per_device, bandwidth=node.network_per_device.bandwidth * per_node
        )
        return Cluster(
            device=self.device.build(),
            ranks=self.ranks,
            ranks_per_node=per_node,
            intra_node=replace(node.intra_node, **_stated(self.intra_node)),
            inter_node=replace(network, **_stated(self.inter_node)),
            host_memory=self.host_memory or node.host_memory,
            host_bandwidth=self.host_bandwidth,
            storage=Storage(**_stated(self.storage)),
            stragglers=self.stragglers,
            jitter=self.jitter,
            seed=self.seed,
        )

    def _check_ranks(self) -> None:
        if self.ranks > MAX_RANKS:
            raise ScenarioError(f"the limit is {MAX_RANKS:,} ranks", "cluster.ranks")
        if self.jitter and self.ranks > MAX_JITTER_RANKS:
            message = f"jitter needs a process per rank, so its limit is {MAX_JITTER_RANKS} ranks"
            raise ScenarioError(message, "cluster.jitter")
        for rank in self.stragglers:
            if rank >= self.ranks:
                message = f"the ranks are 0 to {self.ranks - 1}"
                raise ScenarioError(message, f"cluster.stragglers.{rank}")


def _stated(section: Section) -> dict[str, Any]:
    return {key: value for key, value in section if section.stated(key) and key != "preset"}
