"""The operations that count towards model FLOPs utilization."""

from zsim.model.tensors import Model


def flops_per_token(model: Model, sequence_length: int) -> float:
    """Forward and backward. Attention counts in full, causal or not, as published figures do."""
    a = model.architecture
    total = 12.0 * a.layers * a.heads * a.head_dim * sequence_length if a else 0.0
    for module in model.modules:
        if module.kind in ("linear", "experts"):
            active = model.active_share(module)
            total += active * sum(t.elements * (6 if t.trainable else 4) for t in module.tensors)
    return total
