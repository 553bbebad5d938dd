"""An RL step in time: the trainer's phases, and the responses that the engine is decoding."""

import numpy as np

from zsim.io.errors import counted
from zsim.io.units import format_seconds
from zsim.job.rollout import Rollout
from zsim.report import sentences
from zsim.report.charts.chart import Axis, Boxes, Chart, Labels, Mark, time_unit
from zsim.report.charts.colours import RL_STEP
from zsim.report.rl import engine_sentence, phases_table
from zsim.result.outcome import Outcome
from zsim.result.rl_step import RlStep

_HALF_ROW = 0.4
_COLUMNS = 240
_ENGINE, _TRAINER = 1, 0


def rl_step_chart(outcome: Outcome, rollout: Rollout, step: RlStep) -> Chart:
    """Chart the phases to scale. The engine's bar is as high as the responses that still run."""
    table, (unit, scale) = phases_table(outcome, step), time_unit(step.seconds)
    marks: list[Mark] = []
    start = 0.0
    for (name, time, share, peak), seconds in zip(table.rows, step.phases.values(), strict=True):
        left, right, colour = start * scale, (start + seconds) * scale, RL_STEP[name]
        legend = f"{name}: {time}, {share}" + (f", peak {peak}" if peak else "")
        if name == "generate":
            marks.append(_running(legend, rollout, left, right))
        else:
            top = (_ENGINE if name == "sync" else _TRAINER) + _HALF_ROW
            marks.append(Boxes(legend, colour, left, right, -_HALF_ROW, top, tips=[legend]))
            marks.append(Labels("", colour, [left], [right], [_TRAINER], [name]))
        start += 0 if name == "generate" and step.overlaps else seconds
    updates = counted(rollout.section.updates, "optimizer step")
    return Chart(
        f"{sentences.short_job(outcome)}: {format_seconds(step.seconds)} an RL step",
        f"The engine has {engine_sentence(rollout)}. Its bar is as high as the responses that "
        f"run. The update is {updates}.",
        Axis(f"time in an RL step ({unit})", (0, step.seconds * scale)),
        Axis(limits=(-0.6, 1.6), ticks=[(_TRAINER, "trainer"), (_ENGINE, "engine")], grid=False),
        marks,
        table,
        height=1.6,
    )


def _running(name: str, rollout: Rollout, left: float, right: float) -> Boxes:
    edges, running = rollout.engine.decoding
    places = np.linspace(0, 1, _COLUMNS + 1)
    counts = running[edges[1:].searchsorted(edges[-1] * (places[1:] + places[:-1]) / 2)]
    changes = np.flatnonzero(np.diff(counts, prepend=0))
    x, counts = left + (right - left) * np.r_[places[changes], 1], counts[changes]
    low, heights = _ENGINE - _HALF_ROW, 2 * _HALF_ROW * np.maximum(counts / running.max(), 0.02)
    tips = [f"{count:,} running on the last replica" for count in counts.tolist()]
    return Boxes(name, RL_STEP["generate"], x[:-1], x[1:], low, low + heights, tips=tips)
