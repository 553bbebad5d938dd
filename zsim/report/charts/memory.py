"""Memory through the run, stacked by category, and each rank's peaks, against the capacity."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zsim.io.errors import counted
from zsim.io.units import byte_unit, format_bytes, format_seconds
from zsim.program.operations import Category
from zsim.report import sentences
from zsim.report.charts.chart import Axis, Boxes, Chart, Dots, Layer, Line, Mark, Note, Table
from zsim.report.charts.scales import Columns, rank_axis
from zsim.report.views.colours import CATEGORIES, COMPUTING, GREY, INK, SERIES, VERMILION
from zsim.report.views.stretches import Stretch, places_of, stretches_of
from zsim.result import tables
from zsim.result.memory import Fit, in_phases
from zsim.result.outcome import Outcome

_COLUMNS = 1000
_FAR_ABOVE = 4
"""A capacity this many times the peak is named, not drawn, so that the stack stays readable."""
_PHASE_STRIP = 0.05
"""Of the height, below zero."""


def memory_chart(outcome: Outcome, fit: Fit) -> Chart:
    """Of the rank or node that `fit` names."""
    rank = fit.point.holder * (1 if fit.space == "device" else outcome.job.cluster.ranks_per_node)
    phases, events = (
        tables.phases(outcome, rank),
        tables.levels(outcome, fit.space, fit.point.holder),
    )
    stretches = stretches_of(phases, outcome.steady_step)
    used = {c.value: CATEGORIES[c] for c in CATEGORIES if events[c.value].any()}
    events = events.assign(
        place=np.maximum.accumulate(places_of(stretches, events, "time")),
        total=events[list(used)].sum(axis=1),
    )
    top = _top_of(fit)
    unit, size = byte_unit(top)
    edges = np.linspace(0, 1, _COLUMNS + 1)
    shown = events.iloc[_highest_in_each_column(events, edges)]
    marks: list[Mark] = [
        Layer(name, colour, edges, np.append(shown[name], shown[name].iloc[-1]) / size)
        for name, colour in used.items()
    ]
    ceiling, floor = 1.14 * top / size, -_PHASE_STRIP * top / size
    tips = [_contents(event, list(used)) for event in shown.to_dict("records")]
    marks += [
        Line("", INK, edges[:-1], shown["total"].to_numpy() / size, True, width=0, tips=tips),
        *_phase_strip(stretches, phases, floor),
        *(Line("", GREY, [s.left] * 2, [floor, ceiling], width=0.7) for s in stretches[1:]),
        *_capacity(fit, size, 0, 1),
    ]
    notes = []
    if fit.point.bytes:
        moment = (events["step"] == fit.point.step) & (events["phase"] == fit.point.phase)
        peak = events[moment].nlargest(1, "total").iloc[0]
        place, height = peak["place"], fit.point.bytes / size
        marks.append(Dots("", INK, [place], [height], tips=[_contents(dict(peak), list(used))]))
        notes.append(Note(f"peak {format_bytes(fit.point.bytes)}", place, height))
    # Nothing is simulated beside the rest of a background write, so it has no peak to show.
    events = events[(events["phase"] != "save") | (events["step"] == outcome.steady_step)]
    saving = events[events["phase"] == "save"].nlargest(1, "total")
    if saving["total"].any() and fit.point.phase != "save":
        name = f"save peak {format_bytes(saving['total'].max())}"
        marks.append(
            Dots(name, INK, saving["place"].tolist(), [saving["total"].max() / size], "diamond")
        )
    ticks = [
        ((s.left + s.right) / 2, f"{s.name}\n{format_seconds(s.end - s.start)}") for s in stretches
    ]
    return Chart(
        sentences.capitalized(sentences.peak_sentence(fit)),
        f"{sentences.short_job(outcome)}; each part of the run has its own time scale"
        + _far_capacity(fit)
        + _background_write(outcome),
        Axis(limits=(0, 1), ticks=ticks, grid=False),
        Axis(f"{fit.space} memory ({unit})", (floor, ceiling)),
        marks,
        _peaks_table(events, list(used)),
        height=3.5,
        notes=notes,
        views=[
            (s.name, s.left, s.right) for s in stretches if s.moments[-1][0] == outcome.steady_step
        ],
    )


def peaks_chart(outcome: Outcome) -> Chart:
    """Each rank's device peak in each phase."""
    fit, ranks = outcome.verdict.device, outcome.job.cluster.ranks
    top = _top_of(fit)
    unit, size = byte_unit(top)
    phases = tables.phases(outcome)["phase"].unique()
    peaks = {phase: outcome.memory.peaks("device", in_phases((phase,))) for phase in phases}
    marks: list[Mark] = []
    for index, (phase, own) in enumerate(peaks.items()):
        columns = Columns.of(own)
        tips = [
            f"{who} in {phase}: {format_bytes(peak)}"
            for who, peak in zip(columns.names, columns.highest, strict=True)
        ]
        x = np.column_stack([columns.firsts - 0.5, columns.lasts + 0.5]).ravel()
        y, twice = np.repeat(columns.highest / size, 2), np.repeat(tips, 2).tolist()
        marks.append(Line(phase, SERIES[index], x, y, dashed=index % 2 == 1, tips=twice))
    rows = [
        [phase, format_bytes(own.max()), f"rank {own.argmax()}", format_bytes(own.min())]
        for phase, own in peaks.items()
    ]
    return Chart(
        "Each rank's peak in each phase",
        f"over all steps{columns.remark}{_far_capacity(fit)}",
        rank_axis(ranks),
        Axis(f"device memory ({unit})", (0, 1.05 * top / size)),
        [*marks, *_capacity(fit, size, -0.5, ranks - 0.5)],
        Table(("phase", "highest", "on", "lowest"), rows),
        height=2.6,
    )


def _background_write(outcome: Outcome) -> str:
    if not (seconds := outcome.stall.background_write):
        return ""
    node = outcome.memory.highest_node(outcome.in_save)
    staged = sum(h.bytes for h in node.holdings if h.category is Category.CHECKPOINT)
    steps = counted(math.ceil(seconds / outcome.step_time), "step")
    return (
        f". Training goes on while the save is written, for {format_seconds(seconds)} ({steps}), "
        f"from a staged copy of {format_bytes(staged)} in node {node.holder}'s host memory"
    )


def _shows_capacity(fit: Fit) -> bool:
    return fit.capacity < _FAR_ABOVE * fit.point.bytes or not fit.point.bytes


def _top_of(fit: Fit) -> int:
    return max(fit.point.bytes, fit.capacity) if _shows_capacity(fit) else fit.point.bytes


def _far_capacity(fit: Fit) -> str:
    return (
        ""
        if _shows_capacity(fit)
        else f"; the capacity, {format_bytes(fit.capacity)}, is far above"
    )


def _capacity(fit: Fit, size: int, left: float, right: float) -> Iterator[Mark]:
    if not _shows_capacity(fit):
        return
    height = fit.capacity / size
    if fit.reserve:
        name, floor = f"reserve {format_bytes(fit.reserve)}", height - fit.reserve / size
        yield Boxes(name, VERMILION, left, right, floor, height, hatched=True)
    yield Line(f"capacity {format_bytes(fit.capacity)}", VERMILION, [left, right], [height] * 2)


def _highest_in_each_column(events: pd.DataFrame, edges: NDArray[np.float64]) -> list[int]:
    """So that no spike is lost. A column without events keeps the level before it."""
    totals, bounds = events["total"].to_numpy(), np.searchsorted(events["place"], edges)
    bounds[-1] = len(events)
    return [
        first + int(totals[first:last].argmax()) if last > first else max(first - 1, 0)
        for first, last in pairwise(bounds)
    ]


def _phase_strip(stretches: list[Stretch], phases: pd.DataFrame, floor: float) -> Iterator[Boxes]:
    for phase, colour in COMPUTING.items():
        own = phases[phases["phase"] == phase]
        left, right = places_of(stretches, own, "start"), places_of(stretches, own, "end")
        tips = [sentences.moment(step, phase) for step in own["step"]]
        colour = INK if phase == "update" else colour  # Green is a moment's here.
        yield Boxes(f"in {phase}", colour, left, right, floor, 0.15 * floor, tips=tips)


def _contents(event: Mapping[Any, Any], categories: list[str]) -> str:
    lines = [f"{sentences.moment(event['step'], event['phase'])}: {format_bytes(event['total'])}"]
    lines += [f"{name} {format_bytes(event[name])}" for name in categories[::-1] if event[name]]
    return "\n".join(lines)


def _peaks_table(events: pd.DataFrame, categories: list[str]) -> Table:
    peaks = events.loc[events.groupby(["step", "phase"], sort=False)["total"].idxmax()]
    rows = [
        [
            sentences.moment(peak["step"], peak["phase"]),
            *(format_bytes(peak[name]) if peak[name] else "" for name in ("total", *categories)),
        ]
        for peak in peaks.to_dict("records")
    ]
    return Table(("at the peak of", "total", *categories), rows)
