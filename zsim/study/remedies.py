"""The smallest change that makes a phase fit. Every change named here was simulated."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from zsim.errors import ScenarioError
from zsim.frameworks.deepspeed.config import batch_moved_to_training
from zsim.program.operations import STEP_PHASES
from zsim.result.outcome import Outcome
from zsim.simulation import simulate
from zsim.units import GIB

Change = dict[str, Any]


class Remedy(NamedTuple):
    phase: str
    change: Change
    verdict: str
    """Of the whole changed job; another phase may still fail."""
    step_time: float


def remedy_for(outcome: Outcome) -> Remedy | None:
    """Single changes from the mildest up, then the same ones piled up, then more hardware."""
    if not (first := outcome.verdict.worst.first_overflow):
        return None
    phases: tuple[str, ...] = (first.phase,)
    if first.phase in STEP_PHASES:
        phases = STEP_PHASES
    elif first.phase == "init" and outcome.verdict.worst.space == "device":
        phases = ("init", *STEP_PHASES)  # What does not fit is the state that the steps need.
    piled: Change = {}
    piles = []
    for change in _changes(outcome, first.phase):
        with suppress(ScenarioError):
            if found := _tried(outcome, change, phases):
                return found
            piled = piled | change
            piles += [piled] * (piled != change)
    hardware = list(_more_hardware(outcome))
    for change in (*piles, *hardware, *(piled | more for more in hardware if piled)):
        with suppress(ScenarioError):
            if found := _tried(outcome, change, phases):
                return found
    return None


def _tried(outcome: Outcome, change: Change, phases: tuple[str, ...]) -> Remedy | None:
    changed = simulate(outcome.scenario.replace(change))
    if changed.verdict_in(phases).word in ("out-of-memory", "tight"):
        return None
    name = phases[0] if len(phases) == 1 else "training"
    return Remedy(name, change, changed.verdict.word, changed.step_time)


def _changes(outcome: Outcome, phase: str) -> Iterator[Change]:
    if phase == "init":
        loads = outcome.job.settings.checkpoint.start
        yield from ({"checkpoint.start": way} for way in ("one-rank", "meta") if loads != "meta")
    other_ways = {"resume": ("host", "device"), "export": ("offline", "gather")}
    yield from ({f"checkpoint.{phase}": way} for way in other_ways.get(phase, ()))
    if phase in ("save", "resume", "export"):
        yield {"checkpoint.mode": "sharded"}
    else:
        yield from _training_changes(outcome)
        yield from _deeper_sharding(outcome)


def _training_changes(outcome: Outcome) -> Iterator[Change]:
    settings = outcome.job.settings
    training = settings.training
    if settings.optimizer.implementation != "fused":
        yield {"optimizer.implementation": "fused"}
    if not getattr(outcome.job.options, "gradient_as_bucket_view", True):
        yield {"sharding.options.gradient_as_bucket_view": True}
    if training.attention != "flash":
        yield {"training.attention": "flash"}
    if outcome.layout.stage and outcome.layout.replica_group.size > 1:
        yield {"sharding.shard_group": None}
    if training.activation_memory is None:
        batch = training.micro_batch * training.accumulation
        for size in range(training.micro_batch - 1, 0, -1):
            if training.micro_batch % size == 0:
                smaller = {"training.micro_batch": size, "training.accumulation": batch // size}
                yield batch_moved_to_training(outcome.job) | smaller
        if training.recompute != "full":
            yield {"training.recompute": "full"}


def _deeper_sharding(outcome: Outcome) -> Iterator[Change]:
    settings, framework = outcome.job.settings, outcome.framework.name
    has_ds_config = framework == "deepspeed" and bool(settings.sharding.options)
    if framework in ("generic", "deepspeed"):
        key = "sharding.options.zero_optimization.stage" if has_ds_config else "sharding.stage"
        yield from ({key: stage} for stage in range(outcome.layout.stage + 1, 4))
    elif framework != "fsdp":
        yield {"sharding": "fsdp"}
    if framework == "fsdp":
        yield {"sharding.options.offload_policy": "cpu"}
    elif has_ds_config:
        yield {"sharding.options.zero_optimization.offload_optimizer.device": "cpu"}


def _more_hardware(outcome: Outcome) -> Iterator[Change]:
    fit, ranks = outcome.verdict.worst, outcome.job.cluster.ranks
    if fit.space == "host":
        yield {"cluster.host_memory": f"{-(-(fit.point.bytes + fit.reserve) // GIB)} GiB"}
    else:
        freed = batch_moved_to_training(outcome.job)
        yield from (freed | {"cluster.ranks": ranks * factor} for factor in (2, 4, 8))
