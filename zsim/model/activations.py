"""The bytes that autograd keeps between a segment's forward and its backward."""

from typing import NamedTuple

from zsim.model.elementwise import elementwise, upcasts_logits
from zsim.model.precision import FP32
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
    tokens, precision = workload.tokens, workload.precision
    whole = round(tokens * elementwise(model, segment, workload).saved)
    if not segment.is_block:
        logits = tokens * a.vocab * (segment is model.segments[-1])
        if upcasts_logits(a, workload):
            # Forward has the logits and their fp32 copy; backward two fp32 gradients.
            copies = sum({precision.compute_bytes, FP32})
            return SegmentActivations(whole, logits * copies, logits * 2 * FP32)
        return SegmentActivations(whole, 0, logits * precision.compute_bytes)
    saved = whole
    if mode != "none":
        saved = tokens * a.hidden * precision.parameter_bytes
    if mode == "selective":  # Attention's output, and that of every other product.
        mlp = (1 + a.gated_mlp) * a.ffn * a.active_experts
        outputs = (a.heads + 2 * a.kv_heads) * a.head_dim + mlp + 2 * a.hidden
        saved += tokens * (a.heads * a.head_dim + outputs // 2) * precision.compute_bytes
    saved = min(saved, whole)
    gradients = 2 * a.ffn * a.active_experts
    if workload.attention == "unfused":
        gradients = max(gradients, 2 * a.heads * workload.sequence_length)
    scratch = tokens * gradients * precision.compute_bytes
    return SegmentActivations(saved, whole - saved, scratch, whole - saved)
