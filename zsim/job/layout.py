"""Where a job's state lives: the ownership map, and how the framework stores its shares."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from zsim.io.errors import ScenarioError
from zsim.job.job import Job
from zsim.mesh import Counts, RankGroup
from zsim.model.local import local_model
from zsim.model.optimizers import ParameterGroup, orthogonalization_seconds, update_cost
from zsim.model.precision import Amount, sized
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.model.timing import streaming_seconds
from zsim.partition.balance import round_robin_warnings
from zsim.partition.choice import Partition, make_map
from zsim.partition.ownership import OwnershipMap
from zsim.partition.strategies import PartitionRequest
from zsim.program.operations import Space


@dataclass(frozen=True)
class Layout:
    """A layout places one stage's dense tensors, or its experts. Vectors cover one shard group."""

    job: Job
    """The part of the job whose tensors these are."""
    zero_stage: int
    """What is sharded: 0 nothing, 1 optimizer state, 2 gradients too, 3 parameters too."""
    partition: Partition
    ownership: OwnershipMap
    master_width: int
    """Bytes per element of the master copy."""
    pads_master: bool = True
    pads_moments: bool = True
    """Whether the master copy and the moments cover a shard's padding too."""
    state_space: Space = "device"
    parameter_space: Space = "device"
    """Where the optimizer's state rests, and where sharded parameters do."""
    offloads_some: bool = False
    """Whether the framework's own optimizer moves a part of that state to the host."""
    buffers: Literal["cut equally", "cut as owned", "padded to the largest share"] = "cut equally"
    """How the ranks share a buffer of parameters that they all-gather."""
    gathers_reference_whole: bool = False
    """Whether a sharded reference model is one unit, which is gathered all at once."""
    master_is_parameter: bool = False
    """Whether the stored shard serves as both, with compute copies cast from it."""
    optimizer_sees: Literal["tensors", "flat pieces", "flat groups"] = "tensors"
    """What the optimizer is given: a rank's part of each tensor, with or without its shape, or
    one vector for each group."""
    flats: tuple[Tensors, ...] = ()
    """The tensors of each such vector, where a group is several of them."""
    workers: dict[str, int] = field(default_factory=dict)
    """The rank that orthogonalizes each matrix, where Muon sends it to one."""
    of_experts: bool = False

    @property
    def pipeline_rank(self) -> int:
        """Return the pipeline stage that holds these tensors."""
        return self.job.pipeline_rank

    @cached_property
    def data_group(self) -> RankGroup:
        """Return the ranks that compute with these same tensors."""
        return self.job.mesh.group("expert_data") if self.of_experts else self.job.data_group

    @cached_property
    def shard_group(self) -> RankGroup:
        """Return the ranks that divide one copy of the state among them."""
        return self.data_group.split(self.ownership.ranks)[0]

    @cached_property
    def replica_group(self) -> RankGroup:
        """Return the ranks that own the same shard, under hybrid sharding."""
        return self.data_group.split(self.ownership.ranks)[1]

    def per_rank(self, values: Counts) -> Counts:
        """Return a vector over the shard group as one over all ranks, with 0 in other stages."""
        spread = values[self.shard_group.position_of(np.arange(self.job.cluster.ranks))]
        return np.where(self.job.mesh.coordinates("pipeline") == self.pipeline_rank, spread, 0)

    @property
    def shards_parameters(self) -> bool:
        """Return whether ranks keep only their own shard of the parameters."""
        return self.zero_stage == 3

    @property
    def stored_width(self) -> int:
        """Return the bytes per element of the trained parameters between steps."""
        return self.master_width * self.master_is_parameter or self.job.precision.parameter_bytes

    def stored_width_of(self, tensor: Tensor) -> float:
        """Return the same for one tensor, which may have a dtype of its own."""
        has_own_dtype = tensor.dtype == "fp32" or (tensor.dtype and not tensor.trainable)
        return self.job.precision.width_of(tensor) if has_own_dtype else self.stored_width

    def stored_bytes(self, tensors: Iterable[Tensor], count: Callable[[Tensors], Amount]) -> Amount:
        """Return the bytes, between steps, of the elements that `count` gives."""
        return sized(tensors, self.stored_width_of, count)

    def stored_parameter_bytes(self, tensors: Tensors | None = None) -> Counts:
        """Return the bytes that each rank keeps of `tensors`, or of all parameters."""
        tensors = self.job.model.tensors if tensors is None else tensors
        if self.shards_parameters:
            return self.stored_bytes(tensors, self.ownership.stored)
        return np.full(self.ownership.ranks, self.stored_bytes(tensors, elements_of))

    def state_elements(self, tensors: Tensors) -> Counts:
        """Return the elements of `tensors` for which each rank keeps moments."""
        return (
            self.ownership.stored(tensors) if self.pads_moments else self.ownership.owned(tensors)
        )

    def flat_elements(self, tensors: Tensors) -> list[Counts]:
        """Return the same for each flat vector in which the optimizer is given them."""
        chosen = set(tensors)
        flats = (tuple(t for t in flat if t in chosen) for flat in self.flats or (tensors,))
        return [self.state_elements(flat) for flat in flats]

    def master_bytes(self) -> Counts:
        """Return the bytes of each rank's master copy."""
        count = self.ownership.stored if self.pads_master else self.ownership.owned
        return count(self.job.model.trainable) * self.master_width


def zero_stage_of(job: Job, default: int, allowed: Collection[int]) -> int:
    """Return the scenario's ZeRO stage or the `default`, and refuse one that is not `allowed`."""
    sharding = job.settings.sharding
    if sharding.stage is not None and sharding.stage not in allowed:
        stages = " or ".join(map(str, allowed))
        message = (
            f"{sharding.framework} is stage {stages} here, not {sharding.stage}; remove this key"
        )
        raise ScenarioError(message, "sharding.stage")
    return default if sharding.stage is None else sharding.stage


def shard_ranks(job: Job, zero_stage: int, hybrid: bool = True) -> int:
    """Return the size of the shard group. Only a `hybrid` framework can keep several copies."""
    stated, ranks = job.settings.sharding.shard_group, job.data_group.size
    default = ranks if zero_stage else 1
    if stated and ranks % stated:
        along = "" if ranks == job.cluster.ranks else " along data and context"
        raise ScenarioError(
            f"must divide the {ranks} ranks{along}, and {stated} does not", "sharding.shard_group"
        )
    if stated and stated != default and not (zero_stage and hybrid):
        what = job.settings.sharding.framework if zero_stage else "stage 0"
        raise ScenarioError(
            f"is always {default} under {what}; remove this key", "sharding.shard_group"
        )
    return stated or default


class ShardSet(NamedTuple):
    """These tensors are sharded over one group, and so will share a `Layout`."""

    job: Job
    shard_ranks: int
    of_experts: bool


def shard_sets_of(
    job: Job, zero_stage: int, hybrid: bool = True, apart: bool = True
) -> list[ShardSet]:
    """Return the dense tensors, and then the experts if those have a data group of their own.

    Without `apart`, experts that are not spread over ranks count as dense.
    """
    ranks, mesh = shard_ranks(job, zero_stage, hybrid), job.mesh
    own_group = apart and mesh.group("expert_data") != job.data_group
    experts = {t for t in job.model.tensors if t.is_expert}
    if not experts or not (own_group or mesh.size("expert") > 1):
        return [ShardSet(job, ranks, False)]
    copies, holders = job.data_group.size // ranks, mesh.size("expert_data")
    if zero_stage and holders % copies:
        raise ScenarioError(
            f"makes {copies} copies of the state, which cannot be spread over the {holders} "
            "ranks that hold each expert",
            "sharding.shard_group",
        )
    return [
        ShardSet(job.only(set(job.model.tensors) - experts), ranks, False),
        ShardSet(job.only(experts), holders // copies if zero_stage else 1, True),
    ]


def partition_of(job: Job, default: str, fixed: bool = False) -> Partition:
    """Return the scenario's partition. A framework with a `fixed` one refuses the others."""
    partition = job.settings.sharding.partition.or_default(default)
    if fixed and partition.name != default:
        message = (
            f"{job.settings.sharding.framework} uses {default} here; generic takes any partition"
        )
        raise ScenarioError(message, "sharding.partition")
    return partition


def map_of(job: Job, partition: Partition, ranks: int, **request: Any) -> OwnershipMap:
    """Partition the model. `request` overrides the usual flats, buckets and alignment."""
    flats = request.setdefault("flats", tuple(group.trainable for group in job.groups))
    request.setdefault("buckets", flats)
    group_of = {tensor: group for group in job.groups for tensor in group.tensors}
    request["weight"] = lambda tensor: state_weight(job, group_of[tensor], tensor)
    request["update_weight"] = lambda tensor: update_weight(job, group_of[tensor], tensor)
    request["elsewhere"] = lambda: _names_elsewhere(job)
    groups = {group.name: group.tensors for group in job.groups}
    asked = PartitionRequest(
        ranks=ranks, tensors=job.model.tensors, groups=tuple(groups.values()), **request
    )
    ownership = make_map(partition, asked, groups, job.folder)
    job.remarks.warnings.extend(round_robin_warnings(partition, ownership, job.model))
    return ownership


def _names_elsewhere(job: Job) -> set[str]:
    everything = local_model(job.whole.model, job.workload).tensors if job.splits_model else ()
    return {t.name for t in everything} - {t.name for t in job.model.tensors}


def require_whole(job: Job, ownership: OwnershipMap, what: str) -> None:
    """Refuse a map that splits any tensor, since `what` cannot run on it."""
    for tensor in job.model.tensors:
        if tensor in ownership and ownership.is_split(tensor):
            message = f"{what} keeps tensors whole, and this splits {tensor.name!r}; use generic"
            raise ScenarioError(message, "sharding.partition")


def state_weight(job: Job, group: ParameterGroup, tensor: Tensor) -> int:
    """Return a tensor's bytes of optimizer state. Plain SGD counts one for each element."""
    moments = len(group.rule.moments) * group.moment_width(job.precision)
    return tensor.elements * max(job.precision.master_bytes + moments, 1)


def joined(matrix: Tensor) -> Tensor:
    """Return a matrix as it is once the other tensor ranks' pieces have been joined to it."""
    return replace(matrix, shape=matrix.shape[:-2] + matrix.whole_shape[-2:])


def update_weight(job: Job, group: ParameterGroup, tensor: Tensor) -> int:
    """Return the nanoseconds that it takes to update the whole tensor."""
    device, implementation = job.cluster.device, job.settings.optimizer.implementation
    traffic, launches = update_cost(group, implementation, job.precision, device)
    given = tensor if job.settings.optimizer.gather == "none" else joined(tensor)
    matrix = orthogonalization_seconds(given, device) if group.rule.couples == "matrix" else 0.0
    return round(1e9 * (streaming_seconds(traffic * tensor.elements, device) + launches + matrix))
