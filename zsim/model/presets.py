"""Well-known models, by the sizes in their config.json."""

from typing import Any


def _decoder(
    family: str,
    layers: int,
    hidden: int,
    heads: int,
    kv_heads: int,
    ffn: int,
    vocab: int,
    **more: Any,
) -> dict[str, Any]:
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": ffn,
        "vocab_size": vocab,
        "max_position_embeddings": 8192,
    } | more


PRESETS: dict[str, dict[str, Any]] = {
    "gpt2": {
        "model_type": "gpt2",
        "n_layer": 12,
        "n_embd": 768,
        "n_head": 12,
        "n_positions": 1024,
        "vocab_size": 50257,
    },
    "bert-base": _decoder("bert", 12, 768, 12, 12, 3072, 30522, max_position_embeddings=512),
    "qwen2.5-0.5b": _decoder(
        "qwen2",
        24,
        896,
        14,
        2,
        4864,
        151936,
        tie_word_embeddings=True,
        max_position_embeddings=32768,
    ),
    "gemma-2-2b": _decoder("gemma2", 26, 2304, 8, 4, 9216, 256000, hidden_act="gelu_pytorch_tanh"),
    "llama-3-8b": _decoder("llama", 32, 4096, 32, 8, 14336, 128256),
    "llama-3-70b": _decoder("llama", 80, 8192, 64, 8, 28672, 128256),
    "mixtral-8x7b": _decoder(
        "mixtral", 32, 4096, 32, 8, 14336, 32000, max_position_embeddings=32768
    ),
}
