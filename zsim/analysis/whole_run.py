"""A whole run's duration and cost include its saves, failures and restarts."""

import math
from typing import Any, NamedTuple

from zsim.analysis.goodput import risk_of
from zsim.result.outcome import Outcome

HOUR, DAY = 3600, 86400
_NO_PROGRESS = 1e-9


class Estimate(NamedTuple):
    """An estimate is a figure with its values at the ends of the step time's 80% interval."""

    value: float
    low: float
    high: float

    def times(self, factor: float) -> "Estimate":
        """Return the estimate multiplied by a factor."""
        return Estimate(*(factor * each for each in self))


class WholeRun(NamedTuple):
    """This is what it takes to train on all of `training.tokens`."""

    steps: int
    days: Estimate
    gpu_hours: Estimate
    cost: Estimate | None
    goodput: float
    """This is the share of the time spent on training that no failure undoes."""
    save_interval: float
    failures: float
    """This many failures are expected over the run."""


def whole_run_figures(outcome: Outcome) -> dict[str, Any]:
    """Return the whole run's figures for the JSON, or none if there is no such run."""
    if not (whole := whole_run_of(outcome)):
        return {}
    figures: dict[str, Any] = {}
    for name in ("days", "gpu_hours", "cost"):
        if estimate := getattr(whole, name):
            figures |= {name: estimate.value, f"{name}_range": [estimate.low, estimate.high]}
    return figures | {"goodput": whole.goodput}


def whole_run_of(outcome: Outcome) -> WholeRun | None:
    """Return the whole run, or None without `training.tokens` or if failures stop all progress."""
    job = outcome.job
    if not (tokens := job.settings.training.tokens):
        return None
    if not (risk := risk_of(outcome)) or (goodput := risk.goodput) < _NO_PROGRESS:
        return None
    steps = math.ceil(tokens / outcome.tokens_per_step)
    seconds = Estimate(outcome.step_time, *outcome.step_time_range[:2]).times(steps / goodput)
    gpu_hours, price = seconds.times(job.devices / HOUR), job.settings.cluster.price
    return WholeRun(
        steps,
        seconds.times(1 / DAY),
        gpu_hours,
        gpu_hours.times(price) if price else None,
        goodput,
        risk.interval,
        seconds.value / risk.time_between_failures,
    )
