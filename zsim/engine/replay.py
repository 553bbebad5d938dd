"""An isolated pass is rehearsed once, on a clock of its own, and from then on is one event."""

from collections.abc import Hashable
from functools import cached_property

import simpy

from zsim.engine.isolation import Listing
from zsim.engine.records import Trace
from zsim.engine.streams import Events, World
from zsim.program.operations import Pass


class Replayer:
    """A replayer simulates each isolated pass once, on its own clock, and reuses the trace."""
    def __init__(self, world: World) -> None:
        self.world, self.env = world, world.env
        self._rehearsals: dict[Hashable, dict[int, Trace]] = {}
        self._casts: dict[Hashable, tuple[int, ...]] = {}
        self._waiting: dict[tuple[int, int], dict[int, tuple[float, simpy.Event]]] = {}

    def cast_of(self, listing: Listing, cohort: int) -> tuple[int, ...]:
        """Return the cohorts that replay a pass together, or none if it cannot be replayed.

        They must all share one process group, so that none can end before the last has begun.
        """
        if (key := (listing.groups, cohort)) not in self._casts:
            folding, groups = self.world.folding, listing.groups
            cast = max((folding.peers(g, cohort) for g in groups), key=len, default=(cohort,))
            met = {peer for g in groups for each in cast for peer in folding.peers(g, each)}
            crosses = any(folding.crosses_stages(group, cohort) for group in groups)
            self._casts[key] = cast if met <= set(cast) and not crosses else ()
        return self._casts[key]

    def replay(self, current: Pass, index: int, cohort: int, cast: tuple[int, ...]) -> simpy.Event:
        """Return an event that fires when `cohort` ends the pass, with its trace as the value."""
        env = self.env
        if len(cast) == 1:
            if not (traces := self._rehearsals.get(key := (id(current.operations), cohort))):
                traces = self._rehearsals[key] = self._rehearse(current, {cohort: 0.0})
            trace = traces[cohort]
            return simpy.Timeout(env, trace.end - trace.start, trace)
        waiting = self._waiting.setdefault((cast[0], index), {})
        waiting[cohort] = env.now, (ended := env.event())
        if len(waiting) == len(cast):
            self._release(current, dict(sorted(self._waiting.pop((cast[0], index)).items())))
        return ended

    def _release(self, current: Pass, waiting: dict[int, tuple[float, simpy.Event]]) -> None:
        """Schedule each cohort's end, now that it is known how far apart they began."""
        now, first = self.env.now, min(began for began, _ in waiting.values())
        delays = {cohort: began - first for cohort, (began, _) in waiting.items()}
        key = id(current.operations), *delays.items()
        if key not in self._rehearsals:
            self._rehearsals[key] = self._rehearse(current, delays)
        for cohort, (began, ended) in waiting.items():
            trace = self._rehearsals[key][cohort]
            left = max(0.0, trace.end - trace.start - (now - began))
            simpy.Timeout(self.env, left, trace).callbacks.append(ended.trigger)

    def _rehearse(self, current: Pass, delays: dict[int, float]) -> dict[int, Trace]:
        aside, traces = self._aside, dict[int, Trace]()

        def perform(cohort: int, delay: float) -> Events:
            if delay:
                yield aside.env.timeout(delay)
            yield from aside.cohorts[cohort].perform(current, 0)
            traces[cohort] = aside.cohorts[cohort].trace
            traces[cohort].rehearsal = traces

        for cohort, delay in delays.items():
            aside.env.process(perform(cohort, delay))
        aside.env.run()
        return traces

    @cached_property
    def _aside(self) -> World:
        return World(self.world.cluster, self.world.folding, self.world.cost)
