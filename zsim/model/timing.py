"""Turns a pass's kernels into seconds on a device, and finds which collectives they overlap."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from zsim.hardware.devices import Device
from zsim.hardware.kernels import Elementwise, Kernel, kernel_seconds
from zsim.model.profile import ModuleWork
from zsim.model.tape import DeviceOp, LayerCollective
from zsim.model.workload import Workload


class ComputeSpan(NamedTuple):
    """In a span a rank starts the `collectives`, computes, and then waits for them."""

    seconds: float
    weight_seconds: float = 0.0
    """This compute, besides `seconds`, serves only the weights' gradients."""
    collectives: tuple[LayerCollective, ...] = ()


ComputeSpans = tuple[ComputeSpan, ...]


class KernelTimer:
    """A timer gives the time of kernels on one device, and remembers each."""

    def __init__(self, device: Device, dispatch_seconds: float) -> None:
        self.device, self.dispatch_seconds = device, dispatch_seconds
        self._seconds: dict[tuple[type, Kernel], float] = {}

    def seconds(self, work: Iterable[DeviceOp]) -> float:
        """Return the time of the kernels in `work`, one after the other, without collectives."""
        return sum(self._kernel(item) for item in work if not isinstance(item, LayerCollective))

    def spans(self, calls: Sequence[ModuleWork]) -> list[ComputeSpans]:
        """Return the spans of each module in one pass through a segment."""
        slowdown = self.cpu_slowdown([item for call in calls for item in call.work])
        return [self._spans(call, slowdown) for call in calls]

    def cpu_slowdown(self, work: Sequence[DeviceOp]) -> float:
        """Return the factor, at least 1, by which the CPU's launch rate slows `work`."""
        busy = self.seconds(work)
        return max(1.0, len(work) * self.dispatch_seconds / busy) if busy else 1.0

    def _kernel(self, kernel: Kernel) -> float:
        if (key := (type(kernel), kernel)) not in self._seconds:
            self._seconds[key] = kernel_seconds(kernel, self.device)
        return self._seconds[key]

    def _spans(self, call: ModuleWork, slowdown: float) -> ComputeSpans:
        beside = _overlapping(call.work)
        overlapped = {index for indices in beside.values() for index in indices}
        spans = [ComputeSpan(0.0)]

        def compute(seconds: float, for_weights: bool, *collectives: LayerCollective) -> None:
            if collectives or spans[-1].collectives:
                spans.append(ComputeSpan(0.0, 0.0, collectives))
            last = spans[-1]
            if for_weights:
                spans[-1] = last._replace(weight_seconds=last.weight_seconds + seconds)
            else:
                spans[-1] = last._replace(seconds=last.seconds + seconds)

        for index, item in enumerate(call.work):
            if isinstance(item, LayerCollective):
                if index not in overlapped:
                    compute(0.0, False, item)
                continue
            seconds, for_weights = self._kernel(item) * slowdown, index in call.for_weights
            collectives = tuple(beside.get(index, {}).values())
            # Pipelined in pieces, one piece of the GEMM runs before or after all of the transfer.
            if pieces := max((e.pieces for e in collectives), default=0):
                compute(seconds / pieces, for_weights)
                seconds -= seconds / pieces
            compute(seconds, for_weights, *collectives)
        return tuple(s for s in spans if any(s)) or (ComputeSpan(0.0),)


_timer = lru_cache(maxsize=16)(KernelTimer)


def timer_of(device: Device, workload: Workload) -> KernelTimer:
    """Return the shared timer for this device and the workload's cost of launching a kernel."""
    cost = device.wrapper_cost if workload.split.wrapped_kernels else 1
    return _timer(device, device.dispatch_seconds * cost)


def _overlapping(work: Sequence[DeviceOp]) -> dict[int, dict[int, LayerCollective]]:
    """Return the collectives that overlap each kernel, both by their index in `work`."""
    beside: dict[int, dict[int, LayerCollective]] = {}
    for index, item in enumerate(work):
        if isinstance(item, LayerCollective) and item.overlaps:
            is_before = item.overlaps == "next"
            places = range(index + 1, len(work)) if is_before else range(index, -1, -1)
            kernels = (i for i in places if not isinstance(work[i], LayerCollective | Elementwise))
            if (kernel := next(kernels, None)) is not None:
                beside.setdefault(kernel, {})[index] = item
    return beside


def streaming_seconds(size: float, device: Device) -> float:
    """Return the time to read or write `size` bytes of device memory."""
    return size / (device.memory_bandwidth * device.memory_efficiency)
