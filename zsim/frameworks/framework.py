"""What a framework declares: its hooks, its checkpoints, and what a planner may choose."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from zsim.checkpointing.formats import DEFAULT_FORMATS, Formats
from zsim.io.units import MIB
from zsim.job.caveats import Caveats, Feature
from zsim.job.job import Job
from zsim.job.layout import Layout, map_of, partition_of, shard_ranks, zero_stage_of
from zsim.job.weights import Casting
from zsim.mesh import ParallelDims
from zsim.model.model import Model
from zsim.model.tensors import Tensors
from zsim.model.workload import Fp8Library
from zsim.parallel.conventions import Conventions
from zsim.scenario.options import Options
from zsim.scenario.remarks import Remarks
from zsim.scenario.settings import Settings
from zsim.training.hooks import Hooks
from zsim.training.stage import Stage

Change = dict[str, Any]
"""It maps a scenario's dotted keys to new values."""
StatedOptions = dict[str, Any]
"""These are a framework's options as a scenario states them, before they are checked."""
GRADIENT_BYTES = 2
"""A planned bucket's bytes are divided by this, for a framework that counts elements."""


class Choice(NamedTuple):
    """Says how one plan shards over the data ranks."""

    framework: str
    stage: int
    partition: Any
    shard_group: int
    bucket_size: int | None
    """The bytes of 16-bit gradients in a bucket."""
    variant: str


class Relief(NamedTuple):
    """Names a change that a plan may add to save memory."""

    name: str
    change: tuple[tuple[str, Any], ...]
    offloads: bool = False
    """Whether the optimizer's state and update move to the host."""


class Guarantees(NamedTuple):
    """Says what a framework is sure to hold and do under a choice. The default promises nothing.

    A search skips plans by these, so promising too much could lose the winner.
    """

    state_on_device: bool = False
    """Whether the device holds the weights, master copy and moments, sharded as the stage says."""
    whole_gradients: Literal["always", "once made"] | None = None
    """When a rank holds all its gradients unsharded, and adds each micro-batch's to them."""
    whole_weights: bool = False
    """Whether sharded weights stay gathered from their first forward to their last backward."""
    gathers: int = 0
    """How often each block's weights are gathered for one micro-batch."""
    copies: int = 0
    """How often as many bytes are copied on the device for one micro-batch."""
    meets: bool = False
    """Whether the data ranks exchange something in every micro-batch, even without `gathers`."""


def own_options(job: Job, framework: str, searched: Collection[str]) -> StatedOptions:
    """Return the options that the job states for this framework, but for the `searched` ones."""
    sharding = job.settings.sharding
    if sharding.framework != framework or not isinstance(sharding.options, Mapping):
        return {}
    return {key: value for key, value in sharding.options.items() if key not in searched}


def _unchanged_options(choice: Choice, _: ParallelDims, job: Job) -> StatedOptions:
    return own_options(job, choice.framework, searched=())


@dataclass(frozen=True, kw_only=True)
class SearchSpace:
    """Lists what the planner may choose under one framework."""

    stages: tuple[int, ...]
    options: Callable[[Choice, ParallelDims, Job], StatedOptions] = _unchanged_options
    """It returns a plan's options. The user's job keeps its others, if it names this framework."""
    guarantees: Callable[[Choice, ParallelDims, Job], Guarantees] = lambda *_: Guarantees()
    reliefs: Callable[[Choice, Job], Iterable[Relief]] = lambda *_: ()
    """It yields options that save memory. Those that offload are tried only where needed."""
    partitions: tuple[str | None, ...] = (None,)
    """None stands for the framework's own partition."""
    buckets: tuple[int, ...] = (25 * MIB, 200 * MIB)
    """Where the model is split, only the last is tried."""
    hybrid: bool = False
    """Whether the shard group can be less than all data ranks."""
    variants: tuple[str, ...] = ("",)
    """Under a pipeline, only the first is tried."""
    schedules: tuple[str, ...] = ("1f1b",)
    most_chunks: int = 10
    """The most chunks of the model on one pipeline rank."""
    recomputations: tuple[str | float, ...] = ("none", "selective", 0.5, "full")
    fuses_loss: bool = True
    """Whether the head and the loss can be one kernel where the model is not split."""
    unasked: bool = True
    """Whether it is searched even if the scenario names another framework."""


@dataclass(frozen=True, kw_only=True)
class Framework:
    """Declares one framework. Only `name`, `follows` and `hooks` have no default."""

    name: str
    follows: str
    """The software and version whose behaviour it reproduces."""
    build_hooks: Callable[[Job], Hooks]
    """It lays out one pipeline stage's part of the job, and returns that stage's hooks."""
    options: type[Options] = Options
    checkpoints: Formats = field(default_factory=DEFAULT_FORMATS.copy)
    search_space: SearchSpace = field(default=SearchSpace(stages=(), buckets=(), unasked=False))
    """What the planner may choose. By default it keeps the sharding that the scenario states."""
    launchable: bool = True
    """Whether it is software that can run a job, and not only a schedule on paper."""
    conventions: Callable[[Settings, Any], Conventions] = lambda *_: Conventions()
    """It returns how the framework uses a mesh, given the settings and the checked options."""
    options_behind: Callable[[Job, Collection[str]], list[str]] = lambda *_: []
    """It returns the keys of a job's options that state these fields of `parallel` again."""
    precision: str = "bf16-master"
    kernels: str = "eager"
    loss: str = "full"
    """This, `precision` and `kernels` are the framework's defaults for `training`."""
    compiles: bool = True
    """Whether a plan or a fix may turn on torch.compile."""
    fp8: Fp8Library = "torchao"
    casting: Casting = "to one dtype"
    caveats: Caveats = field(default_factory=dict)
    """The note that each of some fine-tuning options earns."""
    lacks: tuple[Feature, ...] = ()
    """The features that it cannot run. They are simulated with a note, but never planned."""
    fixes: Callable[[Layout], Iterable[Change]] = lambda _: ()
    """It yields changes that could lower this job's peak memory, the mildest first."""
    first_fixes: Callable[[Layout], Iterable[Change]] = lambda _: ()
    """It yields changes that remove a peak's cause. One that suffices is offered before any."""
    batch_in_training: Callable[[Job], Change] = lambda _: {}
    """It returns the change after which only `training` states the batch, and no option does."""
    configure: Callable[[Settings, Model, Path, Remarks], tuple[Settings, Any]] | None = None
    """It returns the checked options, with the settings as those options decide them."""


def gathering_for_muon(settings: Settings, model: Model, remarks: Remarks) -> Settings:
    """Return the settings of a framework that itself assembles the matrices that it shards."""
    optimizer, parallel = settings.optimizer, settings.parallel
    ranks = settings.cluster.ranks // (parallel.tensor * parallel.pipeline)
    if optimizer.stated("gather") or (settings.sharding.shard_group or ranks) <= 1:
        return settings
    if all(group.rule.couples != "matrix" for group in optimizer.build(model)):
        return settings
    remarks.assumptions["optimizer.gather"] = "all-gather"
    gathering = optimizer.model_copy(update={"gather": "all-gather"})
    return settings.model_copy(update={"optimizer": gathering})


def replicated_stage(job: Job, buckets: tuple[Tensors, ...] = ()) -> Stage:
    """Return a stage whose ranks all hold the whole state. A scenario that shards it is refused."""
    zero_stage = zero_stage_of(job, 0, [0])
    partition = partition_of(job, "replicated", fixed=True)
    ownership = map_of(job, partition, shard_ranks(job, zero_stage))
    layout = Layout(job, zero_stage, partition, ownership, job.precision.master_bytes)
    return Stage(job, layout, buckets=buckets)
