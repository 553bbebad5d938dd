"""The ways in which each framework saves. The first is its usual one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from zsim.errors import ScenarioError
from zsim.frameworks.checkpoints import files, gathered, obstacles, sharded
from zsim.frameworks.checkpoints.consolidate import consolidate
from zsim.frameworks.checkpoints.files import Files, Saved
from zsim.frameworks.layout import Layout
from zsim.frameworks.loop import TrainingLoop
from zsim.hardware.cluster import Counts
from zsim.program.operations import Copy
from zsim.schema import choose


@dataclass(frozen=True)
class Format:
    call: str
    """What the user's script calls."""
    save: Callable[[TrainingLoop, Saved], Copy | None]
    """Gives the write, if it goes on behind the following steps."""
    files: Callable[[Layout], Files]
    """Of one layout's tensors."""
    reads: Literal["everything", "own file", "own ranges", "data group's state", "scattered state"]
    """What a rank loads to resume. One rank of each data group loads `scattered state`."""
    obstacle: obstacles.Obstacle = obstacles.none
    note: str = ""
    resume: Callable[[TrainingLoop, Counts], None] | None = None
    """A framework with a loader of its own writes the resume, given what each rank reads."""

    def of(self, layouts: Sequence[Layout]) -> Saved:
        return Saved(layouts, files.summed(map(self.files, layouts)))


Formats = Mapping[str, Format]

DISTRIBUTED = Format(
    "distributed checkpoint", sharded.save_distributed, files.distributed_files, "own ranges"
)
ASYNC = replace(DISTRIBUTED, call="async distributed checkpoint", save=sharded.save_async)
GATHERED = Format("gathered full state dict", gathered.save_gathered, files.one_file, "everything")
ONLY_TARGET = Format(
    "torch.save of one rank's own state", sharded.save_alone, files.targets_own_file, "everything"
)
_CONSOLIDATED = Format("consolidate_state_dict", consolidate, files.one_file, "everything")
_PLAIN = Format("torch.save on one rank", sharded.save_alone, files.one_file, "everything")
_PER_RANK = Format(
    "save_checkpoint",
    sharded.save_deepspeed,
    files.deepspeed_files,
    "own file",
    obstacles.another_map,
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
    if not layout.job.settings.checkpoint.only_target:
        return chosen
    if layout.shards_parameters:
        raise ScenarioError("in stage 3 one rank lacks the weights too", "checkpoint.only_target")
    return ONLY_TARGET
