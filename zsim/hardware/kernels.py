"""The kinds of work that a device does, and how long each takes."""

from typing import NamedTuple

from zsim.hardware.devices import Device


class Product(NamedTuple):
    """`batch` products of a `rows` x `inner` matrix with an `inner` x `columns` one."""

    rows: int
    columns: int
    inner: int
    dtype: str
    batch: int = 1
    grouped: bool = False
    """Whether each has weights and a row count of its own, as experts do."""

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.rows * self.columns * self.inner


class Attention(NamedTuple):
    """Fused attention, which never stores its scores."""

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
    """The most keys that one query sees."""
    implementation: str = "flash"
    """`flash` is the device's usual one; or `flash1`, `flash2`, `flash3`, `cudnn`."""
    backward: bool = False

    @property
    def flops(self) -> int:
        """Of forward with no mask, which is how publications count."""
        pairs = self.batch * self.heads * self.queries * self.keys
        return 2 * pairs * (self.head_dim + self.value_dim)

    @property
    def visible_share(self) -> float:
        """Of all pairs of a query and a key, those that the mask leaves."""
        reach = min(self.window or self.keys, self.keys) / self.keys
        return reach * (1 - reach / 2) if self.causal else reach


class Sweep(NamedTuple):
    """Pointwise work or a reduction, which memory bandwidth bounds."""

    bytes: int
    """Read and written."""

    @property
    def flops(self) -> int:
        return 0


Kernel = Product | Attention | Sweep


def kernel_seconds(kernel: Kernel, device: Device) -> float:
    """From the kernel's start on the device to its end."""
    if isinstance(kernel, Sweep):
        return kernel.bytes / (device.memory_bandwidth * device.memory_efficiency)
    peak = device.fp32_flops if kernel.dtype == "fp32" else device.peak_flops
    if isinstance(kernel, Attention):
        # Backward computes the scores again: five products against two.
        flops = kernel.flops * kernel.visible_share * (2.5 if kernel.backward else 1)
        return flops / (peak * device.attention_efficiency)
    rows, columns, inner = kernel[:3]
    elements = kernel.batch * (rows * inner + inner * columns + rows * columns)
    traffic = elements * (4 if kernel.dtype == "fp32" else 2)
    return kernel.flops / (peak * device.matmul_efficiency) + traffic / device.memory_bandwidth
