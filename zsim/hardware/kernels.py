"""The kinds of work that a device does, and how long each takes.

The published timings are short bursts, so a preset's two compute efficiencies are lowered by the
share of the clock that lasts through a run. A stated efficiency is taken as it is. A kernel that
was not timed on a chip keeps its ratio from other chips.
"""

import math
from typing import NamedTuple

from zsim.hardware.devices import Device
from zsim.io.errors import ScenarioError

_ELEMENT_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1, "int8": 1}
_ALIGNMENT_BYTES = 16
_UNALIGNED_RATE = 0.5
"""This is assumed. The fast kernels need rows that start on aligned addresses."""
_SCAN_RATE = 0.6
"""Gated DeltaNet reaches this share of the usual rate, by flash-linear-attention's timings."""
_SHORTEST_SPLIT = 1024
_QUERY_BLOCK = 128
_HEAD_STEP = 32
_USUAL_HEAD = 128


class Gemm(NamedTuple):
    """A GEMM multiplies a `rows` x `inner` matrix by an `inner` x `columns` one, `batch` times."""

    rows: int
    columns: int
    inner: int
    dtype: str
    batch: int = 1
    grouped: bool = False
    """Whether each has weights and a row count of its own, as experts do."""

    @property
    def flops(self) -> int:
        """Return its floating-point operations."""
        return 2 * self.batch * self.rows * self.columns * self.inner


class Attention(NamedTuple):
    """This is a fused attention kernel, which never stores its scores."""

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_dim: int
    value_dim: int
    dtype: str
    causal: bool = False
    window: int | None = None
    """One query sees at most so many keys."""
    implementation: str = "flash"
    """This is `flash` for the device's usual kernel, or `flash1`, `flash2`, `flash3`, `cudnn`."""
    backward: bool = False

    @property
    def flops(self) -> int:
        """Return forward's operations without a mask, which is how publications count."""
        pairs = self.batch * self.heads * self.queries * self.keys
        return 2 * pairs * (self.head_dim + self.value_dim)

    @property
    def visible_share(self) -> float:
        """Return the share of all pairs of a query and a key that the mask leaves."""
        reach = min(self.window or self.keys, self.keys) / self.keys
        return reach * (1 - reach / 2) if self.causal else reach


class Elementwise(NamedTuple):
    """This is a pointwise kernel or a reduction, timed by the bytes that it reads and writes."""

    bytes: int

    @property
    def flops(self) -> int:
        """Return zero, since published FLOP counts leave such kernels out."""
        return 0


class Scan(NamedTuple):
    """This is a kernel of a fused recurrence, which multiplies small tiles as it walks."""

    flops: int
    bytes: int
    dtype: str


Kernel = Gemm | Attention | Elementwise | Scan


def kernel_seconds(kernel: Kernel, device: Device) -> float:
    """Return the time from the last kernel's end to this one's, while the CPU keeps ahead."""
    rate = device.memory_bandwidth * device.memory_efficiency
    if isinstance(kernel, Elementwise):
        return device.launch_seconds + kernel.bytes / rate
    if isinstance(kernel, Scan):
        arithmetic = kernel.flops / (peak_flops(kernel.dtype, device) * device.matmul_efficiency)
        return device.launch_seconds + max(arithmetic, kernel.bytes / rate) / _SCAN_RATE
    if not kernel.flops:
        return device.launch_seconds
    if isinstance(kernel, Attention):
        return device.launch_seconds + _attention_seconds(kernel, device, rate)
    return device.launch_seconds + _gemm_seconds(kernel, device)


def peak_flops(dtype: str, device: Device) -> float:
    """Return dense operations per second, or raise a `ScenarioError` if fp8 is missing."""
    if dtype == "fp8":
        if not device.fp8_flops:
            message = f"the {device.name} has no fp8 units; they came with Hopper, Ada and MI300"
            raise ScenarioError(message, "training.matmul_dtype")
        return device.fp8_flops
    if dtype == "int8":  # Without such units, the weights are widened first.
        return device.int8_flops or device.peak_flops
    return device.fp32_flops if device.runs_as_fp32(dtype) else device.peak_flops


def _gemm_seconds(gemm: Gemm, device: Device) -> float:
    """Return a GEMM's time with the best tile size. Processors take the tiles in waves."""
    rows, columns, inner, dtype, batch, grouped = gemm[:6]
    curve, width = device.gemm, _ELEMENT_BYTES[dtype]
    rate = peak_flops(dtype, device) * device.matmul_efficiency
    if width == 1:
        rate *= curve.eight_bit_rate
    if grouped:
        rate *= curve.grouped_rate
    if width < 4 and columns * width % _ALIGNMENT_BYTES:
        rate *= _UNALIGNED_RATE
    work = min(
        _tiled_flops(gemm, 128, 256, device),
        _tiled_flops(gemm, 256, 128, device),
        _tiled_flops(gemm, 128, 128, device) / curve.medium_tile_rate,
        _tiled_flops(gemm, 64, 64, device) / curve.small_tile_rate,
    )
    traffic = batch * ((rows + columns) * inner * width + rows * columns * max(width, 2))
    return _overlapped(work / rate, traffic / device.memory_bandwidth, curve.sharpness)


def _tiled_flops(gemm: Gemm, height: int, width: int, device: Device) -> float:
    """Return what the device could have computed meanwhile, counting padding and idle slots."""
    tiles = gemm.batch * -(-gemm.rows // height) * -(-gemm.columns // width)
    # Too few tiles to fill the device are split along the inner dimension.
    splits = min(device.processors // tiles, gemm.inner // _SHORTEST_SPLIT) or 1
    tiles *= splits
    slots = tiles + device.gemm.idle_share * (-tiles % device.processors)
    return 2 * slots * height * width * (gemm.inner / splits + device.gemm.ramp_depth)


def _attention_seconds(attention: Attention, device: Device, memory_rate: float) -> float:
    """Return attention's time. A processor takes a block of queries, and walks their keys."""
    curve = next(
        (each for each in device.attention if each.implementation == attention.implementation),
        device.attention[0],
    )
    batch, heads, kv_heads, queries, keys, head_dim, value_dim, dtype = attention[:8]
    blocks = batch * heads * -(-queries // _QUERY_BLOCK)
    slots = blocks + curve.tail_waves * device.processors
    # Where the mask's edge crosses a block, the hidden half is computed too.
    walked = min(keys, keys * attention.visible_share + _QUERY_BLOCK / 2) + curve.ramp_keys
    padded = _HEAD_STEP * (math.ceil(head_dim / _HEAD_STEP) + math.ceil(value_dim / _HEAD_STEP))
    width = (padded / 2 + curve.softmax_width) / (1 + curve.softmax_width / _USUAL_HEAD)
    peak = device.fp32_flops if device.runs_as_fp32(dtype) else device.peak_flops
    flops = 4 * slots * _QUERY_BLOCK * walked * width
    # The efficiency is of forward and backward together, which count as 3.5 forwards.
    both = 3.5 * flops / (peak * device.attention_efficiency * curve.rate)
    elements = batch * (heads * queries + kv_heads * keys) * (head_dim + value_dim)
    forward = _overlapped(
        both / (1 + curve.backward_cost),
        elements * _ELEMENT_BYTES[dtype] / memory_rate,
        device.gemm.sharpness,
    )
    return forward * curve.backward_cost if attention.backward else forward


def _overlapped(arithmetic: float, traffic: float, sharpness: float) -> float:
    return math.pow(arithmetic**sharpness + traffic**sharpness, 1 / sharpness)
