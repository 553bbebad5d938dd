"""Each training tool's module declares a `Tool`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from zsim.gaps import Overrides
from zsim.job.job import Job
from zsim.jobfiles.fsdp_dialects import TRAINER, FsdpDialect
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
from zsim.mesh import ParallelDims


class Request(NamedTuple):
    """A tool is asked whether it can launch the user's job in this way."""

    job: Job
    framework: str
    dims: ParallelDims
    loss: str
    data_ranks: int
    """This counts the ranks along the data and context axes."""
    shard_group: int | None
    """This is None unless the plan shards over only some of the data ranks."""
    edits_own_file: bool
    """If false, the tool gets a new job file."""
    has_pairs: bool


@dataclass(frozen=True, kw_only=True)
class Tool:
    """A tool has a reader, a writer, and limits on the plans that it can launch."""

    name: str
    detect: Callable[[ParsedJob], bool]
    """This says whether a job is the tool's. The last of `job_file.TOOLS` to say so reads it."""
    read: Callable[[ParsedJob], None]
    """This fills in the job's draft scenario from its keys."""
    write: Callable[[ParsedJob, PlannedSettings], None]
    """This sets the keys that the plan changes."""
    frameworks: tuple[str, ...]
    degrees: tuple[str, ...] = ()
    """It can set these keys of `parallel` above 1."""
    recomputations: tuple[str | float, ...] | None = ("none", "full")
    """It can express these values of `training.recompute`, or with None any."""
    recomputes_by_chunk: bool = False
    """If true, a share must be a whole number of blocks in each pipeline chunk."""
    losses: tuple[str, ...] = ("full",)
    optimizers: tuple[str, ...] = ("adamw",)
    has_fp8: bool = False
    """This, `optimizers` and `losses` say what a new job file can have."""
    consolidates: bool = True
    """Whether it can gather a checkpoint on one rank."""
    imposes: Callable[[Request], Overrides | None] = lambda _: {}
    """This returns the settings that it decides for itself, or None if it cannot start the plan."""
    can_set: Callable[[str, str, Any], bool] = lambda *_: False
    """This says whether, under a framework, it can give a key of the other phases a value."""
    fine_tunes: bool = True
    """If true, a new job file can have adapters, frozen weights or a reference model."""
    sample_sequences: int = 1
    """This is 2 if the user's job trains on pairs, which no micro-batch may split."""
    fsdp_dialect: FsdpDialect = TRAINER
    """This says how it reads an `fsdp_config`, if it has one."""
    refuses_repeated_keys: bool = False
    """If true, its loader stops at a key that a config states twice. Else the last counts."""
    blank: tuple[str, str] | None = None
    """These are the name and text of a job file with no settings yet."""

    def launches(self, framework: str, degrees: Collection[str]) -> bool:
        """Return whether it can launch this framework with these degrees above 1."""
        offered = () if framework == "ddp" else self.degrees
        return framework in self.frameworks and {*degrees} <= {*offered}
