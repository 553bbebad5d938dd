"""Answers a question about plans."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from zsim.analysis.sweep import Point, Runner
from zsim.analysis.whole_run import HOUR
from zsim.io.errors import ScenarioError
from zsim.planner.explore import Explorer
from zsim.planner.goals import Cheapest, Fastest, Goal
from zsim.planner.question import Question, resized, spaces_of
from zsim.planner.space import AS_GIVEN, CandidateSpace, Family
from zsim.result.interval import is_tie
from zsim.result.outcome import Outcome
from zsim.result.summary import Row
from zsim.scenario.loading import Scenario
from zsim.simulation.run import simulate

Tried = list[tuple[Point, Row]]


@dataclass(frozen=True)
class Search:
    tried: Tried
    """Those that could be simulated: the answers, best first, and then the rest by speed."""
    refused: list[Row]
    goal: Goal
    global_batch: int
    considered: int
    """Plans in the space, simulated or not."""
    own_framework: str | None
    """The user's, with their tool, where the search covers it."""
    certain: int
    """How many of the first plans no skipped one could beat."""

    @cached_property
    def fitting(self) -> Tried:
        """In memory, and in the time allowed."""
        return [pair for pair in self.tried if self.goal.score(pair[1]) < math.inf]

    @property
    def misses(self) -> Tried:
        """The nearest first."""
        rest = self.tried[len(self.fitting) :]
        return sorted(rest, key=lambda pair: (self.goal.shortfall(pair[1]), -pair[1]["room_bytes"]))

    @property
    def best_own_number(self) -> int | None:
        """Of the best plan within the user's own framework. Plans are numbered from 1."""
        return next((n for n, (_, row) in enumerate(self.fitting, 1) if row["own_framework"]), None)

    def number_of(self, pick: int | str) -> int:
        """`yours` is the best within the user's own framework, whose number varies."""
        if isinstance(pick, int):
            return pick
        if not self.best_own_number:
            own = self.own_framework
            why = (
                f"no plan within {own} will do" if own else "this search has no framework of yours"
            )
            raise ScenarioError(why, "--pick")
        return self.best_own_number

    def pick(self, number: int) -> Scenario:
        if number > len(self.fitting):
            raise ScenarioError(f"the plans are numbered 1 to {len(self.fitting)}", "--pick")
        return self.fitting[number - 1][0].scenario

    @cached_property
    def featured(self) -> Outcome:
        """The best plan, or else the nearest miss, simulated again for its details."""
        return simulate((self.fitting or self.misses)[0][0].scenario)

    def frontier(self) -> list[Row]:
        """The answers that no other beats in both score and memory."""
        rows: list[Row] = []
        for _, row in self.fitting:
            if not rows or row["peak_bytes"] < rows[-1]["peak_bytes"]:
                rows.append(row)
        return rows

    @property
    def ties(self) -> list[int]:
        """The places in `fitting` of those that zsim cannot tell from the winner."""
        scores = [self.goal.score(row) for _, row in self.fitting]
        return [place for place in range(1, len(scores)) if is_tie(scores[place], scores[0])]

    def figures(self) -> dict[str, Any]:
        """These keys are the public JSON."""
        own = self.best_own_number
        return {
            "runs": [row for _, row in self.fitting],
            "ties": self.ties,
            "best_in_own_framework": own and self.fitting[own - 1][1],
            "nearest_miss": None if self.fitting else self.misses[0][1],
            "global_batch": self.global_batch,
            "considered": self.considered,
            "simulated": len(self.tried),
            "refused": self.refused,
        }


def search(scenario: Scenario, runner: Runner, question: Question) -> Search:
    spaces, deadline = spaces_of(scenario, question), question.deadline
    explorer = Explorer(runner, Cheapest(deadline) if deadline else Fastest())
    if deadline:
        spaces = [each for space in spaces for each in resized(space)]
    else:
        spaces = [_fewest_ranks(spaces[0], explorer)] if question.fewest else spaces
        spaces[0].check()
    families = [family for space in spaces for family in space.families]
    if question.exhaustive:
        explorer.exhaust(families)
    else:
        _explore(explorer, families, question.listed)
    results = [
        (point, row) for point, row in explorer.results if row["ranks"] in {s.ranks for s in spaces}
    ]
    tried = _without_repeats([(p, row | _prices(p, row)) for p, row in results if not row["error"]])
    refused = [row for _, row in results if row["error"]]
    if not tried and runner.interrupted:
        raise KeyboardInterrupt
    if not tried:
        raise ScenarioError(refused[0]["error"] if refused else "no plan has the values asked for")
    goal = explorer.goal
    tried.sort(
        key=lambda p: (round(goal.score(p[1]), 9), round(p[1]["step_time"], 9), p[1]["peak_bytes"])
    )
    considered = sum(len(family.space.recomputations(family)) for family in families)
    own = next((family for family in families if family.space.is_own(family)), None)
    tool = f" under {own.space.tool.name}" if own and own.space.tool else ""
    name = own.choice.framework + tool if own else None
    certain = 0 if runner.interrupted else considered if question.exhaustive else question.listed
    return Search(tried, refused, goal, spaces[0].global_batch, considered, name, certain)


def _explore(explorer: Explorer, families: Sequence[Family], listed: int) -> None:
    explorer.best_of(families, listed)
    if explorer.has_answer:
        explorer.best_of([family for family in families if family.space.is_own(family)])
    else:
        explorer.nearest_miss(families)


def _fewest_ranks(space: CandidateSpace, explorer: Explorer) -> CandidateSpace:
    """If no size fits, the largest that has plans."""
    found = space
    for smaller in (each for each in resized(space) if each.families):
        explorer.best_of((found := smaller).families)
        if explorer.has_answer or explorer.runner.interrupted:
            break
    return found


def _without_repeats(tried: Tried) -> Tried:
    """The scenario's own options are not listed where a fresh plan comes to the same."""

    def figures(row: Row) -> tuple[Any, ...]:
        return row["step_time"], row["peak_bytes"], row["verdict"]

    made = {figures(row) for _, row in tried if row["variant"] != AS_GIVEN}
    return [p for p in tried if p[1]["variant"] != AS_GIVEN or figures(p[1]) not in made]


def _prices(point: Point, row: Row) -> Row:
    if not (price := point.scenario.settings.cluster.price):
        return {}
    per_second = price * row["ranks"] / HOUR
    return {
        "price": price,
        "cost_per_step": per_second * row["step_time"],
        "cost_per_billion_tokens": per_second * 1e9 / row["tokens_per_second"],
    }
