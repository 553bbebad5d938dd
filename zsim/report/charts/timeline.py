"""The steady step: for each class of alike ranks, its compute and a lane per communicator."""

from collections.abc import Iterator

import pandas as pd

from zsim.io.units import format_bytes, format_seconds
from zsim.report import sentences
from zsim.report.charts.chart import Axis, Boxes, Chart, Dots, Heading, Mark, Table
from zsim.report.charts.scales import time_unit
from zsim.report.charts.spans import HALF_LANE, STALLED, span_marks, thinned, with_roles
from zsim.report.traffic import by_size, sender, span_text, waiting_sentence
from zsim.report.views.colours import INK
from zsim.report.views.intervals import Intervals, covered, without
from zsim.report.views.lanes import class_name, lanes_of, sample_of, steady_spans
from zsim.result.outcome import Outcome

_MOST_CLASSES = 8
_HEADING_ROWS = 0.9
_UNDERLINE = (0.42, 0.5)
"""Below the middle of a lane."""


def timeline_chart(outcome: Outcome) -> Chart:
    sample = sample_of(outcome, _MOST_CLASSES)
    table = with_roles(steady_spans(outcome, sample.ranks))
    unit, scale = time_unit(outcome.step_time)
    placed, ticks, headings = [], [], []
    rows: list[list[str]] = []
    row = 0.0
    stragglers, stages = outcome.job.cluster.stragglers, outcome.job.mesh.coordinates("pipeline")
    for ranks in sorted(sample.classes, key=lambda r: -1 if r[0] in stragglers else stages[r[0]]):
        own, who = table[table["rank"] == ranks[0]], class_name(outcome, ranks)
        headings.append(Heading(who, row - 0.42, strong=ranks[0] in stragglers))
        placed.append(_stalls(own).assign(row=row))
        for lane in lanes_of(own):
            placed.append(lane.spans.assign(row=row))
            ticks.append((row, lane.name))
            rows += _totals(f"{who}, {lane.name}", lane.spans)
            row += 1
        row += _HEADING_ROWS
    spans = pd.concat(placed)
    marks: list[Mark] = [
        *span_marks(spans, scale),
        *_critical_path(spans, scale),
        *_largest(spans[spans["rank"] == sample.ranks[0]], scale),
    ]
    earliest = min(0.0, table.loc[table["kind"] != "wait", "start"].min())
    remarks = [sentences.split_sentence(outcome), waiting_sentence(outcome)]
    subtitle = " ".join(f"{sentences.capitalized(text)}." for text in remarks if text)
    return Chart(
        f"{sentences.short_job(outcome)}: {format_seconds(outcome.step_time)} a step",
        f"{subtitle} {sample.remark}".strip(),
        Axis(
            f"time in step {outcome.steady_step} ({unit})",
            (earliest * scale, outcome.step_time * scale),
        ),
        Axis(limits=(row - _HEADING_ROWS - 0.3, -1.2), ticks=ticks, grid=False),
        marks,
        Table(("lane", "doing", "spans", "bytes", "time", "exposed", "on the critical path"), rows),
        height=(0.42 if len(ticks) <= 6 else 0.26) * row,
        headings=headings,
        views=_phase_views(table[table["rank"] == sample.ranks[0]], scale),
    )


def _stalls(spans: pd.DataFrame) -> pd.DataFrame:
    """Where one rank transfers and does not compute."""
    kind = spans["kind"]
    stalls = without(covered(spans[kind == "transfer"]), covered(spans[kind == "compute"]))
    return _as_spans(stalls).assign(role=STALLED, critical=False)


def _as_spans(intervals: Intervals) -> pd.DataFrame:
    start, end = intervals.T
    return pd.DataFrame({"start": start, "end": end, "seconds": end - start})


def _critical_path(spans: pd.DataFrame, scale: float) -> Iterator[Boxes]:
    lanes = spans[spans["critical"]].groupby("row")
    pieces = [_as_spans(covered(own)).assign(row=own["row"].iloc[0]) for _, own in lanes]
    if pieces:
        path = thinned(pd.concat(pieces).assign(role="critical path"))
        start, seconds, row = path[["start", "seconds", "row"]].to_numpy().T
        below = (row + depth for depth in _UNDERLINE)
        yield Boxes("critical path", INK, start * scale, (start + seconds) * scale, *below)


def _largest(spans: pd.DataFrame, scale: float) -> Iterator[Dots]:
    for span in by_size(spans).head(1).to_dict("records"):
        name = f"largest transfer: {format_bytes(span['bytes'])}, sent by {sender(span)}"
        middle = (span["start"] + span["end"]) / 2 * scale
        yield Dots(
            name, INK, [middle], [span["row"] - HALF_LANE], "diamond", tips=[span_text(span)]
        )


def _totals(lane: str, spans: pd.DataFrame) -> Iterator[list[str]]:
    for role, own in spans.groupby("role", sort=False):
        moves = own["kind"].iloc[0] == "transfer"
        yield [
            lane,
            str(role),
            f"{len(own):,}",
            format_bytes(own["bytes"].sum()) if moves else "",
            format_seconds(own["seconds"].sum()),
            format_seconds(own["exposed"].sum()) if moves else "",
            format_seconds(own.loc[own["critical"], "seconds"].sum()),
        ]


def _phase_views(spans: pd.DataFrame, scale: float) -> list[tuple[str, float, float]]:
    """The first forward pass, the last backward pass and the update."""
    computing = spans[spans["kind"] == "compute"]
    passes = computing.groupby(
        (computing["phase"] != computing["phase"].shift()).to_numpy().cumsum()
    )
    edges = passes.agg(phase=("phase", "first"), start=("start", "min"))
    edges["end"] = edges["start"].shift(-1, fill_value=spans["end"].max())
    views = []
    for phase, own in edges.groupby("phase", sort=False):
        chosen = own.iloc[0 if phase == "forward" else -1]
        views.append((str(phase), chosen["start"] * scale, chosen["end"] * scale))
    return views
