"""Memory peaks by rank and by node, over any choice of steps and phases."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np

from zsim.engine.ledger import Ledger, Peak, higher, node_ledger, rank_ledger
from zsim.engine.records import Run, StepPhase
from zsim.hardware.cluster import Cluster
from zsim.mesh import Counts
from zsim.program.operations import Category, Size, Space

During = Callable[[StepPhase], bool]


class Holding(NamedTuple):
    category: Category
    name: str
    bytes: int


class HighPoint(NamedTuple):
    """The highest level of any holder, and what made it up."""

    holder: int
    """A rank or a node."""
    step: int
    phase: str
    time: float
    bytes: int
    holdings: tuple[Holding, ...]
    """Largest first."""


class Memory:
    def __init__(self, run: Run, cluster: Cluster) -> None:
        self.run, self.cluster = run, cluster
        self._ledgers: dict[Space, list[Ledger]] = {}

    def ledgers(self, space: Space) -> list[Ledger]:
        """One for each cohort."""
        if space not in self._ledgers:
            self._ledgers[space] = [rank_ledger(cohort, space) for cohort in self.run.cohorts]
        return self._ledgers[space]

    @property
    def host_space(self) -> Space:
        return "device" if self.cluster.device.unified_memory else "host"

    @cached_property
    def nodes(self) -> Ledger:
        """Host memory, summed over each node's ranks."""
        return node_ledger(self.run, self.cluster, self.host_space)

    def peaks(self, space: Space, during: During) -> Counts:
        peaks = np.zeros(self.cluster.ranks, dtype=np.int64)
        for ledger in self.ledgers(space):
            peaks[ledger.holders] = peak_of(ledger, during)[0]
        return peaks

    def resting(self, step: int) -> Counts:
        levels = np.zeros(self.cluster.ranks, dtype=np.int64)
        for ledger in self.ledgers("device"):
            levels[ledger.holders] = ledger.end_levels[step]
        return levels

    def highest_rank(self, during: During = lambda _: True) -> HighPoint:
        return _high_point(self.ledgers("device"), during)

    def highest_node(self, during: During = lambda _: True) -> HighPoint:
        return _high_point([self.nodes], during)

    def first_above(self, ledgers: list[Ledger], limit: int, during: During) -> HighPoint | None:
        """The peak of the first phase in which a holder has more than `limit` bytes."""
        for moment in filter(during, dict.fromkeys(m for each in ledgers for m in each.peaks)):
            peaks = (ledger.peaks[moment] for ledger in ledgers if moment in ledger.peaks)
            if any(np.max(peak.bytes) > limit for peak in peaks):
                return _high_point(ledgers, moment.__eq__)
        return None


def in_phases(phases: Collection[str]) -> During:
    return lambda moment: moment[1] in phases


def peak_of(ledger: Ledger, during: During) -> tuple[Counts, Counts]:
    """The highest level of each holder and its earliest event; zero where nothing is `during`."""
    best = Peak(-1, 0)
    for moment, peak in ledger.peaks.items():
        if during(moment):
            best = higher(best, *peak)
    zeros = np.zeros(len(ledger.holders), dtype=np.int64)
    return np.maximum(best.bytes, zeros), best.event + zeros


def share_of(size: Size, place: int) -> int:
    return size if isinstance(size, int) else int(size[place])


def _high_point(ledgers: list[Ledger], during: During) -> HighPoint:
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
