"""Simulates plans in the order of their bounds, until no other could win."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

from zsim.analysis.sweep import Point, Runner, check_points, refusal
from zsim.io.errors import ScenarioError
from zsim.io.progress import tracking
from zsim.planner.bounds import Bounds, Floor
from zsim.planner.goals import Fastest, Goal, fits
from zsim.planner.space import Family
from zsim.result.summary import Row

_OUTSIDE_TRAINING = ("init", "save", "resume", "export")
_LEAST_ROUND, _LEAST_ROUND_ON_A_CLUSTER = 3, 24
_ROUNDING = 1e-6
_MOST_MISSES = 12
"""Simulated to find the nearest, where the bounds say that nothing fits."""


class Plan(NamedTuple):
    family: Family
    recompute: Any


Least = Callable[[Family, Floor], float]
Queue = list[tuple[float, int, Family | Plan]]


class Explorer:
    """A plan is simulated once, however many questions it answers."""

    def __init__(self, runner: Runner, goal: Goal) -> None:
        self.runner, self.goal, self.bounds = runner, goal, Bounds()
        self.results: list[tuple[Point, Row]] = []
        self._rows: dict[Plan, list[Row]] = {}
        self._floors: dict[Family | Plan, Floor | None] = {}
        self._hopeless: set[object] = set()
        self._order = count()

    @property
    def has_answer(self) -> bool:
        return any(self.goal.score(row) < math.inf for _, row in self.results)

    def exhaust(self, families: Sequence[Family]) -> None:
        plans = [Plan(f, each) for f in families for each in f.space.recomputations(f)]
        check_points(len(plans))
        self._simulate(plans, every_save=True)

    def best_of(self, families: Sequence[Family], wanted: int = 1) -> None:
        """Goes on until the `wanted` best of these are known."""
        among = set(families)

        def scores() -> list[float]:
            rows = (r for plan, own in self._rows.items() if plan.family in among for r in own)
            return sorted(score for row in rows if (score := self.goal.score(row)) < math.inf)

        def limit() -> float:
            known = scores()
            return known[wanted - 1] if len(known) >= wanted else math.inf

        self._descend(families, self.goal.least, limit)

    def nearest_miss(self, families: Sequence[Family]) -> None:
        """Where nothing is an answer, the few plans that come closest."""
        before = len(self._rows)

        def limit() -> float:
            rows = [row for _, row in self.results if not row["error"]]
            if len(self._rows) - before >= _MOST_MISSES:
                return -math.inf
            return min(map(self.goal.shortfall, rows), default=math.inf)

        self._descend(families, self.goal.least_shortfall, limit)
        if not self._rows:  # A goal may rank only the plans that fit in memory.
            self._descend(families, Fastest().least_shortfall, limit)

    def _descend(
        self, families: Sequence[Family], least: Least, limit: Callable[[], float]
    ) -> None:
        """Until every plan that is left has a bound above the `limit`."""
        queue: Queue = []
        fewest = _LEAST_ROUND_ON_A_CLUSTER if self.runner.scheduler else _LEAST_ROUND
        try:
            with tracking(families, "bounding the plans") as tracked:
                for family in tracked:
                    self._enqueue(queue, family, least)
            while not self.runner.interrupted:
                # Rounds grow, so that a long search fills many workers and a short one wastes none.
                size = max(fewest, len(self._rows) // 3)
                if not (plans := list(islice(self._promising(queue, least, limit()), size))):
                    break
                self._simulate(plans)
        except KeyboardInterrupt:
            self.runner.interrupted = True

    def _enqueue(self, queue: Queue, item: Family | Plan, least: Least) -> None:
        family, floor = item if isinstance(item, Family) else item.family, self._floor(item)
        if floor and (bound := least(family, floor)) < math.inf:
            heapq.heappush(queue, (bound, next(self._order), item))

    def _promising(self, queue: Queue, least: Least, most: float) -> Iterator[Plan]:
        """A family's plans get their own, higher bounds only once its turn has come."""
        while queue and queue[0][0] <= most + _ROUNDING:
            item = heapq.heappop(queue)[2]
            if isinstance(item, Family):
                for recompute in item.space.recomputations(item):
                    self._enqueue(queue, Plan(item, recompute), least)
            elif item not in self._rows and _state_of(item.family) not in self._hopeless:
                yield item

    def _floor(self, item: Family | Plan) -> Floor | None:
        """None for a plan that is refused. Each cause is recorded once."""
        if item not in self._floors:
            family = item if isinstance(item, Family) else item.family
            try:
                if isinstance(item, Plan):
                    self._floors[item] = self.bounds.of_plan(*item)
                else:
                    self._floors[item] = self.bounds.of_family(item)
            except ScenarioError as error:
                self._floors[item] = None
                if all(row["error"] != str(error) for _, row in self.results):
                    point = family.space.point(family, family.space.recomputations(family)[0], None)
                    self.results.append((point, refusal(point, str(error))))
        return self._floors[item]

    def _simulate(self, plans: Sequence[Plan], every_save: bool = False) -> None:
        """The way to save costs a step nothing, so another is tried only when the save fails."""
        waiting = {p: p.family.space.ways_to_save(p.family, self.goal.counts_saves) for p in plans}
        unusable: dict[Plan, tuple[Point, Row]] = {}
        while waiting and not self.runner.interrupted:
            points = [p.family.space.point(*p, modes[0]) for p, modes in waiting.items()]
            plan_of, others = dict(zip(map(id, points), waiting, strict=True)), {}
            for point, row in self.runner.run(points):
                plan = plan_of[id(point)]
                phase = None if row["error"] or fits(row) else row["worst_phase"]
                is_asked = every_save and "checkpoint.mode" in plan.family.space.axes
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
                    self._hopeless.add(_state_of(plan.family))
            waiting = others
        for plan, first in unusable.items():  # It trains, though no way to save can resume.
            self._record(plan, *first)

    def _record(self, plan: Plan, point: Point, row: Row) -> None:
        self.results.append((point, row))
        self._rows.setdefault(plan, []).append(row)


def _state_of(family: Family) -> object:
    """What decides the host's memory outside the steps."""
    return family.space, family.choice, family.shape, family.extras
