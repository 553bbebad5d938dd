"""What differs between frameworks in how they lay a job on a mesh."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from zsim.mesh import ParallelDims
from zsim.model.workload import LayerStyle
from zsim.scenario.parallel import SCHEDULES


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """Conventions say what parallelism a framework offers. The default is data parallelism."""

    degrees: tuple[str, ...] = ()
    """These keys of `parallel` may be above 1."""
    exchanges: tuple[str, ...] = ("ring", "all-to-all", "all-gather")
    """Context parallelism can take these forms. The first is the default."""
    schedules: tuple[str, ...] = SCHEDULES
    one_f_one_b: Literal["megatron", "pytorch"] = "megatron"
    """`1f1b` follows this one's rounds and limits. The other schedules are PyTorch's."""
    round_size: int | None = None
    """If set, Megatron interleaves rounds of so many micro-batches, not one per pipeline rank."""
    overlap_messages: bool = False
    """If true, Megatron's 1F1B overlaps them. PyTorch does, except in GPipe and plain 1F1B."""
    order: tuple[str, ...] = ParallelDims().order
    splits_experts: bool = False
    """If true, `expert_tensor` defaults to `tensor`."""
    layer_style: LayerStyle = field(default_factory=LayerStyle)
    inside_layers: Mapping[str, Any] = field(default_factory=dict)
    """These are further fields of the workload's `Split`."""
    recomputed_per_chunk: int | None = None
    """If set, full recomputation covers only so many of each chunk's first blocks."""
