"""The ways in which each framework saves. The first is its usual one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from zsim.checkpointing import files, obstacles, one_file, resuming, sharded
from zsim.checkpointing.consolidate import consolidate
from zsim.checkpointing.files import Files, Saved
from zsim.checkpointing.full_weights import gather_before_saving
from zsim.io.errors import ScenarioError
from zsim.io.schema import choose
from zsim.job.layout import Layout
from zsim.mesh import Counts
from zsim.program.operations import Copy
from zsim.training.stage import Stage

Reads = Literal[
    "everything",
    "what it wrote",
    "all weights",
    "own file",
    "own ranges",
    "data group's state",
    "scattered state",
]
"""What a rank loads to resume. With `all weights`, the rank that wrote the state loads that too.
One rank of each data group loads `scattered state`."""


@dataclass(frozen=True)
class Format:
    call: str
    """What the user's script calls."""
    save: Callable[[Stage, Saved], Copy | None]
    """Gives the write, if it goes on behind the following steps."""
    files: Callable[[Layout], Files]
    """Of one layout's tensors."""
    reads: Reads
    obstacle: obstacles.Obstacle = obstacles.none
    note: str = ""
    resume: Callable[[Stage, Counts], bool | None] = field(kw_only=True)
    """It writes the resume from what each rank reads. True means that later steps hold more."""

    def of(self, layouts: Sequence[Layout]) -> Saved:
        return Saved(layouts, files.summed(map(self.files, layouts)))


Formats = Mapping[str, Format]

DISTRIBUTED = Format(
    "distributed checkpoint",
    sharded.save_distributed,
    files.distributed_files,
    "own ranges",
    resume=resuming.load_chunks,
)
ASYNC = replace(DISTRIBUTED, call="async distributed checkpoint", save=sharded.save_async)
GATHERED = Format(
    "gathered full state dict",
    one_file.save_tensor_by_tensor,
    files.one_file,
    "what it wrote",
    resume=one_file.load_by_broadcast,
)
_PLAIN = Format(
    "torch.save on one rank",
    sharded.save_alone,
    files.one_file,
    "everything",
    resume=resuming.load_files,
)
ONLY_TARGET = replace(
    _PLAIN, call="torch.save of one rank's own state", files=files.targets_own_file
)
_CONSOLIDATED = replace(
    _PLAIN,
    call="consolidate_state_dict",
    save=consolidate,
    resume=resuming.load_into_zero_redundancy,
)
_PER_RANK = Format(
    "save_checkpoint",
    sharded.save_deepspeed,
    files.deepspeed_files,
    "own file",
    obstacles.another_map,
    resume=resuming.load_files,
)

GENERIC: Formats = {"sharded": DISTRIBUTED, "consolidated": GATHERED, "async": ASYNC}
DDP: Formats = {"consolidated": _PLAIN, "sharded": DISTRIBUTED, "async": ASYNC}
TORCH_ZERO: Formats = {"consolidated": _CONSOLIDATED}
FSDP: Formats = GENERIC
DEEPSPEED: Formats = {"sharded": _PER_RANK}


def mode_of(layout: Layout, formats: Formats) -> str:
    stated = layout.job.settings.checkpoint.mode or next(iter(formats))
    return choose(stated, {**formats, **GENERIC}, "mode", "checkpoint.mode")


def format_of(layout: Layout, formats: Formats) -> Format:
    """A mode that the framework lacks is simulated the generic way."""
    chosen = {**GENERIC, **formats}[mode_of(layout, formats)]
    settings = layout.job.settings.checkpoint
    if settings.only_target:
        if layout.shards_parameters:
            message = "in stage 3 one rank lacks the weights too"
            raise ScenarioError(message, "checkpoint.only_target")
        chosen = ONLY_TARGET
    if not settings.gather_on_save:
        return chosen

    def save(stage: Stage, saved: Saved) -> Copy | None:
        gather_before_saving(stage, saved)
        return chosen.save(stage, saved)

    return replace(chosen, save=save)
