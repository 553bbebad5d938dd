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


def stretches_of(phases: pd.DataFrame) -> list[Stretch]:
    """Of many steps, the middle ones share a stretch."""
    last = int(phases.loc[phases["phase"].isin(STEP_PHASES), "step"].max())

    def name_of(step: int, phase: str) -> str:
        if phase not in STEP_PHASES:
            return "start-up" if phase == "init" else phase
        return f"steps 3-{last - 1}" if last > _STEPS_NAMED and 2 < step < last else f"step {step}"

    names = [name_of(*moment) for moment in zip(phases["step"], phases["phase"], strict=True)]
    parts = list(phases.groupby(np.array(names), sort=False))
    shares = [_STEP_SHARE if p["phase"].iloc[0] in STEP_PHASES else _OTHER_SHARE for _, p in parts]
    edges = np.cumsum([0, *shares]) / sum(shares)
    return [
        Stretch(
            str(name),
            list(dict.fromkeys(zip(part["step"], part["phase"], strict=True))),
            part["start"].min(),
            part["end"].max(),
            *edges[index : index + 2],
        )
        for index, (name, part) in enumerate(parts)
    ]


def places_of(stretches: list[Stretch], events: pd.DataFrame, time: str) -> NDArray[np.float64]:
    """Where each event lies on the axis, by its `step`, its `phase` and the column `time`."""
    number = {moment: index for index, own in enumerate(stretches) for moment in own.moments}
    own = [number[moment] for moment in zip(events["step"], events["phase"], strict=True)]
    start, end, left, right = np.array([stretch[2:] for stretch in stretches])[own].T
    part = (events[time].to_numpy() - start) / np.where(end > start, end - start, np.inf)
    return np.asarray(left + part.clip(0, 1) * (right - left))
