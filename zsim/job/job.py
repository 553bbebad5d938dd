"""A scenario with every name resolved and every default filled in."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from zsim.hardware.cluster import Cluster
from zsim.job.chunks import Chunk, ChunkTable, Role
from zsim.job.rollout import Rollout
from zsim.mesh import Mesh, RankGroup
from zsim.model.local import local_model
from zsim.model.model import Model
from zsim.model.operators.loss import FUSED_LOSSES
from zsim.model.optimizers import ParameterGroup
from zsim.model.precision import Precision
from zsim.model.tensors import Tensor, Tensors
from zsim.model.workload import Workload
from zsim.parallel.schedules import Pipeline
from zsim.samples.batches import Batches
from zsim.scenario.data import EvaluationSection
from zsim.scenario.remarks import Remarks
from zsim.scenario.settings import Settings

_SHORT_RUN = 10
"""A run of no more steps than this is simulated in full."""


@dataclass(frozen=True)
class Job:
    """This is the whole job, or one pipeline stage's part, which is what a framework is given."""

    settings: Settings
    options: Any
    """The framework's own settings, checked."""
    folder: Path
    model: Model
    groups: tuple[ParameterGroup, ...]
    cluster: Cluster
    workload: Workload
    remarks: Remarks
    pipeline: Pipeline
    part_of: "Job | None" = None
    pipeline_rank: int = 0
    chunk_table: ChunkTable | None = None
    """Only a stage's part has one."""
    batches: Batches | None = None
    """With `data.lengths`, these are an epoch's micro-batches, and the workload is one of them."""
    rollout: Rollout | None = None
    """With `rl`, this comes before each step's updates, whose micro-batches are `batches`."""
    first_steps: int = 4
    """Of a long run without jitter, only so many steps are simulated before the last one."""

    @property
    def written_steps(self) -> Sequence[int]:
        """Return the numbers of the steps that are simulated. Any others would repeat them."""
        steps = self.settings.training.steps
        if self.cluster.jitter or steps <= max(_SHORT_RUN, self.first_steps):
            return range(1, steps + 1)
        return [*range(1, self.first_steps + 1), steps]

    @property
    def devices(self) -> int:
        """Return all the devices that are paid for: the ranks, and an RL engine's own."""
        rl = self.settings.rl
        return self.cluster.ranks + ((rl.engine.ranks or 0) if rl else 0)

    @property
    def whole(self) -> "Job":
        """Return the job that this is a part of, or the job itself."""
        return self.part_of or self

    @cached_property
    def chunks(self) -> tuple[Chunk, ...]:
        """Return a stage's chunks of the trained model, at the scenario's own batch shape."""
        return self.chunks_of("trained", self.workload.micro_batch, self.workload.sequence_length)

    def chunks_of(
        self, role: Role, sequences: int, length: int, document: int | None = None
    ) -> tuple[Chunk, ...]:
        """Return a stage's chunks of either model, for a micro-batch of any shape."""
        table = self.chunk_table
        return (
            table.of_stage(self.pipeline_rank, role, sequences, length, document) if table else ()
        )

    @property
    def mesh(self) -> Mesh:
        """Return the mesh that the ranks stand on."""
        return self.cluster.mesh

    @property
    def data_group(self) -> RankGroup:
        """Return the ranks that hold the same dense weights."""
        return self.mesh.group("data", "context")

    @cached_property
    def tied(self) -> Tensors:
        """Return a stage's trainable copies of a weight that both ends of the pipeline use."""
        copies = [t for module in self.model.modules for t in module.tensors if t.copy_of]
        both = {*copies, *(t.copy_of for t in copies)}
        return tuple(t for t in self.model.trainable if t in both)

    @property
    def splits_model(self) -> bool:
        """Return whether any rank computes with less than the whole model."""
        copies = min(self.data_group.size, self.mesh.size("expert_data"))
        return copies < self.cluster.ranks

    @cached_property
    def precision(self) -> Precision:
        """Return the dtypes of what is trained: the workload's, unless adapters have their own."""
        dtypes = {tensor.dtype for tensor in self.whole.model.trainable}
        return self.workload.precision.for_trained(dtypes.pop() if len(dtypes) == 1 else None)

    @property
    def global_batch(self) -> int:
        """Return the sequences in one step, over all ranks."""
        training = self.settings.training
        return training.micro_batch * training.accumulation * self.mesh.size("data")

    @property
    def length_limit(self) -> int:
        """Return the length at which samples are cut."""
        return self.batches.loader.limit if self.batches else self.workload.sequence_length

    @property
    def evaluation(self) -> EvaluationSection:
        """Return the evaluation's settings, or their defaults if the job does not evaluate."""
        return self.settings.evaluation or EvaluationSection()

    @property
    def evaluation_length(self) -> int:
        """Return the tokens in each evaluated sequence. A trace has only its own length."""
        if self.model.traced_with:
            return self.workload.sequence_length
        return self.evaluation.sequence_length or self.length_limit

    @cached_property
    def evaluation_workload(self) -> Workload:
        """Return how the evaluation runs a full micro-batch. Kept logits rule a fused loss out."""
        own, section = self.workload, self.evaluation
        return replace(
            own,
            micro_batch=section.micro_batch,
            sequence_length=self.evaluation_length,
            loss="full" if section.keeps_logits and own.loss in FUSED_LOSSES else own.loss,
            recompute="none",
            recomputed_blocks=None,
            inputs=self.settings.training.inputs if self.model.patching else own.inputs,
            document_length=self.settings.training.document_length,
            evaluates=True,
        )

    @property
    def knows_activations(self) -> bool:
        """Return whether activation memory is stated or can be worked out."""
        return self.settings.training.activation_memory is not None or bool(self.model.graphs)

    def only(self, kept: Collection[Tensor]) -> "Job":
        """Return the job with the state of some tensors alone. The model keeps all its modules."""
        if len(kept) == len(self.model.tensors):
            return self
        model = replace(
            self.model,
            tensors=tuple(t for t in self.model.tensors if t in kept),
            ready_order=tuple(t for t in self.model.ready_order if t in kept),
        )
        groups = (replace(g, tensors=tuple(t for t in g.tensors if t in kept)) for g in self.groups)
        return replace(self, model=model, groups=tuple(groups))


def split_into_stages(whole: Job) -> list[Job]:
    """Return a job for each pipeline stage, whose model is what one of its ranks computes with."""
    model, pipeline = local_model(whole.model, whole.workload), whole.pipeline
    groups = whole.groups if model is whole.model else _groups(whole, model)
    stated = whole.settings.training.activation_memory
    evaluated = local_model(whole.model, whole.evaluation_workload), whole.evaluation_workload
    device = whole.cluster.device
    table = ChunkTable(model, whole.workload, device, pipeline, stated, *evaluated)
    local = replace(whole, model=model, groups=groups, part_of=whole, chunk_table=table)
    stages = (replace(local, pipeline_rank=rank) for rank in range(pipeline.ranks))
    return [job.only({t for chunk in job.chunks for t in chunk.tensors}) for job in stages]


def _groups(whole: Job, model: Model) -> tuple[ParameterGroup, ...]:
    """Return the parameter groups. A tied weight's copy joins the group of its original."""
    workload = replace(whole.workload, split=replace(whole.workload.split, untied=False))
    groups = whole.settings.optimizer.build(local_model(whole.model, workload))
    group_of = {t.name: group.name for group in groups for t in group.tensors}
    return tuple(
        replace(
            group,
            tensors=tuple(
                t for t in model.tensors if group_of[(t.copy_of or t).name] == group.name
            ),
        )
        for group in groups
    )
