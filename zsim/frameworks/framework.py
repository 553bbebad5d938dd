"""What a framework declares: its hooks, its checkpoints, and what a planner may choose."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from zsim.checkpointing.formats import Formats
from zsim.io.units import MIB
from zsim.job.caveats import Caveats, Feature
from zsim.job.job import Job
from zsim.job.layout import Layout
from zsim.job.weights import Casting
from zsim.mesh import ParallelDims
from zsim.model.model import Model
from zsim.model.workload import Fp8Library
from zsim.parallel.conventions import Conventions
from zsim.scenario.options import Options
from zsim.scenario.remarks import Remarks
from zsim.scenario.settings import Settings
from zsim.training.hooks import Hooks

Change = dict[str, Any]
"""New values for a scenario, by dotted key."""


Stated = dict[str, Any]
"""Options as a scenario states them."""
GRADIENT_BYTES = 2
"""Per element, wherever a bucket's size is turned into a count."""


class Choice(NamedTuple):
    """How a plan shards over data."""

    framework: str
    stage: int
    partition: Any
    shard_group: int
    bucket_size: int | None
    """In bytes of 16-bit gradients."""
    variant: str


class Guarantees(NamedTuple):
    """What a framework is sure to hold and to do under a choice. The default promises nothing.

    A search skips plans by these, so promising too much could lose the winner.
    """

    state_on_device: bool = False
    """The weights, their master copy and the moments, sharded as the stage says."""
    whole_gradients: Literal["always", "once made"] | None = None
    """When a rank holds all its gradients unsharded, and adds each micro-batch's to them."""
    whole_weights: bool = False
    """Whether sharded weights stay gathered from their first forward to their last backward."""
    gathers: int = 0
    """Of each block's weights, for every micro-batch."""
    copies: int = 0
    """On the device, of as many bytes as a block's weights, for every micro-batch."""


@dataclass(frozen=True, kw_only=True)
class SearchSpace:
    stages: tuple[int, ...]
    options: Callable[[Choice, ParallelDims, Job], Stated]
    """Given the user's job, whose other options stay if it names this framework."""
    guarantees: Callable[[Choice, ParallelDims, Job], Guarantees]
    partitions: tuple[str | None, ...] = (None,)
    """None is the framework's own."""
    buckets: tuple[int, ...] = (25 * MIB, 200 * MIB)
    """Where the model is split, only the last is tried."""
    hybrid: bool = False
    """Whether the shard group can be less than all data ranks."""
    variants: tuple[str, ...] = ("",)
    """Under a pipeline, only the first is tried."""
    schedules: tuple[str, ...] = ("1f1b",)
    most_chunks: int = 10
    """Per pipeline rank."""
    recomputations: tuple[str | float, ...] = ("none", "selective", 0.5, "full")
    fuses_loss: bool = True
    """Whether the head and the loss can be one kernel where the model is not split."""
    unasked: bool = True
    """Whether it is searched even if the scenario names another framework."""


def own_options(job: Job, framework: str, searched: Collection[str]) -> Stated:
    """Those that the job states for this framework, but for the `searched` ones."""
    sharding = job.settings.sharding
    if sharding.framework != framework or not isinstance(sharding.options, Mapping):
        return {}
    return {key: value for key, value in sharding.options.items() if key not in searched}


@dataclass(frozen=True, kw_only=True)
class Framework:
    name: str
    follows: str
    """The software and version whose behaviour it reproduces."""
    options: type[Options]
    hooks: Callable[[Job], Hooks]
    """It lays out one pipeline stage's part of the job, and returns that stage's hooks."""
    checkpoints: Formats
    search_space: SearchSpace
    """What a search for plans may choose."""
    launchable: bool = True
    """Whether it is software that can run a job, and not only a schedule on paper."""
    conventions: Callable[[Settings, Any], Conventions] = lambda *_: Conventions()
    """On a mesh, given the settings and the checked options."""
    options_behind: Callable[[Job, Collection[str]], list[str]] = lambda *_: []
    """The keys of a job's options that state some fields of `parallel` a second time."""
    precision: str = "bf16-master"
    kernels: str = "eager"
    loss: str = "full"
    """With `precision` and `kernels`, the defaults of `training`."""
    fp8: Fp8Library = "torchao"
    casting: Casting = "none"
    caveats: Caveats = field(default_factory=dict)
    """The note that each of some fine-tuning options earns."""
    lacks: tuple[Feature, ...] = ()
    """Those that it cannot run. They are simulated with a note, but no search moves a job here."""
    fixes: Callable[[Layout], Iterable[Change]] = lambda _: ()
    """Its own settings that could lower this job's peak, the mildest first."""
    batch_in_training: Callable[[Job], Change] = lambda _: {}
    """Where its options can state the batch too: the change after which `training` alone does."""
    configure: Callable[[Settings, Model, Path, Remarks], tuple[Settings, Any]] | None = None
    """For options that also decide other settings: gives those settings and the checked options."""
