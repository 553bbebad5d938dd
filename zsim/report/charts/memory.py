"""Memory through the run, stacked by category, and each rank's peaks, against the capacity."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zsim.engine.records import StepPhase
from zsim.io.errors import counted
from zsim.io.units import byte_unit, format_bytes, format_seconds
from zsim.program.operations import ROLLOUT_PHASES, STEP_PHASES, Category
from zsim.report import sentences
from zsim.report.charts.chart import (
    Axis,
    Boxes,
    Chart,
    Dots,
    Line,
    Mark,
    Note,
    RankBins,
    StackedArea,
    rank_axis,
)
from zsim.report.charts.colours import (
    BLUE,
    CATEGORIES,
    COMPUTING,
    GREY,
    INK,
    ORANGE,
    SERIES,
    VERMILION,
)
from zsim.report.console import TextTable
from zsim.result import tables
from zsim.result.memory import Fit, in_phases
from zsim.result.outcome import Outcome

_COLUMNS = 1000
_FAR_ABOVE = 4
"""A capacity this many times the peak is named, not drawn, so that the stack stays readable."""
_PHASE_STRIP = 0.05
"""The strip of phases below zero takes this share of the height."""
_STEP_SHARE, _OTHER_SHARE = 2.0, 1.4
_STEPS_NAMED = 4
_IN_RL_STEP = (*ROLLOUT_PHASES, *STEP_PHASES)
_MOST_PAIRS = 32


class _Period(NamedTuple):
    """A period is a step or another part of the run, from `left` to `right` on an axis of 0 to 1.

    Each has its own time scale, so that a save of minutes does not crush steps of a second.
    """

    name: str
    moments: list[StepPhase]
    start: float
    end: float
    left: float
    right: float


class _PhaseRow(NamedTuple):
    step: int
    phase: str
    start: float
    end: float


def memory_chart(outcome: Outcome, fit: Fit) -> Chart:
    """Chart the memory of the rank or node that `fit` names, through the whole run."""
    rank = fit.point.holder * (1 if fit.space == "device" else outcome.job.cluster.ranks_per_node)
    phases = tables.phases(outcome, rank)
    events = tables.levels(outcome, fit.space, fit.point.holder)
    periods = _periods_of(phases, outcome.steady_step, bool(outcome.rl_step))
    used = {c.value: CATEGORIES[c] for c in CATEGORIES if events[c.value].any()}
    events = events.assign(
        place=np.maximum.accumulate(_places_of(periods, events, "time")),
        total=events[list(used)].sum(axis=1),
    )
    top = _top_of(fit)
    unit, size = byte_unit(top)
    edges = np.linspace(0, 1, _COLUMNS + 1)
    shown = events.iloc[_highest_in_each_column(events, edges)]
    marks: list[Mark] = [
        StackedArea(name, colour, edges, np.append(shown[name], shown[name].iloc[-1]) / size)
        for name, colour in used.items()
    ]
    ceiling, floor = 1.14 * top / size, -_PHASE_STRIP * top / size
    tips = [_levels_tip(event, list(used)) for event in shown.to_dict("records")]
    marks += [
        Line("", INK, edges[:-1], shown["total"].to_numpy() / size, True, width=0, tips=tips),
        *_phase_strip(periods, phases, floor),
        *(Line("", GREY, [p.left] * 2, [floor, ceiling], width=0.7) for p in periods[1:]),
        *_capacity(fit, size, 0, 1),
    ]
    notes = []
    if fit.point.bytes:
        moment = (events["step"] == fit.point.step) & (events["phase"] == fit.point.phase)
        peak = events[moment].nlargest(1, "total").iloc[0]
        place, height = peak["place"], fit.point.bytes / size
        marks.append(Dots("", INK, [place], [height], tips=[_levels_tip(dict(peak), list(used))]))
        notes.append(Note(f"peak {format_bytes(fit.point.bytes)}", place, height))
    # Nothing is simulated beside the rest of a background write, so it has no peak to show.
    events = events[(events["phase"] != "save") | (events["step"] == outcome.steady_step)]
    saving = events[events["phase"] == "save"].nlargest(1, "total")
    if saving["total"].any() and fit.point.phase != "save":
        name = f"save peak {format_bytes(saving['total'].max())}"
        marks.append(
            Dots(name, INK, saving["place"].tolist(), [saving["total"].max() / size], "diamond")
        )
    ticks = [((p.left + p.right) / 2, f"{p.name}\n{_duration(outcome, p)}") for p in periods]
    return Chart(
        sentences.capitalized(sentences.peak_sentence(fit)),
        f"{sentences.short_job(outcome)}; each part of the run has its own time scale"
        f"{'; every micro-batch is the largest' if outcome.job.batches else ''}"
        + _far_capacity(fit)
        + _background_write(outcome),
        Axis(limits=(0, 1), ticks=ticks, grid=False),
        Axis(f"{fit.space} memory ({unit})", (floor, ceiling)),
        marks,
        _peaks_table(events, list(used)),
        height=3.5,
        notes=notes,
        views=[
            (p.name, p.left, p.right) for p in periods if p.moments[-1][0] == outcome.steady_step
        ],
        is_empty=not fit.point.bytes,
    )


def _duration(outcome: Outcome, period: _Period) -> str:
    """Return how long a period really takes. Only a few steps, or RL passes, are simulated."""
    numbers = {number for number, _ in period.moments}
    written = outcome.job.written_steps
    is_before_last = len(written) > 1 and written[-2] in numbers
    left_out = outcome.steady_step - len(written) if is_before_last else 0
    if not (step := outcome.rl_step) or period.moments[0][1] not in _IN_RL_STEP:
        start, end = outcome.steady_window
        return format_seconds(period.end - period.start + left_out * (end - start))
    steps = len(numbers) + left_out
    return format_seconds(step.phases.get(period.name, steps * step.seconds))


def peaks_chart(outcome: Outcome) -> Chart:
    """Chart each rank's device peak in the steady step, beside its peak in a save."""
    columns, ranks = outcome.rank_columns, outcome.job.cluster.ranks
    both = {name: columns[f"{name}_peak_bytes"] for name in ("steady", "checkpoint")}
    peaks = {name: by_rank for name, by_rank in both.items() if name == "steady" or by_rank.any()}
    highest = max(int(by_rank.max()) for by_rank in peaks.values())
    fit = outcome.verdict.device
    fit = replace(fit, point=fit.point._replace(bytes=highest))
    unit, size = byte_unit(top := _top_of(fit))
    marks: list[Mark] = []
    cells, tops = [], []
    for index, ((name, by_rank), colour) in enumerate(
        zip(peaks.items(), (BLUE, ORANGE), strict=False)
    ):
        bins = RankBins.of(by_rank, _MOST_PAIRS)
        room = bins.lasts - bins.firsts + 1
        width = 0.8 * room / len(peaks)
        left = bins.firsts - 0.5 + 0.1 * room + index * width
        cells.append([format_bytes(peak) for peak in bins.highest])
        tips = [f"{who}, {name}: {text}" for who, text in zip(bins.names, cells[-1], strict=True)]
        marks.append(Boxes(name, colour, left, left + width, 0, bins.highest / size, tips=tips))
        who = "every rank" if by_rank.min() == by_rank.max() else f"rank {by_rank.argmax()}"
        tops.append(f"{name} {format_bytes(by_rank.max())} on {who}")
    beyond = outcome.verdict.device.point
    elsewhere = f"; the run's peak is {format_bytes(beyond.bytes)}, in "
    elsewhere += sentences.phase_text(beyond.step, beyond.phase)
    return Chart(
        "Peaks by rank",
        f"{', '.join(tops)}{elsewhere if beyond.bytes > 1.01 * highest else ''}"
        f"{bins.remark}{_far_capacity(fit)}",
        rank_axis(ranks),
        Axis(f"device memory ({unit})", (0, 1.05 * top / size)),
        [*marks, *_capacity(fit, size, -0.5, ranks - 0.5)],
        TextTable(("ranks", *peaks), [list(row) for row in zip(bins.names, *cells, strict=True)]),
        height=2.6,
    )


def phase_peaks_chart(outcome: Outcome) -> Chart:
    """Chart each rank's device peak in each phase."""
    fit, ranks = outcome.verdict.device, outcome.job.cluster.ranks
    top = _top_of(fit)
    unit, size = byte_unit(top)
    phases = tables.phases(outcome)["phase"].unique()
    peaks = {phase: outcome.memory.peaks("device", in_phases((phase,))) for phase in phases}
    marks: list[Mark] = []
    for index, (phase, by_rank) in enumerate(peaks.items()):
        bins = RankBins.of(by_rank)
        tips = [
            f"{who} in {phase}: {format_bytes(peak)}"
            for who, peak in zip(bins.names, bins.highest, strict=True)
        ]
        x = np.column_stack([bins.firsts - 0.5, bins.lasts + 0.5]).ravel()
        y, twice = np.repeat(bins.highest / size, 2), np.repeat(tips, 2).tolist()
        marks.append(Line(phase, SERIES[index], x, y, dashed=index % 2 == 1, tips=twice))
    rows = [
        [
            phase,
            format_bytes(by_rank.max()),
            f"rank {by_rank.argmax()}",
            format_bytes(by_rank.min()),
        ]
        for phase, by_rank in peaks.items()
    ]
    return Chart(
        "Each rank's peak in each phase",
        f"over all steps{bins.remark}{_far_capacity(fit)}",
        rank_axis(ranks),
        Axis(f"device memory ({unit})", (0, 1.05 * top / size)),
        [*marks, *_capacity(fit, size, -0.5, ranks - 0.5)],
        TextTable(("phase", "highest", "on", "lowest"), rows),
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
    capacity = format_bytes(fit.capacity)
    return "" if _shows_capacity(fit) else f"; the capacity, {capacity}, is far above"


def _capacity(fit: Fit, size: int, left: float, right: float) -> Iterator[Mark]:
    if not _shows_capacity(fit):
        return
    height = fit.capacity / size
    if fit.reserve:
        name, floor = f"reserve {format_bytes(fit.reserve)}", height - fit.reserve / size
        yield Boxes(name, VERMILION, left, right, floor, height, hatched=True)
    yield Line(f"capacity {format_bytes(fit.capacity)}", VERMILION, [left, right], [height] * 2)


def _highest_in_each_column(events: pd.DataFrame, edges: NDArray[np.float64]) -> list[int]:
    """Return each column's highest event, so that no spike is lost, or else the last before it."""
    totals, bounds = events["total"].to_numpy(), np.searchsorted(events["place"], edges)
    bounds[-1] = len(events)
    return [
        first + int(totals[first:last].argmax()) if last > first else max(first - 1, 0)
        for first, last in pairwise(bounds)
    ]


def _phase_strip(periods: list[_Period], phases: pd.DataFrame, floor: float) -> Iterator[Boxes]:
    for phase, colour in COMPUTING.items():
        rows = phases[phases["phase"] == phase]
        left, right = _places_of(periods, rows, "start"), _places_of(periods, rows, "end")
        tips = [sentences.phase_text(step, phase) for step in rows["step"]]
        colour = INK if phase == "update" else colour  # Green is Adam's state here.
        yield Boxes(f"in {phase}", colour, left, right, floor, 0.15 * floor, tips=tips)


def _levels_tip(event: Mapping[Any, Any], categories: list[str]) -> str:
    lines = [
        f"{sentences.phase_text(event['step'], event['phase'])}: {format_bytes(event['total'])}"
    ]
    lines += [f"{name} {format_bytes(event[name])}" for name in categories[::-1] if event[name]]
    return "\n".join(lines)


def _peaks_table(events: pd.DataFrame, categories: list[str]) -> TextTable:
    peaks = events.loc[events.groupby(["step", "phase"], sort=False)["total"].idxmax()]
    rows = [
        [
            sentences.phase_text(peak["step"], peak["phase"]),
            *(format_bytes(peak[name]) if peak[name] else "" for name in ("total", *categories)),
        ]
        for peak in peaks.to_dict("records")
    ]
    return TextTable(("at the peak of", "total", *categories), rows)


def _periods_of(phases: pd.DataFrame, steady_step: int, is_rl: bool) -> list[_Period]:
    """Return a run's periods in order. Where there are many steps, the middle ones share one.

    Only the first steps behind a background write are simulated. The rest of that write gets no
    room, since a real job would spend it on more steps.
    """
    parts: list[tuple[str, list[_PhaseRow]]] = []
    for row in map(_PhaseRow._make, phases.itertuples(index=False)):
        name = (_rl_period_name if is_rl else _period_name)(row, steady_step)
        if row.phase == "save" and row.step > steady_step:
            parts[-1][1].append(row._replace(end=row.start))
        elif parts and parts[-1][0] == name:
            parts[-1][1].append(row)
        else:
            parts.append((name, [row]))
    is_step = (any(row.phase in STEP_PHASES for row in rows) for _, rows in parts)
    shares = [_STEP_SHARE if each else _OTHER_SHARE for each in is_step]
    edges = np.cumsum([0, *shares]) / sum(shares)
    return [
        _Period(
            name,
            list(dict.fromkeys((row.step, row.phase) for row in rows)),
            rows[0].start,
            rows[-1].end,
            *edges[index : index + 2],
        )
        for index, (name, rows) in enumerate(parts)
    ]


def _period_name(row: _PhaseRow, steady_step: int) -> str:
    if row.phase not in STEP_PHASES:
        return "start-up" if row.phase == "init" else row.phase
    is_middle = steady_step > _STEPS_NAMED and 2 < row.step < steady_step
    return f"steps 3-{steady_step - 1}" if is_middle else f"step {row.step}"


def _rl_period_name(row: _PhaseRow, steady_step: int) -> str:
    """Each phase of the steady RL step gets a period, and the steps before it share one."""
    if row.phase not in _IN_RL_STEP:
        return _period_name(row, steady_step)
    if row.step == steady_step:
        return "update" if row.phase in STEP_PHASES else row.phase
    is_alone = row.step > steady_step or steady_step == 2
    return f"step {row.step}" if is_alone else f"steps 1-{steady_step - 1}"


def _places_of(periods: list[_Period], events: pd.DataFrame, time: str) -> NDArray[np.float64]:
    """Return where each event lies on the axis, by its `step`, `phase` and the column `time`."""
    number = {moment: index for index, p in enumerate(periods) for moment in p.moments}
    indices = [number[moment] for moment in zip(events["step"], events["phase"], strict=True)]
    start, end, left, right = np.array([period[2:] for period in periods])[indices].T
    part = (events[time].to_numpy() - start) / np.where(end > start, end - start, np.inf)
    return np.asarray(left + part.clip(0, 1) * (right - left))
