"""A time axis for the whole run, on which a save of minutes does not crush steps of a second."""

from itertools import groupby
from typing import NamedTuple

from zsim.engine.records import Run
from zsim.program.operations import STEP_PHASES, Passage
from zsim.units import format_seconds

_SHARES = {"start-up": 1.0, "steps": 6.0, "save": 2.0}
_OTHER_SHARE = 1.5


class Stretch(NamedTuple):
    """A part of the run, drawn between `left` and `right` on an axis from 0 to 1."""

    name: str
    passages: range
    start: float
    end: float
    left: float
    right: float

    @property
    def caption(self) -> str:
        return f"{self.name}\n{format_seconds(self.end - self.start)}"

    def place(self, time: float) -> float:
        part = (time - self.start) / (self.end - self.start) if self.end > self.start else 0.0
        return self.left + min(max(part, 0.0), 1.0) * (self.right - self.left)


def stretches_of(run: Run) -> list[Stretch]:
    runs = [
        (name, [index for index, _ in passages])
        for name, passages in groupby(enumerate(run.program), lambda pair: _name(pair[1]))
    ]
    shares = [_SHARES.get(name, _OTHER_SHARE) for name, _ in runs]
    edges = [sum(shares[:index]) / sum(shares) for index in range(len(runs) + 1)]
    return [
        Stretch(
            name,
            range(own[0], own[-1] + 1),
            run.end_of(own[0] - 1),
            run.end_of(own[-1]),
            *edges[i : i + 2],
        )
        for i, (name, own) in enumerate(runs)
    ]


def _name(passage: Passage) -> str:
    if passage.phase in STEP_PHASES:
        return "steps"
    return "start-up" if passage.phase == "init" else passage.phase
