"""This module reads torch.profiler traces."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zsim.calibration.measurements import Measurements, TimedCollective, is_time, op_named
from zsim.io.errors import ScenarioError

Event = dict[str, Any]
_WIDTHS = {
    **dict.fromkeys(("double", "long"), 8),
    **dict.fromkeys(("bfloat", "half", "short"), 2),
    **dict.fromkeys(("float8", "char", "byte", "bool"), 1),
}


def read_trace(path: Path, trace: Any, ranks: int | None) -> Measurements:
    """Return a trace's collectives and step times. `ranks` counts if it has no world size."""
    try:
        found = _measurements(trace, ranks, path.name)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ScenarioError(f"not a torch.profiler trace ({error!r:.60})", file=str(path)) from None
    if not found.samples:
        message = "no collective with a size and known ranks; record with record_shapes=True"
        if not found.step_times:
            raise ScenarioError(f"{message}, or give --ranks", file=str(path))
        found.notes.append(f"{path.name} has {message}, or give --ranks.")
    return found


def _measurements(trace: Any, ranks: int | None, name: str) -> Measurements:
    events = [event for event in trace["traceEvents"] if event.get("ph") == "X"]
    job, devices = trace.get("distributedInfo", {}), trace.get("deviceProperties") or []
    found = Measurements(device=str(devices[0]["name"]) if devices else None)
    found.ranks = int(job.get("world_size") or ranks or 0) or None
    if job.get("backend") == "gloo":
        found.device = "cpu"
    per_node, unplaced = len(devices) if len(devices) > 1 else None, 0
    for call, timed in _collectives(events):
        details = call.get("args", {})
        if not (op := op_named(details.get("Collective name") or call["name"].partition(":")[2])):
            continue
        group = int(details.get("Group size") or found.ranks or 0)
        size = _input_bytes(details) * (group if op == "all_gather" else 1)
        stride = _stride(details, group, found.ranks or group, per_node)
        sample = TimedCollective(op, size, group, per_node, timed["dur"] * 1e-6, stride or 1)
        if sample.is_usable and stride:
            found.samples.append(sample)
        unplaced += sample.is_usable and not stride
    if unplaced:
        found.notes.append(
            f"{name}: {unplaced:,} collectives are left out, since their groups' ranks are not "
            "recorded or not evenly spaced."
        )
    on_host = (e for e in events if not e.get("cat", "").startswith("gpu"))
    steps = (e["dur"] * 1e-6 for e in on_host if e["name"].startswith("ProfilerStep"))
    found.step_times = list(filter(is_time, steps))
    return found


def _stride(details: Event, size: int, world: int, per_node: int | None) -> int | None:
    """Return how far apart a group's ranks are, or None if its place on the nodes is not known.

    PyTorch writes a long list as `[0, 8, ..., 504]`, and may leave that of all ranks empty.
    """
    listed = [*map(int, re.findall(r"\d+", str(details.get("Process Group Ranks", ""))))]
    if len(listed) < 2:
        return 1 if size == world or world <= (per_node or 0) else None
    first, stride = listed[0], listed[1] - listed[0]
    if stride < 1 or size < 2 or first % (size * stride) >= stride:
        return None
    even = range(first, first + size * stride, stride)
    return stride if listed == [*even[: len(listed) - 1], even[-1]] else None


def _collectives(events: list[Event]) -> Iterator[tuple[Event, Event]]:
    """Yield the event that describes each collective, and the one that times it."""
    calls: defaultdict[Any, list[Event]] = defaultdict(list)
    launches = {}
    for event in sorted(events, key=lambda event: event["ts"]):
        category = event.get("cat", "").lower()
        if event["name"].startswith("gloo:"):
            yield event, event
        elif event["name"].startswith("nccl:") and not category.startswith("gpu"):
            calls[event["tid"]].append(event)
        elif "runtime" in category or "driver" in category:
            launches[event.get("args", {}).get("correlation")] = event
    kernels = (e for e in events if e.get("cat", "").lower() == "kernel" and "nccl" in e["name"])
    for kernel in kernels:
        if "In msg nelems" in kernel["args"]:
            yield kernel, kernel
        elif launch := launches.get(kernel["args"].get("correlation")):
            # Older traces name every kernel SendRecv; the call that launched it knows better.
            own = calls[launch["tid"]]
            index = bisect_right(own, launch["ts"], key=lambda call: call["ts"]) - 1
            if index >= 0 and launch["ts"] <= own[index]["ts"] + own[index]["dur"]:
                yield own[index], kernel


def _input_bytes(details: Event) -> int:
    if "In msg nelems" in details:
        elements, dtype = details["In msg nelems"], details["dtype"]
    elif details.get("Input Dims"):
        elements, dtype = math.prod(details["Input Dims"][0]), details["Input type"][0]
    else:
        return 0
    return int(elements) * next((n for word, n in _WIDTHS.items() if word in dtype.lower()), 4)
