"""The ways in which each framework can save. The first is its usual one."""

from collections.abc import Callable, Mapping

from zsim.frameworks.checkpoints.consolidate import consolidate
from zsim.frameworks.checkpoints.sharded import save_shards
from zsim.frameworks.schedule import Schedule

Formats = Mapping[str, Callable[[Schedule], None]]

GENERIC: Formats = {"sharded": save_shards, "consolidated": consolidate}
DDP: Formats = {"sharded": save_shards, "consolidated": consolidate}
TORCH_ZERO: Formats = {"consolidated": consolidate, "sharded": save_shards}
FSDP: Formats = {"sharded": save_shards}
DEEPSPEED: Formats = {"sharded": save_shards}
MEGATRON: Formats = {"sharded": save_shards}
