"""Each owner's load: its update and transfers, and its share under each partition."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from zsim.analysis.partitions import candidates
from zsim.io.units import format_bytes, format_seconds
from zsim.job.layout import Layout
from zsim.report import sentences
from zsim.report.charts.chart import (
    Axis,
    Boxes,
    Chart,
    Heading,
    Line,
    Mark,
    RankBins,
    rank_axis,
    time_unit,
)
from zsim.report.charts.colours import BLUE, GREY, INK
from zsim.report.charts.spans import TOUCHING, span_marks, steady_spans
from zsim.report.console import TextTable
from zsim.report.partition import partition_table
from zsim.result.outcome import Outcome, compute_seconds

_MOST_ROWS = 32
_MOST_TICKS = 16
_SEPARATE_BARS = 64
_BAND = 1.65
"""Each strategy's band is this many times as tall as the highest bar."""


def owners_chart(outcome: Outcome) -> Chart:
    """Chart the update, with a row for each owner's compute and transfers."""
    return _chart(outcome, _update_spans(outcome), None)


def owners_side_by_side(named: Sequence[tuple[str, Outcome]]) -> list[Chart]:
    """Return an owners' chart for each run, all on the time scale of the longest."""
    spans = [_update_spans(outcome) for _, outcome in named]
    longest = max(table["end"].max() for table in spans)
    charts = []
    for (name, outcome), table in zip(named, spans, strict=True):
        misses = " (does not fit)" if outcome.verdict.word == "out-of-memory" else ""
        title = f"{name}: {format_seconds(table['end'].max())}{misses}"
        charts.append(replace(_chart(outcome, table, longest), title=title))
    return charts


def _rows_of(outcome: Outcome) -> RankBins:
    return RankBins.of(compute_seconds(outcome, ("update",)), _MOST_ROWS)


def _update_spans(outcome: Outcome) -> pd.DataFrame:
    """Return the update's spans, each with its `row`, timed from the start on its stage.

    A row of several ranks has the spans of the one that updates longest. A transfer with an owner
    stands only in the owner's row, and one that all ranks share stands in every row.
    """
    seconds, rows = compute_seconds(outcome, ("update",)), _rows_of(outcome)
    slowest = [
        first + int(seconds[first : last + 1].argmax())
        for first, last in zip(rows.firsts, rows.lasts, strict=True)
    ]
    spans = _without_bubble(outcome, steady_spans(outcome, slowest, ("update",)))
    row = np.searchsorted(rows.lasts, spans["rank"])
    owner = spans["root"].fillna(spans["rank"]).to_numpy(np.int64)
    is_own = (np.searchsorted(rows.lasts, owner) == row) | (spans["kind"] != "transfer")
    stage = outcome.job.mesh.coordinates("pipeline")[spans["rank"]]
    origin = spans["start"].where(spans["kind"] != "wait").groupby(stage).transform("min")
    spans = spans.assign(row=row, start=spans["start"] - origin, end=spans["end"] - origin)
    return pd.DataFrame(spans[is_own & (spans["end"] > 0)])


def _without_bubble(outcome: Outcome, spans: pd.DataFrame) -> pd.DataFrame:
    """Cut out the waits for another pipeline stage, and move up what follows them."""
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
    transfers = ("own transfers", "their bytes", "their time")
    return Chart(
        f"The update and its transfers take {format_seconds(length)}, "
        f"{length / outcome.step_time:.0%} of the step",
        _subtitle(outcome, rows, sent),
        Axis(f"time in the update ({unit})", (0, (longest or length) * scale)),
        Axis("rank", (len(names) - 0.4, -0.6), list(enumerate(names))[::gap], grid=False),
        span_marks(spans, scale, timed=True),
        TextTable(("owner", "owned elements", "updates for", *transfers), cells),
        height=min(3.6, 0.5 + 0.18 * len(names)),
    )


def _subtitle(outcome: Outcome, rows: RankBins, sent: pd.DataFrame) -> str:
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


def balance_chart(layout: Layout, update: bool = False) -> Chart:
    """Chart each rank's optimizer state, or its `update` time, under each partition strategy."""
    shown = candidates(layout)
    update = update or not shown[0].loads.state_bytes.any()
    amount = format_seconds if update else format_bytes
    ranks = max(len(candidate.loads.state_bytes) for candidate in shown)
    loads = (c.loads.update_seconds if update else c.loads.state_bytes for c in shown)
    columns = [RankBins.of(np.resize(0.0 if load is None else load, ranks)) for load in loads]
    top = max(float(bins.highest.max()) for bins in columns) or 1.0
    marks: list[Mark] = []
    headings, means = [], []
    for index, (candidate, bins) in enumerate(zip(shown, columns, strict=True)):
        floor, busiest = -_BAND * index, float(bins.highest.max())
        name = f"{candidate.name} (in use)" if candidate.is_own else candidate.name
        ratio = candidate.loads.update_imbalance if update else candidate.loads.state_imbalance
        if ratio is None:
            headings.append(Heading(f"{name}: cuts matrices, so needs optimizer.gather", floor))
            continue
        tips = [
            f"{name}\n{who}: {amount(n)}" for who, n in zip(bins.names, bins.highest, strict=True)
        ]
        legend, colour = ("in use", BLUE) if candidate.is_own else ("other strategies", GREY)
        half = 0.42 if len(bins.firsts) <= _SEPARATE_BARS else 0.5
        sides = bins.firsts - half, bins.lasts + half, floor, floor + bins.highest / top
        marks.append(Boxes(legend, colour, *sides, tips=tips))
        mean = floor + busiest / ratio / top
        means.append(Line("mean", INK, [-0.5, ranks - 0.5], [mean, mean], dashed=True, width=0.8))
        caption = f"{name}: up to {amount(busiest)}, {ratio:.2f} x the mean"
        headings.append(Heading(caption, floor + busiest / top + 0.03, candidate.is_own))
    return Chart(
        f"{'Update time' if update else 'Optimizer state'} of each rank, by partition",
        f"{layout.job.model.name} over a shard group of {ranks:,}, on one scale{columns[0].remark}",
        rank_axis(ranks),
        Axis(limits=(-_BAND * (len(shown) - 1), _BAND - 0.1), ticks=(), grid=False),
        marks + means,
        partition_table(shown),
        height=0.72 * len(shown),
        headings=headings,
    )
