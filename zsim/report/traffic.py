"""What moves in the steady step, whose it is and who waits, in words and as tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from zsim.io.units import format_bytes, format_seconds
from zsim.mesh import Counts
from zsim.report.charts.chart import Table
from zsim.report.views.lanes import sample_of
from zsim.result import tables
from zsim.result.outcome import Outcome
from zsim.result.traffic import traffic

Span = Mapping[Any, Any]
"""A row of the timeline table."""
LINKS = {
    "intra_node": "inside nodes",
    "inter_node": "between nodes",
    "pcie": "PCIe",
    "storage": "storage",
}
_MOST_TRANSFERS = 6
_MOST_CLASSES = 16
_NOTICEABLE_WAIT = 0.02
"""Of the step."""


def by_size(spans: pd.DataFrame) -> pd.DataFrame:
    """The transfers, largest first, and those of one size by what they cost the step."""
    transfers = spans[spans["kind"] == "transfer"]
    return transfers.sort_values(["bytes", "exposed"], ascending=False, kind="stable")


def largest_transfers(outcome: Outcome) -> pd.DataFrame:
    """Of the busiest rank."""
    return by_size(_distinct_spans(outcome, sample_of(outcome, 1).ranks))


def _distinct_spans(outcome: Outcome, ranks: Counts) -> pd.DataFrame:
    """The steady step's, with those of a repeated pass once, and their `count`."""
    spans = tables.distinct_spans(outcome, ranks)
    return spans.assign(seconds=spans["end"] - spans["start"])


def largest_sentence(outcome: Outcome) -> str:
    transfers = largest_transfers(outcome)
    if transfers.empty:
        return ""
    first = transfers.head(1).to_dict("records")[0]
    equals = int(transfers.loc[transfers["bytes"] == first["bytes"], "count"].sum())
    rivals = f" (the costliest of {equals:,} that size)" if equals > 1 else ""
    sentence = (
        f"the largest transfer{rivals} is {format_bytes(first['bytes'])}: {first['op']} of "
        f"{_cargo(first)}, sent by {sender(first)}. It takes {format_seconds(first['seconds'])} "
        f"and stops compute for {format_seconds(first['exposed'])}, "
        f"{_share(outcome, first['exposed'])} of the step"
    )
    totals = traffic(outcome).groupby("op")[["calls", "exposed"]].sum().nlargest(1, "exposed")
    operation, calls, exposed = next(totals.itertuples())
    if calls == 1 or not exposed:
        return sentence
    return (
        f"{sentence}. Over a step {operation} costs most: {calls:,} calls stop it for "
        f"{format_seconds(exposed)}, {_share(outcome, exposed)}"
    )


def largest_table(outcome: Outcome) -> Table:
    rows = [
        [
            f"{span['op']} of {_cargo(span)}",
            format_bytes(span["bytes"]),
            sender(span),
            LINKS.get(span["link"], span["link"]),
            format_seconds(span["seconds"]),
            format_seconds(span["exposed"]),
            _share(outcome, span["exposed"]),
        ]
        for span in largest_transfers(outcome).head(_MOST_TRANSFERS).to_dict("records")
    ]
    headers = (
        "transfer",
        "size",
        "sent by",
        "slowest link",
        "time",
        "exposed",
        "share of step",
    )
    return Table(headers, rows)


def traffic_table(outcome: Outcome) -> Table:
    rows = [
        [
            f"{row['op']}, {LINKS.get(row['link'], row['link'])}",
            f"{row['calls']:,}",
            format_bytes(row["bytes"]),
            format_seconds(row["seconds"]),
            format_seconds(row["exposed"]),
            _share(outcome, row["exposed"]),
        ]
        for row in traffic(outcome).to_dict("records")
    ]
    return Table(
        ("operation and slowest link", "calls", "bytes", "time", "exposed", "share of step"),
        rows,
    )


def waiting_sentence(outcome: Outcome) -> str:
    """Who waits for whom. Empty where there is no straggler, and nobody waits for long."""
    waiting, stragglers = outcome.step_split.waiting, outcome.job.cluster.stragglers
    if not waiting or (not stragglers and waiting < _NOTICEABLE_WAIT * outcome.step_time):
        return ""
    cost = f"the mean rank waits {format_seconds(waiting)}, {_share(outcome, waiting)} of the step"
    slowest, bubble = int(sample_of(outcome, 1).ranks[0]), outcome.step_parts.bubble
    if stragglers.get(slowest, 1) > 1:
        return f"{_straggler_sentence(outcome, slowest)}; {cost}"
    if bubble > waiting / 2:
        return f"{cost}; {format_seconds(bubble)} of that is the pipeline's bubble"
    sample = sample_of(outcome, _MOST_CLASSES)
    spans = _distinct_spans(outcome, sample.ranks)
    sizes = spans["rank"].map({ranks[0]: len(ranks) for ranks in sample.classes})
    waited = (
        (spans["seconds"] * spans["count"] * sizes).groupby(spans["waits_for"]).sum().nlargest(1)
    )
    return f"{cost}, most of all for rank {waited.index[0]}" if len(waited) else cost


def _straggler_sentence(outcome: Outcome, slowest: int) -> str:
    cluster = outcome.job.cluster
    others = (
        f"the other {cluster.ranks - 1:,} ranks wait"
        if cluster.ranks > 2
        else "the other rank waits"
    )
    sentence = f"{others} for rank {slowest}, a straggler {cluster.stragglers[slowest]:g} x as slow"
    spans = _distinct_spans(outcome, np.array([slowest]))
    groups = spans.loc[(spans["group_size"] < cluster.ranks).fillna(False), "group"].unique()
    if not len(groups):
        return sentence
    return (
        f"{sentence}: first those in its groups ({' and '.join(groups)}), and through them the rest"
    )


def span_text(span: Span) -> str:
    """All that is known of a span, a fact a line."""
    seconds = format_seconds(span["seconds"])
    if span["kind"] == "compute":
        lines = [f"{span['phase']}: {span['name']}", f"{seconds} on rank {span['rank']}"]
    elif span["kind"] == "wait":
        lines = [f"rank {span['rank']} waits {seconds} for {awaited(span)}", f"at {span['name']}"]
    else:
        lines = [
            f"{span['op']} of {_cargo(span)}",
            f"{format_bytes(span['bytes'])}, sent by {sender(span)}",
            ", ".join(filter(None, (_group(span), LINKS.get(span["link"], span["link"])))),
            f"{seconds}, of which {format_seconds(span['exposed'])} exposed",
        ]
    if span["critical"]:
        lines.append("on the critical path")
    return "\n".join(lines)


def sender(span: Span) -> str:
    if pd.isna(span["group"]):
        return "each rank"
    if pd.isna(span["root"]):
        return f"ranks {span['group']}"
    owner = f"rank {span['root']}"
    return f"ranks {span['group']} to {owner}" if span["op"] == "reduce" else owner


def awaited(span: Span) -> str:
    return "other ranks" if pd.isna(span["waits_for"]) else f"rank {span['waits_for']}"


def _cargo(span: Span) -> str:
    what = str(span["name"]).removeprefix(f"{span['op']} ")
    return what if span["tensors"] in ("", what) else f"{what} ({span['tensors']})"


def _group(span: Span) -> str:
    return "" if pd.isna(span["axis"]) else f"{span['axis']} group of {span['group_size']:,}"


def _share(outcome: Outcome, seconds: float) -> str:
    return f"{seconds / outcome.step_time:.1%}"
