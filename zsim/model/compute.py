"""How long the device takes over each module, and over the update."""

from typing import NamedTuple

from zsim.hardware.devices import Device
from zsim.model.optimizers import ParameterGroup, orthogonalization_flops
from zsim.model.precision import Precision
from zsim.model.tensors import Model, Module, Segment, Tensor, elements_of
from zsim.model.workload import Recomputation, Workload


class SegmentSeconds(NamedTuple):
    """Seconds per module, in call order."""

    forward: tuple[float, ...]
    backward: tuple[float, ...]
    recompute: tuple[float, ...]
    """Empty unless the segment's forward runs again before its backward."""


def segment_seconds(
    model: Model, segment: Segment, mode: Recomputation, workload: Workload, device: Device
) -> SegmentSeconds:
    rate = device.peak_flops * device.matmul_efficiency
    products = [_product_flops(model, m, workload) / rate for m in segment.modules]
    attention = _attention_flops(model, workload) / rate if segment.is_block else 0.0
    rest = attention / len(products) + device.launch_seconds
    forward = tuple(seconds + rest for seconds in products)
    backward = tuple(
        seconds * (1 + any(t.trainable for t in module.tensors)) + 2 * rest
        for seconds, module in zip(products, segment.modules, strict=True)
    )
    again = {"none": (), "selective": (rest,) * len(products), "full": forward}
    return SegmentSeconds(forward, backward, again[mode])


def streaming_seconds(size: int, device: Device) -> float:
    """Seconds to read or write `size` bytes of device memory."""
    return size / device.memory_bandwidth


def update_cost(
    group: ParameterGroup, implementation: str, precision: Precision, device: Device
) -> tuple[int, float]:
    """Bytes of memory traffic per element, and seconds of launches per tensor."""
    moments = len(group.rule.moments) * precision.moment_bytes
    touched = precision.gradient_bytes + 2 * (
        precision.parameter_bytes + precision.master_bytes + moments
    )
    passes = 1 if implementation == "fused" else 3
    launches = 8 if implementation == "for-loop" else 0.1
    return touched * passes, launches * device.launch_seconds


def orthogonalization_seconds(tensor: Tensor, device: Device) -> float:
    return orthogonalization_flops(tensor) / (device.peak_flops * device.matmul_efficiency)


def _product_flops(model: Model, module: Module, workload: Workload) -> float:
    if module.kind in ("embedding", "norm"):
        return 0.0
    a = model.architecture
    active = a.active_experts / a.experts if a and module.kind == "experts" else 1.0
    return 2 * workload.tokens * active * elements_of(module.tensors)


def _attention_flops(model: Model, workload: Workload) -> float:
    if not (a := model.architecture):
        return 0.0
    visible = 0.5 if a.causal and workload.attention == "flash" else 1.0
    return 4 * workload.tokens * workload.sequence_length * a.heads * a.head_dim * visible
