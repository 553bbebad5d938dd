"""What a framework offers a search for plans, and how a choice is written in its own options."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from zsim.frameworks.job import Job
from zsim.mesh import ParallelDims
from zsim.units import MIB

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


class Habits(NamedTuple):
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
class Offer:
    stages: tuple[int, ...]
    options: Callable[[Choice, ParallelDims, Job], Stated]
    """Given the user's job, whose other options stay if it names this framework."""
    habits: Callable[[Choice, ParallelDims, Job], Habits]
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
