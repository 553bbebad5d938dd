"""The formats in which Megatron saves. The first is its usual one."""

from dataclasses import replace

from zsim.frameworks.checkpoints import files, gathered, obstacles, sharded
from zsim.frameworks.checkpoints.formats import ASYNC, DISTRIBUTED, Format, Formats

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

FORMATS: Formats = {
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
