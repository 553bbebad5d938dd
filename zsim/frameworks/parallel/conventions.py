"""What differs between frameworks in how they lay a job on a mesh."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from zsim.mesh import ParallelDims
from zsim.model.workload import LayerStyle
from zsim.scenario.parallel import SCHEDULES


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """The default is a framework that offers data parallelism alone."""

    degrees: tuple[str, ...] = ()
    """The keys of `parallel` that may be above 1."""
    exchanges: tuple[str, ...] = ("ring", "all-to-all", "all-gather")
    """Of context parallelism. The first is the default."""
    schedules: tuple[str, ...] = SCHEDULES
    one_f_one_b: Literal["megatron", "pytorch"] = "megatron"
    """Whose rounds and limits `1f1b` follows. The other schedules are PyTorch's."""
    round_size: int | None = None
    """Of Megatron's interleaving, where it is not the number of pipeline ranks."""
    overlap_messages: bool = False
    """In Megatron's 1F1B. PyTorch overlaps them in every schedule but GPipe and plain 1F1B."""
    order: tuple[str, ...] = ParallelDims().order
    splits_experts: bool = False
    """Whether `expert_tensor` defaults to `tensor`."""
    layer_style: LayerStyle = field(default_factory=LayerStyle)
    inside_layers: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of the workload's `Split`."""
    recomputed_per_chunk: int | None = None
    """Where full recomputation covers only each chunk's first blocks."""
