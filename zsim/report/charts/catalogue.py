"""The plots of one run, by the names that `zsim plot` takes."""

from collections.abc import Callable

from zsim.report.charts.chart import Chart
from zsim.report.charts.memory import memory_chart, peaks_chart
from zsim.report.charts.operators import operator_charts
from zsim.report.charts.owners import balance_chart, owners_chart
from zsim.report.charts.timeline import pipeline_chart, timeline_chart
from zsim.result import tables
from zsim.result.outcome import Outcome

Plots = dict[str, list[Chart]]
"""Each named plot is one or more charts, which stand side by side."""

PLOTS: dict[str, Callable[[Outcome], list[Chart]]] = {
    "timeline": lambda outcome: [timeline_chart(outcome)],
    "owners": lambda outcome: [owners_chart(outcome)],
    "pipeline": lambda outcome: [pipeline_chart(outcome)],
    "operators": lambda outcome: operator_charts(tables.operators(outcome)),
    "memory": lambda outcome: [memory_chart(outcome, outcome.verdict.device)],
    "host-memory": lambda outcome: [memory_chart(outcome, outcome.verdict.host)],
    "peaks": lambda outcome: [peaks_chart(outcome)],
    "balance": lambda outcome: [balance_chart(outcome.least_even_layout)],
    "update-balance": lambda outcome: [balance_chart(outcome.least_even_layout, update=True)],
}


def plots_of(outcome: Outcome) -> Plots:
    """Return the plots that a run's folder and its page hold."""
    skipped = {"update-balance"} if len(outcome.layouts) > 1 else {"update-balance", "pipeline"}
    return {name: plot(outcome) for name, plot in PLOTS.items() if name not in skipped}
