"""The settings that a plan may take."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from zsim.errors import ScenarioError
from zsim.frameworks.job import Job
from zsim.frameworks.registry import FRAMEWORKS
from zsim.model.precision import PRECISIONS
from zsim.scenario.loading import Scenario
from zsim.schema import Capacity, Count, choose, parse_value
from zsim.study.planning.offers import OFFERS, Choice
from zsim.study.sweep import Point

AXES = {
    "sharding.framework": "framework",
    "sharding.stage": "stage",
    "sharding.partition": "partition",
    "sharding.shard_group": "shard_group",
    "bucket_size": "bucket_size",
    "training.micro_batch": "micro_batch",
    "training.recompute": "recompute",
    "checkpoint.mode": "checkpoint",
}
"""The keys that are searched, and their columns."""
Family = list[list[Point]]
"""One layout and micro-batch: by rising recomputation, the ways to save."""
_RECOMPUTE_SHARES = {"none": 0.0, "selective": 0.45, "full": 1.0}


@dataclass(frozen=True)
class Space:
    base: Scenario
    job: Job
    """Of `base`."""
    ranks: int
    global_batch: int
    axes: Mapping[str, Sequence[Any]]
    """The user's values, in place of the usual ones. Any other dotted key is searched too."""

    def families(self) -> list[Family]:
        extras = {key: values for key, values in self.axes.items() if key not in AXES}
        return [
            [
                [
                    self._point(
                        choice, size, recompute, mode, dict(zip(extras, values, strict=True))
                    )
                    for mode in self._modes(choice.framework)
                ]
                for recompute in self._recomputations()
            ]
            for choice, size, values in product(
                self._choices(), self._micro_batches(), product(*extras.values())
            )
        ]

    def _choices(self) -> Iterator[Choice]:
        real = [name for name in OFFERS if name != "generic"]
        for stated in self.axes.get("sharding.framework", real):
            name = choose(stated, OFFERS, "framework", "sharding.framework")
            offer = OFFERS[name]
            stages = [s for s in offer.stages if s in self.axes.get("sharding.stage", offer.stages)]
            partitions = self.axes.get("sharding.partition", offer.partitions)
            buckets = self.axes.get("bucket_size", offer.buckets) if offer.buckets else [None]
            for stage, partition, bucket, variant in product(
                stages, partitions, buckets, offer.variants
            ):
                size = bucket and parse_value(Capacity, bucket, "bucket_size")
                for group in self._groups(stage, offer.hybrid):
                    yield Choice(name, stage, partition, group, size, variant)

    def _groups(self, stage: int, hybrid: bool) -> list[int]:
        natural = self.ranks if stage else 1
        node = self.job.cluster.ranks_per_node
        smaller = [
            node * 4**n for n in range(8) if hybrid and stage and 1 < node * 4**n < self.ranks
        ]
        wanted = self.axes.get("sharding.shard_group", [natural, *smaller])
        return [
            g
            for g in _counts(wanted, "sharding.shard_group")
            if not self.ranks % g and (g == natural or (hybrid and stage))
        ]

    def _micro_batches(self) -> list[int]:
        each, training = self.global_batch // self.ranks, self.job.settings.training
        usual = [
            n
            for n in range(min(each, 64), 0, -1)
            if n == each or n % 4 == 0 or n < 4 or n == training.micro_batch
        ]
        usual = usual if self._estimates_activations else [training.micro_batch]
        wanted = _counts(self.axes.get("training.micro_batch", usual), "training.micro_batch")
        return [size for size in wanted if each % size == 0]

    def _recomputations(self) -> list[Any]:
        usual = ["none", "selective", 0.5, "full"]
        usual = usual if self._estimates_activations else [self.job.workload.recompute]
        checked = (
            self.base.replace({"training.recompute": value}).settings.training.recompute
            for value in self.axes.get("training.recompute", usual)
        )
        return sorted(checked, key=lambda value: _RECOMPUTE_SHARES.get(str(value), value))

    def _modes(self, framework: str) -> Sequence[Any]:
        own = [
            m
            for m in FRAMEWORKS[framework].checkpoints
            if m in ("sharded", "consolidated", "async")
        ]
        return self.axes.get("checkpoint.mode", own)

    @property
    def _estimates_activations(self) -> bool:
        """Otherwise zsim cannot tell what another micro-batch or recomputation would save."""
        return (
            bool(self.job.model.architecture)
            and self.job.settings.training.activation_memory is None
        )

    def _point(
        self, choice: Choice, size: int, recompute: Any, mode: Any, extras: dict[str, Any]
    ) -> Point:
        accumulation = self.global_batch // self.ranks // size
        overrides = {
            "cluster.ranks": self.ranks,
            "sharding": OFFERS[choice.framework].section(choice, self.job),
            "training.micro_batch": size,
            "training.accumulation": accumulation,
            "training.recompute": recompute,
            "checkpoint.mode": mode,
        }
        labels = {
            "ranks": self.ranks,
            **choice._asdict(),
            "micro_batch": size,
            "accumulation": accumulation,
        }
        labels |= {"recompute": recompute, "checkpoint": mode}
        return Point(self.base, overrides | extras, labels | extras)


def space_of(
    scenario: Scenario, job: Job, axes: Mapping[str, Sequence[Any]], global_batch: int | None
) -> Space:
    """What a framework's own options decided is written out, so that it holds under any other."""
    settings, ranks = job.settings, job.cluster.ranks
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
    total = global_batch or settings.training.micro_batch * settings.training.accumulation * ranks
    if total % ranks:
        raise ScenarioError(
            f"{total} sequences do not divide between {ranks} ranks", "--global-batch"
        )
    return Space(scenario.replace(settled), job, ranks, total, axes)


def _counts(values: Sequence[Any], key: str) -> list[int]:
    return [parse_value(Count, value, key) for value in values]
