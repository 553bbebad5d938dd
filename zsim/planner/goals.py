"""A goal says what makes one plan better than another."""

import math
from dataclasses import dataclass
from typing import Protocol

from zsim.analysis.whole_run import DAY, HOUR
from zsim.planner.bounds import LowerBound
from zsim.planner.space import CandidateGroup
from zsim.result.summary import Row


def fits(row: Row) -> bool:
    """Return whether a simulated plan fits in memory as read, whatever its gaps."""
    return bool(row.get("verdict_as_read") == "fits")


class Goal(Protocol):
    """A goal scores plans. Less is better, and infinity means that a plan does not meet it."""

    @property
    def counts_saves(self) -> bool:
        """Return whether the time that checkpoints take affects the score."""

    def score(self, row: Row) -> float:
        """Return a simulated plan's score."""

    def score_bound(self, group: CandidateGroup, bound: LowerBound) -> float:
        """Return the least score that a plan with this bound could have."""

    def shortfall(self, row: Row) -> float:
        """Return how far a simulated plan is from meeting the goal."""

    def shortfall_bound(self, group: CandidateGroup, bound: LowerBound) -> float:
        """Return the least shortfall that a plan with this bound could have."""


class Fastest:
    """This `Goal` is the shortest step, or with `data.lengths` the shortest epoch, that fits."""

    counts_saves = False

    def score(self, row: Row) -> float:
        return float(row.get("epoch_seconds") or row["step_time"]) if fits(row) else math.inf

    def score_bound(self, group: CandidateGroup, bound: LowerBound) -> float:
        return bound.steps * bound.step_time if bound.may_fit else math.inf

    def shortfall(self, row: Row) -> float:
        return -float(row["room_bytes"])

    def shortfall_bound(self, group: CandidateGroup, bound: LowerBound) -> float:
        device = group.space.job.cluster.device
        return bound.peak_bytes + device.reserve - device.memory


@dataclass(frozen=True)
class Cheapest:
    """This `Goal` is the least cost, or the fewest GPU-hours, within a deadline."""

    days: float
    counts_saves = True

    def score(self, row: Row) -> float:
        in_time = self.shortfall(row) <= self.days
        return float(row["cost" if "cost" in row else "gpu_hours"]) if in_time else math.inf

    def score_bound(self, group: CandidateGroup, bound: LowerBound) -> float:
        if (days := self.shortfall_bound(group, bound)) > self.days:
            return math.inf
        space = group.space
        return days * DAY / HOUR * space.ranks * (space.base.settings.cluster.price or 1)

    def shortfall(self, row: Row) -> float:
        return row.get("days", math.inf) if fits(row) else math.inf

    def shortfall_bound(self, group: CandidateGroup, bound: LowerBound) -> float:
        space = group.space
        lengths = space.axes.get("training.sequence_length", [space.job.length_limit])
        tokens = space.base.settings.training.tokens or 0
        steps = tokens / space.global_batch / max(map(int, lengths))
        return steps * bound.step_time / DAY if bound.may_fit else math.inf
