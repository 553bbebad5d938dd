"""A cohort's streams, which perform operations and rendezvous with their peers for collectives."""

from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count, repeat
from math import inf
from typing import Any, NamedTuple

import numpy as np
import simpy

from zsim.engine.clock import Clock
from zsim.engine.folding import Folding
from zsim.engine.links import Port, Transfer
from zsim.engine.records import Changes, Span, Trace, in_ticks
from zsim.hardware.cluster import Cluster
from zsim.hardware.collectives import Cost, Shares
from zsim.mesh import RankGroup
from zsim.program.operations import (
    COMPUTE,
    Allocate,
    Collective,
    Compute,
    Free,
    Message,
    Operation,
    Pass,
    Timed,
    Wait,
    Work,
)

Events = Generator[simpy.Event, Any, None]
Place = tuple[Pass, int, int]
"""This is a pass, its index, and the number of an operation in it."""
Arrivals = list[tuple["Streams", Span]]
Script = list[tuple[Changes, Any, str]]
"""This has each wait or timed operation, after its changes in memory and before its kind."""
_KERNELS, _BLOCKING, _ON_A_SIDE_STREAM, _WAITING = "kernels", "blocking", "side stream", "waiting"
_DRAWS = 256
"""So many factors of jitter are drawn at once. They are the same as if drawn one by one."""


@dataclass
class World:
    """A world is one clock, and the cohorts that run on it."""

    cluster: Cluster
    folding: Folding
    collective_cost: Callable[[str, int, RankGroup, Shares, float], Cost]
    env: Clock = field(default_factory=Clock)
    cohorts: list["Streams"] = field(default_factory=list)
    rendezvous: dict[Hashable, Arrivals] = field(default_factory=dict)
    """This lists who has arrived at each operation that still waits for other peers."""
    channels: dict[Hashable, int] = field(default_factory=dict)
    _scripts: dict[int, Script] = field(default_factory=dict)
    _releases: dict[Timed, Changes] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.cohorts += [Streams(self, number) for number in range(len(self.folding.ranks))]

    def script_of(self, current: Pass) -> Script:
        """Return a pass's operations, sorted out once for all the cohorts and steps that run it."""
        if (key := id(current.operations)) not in self._scripts:
            self._scripts[key] = _script(current.operations)
        return self._scripts[key]

    def releases_of(self, op: Timed) -> Changes:
        """Return the changes in memory at an operation's end, as one list for all its issues."""
        if op not in self._releases:
            self._releases[op] = [(allocation, -1) for allocation in op.releases]
        return self._releases[op]


class TransferPlan(NamedTuple):
    """This is what a collective or a message needs, worked out once."""

    peers: tuple[int, ...]
    latency: float
    seconds: float
    link: str
    ports: list[Port]
    slowed: list["Streams"]
    """It slows these cohorts' compute. Point-to-point transfers do not slow compute."""
    channel: int
    call_numbers: Iterator[int] | None
    """This numbers the calls on the channel, where the peers run different passes."""


class Streams:
    """This simulates one cohort's compute stream and side streams."""

    def __init__(self, world: World, number: int) -> None:
        self.world, self.env, self.number = world, world.env, number
        self.ranks = world.folding.ranks[number]
        self._paces = _paces_of(world.cluster, int(self.ranks[0]))
        self._alone: tuple[int, ...] = (number,)
        self.trace = Trace(0.0, [], [])
        self.ports: defaultdict[tuple[str, str], Port] = defaultdict(list)
        self._issued: dict[Timed, Span] = {}
        self._tails: dict[str, Span] = {}
        self._followers: dict[Span, list[tuple[list[Span], Span, Place]]] = {}
        self._plans: dict[Hashable, TransferPlan] = {}
        self._call_numbers: defaultdict[int, Iterator[int]] = defaultdict(count)
        self._awaited: list[Span] = []
        self._wake = self.env.event()
        """It never fires: a timer takes over the process that waits for it."""
        self._collectives, self._busy, self._since = 0, 0.0, 0.0

    def perform(self, current: Pass, index: int) -> Events:
        """Run a pass on the compute stream, and leave its trace in `trace`."""
        env, slowdown = self.env, self.world.cluster.device.overlap_slowdown
        now = env.now
        trace = self.trace = Trace(now, [], [])
        spans, memory, paces, timer = trace.spans, trace.memory, self._paces, env.shared_timer
        for changes, op, kind in self.world.script_of(current) if self.enters(current) else ():
            if changes:
                memory.append((now, changes))
            if kind is _ON_A_SIDE_STREAM:
                spans.append(span := Span(op))
                self._enqueue(span, (current, index, len(spans)), now)
                continue
            if op.after and (unfinished := self._unfinished(op.after)):
                now = yield self._wake_after(unfinished)
            if kind is _KERNELS:  # They are slowed by the collectives that overlap them.
                spans.append(span := Span(op, now, now))
                busy = self._busy_until(now)
                now = yield timer(now, in_ticks(op.seconds * next(paces)))
                if overlap := self._busy_until(now) - busy:
                    now = yield timer(now, in_ticks(overlap * slowdown))
                span.end = span.left = now
                if op.releases:
                    memory.append((now, self.world.releases_of(op)))
            elif kind is _BLOCKING:
                spans.append(span := Span(op))
                self._begin(span, (current, index, len(spans)), now)
                now = yield self._wake_after([span])
        trace.end = now

    def enters(self, current: Pass) -> bool:
        """Return whether the cohort's ranks run this pass."""
        return current.ranks is None or bool(current.ranks[self.ranks[0]])

    def in_flight(self) -> list[Span]:
        """Return the unfinished spans that are last on a stream or that something waits for."""
        spans = (*self._tails.values(), *self._followers, *self._awaited)
        return [span for span in spans if span.left == inf]

    @property
    def last_end(self) -> float:
        """Return when the last operation on its side streams ended."""
        return max((span.left for span in self._tails.values()), default=0.0)

    def _enqueue(self, span: Span, place: Place, now: float) -> None:
        op = span.operation
        earlier = self._unfinished(op.after) if op.after else []
        if (tail := self._tails.get(op.stream)) and tail.left == inf:
            earlier.append(tail)
        self._issued[op] = self._tails[op.stream] = span
        if earlier:
            self._begin_after(earlier, span, place, now)
        else:
            self._begin(span, place, now)

    def _unfinished(self, operations: tuple[Timed, ...]) -> list[Span]:
        unfinished = []
        for op in operations:  # For one or two, a loop takes half the time of a comprehension.
            if (span := self._issued.get(op)) and span.left == inf:
                unfinished.append(span)
        return unfinished

    def _wake_after(self, spans: list[Span]) -> simpy.Event:
        self._awaited, self._wake = spans, simpy.Event(self.env)
        return self._wake

    def _begin_after(self, earlier: list[Span], span: Span, place: Place, now: float) -> None:
        for each in earlier:
            if each.left == inf:
                self._followers.setdefault(each, []).append((earlier, span, place))
                return
        self._begin(span, place, now)

    def _begin(self, span: Span, place: Place, now: float) -> None:
        op, span.arrived = span.operation, now
        if isinstance(op, Work):
            self._work(op, span, place, now)
            return
        plan = self._plans.get(op) or self._plan(op)  # type: ignore[arg-type]
        span.link, arrivals = plan.link, [(self, span)]
        if len(plan.peers) > 1:
            key = plan.channel, next(plan.call_numbers) if plan.call_numbers else place[1:]
            if not (arrivals := self._join(key, span, plan.peers, now)):
                return
        for _, each in arrivals:
            each.start = now
        for cohort in plan.slowed:
            cohort._count_collectives(now, +1)
        on_end = partial(_end_transfer, arrivals, plan.slowed)
        Transfer(self.env, now, plan.latency, plan.seconds, plan.ports, on_end)

    def _join(self, key: Hashable, span: Span, peers: tuple[int, ...], now: float) -> Arrivals:
        """Return the arrivals once every peer has joined, and until then an empty list."""
        span.peers = peers
        arrivals = self.world.rendezvous.setdefault(key, [])
        arrivals.append((self, span))
        if len(arrivals) < len(peers):
            return []
        del self.world.rendezvous[key]
        tied = [cohort.number for cohort, each in arrivals[:-1] if now in (each.arrived, each.end)]
        late = (self.number, *tied)
        for _, each in arrivals:
            each.late = late
        return arrivals

    def _work(self, work: Work, span: Span, place: Place, now: float) -> None:
        seconds, peers = work.seconds, self._alone
        if isinstance(seconds, np.ndarray):
            seconds, peers = float(seconds[self.ranks].max()), self._work_peers(work, place[0])
        if isinstance(work, Compute):
            span.pace = next(self._paces)
        span.start = now
        timer = self.env.shared_timer(now, in_ticks(seconds * span.pace))
        timer.callbacks.append(partial(self._end_work, span, place, peers))

    def _end_work(self, span: Span, place: Place, peers: tuple[int, ...], _: simpy.Event) -> None:
        now = span.end = self.env.now
        key = "work", peers[0], place[1:]
        for cohort, each in self._join(key, span, peers, now) if peers[1:] else [(self, span)]:
            cohort._finish(each, now)

    def _work_peers(self, work: Work, current: Pass) -> tuple[int, ...]:
        """Return the cohorts that wait for each other after work whose time differs by rank."""
        world, stages = self.world, self.world.folding.pipeline_ranks
        return tuple(
            peer
            for peer in world.folding.peers(work.together, self.number)
            if stages[peer] == stages[self.number] and world.cohorts[peer].enters(current)
        )

    def _finish(self, span: Span, now: float) -> None:
        span.left = now
        if span.operation.releases:
            self.trace.memory.append((now, self.world.releases_of(span.operation)))
        if self._followers:
            for earlier, follower, place in self._followers.pop(span, ()):
                self._begin_after(earlier, follower, place, now)
        if awaited := self._awaited:
            while awaited and awaited[-1].left != inf:
                awaited.pop()
            if not awaited:
                self.env.shared_timer(now, 0.0).callbacks += self._wake.callbacks

    def _plan(self, op: Collective) -> TransferPlan:
        tag = op.name if isinstance(op, Message) else None
        alike = op.op, op.bytes, op.calls, op.group, op.shares, op.outside, tag
        if alike not in self._plans:
            plan = self._plans[alike] = self._new_plan(op)
            # It lists every peer, so making one for each would cost their number squared.
            is_common = not (plan.call_numbers or self.world.cluster.slow_nodes)
            for peer in plan.slowed if is_common else ():
                peer._plans[alike] = plan
        plan = self._plans[op] = self._plans[alike]
        return plan

    def _new_plan(self, op: Collective) -> TransferPlan:
        world = self.world
        peers = world.folding.peers(op.group, self.number)
        kind = "send" if op.op in ("recv", "shift") else op.op
        slowness = world.cluster.slowness_of(op.group, int(self.ranks[0]))
        cost = world.collective_cost(kind, op.bytes // op.calls, op.group, op.shares, slowness)
        cost = op.outside[1] if op.outside else cost
        slowed = [world.cohorts[peer] for peer in peers]
        name: Hashable = op.group, peers[0]
        ends = [(cohort, "collectives") for cohort in slowed]
        if isinstance(op, Message):
            other = next(cohort for cohort in slowed if cohort is not self)
            sender, receiver = (self, other) if op.op == "send" else (other, self)
            name = op.name, sender.number, receiver.number
            ends, slowed = [(sender, "sends"), (receiver, "receives")], []
        elif op.group.size == 1:
            ends, slowed = [], []
        channel = world.channels.setdefault(name, len(world.channels))
        crosses = world.folding.crosses_stages(op.group, self.number)
        return TransferPlan(
            peers,
            in_ticks(cost.latency * op.calls),
            in_ticks(cost.transfer * op.calls),
            cost.link,
            [cohort.ports[cost.link, way] for cohort, way in ends],
            slowed,
            channel,
            self._call_numbers[channel] if crosses else None,
        )

    def _busy_until(self, now: float) -> float:
        """Return the seconds so far during which at least one collective ran."""
        return self._busy + (now - self._since) if self._collectives else self._busy

    def _count_collectives(self, now: float, change: int) -> None:
        self._busy, self._since = self._busy_until(now), now
        self._collectives += change


def _paces_of(cluster: Cluster, rank: int) -> Iterator[float]:
    """Return the factor by which a rank stretches each of its kernels, one after another."""
    slowness, jitter = cluster.stragglers.get(rank, 1.0), cluster.jitter
    if not jitter:
        return repeat(slowness)
    noise = np.random.default_rng([cluster.seed, rank])
    draws = (slowness * noise.lognormal(-(jitter**2) / 2, jitter, _DRAWS) for _ in count())
    return chain.from_iterable(map(np.ndarray.tolist, draws))


def _script(operations: list[Operation]) -> Script:
    script: Script = []
    changes: Changes = []
    for op in (*operations, Wait(())):
        if isinstance(op, Allocate):
            changes += ((op, 1), (op, -1)) if op.transient else ((op, 1),)
        elif isinstance(op, Free):
            changes += [(allocation, -1) for allocation in op.allocations]
        else:
            script.append((changes, op, _kind_of(op)))
            changes = []
    return script


def _kind_of(op: Timed | Wait) -> str:
    if isinstance(op, Wait):
        return _WAITING
    if op.stream != COMPUTE:
        return _ON_A_SIDE_STREAM
    is_even = isinstance(op, Compute) and not isinstance(op.seconds, np.ndarray)
    return _KERNELS if is_even else _BLOCKING


def _end_transfer(arrivals: Arrivals, slowed: list[Streams], now: float) -> None:
    for cohort in slowed:
        cohort._count_collectives(now, -1)
    for cohort, span in arrivals:
        span.end = now
        cohort._finish(span, now)
