"""A scenario and the user's question decide which spaces of plans are searched."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from zsim.analysis.sweep import check_axes
from zsim.frameworks.framework import Choice
from zsim.frameworks.registry import FRAMEWORKS
from zsim.io.errors import ScenarioError
from zsim.io.schema import Capacity, Count, Index, Positive, choose, parse_value
from zsim.job.job import Job
from zsim.jobfiles.launch.settings import tool_of
from zsim.model.precision import PRECISIONS
from zsim.planner.constraints import TUNED
from zsim.planner.space import (
    AS_GIVEN,
    AXES,
    LAYOUT_AXES,
    PARALLEL_AXES,
    CandidateSpace,
    columns_of,
)
from zsim.scenario.cluster import MAX_RANKS
from zsim.scenario.loading import Scenario
from zsim.simulation.prepare import prepare
from zsim.simulation.run import layouts_of

Price = float | str | Mapping[str, float | str]
"""A price is per device-hour: one number, or one for each device, as in `h200=3,a100=1`."""
_KINDS = {"sharding.stage": Index, "sharding.shard_group": Count, "bucket_size": Capacity}
_DERIVED = {
    **dict.fromkeys(
        ("cluster.ranks", "training.accumulation"),
        "follows from the global batch; use --set, --fewest or --global-batch",
    ),
    **dict.fromkeys(
        ("parallel", "parallel.layers"), "vary the degrees instead, such as parallel.pipeline"
    ),
}
_RANKS_PER_SEQUENCE = (2, 4, 8)
"""Beyond one rank for each sequence of a step, these multiples are tried."""


@dataclass(frozen=True)
class Question:
    """A question holds the options of `zsim plan`."""

    axes: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    pins: Sequence[str] = ()
    global_batch: int | None = None
    fewest: bool = False
    price: Price | None = None
    days: float | str | None = None
    exhaustive: bool = False
    listed: int = 8
    """This many of the best plans are wanted."""

    @property
    def deadline(self) -> float | None:
        """Return `days` as a checked number, if it is given."""
        return None if self.days is None else parse_value(Positive, self.days, "--days")


def spaces_of(scenario: Scenario, question: Question) -> list[CandidateSpace]:
    """Return a space of plans for each device asked about, at the scenario's rank count."""
    if scenario.settings.rl:
        message = "plan does not search RL steps; try `zsim compare --vary rl.engine.ranks=2,4`"
        raise ScenarioError(f"{message}, or vary any other key", "rl")
    check_axes(question.axes)
    if derived := question.axes.keys() & _DERIVED.keys():
        raise ScenarioError(_DERIVED[min(derived)], min(derived))
    if question.deadline and not scenario.settings.training.tokens:
        raise ScenarioError("needs the run's length; add --set training.tokens=COUNT", "--days")
    if question.deadline and question.fewest:
        raise ScenarioError("asks another question than --fewest; give one of them", "--days")
    clusters = _priced(question.price)
    if len(clusters) > 1 and not question.deadline:
        raise ScenarioError("several devices are compared only under --days", "--price")
    return [_space_of(scenario.replace(cluster), question) for cluster in clusters]


def resized(space: CandidateSpace) -> Iterator[CandidateSpace]:
    """Yield the space on each cluster size that suits the global batch, smallest first."""
    total, cluster = space.global_batch, space.base.settings.cluster
    node = cluster.model_copy(update={"ranks": MAX_RANKS, "jitter": 0}).build().ranks_per_node
    name_old_ranks = ("cluster.stragglers", "cluster.slow_nodes", "checkpoint.target_rank")
    base = space.base.replace(dict.fromkeys(name_old_ranks))
    even: dict[str, Any] = {"stragglers": {}, "slow_nodes": {}, "jitter": 0}
    counts = {n for n in range(1, min(total, MAX_RANKS) + 1) if total % n == 0}
    for ranks in sorted(counts | {total * n for n in _RANKS_PER_SEQUENCE} | {space.ranks}):
        if (ranks <= node or ranks % node == 0) and ranks <= MAX_RANKS:
            section = cluster.model_copy(update={"ranks": ranks} | even)
            yield replace(space, base=base, cluster=section.build())


def _priced(price: Price | None) -> list[dict[str, Any]]:
    """Return the overrides for each device that has a price."""
    if isinstance(price, str) and "=" in price:
        price = dict(pair.partition("=")[::2] for pair in price.split(","))
    if not isinstance(price, Mapping):
        return [{} if price is None else {"cluster.price": parse_value(Positive, price, "--price")}]
    if not price:
        raise ScenarioError("names no device", "--price")
    return [
        {"cluster.device": device.strip(), "cluster.price": parse_value(Positive, own, "--price")}
        for device, own in price.items()
    ]


def _space_of(scenario: Scenario, question: Question) -> CandidateSpace:
    """Return one device's space. Settings that the framework implied are written out."""
    with scenario.origin.locating():
        job = prepare(scenario)
    settings, pins = job.settings, _pins(question.pins)
    is_named = settings.sharding.stated("framework")
    is_named &= "sharding.framework" not in scenario.origin.assumed
    given = _given_choice(scenario) if is_named or set(pins) & set(LAYOUT_AXES) else None
    own = _own_columns(job) | (given._asdict() if given else {})
    asked = {key: [own[AXES[key]]] for key in pins if key in AXES}
    asked |= {key: _checked(scenario, key, values) for key, values in question.axes.items()}
    explicit: dict[str, Any] = {
        "optimizer.name": settings.optimizer.name,
        "optimizer.clip_norm": settings.optimizer.clip_norm,
    }
    if precision := settings.training.precision:
        fields = precision.model_dump(exclude_none=True)
        explicit["training.precision"] = precision.name if precision.name in PRECISIONS else fields
    tool = tool_of(scenario, job)
    return CandidateSpace(
        scenario.choose(explicit),
        job,
        job.cluster,
        question.global_batch or job.global_batch,
        asked,
        given if is_named else None,
        tool,
        frozenset([*question.axes, *set(pins) - AXES.keys(), *scenario.overrides]),
    )


def _pins(stated: Sequence[str]) -> list[str]:
    pins = [choose(pin, (*AXES, *TUNED, "parallel", "offload"), "axis", "--pin") for pin in stated]
    if "bucket_size" in pins:
        message = "each framework states it differently; use --vary bucket_size=SIZE"
        raise ScenarioError(message, "--pin")
    return [key for pin in pins for key in (PARALLEL_AXES if pin == "parallel" else [pin])]


def _own_columns(job: Job) -> dict[str, Any]:
    return columns_of(job.cluster.dims) | {
        "schedule": job.settings.parallel.schedule,
        "micro_batch": job.settings.training.micro_batch,
        "recompute": job.settings.training.recompute,
        "loss": job.workload.loss,
        "checkpoint": job.settings.checkpoint.mode,
    }


def _given_choice(scenario: Scenario) -> Choice:
    layout = layouts_of(scenario)[0]
    name, partition = layout.job.settings.sharding.framework, layout.partition.name
    return Choice(name, layout.zero_stage, partition, layout.shard_group.size, None, AS_GIVEN)


def _checked(scenario: Scenario, key: str, values: Sequence[Any]) -> list[Any]:
    section, _, name = key.partition(".")
    if key == "sharding.framework":
        return [choose(value, FRAMEWORKS, "framework", key) for value in values]
    if key in AXES and section in ("parallel", "training"):
        read = (getattr(scenario.replace({key: value}).settings, section) for value in values)
        return list(dict.fromkeys(getattr(each, name) for each in read))
    return [parse_value(_KINDS[key], value, key) if key in _KINDS else value for value in values]
