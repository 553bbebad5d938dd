"""What a framework module declares."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zsim.frameworks.caveats import Caveats
from zsim.frameworks.checkpoints.formats import Formats
from zsim.frameworks.job import Job, Remarks
from zsim.frameworks.loop import TrainingLoop
from zsim.frameworks.options import Options
from zsim.frameworks.parallel.conventions import Conventions
from zsim.frameworks.weights import Casting
from zsim.model.tensors import Model
from zsim.model.workload import Fp8Library
from zsim.scenario.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Framework:
    name: str
    follows: str
    """The software and version whose behaviour it reproduces."""
    options: type[Options]
    loop: Callable[[Job], TrainingLoop]
    """Is given each pipeline rank's part of the job."""
    checkpoints: Formats
    conventions: Callable[[Settings, Any], Conventions] = lambda *_: Conventions()
    """On a mesh, given the settings and the checked options."""
    precision: str = "bf16-master"
    kernels: str = "eager"
    loss: str = "full"
    """With `precision` and `kernels`, the defaults of `training`."""
    fp8: Fp8Library = "torchao"
    casting: Casting = "none"
    caveats: Caveats = field(default_factory=dict)
    """The note that each of some fine-tuning options earns."""
    configure: Callable[[Settings, Model, Path, Remarks], tuple[Settings, Any]] | None = None
    """For options that also decide other settings: gives those settings and the checked options."""
