"""The SimPy process of a rank, or of several ranks that behave alike."""

from collections import defaultdict
from collections.abc import Callable, Generator
from dataclasses import dataclass, field

import numpy as np
import simpy

from zsim.engine import links
from zsim.engine.records import CohortRecord, Span
from zsim.engine.rendezvous import Rendezvous
from zsim.hardware.cluster import Cluster, Counts, RankGroup
from zsim.hardware.collectives import Cost
from zsim.program.operations import (
    COMPUTE,
    Allocate,
    Collective,
    Compute,
    Free,
    Passage,
    Program,
    Timed,
    Wait,
    Work,
)

Steps = Generator[simpy.Event, object, None]


@dataclass
class World:
    """What all cohorts share."""

    env: simpy.Environment
    program: Program
    cluster: Cluster
    rendezvous: Rendezvous
    cost: Callable[[str, int, RankGroup], Cost]
    cohorts: list["Cohort"] = field(default_factory=list)


class BusyClock:
    """Counts the seconds during which at least one transfer runs."""

    def __init__(self) -> None:
        self.running, self.total, self.since = 0, 0.0, 0.0

    def read(self, now: float) -> float:
        return self.total + now - self.since if self.running else self.total

    def change(self, now: float, by: int) -> None:
        self.total, self.since = self.read(now), now
        self.running += by


class Cohort:
    def __init__(self, world: World, number: int, ranks: Counts) -> None:
        self.world, self.env, self.number = world, world.env, number
        self.record = CohortRecord(ranks)
        self.slowness = world.cluster.stragglers.get(int(ranks[0]), 1.0)
        self.noise = np.random.default_rng([world.cluster.seed, int(ranks[0])])
        self.ports: defaultdict[str, list[links.Transfer]] = defaultdict(list)
        self.collectives, self.transfers = BusyClock(), BusyClock()
        self.issued: dict[Timed, simpy.Event] = {}
        self.stream_tails: dict[str, simpy.Event] = {}
        self.passage = 0

    def enters(self, passage: Passage) -> bool:
        return passage.ranks is None or bool(passage.ranks[self.record.ranks[0]])

    def compute_stream(self) -> Steps:
        record, first_serial = self.record, 0
        for index, passage in enumerate(self.world.program):
            self.passage = index
            record.memory.append((self.env.now, self.passage, None, 0))
            record.exposed.append(0.0)
            operations = passage.operations if self.enters(passage) else ()
            for serial, operation in enumerate(operations, first_serial):
                if isinstance(operation, Allocate):
                    self._allocate(operation)
                elif isinstance(operation, Free):
                    self._free(operation.allocations)
                elif isinstance(operation, Wait):
                    yield from self._stand_still(operation.after)
                elif operation.stream == COMPUTE:
                    if operation.after:
                        yield from self._stand_still(operation.after)
                    yield from self._perform(operation, serial, self.passage)
                else:
                    self._hand_over(operation, serial)
            first_serial += len(passage.operations)
            record.passage_ends.append(self.env.now)

    def _allocate(self, allocation: Allocate) -> None:
        self.record.memory.append((self.env.now, self.passage, allocation, 1))
        if allocation.transient:
            self._free((allocation,))

    def _free(self, allocations: tuple[Allocate, ...]) -> None:
        for allocation in allocations:
            self.record.memory.append((self.env.now, self.passage, allocation, -1))

    def _stand_still(self, operations: tuple[Timed, ...]) -> Steps:
        before = self.transfers.read(self.env.now)
        for operation in operations:
            if (ended := self.issued.get(operation)) and not ended.processed:
                yield ended
        self.record.exposed[-1] += self.transfers.read(self.env.now) - before

    def _hand_over(self, operation: Timed, serial: int) -> None:
        earlier = [self.stream_tails.get(operation.stream), *map(self.issued.get, operation.after)]
        process = self.env.process(self._side_stream(operation, serial, self.passage, earlier))
        self.issued[operation] = self.stream_tails[operation.stream] = process

    def _side_stream(
        self, operation: Timed, serial: int, passage: int, earlier: list[simpy.Event | None]
    ) -> Steps:
        for ended in earlier:
            if ended and not ended.processed:
                yield ended
        yield from self._perform(operation, serial, passage)

    def _perform(self, operation: Timed, serial: int, passage: int) -> Steps:
        if isinstance(operation, Work):
            return self._work(operation, serial, passage)
        assert isinstance(operation, Collective)
        return self._collective(operation, serial, passage)

    def _work(self, work: Work, serial: int, passage: int) -> Steps:
        env, start = self.env, self.env.now
        uneven = isinstance(work.seconds, np.ndarray)
        seconds = (
            float(work.seconds[self.record.ranks].max())
            if isinstance(work.seconds, np.ndarray)
            else work.seconds
        )
        if isinstance(work, Compute):
            overlap = self.collectives.read(start)
            yield env.timeout(seconds * self._pace())
            overlap = self.collectives.read(env.now) - overlap
            if overlap > 0 and not uneven and work.stream == COMPUTE:
                yield env.timeout(overlap * self.world.cluster.device.overlap_slowdown)
        else:
            self.transfers.change(start, +1)
            yield env.timeout(seconds)
        end = env.now
        if uneven and len(party := self._fellow_workers(work, passage)) > 1:
            last, over = self.world.rendezvous.arrive(serial, work, party, self.number)
            yield over.succeed() if last else over
        if not isinstance(work, Compute):
            self.transfers.change(env.now, -1)
            if work.stream == COMPUTE:
                self.record.exposed[-1] += env.now - start
        self.record.spans.append(Span(passage, work, start, start, end, env.now))
        self._free(work.releases)

    def _fellow_workers(self, work: Work, passage: int) -> tuple[int, ...]:
        world, party = self.world, self.world.rendezvous.parties[work.together][self.number]
        if (entered := world.program[passage]).ranks is None:
            return party
        return tuple(number for number in party if world.cohorts[number].enters(entered))

    def _pace(self) -> float:
        if jitter := self.world.cluster.jitter:
            return self.slowness * self.noise.lognormal(-(jitter**2) / 2, jitter)
        return self.slowness

    def _collective(self, collective: Collective, serial: int, passage: int) -> Steps:
        env, arrived = self.env, self.env.now
        if collective.group.size > 1:
            party = self.world.rendezvous.parties[collective.group][self.number]
            start, last, over = arrived, True, None
            if len(party) > 1:
                last, over = self.world.rendezvous.arrive(serial, collective, party, self.number)
            if last:
                yield from self._move(collective, [self.world.cohorts[n] for n in party])
            if over:
                start = yield over.succeed(arrived) if last else over  # type: ignore[assignment]
            self.record.spans.append(Span(passage, collective, arrived, start, env.now, env.now))
        self._free(collective.releases)

    def _move(self, collective: Collective, members: list["Cohort"]) -> Steps:
        """The transfer itself, run by the last member to arrive on behalf of all."""
        cost = self.world.cost(
            collective.op, collective.bytes // collective.turns, collective.group
        )
        for member in members:
            member.collectives.change(self.env.now, +1)
            member.transfers.change(self.env.now, +1)
        yield self.env.timeout(cost.latency * collective.turns)
        ports = [member.ports[cost.link] for member in members]
        yield links.transfer(self.env, cost.transfer * collective.turns, ports)
        for member in members:
            member.collectives.change(self.env.now, -1)
            member.transfers.change(self.env.now, -1)
