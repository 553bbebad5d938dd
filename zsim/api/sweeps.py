"""Many runs at once: comparisons and plans. After Ctrl-C, each gives the runs that had finished."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

from zsim.analysis.comparison import explained, points_of
from zsim.analysis.sweep import Point, Runner
from zsim.io.progress import showing, working
from zsim.jobfiles.launch.settings import launch_settings
from zsim.jobfiles.opening import load
from zsim.planner.question import Price, Question
from zsim.planner.search import Search, search
from zsim.planner.space import AXES
from zsim.result.summary import Row
from zsim.scenario.loading import ScenarioLike

if TYPE_CHECKING:
    import pandas as pd

Vary = Mapping[str, Sequence[Any]]
"""The values to try, by dotted key."""


def compare(
    *scenarios: ScenarioLike,
    vary: Vary | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> "pd.DataFrame":
    """Return a row for each scenario and combination of `vary`. One that fails has an `error`.

    The table's `attrs` hold the `answer` and `findings` in words, the `best` row and its `ties`.
    """
    import pandas as pd

    from zsim.report.comparison import answer_figures

    with showing():
        comparison = run_comparison(scenarios, vary, jobs, scheduler)
    table = pd.DataFrame([row for _, row in comparison.runs])
    if not all(row["error"] for _, row in comparison.runs):
        table.attrs.update(answer_figures(comparison.runs))
    return table


class Comparison(NamedTuple):
    """The runs that finished, out of the `total` that were asked for."""

    runs: list[tuple[Point, Row]]
    total: int
    interrupted: bool


def run_comparison(
    scenarios: Iterable[ScenarioLike], vary: Vary | None, jobs: int | None, scheduler: str | None
) -> Comparison:
    """Return the runs whose rows `compare` gives."""
    points = points_of([load(scenario) for scenario in scenarios], vary or {})
    runner = Runner(jobs, scheduler)
    runs = explained(runner.run(points), runner)
    return Comparison(runs, len(points), runner.interrupted)


def plan(
    scenario: ScenarioLike,
    *,
    vary: Vary | None = None,
    pin: Sequence[str] = (),
    global_batch: int | None = None,
    fewest: bool = False,
    price: float | Mapping[str, float] | None = None,
    days: float | None = None,
    exhaustive: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> "pd.DataFrame":
    """Return every plan that was simulated: those that fit, by speed, then the nearest misses.

    With `days`, those that finish in time come first, by cost, on any number of ranks of each
    device that `price` names. The `scenario` column goes to `simulate` and `launch_files`.
    """
    import pandas as pd

    with showing():
        found = search_plans(
            scenario, vary, pin, global_batch, fewest, price, days, exhaustive, jobs, scheduler
        ).found
    return pd.DataFrame(
        [row | {"scenario": point.scenario} for point, row in found.fitting + found.misses]
    )


def launch_files(scenario: ScenarioLike) -> dict[str, Any]:
    """Return the files that start a plan, and the lines to change in yours. Nothing is saved."""
    launch = launch_settings(load(scenario))
    differences = {key: list(values) for key, values in launch.differences.items()}
    return asdict(launch) | {"differences": differences}


class PlanStudy(NamedTuple):
    """A search for plans, which Ctrl-C may have cut short."""

    found: Search
    interrupted: bool

    def number_of(self, pick: int | str) -> int:
        """Return the number of the plan that `--pick` names, or raise if there is no such plan."""
        if not self.found.fitting:
            return 1
        self.found.pick(number := self.found.number_of(pick))
        return number

    def figures(self, number: int) -> dict[str, Any]:
        """Return what `zsim plan --json` prints, with the launch settings of one plan."""
        launch = launch_files(self.found.pick(number)) if self.found.fitting else None
        return self.found.figures() | {"launch": launch}


@working("planning")
def search_plans(
    scenario: ScenarioLike,
    vary: Vary | None,
    pin: Sequence[str],
    global_batch: int | None,
    fewest: bool,
    price: Price | None,
    days: float | str | None,
    exhaustive: bool,
    jobs: int | None,
    scheduler: str | None,
    top: int = 8,
    overridden: Iterable[str] = (),
) -> PlanStudy:
    """Return the search whose rows `plan` gives. No skipped plan could beat the first `top`.

    Those of the `overridden` keys that the search would vary are pinned too.
    """
    pins = [*([pin] if isinstance(pin, str) else pin), *(key for key in overridden if key in AXES)]
    question = Question(vary or {}, pins, global_batch, fewest, price, days, exhaustive, top)
    runner = Runner(jobs, scheduler)
    return PlanStudy(search(load(scenario), runner, question), runner.interrupted)
