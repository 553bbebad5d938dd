"""The space of plans holds every combination of settings that a search may try."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

from zsim.analysis.fix_candidates import estimates_activations
from zsim.analysis.sweep import Point, check_points
from zsim.frameworks.framework import Choice, Framework, Relief, SearchSpace
from zsim.frameworks.registry import FRAMEWORKS
from zsim.hardware.cluster import Cluster
from zsim.io.errors import ScenarioError
from zsim.job.caveats import features_of
from zsim.job.job import Job
from zsim.jobfiles.planned import is_fine_tuning
from zsim.jobfiles.tools.tool import Request, Tool
from zsim.mesh import ParallelDims
from zsim.parallel.conventions import Conventions
from zsim.parallel.rules import Rules
from zsim.parallel.schedules import V_SHAPED
from zsim.planner.constraints import LauncherConstraints, cannot_fine_tune, constraints_of
from zsim.planner.reliefs import EXPANDABLE, phase_reliefs
from zsim.program.operations import STEP_PHASES
from zsim.scenario.loading import Scenario
from zsim.scenario.parallel import ParallelSection

_MOST_TENSOR = 8
_LEAST_LOCAL_TOKENS = 2048
"""A context rank gets at least this many tokens of a sequence."""
_LEAST_BLOCKS_A_RANK = 4
_SEARCHED = ("tensor", "pipeline", "virtual_stages", "schedule", "context", "expert")
"""A search varies these fields of `ParallelDims`, which are columns of a plan's row."""
LAYOUT_AXES = {
    "sharding.framework": "framework",
    "sharding.stage": "stage",
    "sharding.partition": "partition",
    "sharding.shard_group": "shard_group",
    "bucket_size": "bucket_size",
}
PARALLEL_AXES = {f"parallel.{name}": name for name in _SEARCHED}
AXES = {
    **LAYOUT_AXES,
    **PARALLEL_AXES,
    "training.micro_batch": "micro_batch",
    "training.recompute": "recompute",
    "training.loss": "loss",
    "checkpoint.mode": "checkpoint",
}
"""These scenario keys are searched, and each has this column in a plan's row."""
AS_GIVEN = "as given"
_SAVES = ("sharded", "consolidated", "async")
_MOST_MICRO_BATCH = 64
_MOST_ACCUMULATION = 4096
_MOST_TOKENS_ON_A_MESH = 32_768
"""A micro-batch has at most this many tokens on one context rank."""


class CandidateGroup(NamedTuple):
    """The plans of a group differ only in their recomputation and their checkpoint mode."""

    space: "CandidateSpace"
    choice: Choice
    dims: ParallelDims
    micro_batch: int
    loss: str
    extras: int
    """This is an index into the space's `extras`."""
    constraints: LauncherConstraints = LauncherConstraints()
    reliefs: tuple[Relief, ...] = ()

    @property
    def accumulation(self) -> int:
        """Return the number of micro-batches that keeps the global batch."""
        return self.space.sequences_per_rank(self.dims) // self.micro_batch

    @property
    def is_given(self) -> bool:
        """Return whether this is the scenario's own layout, with its own options."""
        return self.choice.variant == AS_GIVEN


@dataclass(frozen=True, eq=False)
class CandidateSpace:
    """This holds all the plans that may be tried on one cluster."""

    base: Scenario
    job: Job
    """This is the scenario as the user gave it, on this device."""
    cluster: Cluster
    """Plans are made for this cluster, which may be larger or smaller than the job's."""
    global_batch: int
    axes: Mapping[str, Sequence[Any]]
    """The user's values replace the usual ones. Any other dotted key is searched too."""
    given: Choice | None = None
    """The scenario's own layout competes too, with its own options."""
    tool: Tool | None = None
    """This tool launches the user's job file, if there is one."""
    user_keys: frozenset[str] = frozenset()
    """The user chose these keys, so neither a launcher nor a relief replaces them."""

    @property
    def ranks(self) -> int:
        """Return the number of ranks that is planned for."""
        return self.cluster.ranks

    @cached_property
    def extras(self) -> list[dict[str, Any]]:
        """Return each combination of the user's values for keys outside `AXES`."""
        others = {key: values for key, values in self.axes.items() if key not in AXES}
        return [dict(zip(others, values, strict=True)) for values in product(*others.values())]

    @cached_property
    def groups(self) -> list[CandidateGroup]:
        """Return every candidate group in the space."""
        groups: list[CandidateGroup] = []
        for name, dims, choices in self._layouts():
            kinds = product(choices, self._micro_batches(name, dims), self._losses(name, dims))
            for (choice, size, loss), extras in product(kinds, range(len(self.extras))):
                group = self._as_launched(CandidateGroup(self, choice, dims, size, loss, extras))
                if self._trains_the_same(group) or self._is_asked(group):
                    groups += [group, *self._synced(group)]
            check_points(len(groups))
        return list(dict.fromkeys(groups))

    def _as_launched(self, group: CandidateGroup) -> CandidateGroup:
        """Return the group with its kernels, under the constraints of its launcher."""
        choice, dims, name = group.choice, group.dims, group.choice.framework
        ranks = self._data_ranks(dims)
        is_hybrid = choice.stage and choice.shard_group < ranks and not group.is_given
        request = Request(
            self.job,
            name,
            dims,
            group.loss,
            ranks,
            choice.shard_group if is_hybrid else None,
            edits_own_file=group.is_given or self._can_launch(name, dims),
            has_pairs=bool(self.tool and self.tool.sample_sequences > 1),
        )
        constraints = constraints_of(request, self.tool, self.user_keys)
        if group.is_given:  # The job's own options are already as its tool has them.
            kept = (pair for pair in constraints.overrides if not pair[0].startswith("sharding."))
            constraints = constraints._replace(overrides=tuple(kept))
        if any("bucket_size" in key or "bucket_cap" in key for key, _ in constraints.overrides):
            choice = choice._replace(bucket_size=None)
        return group._replace(choice=choice, constraints=constraints)

    def _own_reliefs(self, group: CandidateGroup) -> list[Relief]:
        """Return the framework's reliefs. Only the user's own framework offloads a split model."""
        name = group.choice.framework
        if group.is_given and not self.job.settings.sharding.options:
            return []
        if group.dims.enabled and name != self._own_name:
            return []
        return list(FRAMEWORKS[name].search_space.reliefs(group.choice, self.job))

    def _synced(self, group: CandidateGroup) -> list[CandidateGroup]:
        """Return the group with each relief that may cost no time, and so is always tried."""
        free = (r for r in self._own_reliefs(group) if "offload" not in r.name)
        return self._with_each(group, free) if group.accumulation > 1 else []

    def relieved(self, group: CandidateGroup, phase: str, lacks: str) -> list[CandidateGroup]:
        """Return the group with one more relief each, for a plan that does not fit in a phase.

        It `lacks` memory on the `device` or the `host`, or only the allocator's `margin`.
        """
        device, name = self.cluster.device, group.choice.framework
        may_expand = lacks == "margin" and device.strands_blocks and device.allocator == "default"
        if may_expand and (expanded := self._with_each(group, [EXPANDABLE])):
            return expanded
        tool = group.constraints.tool
        reliefs = [
            relief
            for relief in phase_reliefs(self.job, phase)
            if not tool or all(tool.can_set(name, *pair) for pair in relief.change)
        ]
        may_offload = lacks != "host" and "offload" not in self.user_keys
        if may_offload and phase in (*STEP_PHASES, "init", "evaluation"):
            reliefs += (relief for relief in self._own_reliefs(group) if "offload" in relief.name)
        return self._with_each(group, reliefs)

    def _with_each(self, group: CandidateGroup, reliefs: Iterable[Relief]) -> list[CandidateGroup]:
        """Return the group with each relief that sets a new key, and none that the user holds."""
        taken = {key for relief in group.reliefs for key, _ in relief.change}
        groups = []
        for relief in reliefs:
            keys = {key for key, _ in relief.change}
            if keys - taken and keys.isdisjoint(self.user_keys):
                rest = (own for own in group.reliefs if not set(own.change) <= set(relief.change))
                groups.append(group._replace(reliefs=tuple(sorted((*rest, relief)))))
        return groups

    def _trains_the_same(self, group: CandidateGroup) -> bool:
        """Return whether some tool could start it with the user's weights and numerics."""
        name, dims = group.choice.framework, group.dims
        is_own = self._can_launch(name, dims) and (self.tool or name == self._own_name)
        is_lost = self._is_fine_tuning and not is_own and cannot_fine_tune(name, dims.enabled)
        return group.constraints.is_possible and not is_lost

    def _is_asked(self, group: CandidateGroup) -> bool:
        name = group.choice.framework
        keys = {"sharding.shard_group", *(f"parallel.{each}" for each in group.dims.enabled)}
        keys |= {"training.loss"} if group.loss != self.job.workload.loss else set()
        keys |= {"sharding.framework"} if name != self._own_name else set()
        return not keys.isdisjoint(self.user_keys)

    @property
    def _own_name(self) -> str:
        return self.job.settings.sharding.framework

    @cached_property
    def _blocks(self) -> int:
        return _block_count(self.job)

    @cached_property
    def _is_fine_tuning(self) -> bool:
        return is_fine_tuning(self.job)

    def sequences_per_rank(self, dims: ParallelDims) -> int:
        """Return a data rank's sequences in a step, or 0 if the global batch does not divide."""
        each, left = divmod(self.global_batch, self.ranks // dims.ranks_per_replica)
        return 0 if left else each

    def check(self) -> None:
        """Raise a `ScenarioError` if the user asked for a value that no plan can have."""
        layouts = [(dims, choice) for _, dims, choices in self._layouts() for choice in choices]
        for key in ("sharding.stage", "sharding.shard_group"):
            offered = {getattr(choice, AXES[key]) for _, choice in layouts}
            if unused := set(self.axes.get(key, ())) - offered:
                raise ScenarioError(f"no framework in this search offers {min(unused)} here", key)
        batches = {self.sequences_per_rank(dims) for dims, _ in layouts}
        if batches == {0}:
            message = f"{self.global_batch} sequences do not divide between {self.ranks} ranks"
            raise ScenarioError(message, "--global-batch")
        if batches and not self.groups and min(batches - {0}) > _MOST_ACCUMULATION:
            message = (
                f"{self.global_batch:,} sequences take over {_MOST_ACCUMULATION:,} micro-batches "
                "a step, which is the limit; it counts sequences, and not tokens"
            )
            raise ScenarioError(message, "--global-batch")
        for size in self.axes.get("training.micro_batch", ()):
            if batches and all(each % size for each in batches - {0}):
                message = f"{size} does not divide a rank's batch of {min(batches - {0})}"
                raise ScenarioError(message, "training.micro_batch")
        for key, column in PARALLEL_AXES.items():
            taken = {getattr(group.dims, column) for group in self.groups}
            taken.add(self.job.cluster.dims.schedule or "1f1b")
            if unused := set(self.axes.get(key, ())) - taken:
                message = f"no plan in this search can have {min(unused)}; `zsim run` says why"
                raise ScenarioError(message, key)

    def recomputations(self, group: CandidateGroup) -> Sequence[Any]:
        """Return the values of `training.recompute` to try for a group."""
        name, own = group.choice.framework, self.job.workload.recompute
        each = self._blocks / (group.dims.pipeline * group.dims.virtual_stages)
        usual = (
            group.constraints.recomputations(each) or FRAMEWORKS[name].search_space.recomputations
        )
        if group.is_given and own not in usual:
            usual = (*usual, own)
        usual = usual if estimates_activations(self.job) else (own,)
        return self.axes.get("training.recompute", usual)

    def checkpoint_modes(self, group: CandidateGroup, cheapest_first: bool = False) -> list[Any]:
        """Return the checkpoint modes to try: the user's, then the usual or the cheapest."""
        name, stated = group.choice.framework, self.job.settings.checkpoint.mode
        own = [mode for mode in FRAMEWORKS[name].checkpoints if mode in _SAVES]
        if (tool := group.constraints.tool) and not tool.consolidates:
            own = [mode for mode in own if mode != "consolidated"]
        usual = sorted(own, key=_SAVES.index) if cheapest_first else own
        is_kept = name == self._own_name or (tool and not tool.consolidates)
        if is_kept and not (cheapest_first and stated == "consolidated"):
            usual = sorted(usual, key=lambda mode: mode != stated)
        return [mode or own[0] for mode in self.axes.get("checkpoint.mode", usual)]

    def _can_launch(self, framework: str, dims: ParallelDims) -> bool:
        return not self.tool or self.tool.launches(framework, dims.enabled)

    def is_own(self, group: CandidateGroup) -> bool:
        """Return whether the group keeps the user's framework."""
        name = group.choice.framework
        is_named = self.given and name == self.given.framework and FRAMEWORKS[name].launchable
        return bool(is_named) and (group.is_given or self._can_launch(name, group.dims))

    def point(self, group: CandidateGroup, recompute: Any, mode: Any) -> Point:
        """Return the run of a group's plan with this recomputation and checkpoint mode."""
        choice, extras = group.choice, self.extras[group.extras]
        training = {
            "micro_batch": group.micro_batch,
            "accumulation": group.accumulation,
            "recompute": recompute,
            "loss": group.loss,
        }
        overrides = {
            "cluster.ranks": self.ranks,
            **self._layout(group),
            **{f"training.{key}": value for key, value in training.items()},
            "checkpoint.mode": mode,
            **dict(group.constraints.overrides),
            **dict(pair for relief in group.reliefs for pair in relief.change),
        }
        if group.loss == FRAMEWORKS[choice.framework].loss:
            overrides["training.loss"] = None
        labels = {"ranks": self.ranks, **choice._asdict(), **columns_of(group.dims), **training}
        labels |= {"checkpoint": mode, "device": self.cluster.device.name}
        labels["own_framework"] = self.is_own(group)
        labels["also"] = ", ".join([*self._new_kernels(group), *(r.name for r in group.reliefs)])
        return Point(self.base, overrides | extras, labels | extras, is_plan=True)

    def _new_kernels(self, group: CandidateGroup) -> Iterator[str]:
        """Name the kernels that the plan changes, but for those that its loss or tool implies."""
        chosen, workload = dict(group.constraints.overrides), self.job.workload
        if chosen.get("training.compile") and not workload.compile:
            yield "compiled"
        if group.loss == "tiled" and chosen.get("training.kernels") == "fused" != workload.kernels:
            yield "fused kernels"
        if attention := chosen.get("training.attention"):
            yield f"{attention} attention"
        if "optimizer.implementation" in chosen:
            yield "fused optimizer"

    def conventions(self, name: str) -> Conventions:
        """Return a framework's conventions under its default options."""
        framework = FRAMEWORKS[name]
        return framework.conventions(self.job.settings, framework.options.model_construct())

    def parallel_section(self, name: str, dims: ParallelDims) -> dict[str, Any]:
        """Return a plan's `parallel` section. Unsearched keys stay where they have an effect."""
        own, section = self.job.settings.parallel, {n: getattr(dims, n) for n in dims.enabled}
        stays = name == self._own_name
        if dims.tensor > 1 and stays:
            section |= {"sequence": own.sequence, "tensor_overlap": own.tensor_overlap or None}
        if dims.context > 1 and stays and own.stated("context_exchange"):
            section["context_exchange"] = own.context_exchange
        if dims.pipeline > 1:
            chunks = dims.virtual_stages if dims.virtual_stages > 1 else None
            section |= {"schedule": dims.schedule, "virtual_stages": chunks}
        if dims.expert > 1:
            section["expert_tensor"] = 1
        fields = ParallelSection.model_fields
        return {key: section[key] for key in fields if section.get(key) is not None}

    def _layout(self, group: CandidateGroup) -> dict[str, Any]:
        choice, dims, name = group.choice, group.dims, group.choice.framework
        if group.is_given:
            is_all = choice.shard_group == self._data_ranks(dims)
            moved = FRAMEWORKS[name].batch_in_training(self.job)
            return moved | ({"sharding.shard_group": None} if is_all else {})
        keys = ("framework", "stage", "partition", "shard_group")
        section = {key: value for key in keys if (value := getattr(choice, key)) is not None}
        section["options"] = FRAMEWORKS[name].search_space.options(choice, dims, self.job)
        return {"sharding": section, "parallel": self.parallel_section(name, dims) or None}

    def _layouts(self) -> Iterator[tuple[str, ParallelDims, list[Choice]]]:
        own = ParallelDims(**columns_of(self.job.cluster.dims))
        if (given := self.given) and self.ranks % own.ranks_per_replica == 0:
            values = given._asdict() | own._asdict() | {"schedule": own.schedule or "1f1b"}
            if given.shard_group == self.job.data_group.size:
                given = given._replace(shard_group=self._data_ranks(own))
            asked = (key for key in (*LAYOUT_AXES, *PARALLEL_AXES) if key in self.axes)
            if all(values[AXES[key]] in self.axes[key] for key in asked):
                yield given.framework, own, [given]
        usual = [name for name, framework in FRAMEWORKS.items() if self._is_usual(framework)]
        for name in self.axes.get("sharding.framework", usual):
            supported, degrees = FRAMEWORKS[name].search_space, self.conventions(name).degrees
            for dims in _candidate_dims(self.job, self.cluster, supported, degrees, self.axes):
                yield name, dims, list(self._choices(name, dims))

    def _is_usual(self, framework: Framework) -> bool:
        is_named = framework.name == self._own_name
        can_run = set(framework.lacks).isdisjoint(features_of(self.job))
        return framework.launchable and ((framework.search_space.unasked and can_run) or is_named)

    def _choices(self, name: str, dims: ParallelDims) -> Iterator[Choice]:
        supported = FRAMEWORKS[name].search_space
        stages = [
            s for s in supported.stages if s in self.axes.get("sharding.stage", supported.stages)
        ]
        partitions = self.axes.get("sharding.partition", supported.partitions)
        usual = supported.buckets[-1:] if dims.enabled else supported.buckets
        buckets = self.axes.get("bucket_size", usual) if supported.buckets else [None]
        variants = supported.variants[:1] if dims.pipeline > 1 else supported.variants
        for stage, partition, size, variant in product(stages, partitions, buckets, variants):
            for shard_group in self._shard_groups(stage, supported.hybrid, dims):
                yield Choice(name, stage, partition, shard_group, size, variant)

    def _data_ranks(self, dims: ParallelDims) -> int:
        """Return the number of ranks along the data and context axes."""
        return self.ranks // (dims.tensor * dims.pipeline)

    def _shard_groups(self, stage: int, hybrid: bool, dims: ParallelDims) -> list[int]:
        data_ranks, node = self._data_ranks(dims), self.cluster.ranks_per_node
        natural, splits = data_ranks if stage else 1, hybrid and stage > 0
        smaller = [
            node * 4**n for n in range(8) if 1 < node * 4**n < data_ranks and not dims.enabled
        ]
        wanted = self.axes.get("sharding.shard_group", [natural, *smaller])
        return [g for g in wanted if not data_ranks % g and (g == natural or splits)]

    def _micro_batches(self, name: str, dims: ParallelDims) -> list[int]:
        each, own = self.sequences_per_rank(dims), self.job.settings.training.micro_batch
        length, most = self.job.workload.sequence_length, _MOST_MICRO_BATCH
        if dims.enabled:
            most = min(most, max(1, _MOST_TOKENS_ON_A_MESH * dims.context // length))
        possible = range(min(each, most), 0, -1)
        usual = [n for n in possible if n == each or own % n == 0 or n % 4 == 0 or n < 4]
        usual = [n for n in usual if not self.tool or n % self.tool.sample_sequences == 0]
        usual = usual if estimates_activations(self.job) else [own]
        wanted = self.axes.get("training.micro_batch", usual)
        longest = max(_MOST_ACCUMULATION, self.job.settings.training.accumulation)
        sizes = [size for size in wanted if each % size == 0 and 0 < each // size <= longest]
        if not dims.enabled:
            return sizes
        conventions, section = self.conventions(name), self.parallel_section(name, dims)
        if dims.schedule and dims.schedule not in conventions.schedules:
            return []
        parallel = ParallelSection(**{"context_exchange": conventions.exchanges[0], **section})
        inside = parallel.expert_tensor or (dims.tensor if conventions.splits_experts else 1)
        dims, model = dims._replace(expert_tensor=inside), self.job.model
        rules = partial(Rules, conventions, parallel, model.architecture, self._blocks, dims)
        return [n for n in sizes if not any(rules(self.ranks, each // n, length).violations())]

    def _losses(self, name: str, dims: ParallelDims) -> Sequence[str]:
        """Return the user's loss, or else the framework's, and the fused one if possible."""
        settings, framework = self.job.settings, FRAMEWORKS[name]
        if self.tool and self._can_launch(name, dims):
            can_fuse = "fused" in self.tool.losses
        else:
            can_fuse = framework.search_space.fuses_loss and not dims.enabled
        stays = can_fuse or ((self.tool or name == self._own_name) and self._can_launch(name, dims))
        usual = [(stays and settings.training.loss) or framework.loss]
        if can_fuse and _can_judge_splits(self.job):
            usual = list(dict.fromkeys([*usual, "fused"]))
        return self.axes.get("training.loss", usual)


def _can_judge_splits(job: Job) -> bool:
    """Return whether zsim can tell what other degrees, or a fused loss, would save."""
    return estimates_activations(job) and bool(job.model.architecture) and not job.model.traced_with


def columns_of(dims: ParallelDims) -> dict[str, Any]:
    """Return the searched fields by name."""
    return {name: getattr(dims, name) for name in _SEARCHED}


def _block_count(job: Job) -> int:
    return len(job.model.layers)


def _candidate_dims(
    job: Job,
    cluster: Cluster,
    supported: SearchSpace,
    degrees: Sequence[str],
    axes: Mapping[str, Sequence[Any]],
) -> Iterator[ParallelDims]:
    """Yield the usual or the user's values of these degrees. Some may break a rule."""
    usual, blocks, ranks = _usual_degrees(job, cluster), _block_count(job), cluster.ranks
    values = (
        [n for n in axes.get(f"parallel.{name}", usual[name]) if n == 1 or name in degrees]
        for name in ("tensor", "pipeline", "context", "expert")
    )
    for tensor, pipeline, context, expert in product(*values):
        if ranks % (tensor * pipeline * context):
            continue
        dims = ParallelDims(tensor, context, pipeline, expert)
        if pipeline == 1:
            yield dims
            continue
        for schedule in axes.get("parallel.schedule", supported.schedules):
            usual_chunks = _usual_chunks(blocks, pipeline, schedule, supported.most_chunks)
            for chunks in axes.get("parallel.virtual_stages", usual_chunks):
                yield dims._replace(virtual_stages=chunks, schedule=schedule)


def _usual_degrees(job: Job, cluster: Cluster) -> dict[str, list[int]]:
    """Return the degrees to try, or the scenario's own if zsim cannot judge a split."""
    model, names = job.model, ("tensor", "pipeline", "context", "expert")
    if not model.architecture or not _can_judge_splits(job):
        return {name: [getattr(job.cluster.dims, name)] for name in names}
    most = {
        "tensor": min(_MOST_TENSOR, cluster.ranks_per_domain),
        "pipeline": max(2, _block_count(job) // _LEAST_BLOCKS_A_RANK),
        "context": max(1, job.workload.sequence_length // _LEAST_LOCAL_TOKENS),
        "expert": model.architecture.experts,
    }
    return {name: [n for n in range(1, most[name] + 1) if cluster.ranks % n == 0] for name in names}


def _usual_chunks(blocks: int, ranks: int, schedule: str, most: int) -> list[int]:
    """Return up to four chunk counts that divide the blocks, with or without the two ends."""
    if schedule in V_SHAPED:
        return [2]
    counts = range(2, 1 if schedule == "gpipe" else most + 1)
    even = [n for n in counts if 0 in (blocks % (n * ranks), (blocks + 2) % (n * ranks))]
    several = sorted({even[0], even[len(even) // 2], even[-1]}) if even else []
    return several if schedule == "zero-bubble" else [1, *several]
