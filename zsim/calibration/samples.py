"""Measurements, whatever file they came from."""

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


class Sample(NamedTuple):
    op: str
    bytes: int
    """The full buffer."""
    ranks: int
    ranks_per_node: int | None
    seconds: float
    stride: int = 1
    """How far apart the group's ranks are. The ranks between them run the same collective."""

    @property
    def span(self) -> int:
        return self.ranks * self.stride

    @property
    def is_usable(self) -> bool:
        return (
            0 < self.bytes <= MOST_BYTES
            and 1 < self.ranks <= self.span <= MAX_RANKS
            and is_time(self.seconds)
        )


def is_time(seconds: float) -> bool:
    return 1e-9 < seconds < 1e6


@dataclass
class Measurements:
    samples: list[Sample] = field(default_factory=list)
    step_times: list[float] = field(default_factory=list)
    device: str | None = None
    """As the driver names it."""
    ranks: int | None = None
    """The size of the job that was traced, which may exceed that of any timed group."""
    notes: list[str] = field(default_factory=list)


def op_named(text: str) -> str | None:
    """The collective in a name such as `_all_gather_base` or `alltoall_perf`."""
    squeezed = text.lower().replace("_", "").replace("-", "")
    return next((op for word, op in _OPS.items() if word in squeezed), None)
