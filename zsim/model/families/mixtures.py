"""Mixtures of experts."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from zsim.model.families import parts
from zsim.model.families.builder import Builder, Config, ModelSpec
from zsim.model.families.decoders import attention_fields, qwen_windows
from zsim.model.model import Architecture
from zsim.model.operators.pointwise import Activation, Add, Multiply, NormStyle

_EXPERTS_FIRST = ("mlp.experts", "mlp.gate", "mlp")


def mixtral(config: Config) -> ModelSpec:
    """Describe Mixtral: Mistral with experts in place of every MLP."""
    defaults = {"num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2}
    config = {**defaults, **config, "attention_bias": False}
    a = architecture_of(config, config["intermediate_size"])
    window = config.get("sliding_window")
    experts = partial(parts.routed_experts, a=a, function=parts.activation_of(config))
    attention = partial(parts.grouped_attention, a=a, window=window, **attention_fields(config))
    block = parts.pre_norm_block(a, attention, experts)
    return parts.decoder(a, config, [block] * a.layers)


def qwen2_moe(config: Config) -> ModelSpec:
    """Describe Qwen2-MoE, which adds one shared expert whose output a gate scales."""
    a = architecture_of(config, config["moe_intermediate_size"])
    experts = partial(experts_with_gated_share, a=a, config=config)
    config, slides = qwen_windows(config)
    order = ("mlp.gate", "mlp.experts", "mlp")
    fields = {"bias": config.get("qkv_bias", True), "output_bias": False}
    return _qwen(a, config, lambda n: n % 2 == 0 and not slides(n), experts, order, fields)


def experts_with_gated_share(b: Builder, source: str, a: Architecture, config: Config) -> str:
    """Add routed experts, and a shared one whose output a gate scales."""
    width, function = config["shared_expert_intermediate_size"], parts.activation_of(config)
    shared = parts.gated_mlp(b, source, width, function, name="mlp.shared_expert")
    routed = parts.routed_experts(b, source, a, function)
    gate = b.linear("mlp.shared_expert_gate", source, 1)
    gate = b.add(Activation, "mlp", gate, function="sigmoid")
    return b.add(Add, "mlp", routed, b.add(Multiply, "mlp", shared, gate))


def qwen_mlps(a: Architecture, config: Config, experts: parts.Sublayer) -> list[parts.Sublayer]:
    """Return each layer's MLP: `experts`, or a dense one where the config asks for it."""
    dense = partial(parts.gated_mlp, width=a.ffn, function=parts.activation_of(config))
    step, dense_layers = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers", ())
    return [dense if (n + 1) % step or n in dense_layers else experts for n in range(a.layers)]


def qwen3_moe(config: Config) -> ModelSpec:
    """Describe Qwen3-MoE: Qwen3 with routed experts and no shared one."""
    a = architecture_of(config, config["moe_intermediate_size"])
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

    @cache
    def block(mlp: parts.Sublayer, window: int | None) -> Builder:
        attend = partial(parts.grouped_attention, a=a, window=window, **fields)
        registered = (*parts.PROJECTIONS, "self_attn", *order)
        return parts.pre_norm_block(a, attend, mlp, registered=registered)

    return parts.decoder(a, config, [*map(block, qwen_mlps(a, config, experts), windows)])


def deepseek_v2(config: Config) -> ModelSpec:
    """Describe DeepSeek-V2, which has two shared experts by default."""
    return _deepseek({"first_k_dense_replace": 0, "n_shared_experts": 2, **config})


def deepseek_v3(config: Config) -> ModelSpec:
    """Describe DeepSeek-V3 without its multi-token prediction, which transformers leaves out."""
    return _deepseek({"first_k_dense_replace": 3, "n_shared_experts": 1, **config})


def glm4_moe(config: Config) -> ModelSpec:
    """Describe GLM-4.5: DeepSeek-V3's experts, and grouped attention that rotates half a head."""
    defaults = {"first_k_dense_replace": 1, "n_shared_experts": 1, "partial_rotary_factor": 0.5}
    config = {"num_key_value_heads": 8, **defaults, **config}
    a = architecture_of(config, config["moe_intermediate_size"])
    fields: dict[str, Any] = attention_fields(config) | {
        "output_bias": False,
        "rotary": parts.rotary_share(config),
    }
    norm: NormStyle | None = "rms" if config.get("use_qk_norm") else None
    attention = partial(parts.grouped_attention, a=a, head_norm=norm, **fields)
    return _with_shared_experts(a, config, attention, (*parts.PROJECTIONS, "self_attn"))


def glm4_moe_lite(config: Config) -> ModelSpec:
    """Describe GLM-4.7-Flash, which is DeepSeek-V3 at other sizes."""
    sizes = {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "n_shared_experts": 1}
    dense = config.get("mlp_layer_types", ("dense",)).count("dense")
    return _deepseek({**sizes, **config, "first_k_dense_replace": dense})


def _deepseek(config: Config) -> ModelSpec:
    """Describe a mixture with latent attention."""
    config = {
        **{"q_lora_rank": 1536, "kv_lora_rank": 512, "attention_bias": False},
        **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
        **config,
    }
    a = architecture_of(config, config["moe_intermediate_size"])
    head_dim = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
    a = replace(a, head_dim=head_dim, kv_heads=a.heads)
    attention = partial(parts.latent_attention, a=a, config=config)
    return _with_shared_experts(a, config, attention, ("self_attn",))


def _with_shared_experts(
    a: Architecture, config: Config, attention: parts.Sublayer, order: tuple[str, ...]
) -> ModelSpec:
    """Describe dense first layers, and then shared experts beside routed ones."""
    function = parts.activation_of(config)

    def experts(b: Builder, source: str) -> str:
        routed = parts.routed_experts(b, source, a, function, router_in_fp32=True)
        if not (width := a.expert_ffn * (config["n_shared_experts"] or 0)):
            return routed
        shared = parts.gated_mlp(b, source, width, function, name="mlp.shared_experts")
        return b.add(Add, "mlp", routed, shared)

    @cache
    def block(is_dense: bool) -> Builder:
        mlp = partial(parts.gated_mlp, width=a.ffn, function=function) if is_dense else experts
        return parts.pre_norm_block(a, attention, mlp, registered=(*order, *_EXPERTS_FIRST))

    blocks = [block(layer < config["first_k_dense_replace"]) for layer in range(a.layers)]
    return parts.decoder(a, config, blocks)


def gpt_oss(config: Config) -> ModelSpec:
    """Describe gpt-oss: attention sinks, a window in every other layer, and biases everywhere."""
    config = {"head_dim": 64, "attention_bias": True, "sliding_window": 128, **config}
    a = architecture_of(config, config["intermediate_size"])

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


def architecture_of(config: Config, expert_ffn: int, **more: Any) -> Architecture:
    """Read a mixture's sizes from its config."""
    spellings = parts.EXPERT_COUNTS
    experts = config[next((key for key in spellings if key in config), spellings[-1])]
    sizes = {"experts": experts, "active_experts": config["num_experts_per_tok"]}
    return parts.architecture_of(config, expert_ffn=expert_ffn, **sizes, **more)
