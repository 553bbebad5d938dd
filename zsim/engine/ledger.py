"""Adds up a run's allocations: the peaks, and what was live at them."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

from zsim.engine.garbage import collector_paused
from zsim.engine.records import CohortRecord, Run, StepPhase, Trace
from zsim.hardware.cluster import Cluster
from zsim.mesh import Counts
from zsim.program.operations import Allocate, Category, Size, Space

Contents = dict[tuple[Category, str], Size]
SizeOf = Callable[[Allocate], Size]
_Row = tuple[int, Allocate, int]
"""This is an index into a trace's `memory`, and one of the changes there."""
_SINGLE_TENSORS = (Category.GRADIENT, Category.COMMUNICATION, Category.TEMPORARY)
"""An allocation of these kinds is one tensor, unless it says otherwise."""
_EVENTS = 2**32
"""An event's number is its stretch's times this, plus the changes made so far in the stretch."""


class Peak(NamedTuple):
    """A peak is each holder's highest level, and the number of the event that reached it."""

    bytes: Size
    event: Size


class MemoryChanges:
    """This is a series of changes in memory. A pass's replays share one, summed once."""

    def __init__(self, start: float, changes: Sequence[tuple[float, Allocate, Size]]) -> None:
        self.start, self.changes = start, changes
        self.peak = Peak(0, 0)
        # Most changes are the same on all holders, so vectors are touched only when one is not.
        uneven: Size = 0
        even = best = best_event = 0
        for event, (_, _, change) in enumerate(changes, 1):
            if isinstance(change, int):
                even += change
                if even > best:
                    best, best_event = even, event
            else:
                self.peak = higher(self.peak, uneven + best, best_event)
                uneven, best, best_event = uneven + change, even, event
        self.peak = higher(self.peak, uneven + best, best_event)
        """This is measured from the level at its start."""
        self.net = uneven + even
        if isinstance(self.net, np.ndarray) and (self.net == self.net[0]).all():
            self.net = int(self.net[0])

    @cached_property
    def totals(self) -> Contents:
        """Return the sum of all its changes, by category and name."""
        return self.totals_of(len(self.changes))

    @cached_property
    def largest(self) -> int:
        """Return the bytes of the largest single tensor that it gives back or passes through."""
        return max((largest_tensor(each, change) for _, each, change in self.changes), default=0)

    def totals_of(self, count: int) -> Contents:
        """Return the sum of its first `count` changes, by category and name."""
        totals: Contents = {}
        for _, allocation, change in self.changes[:count]:
            key = allocation.category, allocation.name
            totals[key] = totals.get(key, 0) + change
        return totals


class _SameChanges(MemoryChanges):
    """These are another trace's changes at other times, so that its sums hold for them too."""

    def __init__(self, first: MemoryChanges, trace: Trace, rows: list[_Row]) -> None:
        self.start, self.peak, self.net = trace.start, first.peak, first.net
        self._first, self._trace, self._rows = first, trace, rows

    @cached_property
    def changes(self) -> Sequence[tuple[float, Allocate, Size]]:  # type: ignore[override]
        timed = zip(self._rows, self._first.changes, strict=True)
        return [(self._trace.memory[row][0], each, size) for (row, _, _), (_, each, size) in timed]

    @cached_property
    def totals(self) -> Contents:
        return self._first.totals

    @cached_property
    def largest(self) -> int:
        return self._first.largest


class _Pattern:
    """A pattern is an order of allocations and frees in one space, which many traces may have."""

    def __init__(self, trace: Trace, space: Space) -> None:
        self.rows = [
            (row, allocation, sign)
            for row, (_, changes) in enumerate(trace.memory)
            for allocation, sign in changes
            if allocation.space == space
        ]
        sizes = (allocation.bytes for _, allocation, _ in self.rows)
        self.vectors = [*{id(size): size for size in sizes if not isinstance(size, int)}.values()]
        self._summed: dict[Hashable, MemoryChanges] = {}

    def changes_of(self, trace: Trace, size_of: SizeOf, key: Hashable) -> MemoryChanges:
        """Return a trace's changes. Traces that come with one `key` have the same sizes."""
        if first := self._summed.get(key):
            return _SameChanges(first, trace, self.rows)
        memory = trace.memory
        changes = [(memory[row][0], each, sign * size_of(each)) for row, each, sign in self.rows]
        found = self._summed[key] = MemoryChanges(trace.start, changes)
        return found


class Patterns:
    """This finds the traces of a run that allocate and free alike, so that each is summed once."""

    def __init__(self) -> None:
        self._by_order: dict[Hashable, dict[Space, _Pattern]] = {}
        self._by_trace: dict[Trace, dict[Space, _Pattern]] = {}

    def of(self, trace: Trace, space: Space) -> _Pattern:
        """Return a trace's pattern in one space."""
        if (spaces := self._by_trace.get(trace)) is None:
            order = tuple(map(id, map(itemgetter(1), trace.memory)))
            spaces = self._by_trace[trace] = self._by_order.setdefault(order, {})
        if space not in spaces:
            spaces[space] = _Pattern(trace, space)
        return spaces[space]


def largest_tensor(allocation: Allocate, change: Size) -> int:
    """Return the bytes of the largest single tensor that a change gives back or passes through."""
    if allocation.largest is not None:
        return allocation.largest
    if allocation.category not in _SINGLE_TENSORS:
        return 0
    return -(change if isinstance(change, int) else int(change.min()))


Stretch = tuple[StepPhase, float, MemoryChanges]
"""A stretch is a profile placed in the run: its step and phase, its start, and the profile."""


class Ledger:
    """A ledger is one memory space of some holders (ranks or nodes) that see the same events."""

    def __init__(self, holders: Counts, stretches: Sequence[Stretch]) -> None:
        self.holders, self.stretches = holders, stretches
        self.peaks: dict[StepPhase, Peak] = {}
        self.end_levels: dict[int, Size] = {}
        """This is the level at the end of each step."""
        uneven: Size = 0
        even = 0
        # A profile can set a new peak only from a higher level than it has started from before.
        tried: dict[tuple[StepPhase, MemoryChanges], int] = {}
        for number, (step_phase, _, profile) in enumerate(stretches):
            if tried.get((step_phase, profile), even - 1) < even:
                tried[step_phase, profile] = even
                level, event = profile.peak
                earlier = self.peaks.get(step_phase, Peak(-1, 0))
                self.peaks[step_phase] = higher(
                    earlier, uneven + even + level, number * _EVENTS + event
                )
            if isinstance(profile.net, int):
                even += profile.net
            else:
                uneven, tried = uneven + profile.net, {}
            if step_phase[1] == "update":
                self.end_levels[step_phase[0]] = uneven + even

    @cached_property
    def largest(self) -> dict[StepPhase, int]:
        """Return the bytes of the largest single tensor that comes and goes in each phase."""
        largest = dict.fromkeys(self.peaks, 0)
        for step_phase, profile in set(map(itemgetter(0, 2), self.stretches)):
            largest[step_phase] = max(largest[step_phase], profile.largest)
        return largest

    def when(self, event: int) -> tuple[StepPhase, float]:
        """Return an event's step and phase, and its time."""
        number, count = divmod(event, _EVENTS)
        step_phase, start, profile = self.stretches[number]
        return step_phase, start + (profile.changes[count - 1][0] - profile.start if count else 0.0)

    def contents(self, events: Iterable[int]) -> Iterator[tuple[int, Contents]]:
        """Yield each of `events` in order, with what is live just after it."""
        live: Contents = {}
        done = 0
        for event in sorted(set(events)):
            number, count = divmod(event, _EVENTS)
            for profile, times in Counter(map(itemgetter(2), self.stretches[done:number])).items():
                live = _plus(live, profile.totals, times)
            done = number
            yield event, _plus(live, self.stretches[number][2].totals_of(count))


def higher(peak: Peak, level: Size, event: Size) -> Peak:
    """Return for each holder the higher of `peak` and `level`, and `peak` on a tie."""
    if isinstance(level, int) and isinstance(peak.bytes, int):
        return Peak(level, event) if level > peak.bytes else peak
    return Peak(np.maximum(peak.bytes, level), np.where(level > peak.bytes, event, peak.event))


@collector_paused()
def rank_ledger(cohort: CohortRecord, space: Space, patterns: Patterns) -> Ledger:
    """Return the ledger of a cohort's ranks."""

    def size_of(allocation: Allocate) -> Size:
        size = allocation.bytes
        return size if isinstance(size, int) else size[cohort.ranks]

    def sizes_in(pattern: _Pattern) -> Hashable:
        return tuple(vector[cohort.ranks].tobytes() for vector in pattern.vectors)

    return Ledger(cohort.ranks, _stretches(cohort, space, patterns, size_of, cache(sizes_in)))


@collector_paused()
def node_ledger(run: Run, cluster: Cluster, space: Space, patterns: Patterns) -> Ledger:
    """Return the ledger of the nodes. A node's peak can be below the sum of its ranks' peaks."""

    def stretches_of(cohort: CohortRecord) -> list[Stretch]:
        size_of = _on_nodes(cohort.ranks, cluster)
        return _stretches(cohort, space, patterns, size_of, lambda _: cohort)

    own = list(map(stretches_of, run.cohorts))
    return Ledger(np.arange(cluster.nodes), own[0] if len(own) == 1 else _merged(own))


def _on_nodes(ranks: Counts, cluster: Cluster) -> SizeOf:
    nodes = ranks // cluster.ranks_per_node
    counts = np.bincount(nodes, minlength=cluster.nodes)
    same = int(counts[0]) if (counts == counts[0]).all() else counts
    leads = np.bincount(nodes[ranks % cluster.ranks_per_node == 0], minlength=cluster.nodes)

    def size_of(allocation: Allocate) -> Size:
        if allocation.node_bytes is not None:
            return allocation.node_bytes * leads
        if isinstance(allocation.bytes, int):
            return allocation.bytes * same
        return np.bincount(nodes, allocation.bytes[ranks], cluster.nodes).astype(np.int64)

    return size_of


def _stretches(
    cohort: CohortRecord,
    space: Space,
    patterns: Patterns,
    size_of: SizeOf,
    sizes_in: Callable[[_Pattern], Hashable],
) -> list[Stretch]:
    """Return a stretch for each pass that changes memory or shows its level in a new phase."""
    profiles: dict[Trace, MemoryChanges] = {}
    for trace in set(filter(attrgetter("memory"), cohort.traces)):
        if (pattern := patterns.of(trace, space)).rows:
            profiles[trace] = pattern.changes_of(trace, size_of, sizes_in(pattern))
    changing = np.fromiter(map(profiles.__contains__, cohort.traces), bool, len(cohort.traces))
    # From one change to the next, the first pass of each phase shows that level in it.
    levels = changing.cumsum() * len(cohort.step_phases) + cohort.step_phase_of_pass
    indices = np.sort(np.unique(levels, return_index=True)[1])
    kept = zip(indices.tolist(), cohort.step_phase_of_pass[indices].tolist(), strict=True)
    phases, edges, traces, idle = (
        cohort.step_phases,
        cohort.edges,
        cohort.traces,
        MemoryChanges(0.0, ()),
    )
    return [(phases[phase], edges[i], profiles.get(traces[i], idle)) for i, phase in kept]


def _merged(cohorts: list[list[Stretch]]) -> list[Stretch]:
    """Merge the stretches by time. At a tie the cohorts alternate, as their ranks act together."""
    events: list[tuple[float, int, StepPhase, Allocate | None, Size]] = []
    for stretches in cohorts:
        first = len(events)
        for step_phase, start, profile in stretches:
            events.append((start, len(events) - first, step_phase, None, 0))
            for time, allocation, change in profile.changes:
                time = start + (time - profile.start)
                events.append((time, len(events) - first, step_phase, allocation, change))
    events.sort(key=lambda event: event[:2])
    merged = []
    for step_phase, found in groupby(events, lambda event: event[2]):
        own = list(found)
        changes = [(time, a, change) for time, _, _, a, change in own if a]
        merged.append((step_phase, own[0][0], MemoryChanges(own[0][0], changes)))
    return merged


def _plus(live: Contents, more: Contents, times: int = 1) -> Contents:
    return live | {key: live.get(key, 0) + size * times for key, size in more.items()}
