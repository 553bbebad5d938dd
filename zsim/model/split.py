"""How one micro-batch and the layers that it passes through are divided among ranks."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Split:
    """The default divides nothing."""

    tensor: int = 1
    sequence: bool = False
    """Whether the tokens are divided over the tensor axis between the products."""
    tensor_overlap: bool = False
    context: int = 1
    context_exchange: str = "ring"
    """`ring`, `all-to-all` or `all-gather`."""
    expert: int = 1
    expert_tensor: int = 1
    dispatcher: str = "alltoall"
    """`alltoall`, `allgather`, or `flex`, which is DeepEP."""
    expert_nodes: int = 1
    """The nodes, or NVLink domains, that share one set of experts. Only `flex` reads it."""
    expert_imbalance: float = 1.0
    capacity_factor: float | None = None
    """Set where every expert's input is padded to its capacity."""
    router_bytes: int | None = None
    """Of a routing weight; the default is an activation's."""
    aux_loss: bool = False
    style: Literal["megatron", "dtensor"] = "dtensor"
    """Whose layers these are: Megatron's own, or the model's under PyTorch's DTensor."""
    wrapped_kernels: bool = False
    """Whether Python of Megatron's or Transformer Engine's stands around each kernel."""
    loss_parallel: bool = True
    loss_fusion: bool = False
    """Whether two of the split loss's three all-reduces travel as one."""
    vocab_multiple: int = 1
    """One tensor rank's rows of the embedding are padded to a multiple of this."""
    untied: bool = False
    """Whether a tied head needs a copy of its own, because it is on another pipeline rank."""
