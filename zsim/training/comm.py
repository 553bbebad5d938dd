"""The collectives that move gradients to their owners, and parameters back.

Each starts a collective on a communication stream and returns it, as with `async_op=True`; only the
two `sum_` functions wait. The tensors of one call all belong to one layout.
"""

from typing import Any

from zsim.hardware.collectives import EQUAL, among_replicas, within_group
from zsim.mesh import Counts, RankGroup
from zsim.model.tensors import Tensors, elements_of
from zsim.program.operations import Collective, Effect
from zsim.training.stage import Stage

_REPLICA_STREAM = "replica communication"


def all_reduce(stage: Stage, tensors: Tensors, size: int, **fields: Any) -> Collective:
    """Sum gradients over all the ranks that compute with these tensors."""
    fields |= {"effect": Effect.GRADIENT, "tensors": tensors}
    group = stage.layout_of(tensors).data_group
    return stage.out.collective("gradients", "all_reduce", size, group, **fields)


def reduce_scatter(
    stage: Stage, tensors: Tensors, size: int, owned: Counts | None = None, **fields: Any
) -> list[Collective]:
    """Sum gradients onto their owners, and under hybrid sharding all-reduce over the replicas.

    `owned` has each rank's elements of the buffer, unless it is cut equally.
    """
    out, layout = stage.out, stage.layout_of(tensors)
    shard, replicas = layout.shard_group, layout.replica_group
    effect = Effect.GRADIENT if replicas.size == 1 else Effect.PARTIAL_GRADIENT
    fields |= {"effect": effect, "tensors": tensors}
    fields["shares"] = EQUAL if owned is None else within_group(owned)
    scatter = out.collective("gradients", "reduce_scatter", size, shard, **fields)
    if replicas.size == 1:
        return [scatter]
    fields = {"effect": Effect.GRADIENT, "tensors": tensors, "after": (scatter,)}
    share = size // shard.size
    if owned is not None and owned.any():
        share = size * int(owned.max()) // int(owned.sum())
        fields["shares"] = among_replicas(stage.job.cluster, shard, owned)
    summed = out.collective("gradients", "all_reduce", share, replicas, _REPLICA_STREAM, **fields)
    return [scatter, summed]


def all_gather(stage: Stage, tensors: Tensors, size: int, **fields: Any) -> Collective:
    """Bring parameters from their owners to the whole shard group."""
    fields |= {"effect": Effect.PARAMETER, "tensors": tensors}
    group = stage.layout_of(tensors).shard_group
    return stage.out.collective("parameters", "all_gather", size, group, **fields)


def broadcast(
    stage: Stage, tensors: Tensors, size: int, owner: int, name: str = "parameters"
) -> Collective:
    """Send `owner`'s share of some parameters to the whole shard group."""
    fields: dict[str, Any] = {"effect": Effect.PARAMETER, "tensors": tensors}
    group = stage.layout_of(tensors).shard_group
    return stage.out.collective(
        name, "broadcast", size, group, root=owner, owners=(owner,), **fields
    )


def sum_over_tensor_group(
    stage: Stage, tensors: Tensors, width: float, effect: Effect = Effect.COPIES
) -> None:
    """Sum, and wait for, the gradients of weights that every tensor rank holds whole."""
    if partial := tuple(t for t in tensors if t.partial_gradient and t.trainable):
        size, group = round(elements_of(partial) * width), stage.job.mesh.group("tensor")
        _sum_copies(stage, "gradients of unsplit weights", partial, size, group, effect)


def sum_tied_gradients(stage: Stage, width: float, effect: Effect = Effect.COPIES) -> None:
    """Sum, and wait for, the gradients of an embedding that both ends of the pipeline hold."""
    job, pipeline = stage.job, stage.job.pipeline
    if job.tied:
        ends = job.mesh.group("pipeline").only(0, pipeline.rank_at(pipeline.length - 1))
        size = round(job.tied[0].elements * width)
        _sum_copies(stage, "gradients of the tied embedding", job.tied, size, ends, effect)


def _sum_copies(
    stage: Stage, name: str, tensors: Tensors, size: int, group: RankGroup, effect: Effect
) -> None:
    out = stage.out
    out.wait(out.collective(name, "all_reduce", size, group, effect=effect, tensors=tensors))
