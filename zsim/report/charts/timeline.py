"""The steady step in time: each kind of rank's lanes, and each pipeline stage's passes."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zsim.io.units import format_bytes, format_seconds
from zsim.report import sentences
from zsim.report.charts.chart import Axis, Boxes, Chart, Dots, Heading, Labels, Mark, time_unit
from zsim.report.charts.colours import INK, PASS_COLOURS
from zsim.report.charts.spans import (
    HALF_LANE,
    STALLED,
    TOUCHING,
    lanes_of,
    span_marks,
    steady_spans,
    thinned,
)
from zsim.report.console import TextTable
from zsim.report.excerpt import class_name, faults_of, select_ranks
from zsim.report.traffic import largest_first, sender, span_text, waiting_sentence
from zsim.result import tables
from zsim.result.outcome import Outcome

_MOST_CLASSES = 8
_HEADING_ROWS = 0.9
_UNDERLINE = (0.42, 0.5)
"""The critical path is drawn this far below the middle of a lane."""
Intervals = NDArray[np.float64]
"""Each row is a start and an end. The rows ascend and do not touch."""
_PASS_NAMES = {"F": "forward", "B": "backward", "I": "input gradient", "W": "weight gradient"}
_HALF_ROW = 0.4
_DRAWN = 0.96
"""A sliver is left off, so that passes of one kind can be told apart."""
_MOST_DETAILS = 5000
"""More passes than this are too narrow for labels and tooltips."""


def timeline_chart(outcome: Outcome) -> Chart:
    """Chart the steady step, with lanes for each class of alike ranks."""
    selection = select_ranks(outcome, _MOST_CLASSES)
    table = steady_spans(outcome, selection.ranks)
    unit, scale = time_unit(outcome.step_time)
    placed, ticks, headings = [], [], []
    rows: list[list[str]] = []
    row = 0.0
    stages = outcome.job.mesh.coordinates("pipeline")
    slow = {ranks[0] for ranks in selection.classes if faults_of(outcome.job.cluster, ranks)}
    for ranks in sorted(selection.classes, key=lambda r: -1 if r[0] in slow else stages[r[0]]):
        of_rank, who = table[table["rank"] == ranks[0]], class_name(outcome, ranks)
        headings.append(Heading(who, row - 0.42, strong=ranks[0] in slow))
        placed.append(_stalls(of_rank).assign(row=row))
        for name, lane in lanes_of(of_rank):
            placed.append(lane.assign(row=row))
            ticks.append((row, name))
            rows += _totals(f"{who}, {name}", lane)
            row += 1
        row += _HEADING_ROWS
    spans = pd.concat(placed)
    marks: list[Mark] = [
        *span_marks(spans, scale),
        *_critical_path(spans, scale),
        *_largest(spans[spans["rank"] == selection.ranks[0]], scale),
    ]
    earliest = min(0.0, table.loc[table["kind"] != "wait", "start"].min())
    remarks = [sentences.split_sentence(outcome), waiting_sentence(outcome)]
    subtitle = " ".join(f"{sentences.capitalized(text)}." for text in remarks if text)
    return Chart(
        f"{sentences.short_job(outcome)}: {format_seconds(outcome.step_time)} a step",
        f"{subtitle} {selection.remark}".strip(),
        Axis(
            f"time in step {outcome.steady_step} ({unit})",
            (earliest * scale, outcome.step_time * scale),
        ),
        Axis(limits=(row - _HEADING_ROWS - 0.3, -1.2), ticks=ticks, grid=False),
        marks,
        TextTable(
            ("lane", "doing", "spans", "bytes", "time", "exposed", "on the critical path"), rows
        ),
        height=(0.42 if len(ticks) <= 6 else 0.26) * row,
        headings=headings,
        views=_phase_views(table[table["rank"] == selection.ranks[0]], scale),
    )


def _stalls(spans: pd.DataFrame) -> pd.DataFrame:
    """Return the spans in which one rank transfers and does not compute."""
    kind = spans["kind"]
    stalls = _without(_covered(spans[kind == "transfer"]), _covered(spans[kind == "compute"]))
    return _as_spans(stalls).assign(role=STALLED, critical=False)


def _as_spans(intervals: Intervals) -> pd.DataFrame:
    start, end = intervals.T
    return pd.DataFrame({"start": start, "end": end, "seconds": end - start})


def _critical_path(spans: pd.DataFrame, scale: float) -> Iterator[Boxes]:
    lanes = spans[spans["critical"]].groupby("row")
    pieces = [_as_spans(_covered(lane)).assign(row=lane["row"].iloc[0]) for _, lane in lanes]
    if pieces:
        path = thinned(pd.concat(pieces).assign(role="critical path"))
        start, seconds, row = path[["start", "seconds", "row"]].to_numpy().T
        below = (row + depth for depth in _UNDERLINE)
        yield Boxes("critical path", INK, start * scale, (start + seconds) * scale, *below)


def _largest(spans: pd.DataFrame, scale: float) -> Iterator[Dots]:
    transfers = spans[spans["kind"] == "transfer"]
    order = largest_first(transfers["bytes"].to_numpy(np.int64), transfers["exposed"].to_numpy())
    for span in transfers.iloc[order[:1]].to_dict("records"):
        name = f"largest transfer: {format_bytes(span['bytes'])}, sent by {sender(span)}"
        middle = (span["start"] + span["end"]) / 2 * scale
        yield Dots(
            name, INK, [middle], [span["row"] - HALF_LANE], "diamond", tips=[span_text(span)]
        )


def _totals(lane: str, spans: pd.DataFrame) -> Iterator[list[str]]:
    for role, group in spans.groupby("role", sort=False):
        moves = group["kind"].iloc[0] == "transfer"
        yield [
            lane,
            str(role),
            f"{len(group):,}",
            format_bytes(group["bytes"].sum()) if moves else "",
            format_seconds(group["seconds"].sum()),
            format_seconds(group["exposed"].sum()) if moves else "",
            format_seconds(group.loc[group["critical"], "seconds"].sum()),
        ]


def _phase_views(spans: pd.DataFrame, scale: float) -> list[tuple[str, float, float]]:
    """Return zooms to the first forward pass, the last backward pass and the update."""
    computing = spans[spans["kind"] == "compute"]
    passes = computing.groupby(
        (computing["phase"] != computing["phase"].shift()).to_numpy().cumsum()
    )
    edges = passes.agg(phase=("phase", "first"), start=("start", "min"))
    edges["end"] = edges["start"].shift(-1, fill_value=spans["end"].max())
    views = []
    for phase, group in edges.groupby("phase", sort=False):
        chosen = group.iloc[0 if phase == "forward" else -1]
        views.append((str(phase), chosen["start"] * scale, chosen["end"] * scale))
    return views


def _covered(spans: pd.DataFrame) -> Intervals:
    """Return the intervals that any of `spans` covers."""
    if spans.empty:
        return np.empty((0, 2))
    ordered = spans.sort_values("start")
    starts, ends = ordered["start"].to_numpy(), ordered["end"].cummax().to_numpy()
    apart = starts[1:] > ends[:-1] + TOUCHING
    return np.column_stack([starts[np.r_[True, apart]], ends[np.r_[apart, True]]])


def _without(kept: Intervals, removed: Intervals) -> Intervals:
    edges = np.unique(np.r_[kept.ravel(), removed.ravel()])
    pieces = np.column_stack([edges[:-1], edges[1:]])
    middles = pieces.mean(axis=1)
    inside = _holds(kept, middles) & ~_holds(removed, middles)
    return pieces[inside & (np.diff(edges) > TOUCHING)]


def _holds(intervals: Intervals, moments: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return which moments are inside, which they are after an odd number of edges."""
    return np.asarray(np.searchsorted(intervals.ravel(), moments) % 2 == 1)


def pipeline_chart(outcome: Outcome) -> Chart:
    """Chart the steady step's passes, with a row for each pipeline stage."""
    passes = tables.passes(outcome)
    origin, end = passes["start"].min(), outcome.steady_window[1]
    passes = passes.assign(seconds=passes["end"] - passes["start"], start=passes["start"] - origin)
    unit, scale = time_unit(end - origin)
    stages, bubble = passes["pipeline_rank"].max() + 1, outcome.step_parts.bubble
    detailed = len(passes) <= _MOST_DETAILS
    marks: list[Mark] = []
    for kind, name in _PASS_NAMES.items():
        of_kind = passes[passes["kind"] == kind]
        if of_kind.empty:
            continue
        left, rows = of_kind["start"].to_numpy() * scale, of_kind["pipeline_rank"].to_numpy()
        right = left + of_kind["seconds"].to_numpy() * scale
        tips = _pass_tips(of_kind, name) if detailed else []
        sides = left, left + _DRAWN * (right - left), rows - _HALF_ROW, rows + _HALF_ROW
        marks.append(Boxes(name, PASS_COLOURS[kind], *sides, tips=tips))
        if tips:
            texts = of_kind["micro_batch"].astype(str).tolist()
            marks.append(Labels("", PASS_COLOURS[kind], left, right, rows, texts))
    if len(second := passes[passes["chunk"] % 2 == 1]):
        left, rows = second["start"].to_numpy() * scale, second["pipeline_rank"].to_numpy()
        right = left + _DRAWN * second["seconds"].to_numpy() * scale
        name = "a rank's second chunk" if passes["chunk"].max() == 1 else "every other chunk"
        marks.append(Boxes(name, INK, left, right, rows + _HALF_ROW - 0.08, rows + _HALF_ROW))
    schedule = f", {outcome.job.settings.parallel.schedule}" if stages > 1 else ""
    numbers = " A number, where it has room, is a micro-batch." if detailed else ""
    ticks = [(stage, str(stage)) for stage in range(0, stages, int(np.ceil(stages / 16)))]
    title = f"The pipeline's bubble is {bubble / outcome.step_time:.1%} of the step"
    return Chart(
        title if stages > 1 else "The job has no pipeline, and so no bubble",
        f"{sentences.short_job(outcome)}{schedule}.{numbers}",
        Axis(f"time in step {outcome.steady_step} ({unit})", (0, (end - origin) * scale)),
        Axis("pipeline rank", (stages - 0.4, -0.6), ticks, grid=False),
        marks,
        _stage_totals(passes, outcome.step_time),
        height=min(4.5, 0.6 + 0.32 * stages),
    )


def _pass_tips(passes: pd.DataFrame, name: str) -> list[str]:
    return [
        f"{name} of micro-batch {each['micro_batch']}, chunk {each['chunk']}\n"
        f"{format_seconds(each['seconds'])} on pipeline rank {each['pipeline_rank']}"
        for each in passes.to_dict("records")
    ]


def _stage_totals(passes: pd.DataFrame, step_time: float) -> TextTable:
    rows = [
        [
            f"pipeline rank {stage}",
            f"{len(group):,}",
            format_seconds(group["start"].min()),
            format_seconds(group["seconds"].sum()),
            format_seconds(step_time - group["seconds"].sum()),
        ]
        for stage, group in passes.groupby("pipeline_rank")
    ]
    return TextTable(("stage", "passes", "starts at", "in passes", "rest of the step"), rows)
