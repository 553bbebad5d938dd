"""The sizes of a transformer that decide how it can be divided."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: str | None
    """Hugging Face's `model_type`; None for a model given by its sizes alone."""
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    """Of a dense MLP, or of one expert where there is none."""
    vocab: int
    gated_mlp: bool
    max_positions: int | None = None
    experts: int = 1
    active_experts: int = 1
    expert_ffn: int = 0
