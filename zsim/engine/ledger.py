"""Adds up a run's allocations: the peaks, and what was live at them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from zsim.engine.records import CohortRecord, MemoryEvent, Run
from zsim.hardware.cluster import Cluster, Counts
from zsim.program.operations import Allocate, Category, Program, Size, Space

Moment = tuple[int, str]
"""A step and a phase."""
Contents = dict[tuple[Category, str], Size]


class Peak(NamedTuple):
    bytes: Counts
    """Per holder."""
    event: Counts
    """Per holder, the event that reached it."""


class Entry(NamedTuple):
    time: float
    passage: int
    allocation: Allocate | None
    change: Size


class Ledger:
    """One memory space of some holders (ranks or nodes) that see the same events in one order."""

    def __init__(self, program: Program, holders: Counts, entries: Sequence[Entry]) -> None:
        self.holders, self.entries = holders, entries
        self.peaks: dict[Moment, Peak] = {}
        self.end_levels: dict[int, Size] = {}
        """The level at the end of each step."""
        self._add_up(program)

    def contents(self, events: Iterable[int]) -> Iterator[tuple[int, Contents]]:
        """What is live just after each of `events`, by category and name, in event order."""
        live: Contents = {}
        done = 0
        for event in sorted(set(events)):
            for _, _, allocation, change in self.entries[done : event + 1]:
                if allocation:
                    key = allocation.category, allocation.name
                    live[key] = live.get(key, 0) + change
            done = event + 1
            yield event, dict(live)

    def _add_up(self, program: Program) -> None:
        # Most changes are the same on all holders, so vectors are touched only when one is not.
        uneven = np.zeros(len(self.holders), dtype=np.int64)
        even = best = best_event = passage = 0
        closing = Entry(0.0, -1, None, 0)
        for event, (_, at, _, change) in enumerate([*self.entries, closing]):
            if type(change) is int and at == passage:
                even += change
                if even > best:
                    best, best_event = even, event
                continue
            step, phase = program[passage].step, program[passage].phase
            self._raise_peak((step, phase), uneven + best, best_event)
            if phase == "update" and at != passage:
                self.end_levels[step] = uneven + even
            if isinstance(change, int):
                even += change
            else:
                uneven = uneven + change
            passage, best, best_event = at, even, event

    def _raise_peak(self, moment: Moment, level: Counts, event: int) -> None:
        if peak := self.peaks.get(moment):
            peak.event[level > peak.bytes] = event
            np.maximum(peak.bytes, level, out=peak.bytes)
        else:
            self.peaks[moment] = Peak(level, np.full(len(level), event))


def rank_ledger(run: Run, cohort: CohortRecord, space: Space) -> Ledger:
    def size_of(allocation: Allocate) -> Size:
        return (
            allocation.bytes
            if isinstance(allocation.bytes, int)
            else allocation.bytes[cohort.ranks]
        )

    return Ledger(run.program, cohort.ranks, _entries(cohort.memory, space, size_of))


def node_ledger(run: Run, cluster: Cluster, space: Space) -> Ledger:
    """The sum over each node's ranks at every moment, which is less than the sum of their peaks."""
    node_of = cluster.node_of_rank
    first_ranks = np.arange(cluster.nodes) * cluster.ranks_per_node
    ordered = []
    for cohort in run.cohorts:
        counts = np.bincount(node_of[cohort.ranks], minlength=cluster.nodes)
        same = int(counts[0]) if (counts == counts[0]).all() else counts
        leads = np.isin(first_ranks, cohort.ranks).astype(np.int64)

        def size_of(
            a: Allocate, ranks: Counts = cohort.ranks, same: Size = same, leads: Counts = leads
        ) -> Size:
            if a.node_bytes is not None:
                return a.node_bytes * leads
            if isinstance(a.bytes, int):
                return a.bytes * same
            return np.bincount(node_of[ranks], a.bytes[ranks], cluster.nodes).astype(np.int64)

        entries = _entries(cohort.memory, space, size_of)
        ordered += [(entry.time, index, entry) for index, entry in enumerate(entries)]
    ordered.sort(key=lambda item: item[:2])
    return Ledger(run.program, np.arange(cluster.nodes), [entry for _, _, entry in ordered])


def _entries(
    events: list[MemoryEvent], space: Space, size_of: Callable[[Allocate], Size]
) -> list[Entry]:
    return [
        Entry(time, passage, allocation, sign * size_of(allocation) if allocation else 0)
        for time, passage, allocation, sign in events
        if allocation is None or allocation.space == space
    ]
