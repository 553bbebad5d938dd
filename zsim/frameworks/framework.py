"""What a framework module declares."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zsim.frameworks.checkpoints.formats import Formats
from zsim.frameworks.job import Job, Remarks
from zsim.frameworks.loop import TrainingLoop
from zsim.frameworks.options import Options
from zsim.model.tensors import Model
from zsim.scenario.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Framework:
    name: str
    follows: str
    """The software and version whose behaviour it reproduces."""
    options: type[Options]
    loop: Callable[[Job], TrainingLoop]
    checkpoints: Formats
    precision: str = "bf16-master"
    """The default."""
    configure: Callable[[Settings, Model, Path, Remarks], tuple[Settings, Any]] | None = None
    """For options that also decide other settings: gives those settings and the checked options."""
