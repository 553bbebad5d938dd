"""The arguments of `fully_shard`, and how the model is wrapped."""

from typing import Annotated, ClassVar

from pydantic import BeforeValidator

from zsim.io.schema import Count, Index, one_of
from zsim.model.precision import NF4, NF4_DOUBLE, Dtype
from zsim.model.tensors import Tensor
from zsim.scenario.options import Options

_WRAPPINGS = ("blocks", "blocks-and-ends", "ends", "none")


def _not_a_mesh_size(value: object) -> object:
    if type(value) is int:
        raise ValueError("zsim does not model resharding to a smaller mesh; use true or false")
    return value


class Fsdp2Options(Options):
    """These are the arguments of `fully_shard` and of its policies."""

    reshard_after_forward: Annotated[bool, BeforeValidator(_not_a_mesh_size)] | None = None
    """Whether backward gathers units again. Left out: all but the root; none in a pipeline."""
    param_dtype: Dtype | None = None
    """The dtype of gathered parameters; a 16-bit one implies an fp32 master copy."""
    reduce_dtype: Dtype | None = None
    """The dtype of the reduce-scatter; the default is the precision's gradient dtype."""
    requires_gradient_sync: bool = True
    """False: all micro-batches but the last keep whole gradients and reduce nothing."""
    forward_prefetch: Index = 1
    """Units gathered ahead in forward. One is what the CPU's running ahead gives."""
    backward_prefetch: Index = 1
    """Units gathered ahead in backward."""
    offload_policy: Annotated[str, one_of("trained", "none", "cpu")] = "none"
    """`cpu`: shards, gradients and the update are on the host."""
    pin_memory: bool = True
    """Each offloaded shard and gradient takes the next power of two. Copies are timed as pinned."""
    wrap: Annotated[str, one_of("wrapping", *_WRAPPINGS)] = "blocks"
    """The units beside the root: `blocks`, `ends` (embedding; head), `blocks-and-ends`, `none`."""
    quant_storage: Annotated[str, one_of("storage", "float", "uint8")] = "float"
    """What 4-bit weights are packed in. accelerate leaves `uint8` ones whole on every rank."""
    loss_parallel: bool = True
    """Under tensor parallelism, whether the loss is taken on the split logits."""
    loss_after_forward: bool = False
    """True: the loop takes the loss after the model's forward, when the root may have resharded."""
    wrap_one_rank: bool = True
    """False: with one rank along data and context, `fully_shard` is not applied at all."""
    early_stop: bool = True
    """False: recomputation runs a whole block, even once it has all that backward needs."""
    checkpoint_submodules: bool = False
    """True: a block's attention, MLP and norms are recomputed apart, and each keeps its input."""
    n_microbatches: Count | None = None
    """Micro-batches in one run of the pipeline's schedule. It sets memory; one run is timed."""
    deepep: bool = False
    """Whether DeepEP sends tokens to their experts, in place of an all-to-all."""

    ignored: ClassVar = {
        "output_dtype": "a cast of each unit's output",
        "cast_forward_inputs": "a cast of each unit's input",
    }
    refused: ClassVar = {
        "shard_placement_fn": "sharding on other dimensions",
        "ignored_params": "parameters left out of sharding",
        "mp_policy": "a policy object (give its param_dtype and reduce_dtype as options)",
        "mesh": "a device mesh (set sharding.shard_group)",
    }

    def shards(self, tensor: Tensor) -> bool:
        """Return whether a unit holds the tensor. The others stay whole on the device."""
        return self.quant_storage == "float" or tensor.dtype not in (NF4, NF4_DOUBLE)
