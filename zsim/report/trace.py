"""The run in Chrome's trace format, for Perfetto: a process for each class of alike ranks."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from zsim.report.views.colours import CATEGORIES
from zsim.report.views.lanes import MOST_CLASSES_IN_FILES, Lane, lanes_of
from zsim.report.views.levels import ledger_of, running_levels
from zsim.result.outcome import Outcome

Event = dict[str, Any]
_MICROSECONDS = 1e6


def trace_of(outcome: Outcome) -> dict[str, Any]:
    lanes = lanes_of(outcome, whole_run=True, most=MOST_CLASSES_IN_FILES).lanes
    streams = list(dict.fromkeys(lane.stream for lane in lanes))
    events: list[Event] = []
    for lane in lanes:
        place = {"pid": int(lane.ranks[0]), "tid": streams.index(lane.stream) + 1}
        if lane.stream == streams[0]:
            events.append({"ph": "M", "name": "process_name", **place, "args": {"name": lane.who}})
            events += _memory_counters(outcome, place["pid"])
        events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": lane.stream}})
        events += _spans(lane, place)
    return {"displayTimeUnit": "ms", "traceEvents": events}


def _spans(lane: Lane, place: Event) -> Iterator[Event]:
    for span in lane.spans.to_dict("records"):
        # Both ends are rounded, so that neighbours never overlap.
        start, end = (round(span[edge] * _MICROSECONDS, 3) for edge in ("start", "end"))
        yield {
            "ph": "X",
            "name": f"wait: {span['name']}" if span["kind"] == "wait" else span["name"],
            "cat": span["kind"],
            "ts": start,
            "dur": round(end - start, 3),
            **place,
            "args": {"step": span["step"], "phase": span["phase"]},
        }


def _memory_counters(outcome: Outcome, rank: int) -> Iterator[Event]:
    """Of the events at one instant, the highest and the last."""
    ledger = ledger_of(outcome, rank)
    levels = running_levels(ledger, rank)
    used = [(i, category.value) for i, category in enumerate(CATEGORIES) if levels[:, i].any()]
    times, totals = np.array([entry.time for entry in ledger.entries]), levels.sum(axis=1)
    for same in np.split(np.arange(len(times)), np.flatnonzero(np.diff(times)) + 1):
        for event in sorted({same[totals[same].argmax()], same[-1]}):
            yield {
                "ph": "C",
                "name": "device bytes",
                "ts": round(float(times[event]) * _MICROSECONDS, 3),
                "pid": rank,
                "tid": 0,
                "args": {name: int(levels[event, column]) for column, name in used},
            }
