"""What a map costs each rank of the shard group: bytes of state, and time in the update."""

from dataclasses import dataclass, replace

import numpy as np

from zsim.hardware.cluster import Durations
from zsim.io.errors import ScenarioError
from zsim.job.layout import Layout, state_weight, update_weight
from zsim.job.moments import all_moment_bytes
from zsim.mesh import Counts
from zsim.partition.packing import fullest, lower_bound
from zsim.partition.placement import Whole
from zsim.program.operations import Compute
from zsim.program.writer import Writer
from zsim.training.optimizer import Optimizer


@dataclass(frozen=True)
class Loads:
    """Each rank of the shard group holds so much state, and updates for so long."""

    state_bytes: Counts
    update_seconds: Durations | None
    """This is None where the optimizer cannot run on this map."""
    above_bound: float | None
    """How far the busiest rank is above what any map of whole tensors must reach."""

    @property
    def state_imbalance(self) -> float:
        """Return the busiest rank's bytes of state over the mean."""
        return _imbalance(self.state_bytes)

    @property
    def update_imbalance(self) -> float | None:
        """Return the slowest rank's update time over the mean."""
        return None if self.update_seconds is None else _imbalance(self.update_seconds)

    def figures(self) -> dict[str, float | None]:
        """Return the figures that tables and JSON show."""
        return {
            "busiest_state_bytes": int(self.state_bytes.max()),
            "state_imbalance": self.state_imbalance,
            "update_imbalance": self.update_imbalance,
            "above_bound": self.above_bound,
        }


def loads_of(layout: Layout) -> Loads:
    """Return what a layout's map costs each rank."""
    state = layout.master_bytes() + all_moment_bytes(layout)
    return Loads(state, _update_seconds(layout), _above_bound(layout))


def _imbalance(loads: Counts | Durations) -> float:
    return float(loads.max() / loads.mean()) if loads.any() else 1.0


def _update_seconds(layout: Layout) -> Durations | None:
    out, ranks = Writer(layout.job.cluster), layout.ownership.ranks
    out.begin(1, "update")
    try:
        Optimizer([replace(layout, workers={})], out).step()
    except ScenarioError:
        return None
    members, everyone = layout.shard_group.members(0), layout.job.cluster.ranks
    work = (op.seconds for op in out.finish()[0].operations if isinstance(op, Compute))
    return sum((np.broadcast_to(seconds, everyone)[members] for seconds in work), np.zeros(ranks))


def _above_bound(layout: Layout) -> float | None:
    job = layout.job
    weigh = update_weight if layout.partition.weigh == "update-time" else state_weight
    weights, owners = [], []
    for group in job.groups:
        for tensor in group.trainable:
            if not isinstance(placement := layout.ownership[tensor], Whole):
                return None
            weights.append(weigh(job, group, tensor))
            owners.append(placement.rank)
    return fullest(weights, owners) / lower_bound(weights, layout.ownership.ranks) - 1
