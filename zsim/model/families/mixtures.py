"""Mixtures of experts."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from zsim.model.families import parts
from zsim.model.families.builder import Builder, Config, ModelSpec
from zsim.model.families.decoders import attention_fields, qwen_windows
from zsim.model.model import Architecture
from zsim.model.operators.pointwise import Activation, Add, Multiply

_EXPERTS_FIRST = ("mlp.experts", "mlp.gate", "mlp")


def mixtral(config: Config) -> ModelSpec:
    """Describe Mixtral: Mistral with experts in place of every MLP."""
    defaults = {"num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2}
    config = {**defaults, **config, "attention_bias": False}
    a = _architecture(config, config["intermediate_size"])
    window = config.get("sliding_window")
    experts = partial(parts.routed_experts, a=a, function=parts.activation_of(config))
    attention = partial(parts.grouped_attention, a=a, window=window, **attention_fields(config))
    block = parts.pre_norm_block(a, attention, experts)
    return parts.decoder(a, config, [block] * a.layers)


def qwen2_moe(config: Config) -> ModelSpec:
    """Describe Qwen2-MoE, which adds one shared expert whose output a gate scales."""
    a = _architecture(config, config["moe_intermediate_size"])
    function = parts.activation_of(config)

    def experts(b: Builder, source: str) -> str:
        width = config["shared_expert_intermediate_size"]
        shared = parts.gated_mlp(b, source, width, function, name="mlp.shared_expert")
        routed = parts.routed_experts(b, source, a, function)
        gate = b.linear("mlp.shared_expert_gate", source, 1)
        gate = b.add(Activation, "mlp", gate, function="sigmoid")
        return b.add(Add, "mlp", routed, b.add(Multiply, "mlp", shared, gate))

    config, slides = qwen_windows(config)
    order = ("mlp.gate", "mlp.experts", "mlp")
    fields = {"bias": config.get("qkv_bias", True), "output_bias": False}
    return _qwen(a, config, lambda n: n % 2 == 0 and not slides(n), experts, order, fields)


def qwen3_moe(config: Config) -> ModelSpec:
    """Describe Qwen3-MoE: Qwen3 with routed experts and no shared one."""
    a = _architecture(config, config["moe_intermediate_size"])
    experts = partial(parts.routed_experts, a=a, function=parts.activation_of(config))
    config, _ = qwen_windows(config)
    return _qwen(a, config, lambda _: True, experts, _EXPERTS_FIRST, {"head_norm": "rms"})


def _qwen(
    a: Architecture,
    config: Config,
    slides: Callable[[int], bool],
    experts: parts.Sublayer,
    order: tuple[str, ...],
    attention: dict[str, Any],
) -> ModelSpec:
    windows, fields = parts.windows_of(config, slides), attention_fields(config) | attention
    dense = partial(parts.gated_mlp, width=a.ffn, function=parts.activation_of(config))

    step, dense_layers = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers", ())
    mlps = [dense if (n + 1) % step or n in dense_layers else experts for n in range(a.layers)]

    @cache
    def block(mlp: parts.Sublayer, window: int | None) -> Builder:
        attend = partial(parts.grouped_attention, a=a, window=window, **fields)
        registered = (*parts.PROJECTIONS, "self_attn", *order)
        return parts.pre_norm_block(a, attend, mlp, registered=registered)

    return parts.decoder(a, config, [*map(block, mlps, windows)])


def deepseek_v2(config: Config) -> ModelSpec:
    """Describe DeepSeek-V2, which has two shared experts by default."""
    return _deepseek({"first_k_dense_replace": 0, "n_shared_experts": 2, **config})


def deepseek_v3(config: Config) -> ModelSpec:
    """Describe DeepSeek-V3 without its multi-token prediction, which transformers leaves out."""
    return _deepseek({"first_k_dense_replace": 3, "n_shared_experts": 1, **config})


def _deepseek(config: Config) -> ModelSpec:
    """Describe latent attention, dense first layers, and shared experts beside routed ones."""
    config = {
        **{"q_lora_rank": 1536, "kv_lora_rank": 512, "attention_bias": False},
        **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
        **config,
    }
    a = _architecture(config, config["moe_intermediate_size"])
    head_dim = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
    a = replace(a, head_dim=head_dim, kv_heads=a.heads)
    function = parts.activation_of(config)

    def experts(b: Builder, source: str) -> str:
        routed = parts.routed_experts(b, source, a, function, router_in_fp32=True)
        if not (width := a.expert_ffn * (config["n_shared_experts"] or 0)):
            return routed
        shared = parts.gated_mlp(b, source, width, function, name="mlp.shared_experts")
        return b.add(Add, "mlp", routed, shared)

    @cache
    def block(is_dense: bool) -> Builder:
        attention = partial(parts.latent_attention, a=a, config=config)
        mlp = partial(parts.gated_mlp, width=a.ffn, function=function) if is_dense else experts
        return parts.pre_norm_block(a, attention, mlp, registered=("self_attn", *_EXPERTS_FIRST))

    blocks = [block(layer < config["first_k_dense_replace"]) for layer in range(a.layers)]
    return parts.decoder(a, config, blocks)


def gpt_oss(config: Config) -> ModelSpec:
    """Describe gpt-oss: attention sinks, a window in every other layer, and biases everywhere."""
    config = {"head_dim": 64, "attention_bias": True, "sliding_window": 128, **config}
    a = _architecture(config, config["intermediate_size"])

    form: dict[str, Any] = {"router": "mlp.router", "bias": True, "transposed": True}
    experts = partial(parts.routed_experts, a=a, function="clamped_silu", scores_all=False, **form)

    @cache
    def block(window: int | None) -> Builder:
        fields: dict[str, Any] = attention_fields(config) | {"sinks": True, "wide_softmax": False}
        attention = partial(parts.grouped_attention, a=a, window=window, **fields)
        order = ("self_attn", *parts.PROJECTIONS, "mlp")
        return parts.pre_norm_block(a, attention, experts, style="rms-fp32", registered=order)

    windows = parts.windows_of(config, lambda layer: layer % 2 == 0)
    return parts.decoder(a, config, [*map(block, windows)], "rms-fp32")


def _architecture(config: Config, expert_ffn: int) -> Architecture:
    spellings = parts.EXPERT_COUNTS
    experts = config[next((key for key in spellings if key in config), spellings[-1])]
    sizes = {"experts": experts, "active_experts": config["num_experts_per_tok"]}
    return parts.architecture_of(config, expert_ffn=expert_ffn, **sizes)
