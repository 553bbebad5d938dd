"""Turns a pass's work into seconds on a device, and says what runs beside which collective."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from zsim.hardware.devices import Device
from zsim.hardware.kernels import Kernel, Sweep, kernel_seconds
from zsim.model.profile import Call
from zsim.model.tape import Exchange, Work
from zsim.model.workload import Workload


class Stretch(NamedTuple):
    """Start the `exchanges`, compute, and then wait for them."""

    seconds: float
    weight_seconds: float = 0.0
    """Compute besides `seconds`, which serves only the weights' gradients."""
    exchanges: tuple[Exchange, ...] = ()


Stretches = tuple[Stretch, ...]


class Clock:
    """Times kernels on one device."""

    def __init__(self, device: Device, dispatch_seconds: float) -> None:
        self.device, self.dispatch_seconds = device, dispatch_seconds
        self._seconds: dict[tuple[type, Kernel], float] = {}

    def seconds(self, work: Iterable[Work]) -> float:
        """Of the kernels in `work`, one after the other."""
        return sum(self._kernel(item) for item in work if not isinstance(item, Exchange))

    def stretches(self, calls: Sequence[Call]) -> list[Stretches]:
        """For each call of one pass through a segment."""
        pace = self.pace([item for call in calls for item in call.work])
        return [self._stretches(call, pace) for call in calls]

    def pace(self, work: Sequence[Work]) -> float:
        """At least 1: how much longer `work` takes because the CPU cannot issue it fast enough."""
        busy = self.seconds(work)
        return max(1.0, len(work) * self.dispatch_seconds / busy) if busy else 1.0

    def _kernel(self, kernel: Kernel) -> float:
        if (key := (type(kernel), kernel)) not in self._seconds:
            self._seconds[key] = kernel_seconds(kernel, self.device)
        return self._seconds[key]

    def _stretches(self, call: Call, pace: float) -> Stretches:
        beside = _companions(call.work)
        overlapped = {index for indices in beside.values() for index in indices}
        stretches = [Stretch(0.0)]

        def compute(
            seconds: float, for_weights: bool, exchanges: tuple[Exchange, ...] = ()
        ) -> None:
            if exchanges or stretches[-1].exchanges:
                stretches.append(Stretch(0.0, 0.0, exchanges))
            last = stretches[-1]
            if for_weights:
                stretches[-1] = last._replace(weight_seconds=last.weight_seconds + seconds)
            else:
                stretches[-1] = last._replace(seconds=last.seconds + seconds)

        for index, item in enumerate(call.work):
            if isinstance(item, Exchange):
                if index not in overlapped:
                    compute(0.0, False, (item,))
                continue
            seconds, for_weights = self._kernel(item) * pace, index in call.for_weights
            exchanges = tuple(beside.get(index, {}).values())
            # Cut into pieces, one piece of the product runs before or after all of the transfer.
            if pieces := max((e.pieces for e in exchanges), default=0):
                compute(seconds / pieces, for_weights)
                seconds -= seconds / pieces
            compute(seconds, for_weights, exchanges)
        return tuple(s for s in stretches if any(s)) or (Stretch(0.0),)


_clock = lru_cache(maxsize=16)(Clock)


def clock_of(device: Device, workload: Workload) -> Clock:
    cost = device.wrapper_cost if workload.split.wrapped_kernels else 1
    return _clock(device, device.dispatch_seconds * cost)


def _companions(work: Sequence[Work]) -> dict[int, dict[int, Exchange]]:
    """The exchanges beside each product or attention kernel, both by their place in `work`."""
    beside: dict[int, dict[int, Exchange]] = {}
    for index, item in enumerate(work):
        if isinstance(item, Exchange) and item.beside:
            places = range(index + 1, len(work)) if item.beside == "next" else range(index, -1, -1)
            kernels = (i for i in places if not isinstance(work[i], Exchange | Sweep))
            if (kernel := next(kernels, None)) is not None:
                beside.setdefault(kernel, {})[index] = item
    return beside
