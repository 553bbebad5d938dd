"""The Result that Python users hold."""

from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from zsim.analysis.advice import advice_on
from zsim.analysis.partitions import job_candidates
from zsim.analysis.whole_run import whole_run_figures
from zsim.io.units import format_seconds
from zsim.mesh import AXES
from zsim.result import tables
from zsim.result.outcome import Outcome
from zsim.result.summary import summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Result:
    """A simulated job. Tables are built when first asked for."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome

    @property
    def step_time(self) -> float:
        """Seconds of the steady step: all micro-batches, and no checkpoint."""
        return self._outcome.step_time

    @property
    def step_time_range(self) -> tuple[float, float]:
        """Seconds between which four real runs in five are expected to lie."""
        low, high, _ = self._outcome.step_time_range
        return low, high

    @property
    def step_time_range_reason(self) -> str:
        """Why the range is as wide as it is."""
        return self._outcome.step_time_range.reason

    @property
    def verdict(self) -> str:
        """`fits`, `tight`, `out-of-memory` or `unknown`, over every step and phase."""
        return self._outcome.verdict.word

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """A row per rank: what it owns, and its memory between steps and at its peaks."""
        return tables.ranks(self._outcome)

    @cached_property
    def parameters(self) -> pd.DataFrame:
        """A row per distinct tensor, in module order."""
        return tables.parameters(self._outcome)

    @cached_property
    def ownership(self) -> pd.DataFrame:
        """Ranges of each flattened tensor and their ranks, without padding."""
        return tables.ownership(self._outcome)

    @cached_property
    def collectives(self) -> pd.DataFrame:
        """The collectives that rank 0 joins, in issue order."""
        return tables.collectives(self._outcome)

    @cached_property
    def timeline(self) -> pd.DataFrame:
        """Every rank's compute, transfer and wait spans."""
        return tables.timeline(self._outcome)

    def collectives_of(self, rank: int) -> pd.DataFrame:
        """`collectives` for any rank. The ops include `send` and `recv`."""
        return tables.collectives(self._outcome, rank)

    def timeline_of(self, rank: int) -> pd.DataFrame:
        """`timeline` for one rank, of a job of any size."""
        return tables.timeline(self._outcome, np.array([tables.checked_rank(self._outcome, rank)]))

    @cached_property
    def traffic(self) -> pd.DataFrame:
        """The mean rank's steady step by operation and link: calls, bytes, seconds, and exposed."""
        return tables.traffic(self._outcome)

    @cached_property
    def passes(self) -> pd.DataFrame:
        """The steady step's forward and backward passes, in each pipeline rank's order."""
        return tables.passes(self._outcome)

    @cached_property
    def operators(self) -> pd.DataFrame:
        """Rank 0's work on one micro-batch; each figure is a total over `count` calls."""
        return tables.operators(self._outcome)

    def groups(self, rank: int) -> dict[str, tuple[int, ...]]:
        """A rank's peers along each axis of the mesh, itself included."""
        mesh, rank = self._outcome.job.cluster.mesh, tables.checked_rank(self._outcome, rank)
        return {axis: tuple(mesh.group(axis).members(rank).tolist()) for axis in AXES}

    @cached_property
    def memory(self) -> pd.DataFrame:
        """What is live on each rank at each phase's peak."""
        return tables.memory(self._outcome)

    @cached_property
    def partitions(self) -> pd.DataFrame:
        """The balance of the map in use, and of other strategies on the same job."""
        return pd.DataFrame([each.row() for each in job_candidates(self._outcome.layouts)])

    def plot_timeline(self, ax: "Axes | None" = None) -> "Axes":
        """The steady step: for each class of alike ranks, compute and each communicator."""
        return self._plot("timeline", ax)

    def plot_pipeline(self, ax: "Axes | None" = None) -> "Axes":
        """The steady step's passes by pipeline rank, numbered by micro-batch."""
        return self._plot("pipeline", ax)

    def plot_owners(self, ax: "Axes | None" = None) -> "Axes":
        """The end of the step by rank: how long each updates, and which transfers are its own."""
        return self._plot("owners", ax)

    def plot_memory(self, ax: "Axes | None" = None, *, host: bool = False) -> "Axes":
        """Memory through the run, on the worst rank or, for the `host`, the worst node."""
        return self._plot("host-memory" if host else "memory", ax)

    def plot_balance(self, ax: "Axes | None" = None, *, update: bool = False) -> "Axes":
        """Each rank's optimizer state, or its `update` time, under several strategies."""
        return self._plot("update-balance" if update else "balance", ax)

    def _plot(self, name: str, ax: "Axes | None") -> "Axes":
        """New Axes come from pyplot, so that a notebook shows them and `plt.show()` works."""
        from zsim.report.charts.catalogue import PLOTS
        from zsim.report.images import draw, size_of

        (chart,) = PLOTS[name](self._outcome)
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.figure(figsize=size_of(chart), layout="constrained").add_subplot()
        return draw(chart, ax)

    def write(self, folder: str | PathLike[str], *, force: bool = False) -> list[Path]:
        """Write the report, tables, plots and trace, as `zsim run --out` does."""
        from zsim.report.outputs import write_run

        return write_run(self._outcome, advice_on(self._outcome), Path(folder), force)

    def __repr__(self) -> str:
        return f"<Result: {self.verdict}, {format_seconds(self.step_time)} a step>"

    def _repr_html_(self) -> str:
        from zsim.report.page.pages import run_fragment

        return run_fragment(self._outcome)

    def to_dict(self) -> dict[str, Any]:
        """The figures, balance, warnings and assumptions, as `zsim run --json` prints them."""
        return summary(self._outcome) | whole_run_figures(self._outcome)
