"""The sync of an RL step: whole tensors are gathered from their owners, and given to the engine."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from zsim.generation.engine import Engine
from zsim.generation.replica import WIDTH
from zsim.job.rollout import Rollout
from zsim.mesh import RankGroup
from zsim.model.tensors import Segment, Tensor, Tensors
from zsim.program.operations import COMPUTE, Category
from zsim.scenario.rl import SyncSection
from zsim.training.stage import Stage

NAME = "weights for the engine"


def write_sync(stage: Stage, rollout: Rollout) -> None:
    """Write a stage's part of the sync. As in the tools, every rank sees every tensor whole."""
    out, job, sync = stage.out, stage.job, rollout.section.sync
    bucket = out.allocate("sync bucket", Category.COMMUNICATION, sync.bucket, largest=0)
    for piece in _pieces(sync, (s for chunk in job.chunks for s in chunk.segments)):
        _gather(stage, piece, sync)
    if job.pipeline.ranks > 1:
        _between_stages(stage, sync)
    size = WIDTH * sum(t.elements for t in _sent(sync, job.whole.model.tensors))
    if rollout.section.engine.ranks:
        _broadcast(stage, rollout.engine, size)
    else:
        stage.copy_on_device("copy into the engine", size // rollout.engine.replica.tensor)
    out.free(bucket)


def _broadcast(stage: Stage, engine: Engine, size: int) -> None:
    """Rank 0 sends the weights to all the engine's own ranks, and the other trainers wait."""
    out, cluster, step = stage.out, stage.job.cluster, stage.out.passes[-1].step
    if not stage.job.pipeline_rank:
        out.begin(step, "sync", np.arange(cluster.ranks) == 0)
        alone, outside = RankGroup(1, axis="engine"), (len(engine.ranks), engine.receiving(size))
        out.collective(NAME, "broadcast", size, alone, COMPUTE, root=0, outside=outside)
    out.begin(step, "sync")
    out.collective("barrier", "all_reduce", 1, cluster.world, COMPUTE)


def _sent(sync: SyncSection, tensors: Iterable[Tensor]) -> Tensors:
    return tuple(t for t in tensors if t.is_adapter or sync.gather != "adapters")


def _pieces(sync: SyncSection, segments: Iterable[Segment]) -> Iterator[Tensors]:
    """Yield each segment's tensors, or those of each part of the model. A tied one comes once."""
    ordered, seen = list(segments), set[Tensor]()
    step = -(-len(ordered) // sync.parts) if sync.gather in ("model", "adapters") else 1
    for first in range(0, len(ordered), step):
        tensors = dict.fromkeys(t for s in ordered[first : first + step] for t in s.tensors)
        if piece := _sent(sync, (t for t in tensors if t not in seen)):
            yield piece
        seen.update(tensors)


def _whole_bytes(stage: Stage, tensor: Tensor) -> int:
    return round(math.prod(tensor.whole_shape) * stage.layout.stored_width_of(tensor))


def _held(stage: Stage, tensors: Tensors, sync: SyncSection) -> tuple[int, int]:
    """Return the bytes that are whole at once, and those of the largest tensor among them."""
    sizes = [_whole_bytes(stage, t) for t in tensors] or [0]
    return max(sizes) if sync.gather == "tensor" else sum(sizes), max(sizes)


def _gather(stage: Stage, piece: Tensors, sync: SyncSection) -> None:
    """All-gather over the owners, and then over each axis of the mesh that cuts the tensors."""
    out, mesh = stage.out, stage.job.mesh
    is_sharded = stage.layout.shards_parameters and stage.ownership.ranks > 1
    cut = tuple(t for t in piece if is_sharded or t.shape != t.whole_shape)
    size, largest = _held(stage, cut, sync)
    whole = out.allocate(f"gathered {NAME}", Category.PARAMETER, size, largest=largest)

    def all_gather(tensors: Tensors, size: float, **fields: object) -> None:
        calls = 1 if sync.gather == "block" else len(tensors)
        out.collective(NAME, "all_gather", round(size), stream=COMPUTE, calls=calls, **fields)  # type: ignore[arg-type]

    for tensors in stage.by_layout(piece) if stage.layout.shards_parameters else ():
        layout = stage.layout_of(tensors)
        size = layout.stored_bytes(tensors, stage.padded_elements)
        if layout.parameter_space == "host":
            out.copy("parameters to device", size // layout.shard_group.size, "pcie")
        all_gather(tensors, size, group=layout.shard_group, shares=stage.gather_buffer(tensors)[1])
    for are_experts, axes in ((False, ("tensor",)), (True, ("expert_tensor", "expert"))):
        if own := tuple(t for t in cut if t.is_expert is are_experts and t.shape != t.whole_shape):
            all_gather(own, sum(_whole_bytes(stage, t) for t in own), group=mesh.group(*axes))
    out.free(whole)


def _between_stages(stage: Stage, sync: SyncSection) -> None:
    """Each pipeline stage broadcasts its tensors to the others."""
    job, out = stage.job, stage.out
    assert job.chunk_table
    shape, group = (
        (job.workload.micro_batch, job.workload.sequence_length),
        job.mesh.group("pipeline"),
    )
    for root in range(job.pipeline.ranks):
        chunks = job.chunk_table.of_stage(root, "trained", *shape)
        pieces = list(_pieces(sync, (s for chunk in chunks for s in chunk.segments)))
        if not (tensors := [t for piece in pieces for t in piece]):
            continue
        held, largest = max(_held(stage, piece, sync) for piece in pieces)
        out.scratch(f"gathered {NAME}", Category.PARAMETER, held, largest=largest)
        size = sum(_whole_bytes(stage, t) for t in tensors)
        out.collective(NAME, "broadcast", size, group, COMPUTE, root=root, calls=len(tensors))
