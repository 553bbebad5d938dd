"""Memory peaks by rank and by node, over any choice of steps and phases."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np

from zsim.engine.ledger import Ledger, Moment, Peak, node_ledger, rank_ledger
from zsim.engine.records import Run
from zsim.hardware.cluster import Cluster, Counts
from zsim.program.operations import Category, Size, Space

During = Callable[[Moment], bool]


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
        spaces: tuple[Space, ...] = ("device", "host")
        self.ledgers = {s: [rank_ledger(run, cohort, s) for cohort in run.cohorts] for s in spaces}

    @property
    def host_space(self) -> Space:
        return "device" if self.cluster.device.unified_memory else "host"

    @cached_property
    def nodes(self) -> Ledger:
        """Host memory, summed over each node's ranks."""
        return node_ledger(self.run, self.cluster, self.host_space)

    def peaks(self, space: Space, during: During) -> Counts:
        peaks = np.zeros(self.cluster.ranks, dtype=np.int64)
        for ledger in self.ledgers[space]:
            peaks[ledger.holders] = peak_of(ledger, during).bytes
        return peaks

    def resting(self, step: int) -> Counts:
        levels = np.zeros(self.cluster.ranks, dtype=np.int64)
        for ledger in self.ledgers["device"]:
            levels[ledger.holders] = ledger.end_levels[step]
        return levels

    def highest_rank(self, during: During = lambda _: True) -> HighPoint:
        return _high_point(self.run, self.ledgers["device"], during)

    def highest_node(self, during: During = lambda _: True) -> HighPoint:
        return _high_point(self.run, [self.nodes], during)

    def first_above(self, ledgers: list[Ledger], limit: int, during: During) -> HighPoint | None:
        """The peak of the first phase in which a holder has more than `limit` bytes."""
        for moment in filter(during, ledgers[0].peaks):
            if any(ledger.peaks[moment].bytes.max() > limit for ledger in ledgers):
                return _high_point(self.run, ledgers, moment.__eq__)
        return None


def in_phases(phases: Collection[str]) -> During:
    return lambda moment: moment[1] in phases


def peak_of(ledger: Ledger, during: During) -> Peak:
    """The earliest highest level of each holder; zero where `during` selects nothing."""
    best, events = np.zeros((2, len(ledger.holders)), dtype=np.int64) - 1
    for moment, peak in ledger.peaks.items():
        if during(moment):
            events = np.where(peak.bytes > best, peak.event, events)
            best = np.maximum(best, peak.bytes)
    return Peak(np.maximum(best, 0), np.maximum(events, 0))


def share_of(size: Size, seat: int) -> int:
    return size if isinstance(size, int) else int(size[seat])


def _high_point(run: Run, ledgers: list[Ledger], during: During) -> HighPoint:
    peaks = [(ledger, peak_of(ledger, during)) for ledger in ledgers]
    ledger, peak = max(peaks, key=lambda p: (p[1].bytes.max(), -p[0].holders[p[1].bytes.argmax()]))
    seat = int(peak.bytes.argmax())
    ((event, contents),) = ledger.contents([int(peak.event[seat])])
    holdings = (
        Holding(category, name, share_of(size, seat)) for (category, name), size in contents.items()
    )
    entry = ledger.entries[event]
    passage = run.program[entry.passage]
    largest_first = tuple(sorted((h for h in holdings if h.bytes), key=lambda h: -h.bytes))
    return HighPoint(
        int(ledger.holders[seat]),
        passage.step,
        passage.phase,
        entry.time,
        int(peak.bytes[seat]),
        largest_first,
    )
