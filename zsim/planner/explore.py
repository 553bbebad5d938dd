"""Plans are simulated in the order of their lower bounds, until no other could win."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

from zsim.analysis.sweep import Point, Runner, check_points, refusal
from zsim.engine.garbage import collector_paused
from zsim.io.errors import ScenarioError
from zsim.io.progress import tracking
from zsim.planner.bounds import Bounds, LowerBound
from zsim.planner.goals import Fastest, Goal, fits
from zsim.planner.reliefs import EXPANDABLE
from zsim.planner.space import CandidateGroup
from zsim.result.summary import Row

_OUTSIDE_TRAINING = ("init", "save", "resume", "export")
_SMALLEST_ROUND, _SMALLEST_DASK_ROUND = 3, 24
_ROUNDING = 1e-6
_SHIFTED_OVERLAP = 0.995
"""Recomputation only adds work, but it shifts what overlaps, which may gain a plan this factor."""
_MOST_MISSES = 12
"""This many plans are simulated to find the nearest miss, where nothing fits."""


class CandidatePlan(NamedTuple):
    """A plan is a candidate group with its recomputation chosen."""

    group: CandidateGroup
    recompute: Any


Item = CandidateGroup | CandidatePlan
Priority = Callable[[CandidateGroup, LowerBound], float]
Queue = list[tuple[float, int, Item]]


class Explorer:
    """This runs a branch-and-bound search, and simulates no plan twice."""

    def __init__(self, runner: Runner, goal: Goal) -> None:
        self.runner, self.goal, self.bounds = runner, goal, Bounds()
        self.results: list[tuple[Point, Row]] = []
        self._rows: dict[CandidatePlan, list[Row]] = {}
        self._known_bounds: dict[Item, LowerBound | None] = {}
        self._hopeless: dict[object, str] = {}
        self._relieved: dict[CandidatePlan, list[CandidatePlan]] = {}
        """These follow a simulated plan that does not fit."""
        self._queued: set[Item] = set()
        self._order = count()

    @property
    def has_answer(self) -> bool:
        """Return whether any plan simulated so far meets the goal."""
        return any(self.goal.score(row) < math.inf for _, row in self.results)

    def exhaust(self, groups: Sequence[CandidateGroup]) -> None:
        """Simulate every plan of these groups, and its reliefs if it does not fit."""
        plans = [CandidatePlan(g, each) for g in groups for each in g.space.recomputations(g)]
        check_points(len(plans))
        while plans and not self.runner.interrupted:
            self._simulate(plans, every_save=True)
            further = (each for plan in plans for each in self._relieved.get(plan, ()))
            plans = [plan for plan in dict.fromkeys(further) if plan not in self._rows]

    def best_of(self, groups: Sequence[CandidateGroup], wanted: int = 1) -> None:
        """Simulate plans until the `wanted` best of these groups are known."""
        among = {group._replace(reliefs=()) for group in groups}

        def limit() -> float:
            plans = (plan for plan in self._rows if plan.group._replace(reliefs=()) in among)
            rows = (row for plan in plans for row in self._rows[plan])
            known = sorted(score for row in rows if (score := self.goal.score(row)) < math.inf)
            return known[wanted - 1] if len(known) >= wanted else math.inf

        self._search(groups, self.goal.score_bound, limit)

    def nearest_miss(self, groups: Sequence[CandidateGroup]) -> None:
        """Simulate the few plans that come closest, where none meets the goal."""
        before = len(self._rows)

        def limit() -> float:
            rows = [row for _, row in self.results if not row["error"]]
            if len(self._rows) - before >= _MOST_MISSES:
                return -math.inf
            return min(map(self.goal.shortfall, rows), default=math.inf)

        self._search(groups, self.goal.shortfall_bound, limit)
        if not self._rows:  # A goal may rank only the plans that fit in memory.
            self._search(groups, Fastest().shortfall_bound, limit)

    def _search(
        self, groups: Sequence[CandidateGroup], priority: Priority, limit: Callable[[], float]
    ) -> None:
        """Simulate plans until all that are left have a bound above `limit()`."""
        queue: Queue = []
        self._queued.clear()
        fewest = _SMALLEST_DASK_ROUND if self.runner.scheduler else _SMALLEST_ROUND
        try:
            with collector_paused(), tracking(groups, "bounding the plans") as tracked:
                for group in tracked:
                    self._enqueue(queue, group, priority)
            while not self.runner.interrupted:
                # Rounds grow, so that a long search fills many workers and a short one wastes none.
                size = max(fewest, len(self._rows) // 3)
                with collector_paused():
                    plans = list(islice(self._promising(queue, priority, limit()), size))
                if not plans:
                    break
                self._simulate(plans)
                for further in (each for plan in plans for each in self._relieved.get(plan, ())):
                    self._enqueue(queue, further, priority)
        except KeyboardInterrupt:
            self.runner.interrupted = True

    def _enqueue(self, queue: Queue, item: Item, priority: Priority) -> None:
        group = item if isinstance(item, CandidateGroup) else item.group
        if item in self._queued or not (bound := self._bound(item, group)):
            return
        self._queued.add(item)
        if (key := priority(group, bound)) < math.inf:
            heapq.heappush(queue, (key, next(self._order), item))
        for other in () if bound.may_fit else group.space.relieved(group, bound.phase, "device"):
            further = other if isinstance(item, CandidateGroup) else item._replace(group=other)
            self._enqueue(queue, further, priority)

    def _promising(self, queue: Queue, priority: Priority, most: float) -> Iterator[CandidatePlan]:
        """Yield the plans whose bound is at most `most`, expanding groups on the way."""
        while queue and queue[0][0] <= most + _ROUNDING:
            item = heapq.heappop(queue)[2]
            if isinstance(item, CandidateGroup):
                for recompute in item.space.recomputations(item):
                    self._enqueue(queue, CandidatePlan(item, recompute), priority)
            elif item in self._rows:
                for further in self._relieved.get(item, ()):
                    self._enqueue(queue, further, priority)
            elif (phase := self._hopeless.get(_host_state(item.group))) is not None:
                for other in item.group.space.relieved(item.group, phase, "host"):
                    self._enqueue(queue, item._replace(group=other), priority)
            elif not self._is_outrun(item, priority, most):
                yield item

    def _is_outrun(self, plan: CandidatePlan, priority: Priority, most: float) -> bool:
        """Return whether its group, which fits without recomputation, is too slow even so."""
        bound, plain = self._known_bounds[plan], plan._replace(recompute="none")
        times = [row["step_time"] for row in self._rows.get(plain, ()) if fits(row)]
        if not bound or not times:
            return False
        learnt = bound._replace(step_time=_SHIFTED_OVERLAP * min(times))
        return priority(plan.group, learnt) > most + _ROUNDING

    def _bound(self, item: Item, group: CandidateGroup) -> LowerBound | None:
        """Return the item's bound, or None if it is refused. Each cause is recorded once."""
        if item not in self._known_bounds:
            try:
                if isinstance(item, CandidatePlan):
                    self._known_bounds[item] = self.bounds.of_plan(*item)
                else:
                    self._known_bounds[item] = self.bounds.of_group(item)
            except ScenarioError as error:
                self._known_bounds[item] = None
                if all(row["error"] != str(error) for _, row in self.results):
                    point = group.space.point(group, group.space.recomputations(group)[0], None)
                    self.results.append((point, refusal(point, str(error))))
        return self._known_bounds[item]

    def _simulate(self, plans: Sequence[CandidatePlan], every_save: bool = False) -> None:
        """Simulate the plans. Another checkpoint mode is tried only if the save fails."""
        cheapest_first = self.goal.counts_saves
        waiting = {p: p.group.space.checkpoint_modes(p.group, cheapest_first) for p in plans}
        unusable: dict[CandidatePlan, tuple[Point, Row]] = {}
        while waiting and not self.runner.interrupted:
            points = [p.group.space.point(*p, modes[0]) for p, modes in waiting.items()]
            plan_of, others = dict(zip(map(id, points), waiting, strict=True)), {}
            for point, row in self.runner.run(points):
                plan = plan_of[id(point)]
                phase = None if row["error"] or fits(row) else row["worst_phase"]
                is_asked = every_save and "checkpoint.mode" in plan.group.space.axes
                trains = not row["error"] and fits(row)
                if trains and row["cannot_resume"] and not is_asked:
                    unusable.setdefault(plan, (point, row))
                else:
                    self._record(plan, point, row)
                    if trains:
                        unusable.pop(plan, None)
                fails = plan in unusable or phase in _OUTSIDE_TRAINING[1:]
                if waiting[plan][1:] and (is_asked or fails):
                    others[plan] = waiting[plan][1:]
                elif phase in _OUTSIDE_TRAINING and row["worst_space"] == "host":
                    self._hopeless[_host_state(plan.group)] = phase
            waiting = others
        for plan, first in unusable.items():  # It trains, though no way to save can resume.
            self._record(plan, *first)

    def _record(self, plan: CandidatePlan, point: Point, row: Row) -> None:
        self.results.append((point, row))
        self._rows.setdefault(plan, []).append(row)
        if any(map(fits, self._rows[plan])):
            self._relieved.pop(plan, None)
        elif not row["error"]:
            margin = row["peak_bytes"] * plan.group.space.cluster.device.fragmentation
            is_stranded = row["verdict_as_read"] == "tight" and row["room_bytes"] >= margin - 1
            lacks = "margin" if is_stranded else row["worst_space"]
            groups = plan.group.space.relieved(plan.group, row["worst_phase"], lacks)
            for further in (plan._replace(group=group) for group in groups):
                self._relieved.setdefault(plan, []).append(further)
                is_as_fast = set(further.group.reliefs) - set(plan.group.reliefs) == {EXPANDABLE}
                if is_as_fast and (bound := self._bound(further, further.group)):
                    self._known_bounds[further] = bound._replace(step_time=row["step_time"])


def _host_state(group: CandidateGroup) -> object:
    """Return what decides the host's memory outside the steps."""
    return group.space, group.choice, group.dims, group.extras, group.reliefs
