"""Where one micro-batch's time, FLOPs and saved bytes go."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from zsim.hardware.devices import Device
from zsim.hardware.kernels import Attention, Gemm, Scan
from zsim.model.model import Model
from zsim.model.precision import Precision
from zsim.model.profile import ModuleWork, SegmentProfile, profiles_of
from zsim.model.tape import DeviceOp
from zsim.model.tensors import block_of
from zsim.model.timing import KernelTimer, timer_of
from zsim.model.workload import Inputs, Workload


class OperatorRow(NamedTuple):
    """A row adds up the `calls` of one operator in the same module of every block."""

    module: str
    name: str
    kind: str
    calls: int
    flops: int
    """Only forward counts."""
    saved_bytes: int
    """These calls made this much that stays until backward."""
    forward_seconds: float
    backward_seconds: float
    """This includes recomputation, and leaves out collectives."""


def operator_rows(
    model: Model, workload: Workload, device: Device, segments: Collection[int] | None = None
) -> list[OperatorRow]:
    """Return the rows in call order, for these indices into `model.segments` or for all."""
    timer, profiles = timer_of(device, workload), profiles_of(model, workload)
    prefixes = [graph.prefix for graph in model.graphs for _ in range(graph.segments)]
    prefixes = prefixes or [f"{s.name}." if s.is_block else "" for s in model.segments]
    known: dict[tuple[str, SegmentProfile], list[OperatorRow]] = {}
    totals: dict[tuple[str, str, str], list[float]] = {}
    for place, (prefix, profile) in enumerate(zip(prefixes, profiles, strict=True)):
        if segments is not None and place not in segments:
            continue
        if (key := (_in_any_block(prefix), profile)) not in known:
            known[key] = _rows(*key, timer)
        for row in known[key]:
            before = totals.get(row[:3], [0] * len(row[3:]))
            totals[row[:3]] = [old + new for old, new in zip(before, row[3:], strict=True)]
    return [OperatorRow._make((*names, *sums)) for names, sums in totals.items()]


def cpu_share(model: Model, workload: Workload, device: Device) -> float:
    """Return the share of a micro-batch's compute time in which the device waits for the CPU."""
    timer, busy, paced = timer_of(device, workload), 0.0, 0.0
    for profile, count in Counter(profiles_of(model, workload)).items():
        for calls in (profile.forward, profile.recompute, profile.backward):
            work = [item for call in calls for item in call.work]
            busy += (seconds := count * timer.seconds(work))
            paced += seconds * timer.cpu_slowdown(work)
    return 1 - busy / paced if paced else 0.0


def _rows(prefix: str, profile: SegmentProfile, timer: KernelTimer) -> list[OperatorRow]:
    def slowdown(calls: list[ModuleWork]) -> float:
        return timer.cpu_slowdown([work for call in calls for work in call.work])

    forward, again, backward = map(slowdown, (profile.forward, profile.recompute, profile.backward))
    again = again if profile.recompute else backward
    return [
        OperatorRow(
            *(_in_any_block(prefix + line.module).rstrip("."), line.name, line.kind, 1),
            *(flops_of(line.forward), line.saved),
            timer.seconds(line.forward) * forward,
            timer.seconds(line.backward) * backward + timer.seconds(line.recompute) * again,
        )
        for line in profile.lines
        if line.forward or line.backward or line.saved
    ]


def _in_any_block(module: str) -> str:
    """Turn `model.layers.3.mlp` into `model.layers.*.mlp`."""
    if not (block := block_of(module)):
        return module
    return f"{block.rstrip('0123456789')}*{module[len(block) :]}"


_ANY_PRECISION = Precision.model_validate("fp32")
_USUAL_INPUTS = Inputs()


def flops_of(work: Iterable[DeviceOp]) -> int:
    """Return the FLOPs as papers count them: attention unmasked, and twice that in backward."""
    total = 0
    for kernel in work:
        if isinstance(kernel, Gemm | Scan):
            total += kernel.flops
        elif isinstance(kernel, Attention):
            total += kernel.flops * (2 if kernel.backward else 1)
    return total


def flops_per_token(model: Model, sequence_length: int, inputs: Inputs = _USUAL_INPUTS) -> float:
    """Return the FLOPs of forward and backward for one token, with nothing recomputed."""
    micro_batch = model.traced_with.micro_batch if model.traced_with else 1
    plain = Workload(
        sequence_length, micro_batch, _ANY_PRECISION, recurrence="fused", inputs=inputs
    )
    total = sum(
        count * flops_of(work for line in profile.lines for work in (*line.forward, *line.backward))
        for profile, count in Counter(profiles_of(model, plain)).items()
    )
    return total / plain.tokens
