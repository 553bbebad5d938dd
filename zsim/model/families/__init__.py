"""The Hugging Face families that zsim knows without torch, each composed of shared parts.

Names, shapes and order follow transformers 5.27.1.
"""

from collections.abc import Callable

from zsim.model.families import classic, decoders, mixtures
from zsim.model.families.builder import Config, ModelSpec

FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "llama": decoders.llama,
    "mistral": decoders.mistral,
    "qwen2": decoders.qwen2,
    "qwen3": decoders.qwen3,
    "gemma2": decoders.gemma2,
    "gemma3_text": decoders.gemma3,
    "phi3": decoders.phi3,
    "mixtral": mixtures.mixtral,
    "qwen2_moe": mixtures.qwen2_moe,
    "qwen3_moe": mixtures.qwen3_moe,
    "deepseek_v2": mixtures.deepseek_v2,
    "deepseek_v3": mixtures.deepseek_v3,
    "kimi_k2": mixtures.deepseek_v3,
    "gpt_oss": mixtures.gpt_oss,
    "gpt2": classic.gpt2,
    "gpt_neox": classic.gpt_neox,
    "bert": classic.bert,
}
