"""The plots of one run, by the names that `zsim plot` takes."""

from collections.abc import Callable
from dataclasses import replace

from zsim.io.units import format_seconds
from zsim.report.charts.chart import Chart
from zsim.report.charts.epoch import epoch_charts, lengths_charts
from zsim.report.charts.memory import memory_chart, peaks_chart
from zsim.report.charts.operators import operator_charts
from zsim.report.charts.owners import balance_chart, owners_chart
from zsim.report.charts.rl import rl_step_chart
from zsim.report.charts.timeline import pipeline_chart, timeline_chart
from zsim.result import tables
from zsim.result.outcome import Outcome

Plots = dict[str, list[Chart]]
"""Each named plot is one or more charts, which stand side by side."""


def _of_mean_step(chart_of: Callable[[Outcome], Chart]) -> Callable[[Outcome], list[Chart]]:
    """Where samples vary in length, a plot of time shows a step of mean micro-batches."""

    def plot(outcome: Outcome) -> list[Chart]:
        chart = chart_of(outcome.typical)
        if not outcome.job.batches:
            return [chart]
        tokens = f"Every micro-batch has the mean {outcome.job.batches.typical:,} tokens."
        if outcome.job.rollout:
            tokens = f"This is one optimizer step, without the RL tool's own work. {tokens}"
        elif outcome.step_time > 1.01 * outcome.typical.step_time:
            tokens += f" As they vary, the mean step takes {format_seconds(outcome.step_time)}."
        sentences = filter(None, (chart.subtitle.removesuffix("."), tokens))
        return [replace(chart, subtitle=". ".join(sentences))]

    return plot


def _timeline(outcome: Outcome) -> list[Chart]:
    """An RL step shows its phases, and leaves the lanes of its updates to `mini-batch`."""
    if (rollout := outcome.job.rollout) and (step := outcome.rl_step):
        return [rl_step_chart(outcome, rollout, step)]
    return PLOTS["mini-batch"](outcome)


PLOTS: dict[str, Callable[[Outcome], list[Chart]]] = {
    "timeline": _timeline,
    "owners": _of_mean_step(owners_chart),
    "pipeline": _of_mean_step(pipeline_chart),
    "operators": lambda outcome: operator_charts(tables.operators(outcome.typical)),
    "memory": lambda outcome: [memory_chart(outcome, outcome.verdict.device)],
    "host-memory": lambda outcome: [memory_chart(outcome, outcome.verdict.host)],
    "peaks": lambda outcome: [peaks_chart(outcome)],
    "balance": lambda outcome: [balance_chart(outcome.least_even_layout)],
    "update-balance": lambda outcome: [balance_chart(outcome.least_even_layout, update=True)],
    "lengths": lengths_charts,
    "epoch": epoch_charts,
    "mini-batch": _of_mean_step(timeline_chart),
}


def plots_of(outcome: Outcome) -> Plots:
    """Return the plots that a run's folder and its page hold."""
    skipped = {"update-balance"} if len(outcome.layouts) > 1 else {"update-balance", "pipeline"}
    if not outcome.job.rollout:
        skipped.add("mini-batch")
    return {name: plot(outcome) for name, plot in PLOTS.items() if name not in skipped}
