"""The settings that a plan may take."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

from zsim.analysis.sweep import Point, check_points
from zsim.frameworks.framework import Choice, Framework
from zsim.frameworks.registry import FRAMEWORKS
from zsim.hardware.cluster import Cluster
from zsim.io.errors import ScenarioError
from zsim.job.caveats import features_of
from zsim.job.job import Job
from zsim.jobfiles.planned import is_fine_tuning
from zsim.jobfiles.tools.tool import Tool
from zsim.mesh import ParallelDims
from zsim.parallel.conventions import Conventions
from zsim.parallel.rules import Rules
from zsim.planner.shapes import SEARCHED, blocks_of, columns_of, shapes
from zsim.planner.terms import BUCKET_SIZE, Terms, implied, only_pretrained, terms_of
from zsim.scenario.loading import Scenario
from zsim.scenario.parallel import ParallelSection

LAYOUT_AXES = {
    "sharding.framework": "framework",
    "sharding.stage": "stage",
    "sharding.partition": "partition",
    "sharding.shard_group": "shard_group",
    "bucket_size": "bucket_size",
}
SHAPE_AXES = {f"parallel.{name}": name for name in SEARCHED}
AXES = {
    **LAYOUT_AXES,
    **SHAPE_AXES,
    "training.micro_batch": "micro_batch",
    "training.recompute": "recompute",
    "training.loss": "loss",
    "checkpoint.mode": "checkpoint",
}
"""The keys that are searched, and their columns."""
AS_GIVEN = "as given"
_SAVES = ("sharded", "consolidated", "async")
_MOST_MICRO_BATCH = 64
_MOST_TOKENS_ON_A_MESH = 32_768
"""Of a micro-batch on one context rank."""


class Family(NamedTuple):
    """Plans that differ only in their recomputation and their way to save."""

    space: "CandidateSpace"
    choice: Choice
    shape: ParallelDims
    micro_batch: int
    loss: str
    extras: int
    """Which of the space's combinations of other keys."""
    terms: Terms = Terms()

    @property
    def accumulation(self) -> int:
        return self.space.sequences_each(self.shape) // self.micro_batch

    @property
    def is_given(self) -> bool:
        return self.choice.variant == AS_GIVEN


@dataclass(frozen=True, eq=False)
class CandidateSpace:
    """On one cluster."""

    base: Scenario
    job: Job
    """Of the scenario as the user gave it, on this device."""
    cluster: Cluster
    """The one that is planned for, which may be larger or smaller than the job's."""
    global_batch: int
    axes: Mapping[str, Sequence[Any]]
    """The user's values, in place of the usual ones. Any other dotted key is searched too."""
    given: Choice | None = None
    """The scenario's own layout, which competes with its own options."""
    tool: Tool | None = None
    """Of the user's job file."""
    held: frozenset[str] = frozenset()
    """Keys that the user chose, which no tool's terms replace."""
    known_terms: dict[Hashable, Terms] = field(default_factory=dict)
    """Shared with the same space on other rank counts."""

    @property
    def ranks(self) -> int:
        return self.cluster.ranks

    @cached_property
    def extras(self) -> list[dict[str, Any]]:
        others = {key: values for key, values in self.axes.items() if key not in AXES}
        return [dict(zip(others, values, strict=True)) for values in product(*others.values())]

    @cached_property
    def families(self) -> list[Family]:
        families: list[Family] = []
        for name, shape, choices in self._layouts():
            kinds = product(choices, self._micro_batches(name, shape), self._losses(name, shape))
            for (choice, size, loss), extras in product(kinds, range(len(self.extras))):
                family = self._as_launched(Family(self, choice, shape, size, loss, extras))
                if self._trains_the_same(family) or self._is_asked(family):
                    families.append(family)
            check_points(len(families))
        return list(dict.fromkeys(families))

    def _as_launched(self, family: Family) -> Family:
        """From a job file, a plan is what its launch settings would start."""
        if not self.tool:
            return family
        choice, shape, name = family.choice, family.shape, family.choice.framework
        group = choice.shard_group if choice.shard_group < self._sharers(shape) else None
        mesh = self.can_launch(name, shape), bool(shape.enabled), shape.tensor > 1, self.ranks > 1
        key = name, family.is_given, mesh, group, family.loss, family.extras
        if key not in self.known_terms:
            try:
                plan = self.point(family, "none", None).scenario
                overrides = implied(self.job, name, family.loss)
                self.known_terms[key] = terms_of(plan, overrides, self.tool, self.held)
            except ScenarioError:
                return family  # The search records why.
        terms = self.known_terms[key]
        if BUCKET_SIZE in dict(terms.overrides):
            choice = choice._replace(bucket_size=None)
        return family._replace(choice=choice, terms=terms)

    def _trains_the_same(self, family: Family) -> bool:
        """Whether some tool could start it with the user's weights, optimizer and numbers."""
        name, shape = family.choice.framework, family.shape
        is_own = self.can_launch(name, shape) and (self.tool or name == self._own_name)
        is_lost = self._is_fine_tuning and not is_own and only_pretrained(name, shape.enabled)
        return family.terms.is_possible and not is_lost

    def _is_asked(self, family: Family) -> bool:
        name = family.choice.framework
        keys = {"sharding.shard_group", *(f"parallel.{each}" for each in family.shape.enabled)}
        keys |= {"training.loss"} if family.loss != self.job.workload.loss else set()
        keys |= {"sharding.framework"} if name != self._own_name else set()
        return not keys.isdisjoint(self.held)

    @property
    def _own_name(self) -> str:
        return self.job.settings.sharding.framework

    @cached_property
    def _blocks(self) -> int:
        return blocks_of(self.job)

    @cached_property
    def _is_fine_tuning(self) -> bool:
        return is_fine_tuning(self.job)

    def sequences_each(self, shape: ParallelDims) -> int:
        """Of one data rank in a step; 0 if the global batch does not divide."""
        each, left = divmod(self.global_batch, self.ranks // shape.ranks_per_replica)
        return 0 if left else each

    def check(self) -> None:
        """Refuses a value that no plan can have, instead of leaving it out in silence."""
        layouts = [(shape, choice) for _, shape, choices in self._layouts() for choice in choices]
        for key in ("sharding.stage", "sharding.shard_group"):
            offered = {getattr(choice, AXES[key]) for _, choice in layouts}
            if unused := set(self.axes.get(key, ())) - offered:
                raise ScenarioError(f"no framework in this search offers {min(unused)} here", key)
        batches = {self.sequences_each(shape) for shape, _ in layouts}
        if batches == {0}:
            message = f"{self.global_batch} sequences do not divide between {self.ranks} ranks"
            raise ScenarioError(message, "--global-batch")
        for size in self.axes.get("training.micro_batch", ()):
            if batches and all(each % size for each in batches - {0}):
                message = f"{size} does not divide a rank's batch of {min(batches - {0})}"
                raise ScenarioError(message, "training.micro_batch")
        for key, column in SHAPE_AXES.items():
            taken = {getattr(family.shape, column) for family in self.families}
            if (
                unused := set(self.axes.get(key, ()))
                - taken
                - {self.job.cluster.dims.schedule or "1f1b"}
            ):
                message = f"no plan in this search can have {min(unused)}; `zsim run` says why"
                raise ScenarioError(message, key)

    def recomputations(self, family: Family) -> Sequence[Any]:
        name, own = family.choice.framework, self.job.workload.recompute
        each = self._blocks / (family.shape.pipeline * family.shape.virtual_stages)
        usual = family.terms.recomputations(each) or FRAMEWORKS[name].search_space.recomputations
        if family.is_given and own not in usual:
            usual = (*usual, own)
        return self.axes.get("training.recompute", usual if self._estimates_activations else [own])

    def ways_to_save(self, family: Family, cheapest_first: bool = False) -> list[Any]:
        """The user's own first; then the framework's usual one, unless the saves' time counts."""
        name, stated = family.choice.framework, self.job.settings.checkpoint.mode
        own = [mode for mode in FRAMEWORKS[name].checkpoints if mode in _SAVES]
        usual = sorted(own, key=_SAVES.index) if cheapest_first else own
        if name == self._own_name and not (cheapest_first and stated == "consolidated"):
            usual = sorted(usual, key=lambda mode: mode != stated)
        return [mode or own[0] for mode in self.axes.get("checkpoint.mode", usual)]

    def can_launch(self, framework: str, shape: ParallelDims) -> bool:
        """Whether the user's tool can, if there is one."""
        return not self.tool or self.tool.launches(framework, shape.enabled)

    def is_own(self, family: Family) -> bool:
        """Whether it keeps the user's framework."""
        name = family.choice.framework
        is_named = self.given and name == self.given.framework and FRAMEWORKS[name].launchable
        return bool(is_named) and (family.is_given or self.can_launch(name, family.shape))

    def point(self, family: Family, recompute: Any, mode: Any) -> Point:
        choice, extras = family.choice, self.extras[family.extras]
        training = {
            "micro_batch": family.micro_batch,
            "accumulation": family.accumulation,
            "recompute": recompute,
            "loss": family.loss,
        }
        overrides = {
            "cluster.ranks": self.ranks,
            **self._layout(family),
            **{f"training.{key}": value for key, value in training.items()},
            "checkpoint.mode": mode,
            **dict(family.terms.overrides),
        }
        if family.loss == FRAMEWORKS[choice.framework].loss:
            overrides["training.loss"] = None
        labels = {"ranks": self.ranks, **choice._asdict(), **columns_of(family.shape), **training}
        labels |= {
            "checkpoint": mode,
            "device": self.cluster.device.name,
            "own_framework": self.is_own(family),
        }
        return Point(self.base, overrides | extras, labels | extras)

    def conventions(self, name: str) -> Conventions:
        """Of a framework, under its default options."""
        framework = FRAMEWORKS[name]
        return framework.conventions(self.job.settings, framework.options.model_construct())

    def parallel(self, name: str, shape: ParallelDims) -> dict[str, Any]:
        """The section. What is not searched stays, where it has an effect."""
        own, section = self.job.settings.parallel, {n: getattr(shape, n) for n in shape.enabled}
        stays = name == self._own_name
        if shape.tensor > 1 and stays:
            section |= {"sequence": own.sequence, "tensor_overlap": own.tensor_overlap or None}
        if shape.context > 1 and stays and own.stated("context_exchange"):
            section["context_exchange"] = own.context_exchange
        if shape.pipeline > 1:
            chunks = shape.virtual_stages if shape.virtual_stages > 1 else None
            section |= {"schedule": shape.schedule, "virtual_stages": chunks}
        if shape.expert > 1:
            section["expert_tensor"] = 1
        fields = ParallelSection.model_fields
        return {key: section[key] for key in fields if section.get(key) is not None}

    def _layout(self, family: Family) -> dict[str, Any]:
        choice, shape, name = family.choice, family.shape, family.choice.framework
        if family.is_given:
            is_all = choice.shard_group == self._sharers(shape)
            moved = FRAMEWORKS[name].batch_in_training(self.job)
            return moved | ({"sharding.shard_group": None} if is_all else {})
        keys = ("framework", "stage", "partition", "shard_group")
        section = {key: value for key in keys if (value := getattr(choice, key)) is not None}
        section["options"] = FRAMEWORKS[name].search_space.options(choice, shape, self.job)
        return {"sharding": section, "parallel": self.parallel(name, shape) or None}

    def _layouts(self) -> Iterator[tuple[str, ParallelDims, list[Choice]]]:
        own = ParallelDims(**columns_of(self.job.cluster.dims))
        if (given := self.given) and self.ranks % own.ranks_per_replica == 0:
            values = given._asdict() | own._asdict() | {"schedule": own.schedule or "1f1b"}
            if given.shard_group == self.job.data_group.size:
                given = given._replace(shard_group=self._sharers(own))
            asked = (key for key in (*LAYOUT_AXES, *SHAPE_AXES) if key in self.axes)
            if all(values[AXES[key]] in self.axes[key] for key in asked):
                yield given.framework, own, [given]
        usual = [name for name, framework in FRAMEWORKS.items() if self._is_usual(framework)]
        for name in self.axes.get("sharding.framework", usual):
            offer, degrees = FRAMEWORKS[name].search_space, self.conventions(name).degrees
            for shape in shapes(self.job, self.cluster, offer, degrees, self.axes):
                yield name, shape, list(self._choices(name, shape))

    def _is_usual(self, framework: Framework) -> bool:
        is_named = framework.name == self._own_name
        can_run = set(framework.lacks).isdisjoint(features_of(self.job))
        return framework.launchable and ((framework.search_space.unasked and can_run) or is_named)

    def _choices(self, name: str, shape: ParallelDims) -> Iterator[Choice]:
        offer = FRAMEWORKS[name].search_space
        stages = [s for s in offer.stages if s in self.axes.get("sharding.stage", offer.stages)]
        partitions = self.axes.get("sharding.partition", offer.partitions)
        usual = offer.buckets[-1:] if shape.enabled else offer.buckets
        buckets = self.axes.get("bucket_size", usual) if offer.buckets else [None]
        variants = offer.variants[:1] if shape.pipeline > 1 else offer.variants
        for stage, partition, size, variant in product(stages, partitions, buckets, variants):
            for group in self._groups(stage, offer.hybrid, shape):
                yield Choice(name, stage, partition, group, size, variant)

    def _sharers(self, shape: ParallelDims) -> int:
        """Ranks along data and context."""
        return self.ranks // (shape.tensor * shape.pipeline)

    def _groups(self, stage: int, hybrid: bool, shape: ParallelDims) -> list[int]:
        sharers, node = self._sharers(shape), self.cluster.ranks_per_node
        natural, splits = sharers if stage else 1, hybrid and stage > 0
        smaller = [node * 4**n for n in range(8) if 1 < node * 4**n < sharers and not shape.enabled]
        wanted = self.axes.get("sharding.shard_group", [natural, *smaller])
        return [g for g in wanted if not sharers % g and (g == natural or splits)]

    def _micro_batches(self, name: str, shape: ParallelDims) -> list[int]:
        each, own = self.sequences_each(shape), self.job.settings.training.micro_batch
        length, most = self.job.workload.sequence_length, _MOST_MICRO_BATCH
        if shape.enabled:
            most = min(most, max(1, _MOST_TOKENS_ON_A_MESH * shape.context // length))
        usual = [
            n for n in range(min(each, most), 0, -1) if n in (each, own) or n % 4 == 0 or n < 4
        ]
        usual = [n for n in usual if not self.tool or n % self.tool.sample_sequences == 0]
        wanted = self.axes.get(
            "training.micro_batch", usual if self._estimates_activations else [own]
        )
        sizes = [size for size in wanted if each and each % size == 0]
        if not shape.enabled:
            return sizes
        conventions, section = self.conventions(name), self.parallel(name, shape)
        if shape.schedule and shape.schedule not in conventions.schedules:
            return []
        parallel = ParallelSection(**{"context_exchange": conventions.exchanges[0], **section})
        inside = parallel.expert_tensor or (shape.tensor if conventions.splits_experts else 1)
        dims, model = shape._replace(expert_tensor=inside), self.job.model
        rules = partial(Rules, conventions, parallel, model.architecture, self._blocks, dims)
        return [n for n in sizes if not any(rules(self.ranks, each // n, length).violations())]

    def _losses(self, name: str, shape: ParallelDims) -> Sequence[str]:
        """The user's own, where the stack has it, and the fused one. Or else the framework's."""
        model, settings, framework = self.job.model, self.job.settings, FRAMEWORKS[name]
        if self.tool and self.can_launch(name, shape):
            can_fuse = "fused" in self.tool.losses
        else:
            can_fuse = framework.search_space.fuses_loss and not shape.enabled
        stays = can_fuse or (name == self._own_name and self.can_launch(name, shape))
        usual = [(stays and settings.training.loss) or framework.loss]
        if (
            can_fuse
            and self._estimates_activations
            and model.architecture
            and not model.traced_with
        ):
            usual = list(dict.fromkeys([*usual, "fused"]))
        return self.axes.get("training.loss", usual)

    @property
    def _estimates_activations(self) -> bool:
        """Otherwise zsim cannot tell what another micro-batch or recomputation would save."""
        return bool(self.job.model.graphs) and self.job.settings.training.activation_memory is None
