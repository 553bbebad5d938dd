"""The settings that a plan may take."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any

from zsim.errors import ScenarioError
from zsim.frameworks.deepspeed.config import batch_moved_to_training
from zsim.frameworks.job import Job
from zsim.frameworks.registry import FRAMEWORKS
from zsim.scenario.loading import Scenario
from zsim.study.planning.offers import OFFERS, Choice
from zsim.study.sweep import Point, check_points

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
LAYOUT_AXES = tuple(AXES)[:5]
AS_GIVEN = "as given"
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
    given: Choice | None = None
    """The scenario's own layout, which competes with its own options."""

    def families(self) -> list[Family]:
        extras = {key: values for key, values in self.axes.items() if key not in AXES}
        families, count = [], 0
        for choice in self._choices():
            sharding, modes = self._sharding(choice), self._modes(choice.framework)
            for size, values in product(self._micro_batches(), product(*extras.values())):
                others = dict(zip(extras, values, strict=True))
                point = partial(self._point, choice, sharding, others, size)
                families.append([[point(r, mode) for mode in modes] for r in self._recomputations])
                check_points(count := count + sum(map(len, families[-1])))
        return families

    def check(self) -> None:
        """Refuses a value that no plan can have, instead of leaving it out in silence."""
        if self.global_batch % self.ranks:
            message = f"{self.global_batch} sequences do not divide between {self.ranks} ranks"
            raise ScenarioError(message, "--global-batch")
        each, choices = self.global_batch // self.ranks, list(self._choices())
        for size in self.axes.get("training.micro_batch", ()):
            if each % size:
                raise ScenarioError(
                    f"{size} does not divide a rank's batch of {each}", "training.micro_batch"
                )
        for key in ("sharding.stage", "sharding.shard_group"):
            if unused := set(self.axes.get(key, ())) - {getattr(c, AXES[key]) for c in choices}:
                raise ScenarioError(f"no framework in this search offers {min(unused)} here", key)

    def _choices(self) -> Iterator[Choice]:
        real = [name for name in OFFERS if name != "generic"]
        if given := self.given:
            values = {
                key: getattr(given, AXES[key], None) for key in LAYOUT_AXES if key in self.axes
            }
            yield from [given] * all(value in self.axes[key] for key, value in values.items())
        for name in self.axes.get("sharding.framework", real):
            offer = OFFERS[name]
            stages = [s for s in offer.stages if s in self.axes.get("sharding.stage", offer.stages)]
            partitions = self.axes.get("sharding.partition", offer.partitions)
            buckets = self.axes.get("bucket_size", offer.buckets) if offer.buckets else [None]
            for stage, partition, size, variant in product(
                stages, partitions, buckets, offer.variants
            ):
                for group in self._groups(stage, offer.hybrid):
                    yield Choice(name, stage, partition, group, size, variant)

    def _groups(self, stage: int, hybrid: bool) -> list[int]:
        natural = self.ranks if stage else 1
        node = self.job.cluster.ranks_per_node
        smaller = [
            node * 4**n for n in range(8) if hybrid and stage and 1 < node * 4**n < self.ranks
        ]
        wanted = self.axes.get("sharding.shard_group", [natural, *smaller])
        return [g for g in wanted if not self.ranks % g and (g == natural or (hybrid and stage))]

    def _micro_batches(self) -> list[int]:
        each, training = self.global_batch // self.ranks, self.job.settings.training
        usual = [
            n
            for n in range(min(each, 64), 0, -1)
            if n == each or n % 4 == 0 or n < 4 or n == training.micro_batch
        ]
        usual = usual if self._estimates_activations else [training.micro_batch]
        wanted = self.axes.get("training.micro_batch", usual)
        return [size for size in wanted if each % size == 0]

    @cached_property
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
        return [mode or own[0] for mode in self.axes.get("checkpoint.mode", own)]

    @property
    def _estimates_activations(self) -> bool:
        """Otherwise zsim cannot tell what another micro-batch or recomputation would save."""
        return (
            bool(self.job.model.graphs)
            and self.job.settings.training.activation_memory is None
        )

    def _sharding(self, choice: Choice) -> dict[str, Any]:
        """The overrides that give this layout."""
        if choice is self.given:
            return batch_moved_to_training(self.job)
        return {"sharding": OFFERS[choice.framework].section(choice, self.job)}

    def _point(
        self,
        choice: Choice,
        sharding: dict[str, Any],
        extras: dict[str, Any],
        size: int,
        recompute: Any,
        mode: Any,
    ) -> Point:
        accumulation = self.global_batch // self.ranks // size
        overrides = {
            "cluster.ranks": self.ranks,
            **sharding,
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
        if choice is self.given and choice.shard_group == self.job.cluster.ranks:
            labels["shard_group"], overrides["sharding.shard_group"] = self.ranks, None
        labels |= {"recompute": recompute, "checkpoint": mode}
        return Point(self.base, overrides | extras, labels | extras)
