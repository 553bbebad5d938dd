"""Many runs, as DataFrames. After Ctrl-C, each gives the runs that had finished."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from zsim.analysis.sweep import Runner, grid
from zsim.io.progress import showing
from zsim.jobfiles.opening import load
from zsim.planner.question import Question
from zsim.planner.search import search
from zsim.scenario.loading import ScenarioLike


def compare(
    *scenarios: ScenarioLike,
    vary: Mapping[str, Sequence[Any]] | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> pd.DataFrame:
    """A row for each scenario and combination of `vary`. A point that fails has its `error`."""
    points = grid([load(scenario) for scenario in scenarios], vary or {})
    with showing():
        return pd.DataFrame([row for _, row in Runner(jobs, scheduler).run(points)])


def plan(
    scenario: ScenarioLike,
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    pin: Sequence[str] = (),
    global_batch: int | None = None,
    fewest: bool = False,
    price: float | Mapping[str, float] | None = None,
    days: float | None = None,
    exhaustive: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> pd.DataFrame:
    """Every plan that was simulated: those that fit first, by speed, then the nearest misses.

    With `days`, those that finish in time come first, by cost, on any number of ranks of each
    device that `price` names. The `scenario` column can be given to `simulate`.
    """
    runner, pin = Runner(jobs, scheduler), [pin] if isinstance(pin, str) else pin
    with showing():
        question = Question(vary or {}, pin, global_batch, fewest, price, days, exhaustive)
        found = search(load(scenario), runner, question)
    return pd.DataFrame(
        [row | {"scenario": point.scenario} for point, row in found.fitting + found.misses]
    )
