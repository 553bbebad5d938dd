"""A time axis for the whole run, on which a save of minutes does not crush steps of a second."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zsim.program.operations import STEP_PHASES

_STEP_SHARE, _OTHER_SHARE = 2.0, 1.4
_STEPS_NAMED = 4


class Stretch(NamedTuple):
    """A step or another part of the run, drawn from `left` to `right` on an axis from 0 to 1."""

    name: str
    moments: list[tuple[int, str]]
    """Its steps and phases."""
    start: float
    end: float
    left: float
    right: float


class _Phase(NamedTuple):
    step: int
    phase: str
    start: float
    end: float


def stretches_of(phases: pd.DataFrame, steady_step: int) -> list[Stretch]:
    """Return the parts of a run in order. Of many steps, the middle ones share a stretch.

    Only the first steps behind a background write are simulated. The rest of that write gets no
    room, since a real job would spend it on more steps.
    """
    parts: list[tuple[str, list[_Phase]]] = []
    for row in map(_Phase._make, phases.itertuples(index=False)):
        name = _name_of(row, steady_step)
        if row.phase == "save" and row.step > steady_step:
            parts[-1][1].append(row._replace(end=row.start))
        elif parts and parts[-1][0] == name:
            parts[-1][1].append(row)
        else:
            parts.append((name, [row]))
    shares = [_STEP_SHARE if own[0].phase in STEP_PHASES else _OTHER_SHARE for _, own in parts]
    edges = np.cumsum([0, *shares]) / sum(shares)
    return [
        Stretch(
            name,
            list(dict.fromkeys((row.step, row.phase) for row in own)),
            own[0].start,
            own[-1].end,
            *edges[index : index + 2],
        )
        for index, (name, own) in enumerate(parts)
    ]


def _name_of(row: _Phase, steady_step: int) -> str:
    if row.phase not in STEP_PHASES:
        return "start-up" if row.phase == "init" else row.phase
    is_middle = steady_step > _STEPS_NAMED and 2 < row.step < steady_step
    return f"steps 3-{steady_step - 1}" if is_middle else f"step {row.step}"


def places_of(stretches: list[Stretch], events: pd.DataFrame, time: str) -> NDArray[np.float64]:
    """Where each event lies on the axis, by its `step`, its `phase` and the column `time`."""
    number = {moment: index for index, own in enumerate(stretches) for moment in own.moments}
    own = [number[moment] for moment in zip(events["step"], events["phase"], strict=True)]
    start, end, left, right = np.array([stretch[2:] for stretch in stretches])[own].T
    part = (events[time].to_numpy() - start) / np.where(end > start, end - start, np.inf)
    return np.asarray(left + part.clip(0, 1) * (right - left))
