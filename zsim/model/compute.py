"""How long the device takes over the update, and over copies."""

from zsim.hardware.devices import Device
from zsim.hardware.kernels import peak_flops
from zsim.model.optimizers import ParameterGroup, orthogonalization_flops
from zsim.model.precision import Precision
from zsim.model.tensors import Tensor

_ADAFACTOR_TRAFFIC, _ADAFACTOR_KERNELS = 114, 27
"""Counted in Hugging Face's, which is a chain of fp32 operators on one tensor at a time."""


def streaming_seconds(size: float, device: Device) -> float:
    """Seconds to read or write `size` bytes of device memory."""
    return size / (device.memory_bandwidth * device.memory_efficiency)


def update_cost(
    group: ParameterGroup, implementation: str, precision: Precision, device: Device
) -> tuple[int, float]:
    """Bytes of memory traffic per element, and seconds of launches per tensor."""
    if group.rule.storage == "factors":
        return _ADAFACTOR_TRAFFIC, _ADAFACTOR_KERNELS * device.launch_seconds
    moments = len(group.rule.moments) * group.moment_width(precision)
    touched = precision.gradient_bytes + 2 * (
        precision.parameter_bytes + precision.master_bytes + moments
    )
    if group.paged or group.rule.storage == "8 bits":  # bitsandbytes: a kernel for each tensor.
        return touched, device.launch_seconds
    passes = 1 if implementation == "fused" else 3
    launches = 8 if implementation == "for-loop" else 0.1
    return touched * passes, launches * device.launch_seconds


def orthogonalization_seconds(tensor: Tensor, device: Device) -> float:
    return orthogonalization_flops(tensor) / (peak_flops("bf16", device) * device.matmul_efficiency)
