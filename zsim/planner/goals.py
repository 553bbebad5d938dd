"""What makes one plan better than another. Less is better, and infinity is no answer."""

import math
from dataclasses import dataclass
from typing import Protocol

from zsim.analysis.whole_run import DAY, HOUR
from zsim.planner.bounds import Floor
from zsim.planner.space import Family
from zsim.result.summary import Row


def fits(row: Row) -> bool:
    return row["verdict"] in ("fits", "unknown")


class Goal(Protocol):
    @property
    def counts_saves(self) -> bool: ...

    def score(self, row: Row) -> float: ...

    def least(self, family: Family, floor: Floor) -> float:
        """What the score cannot be below."""

    def shortfall(self, row: Row) -> float:
        """How far a plan is from being an answer."""

    def least_shortfall(self, family: Family, floor: Floor) -> float: ...


class Fastest:
    counts_saves = False

    def score(self, row: Row) -> float:
        return row["step_time"] if fits(row) else math.inf

    def least(self, family: Family, floor: Floor) -> float:
        return floor.step_time if floor.may_fit else math.inf

    def shortfall(self, row: Row) -> float:
        return -float(row["room_bytes"])

    def least_shortfall(self, family: Family, floor: Floor) -> float:
        device = family.space.job.cluster.device
        return floor.peak_bytes + device.reserve - device.memory


@dataclass(frozen=True)
class Cheapest:
    """Of the plans that finish in time. Without a price, the cost is the GPU-hours."""

    days: float
    counts_saves = True

    def score(self, row: Row) -> float:
        in_time = self.shortfall(row) <= self.days
        return float(row["cost" if "cost" in row else "gpu_hours"]) if in_time else math.inf

    def least(self, family: Family, floor: Floor) -> float:
        if (days := self.least_shortfall(family, floor)) > self.days:
            return math.inf
        space = family.space
        return days * DAY / HOUR * space.ranks * (space.base.settings.cluster.price or 1)

    def shortfall(self, row: Row) -> float:
        return row.get("days", math.inf) if fits(row) else math.inf

    def least_shortfall(self, family: Family, floor: Floor) -> float:
        space = family.space
        lengths = space.axes.get("training.sequence_length", [space.job.workload.sequence_length])
        steps = (
            (space.base.settings.training.tokens or 0) / space.global_batch / max(map(int, lengths))
        )
        return steps * floor.step_time / DAY if floor.may_fit else math.inf
