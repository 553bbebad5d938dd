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
_BUCKETS = replace(DISTRIBUTED, files=files.bucket_files, obstacle=obstacles.other_buffers)
_GATHERED_BUCKETS = Format(
    "gathered on one host",
    gathered.save_through_first_device,
    files.gathered_bucket_files,
    "scattered state",
    obstacles.other_buffers,
)
_EVERY_HOST = Format(
    "gathered on every host",
    gathered.save_on_every_host,
    files.model_space_files,
    "data group's state",
    obstacles.other_owners,
)

GENERIC: Formats = {"sharded": DISTRIBUTED, "consolidated": GATHERED, "async": ASYNC}
DDP: Formats = {"consolidated": _PLAIN, "sharded": DISTRIBUTED, "async": ASYNC}
TORCH_ZERO: Formats = {"consolidated": _CONSOLIDATED}
FSDP: Formats = GENERIC
DEEPSPEED: Formats = {"sharded": _PER_RANK}
MEGATRON: Formats = {
    "sharded": _BUCKETS,
    "consolidated": _GATHERED_BUCKETS,
    "async": replace(_BUCKETS, call=ASYNC.call, save=sharded.save_async_own_files),
    "dp_reshardable": _BUCKETS,
    "fully_sharded_model_space": replace(
        DISTRIBUTED,
        files=files.model_space_files,
        obstacle=obstacles.other_owners,
        note="Megatron-Core 0.16.1 refuses the flattened ranges of fully_sharded_model_space; it "
        "is simulated as it was meant to work.",
    ),
    "dp_zero_gather_scatter": _GATHERED_BUCKETS,
    "fully_reshardable": _EVERY_HOST,
    "fully_reshardable_mem_efficient": replace(
        _EVERY_HOST,
        call=_GATHERED_BUCKETS.call,
        save=gathered.save_on_first_host,
        files=files.gathered_model_space_files,
    ),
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
