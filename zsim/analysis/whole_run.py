"""How long a whole run takes and what it costs, with its saves, failures and restarts."""

import math
from typing import Any, NamedTuple

from zsim.analysis.goodput import risk_of
from zsim.result.outcome import Outcome

HOUR, DAY = 3600, 86400
_NO_PROGRESS = 1e-9


class Estimate(NamedTuple):
    """A figure, and what it would be at either end of the step time's range."""

    value: float
    low: float
    high: float

    def times(self, factor: float) -> "Estimate":
        return Estimate(*(factor * each for each in self))


class WholeRun(NamedTuple):
    steps: int
    days: Estimate
    gpu_hours: Estimate
    cost: Estimate | None
    goodput: float
    """The share of the time that is training which no failure undoes."""
    save_interval: float
    failures: float
    """Expected, over the run."""

    def figures(self) -> dict[str, Any]:
        """These keys are the public JSON."""
        figures: dict[str, Any] = {}
        for name in ("days", "gpu_hours", "cost"):
            if estimate := getattr(self, name):
                figures |= {name: estimate.value, f"{name}_range": [estimate.low, estimate.high]}
        return figures | {"goodput": self.goodput}


def whole_run_figures(outcome: Outcome) -> dict[str, Any]:
    whole = whole_run_of(outcome)
    return whole.figures() if whole else {}


def whole_run_of(outcome: Outcome) -> WholeRun | None:
    """Return None without `training.tokens`, or where the run could not outlive its failures."""
    job = outcome.job
    if not (tokens := job.settings.training.tokens):
        return None
    if not (risk := risk_of(outcome)) or (goodput := risk.goodput) < _NO_PROGRESS:
        return None
    steps = math.ceil(tokens / (job.global_batch * job.workload.sequence_length))
    seconds = Estimate(outcome.step_time, *outcome.step_time_range[:2]).times(steps / goodput)
    gpu_hours, price = seconds.times(job.cluster.ranks / HOUR), job.settings.cluster.price
    return WholeRun(
        steps,
        seconds.times(1 / DAY),
        gpu_hours,
        gpu_hours.times(price) if price else None,
        goodput,
        risk.interval,
        seconds.value / risk.time_between_failures,
    )
