"""What a framework module declares."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zsim.frameworks.caveats import Caveats, Feature
from zsim.frameworks.checkpoints.formats import Formats
from zsim.frameworks.job import Job, Remarks
from zsim.frameworks.layout import Layout
from zsim.frameworks.loop import TrainingLoop
from zsim.frameworks.offers import Offer
from zsim.frameworks.options import Options
from zsim.frameworks.parallel.conventions import Conventions
from zsim.frameworks.weights import Casting
from zsim.model.model import Model
from zsim.model.workload import Fp8Library
from zsim.scenario.settings import Settings

Change = dict[str, Any]
"""New values for a scenario, by dotted key."""


@dataclass(frozen=True, kw_only=True)
class Framework:
    name: str
    follows: str
    """The software and version whose behaviour it reproduces."""
    options: type[Options]
    loop: Callable[[Job], TrainingLoop]
    """Is given each pipeline rank's part of the job."""
    checkpoints: Formats
    offer: Offer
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
    savings: Callable[[Layout], Iterable[Change]] = lambda _: ()
    """Its own settings that could lower this job's peak, the mildest first."""
    batch_in_training: Callable[[Job], Change] = lambda _: {}
    """Where its options can state the batch too: the change after which `training` alone does."""
    configure: Callable[[Settings, Model, Path, Remarks], tuple[Settings, Any]] | None = None
    """For options that also decide other settings: gives those settings and the checked options."""
