"""Simulates the points of a space that could win."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from zsim.errors import ScenarioError
from zsim.frameworks.layout import Layout
from zsim.result.summary import Row
from zsim.scenario.loading import Scenario
from zsim.schema import Positive, choose, parse_value
from zsim.simulation import write_program
from zsim.study.planning.space import AXES, Space, space_of
from zsim.study.sweep import Point, Runner

Tried = list[tuple[Point, Row]]
_MICRO_BATCHES_FOR_A_PEAK = 3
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
    def nearest_miss(self) -> tuple[Point, Row]:
        return max(self.tried, key=lambda pair: pair[1]["room_bytes"])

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
    layout, _ = write_program(scenario)
    own = _own_labels(layout)
    pinned = {key: [own[AXES[key]]] for key in (choose(p, AXES, "axis", "--pin") for p in pins)}
    if "bucket_size" in pinned:
        raise ScenarioError(
            "each framework states it differently; use --vary bucket_size=SIZE", "--pin"
        )
    space = space_of(scenario, layout.job, pinned | dict(axes), global_batch)
    space = _fewest_ranks(space, runner) if fewest else space
    if exhaustive:
        results = runner.run([p for ladder in space.ladders() for rung in ladder for p in rung])
    else:
        results = _climb(space.ladders(), runner)
    if scenario.settings.sharding.stated("framework") and not (
        axes or fewest or global_batch or runner.interrupted
    ):
        results += runner.run([Point(scenario, {}, own)])
    tried = [(point, row | _cost(row, hourly)) for point, row in results if not row["error"]]
    refused = [row for _, row in results if row["error"]]
    if not tried and runner.interrupted:
        raise KeyboardInterrupt
    if not tried:
        raise ScenarioError(refused[0]["error"] if refused else "no plan has the values asked for")
    return Search(
        sorted(tried, key=lambda pair: round(pair[1]["step_time"], 9)), refused, space.global_batch
    )


def _fits(row: Row) -> bool:
    return row["verdict"] in ("fits", "unknown")


def _climb(ladders: list[list[list[Point]]], runner: Runner) -> Tried:
    """Recomputation only ever costs time, and the way to save costs a step none.

    So each ladder stops at the first rung that fits, and tries another way to save only when the
    save is what failed.
    """
    results: Tried = []
    places = dict.fromkeys(range(len(ladders)), (0, 0))
    while places and not runner.interrupted:
        finished = runner.run([ladders[n][rung][mode] for n, (rung, mode) in places.items()])
        results += finished
        following = {}
        for (n, (rung, mode)), (_, row) in zip(places.items(), finished, strict=False):
            if row["error"] or _fits(row):
                continue
            if row["worst_phase"] not in _AFTER_TRAINING and rung + 1 < len(ladders[n]):
                following[n] = rung + 1, mode
            elif row["worst_phase"] in _AFTER_TRAINING and mode + 1 < len(ladders[n][rung]):
                following[n] = rung, mode + 1
        places = following
    # The frontier also wants the other end: the least memory, at whatever cost in time.
    done = {id(point) for point, _ in results}
    frugal = [ladder[-1][0] for ladder in _leanest(ladders) if id(ladder[-1][0]) not in done]
    return results + ([] if runner.interrupted else runner.run(frugal))


def _leanest(ladders: list[list[list[Point]]]) -> list[list[list[Point]]]:
    sizes = [ladder[0][0].labels["micro_batch"] for ladder in ladders]
    return [ladder for ladder, size in zip(ladders, sizes, strict=True) if size == min(sizes)]


def _fewest_ranks(space: Space, runner: Runner) -> Space:
    """Part of a node or whole nodes, such that the global batch divides between them."""
    node, total = space.base.settings.cluster.ranks_per_node or 8, space.global_batch
    base = space.base.replace({"cluster.stragglers": None, "checkpoint.target_rank": None})
    for ranks in (
        n for n in range(1, total + 1) if total % n == 0 and (n <= node or n % node == 0)
    ):
        space = replace(space, base=base, ranks=ranks)
        probes = [[[_shortened(p) for p in ladder[-1]]] for ladder in _leanest(space.ladders())]
        if any(_fits(row) for _, row in _climb(probes, runner)) or runner.interrupted:
            break
    return space


def _shortened(point: Point) -> Point:
    count = min(point.overrides["training.accumulation"], _MICRO_BATCHES_FOR_A_PEAK)
    return point._replace(overrides={**point.overrides, "training.accumulation": count})


def _own_labels(layout: Layout) -> dict[str, Any]:
    settings = layout.job.settings
    return {
        "ranks": settings.cluster.ranks,
        "framework": settings.sharding.framework.lower().replace("_", "-"),
        "stage": layout.stage,
        "partition": layout.partition.name,
        "shard_group": layout.shard_group.size,
        "bucket_size": None,
        "variant": "as given",
        "micro_batch": settings.training.micro_batch,
        "accumulation": settings.training.accumulation,
        "recompute": settings.training.recompute,
        "checkpoint": settings.checkpoint.mode or layout.job.remarks.assumptions["checkpoint.mode"],
    }


def _cost(row: Row, price: float | None) -> Row:
    if price is None:
        return {}
    per_second = price * row["ranks"] / 3600
    return {
        "cost_per_step": per_second * row["step_time"],
        "cost_per_billion_tokens": per_second * 1e9 / row["tokens_per_second"],
    }
