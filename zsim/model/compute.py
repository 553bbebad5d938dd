"""How long the device takes over each module, and over the update."""

from typing import NamedTuple

from zsim.hardware.devices import Device
from zsim.model.elementwise import elementwise
from zsim.model.optimizers import ParameterGroup, orthogonalization_flops
from zsim.model.precision import Precision
from zsim.model.tensors import Model, Module, Segment, Tensor, elements_of
from zsim.model.workload import Recomputation, Workload

_KERNELS_PER_MODULE = 2


class SegmentSeconds(NamedTuple):
    """Seconds per module, in call order."""

    forward: tuple[float, ...]
    backward: tuple[float, ...]
    recompute: tuple[float, ...]
    """Empty unless the segment's forward runs again before its backward."""


def segment_seconds(
    model: Model, segment: Segment, mode: Recomputation, workload: Workload, device: Device
) -> SegmentSeconds:
    """Attention and elementwise work are spread evenly over the segment's modules."""
    count, tally = len(segment.modules), elementwise(model, segment, workload)
    attention = _attention_seconds(model, workload, device) / count if segment.is_block else 0.0
    launches = _KERNELS_PER_MODULE * device.launch_seconds
    ahead = streaming_seconds(workload.tokens * tally.forward, device) / count + launches
    back = streaming_seconds(workload.tokens * tally.backward, device) / count + 2 * launches
    # Flash attention's backward computes the scores again: five products against two.
    back += attention * (2.5 if workload.attention == "flash" else 2)
    products = [_product_seconds(model, module, workload, device) for module in segment.modules]
    forward = tuple(seconds + ahead + attention for seconds in products)
    backward = tuple(
        seconds * (1 + any(t.trainable for t in module.tensors)) + back
        for seconds, module in zip(products, segment.modules, strict=True)
    )
    cheap = ahead + attention * (workload.attention == "unfused")
    again = {"none": (), "selective": tuple(s / 2 + cheap for s in products), "full": forward}
    return SegmentSeconds(forward, backward, again[mode])


def streaming_seconds(size: float, device: Device) -> float:
    """Seconds to read or write `size` bytes of device memory."""
    return size / (device.memory_bandwidth * device.memory_efficiency)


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


def _peak(workload: Workload, device: Device) -> float:
    return device.fp32_flops if workload.precision.compute == "fp32" else device.peak_flops


def _product_seconds(model: Model, module: Module, workload: Workload, device: Device) -> float:
    """Arithmetic plus the traffic of the three matrices, which makes small products inefficient."""
    if module.kind in ("embedding", "norm"):
        return 0.0
    precision, active = workload.precision, model.active_share(module)
    tokens, weights = workload.tokens * active, elements_of(module.tensors)
    matrices = (t for t in module.tensors if len(t.shape) > 1 and t.elements)
    edges = sum(t.elements / t.shape[-1] + t.elements / t.shape[-2] for t in matrices)
    traffic = (weights + tokens * edges) * precision.compute_bytes
    if precision.autocast:
        traffic += weights * (precision.parameter_bytes + precision.compute_bytes)
    rate = _peak(workload, device) * device.matmul_efficiency
    return 2 * tokens * weights / rate + traffic / device.memory_bandwidth


def _attention_seconds(model: Model, workload: Workload, device: Device) -> float:
    """Of one block's forward."""
    if not (a := model.architecture):
        return 0.0
    flops = 4 * workload.tokens * workload.sequence_length * a.heads * a.head_dim
    if workload.attention == "unfused":
        return flops / (_peak(workload, device) * device.matmul_efficiency)
    return (
        flops * (0.5 if a.causal else 1) / (_peak(workload, device) * device.attention_efficiency)
    )
