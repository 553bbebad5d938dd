"""The ways in which each framework saves. The first is its usual one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from zsim.errors import ScenarioError
from zsim.frameworks.checkpoints import files, gathered, sharded
from zsim.frameworks.checkpoints.consolidate import consolidate
from zsim.frameworks.checkpoints.files import Files
from zsim.frameworks.layout import Layout
from zsim.frameworks.loop import TrainingLoop
from zsim.program.operations import Copy
from zsim.schema import choose


@dataclass(frozen=True)
class Format:
    call: str
    """What the user's script calls."""
    save: Callable[[TrainingLoop, Files], Copy | None]
    """Gives the write, if it goes on behind the following steps."""
    files: Callable[[Layout], Files]
    reads: Literal["everything", "own file", "own ranges"]
    """What a rank loads to resume."""
    bound_to_ranks: str | None = None
    """Why it cannot be resumed on another rank count or map."""


Formats = Mapping[str, Format]

DISTRIBUTED = Format(
    "distributed checkpoint", sharded.save_distributed, files.distributed_files, "own ranges"
)
ASYNC = Format(
    "async distributed checkpoint", sharded.save_async, files.distributed_files, "own ranges"
)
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
    "each file holds one rank's flat slices; convert it with ds_to_universal first",
)
_FIRST_HOST = Format(
    "gathered on one host", gathered.save_on_first_host, files.one_file, "own ranges"
)
_EVERY_HOST = Format(
    "gathered on every host", gathered.save_on_every_host, files.distributed_files, "own ranges"
)

GENERIC: Formats = {"sharded": DISTRIBUTED, "consolidated": GATHERED, "async": ASYNC}
DDP: Formats = {"consolidated": _PLAIN, "sharded": DISTRIBUTED, "async": ASYNC}
TORCH_ZERO: Formats = {"consolidated": _CONSOLIDATED}
FSDP: Formats = GENERIC
DEEPSPEED: Formats = {"sharded": _PER_RANK}
MEGATRON: Formats = {
    "sharded": DISTRIBUTED,
    "consolidated": _FIRST_HOST,
    "async": ASYNC,
    "dp_reshardable": DISTRIBUTED,
    "fully_sharded_model_space": DISTRIBUTED,
    "dp_zero_gather_scatter": _FIRST_HOST,
    "fully_reshardable": _EVERY_HOST,
    "fully_reshardable_mem_efficient": _FIRST_HOST,
}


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
