"""A scenario with every name resolved and every default filled in."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zsim.frameworks.pipeline.chunks import Chunk
from zsim.frameworks.pipeline.schedules import Pipeline
from zsim.hardware.cluster import Cluster
from zsim.mesh import Mesh, RankGroup
from zsim.model.model import Model
from zsim.model.optimizers import ParameterGroup
from zsim.model.precision import Precision
from zsim.model.tensors import Tensor, Tensors
from zsim.model.workload import Workload
from zsim.scenario.settings import Settings

if TYPE_CHECKING:
    from zsim.frameworks.layout import Layout


@dataclass
class Remarks:
    warnings: list[str] = field(default_factory=list)
    """Probably not what the user wants."""
    notes: list[str] = field(default_factory=list)
    """Worth knowing to read the answer."""
    assumptions: dict[str, str] = field(default_factory=dict)
    """Defaults that shaped the answer, by scenario key."""

    def drop_repeats(self) -> None:
        """Several pipeline ranks may have had the same to say."""
        self.warnings = list(dict.fromkeys(self.warnings))
        self.notes = list(dict.fromkeys(self.notes))


@dataclass(frozen=True)
class Job:
    """The whole job, or one pipeline rank's part, which is what a framework is given."""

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
    chunks: tuple[Chunk, ...] = ()
    """Of a part."""
    saved_by: tuple["Layout", ...] = ()
    """The layouts of the job whose checkpoint this one resumes, if that is another job."""

    @property
    def whole(self) -> "Job":
        return self.part_of or self

    @property
    def mesh(self) -> Mesh:
        return self.cluster.mesh

    @property
    def data_group(self) -> RankGroup:
        """The ranks that hold the same dense weights."""
        return self.mesh.group("data", "context")

    @cached_property
    def tied(self) -> Tensors:
        """A part's trainable copies of a weight that both ends of the pipeline use."""
        copies = [t for module in self.model.modules for t in module.tensors if t.copy_of]
        both = {*copies, *(t.copy_of for t in copies)}
        return tuple(t for t in self.model.trainable if t in both)

    @property
    def splits_model(self) -> bool:
        """Whether any rank computes with less than the whole model."""
        copies = min(self.data_group.size, self.mesh.size("expert_data"))
        return copies < self.cluster.ranks

    @cached_property
    def precision(self) -> Precision:
        """Of what is trained. It is the workload's unless adapters have a dtype of their own."""
        return self.workload.precision.for_trained(self.whole.model.trainable[0].dtype)

    @property
    def global_batch(self) -> int:
        """Sequences in one step, over all ranks."""
        training = self.settings.training
        return training.micro_batch * training.accumulation * self.mesh.size("data")

    @property
    def knows_activations(self) -> bool:
        return self.settings.training.activation_memory is not None or bool(self.model.graphs)

    def only(self, kept: Collection[Tensor]) -> "Job":
        """With the state of some tensors alone. The model keeps all its modules."""
        if len(kept) == len(self.model.tensors):
            return self
        model = replace(
            self.model,
            tensors=tuple(t for t in self.model.tensors if t in kept),
            ready_order=tuple(t for t in self.model.ready_order if t in kept),
        )
        groups = (replace(g, tensors=tuple(t for t in g.tensors if t in kept)) for g in self.groups)
        return replace(self, model=model, groups=tuple(groups))
