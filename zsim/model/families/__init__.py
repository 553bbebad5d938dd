"""The Hugging Face families that zsim knows without torch, each composed of shared parts.

Names, shapes and order follow transformers 5.27.1.
"""

from collections.abc import Callable

from zsim.model.families import classic, decoders, hybrids, mixtures, vision
from zsim.model.families.builder import Config, ModelSpec

FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "llama": decoders.llama,
    "mistral": decoders.mistral,
    "qwen2": decoders.qwen2,
    "qwen3": decoders.qwen3,
    "gemma2": decoders.gemma2,
    "gemma3_text": decoders.gemma3,
    "phi3": decoders.phi3,
    "smollm3": decoders.smollm3,
    "olmo2": decoders.olmo2,
    "olmo3": decoders.olmo3,
    "mixtral": mixtures.mixtral,
    "qwen2_moe": mixtures.qwen2_moe,
    "qwen3_moe": mixtures.qwen3_moe,
    "deepseek_v2": mixtures.deepseek_v2,
    "deepseek_v3": mixtures.deepseek_v3,
    "kimi_k2": mixtures.deepseek_v3,
    "gpt_oss": mixtures.gpt_oss,
    "glm4_moe": mixtures.glm4_moe,
    "glm4_moe_lite": mixtures.glm4_moe_lite,
    "qwen3_next": hybrids.qwen3_next,
    "qwen3_5_text": hybrids.qwen3_5,
    "qwen3_5_moe_text": hybrids.qwen3_5_moe,
    "nemotron_h": hybrids.nemotron_h,
    "qwen2_vl": vision.qwen2_vl,
    "qwen2_5_vl": vision.qwen2_5_vl,
    "qwen3_vl": vision.qwen3_vl,
    "qwen3_vl_moe": vision.qwen3_vl_moe,
    "qwen3_5": vision.qwen3_5,
    "qwen3_5_moe": vision.qwen3_5_moe,
    "gemma3": vision.gemma3,
    "gpt2": classic.gpt2,
    "gpt_neox": classic.gpt_neox,
    "bert": classic.bert,
}
