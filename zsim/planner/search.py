"""A search answers a question about plans, and ranks what it simulated."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from zsim.analysis.fixes import Fix, fix_for
from zsim.analysis.sweep import Point, Runner
from zsim.analysis.whole_run import HOUR
from zsim.io.errors import ScenarioError
from zsim.jobfiles.launch.changes import Editor
from zsim.planner.explore import Explorer
from zsim.planner.goals import Cheapest, Fastest, Goal, fits
from zsim.planner.question import Question, resized, spaces_of
from zsim.planner.space import AS_GIVEN, CandidateGroup, CandidateSpace
from zsim.result.interval import is_tie
from zsim.result.outcome import Outcome
from zsim.result.summary import Row, headline
from zsim.scenario.loading import Scenario
from zsim.simulation.run import simulate

Tried = list[tuple[Point, Row]]


@dataclass(frozen=True)
class Search:
    """This is what a search found."""

    tried: Tried
    """These were simulated: those that meet the goal, best first, then the rest by speed."""
    refused: list[Row]
    goal: Goal
    global_batch: int
    considered: int
    """This counts the plans in the space, simulated or not."""
    own_framework: str | None
    """This names the user's framework and tool, if the search covers them."""
    certain: int
    """No skipped plan could beat this many of the first plans."""
    asked: Scenario
    """This is the job as the user gave it."""

    @cached_property
    def fitting(self) -> Tried:
        """Return the plans that fit in memory and in the time allowed, best first."""
        return [pair for pair in self.tried if self.goal.score(pair[1]) < math.inf]

    @property
    def misses(self) -> Tried:
        """Return the plans that do not meet the goal, nearest first."""
        rest = self.tried[len(self.fitting) :]
        return sorted(rest, key=lambda pair: (self.goal.shortfall(pair[1]), -pair[1]["room_bytes"]))

    @property
    def best_own_number(self) -> int | None:
        """Return the number, from 1, of the best plan in the user's own framework."""
        return next((n for n, (_, row) in enumerate(self.fitting, 1) if row["own_framework"]), None)

    def number_of(self, pick: int | str) -> int:
        """Return the number of a `--pick`, where `yours` is the best in the user's framework."""
        if isinstance(pick, int):
            return pick
        if self.best_own_number:
            return self.best_own_number
        own = self.own_framework
        why = f"no plan within {own} will do" if own else "this search has no framework of yours"
        raise ScenarioError(why, "--pick")

    def pick(self, number: int) -> Scenario:
        """Return the scenario of the plan that has this number."""
        if number > len(self.fitting):
            raise ScenarioError(f"the plans are numbered 1 to {len(self.fitting)}", "--pick")
        return self.fitting[number - 1][0].scenario

    @cached_property
    def featured(self) -> Outcome:
        """Return the full outcome of the best plan, or else of the nearest miss."""
        return simulate((self.fitting or self.misses)[0][0].scenario)

    @cached_property
    def remedy(self) -> Fix | None:
        """Return what would make the user's job fit, if no plan fits in memory."""
        if any(fits(row) for _, row in self.tried) or not self.certain:
            return None
        with suppress(ScenarioError):
            return fix_for(simulate(self.asked))
        return None

    @property
    def ties(self) -> list[int]:
        """Return the indices in `fitting` of the plans that zsim cannot tell from the winner."""
        scores = [self.goal.score(row) for _, row in self.fitting]
        return [place for place in range(1, len(scores)) if is_tie(scores[place], scores[0])]

    def figures(self) -> dict[str, Any]:
        """Return the figures of `zsim plan --json`."""
        own = self.best_own_number
        return {
            "runs": [row for _, row in self.fitting],
            "ties": self.ties,
            "best_in_own_framework": own and self.fitting[own - 1][1],
            "nearest_miss": None if self.fitting else self.misses[0][1],
            "remedy": self.remedy and self.remedy.figures(),
            "global_batch": self.global_batch,
            "considered": self.considered,
            "simulated": len(self.tried),
            "refused": self.refused,
        }


def search(scenario: Scenario, runner: Runner, question: Question) -> Search:
    """Return the plans that best answer the question. After Ctrl-C, return those so far."""
    spaces, deadline = spaces_of(scenario, question), question.deadline
    explorer = Explorer(runner, Cheapest(deadline) if deadline else Fastest())
    if deadline:
        spaces = [each for space in spaces for each in resized(space)]
    else:
        spaces = [_fewest_ranks(spaces[0], explorer)] if question.fewest else spaces
        spaces[0].check()
    if not (groups := [group for space in spaces for group in space.groups]):
        spaces[0].check()
    if question.exhaustive:
        explorer.exhaust(groups)
    else:
        _explore(explorer, groups, question.listed)
    sizes = {space.ranks for space in spaces}
    results = [(point, row) for point, row in explorer.results if row["ranks"] in sizes]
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
    considered = max(len(tried), sum(len(group.space.recomputations(group)) for group in groups))
    own = next((group for group in groups if group.space.is_own(group)), None)
    tool = f" under {own.space.tool.name}" if own and own.space.tool else ""
    name = own.choice.framework + tool if own else None
    certain = 0 if runner.interrupted else considered if question.exhaustive else question.listed
    build = partial(
        Search, tried, refused, goal, spaces[0].global_batch, considered, name, certain, scenario
    )
    found, editor = build(), Editor(scenario)
    shown = [*found.fitting[: question.listed]] or found.misses[:1]
    shown += [found.fitting[number - 1]] if (number := found.best_own_number) else []
    for place, pair in enumerate(tried):
        if any(pair is each for each in shown) and not runner.interrupted:
            tried[place] = _with_verdict(*pair, editor)
    return build()


def _with_verdict(point: Point, row: Row, editor: Editor) -> tuple[Point, Row]:
    """Return a plan with the gaps of its edited job file, and their extremes simulated."""
    gaps = point.scenario.data.get("gaps")
    if editor.tool:
        with suppress(ScenarioError):  # Another tool starts it, so the job's own doubts stay.
            gaps = editor.edit(dict(point.overrides)).scenario.data.get("gaps")
    if gaps != point.scenario.data.get("gaps"):
        point = point._replace(base=point.scenario.replace({"gaps": gaps}), overrides={})
    elif not row["deciding_gaps"]:
        return point, row
    return point, row | headline(simulate(point.scenario))


def _explore(explorer: Explorer, groups: Sequence[CandidateGroup], listed: int) -> None:
    explorer.best_of(groups, listed)
    if explorer.has_answer:
        explorer.best_of([group for group in groups if group.space.is_own(group)])
    else:
        explorer.nearest_miss(groups)


def _fewest_ranks(space: CandidateSpace, explorer: Explorer) -> CandidateSpace:
    """Return the smallest cluster on which a plan fits, or else the largest that has plans."""
    found = space
    for smaller in (each for each in resized(space) if each.groups):
        explorer.best_of((found := smaller).groups)
        if explorer.has_answer or explorer.runner.interrupted:
            break
    return found


def _without_repeats(tried: Tried) -> Tried:
    """Drop the scenario's own plans where a generated plan has the same figures."""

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
