"""The arguments of `FullyShardedDataParallel`."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import BeforeValidator

from zsim.io.schema import choose, one_of
from zsim.model.precision import Dtype
from zsim.scenario.options import Options

_STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2")
_BY_SPELLING = {name.lower().lstrip("_"): name for name in _STRATEGIES}


def _strategy(value: object) -> str:
    spelling = str(value).strip().removeprefix("ShardingStrategy.").lstrip("_")
    return _BY_SPELLING[choose(spelling, _BY_SPELLING, "strategy")]


def _offload(value: object) -> object:
    return value.get("offload_params") if isinstance(value, Mapping) else value


class Fsdp1Options(Options):
    """These are the wrapper's arguments, and those of its mixed precision."""

    sharding_strategy: Annotated[str, BeforeValidator(_strategy)] = "FULL_SHARD"
    """`FULL_SHARD`, `SHARD_GRAD_OP`, `NO_SHARD`, `HYBRID_SHARD` or `_HYBRID_SHARD_ZERO2`."""
    use_orig_params: bool = False
    """The optimizer sees each tensor's piece; tensors are aligned, and may be frozen singly."""
    param_dtype: Dtype | None = None
    """The dtype of gathered parameters; a 16-bit one implies an fp32 master copy."""
    reduce_dtype: Dtype | None = None
    """The dtype of the reduce-scatter; the default is the precision's gradient dtype."""
    cpu_offload: Annotated[bool, BeforeValidator(_offload)] = False
    """Shards, gradients and the update are on the host; the first two in pinned blocks."""
    no_sync: bool = False
    """All micro-batches but the last keep whole gradients and reduce nothing, as under Trainer."""
    backward_prefetch: Annotated[
        str, one_of("prefetch", "backward_pre", "backward_post", "no_prefetch")
    ] = "backward_pre"
    """When backward gathers the next unit: before this one's gradients, after them, or last."""
    wrap: Annotated[str, one_of("wrapping", "blocks", "none")] = "blocks"
    """The units beside the root. With `none` the whole model is one flat parameter."""

    ignored: ClassVar = {
        "forward_prefetch": "the CPU's running ahead gathers the next unit anyway",
        "buffer_dtype": "zsim's models list no buffers",
        "sync_module_states": "start-up only; set checkpoint.start",
        "device_id": "start-up only",
        "limit_all_gathers": "at most two units are gathered at once; false is a gap",
    }
    refused: ClassVar = {
        "auto_wrap_policy": "a policy object (set wrap)",
        "ignored_modules": "parameters left out of sharding",
        "mixed_precision": "a policy object (give its param_dtype and reduce_dtype as options)",
    }

    @property
    def keeps_parameters(self) -> bool:
        """Return whether a unit stays gathered from its forward to its backward."""
        return self.sharding_strategy not in ("FULL_SHARD", "HYBRID_SHARD")
