"""This module holds measurements, whatever file they came from."""

from dataclasses import dataclass, field
from typing import NamedTuple

from zsim.io.schema import MOST_BYTES
from zsim.scenario.cluster import MAX_RANKS

_OPS = {
    "allreduce": "all_reduce",
    "reducescatter": "reduce_scatter",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "sendrecv": "send",
}


class TimedCollective(NamedTuple):
    """One collective took this long over a group of ranks."""

    op: str
    bytes: int
    """This is the size of the full buffer."""
    ranks: int
    ranks_per_node: int | None
    seconds: float
    stride: int = 1
    """The group's ranks are this far apart, and the ranks between run the same collective."""

    @property
    def span(self) -> int:
        """Return the number of ranks in this group and in those that interleave with it."""
        return self.ranks * self.stride

    @property
    def is_usable(self) -> bool:
        """Return whether the size, the group and the time are all plausible."""
        return (
            0 < self.bytes <= MOST_BYTES
            and 1 < self.ranks <= self.span <= MAX_RANKS
            and is_time(self.seconds)
        )


def is_time(seconds: float) -> bool:
    """Return whether this is a plausible measured time."""
    return 1e-9 < seconds < 1e6


@dataclass
class Measurements:
    """These are the collectives and steps that were timed on one cluster."""

    samples: list[TimedCollective] = field(default_factory=list)
    step_times: list[float] = field(default_factory=list)
    device: str | None = None
    """This is the device's name as the driver gives it."""
    ranks: int | None = None
    """This is the traced job's world size, which may exceed that of any timed group."""
    notes: list[str] = field(default_factory=list)


def op_named(text: str) -> str | None:
    """Return the collective in a name such as `_all_gather_base` or `alltoall_perf`, or None."""
    squeezed = text.lower().replace("_", "").replace("-", "")
    return next((op for word, op in _OPS.items() if word in squeezed), None)
