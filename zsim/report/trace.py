"""The run in Chrome's trace format, for Perfetto: a process for each class of alike ranks."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from zsim.report.charts.colours import CATEGORIES
from zsim.report.charts.spans import lanes_of
from zsim.report.excerpt import Excerpt, class_name
from zsim.report.traffic import SpanRow, awaited
from zsim.result import tables
from zsim.result.outcome import Outcome
from zsim.result.timeline import DRAWN_COLUMNS

Event = dict[str, Any]
_MICROSECONDS = 1e6
_DETAILS = {
    "compute": ("name", "step", "phase", "critical"),
    "wait": ("name", "step", "phase", "waits_for"),
    "transfer": (
        *("name", "step", "phase", "op", "bytes", "root", "group", "group_size", "axis", "link"),
        *("tensors", "exposed", "critical", "calls", "slow_node"),
    ),
}


def trace_of(outcome: Outcome, excerpt: Excerpt) -> dict[str, Any]:
    """Return the excerpt's spans and device memory as a document in Chrome's trace format."""
    selection = excerpt.selection
    table = tables.timeline(outcome, selection.ranks, excerpt.steady_phases, DRAWN_COLUMNS)
    events: list[Event] = []
    for order, ranks in enumerate(selection.classes):
        process = {"pid": int(ranks[0]), "tid": 0}
        events += [
            _metadata("process_name", process, name=class_name(outcome, ranks)),
            _metadata("process_sort_index", process, sort_index=order),
            *_memory_counters(outcome, process["pid"], excerpt),
        ]
        threads = [
            (f"{name}: {stream}" if lane["stream"].nunique() > 1 else name, spans)
            for name, lane in lanes_of(table[table["rank"] == ranks[0]])
            for stream, spans in lane.groupby("stream")
        ]
        for number, (name, spans) in enumerate(threads, 1):
            thread = process | {"tid": number}
            events.append(_metadata("thread_name", thread, name=name))
            events += (_slice(span) | thread for span in spans.to_dict("records"))
    remarks = {"otherData": {"ranks": excerpt.remark}} if excerpt.remark else {}
    return {"displayTimeUnit": "ms", **remarks, "traceEvents": events}


def rows_within(table: pd.DataFrame, excerpt: Excerpt, steady_step: int) -> pd.DataFrame:
    """Return the rows whose `step` and `phase` the excerpt keeps."""
    if excerpt.steady_phases is None:
        return table
    return table[(table["step"] == steady_step) & table["phase"].isin(excerpt.steady_phases)]


def _metadata(kind: str, place: Event, **details: object) -> Event:
    return {"ph": "M", "name": kind, **place, "args": details}


def _slice(span: SpanRow) -> Event:
    # Both ends are rounded, so that neighbours never overlap.
    start, end = (round(span[edge] * _MICROSECONDS, 3) for edge in ("start", "end"))
    details = {key: span[key] for key in _DETAILS[span["kind"]]}
    return {
        "ph": "X",
        "name": _title(span),
        "cat": span["kind"],
        "ts": start,
        "dur": round(end - start, 3),
        "args": {key: value for key, value in details.items() if pd.notna(value)},
    }


def _title(span: SpanRow) -> str:
    """Perfetto colours a slice by its name, so a collective is named for its operation."""
    if span["kind"] == "wait":
        return f"wait for {awaited(span)}"
    name = str(span["name"] if span["group_size"] is None else span["op"])
    return f"{name}, {span['calls']:,} calls" if span["calls"] > 1 else name


def _memory_counters(outcome: Outcome, rank: int, excerpt: Excerpt) -> Iterator[Event]:
    """Yield the memory counters. Of the changes at one instant, only the highest and last show."""
    events = rows_within(tables.levels(outcome, "device", rank), excerpt, outcome.steady_step)
    used = [c.value for c in CATEGORIES if events[c.value].any()]
    totals = events[used].sum(axis=1).groupby(events["time"])
    shown = events.loc[sorted({*totals.idxmax(), *totals.tail(1).index})]
    for time, levels in zip(shown["time"], shown[used].to_dict("records"), strict=True):
        place = {"ts": round(time * _MICROSECONDS, 3), "pid": rank, "tid": 0}
        yield {"ph": "C", "name": "device bytes", **place, "args": levels}
