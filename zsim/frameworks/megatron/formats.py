"""The formats in which Megatron saves. The first is its usual one."""

from dataclasses import replace

import numpy as np

from zsim.checkpointing import files, gathered, obstacles, sharded
from zsim.checkpointing.formats import ASYNC, DISTRIBUTED, Format, Formats
from zsim.frameworks.megatron import resuming
from zsim.program.operations import Category
from zsim.training.stage import Stage


def _save_own_files(stage: Stage, saved: files.Saved) -> None:
    """Write a distributed checkpoint, for which offloaded state needs no copy on the host."""
    out, written = stage.out, saved.files
    if not (offloaded := resuming.offloaded_bytes(stage)).any():
        sharded.save_distributed(stage, saved)
        return
    sharded.agree(stage, "save plan")
    size = written.total - np.minimum(
        offloaded // stage.layout.replica_group.size, written.optimizer
    )
    size *= not stage.job.cluster.device.unified_memory
    held = out.allocate("host copies", Category.CHECKPOINT, size, "host")
    out.copy("copy to host", size, "pcie")
    out.copy("write", written.total, "storage", releases=(held,))


_BUCKETS = replace(
    DISTRIBUTED,
    save=_save_own_files,
    files=files.bucket_files,
    obstacle=obstacles.other_buffers,
    resume=resuming.load_own_ranges,
)
_GATHERED_BUCKETS = Format(
    "gathered on one host",
    gathered.save_through_first_device,
    files.gathered_bucket_files,
    "scattered state",
    obstacles.other_buffers,
    resume=resuming.load_and_scatter,
)
_EVERY_HOST = Format(
    "gathered on every host",
    gathered.save_on_every_host,
    files.model_space_files,
    "data group's state",
    obstacles.other_owners,
    resume=resuming.load_whole_state,
)

FORMATS: Formats = {
    "sharded": _BUCKETS,
    "consolidated": _GATHERED_BUCKETS,
    "async": replace(_BUCKETS, call=ASYNC.call, save=sharded.save_async_own_files),
    "dp_reshardable": _BUCKETS,
    "fully_sharded_model_space": replace(
        _BUCKETS,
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
