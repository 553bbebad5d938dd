"""The bytes that autograd keeps between a segment's forward and its backward."""

from typing import NamedTuple

from zsim.model.tensors import Model, Segment
from zsim.model.workload import Recomputation, Workload


class SegmentActivations(NamedTuple):
    saved: int = 0
    """Held from the segment's forward to the end of its backward."""
    forward_scratch: int = 0
    """Held during its forward only."""
    backward_scratch: int = 0
    """Held as its backward starts, before any of its weight gradients exists."""
    recomputed: int = 0
    """Held from the start of its recomputation to the end of its backward."""


def segment_activations(
    model: Model, segment: Segment, mode: Recomputation, workload: Workload
) -> SegmentActivations:
    """Nothing, where the architecture is unknown."""
    if not (a := model.architecture):
        return SegmentActivations()
    token_bytes = workload.tokens * workload.precision.compute_bytes
    if not segment.is_block:
        logits = workload.tokens * a.vocab * 4 if segment is model.segments[-1] else 0
        return SegmentActivations(token_bytes * a.hidden + logits, logits, logits)
    attention = 2 * (a.heads + a.kv_heads) * a.head_dim
    if workload.attention == "unfused":
        attention += 2 * a.heads * workload.sequence_length
    whole = token_bytes * (4 * a.hidden + attention + (2 + a.gated_mlp) * a.ffn * a.active_experts)
    saved = {"none": whole, "selective": whole // 2, "full": token_bytes * a.hidden}[mode]
    return SegmentActivations(saved, whole - saved, recomputed=whole - saved)
