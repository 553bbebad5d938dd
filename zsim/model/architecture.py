"""The sizes of a transformer, from which its attention cost and activations follow."""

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
    vocab: int
    gated_mlp: bool
    activation: str
    max_positions: int | None = None
    experts: int = 1
    active_experts: int = 1
    causal: bool = True
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
