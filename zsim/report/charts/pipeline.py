"""The steady step's passes, a row per pipeline rank."""

import numpy as np
import pandas as pd

from zsim.io.units import format_seconds
from zsim.report import sentences
from zsim.report.charts.chart import Axis, Boxes, Chart, Labels, Mark, Table
from zsim.report.charts.scales import time_unit
from zsim.report.views.colours import INK, PASS_COLOURS
from zsim.result import tables
from zsim.result.outcome import Outcome

_NAMES = {"F": "forward", "B": "backward", "I": "input gradient", "W": "weight gradient"}
_HALF_ROW = 0.4
_DRAWN = 0.96
"""A sliver is left off, so that passes of one kind can be told apart."""
_MOST_DETAILS = 5000
"""Passes that get a label and a tip; more are too narrow to read or point at."""


def pipeline_chart(outcome: Outcome) -> Chart:
    passes = tables.passes(outcome)
    origin, end = passes["start"].min(), outcome.steady_window[1]
    passes = passes.assign(seconds=passes["end"] - passes["start"], start=passes["start"] - origin)
    unit, scale = time_unit(end - origin)
    stages, bubble = passes["pipeline_rank"].max() + 1, outcome.step_parts.bubble
    marks: list[Mark] = []
    for kind, name in _NAMES.items():
        own = passes[passes["kind"] == kind]
        if own.empty:
            continue
        left, rows = own["start"].to_numpy() * scale, own["pipeline_rank"].to_numpy()
        right = left + own["seconds"].to_numpy() * scale
        tips = _tips(own, name) if len(passes) <= _MOST_DETAILS else []
        sides = left, left + _DRAWN * (right - left), rows - _HALF_ROW, rows + _HALF_ROW
        marks.append(Boxes(name, PASS_COLOURS[kind], *sides, tips=tips))
        if tips:
            texts = own["micro_batch"].astype(str).tolist()
            marks.append(Labels("", PASS_COLOURS[kind], left, right, rows, texts))
    if len(second := passes[passes["chunk"] % 2 == 1]):
        left, rows = second["start"].to_numpy() * scale, second["pipeline_rank"].to_numpy()
        right = left + _DRAWN * second["seconds"].to_numpy() * scale
        name = "a rank's second chunk" if passes["chunk"].max() == 1 else "every other chunk"
        marks.append(Boxes(name, INK, left, right, rows + _HALF_ROW - 0.08, rows + _HALF_ROW))
    schedule = f", {outcome.job.settings.parallel.schedule}" if stages > 1 else ""
    numbers = (
        " A number, where it has room, is a micro-batch." if len(passes) <= _MOST_DETAILS else ""
    )
    ticks = [(stage, str(stage)) for stage in range(0, stages, int(np.ceil(stages / 16)))]
    title = f"The pipeline's bubble is {bubble / outcome.step_time:.1%} of the step"
    return Chart(
        title if stages > 1 else "The job has no pipeline, and so no bubble",
        f"{sentences.short_job(outcome)}{schedule}.{numbers}",
        Axis(f"time in step {outcome.steady_step} ({unit})", (0, (end - origin) * scale)),
        Axis("pipeline rank", (stages - 0.4, -0.6), ticks, grid=False),
        marks,
        _totals(passes, outcome.step_time),
        height=min(4.5, 0.6 + 0.32 * stages),
    )


def _tips(passes: pd.DataFrame, name: str) -> list[str]:
    return [
        f"{name} of micro-batch {each['micro_batch']}, chunk {each['chunk']}\n"
        f"{format_seconds(each['seconds'])} on pipeline rank {each['pipeline_rank']}"
        for each in passes.to_dict("records")
    ]


def _totals(passes: pd.DataFrame, step_time: float) -> Table:
    rows = [
        [
            f"pipeline rank {stage}",
            f"{len(own):,}",
            format_seconds(own["start"].min()),
            format_seconds(own["seconds"].sum()),
            format_seconds(step_time - own["seconds"].sum()),
        ]
        for stage, own in passes.groupby("pipeline_rank")
    ]
    return Table(("stage", "passes", "starts at", "in passes", "rest of the step"), rows)
