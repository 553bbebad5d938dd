"""One run: `simulate`, and the Result that it returns."""

from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from zsim.analysis.advice import Advice, changes_for, limits_of
from zsim.analysis.partitions import job_candidates
from zsim.analysis.whole_run import whole_run_figures
from zsim.api.plots import drawn
from zsim.io.errors import ScenarioError
from zsim.io.progress import working
from zsim.io.units import format_seconds
from zsim.jobfiles.opening import load
from zsim.mesh import AXES
from zsim.result.outcome import Outcome, checked_rank
from zsim.result.summary import summary
from zsim.scenario.loading import ScenarioLike
from zsim.simulation import run

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from rich.console import Group

    from zsim.report.charts.chart import Chart


@working("simulating")
def simulate(scenario: ScenarioLike) -> "Result":
    """Simulate a scenario, its path, or a dict shaped like the file."""
    return Result(run.simulate(load(scenario)))


class Result:
    """A simulated job. Its tables, limits and fix are worked out when first asked for."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome

    @property
    def step_time(self) -> float:
        """Return the seconds of the steady step, with all micro-batches and no checkpoint.

        With `data.lengths` it is the mean step of an epoch, and with `rl` the whole RL step.
        """
        return self._outcome.step_time

    @property
    def epoch(self) -> dict[str, Any] | None:
        """Return one epoch's steps, seconds and tokens, or None without `data.lengths`."""
        return epoch._asdict() if (epoch := self._outcome.epoch) else None

    @property
    def rl_phases(self) -> dict[str, float] | None:
        """Return the seconds of each phase of an RL step, or None without `rl`."""
        return step.phases if (step := self._outcome.rl_step) else None

    @property
    def step_time_range(self) -> tuple[float, float]:
        """Return the 80% interval of a real run's step time, in seconds."""
        low, high, _ = self._outcome.step_time_range
        return low, high

    @property
    def step_time_range_reason(self) -> str:
        """Return why the interval is as wide as it is."""
        return self._outcome.step_time_range.reason

    @property
    def verdict(self) -> str:
        """Return `fits`, `tight`, `out-of-memory` or `unknown`, over every step and phase."""
        return self._outcome.verdict.word

    @property
    def gaps(self) -> list[dict[str, Any]]:
        """Return what zsim could not read, had to guess or does not model, and how to settle it."""
        return [gap.figures() for gap in self._outcome.gaps]

    @property
    def trainable_parameters(self) -> int:
        """Return how many of the whole model's parameters are trained."""
        return self._outcome.trainable_parameters

    @property
    def warnings(self) -> list[str]:
        """Return the warnings that `zsim run` prints."""
        return list(self._outcome.warnings)

    @property
    def limits(self) -> list[dict[str, Any]]:
        """Return what limits the step, the largest first. Finding it takes further runs."""
        return list(self._advice.figures()["limits"])

    @property
    def fix(self) -> dict[str, Any] | None:
        """Return the change that makes the job fit, or None. Finding it takes further runs."""
        fix: dict[str, Any] | None = self._changes.figures()["remedy"]
        return fix

    @property
    def batching(self) -> list[dict[str, Any]]:
        """Return the changes to batching that shorten the epoch. They take further runs."""
        return list(self._changes.figures()["batching"])

    @cached_property
    @working("looking for fixes")
    def _changes(self) -> Advice:
        return changes_for(self._outcome)

    @cached_property
    def _advice(self) -> Advice:
        return self._changes._replace(limits=limits_of(self._outcome))

    @cached_property
    def ranks(self) -> "pd.DataFrame":
        """Return a row per rank: what it owns, and its memory between steps and at its peaks."""
        return self._table("ranks")

    @cached_property
    def parameters(self) -> "pd.DataFrame":
        """Return a row per distinct tensor, in module order."""
        return self._table("parameters")

    @cached_property
    def ownership(self) -> "pd.DataFrame":
        """Return the ranges of each flattened tensor and their ranks, without padding."""
        return self._table("ownership")

    @cached_property
    def collectives(self) -> "pd.DataFrame":
        """Return the collectives that rank 0 joins, in issue order."""
        return self._table("collectives")

    @cached_property
    def timeline(self) -> "pd.DataFrame":
        """Return every rank's compute, transfer and wait spans."""
        return self._table("timeline")

    def collectives_of(self, rank: int) -> "pd.DataFrame":
        """Return `collectives` for any rank. The ops include `send` and `recv`."""
        return self._table("collectives", rank)

    def timeline_of(self, rank: int) -> "pd.DataFrame":
        """Return `timeline` for one rank, of a job of any size."""
        return self._table("timeline", np.array([checked_rank(self._outcome, rank)]))

    @cached_property
    def traffic(self) -> "pd.DataFrame":
        """Return the mean rank's transfers in the steady step, by operation and link."""
        return self._table("traffic")

    @cached_property
    def passes(self) -> "pd.DataFrame":
        """Return the steady step's forward and backward passes, in each pipeline rank's order."""
        return self._table("passes")

    @cached_property
    def operators(self) -> "pd.DataFrame":
        """Return rank 0's work on one micro-batch. Each figure is a total over `count` calls."""
        return self._table("operators")

    def groups(self, rank: int) -> dict[str, tuple[int, ...]]:
        """Return a rank's peers along each axis of the mesh, itself included."""
        mesh, rank = self._outcome.job.cluster.mesh, checked_rank(self._outcome, rank)
        return {axis: tuple(mesh.group(axis).members(rank).tolist()) for axis in AXES}

    @cached_property
    def memory(self) -> "pd.DataFrame":
        """Return what is live on each rank at each phase's peak."""
        return self._table("memory")

    @cached_property
    def partitions(self) -> "pd.DataFrame":
        """Return the balance of the map in use, and of other strategies on the same job."""
        import pandas as pd

        return pd.DataFrame([each.row() for each in job_candidates(self._outcome.layouts)])

    def plot_timeline(self, ax: "Axes | None" = None, *, mini_batch: bool = False) -> "Axes":
        """Draw the steady step's compute and communicators, for each class of equal ranks.

        An RL step shows its phases, unless one `mini_batch` of its updates is asked for.
        """
        return self._plot("mini-batch" if mini_batch else "timeline", ax)

    def plot_pipeline(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the steady step's passes by pipeline rank, numbered by micro-batch."""
        return self._plot("pipeline", ax)

    def plot_owners(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the end of the step by rank: how long each updates, and what it sends."""
        return self._plot("owners", ax)

    def plot_memory(self, ax: "Axes | None" = None, *, host: bool = False) -> "Axes":
        """Draw memory through the run, on the worst rank or, for the `host`, the worst node."""
        return self._plot("host-memory" if host else "memory", ax)

    def plot_peaks(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each rank's device peak in the steady step, beside its peak in a save."""
        return self._plot("peaks", ax)

    def plot_balance(self, ax: "Axes | None" = None, *, update: bool = False) -> "Axes":
        """Draw each rank's optimizer state, or its `update` time, under several strategies."""
        return self._plot("update-balance" if update else "balance", ax)

    def plot_lengths(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the samples' lengths, with the limit that cuts them. It needs `data.lengths`."""
        return self._plot("lengths", ax)

    def plot_epoch(self, ax: "Axes | None" = None) -> "Axes":
        """Draw where an epoch's time goes, with padding and waiting. It needs `data.lengths`."""
        return self._plot("epoch", ax)

    def _table(self, name: str, *arguments: Any) -> "pd.DataFrame":
        """Build one of `result.tables`. Importing them imports pandas, so that waits until here."""
        from zsim.result import tables

        table: pd.DataFrame = getattr(tables, name)(self._outcome, *arguments)
        return table

    def _plot(self, name: str, ax: "Axes | None") -> "Axes":
        (chart,) = charts_of(self, name)
        return drawn(chart, ax)

    def write(self, folder: str | PathLike[str], *, force: bool = False) -> list[Path]:
        """Write the report, tables, plots and trace, as `zsim run --out` does."""
        from zsim.report.outputs import write_run

        return write_run(self._outcome, self._advice, Path(folder), force)

    def to_dict(self, *, advice: bool = True) -> dict[str, Any]:
        """Return what `zsim run --json` prints.

        `advice=False` leaves out `limits`, `remedy` and `batching`, which take further runs.
        """
        figures = summary(self._outcome) | whole_run_figures(self._outcome)
        return figures | self._advice.figures() if advice else figures

    def __repr__(self) -> str:
        return f"<Result: {self.verdict}, {format_seconds(self.step_time)} a step>"

    def __rich__(self) -> "Group":
        """Return the screen of `zsim run`."""
        return screen_of(self, details=False)

    def _repr_html_(self) -> str:
        from zsim.report.page.pages import run_fragment

        return run_fragment(self._outcome)


def screen_of(result: Result, details: bool, arguments: str = "FILE") -> "Group":
    """Return the screen of `zsim run`. Only the `details` have the limits, which take reruns."""
    from zsim.report.run import run_glance, run_screen

    if details:
        return run_screen(result._outcome, result._advice)
    return run_glance(result._outcome, result._changes, arguments)


def charts_of(result: Result, plot: str) -> "list[Chart]":
    """Return the charts of one named plot."""
    from zsim.report.charts.catalogue import PLOTS

    if not (charts := list(PLOTS[plot](result._outcome))) and plot in ("lengths", "epoch"):
        raise ScenarioError("this plot needs the samples' lengths", "data.lengths")
    return charts


def excerpt_remark(result: Result) -> str:
    """Return what the written timeline leaves out as repeats, unless `write` has warned of it."""
    from zsim.report.excerpt import excerpt_of

    excerpt = excerpt_of(result._outcome)
    return "" if excerpt.loses_something else excerpt.remark
