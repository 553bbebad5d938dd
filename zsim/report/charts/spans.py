"""Rows of the timeline table, sorted into lanes and drawn as boxes coloured by what they do."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from zsim.io.units import format_bytes, format_seconds
from zsim.mesh import Counts
from zsim.program.operations import COMPUTE, STEP_PHASES
from zsim.report.charts.chart import Boxes, Labels, Mark
from zsim.report.charts.colours import COMPUTING, EXPOSED, GREY, OPERATIONS, PAPER
from zsim.report.traffic import SpanRow, awaited, span_text
from zsim.result import tables
from zsim.result.outcome import Outcome
from zsim.result.timeline import DRAWN_COLUMNS

WAITING, STALLED = "waiting for another rank", "exposed: compute stands still"
_COLOURS = {WAITING: GREY} | COMPUTING | OPERATIONS | {STALLED: EXPOSED}
"""They are drawn in this order, so that work on one stream covers a wait on another."""
TOUCHING = 1e-9
"""Spans that are fewer seconds apart have no gap between them."""
HALF_LANE = 0.38
_INVISIBLE_SHARE = 3e-4
_MOST_LABELS = 300
_MOST_BOXES = 12_000


def steady_spans(
    outcome: Outcome, ranks: Sequence[int] | Counts, phases: Sequence[str] = STEP_PHASES
) -> pd.DataFrame:
    """Return the steady step's rows of the timeline table, timed from the step's start.

    Each gets its `seconds`, and the `role` that decides its colour: a phase, operation or wait.
    """
    table = tables.timeline(outcome, np.asarray(ranks), phases, DRAWN_COLUMNS)
    start, end, origin = table["start"], table["end"], outcome.steady_window[0]
    role = table["op"].mask(table["kind"] == "compute", table["phase"])
    role = role.mask(table["kind"] == "wait", WAITING)
    return table.assign(start=start - origin, end=end - origin, seconds=end - start, role=role)


def lanes_of(spans: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Sort one rank's spans into named lanes: compute first, then each communicator and link."""
    groups = spans["axis"].astype(str) + " x" + spans["group_size"].astype(str)
    names = groups.where(spans["axis"].notna(), spans["link"].fillna(COMPUTE))
    lanes = [(str(name), group) for name, group in spans.groupby(names.to_numpy())]
    return sorted(lanes, key=lambda lane: lane[0] != COMPUTE)


def span_marks(spans: pd.DataFrame, scale: float, timed: bool = False) -> list[Mark]:
    """Return boxes for each role, and labels over them. Each span needs a `role` and a `row`.

    Compute is labelled with its phase or, if `timed`, with how long it takes.
    """
    drawn = thinned(spans)
    boxes = [
        _boxes(role, group, scale)
        for role in _COLOURS
        if len(group := drawn[drawn["role"] == role])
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


def _tip(span: SpanRow) -> str:
    if span["merged"] > 1:
        parts = (
            f"{int(span['calls']):,} transfers"
            if span["kind"] == "transfer"
            else f"{span['merged']:,} spans"
        )
        return f"{span['role']}\n{parts}, {format_seconds(span['seconds'])} in all"
    if span["role"] == STALLED:
        return f"{STALLED}\n{format_seconds(span['seconds'])}"
    return span_text(span)


def _labels(spans: pd.DataFrame, scale: float, timed: bool) -> Iterator[Labels]:
    """Yield a label for each run of one role. A wait goes on through transfers too short to see."""
    spans = spans.sort_values(["row", "role", "start"], ignore_index=True)
    keys = spans[["row", "role", "waits_for"]].astype(str).fillna("")
    gap = np.where(spans["role"] == WAITING, _INVISIBLE_SHARE * spans["end"].max(), TOUCHING)
    is_new = (keys != keys.shift()).any(axis=1) | (spans["start"] > spans["end"].shift() + gap)
    members = spans.groupby(is_new.cumsum())
    stretches = spans[is_new].assign(
        end=members["end"].max().to_numpy(),
        bytes=members["bytes"].sum().to_numpy(),
        calls=members["calls"].sum().to_numpy(),
    )
    for role, group in _without_overlaps(stretches).groupby("role"):
        left, right, rows = (
            group["start"].to_numpy(),
            group["end"].to_numpy(),
            group["row"].to_numpy(),
        )
        texts = [_label(stretch, timed) for stretch in group.to_dict("records")]
        colour = PAPER if role == WAITING else _COLOURS[str(role)]
        yield Labels("", colour, left * scale, right * scale, rows, texts)


def _without_overlaps(stretches: pd.DataFrame) -> pd.DataFrame:
    """Return the longest stretches, without any whose label would cover a longer one's."""
    stretches = stretches.assign(start=stretches["start"].clip(lower=0))
    longest = (stretches["end"] - stretches["start"]).nlargest(_MOST_LABELS).index
    kept = stretches.loc[longest]
    row, start, end = (kept[name].to_numpy()[:, None] for name in ("row", "start", "end"))
    meets = (row == row.T) & (start < end.T - TOUCHING) & (end > start.T + TOUCHING)
    return kept.iloc[np.flatnonzero(~np.tril(meets, -1).any(axis=1))]


def _label(stretch: SpanRow, timed: bool) -> str:
    if stretch["kind"] == "transfer":
        size, calls = format_bytes(stretch["bytes"]), int(stretch["calls"])
        return f"{size} in {calls:,} calls" if calls > 1 else size
    if stretch["kind"] == "wait":
        return f"for {awaited(stretch)}"
    return format_seconds(stretch["end"] - stretch["start"]) if timed else str(stretch["phase"])


def thinned(spans: pd.DataFrame) -> pd.DataFrame:
    """If there are too many spans, merge the short ones of each row, role and slot of time."""
    spans = spans.reset_index(drop=True).assign(merged=1)
    if len(spans) <= _MOST_BOXES:
        return spans
    slots = max(200, _MOST_BOXES // spans.groupby(["row", "role"]).ngroups)
    slot = (spans["end"].max() - spans["start"].min()) / slots
    is_short = spans["seconds"] < slot
    short = spans[is_short]
    groups = short.groupby(["row", "role", np.floor(short["start"] / slot)])
    merged = short.assign(
        **({"calls": groups["calls"].transform("sum")} if "calls" in short else {}),
        seconds=groups["seconds"].transform("sum"),
        merged=groups["seconds"].transform("size"),
    )
    return pd.DataFrame(pd.concat([spans[~is_short], merged[groups.cumcount() == 0]]))
