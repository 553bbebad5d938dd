"""What a checkpoint format is, PyTorch's own formats, and the choice of one for a job."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from zsim.checkpointing.export import (
    gather_before_saving,
    gather_on_every_device,
    gather_on_host,
    merge_files,
)
from zsim.checkpointing.files import (
    Files,
    Saved,
    distributed_files,
    one_file,
    summed,
    targets_own_file,
    weights_file,
)
from zsim.checkpointing.full_state import load_by_broadcast, save_tensor_by_tensor
from zsim.checkpointing.loading import (
    load_chunks,
    load_files,
    reads_everything,
    reads_own_files,
    reads_own_ranges,
)
from zsim.checkpointing.resharding import chunks_read
from zsim.checkpointing.saving import save_alone, save_async, save_distributed
from zsim.io.errors import ScenarioError
from zsim.io.schema import choose
from zsim.job.layout import Layout
from zsim.mesh import Counts
from zsim.program.operations import Copy
from zsim.training.stage import Stage


@dataclass(frozen=True)
class Format:
    """Says how a checkpoint is saved, what its files hold, and how it is loaded."""

    call: str
    """What the user's script calls."""
    save: Callable[[Stage, Saved], Copy | None]
    """It writes the save, and returns the write if that goes on behind the following steps."""
    files: Callable[[Layout], Files]
    """It returns the bytes that each rank writes of one layout's tensors."""
    reads: Callable[[Saved], Counts]
    """It returns the bytes that each rank reads to resume."""
    resume: Callable[[Stage, Counts], bool | None]
    """It writes the resume from those bytes, and returns True if later steps hold more memory."""
    obstacle: Callable[[Sequence[Layout], Sequence[Layout]], str | None] = lambda *_: None
    """It returns why the second layouts cannot load what the first saved, if they cannot."""
    merge: Callable[[Stage, Saved], None] = merge_files
    """It writes the offline export."""
    gather_on_save: Callable[[Stage, Saved], None] = gather_before_saving
    """It writes `checkpoint.gather_on_save`. The framework's usual format decides for all modes."""
    note: str = ""

    def of(self, layouts: Sequence[Layout]) -> Saved:
        """Return the checkpoint that a job with these layouts writes."""
        return Saved(layouts, summed(map(self.files, layouts)))


Formats = Mapping[str, Format]
"""A framework lists its formats by `checkpoint.mode`. The first is its usual one."""

DISTRIBUTED = Format(
    "distributed checkpoint", save_distributed, distributed_files, reads_own_ranges, load_chunks
)
ASYNC = replace(DISTRIBUTED, call="async distributed checkpoint", save=save_async)
TORCH_SAVE = Format("torch.save on one rank", save_alone, one_file, reads_everything, load_files)
_ONLY_TARGET = replace(
    TORCH_SAVE, call="torch.save of one rank's own state", files=targets_own_file
)
_GATHERED = Format(
    "gathered full state dict", save_tensor_by_tensor, one_file, reads_own_files, load_by_broadcast
)
DEFAULT_FORMATS = {"sharded": DISTRIBUTED, "consolidated": _GATHERED, "async": ASYNC}


def mode_of(layout: Layout, formats: Formats) -> str:
    """Return the scenario's `checkpoint.mode`, or else the framework's usual one."""
    stated = layout.job.settings.checkpoint.mode or next(iter(formats))
    return choose(stated, {**formats, **DEFAULT_FORMATS}, "mode", "checkpoint.mode")


def format_of(layout: Layout, formats: Formats) -> Format:
    """Return the job's format. A mode that the framework lacks gets the default, with a note."""
    mode, settings = mode_of(layout, formats), layout.job.settings.checkpoint
    gather = next(iter(formats.values())).gather_on_save
    if settings.weights_only:
        return replace(_GATHERED, call="save of the weights alone", save=gather, files=weights_file)
    chosen = {**DEFAULT_FORMATS, **formats}[mode]
    if mode not in formats:
        note = (
            f"{layout.job.settings.sharding.framework} has no {mode} save of its own. PyTorch's "
            f"{chosen.call} is simulated, which the training script would have to write itself."
        )
        chosen = replace(chosen, note=note)
    if settings.only_target:
        if layout.shards_parameters:
            message = "in stage 3 one rank lacks the weights too"
            raise ScenarioError(message, "checkpoint.only_target")
        chosen = _ONLY_TARGET
    if not settings.gather_on_save:
        return chosen

    def save(stage: Stage, saved: Saved) -> Copy | None:
        gather(stage, saved)
        return chosen.save(stage, saved)

    return replace(chosen, save=save)


def bytes_read(chosen: Format, saved: Saved, written_by: Sequence[Layout] = ()) -> Counts:
    """Return what each rank reads to resume its own checkpoint, or one `written_by` another job."""
    if written_by and chosen.reads is reads_own_ranges:
        return chunks_read(written_by, saved.layouts).total
    return chosen.reads(saved)


def export(stage: Stage, chosen: Format, saved: Saved) -> None:
    """Write the export that the scenario asks for."""
    ways = {
        "offline": chosen.merge,
        "every-device": gather_on_every_device,
        "gather": gather_on_host,
    }
    ways[stage.job.settings.checkpoint.export](stage, saved)
