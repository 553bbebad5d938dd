"""One rank's or node's memory through the run, by category."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zsim.engine.ledger import Ledger
from zsim.hardware.cluster import Counts
from zsim.program.operations import Category
from zsim.report.views.axis import Stretch, stretches_of
from zsim.report.views.colours import CATEGORIES
from zsim.result.memory import peak_of, share_of
from zsim.result.outcome import Outcome
from zsim.result.verdict import Fit

_COLUMNS = 1000
_CATEGORIES = tuple(CATEGORIES)


class Mark(NamedTuple):
    name: str
    place: float
    bytes: int


@dataclass(frozen=True)
class Levels:
    stretches: list[Stretch]
    places: NDArray[np.float64]
    """The left edge of each column."""
    layers: dict[Category, Counts]
    """Bytes in each column, at its highest moment, so that no spike is lost."""
    marks: list[Mark]


def running_levels(ledger: Ledger, holder: int) -> Counts:
    """A row per event and a column for each of CATEGORIES."""
    seat = int(np.searchsorted(ledger.holders, holder))
    changes = np.zeros((len(ledger.entries), len(_CATEGORIES)), dtype=np.int64)
    for event, entry in enumerate(ledger.entries):
        if entry.allocation:
            column = _CATEGORIES.index(entry.allocation.category)
            changes[event, column] = share_of(entry.change, seat)
    return changes.cumsum(axis=0)


def ledger_of(outcome: Outcome, rank: int) -> Ledger:
    return next(ledger for ledger in outcome.memory.ledgers["device"] if rank in ledger.holders)


def levels_of(outcome: Outcome, fit: Fit) -> Levels:
    holder = fit.point.holder
    ledger = ledger_of(outcome, holder) if fit.space == "device" else outcome.memory.nodes
    stretches, levels = stretches_of(outcome.run), running_levels(ledger, holder)
    places = np.maximum.accumulate(_places(ledger, stretches))
    edges = np.linspace(0, 1, _COLUMNS + 1)
    bounds = np.searchsorted(places, edges)
    bounds[-1] = len(places)
    totals = levels.sum(axis=1)
    shown = [
        first + int(totals[first:last].argmax()) if last > first else max(first - 1, 0)
        for first, last in pairwise(bounds)
    ]
    layers = {c: levels[shown, i] for i, c in enumerate(_CATEGORIES) if levels[shown, i].any()}
    seat = int(np.searchsorted(ledger.holders, holder))
    marks = []
    for name, during in (("steady peak", outcome.in_steady_step), ("save peak", outcome.in_save)):
        peak = peak_of(ledger, during)
        if size := int(peak.bytes[seat]):
            marks.append(Mark(name, float(places[peak.event[seat]]), size))
    if (top := int(totals.max())) > max((mark.bytes for mark in marks), default=0):
        marks.append(Mark(f"{fit.point.phase} peak", float(places[totals.argmax()]), top))
    return Levels(stretches, edges[:-1], layers, marks)


def _places(ledger: Ledger, stretches: list[Stretch]) -> NDArray[np.float64]:
    of_passage = {passage: stretch for stretch in stretches for passage in stretch.passages}
    return np.array([of_passage[entry.passage].place(entry.time) for entry in ledger.entries])
