"""From a scenario and the user's pins and axes to the space that is searched."""

from collections.abc import Mapping, Sequence
from typing import Any

from zsim.errors import ScenarioError
from zsim.frameworks.prepare import prepare
from zsim.model.precision import PRECISIONS
from zsim.scenario.loading import Scenario
from zsim.schema import Capacity, Count, Index, choose, parse_value
from zsim.simulation import write_program
from zsim.study.planning.offers import OFFERS, Choice
from zsim.study.planning.space import AS_GIVEN, AXES, LAYOUT_AXES, Space
from zsim.study.sweep import check_axes

_KINDS = {
    "sharding.stage": Index,
    "sharding.shard_group": Count,
    "bucket_size": Capacity,
    "training.micro_batch": Count,
}


def space_of(
    scenario: Scenario,
    axes: Mapping[str, Sequence[Any]],
    pins: Sequence[str],
    global_batch: int | None,
) -> Space:
    """What a framework's own options decided is written out, so that it holds under any other."""
    check_axes(axes)
    with scenario.origin.locating():
        job = prepare(scenario)
    settings, ranks = job.settings, job.cluster.ranks
    pins = [choose(pin, AXES, "axis", "--pin") for pin in pins]
    is_named = settings.sharding.stated("framework")
    given = _given(scenario) if is_named or set(pins) & set(LAYOUT_AXES) else None
    if "bucket_size" in pins:
        raise ScenarioError(
            "each framework states it differently; use --vary bucket_size=SIZE", "--pin"
        )
    own: dict[str, Any] = {
        "micro_batch": settings.training.micro_batch,
        "recompute": settings.training.recompute,
    }
    own |= {"checkpoint": settings.checkpoint.mode, **(given._asdict() if given else {})}
    asked = {key: [own[AXES[key]]] for key in pins} | {k: _checked(k, v) for k, v in axes.items()}
    if fixed := axes.keys() & {"cluster.ranks", "training.accumulation"}:
        raise ScenarioError(
            "follows from the global batch; use --set, --fewest or --global-batch", min(fixed)
        )
    settled: dict[str, Any] = {
        "optimizer.name": settings.optimizer.name,
        "optimizer.clip_norm": settings.optimizer.clip_norm,
    }
    if precision := settings.training.precision:
        named = precision.name in PRECISIONS
        settled["training.precision"] = (
            precision.name if named else precision.model_dump(exclude_none=True)
        )
    total = global_batch or job.global_batch
    return Space(scenario.replace(settled), job, ranks, total, asked, given if is_named else None)


def _given(scenario: Scenario) -> Choice:
    layout, _ = write_program(scenario)
    name, partition = layout.job.settings.sharding.framework, layout.partition.name
    return Choice(name, layout.stage, partition, layout.shard_group.size, None, AS_GIVEN)


def _checked(key: str, values: Sequence[Any]) -> list[Any]:
    if key == "sharding.framework":
        return [choose(value, OFFERS, "framework", key) for value in values]
    return [parse_value(_KINDS[key], value, key) if key in _KINDS else value for value in values]
