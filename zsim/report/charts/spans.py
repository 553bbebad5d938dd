"""Rows of the timeline table as boxes, coloured by what they do."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from zsim.io.units import format_bytes, format_seconds
from zsim.report.charts.chart import Boxes, Labels, Mark
from zsim.report.traffic import Span, awaited, span_text
from zsim.report.views.colours import COMPUTING, EXPOSED, GREY, OPERATIONS, PAPER
from zsim.report.views.lanes import TOUCHING

WAITING, STALLED = "waiting for another rank", "exposed: compute stands still"
_COLOURS = {WAITING: GREY} | COMPUTING | OPERATIONS | {STALLED: EXPOSED}
"""In the order of drawing: where a rank waits on one stream and works on another, work shows."""
HALF_LANE = 0.38
_UNSEEN = 3e-4
"""Of the chart's width."""
_MOST_LABELS = 300
_MOST_BOXES = 12_000
"""In a chart. Past it, neighbours are merged."""


def with_roles(spans: pd.DataFrame) -> pd.DataFrame:
    """Adds the `role` that decides a span's colour: its phase, its operation, or waiting."""
    kind = spans["kind"]
    role = spans["op"].mask(kind == "compute", spans["phase"])
    return spans.assign(role=role.mask(kind == "wait", WAITING))


def span_marks(spans: pd.DataFrame, scale: float, timed: bool = False) -> list[Mark]:
    """Boxes for each role, and labels over them. Each span has its `role` and its `row`.

    Compute is labelled with its phase or, if `timed`, with how long it takes.
    """
    drawn = thinned(spans)
    boxes = [
        _boxes(role, own, scale) for role in _COLOURS if len(own := drawn[drawn["role"] == role])
    ]
    return [*boxes, *_labels(spans[spans["role"] != STALLED], scale, timed)]


def _boxes(role: str, spans: pd.DataFrame, scale: float) -> Boxes:
    rows, left = spans["row"].to_numpy(), spans["start"].to_numpy() * scale
    half = HALF_LANE / 3 if role == STALLED else HALF_LANE
    return Boxes(
        role,
        _COLOURS[role],
        left,
        left + spans["seconds"].to_numpy() * scale,
        rows - half,
        rows + half,
        hatched=role == WAITING,
        tips=[_tip(span) for span in spans.to_dict("records")],
    )


def _tip(span: Span) -> str:
    if span["merged"] > 1:
        return f"{span['role']}\n{span['merged']:,} spans, {format_seconds(span['seconds'])} in all"
    if span["role"] == STALLED:
        return f"{STALLED}\n{format_seconds(span['seconds'])}"
    return span_text(span)


def _labels(spans: pd.DataFrame, scale: float, timed: bool) -> Iterator[Labels]:
    """One for each stretch of one role. A wait goes on through transfers too short to see."""
    spans = spans.sort_values(["row", "role", "start"], ignore_index=True)
    keys = spans[["row", "role", "waits_for"]].astype(str).fillna("")
    gap = np.where(spans["role"] == WAITING, _UNSEEN * spans["end"].max(), TOUCHING)
    is_new = (keys != keys.shift()).any(axis=1) | (spans["start"] > spans["end"].shift() + gap)
    members = spans.groupby(is_new.cumsum())
    stretches = spans[is_new].assign(
        end=members["end"].max().to_numpy(), bytes=members["bytes"].sum().to_numpy()
    )
    for role, own in _apart(stretches).groupby("role"):
        left, right, rows = own["start"].to_numpy(), own["end"].to_numpy(), own["row"].to_numpy()
        texts = [_label(stretch, timed) for stretch in own.to_dict("records")]
        colour = PAPER if role == WAITING else _COLOURS[str(role)]
        yield Labels("", colour, left * scale, right * scale, rows, texts)


def _apart(stretches: pd.DataFrame) -> pd.DataFrame:
    """The longest, without any that would put its label over a longer one's."""
    stretches = stretches.assign(start=stretches["start"].clip(lower=0))
    longest = (stretches["end"] - stretches["start"]).nlargest(_MOST_LABELS).index
    own = stretches.loc[longest]
    row, start, end = (own[name].to_numpy()[:, None] for name in ("row", "start", "end"))
    meets = (row == row.T) & (start < end.T - TOUCHING) & (end > start.T + TOUCHING)
    return own.iloc[np.flatnonzero(~np.tril(meets, -1).any(axis=1))]


def _label(stretch: Span, timed: bool) -> str:
    if stretch["kind"] == "transfer":
        return format_bytes(stretch["bytes"])
    if stretch["kind"] == "wait":
        return f"for {awaited(stretch)}"
    return format_seconds(stretch["end"] - stretch["start"]) if timed else str(stretch["phase"])


def thinned(spans: pd.DataFrame) -> pd.DataFrame:
    """Short spans of one row and role in one slot of time become one box of their total time."""
    spans = spans.reset_index(drop=True).assign(merged=1)
    if len(spans) <= _MOST_BOXES:
        return spans
    slots = max(200, _MOST_BOXES // spans.groupby(["row", "role"]).ngroups)
    slot = (spans["end"].max() - spans["start"].min()) / slots
    is_short = spans["seconds"] < slot
    short = spans[is_short]
    groups = short.groupby(["row", "role", np.floor(short["start"] / slot)])
    merged = short.assign(
        seconds=groups["seconds"].transform("sum"),
        merged=groups["seconds"].transform("size"),
    )
    return pd.DataFrame(pd.concat([spans[~is_short], merged[groups.cumcount() == 0]]))
