"""Ranks that can share a row or a lane."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zsim.mesh import Counts
from zsim.program.operations import Work
from zsim.result.outcome import Outcome

_RESOLUTION = 1e-3
"""Ranks are alike if their work differs by less than this part of the step."""


def alike_ranks(columns: Iterable[NDArray[Any]]) -> list[Counts]:
    """The sets of ranks that agree in every column, ordered by first rank."""
    _, first, kind = np.unique(
        np.stack(list(columns), axis=1), axis=0, return_index=True, return_inverse=True
    )
    members = np.split(np.argsort(kind, kind="stable"), np.cumsum(np.bincount(kind))[:-1])
    return [members[index] for index in np.argsort(first)]


def rank_classes(outcome: Outcome) -> list[Counts]:
    """Every class of ranks whose steady steps look the same, the busiest first."""
    classes: list[tuple[float, Counts]] = []
    for step in outcome.cohort_steps:
        spans = step.spans
        busy = spans.seconds_by_rank(spans.where([isinstance(o, Work) for o in spans.operations]))
        grades = np.round((busy - busy.min()) / (outcome.step_time * _RESOLUTION))
        classes += [(busy[own].max(), step.ranks[own]) for own in alike_ranks([grades])]
    return [ranks for _, ranks in sorted(classes, key=lambda c: (-round(c[0], 9), c[1][0]))]
