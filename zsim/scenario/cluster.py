"""The scenario's `cluster` section, and the calibration file that it can build on."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from zsim.hardware.cluster import Cluster
from zsim.hardware.devices import Device, Fabric, Link, Storage, ideal_link
from zsim.hardware.names import preset_named
from zsim.hardware.presets import NETWORKS, NODES, Node, network_of
from zsim.io.errors import ScenarioError
from zsim.io.files import naming, read_text
from zsim.io.schema import (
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
    one_of,
    parse,
    readable_up_to,
)
from zsim.io.units import GIB, parse_count
from zsim.scenario.document import parse_document

ALLOCATOR = "cluster.device.allocator"
EXPANDABLE_SEGMENTS = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
CALIBRATION_VERSION = 1
MAX_RANKS = 131_072
MAX_JITTER_RANKS = 256
_SYSTEM_BYTES = _PROCESS_BYTES = 2 * GIB
_Share = Annotated[Positive, Field(le=1)]
_AtLeastOne = Annotated[Positive, Field(ge=1)]
_RANGE = re.compile(r"(\d{1,9})\s*-\s*(\d{1,9})")
_LINKS = ("intra_node", "inter_node")


def _range_of(key: object) -> range:
    """Return the numbers that a key such as `3` or `8-15` stands for."""
    try:
        ends = _RANGE.fullmatch(str(key).strip())
        first, last = map(parse_count, ends.groups() if ends else (key, key))
    except ValueError:
        first = last = -1
    if first < 0:
        raise ScenarioError("expected a number from 0, or a range such as 8-15", str(key))
    if last < first:
        raise ScenarioError(f"a range ascends; write {last}-{first}", str(key))
    return range(first, last + 1)


def _range_keys(value: Any) -> Any:
    """Spell each key in one way, so that an override replaces the file's value."""
    if not isinstance(value, Mapping):
        return value
    ranges = {_range_of(key): factor for key, factor in value.items()}
    return {f"{r[0]}-{r[-1]}" if r[1:] else f"{r[0]}": factor for r, factor in ranges.items()}


def _expanded(factors: Mapping[str, float], count: int, noun: str, key: str) -> dict[int, float]:
    """Return the factor of each rank or node that is named, out of `count`."""
    named: dict[int, str] = {}
    for text in factors:
        if (numbers := _range_of(text))[-1] >= count:
            there = f"the {noun}s are 0 to {count - 1}" if count > 1 else f"the only {noun} is 0"
            raise ScenarioError(there, f"{key}.{text}")
        if twice := [number for number in numbers if number in named]:
            message = f"overlaps {named[twice[0]]}; give {noun} {twice[0]} one factor"
            raise ScenarioError(message, f"{key}.{text}")
        named |= dict.fromkeys(numbers, text)
    return {number: factors[named[number]] for number in sorted(named)}


class DeviceSection(Section):
    """This section names a device preset, and replaces some of its values."""

    preset: Annotated[str, BeforeValidator(lambda name: preset_named(str(name)))] = "h100-80gb"
    """The device whose values the other keys replace."""
    memory: Capacity | None = None
    """Capacity of one device, as CUDA reports it."""
    reserve: Bytes | None = None
    """What the runtime's context and the communication library take."""
    allocator: Annotated[str, one_of("allocator", "default", "expandable")] | None = None
    """`default`, or `expandable` under `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`."""
    fragmentation: Fraction | None = None
    """A share of the peak, in place of the allocator's whole margin."""
    peak_flops: Positive | None = None
    """Dense 16-bit operations per second."""
    fp32_flops: Positive | None = None
    """The same in fp32, without TF32."""
    fp8_flops: Positive | None = None
    """The same in fp8."""
    matmul_efficiency: _Share | None = None
    """The share of the peak that a GEMM's arithmetic reaches."""
    attention_efficiency: _Share | None = None
    """The same for the device's usual flash attention; other kernels keep their ratio to it."""
    memory_efficiency: _Share | None = None
    """The share of the memory bandwidth that elementwise kernels reach."""
    launch_seconds: Seconds | None = None
    """The device's time to launch one kernel."""
    dispatch_seconds: Seconds | None = None
    """The CPU's time to issue one eager kernel, which counts where the device would be faster."""
    wrapper_cost: Positive | None = None
    """How many times `dispatch_seconds` the CPU needs for a kernel of Megatron's layers."""
    overlap_slowdown: NonNegative | None = None
    """Compute seconds lost per second that a collective runs beside it."""
    memory_bandwidth: Bandwidth | None = None
    """The bandwidth of the device's own memory."""
    pcie_bandwidth: Bandwidth | None = None
    """The bandwidth between device and host, in each direction."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"preset": value} if isinstance(value, str) else value

    def build(self) -> Device:
        """Return the preset's device with the stated values."""
        device = replace(NODES[self.preset].device, **_stated(self))
        if self.fragmentation is not None:
            device = replace(device, strands_blocks=False)
        return replace(device, relative=None) if self.stated("matmul_efficiency") else device


class LinkSection(Section):
    """This section replaces some values of the preset's link."""

    bandwidth: Bandwidth | None = None
    """The nominal bandwidth in each direction."""
    latency: Seconds | None = None
    """The latency of one hop."""
    ideal: bool = False
    """Plain arithmetic: bytes over `bandwidth` in a ring, and a `latency` only if stated."""
    efficiency: _Share | None = None
    """The share of the bandwidth that a large collective reaches."""
    start_seconds: Seconds | None = None
    """The time to start a collective."""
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
    low_latency_efficiency: Fraction | None = None
    """The rate of NCCL's low-latency protocols over the full one; 0 if `half_rate_bytes` is set."""
    fence_seconds: Seconds | None = None
    """What the full-rate protocol adds to each hop; 0 if `half_rate_bytes` is set."""
    send_efficiency: _Share | None = None
    """Between nodes, the share of one NIC's rate that a send to one peer reaches."""
    peers: Index | None = None
    """Without a switch, how many direct links share the bandwidth; 0 if `contention` is set."""

    def build(self, preset: Link, key: str) -> Link:
        """Return the link. A stated curve over sizes or over ranks replaces the preset's own."""
        if self.ideal:
            link = ideal_link(self.bandwidth or preset.bandwidth, self.latency or 0.0)
            for name, value in _stated(self).items():
                if value != getattr(link, name):
                    message = "an ideal link has only a `bandwidth` and a `latency`"
                    raise ScenarioError(f"{message}; remove this key or `ideal`", f"{key}.{name}")
            return link
        if self.stated("contention"):
            preset = replace(preset, peers=0)
        if self.stated("half_rate_bytes"):
            preset = replace(preset, low_latency_efficiency=0.0, fence_seconds=0.0)
        return replace(preset, **_stated(self))


class FabricSection(Section):
    """This section says how the nodes are wired."""

    network: Annotated[str, one_of("network", *NETWORKS)] = NETWORKS[0]
    """`infiniband`, `roce`, `efa` or `slingshot`: whose constants `inter_node` starts from."""
    cards: Count | None = None
    """NICs per node; the default is as many of the preset's as give the bandwidth."""
    nvlink_domain: Count | None = None
    """Ranks that `intra_node` joins, if more than a node: 72 by default for a `gb200`."""
    oversubscription: _AtLeastOne = 1.0
    """A leaf switch's bandwidth to its nodes over that of its uplinks."""
    nodes_per_switch: Count = 1
    """Consecutive nodes under one leaf switch; 1 if the job is scattered."""
    rings_only: bool = False
    """As under `NCCL_ALGO=Ring`: no trees, and no reduction in a switch."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"network": value} if isinstance(value, str) else value

    def build(self, node: Node, per_node: int, network: Link) -> Fabric:
        """Return the fabric for nodes of `per_node` ranks."""
        for name in ("network", "cards", "oversubscription") if network.ideal else ():
            if self.stated(name) and getattr(self, name) != 1:
                message = "an ideal network is one plain link for each node; remove this key or"
                raise ScenarioError(f"{message} `inter_node.ideal`", f"cluster.fabric.{name}")
        if self.nvlink_domain and self.nvlink_domain % per_node:
            message = f"an NVLink domain is made of whole nodes of {per_node} ranks"
            raise ScenarioError(message, "cluster.fabric.nvlink_domain")
        if self.cards and self.cards > per_node:
            message = f"a rank drives at most one NIC, and a node has {per_node} ranks"
            raise ScenarioError(message, "cluster.fabric.cards")
        if self.nodes_per_switch > 1 and not self.stated("oversubscription"):
            message = "only matters with `oversubscription`; state that too"
            raise ScenarioError(message, "cluster.fabric.nodes_per_switch")
        usual_nics = round(min(per_node, network.bandwidth / node.nic_bandwidth))
        return Fabric(
            self.nvlink_domain or node.nvlink_domain // per_node * per_node,
            self.cards or max(1, usual_nics),
            self.nodes_per_switch,
            self.oversubscription,
            self.rings_only,
        )


class StorageSection(Section):
    """This section gives the speed of the file system."""

    bandwidth: Bandwidth | None = None
    """The bandwidth of all ranks together."""
    rank_bandwidth: Bandwidth | None = None
    """The bandwidth that one process reaches, reading or writing."""
    read_bandwidth: Bandwidth | None = None
    """The bandwidth of all ranks together when they read; the default is `bandwidth`."""


class ClusterSection(Section):
    """This section describes the machines."""

    ranks: Count
    """All the devices, each of which is one rank."""
    device: DeviceSection = DeviceSection()
    """A preset's name, or a preset with some values replaced."""
    price: Positive | None = None
    """The price of one device for an hour, in any currency."""
    calibration: str | None = None
    """A file from `zsim calibrate`, whose values the other keys replace."""
    ranks_per_node: Count | None = None
    """Devices per node; the default is the preset's usual node."""
    intra_node: LinkSection = LinkSection()
    """The link between a node's devices, per device."""
    inter_node: LinkSection = LinkSection()
    """The network, per node."""
    fabric: FabricSection = FabricSection()
    """How the nodes are wired, or just the kind of network."""
    host_memory: Capacity | None = None
    """Host memory per node."""
    host_reserve: Bytes | None = None
    """What a node's system, processes and data loaders take: by default 2 GiB, and 2 a rank."""
    host_bandwidth: Bandwidth = 100e9
    """The bandwidth of a node's host memory, which bounds an offloaded update."""
    storage: StorageSection = StorageSection()
    """The file system that checkpoints go to."""
    stragglers: Annotated[dict[str, Positive], BeforeValidator(_range_keys)] = Field(
        default_factory=dict
    )
    """For some ranks, or ranges such as `8-15`, how many times as long they compute."""
    slow_nodes: Annotated[dict[str, _AtLeastOne], BeforeValidator(_range_keys)] = Field(
        default_factory=dict
    )
    """For some nodes, or ranges of them, how many times as long bytes take over their network."""
    jitter: Fraction = 0.0
    """Relative standard deviation of every compute span."""
    seed: Index = 0
    """Seeds the jitter."""

    def build(self) -> Cluster:
        """Return the cluster, with the preset's usual node for whatever is not stated."""
        self._check_ranks()
        node = NODES[self.device.preset]
        full_node = self.ranks_per_node or node.ranks
        per_node = min(full_node, self.ranks)
        usual = network_of(self.fabric.network, node.nic_bandwidth * per_node)
        network = self.inter_node.build(usual, "cluster.inter_node")
        nodes = -(-self.ranks // per_node)
        reserve = _SYSTEM_BYTES + _PROCESS_BYTES * per_node
        return Cluster(
            device=self.device.build(),
            ranks=self.ranks,
            ranks_per_node=per_node,
            intra_node=self.intra_node.build(node.intra_node, "cluster.intra_node"),
            inter_node=network,
            fabric=self.fabric.build(node, full_node, network),
            host_reserve=reserve if self.host_reserve is None else self.host_reserve,
            host_memory=self.host_memory or node.host_memory,
            host_bandwidth=self.host_bandwidth,
            storage=Storage(**_stated(self.storage)),
            stragglers=_expanded(self.stragglers, self.ranks, "rank", "cluster.stragglers"),
            slow_nodes=_expanded(self.slow_nodes, nodes, "node", "cluster.slow_nodes"),
            jitter=self.jitter,
            seed=self.seed,
        )

    def _check_ranks(self) -> None:
        if self.ranks > MAX_RANKS:
            raise ScenarioError(f"the limit is {MAX_RANKS:,} ranks", "cluster.ranks")
        if self.jitter and self.ranks > MAX_JITTER_RANKS:
            message = f"jitter needs a process per rank, so its limit is {MAX_JITTER_RANKS} ranks"
            raise ScenarioError(message, "cluster.jitter")


def _stated(section: Section) -> dict[str, Any]:
    return {key: value for key, value in section if section.stated(key) and key != "preset"}


class CalibrationFile(Section):
    """`zsim calibrate` writes this file."""

    version: Annotated[Count, readable_up_to(CALIBRATION_VERSION)]
    cluster: dict[str, Any]


def with_calibration(cluster: Any, folder: Path) -> Any:
    """Return a `cluster` section laid over the calibration file that it names, if any."""
    if not isinstance(cluster, Mapping) or not isinstance(cluster.get("calibration"), str):
        return cluster
    path = folder / cluster["calibration"]
    with naming(path):
        fitted = parse(CalibrationFile, parse_document(read_text(path), str(path))[0]).cluster
        measured = parse(ClusterSection, {"ranks": 1} | fitted, "cluster")
    device = measured.device
    if device.stated("matmul_efficiency") and not device.stated("dispatch_seconds"):
        # Fitted without a cost for the CPU, so its efficiencies include that.
        fitted["device"] |= {"dispatch_seconds": 0}
    section = parse(ClusterSection, cluster, "cluster")
    own = section.device
    for link in _LINKS:  # An ideal link takes none of the fitted losses.
        if getattr(section, link).ideal and isinstance(fitted.get(link), Mapping):
            fitted[link] = {"bandwidth": fitted[link].get("bandwidth")}
    if section.inter_node.ideal:
        fitted["fabric"] = {"nvlink_domain": measured.fabric.nvlink_domain}
    if own.stated("preset") and own.preset != device.preset:
        message = f"is {own.preset}, but the calibration is of {device.preset}"
        raise ScenarioError(message, "cluster.device")
    stated = {k: v for k, v in cluster.items() if k != "device" or isinstance(v, Mapping)}
    both = (
        k for k in stated if isinstance(stated[k], Mapping) and isinstance(fitted.get(k), Mapping)
    )
    return fitted | stated | {key: {**fitted[key], **stated[key]} for key in both}
