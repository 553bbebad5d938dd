"""A scenario with every name resolved and every default filled in."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zsim.hardware.cluster import Cluster
from zsim.model.optimizers import ParameterGroup
from zsim.model.precision import Precision
from zsim.model.tensors import Model
from zsim.model.workload import Workload
from zsim.scenario.settings import Settings


@dataclass
class Remarks:
    warnings: list[str] = field(default_factory=list)
    """Probably not what the user wants."""
    notes: list[str] = field(default_factory=list)
    """Worth knowing to read the answer."""
    assumptions: dict[str, str] = field(default_factory=dict)
    """Defaults that shaped the answer, by scenario key."""


@dataclass(frozen=True)
class Job:
    settings: Settings
    options: Any
    """The framework's own settings, checked."""
    folder: Path
    model: Model
    groups: tuple[ParameterGroup, ...]
    cluster: Cluster
    workload: Workload
    remarks: Remarks

    @property
    def precision(self) -> Precision:
        return self.workload.precision

    @property
    def global_batch(self) -> int:
        """Sequences in one step, over all ranks."""
        training = self.settings.training
        return training.micro_batch * training.accumulation * self.cluster.ranks

    @property
    def knows_activations(self) -> bool:
        return self.settings.training.activation_memory is not None or bool(self.model.graphs)
