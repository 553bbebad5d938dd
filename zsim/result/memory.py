"""Memory peaks by rank and by node, and whether they fit, over any choice of steps and phases."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from zsim.engine.ledger import Ledger, Patterns, Peak, higher, node_ledger, rank_ledger
from zsim.engine.records import Run, StepPhase
from zsim.gaps import Gap
from zsim.hardware.cluster import Cluster
from zsim.mesh import Counts
from zsim.program.operations import ROLLOUT_PHASES, STEP_PHASES, Category, Size, Space

StepPhaseFilter = Callable[[StepPhase], bool]


class Holding(NamedTuple):
    """One named allocation, and its size on one rank or node."""

    category: Category
    name: str
    bytes: int


class HighPoint(NamedTuple):
    """The highest memory use of any rank or node, and what made it up."""

    holder: int
    """The number of the rank or node."""
    step: int
    phase: str
    time: float
    bytes: int
    holdings: tuple[Holding, ...]
    """The live allocations, the largest first."""


class Memory:
    """A run's memory use through time, on every rank and node."""

    def __init__(self, run: Run, cluster: Cluster) -> None:
        self.run, self.cluster = run, cluster
        self._ledgers: dict[Space, list[Ledger]] = {}
        self._patterns = Patterns()

    def ledgers(self, space: Space) -> list[Ledger]:
        """Return each cohort's ledger of this memory space."""
        if space not in self._ledgers:
            self._ledgers[space] = [rank_ledger(c, space, self._patterns) for c in self.run.cohorts]
        return self._ledgers[space]

    @property
    def host_space(self) -> Space:
        """Return the space that host allocations take: the device's, if memory is unified."""
        return "device" if self.cluster.device.unified_memory else "host"

    @cached_property
    def nodes(self) -> Ledger:
        """Return the ledger of host memory, summed over each node's ranks."""
        return node_ledger(self.run, self.cluster, self.host_space, self._patterns)

    def peaks(self, space: Space, during: StepPhaseFilter) -> Counts:
        """Return each rank's peak bytes in the chosen moments."""
        peaks = np.zeros(self.cluster.ranks, dtype=np.int64)
        for ledger in self.ledgers(space):
            peaks[ledger.holders] = peak_of(ledger, during)[0]
        return peaks

    def resting(self, step: int) -> Counts:
        """Return each rank's device bytes at the end of a step."""
        levels = np.zeros(self.cluster.ranks, dtype=np.int64)
        for ledger in self.ledgers("device"):
            levels[ledger.holders] = ledger.end_levels[step]
        return levels

    def highest_rank(self, during: StepPhaseFilter = lambda _: True) -> HighPoint:
        """Return the highest peak of device memory in the chosen moments."""
        return _high_point(self.ledgers("device"), during)

    def highest_node(self, during: StepPhaseFilter = lambda _: True) -> HighPoint:
        """Return the highest peak of host memory in the chosen moments."""
        return _high_point([self.nodes], during)

    def needed(self, during: StepPhaseFilter) -> int:
        """Return the most bytes that a rank's allocator may take in any of the chosen moments."""
        device = self.cluster.device
        return max(
            (
                device.with_margin(int(np.max(peak.bytes)), ledger.largest[moment])
                for ledger in self.ledgers("device")
                for moment, peak in ledger.peaks.items()
                if during(moment)
            ),
            default=0,
        )

    def first_above(
        self, ledgers: list[Ledger], limit: int, during: StepPhaseFilter
    ) -> HighPoint | None:
        """Return the peak of the first phase in which a holder has more than `limit` bytes."""
        for moment in filter(during, dict.fromkeys(m for each in ledgers for m in each.peaks)):
            peaks = (ledger.peaks[moment] for ledger in ledgers if moment in ledger.peaks)
            if any(np.max(peak.bytes) > limit for peak in peaks):
                return _high_point(ledgers, moment.__eq__)
        return None


def in_phases(phases: Collection[str]) -> StepPhaseFilter:
    """Return a filter for these phases of any step."""
    return lambda moment: moment[1] in phases


def in_step(step: int) -> StepPhaseFilter:
    """Return a filter for one step's forward, backward and update, and an RL step's rollout."""
    return lambda moment: moment[0] == step and moment[1] in (*ROLLOUT_PHASES, *STEP_PHASES)


def peak_of(ledger: Ledger, during: StepPhaseFilter) -> tuple[Counts, Counts]:
    """Return each holder's peak and its earliest event, or zeros if no moment is chosen."""
    best = Peak(-1, 0)
    for moment, peak in ledger.peaks.items():
        if during(moment):
            best = higher(best, *peak)
    zeros = np.zeros(len(ledger.holders), dtype=np.int64)
    return np.maximum(best.bytes, zeros), best.event + zeros


def share_of(size: Size, place: int) -> int:
    """Return the bytes of one holder, from a size that may differ between holders."""
    return size if isinstance(size, int) else int(size[place])


def _high_point(ledgers: list[Ledger], during: StepPhaseFilter) -> HighPoint:
    peaks = [(ledger, *peak_of(ledger, during)) for ledger in ledgers]
    ledger, levels, events = max(peaks, key=lambda p: (p[1].max(), -p[0].holders[p[1].argmax()]))
    place = int(levels.argmax())
    ((event, contents),) = ledger.contents([int(events[place])])
    holdings = (Holding(*key, share_of(size, place)) for key, size in contents.items())
    largest_first = tuple(sorted((h for h in holdings if h.bytes), key=lambda h: -h.bytes))
    (step, phase), time = ledger.when(event)
    return HighPoint(
        int(ledger.holders[place]), step, phase, time, int(levels[place]), largest_first
    )


@dataclass(frozen=True)
class Fit:
    """The peak of one memory space, set against its capacity."""

    space: str
    point: HighPoint
    capacity: int
    reserve: int = 0
    margin: int = 0
    first_overflow: HighPoint | None = None
    """The peak of the first phase that does not fit."""
    pipeline_rank: int | None = None
    """The rank's pipeline stage, in a job with a pipeline."""

    @property
    def holder(self) -> str:
        """Return the name of the rank or node that has the peak."""
        if self.pipeline_rank is not None:
            return f"rank {self.point.holder} (pipeline stage {self.pipeline_rank})"
        return f"{'rank' if self.space == 'device' else 'node'} {self.point.holder}"

    @property
    def room(self) -> int:
        """Return the bytes left after the reserve, which are negative if it does not fit."""
        return self.capacity - self.reserve - self.point.bytes


@dataclass(frozen=True)
class Verdict:
    """Whether the job fits on the device and on the host."""

    device: Fit
    host: Fit
    find_deciding_gaps: "Callable[[Verdict], Sequence[Gap]]" = lambda _: ()
    """This may take further runs, so it is called only when the word is asked for."""

    @property
    def as_read(self) -> str:
        """Return `fits`, `tight` or `out-of-memory`, as if the job had no gaps."""
        if min(self.device.room, self.host.room) < 0:
            return "out-of-memory"
        return "tight" if self.device.room < self.device.margin else "fits"

    @cached_property
    def deciding_gaps(self) -> Sequence[Gap]:
        """Return the gaps that could overturn the verdict as read."""
        return self.find_deciding_gaps(self)

    @property
    def word(self) -> str:
        """Return the verdict as read if it stands whatever the gaps hide, or else `unknown`."""
        return "unknown" if self.deciding_gaps else self.as_read

    @property
    def spare(self) -> int:
        """Return the bytes left beyond the margin, on the device or on a host that has fewer."""
        return min(self.device.room - self.device.margin, self.host.room)

    @property
    def worst(self) -> Fit:
        """Return the space that overflows first, or the device if neither does."""
        times = [
            (fit.first_overflow.time, fit) for fit in (self.device, self.host) if fit.first_overflow
        ]
        return min(times, key=lambda pair: pair[0])[1] if times else self.device


def verdict_of(memory: Memory, during: StepPhaseFilter = lambda _: True) -> Verdict:
    """Return whether the chosen moments fit as read, on every rank and node."""
    cluster, device = memory.cluster, memory.cluster.device
    rank, node = memory.highest_rank(during), memory.highest_node(during)
    first_rank = memory.first_above(
        memory.ledgers("device"), device.memory - device.reserve, during
    )
    first_node = memory.first_above(
        [memory.nodes], cluster.host_memory - cluster.host_reserve, during
    )
    margin = max(memory.needed(during) - rank.bytes, 0)
    stages = cluster.mesh.coordinates("pipeline")
    stage = int(stages[rank.holder]) if stages.any() else None
    return Verdict(
        Fit("device", rank, device.memory, device.reserve, margin, first_rank, stage),
        Fit("host", node, cluster.host_memory, cluster.host_reserve, first_overflow=first_node),
    )
