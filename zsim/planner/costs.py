"""What each segment of a rank's model is sure to cost, worked out without the engine."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zsim.hardware.collectives import collective_cost
from zsim.job.job import Job
from zsim.model.model import Model
from zsim.model.optimizers import update_cost
from zsim.model.profile import ModuleWork, SegmentProfile
from zsim.model.tape import LayerCollective
from zsim.model.tensors import Tensor
from zsim.model.timing import streaming_seconds, timer_of

Column = NDArray[np.float64]


class Work(NamedTuple):
    """Of one micro-batch, for each segment: seconds, and then bytes."""

    forward: Column
    backward: Column
    input_half: Column
    """Of backward, without the weights' gradients."""
    saved: Column
    held_for_weights: Column
    forward_peak: Column
    backward_peak: Column
    """Above what forward left."""


class State(NamedTuple):
    """Of a rank's weights before any sharding over data, for each segment."""

    trained: Column
    """Elements."""
    weights: Column
    """Bytes, as forward reads them."""
    dense_weights: Column
    """Those of `weights` that belong to a block, and to no expert."""
    experts: Column
    """The share of `weights` that belongs to experts."""
    master: Column
    moments: Column
    update: Column
    """Seconds."""


def work_of(job: Job, model: Model, profiles: Sequence[SegmentProfile]) -> Work:
    """`model` is the local one. Collectives inside layers count as if they had the links alone."""
    cluster, counted = job.cluster, job.settings.training.activation_memory is None

    @cache
    def exchange_seconds(exchange: LayerCollective) -> float:
        group = cluster.mesh.group(*exchange.axes)
        return collective_cost(cluster, exchange.op, int(exchange.bytes), group).seconds

    @cache
    def figures(profile: SegmentProfile, goes_back: bool) -> tuple[float, ...]:
        forward, _ = _seconds(job, profile.forward, exchange_seconds)
        again, _ = _seconds(job, profile.recompute, exchange_seconds)
        backward, input_half = _seconds(job, profile.backward, exchange_seconds)
        times = (forward, again + backward, again + input_half) if goes_back else (forward, 0, 0)
        if not (counted and goes_back):
            return *times, 0, 0, 0, 0
        calls = (*profile.recompute, *profile.backward)
        highest = max(
            (level.bytes for c in calls for level in (c.lead, c.peak) if level), default=0
        )
        held = min(profile.held_for_weights, profile.saved.activations)
        return *times, profile.saved.bytes, held, profile.forward_peak.bytes, max(highest, 0)

    first = next(n for n, s in enumerate(model.segments) if any(t.trainable for t in s.tensors))
    rows = [figures(profile, number >= first) for number, profile in enumerate(profiles)]
    return Work(*np.array(rows, float).T)


def _seconds(
    job: Job, calls: Sequence[ModuleWork], exchange_seconds: Callable[[LayerCollective], float]
) -> tuple[float, float]:
    """Of a pass through a segment: whole, and without what serves only the weights' gradients."""
    device = job.cluster.device

    def stretch(compute: float, exchanges: Sequence[LayerCollective]) -> float:
        transfers = [exchange_seconds(exchange) for exchange in exchanges]
        if not compute or not transfers:
            return compute + sum(transfers)
        longest = max(transfers)
        return max(compute + min(compute, longest) * device.overlap_slowdown, longest)

    whole = half = 0.0
    for stretches in timer_of(device, job.workload).spans(calls):
        for seconds, weight_seconds, exchanges in stretches:
            whole += stretch(seconds + weight_seconds, exchanges)
            half += stretch(seconds, exchanges)
    return whole, half


def state_of(job: Job, model: Model) -> State:
    """A tied weight counts where it is first used. Paged moments may leave the device."""
    precision, device, optimizer = job.precision, job.cluster.device, job.settings.optimizer
    moments: dict[Tensor, int] = {}
    traffic: dict[Tensor, int] = {}
    for group in optimizer.build(model):
        width = 0 if group.paged else len(group.rule.moments) * group.moment_width(precision)
        touched, _ = update_cost(group, optimizer.implementation, precision, device)
        moments |= dict.fromkeys(group.trainable, width)
        traffic |= dict.fromkeys(group.trainable, touched)
    rows, seen = [], set()
    for segment in model.segments:
        own = [t for t in dict.fromkeys(segment.tensors) if t not in seen]
        seen.update(own)
        trained = [t for t in own if t.trainable]
        elements, weights = sum(t.elements for t in trained), precision.weight_bytes(own)
        experts = precision.weight_bytes([t for t in own if t.is_expert])
        rows.append(
            (
                elements,
                weights,
                weights - experts if segment.is_block else 0,
                experts / weights if weights else 0,
                elements * precision.master_bytes,
                sum(t.elements * moments[t] for t in trained),
                streaming_seconds(sum(t.elements * traffic[t] for t in trained), device),
            )
        )
    return State(*np.array(rows, float).T)
