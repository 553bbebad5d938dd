"""Finds the passes that nothing outside them can affect, and replays each as a single event."""

from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property, partial

import numpy as np
import simpy

from zsim.engine.folding import Folding
from zsim.engine.records import Trace
from zsim.engine.streams import Events, World
from zsim.mesh import RankGroup
from zsim.program.operations import (
    COMPUTE,
    Allocate,
    Collective,
    Free,
    Message,
    Operation,
    Pass,
    Timed,
    Wait,
    Work,
)

InFlight = tuple[Timed, ...]
"""These operations on side streams have not been waited for. They are in the order of issue."""


class PassSummary:
    """This holds what the engine needs to know of a list of operations before running it."""

    def __init__(self, operations: list[Operation]) -> None:
        self.size = len(operations)
        self.ordered = [op for op in operations if not isinstance(op, (Allocate, Free))]
        self.timed = [op for op in self.ordered if not isinstance(op, Wait)]
        shared = (op for op in self.timed if isinstance(op, Work) and op.together.size > 1)
        self.uneven = [op for op in shared if isinstance(op.seconds, np.ndarray)]
        self.groups = frozenset(
            [op.group for op in self.timed if isinstance(op, Collective)]
            + [op.together for op in self.uneven]
        )
        """The ranks of each of these groups wait for each other."""

    @cached_property
    def _streams(self) -> set[str]:
        return {op.stream for op in self.timed}

    @cached_property
    def _awaited(self) -> set[Timed]:
        return {earlier for op in self.ordered for earlier in op.after}

    @cached_property
    def chains(self) -> frozenset[tuple[RankGroup, RankGroup]]:
        """Return the pairs of groups where a collective of the second follows one of the first."""
        issued: dict[Timed, RankGroup] = {}
        latest: dict[str, RankGroup] = {}
        pairs = set()
        for op in self.timed:
            if isinstance(op, Collective):
                earlier = latest.get(op.stream), *map(issued.get, op.after)
                pairs |= {(group, op.group) for group in earlier if group}
                issued[op] = latest[op.stream] = op.group
        return frozenset(pairs)

    def ignores(self, in_flight: InFlight) -> bool:
        """Return whether nothing in flight affects the pass. Messages and copies slow nothing."""
        return not any(
            (isinstance(op, Collective) and not isinstance(op, Message))
            or op.releases
            or op.stream in self._streams
            or op in self._awaited
            for op in in_flight
        )

    def in_flight_after(self, before: InFlight) -> InFlight:
        """Return what is in flight after the pass, given what was before it."""
        in_flight = dict.fromkeys(before)
        for op in self.ordered:
            if isinstance(op, Wait) or op.stream == COMPUTE:
                for awaited in op.after:
                    if awaited in in_flight:
                        _retire(in_flight, awaited)
            else:
                in_flight.pop(op, None)
                in_flight[op] = None
        return tuple(in_flight)


def isolated_passes(passes: Iterable[Pass], summaries: dict[int, PassSummary]) -> list[bool]:
    """Return for each of a stage's passes whether it waits for all it starts, undisturbed.

    `summaries` is keyed by the `id` of each list of operations.
    """
    known: dict[tuple[int, int, bool], tuple[InFlight, bool]] = {}
    # Equal sets in flight are one object, so that a pass is looked up by identities alone.
    in_flight: InFlight = ()
    distinct = {in_flight: in_flight}
    isolated = []
    for each in passes:
        key = id(in_flight), id(each.operations), each.ranks is None
        if not (found := known.get(key)):
            summary = summaries[key[1]]
            after = summary.in_flight_after(in_flight)
            alone = each.ranks is None and after == in_flight and summary.ignores(in_flight)
            if each.ranks is not None:  # Ranks that skip a pass skip its waits too.
                after = tuple(dict.fromkeys(in_flight + after))
            found = known[key] = distinct.setdefault(after, after), alone
        in_flight, alone = found
        isolated.append(alone)
    return isolated


def _retire(in_flight: dict[Timed, None], awaited: Timed) -> None:
    """Remove an operation that has ended, those before it on its stream, and those it followed."""
    earlier = []
    for op in in_flight:
        earlier.append(op)
        if op is awaited:
            break
    streams, followed = {awaited.stream}, set[Timed]()
    for op in reversed(earlier):
        if op.stream in streams or op in followed:
            del in_flight[op]
            streams.add(op.stream)
            followed.update(op.after)


def _distinct_peers(
    folding: Folding, group: RankGroup, cohorts: Iterable[int]
) -> Iterator[tuple[int, ...]]:
    """Yield the peers of each of these cohorts, but for those that an earlier one has met."""
    met: set[int] = set()
    for cohort in cohorts:
        if cohort not in met:
            met.update(peers := folding.peers(group, cohort))
            yield peers


class Replayer:
    """A replayer simulates each isolated pass once, on its own clock, and reuses the trace."""

    def __init__(self, world: World) -> None:
        self.world, self.env = world, world.env
        self._recordings: dict[Hashable, dict[int, Trace]] = {}
        self._closed: dict[Hashable, bool] = {}
        self._joins: dict[Hashable, tuple[int, ...]] = {}
        self._waiting: dict[tuple[int, int], dict[int, tuple[float, simpy.Event]]] = {}

    def replay_group_of(self, summary: PassSummary, cohort: int) -> tuple[int, ...]:
        """Return the cohorts that replay a pass together, or none if it cannot be replayed.

        None may end before the last has begun. So they all share one process group, or each waits
        in one group for peers that have between them waited for all in another.
        """
        folding, groups = self.world.folding, summary.groups
        if any(folding.crosses_stages(group, cohort) for group in groups):
            return ()
        peers = max((folding.peers(g, cohort) for g in groups), key=len, default=(cohort,))
        if self._is_closed(groups, peers):
            return peers
        joined = (self._joined(*chain, cohort) for chain in summary.chains)
        return next((peers for peers in joined if peers and self._is_closed(groups, peers)), ())

    def _is_closed(self, groups: frozenset[RankGroup], cohorts: tuple[int, ...]) -> bool:
        """Return whether the cohorts meet no others in these groups."""
        if (key := (groups, cohorts)) not in self._closed:
            met = (each for g in groups for each in _distinct_peers(self.world.folding, g, cohorts))
            self._closed[key] = all(map(set(cohorts).issuperset, met))
        return self._closed[key]

    def _joined(self, first: RankGroup, second: RankGroup, cohort: int) -> tuple[int, ...]:
        """Return the cohorts that all wait for each other through the two groups in turn."""
        folding = self.world.folding

        def awaited_by(peers: tuple[int, ...]) -> set[int]:
            return set[int]().union(*_distinct_peers(folding, first, peers))

        if (first, second, cohort) not in self._joins:
            found = awaited_by(folding.peers(second, cohort))
            others = map(awaited_by, _distinct_peers(folding, second, found))
            joined = tuple(sorted(found)) if all(map(found.__eq__, others)) else ()
            self._joins |= {(first, second, each): joined for each in found}
        return self._joins[first, second, cohort]

    def replay(self, current: Pass, index: int, cohort: int, peers: tuple[int, ...]) -> simpy.Event:
        """Return an event that fires when `cohort` ends the pass, with its trace as the value."""
        env = self.env
        if len(peers) == 1:
            if not (traces := self._recordings.get(key := (id(current.operations), cohort))):
                traces = self._recordings[key] = self._record(current, {cohort: 0.0})
            trace = traces[cohort]
            return env.own_timer(env.now, trace.end - trace.start, trace)
        waiting = self._waiting.setdefault((peers[0], index), {})
        waiting[cohort] = env.now, (ended := env.event())
        if len(waiting) == len(peers):
            self._release(current, dict(sorted(self._waiting.pop((peers[0], index)).items())))
        return ended

    def _release(self, current: Pass, waiting: dict[int, tuple[float, simpy.Event]]) -> None:
        """Schedule each cohort's end, now that it is known how far apart they began."""
        now, first = self.env.now, min(began for began, _ in waiting.values())
        delays = {cohort: began - first for cohort, (began, _) in waiting.items()}
        key = id(current.operations), *delays.items()
        if key not in self._recordings:
            self._recordings[key] = self._record(current, delays)
        for cohort, (began, ended) in waiting.items():
            trace = self._recordings[key][cohort]
            left = max(0.0, trace.end - trace.start - (now - began))
            self.env.own_timer(now, left, trace).callbacks.append(partial(self._end, ended))

    def _end(self, ended: simpy.Event, timer: simpy.Event) -> None:
        self.env.own_timer(self.env.now, 0.0, timer.value).callbacks += ended.callbacks

    def _record(self, current: Pass, delays: dict[int, float]) -> dict[int, Trace]:
        side, traces = self._side_world, dict[int, Trace]()

        def perform(cohort: int, delay: float) -> Events:
            if delay:
                yield side.env.own_timer(side.env.now, delay)
            yield from side.cohorts[cohort].perform(current, 0)
            traces[cohort] = side.cohorts[cohort].trace
            traces[cohort].replayed_with = traces

        for cohort, delay in delays.items():
            side.env.process(perform(cohort, delay))
        side.env.run()
        return traces

    @cached_property
    def _side_world(self) -> World:
        return World(self.world.cluster, self.world.folding, self.world.collective_cost)
