"""The end of the step, a row per owner: how long it updates, and which transfers are its own."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from zsim.io.units import format_bytes, format_seconds
from zsim.report import sentences
from zsim.report.charts.chart import Axis, Chart, Table
from zsim.report.charts.scales import Columns, time_unit
from zsim.report.charts.spans import span_marks, with_roles
from zsim.report.views.lanes import TOUCHING, steady_spans
from zsim.result.outcome import Outcome, compute_seconds

_MOST_ROWS = 32
_MOST_TICKS = 16


def owners_chart(outcome: Outcome) -> Chart:
    return _chart(outcome, _update_spans(outcome), None)


def owners_side_by_side(named: Sequence[tuple[str, Outcome]]) -> list[Chart]:
    """A chart for each run, all on the time scale of the longest."""
    spans = [_update_spans(outcome) for _, outcome in named]
    longest = max(own["end"].max() for own in spans)
    charts = []
    for (name, outcome), own in zip(named, spans, strict=True):
        misses = " (does not fit)" if outcome.verdict.word == "out-of-memory" else ""
        title = f"{name}: {format_seconds(own['end'].max())}{misses}"
        charts.append(replace(_chart(outcome, own, longest), title=title))
    return charts


def _rows_of(outcome: Outcome) -> Columns:
    return Columns.of(compute_seconds(outcome, ("update",)), _MOST_ROWS)


def _update_spans(outcome: Outcome) -> pd.DataFrame:
    """From the start of the update on its pipeline rank, each in its `row`.

    A row of several ranks has the spans of the one that updates longest. A transfer with an owner
    stands only in the owner's row, and one that all ranks share stands in every row.
    """
    seconds, rows = compute_seconds(outcome, ("update",)), _rows_of(outcome)
    slowest = [
        first + int(seconds[first : last + 1].argmax())
        for first, last in zip(rows.firsts, rows.lasts, strict=True)
    ]
    spans = _without_bubble(outcome, with_roles(steady_spans(outcome, slowest, ("update",))))
    row = np.searchsorted(rows.lasts, spans["rank"])
    owner = spans["root"].fillna(spans["rank"]).to_numpy(np.int64)
    is_own = (np.searchsorted(rows.lasts, owner) == row) | (spans["kind"] != "transfer")
    stage = outcome.job.mesh.coordinates("pipeline")[spans["rank"]]
    origin = spans["start"].where(spans["kind"] != "wait").groupby(stage).transform("min")
    spans = spans.assign(row=row, start=spans["start"] - origin, end=spans["end"] - origin)
    return pd.DataFrame(spans[is_own & (spans["end"] > 0)])


def _without_bubble(outcome: Outcome, spans: pd.DataFrame) -> pd.DataFrame:
    """Waits for another pipeline rank are cut out, and what follows them moves up."""
    stages = outcome.job.mesh.coordinates("pipeline")
    awaited = spans["waits_for"].fillna(spans["rank"]).to_numpy(np.int64)
    is_bubble = stages[awaited] != stages[spans["rank"]]
    kept: pd.DataFrame = spans[~is_bubble].copy()
    for wait in spans[is_bubble].sort_values("start", ascending=False).to_dict("records"):
        later = (kept["rank"] == wait["rank"]) & (kept["start"] >= wait["end"] - TOUCHING)
        kept.loc[later, ["start", "end"]] -= wait["seconds"]
    return kept


def _chart(outcome: Outcome, spans: pd.DataFrame, longest: float | None) -> Chart:
    rows, length = _rows_of(outcome), spans["end"].max()
    unit, scale = time_unit(longest or length)
    names = [name.partition(" ")[2] for name in rows.names]
    gap = 1 if len(names) <= _MOST_TICKS else 2
    owned = spans[(spans["kind"] == "transfer") & spans["root"].notna()]
    sent = owned.groupby("row").agg(
        calls=("bytes", "size"), bytes=("bytes", "sum"), seconds=("seconds", "sum")
    )
    sent = sent.reindex(range(len(names)), fill_value=0)
    elements = np.add.reduceat(outcome.rank_columns["owned_elements"], rows.firsts)
    cells = [
        [
            name,
            f"{elements[row]:,}",
            format_seconds(rows.highest[row]),
            f"{sent['calls'][row]:,}",
            format_bytes(sent["bytes"][row]),
            format_seconds(sent["seconds"][row]),
        ]
        for row, name in enumerate(rows.names)
    ]
    headers = (
        "owner",
        "owned elements",
        "updates for",
        "own transfers",
        "their bytes",
        "their time",
    )
    return Chart(
        f"The update and its transfers take {format_seconds(length)}, "
        f"{length / outcome.step_time:.0%} of the step",
        _subtitle(outcome, rows, sent),
        Axis(f"time in the update ({unit})", (0, (longest or length) * scale)),
        Axis("rank", (len(names) - 0.4, -0.6), list(enumerate(names))[::gap], grid=False),
        span_marks(spans, scale, timed=True),
        Table(headers, cells),
        height=min(3.6, 0.5 + 0.18 * len(names)),
    )


def _subtitle(outcome: Outcome, rows: Columns, sent: pd.DataFrame) -> str:
    seconds = compute_seconds(outcome, ("update",))
    longest, shortest = format_seconds(seconds.max()), format_seconds(seconds.min())
    parts = [f"every rank updates for {longest}"]
    if longest != shortest:
        parts = [f"updates take from {shortest} to {longest} (rank {seconds.argmax()})"]
    if sent["calls"].any():
        row = int(sent["bytes"].to_numpy().argmax())
        most, share = sent["bytes"][row], sent["bytes"][row] / sent["bytes"].sum()
        parts.append(f"the largest sender is {rows.names[row]}: {format_bytes(most)}, {share:.0%}")
    if outcome.job.pipeline.ranks > 1:
        parts.append("each stage starts at 0, without its waits for other stages")
    if rows.lasts[0]:
        parts.append(
            f"a row has the slowest update of {rows.lasts[0] + 1:,} ranks, and all they send"
        )
    return " ".join(f"{sentences.capitalized(part)}." for part in parts)
