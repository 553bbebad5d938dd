"""The scenario's `checkpoint` section."""

from typing import Annotated

from pydantic import Field

from zsim.io.schema import Index, Seconds, Section, one_of
from zsim.model.precision import Dtype

_Span = Annotated[Seconds, Field(gt=0)]
_STARTS = ("meta", "every-rank", "one-rank", "every-device")
_RESUMES = ("none", "host", "device", "in-place")
_EXPORTS = ("none", "gather", "every-device", "offline")


class CheckpointSection(Section):
    """This section says how the job starts, saves, resumes and exports."""
    mode: str | None = None
    """`consolidated`, `sharded`, `async` or a Megatron format; the default is the framework's."""
    target_rank: Index = 0
    """The rank that collects a consolidated save or an export."""
    callers: Annotated[tuple[Index, ...], Field(min_length=1)] | None = None
    """The ranks that call save; the default is all."""
    only_target: bool = False
    """The target writes its own optimizer's state, and no other rank's."""
    exclude_frozen_parameters: bool = False
    """Save only what is trained, as Hugging Face's Trainer does with adapters."""
    staging: Annotated[str, one_of("kind of memory", "pageable", "pinned")] | None = None
    """An `async` save's memory: new `pageable` (PyTorch's default), or `pinned` (Megatron's)."""
    timeout: _Span = 600
    """How long a collective may wait. PyTorch gives NCCL ten minutes."""
    start: Annotated[str, one_of("start-up", *_STARTS)] = "meta"
    """Who first holds the whole model: `every-rank`, `one-rank`, `every-device`; `meta` is none."""
    start_dtype: Dtype | None = None
    """The dtype of that first copy; the default is the one in which parameters are stored."""
    save_in_turns: bool | None = None
    """A full state dict's weights are freed before its state is gathered. Off under `fsdp1`."""
    gather_on_save: bool = False
    """Each save first gathers and writes the full weights, as Hugging Face's Trainer does."""
    resume: Annotated[str, one_of("way to resume", *_RESUMES)] = "none"
    """Load it through the `host` (the default with `tokens`), to the `device`, or `in-place`."""
    export: Annotated[str, one_of("way to export", *_EXPORTS)] = "none"
    """Write full weights: `gather` them on a host or `every-device`, or merge files `offline`."""
    interval: _Span | None = None
    """Training time between saves, to compare with the best interval."""
    stall: _Span | None = None
    """A measured stall per save, in place of the simulated one, for the interval."""
    restart_time: Seconds = 300
    """The time from a failure until the new job starts to load its checkpoint."""
    time_between_failures: _Span | None = None
    """The whole job's mean time between failures; the default is 50,000 hours / ranks."""
