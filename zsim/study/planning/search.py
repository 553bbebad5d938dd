"""Simulates the points of a space that could win."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from zsim.errors import ScenarioError
from zsim.result.outcome import Outcome
from zsim.result.summary import Row
from zsim.scenario.loading import Scenario
from zsim.schema import Positive, parse_value
from zsim.simulation import simulate
from zsim.study.planning.question import space_of
from zsim.study.planning.space import AS_GIVEN, Family, Space
from zsim.study.sweep import Point, Runner

Tried = list[tuple[Point, Row]]
_MICRO_BATCHES_FOR_A_PEAK = 4
_AFTER_TRAINING = ("save", "resume", "export")


@dataclass(frozen=True)
class Search:
    tried: Tried
    """Those that could be simulated, fastest first."""
    refused: list[Row]
    global_batch: int

    @cached_property
    def fitting(self) -> Tried:
        return [(point, row) for point, row in self.tried if _fits(row)]

    @property
    def misses(self) -> Tried:
        return [(point, row) for point, row in self.tried if not _fits(row)]

    @property
    def nearest_miss(self) -> tuple[Point, Row]:
        return max(self.tried, key=lambda pair: pair[1]["room_bytes"])

    @cached_property
    def featured(self) -> Outcome:
        """The fastest plan that fits, or else the nearest miss, simulated again for its details."""
        point, _ = self.fitting[0] if self.fitting else self.nearest_miss
        return simulate(point.scenario)

    def frontier(self) -> list[Row]:
        """The plans that no other beats in both time and memory."""
        rows: list[Row] = []
        for _, row in self.fitting:
            if not rows or row["peak_bytes"] < rows[-1]["peak_bytes"]:
                rows.append(row)
        return rows

    def figures(self) -> dict[str, Any]:
        """These keys are the public JSON."""
        return {
            "runs": [row for _, row in self.fitting],
            "nearest_miss": None if self.fitting else self.nearest_miss[1],
            "global_batch": self.global_batch,
            "simulated": len(self.tried),
            "refused": self.refused,
        }


def search(
    scenario: Scenario,
    runner: Runner,
    axes: Mapping[str, Sequence[Any]],
    pins: Sequence[str] = (),
    global_batch: int | None = None,
    fewest: bool = False,
    price: float | str | None = None,
    exhaustive: bool = False,
) -> Search:
    hourly = None if price is None else parse_value(Positive, price, "--price")
    space = space_of(scenario, axes, pins, global_batch)
    space = _fewest_ranks(space, runner) if fewest else space
    space.check()
    if exhaustive:
        results = runner.run(
            [point for family in space.families() for ways in family for point in ways]
        )
    else:
        results = _in_full(_explore(space.families(), runner), runner)
    made = {_figures(row) for _, row in results if row["variant"] != AS_GIVEN}
    results = [
        (p, row)
        for p, row in results
        if row["variant"] != AS_GIVEN or row["error"] or _figures(row) not in made
    ]
    tried = [(point, row | _cost(row, hourly)) for point, row in results if not row["error"]]
    refused = [row for _, row in results if row["error"]]
    if not tried and runner.interrupted:
        raise KeyboardInterrupt
    if not tried:
        raise ScenarioError(refused[0]["error"] if refused else "no plan has the values asked for")
    return Search(sorted(tried, key=_by_speed), refused, space.global_batch)


def _figures(row: Row) -> tuple[Any, ...]:
    return row["step_time"], row.get("peak_bytes"), row["verdict"]


def _by_speed(pair: tuple[Point, Row]) -> tuple[float, int]:
    return round(pair[1]["step_time"], 9), pair[1]["peak_bytes"]


def _fits(row: Row) -> bool:
    return row["verdict"] in ("fits", "unknown")


def _explore(families: list[Family], runner: Runner) -> Tried:
    """Where even the most recomputation does not fit, no less of it is tried."""
    results = _first_way_to_save([family[-1] for family in families], runner)
    fitting = {id(point) for point, row in results if _fits(row)}
    alive = (family for family in families if any(id(point) in fitting for point in family[-1]))
    return results + _first_way_to_save([ways for family in alive for ways in family[:-1]], runner)


def _first_way_to_save(plans: list[list[Point]], runner: Runner) -> Tried:
    """The way to save costs a step nothing, so another is tried only when the save fails."""
    results: Tried = []
    while plans and not runner.interrupted:
        probes = {id(probe): (probe, ways) for ways in plans for probe in [_shortened(ways[0])]}
        plans = []
        for probe, row in runner.run([probe for probe, _ in probes.values()]):
            first, *others = probes[id(probe)][1]
            results.append((first, row))
            if others and not _fits(row) and row.get("worst_phase") in _AFTER_TRAINING:
                plans.append(others)
    return results


def _shortened(point: Point) -> Point:
    """A few micro-batches reach the same peak as many, and are quicker to simulate."""
    if point.overrides["training.accumulation"] <= _MICRO_BATCHES_FOR_A_PEAK:
        return point
    shorter = {"training.accumulation": _MICRO_BATCHES_FOR_A_PEAK}
    return point._replace(overrides={**point.overrides, **shorter})


def _in_full(probed: Tried, runner: Runner) -> Tried:
    """Of the shortened plans, those that fit or came nearest are simulated as they really are."""
    whole = [(point, row) for point, row in probed if row["error"] or _shortened(point) is point]
    short = [
        (point, row) for point, row in probed if not row["error"] and _shortened(point) is not point
    ]
    short.sort(key=lambda pair: -pair[1]["room_bytes"])
    fitting = sorted((p for p in short if _fits(p[1])), key=lambda p: -p[1]["tokens_per_second"])
    wanted = [point for point, _ in fitting or short[:1]]
    finished = runner.run(wanted)
    if runner.interrupted and not finished:  # The most promising one, so that there is an answer.
        finished = Runner(jobs=1).run(wanted[:1])
    return whole + finished


def _fewest_ranks(space: Space, runner: Runner) -> Space:
    """Part of a node or whole nodes, such that the global batch divides between them."""
    node, total = space.base.settings.cluster.ranks_per_node or 8, space.global_batch
    base = space.base.replace({"cluster.stragglers": None, "checkpoint.target_rank": None})
    for ranks in (
        n for n in range(1, total + 1) if total % n == 0 and (n <= node or n % node == 0)
    ):
        space = replace(space, base=base, ranks=ranks)
        frugal = [family[-1] for family in space.families()]
        least = min((ways[0].labels["micro_batch"] for ways in frugal), default=0)
        probed = _first_way_to_save(
            [w for w in frugal if w[0].labels["micro_batch"] == least], runner
        )
        if any(_fits(row) for _, row in probed) or runner.interrupted:
            break
    return space


def _cost(row: Row, price: float | None) -> Row:
    if price is None:
        return {}
    per_second = price * row["ranks"] / 3600
    return {
        "cost_per_step": per_second * row["step_time"],
        "cost_per_billion_tokens": per_second * 1e9 / row["tokens_per_second"],
    }
