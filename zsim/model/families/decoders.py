"""Dense decoders: Llama, and the families that change one of its parts."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from zsim.model.families import parts
from zsim.model.families.builder import Builder, Config, ModelSpec
from zsim.model.model import Architecture
from zsim.model.operators.attention import Rotary, SharedTables
from zsim.model.operators.operator import HIDDEN_STATES
from zsim.model.operators.pointwise import Activation, Add, NormStyle


def llama(
    config: Config,
    slides: Callable[[int], bool] = lambda _: False,
    rotates: Callable[[int], bool] = lambda _: True,
    **attention: Any,
) -> ModelSpec:
    """Describe Llama. `attention` overrides the arguments of `grouped_attention`."""
    a = parts.architecture_of(config)
    function, bias = parts.activation_of(config), config.get("mlp_bias", False)
    mlp = partial(parts.gated_mlp, width=a.ffn, function=function, bias=bias)

    @cache
    def block(window: int | None, rotary: bool) -> Builder:
        fields = attention_fields(config) | attention
        attend = partial(parts.grouped_attention, a=a, window=window, rotary=rotary, **fields)
        return parts.pre_norm_block(a, attend, mlp)

    windows = parts.windows_of(config, slides)
    return parts.decoder(a, config, [*map(block, windows, map(rotates, range(a.layers)))])


def attention_fields(config: Config) -> dict[str, Any]:
    """Return the arguments of `grouped_attention` that most configs spell alike."""
    bias = config.get("attention_bias", False)
    return {"bias": bias, "output_bias": bias, "dropout": bool(config.get("attention_dropout"))}


def mistral(config: Config) -> ModelSpec:
    """Describe Mistral: Llama with a sliding window in every layer."""
    config = {"num_key_value_heads": 8, "sliding_window": 4096, **config, "mlp_bias": False}
    return llama(config, lambda _: True, bias=False, output_bias=False)


def qwen2(config: Config) -> ModelSpec:
    """Describe Qwen2: Llama with biases on queries, keys and values."""
    return llama(*qwen_windows(config), bias=True, output_bias=False)


def qwen3(config: Config) -> ModelSpec:
    """Describe Qwen3: Llama with a norm on each head's queries and keys."""
    return llama(*qwen_windows({"head_dim": 128, **config}), head_norm="rms")


def qwen_windows(config: Config) -> tuple[Config, Callable[[int], bool]]:
    """Return the config with its effective window, and a test for the layers that use it."""
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    first = config.get("max_window_layers", 28)
    return {**config, "sliding_window": window}, lambda layer: layer >= first


def smollm3(config: Config) -> ModelSpec:
    """Describe SmolLM3: Llama without rotary positions in every few layers."""
    config = {"num_key_value_heads": 4, "tie_word_embeddings": True, **config}
    listed, every = config.get("no_rope_layers", ()), config.get("no_rope_layer_interval", 4)

    def rotates(layer: int) -> bool:
        return bool(listed[layer] if layer < len(listed) else (layer + 1) % every)

    has_windows = bool(config.get("use_sliding_window"))
    return llama(config, lambda layer: has_windows and not rotates(layer), rotates)


def olmo2(config: Config, slides: Callable[[int], bool] = lambda _: False) -> ModelSpec:
    """Describe OLMo 2, whose norms follow each sublayer, and span all queries and all keys."""
    a = parts.architecture_of(config)
    fields: dict[str, Any] = attention_fields(config) | {
        "head_norm": "rms-fp32",
        "norm_spans_heads": True,
    }

    @cache
    def block(window: int | None) -> Builder:
        b = Builder(a.hidden, (*parts.PROJECTIONS, "self_attn", "mlp"))
        update = parts.grouped_attention(b, HIDDEN_STATES, a, window=window, **fields)
        states = b.residual(HIDDEN_STATES, b.norm("post_attention_layernorm", update, "rms-fp32"))
        update = parts.gated_mlp(b, states, a.ffn, parts.activation_of(config))
        b.residual(states, b.norm("post_feedforward_layernorm", update, "rms-fp32"))
        return b

    return parts.decoder(a, config, [*map(block, parts.windows_of(config, slides))], "rms-fp32")


def olmo3(config: Config) -> ModelSpec:
    """Describe OLMo 3: OLMo 2 with a window in three layers of four."""
    return olmo2({"sliding_window": 4096, **config}, lambda layer: (layer + 1) % 4 != 0)


def gemma2(config: Config) -> ModelSpec:
    """Describe Gemma 2, which soft-caps its logits and has a window in every other layer."""
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    return _gemma({**caps, **config}, full_every=2)


def gemma3(config: Config, **attention: Any) -> ModelSpec:
    """Describe Gemma 3's language model, which has a norm on each head's queries and keys."""
    # Multimodal configs leave out whatever has its default.
    sizes = {"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = {**sizes, **config, "attn_logit_softcapping": None}
    return _gemma(
        config, config.get("sliding_window_pattern", 6), head_norm="rms-fp32", **attention
    )


def _gemma(config: Config, full_every: int, **attention: Any) -> ModelSpec:
    """Describe a decoder with a norm on both sides of each sublayer."""
    config = {"head_dim": 256, "tie_word_embeddings": True, "sliding_window": 4096, **config}
    a = parts.architecture_of(config)
    function = parts.activation_of(config, "gelu_pytorch_tanh")
    fields: dict[str, Any] = attention_fields(config) | {
        "softcap": bool(config["attn_logit_softcapping"])
    }

    @cache
    def block(window: int | None) -> Builder:
        b = Builder(a.hidden, (*parts.PROJECTIONS, "self_attn", "mlp"))
        norm = partial(b.norm, style="rms-fp32")
        source = norm("input_layernorm", HIDDEN_STATES)
        update = parts.grouped_attention(b, source, a, window=window, **fields, **attention)
        states = b.residual(HIDDEN_STATES, norm("post_attention_layernorm", update))
        update = parts.gated_mlp(b, norm("pre_feedforward_layernorm", states), a.ffn, function)
        b.residual(states, norm("post_feedforward_layernorm", update))
        return b

    windows = parts.windows_of(config, lambda layer: (layer + 1) % full_every != 0)
    return parts.decoder(a, config, [*map(block, windows)], "rms-fp32")


def phi3(config: Config) -> ModelSpec:
    """Describe Phi-3: Llama with fused projections in attention and in the MLP."""
    a = parts.architecture_of(config)
    fields = {"dropout": bool(config.get("attention_dropout")), "copies_output": True}

    def attention(b: Builder, source: str) -> str:
        widths = [heads * a.head_dim for heads in (a.heads, a.kv_heads, a.kv_heads)]
        fused = b.linear("self_attn.qkv_proj", source, sum(widths), parallel="column")
        *rotated, values = b.slices("self_attn", fused, *widths, unit=a.head_dim)
        queries, keys = (b.add(Rotary, "self_attn", value) for value in rotated)
        window = config.get("sliding_window")
        mixed = parts.attend(b, "self_attn", a, queries, keys, values, window=window, **fields)
        return b.linear("self_attn.o_proj", mixed, a.hidden, parallel="row")

    def mlp(b: Builder, source: str) -> str:
        both = b.linear("mlp.gate_up_proj", source, 2 * a.ffn, parallel="column")
        function = parts.activation_of(config)
        inner = b.add(Activation, "mlp", both, width=a.ffn, function=function, gated=True)
        return b.linear("mlp.down_proj", inner, a.hidden, parallel="row")

    order, dropout = ("self_attn.o_proj", "self_attn", "mlp"), config.get("resid_pdrop", 0.0)
    block = parts.pre_norm_block(a, attention, mlp, dropout=dropout, registered=order)
    return parts.decoder(a, config, [block] * a.layers)


def sized_decoder(
    a: Architecture, tied: bool, biases: bool, dropout: bool, attention_dropout: bool
) -> ModelSpec:
    """Describe a decoder given by its sizes: Llama's code if its MLP is gated, and else GPT's."""
    positions = a.max_positions  # Without a learned table, they are rotary.
    style: NormStyle = "rms" if a.gated_mlp and not biases else "layer"
    function = "silu" if a.gated_mlp else "gelu"

    def mlp(b: Builder, source: str) -> str:
        if a.expert_ffn:
            return parts.routed_experts(b, source, a, function, bias=biases)
        if a.gated_mlp:
            return parts.gated_mlp(b, source, a.ffn, function, biases)
        names = "mlp.up_proj", "mlp.down_proj"
        return parts.plain_mlp(b, source, names, a.ffn, function, bias=biases)

    fields: dict[str, Any] = {"bias": biases, "output_bias": biases, "rotary": not positions}
    attention = partial(parts.grouped_attention, a=a, dropout=attention_dropout, **fields)
    block = parts.pre_norm_block(a, attention, mlp, style=style, norm_bias=biases, dropout=dropout)

    before, ids, words = parts.embedding(a)
    if positions:
        table = before.lookup("model.embed_positions", ids, positions)
        words = before.add(Add, "model", words, table)
    before.dropout("model", words, dropout)
    after = Builder(a.hidden)
    states = after.add(
        SharedTables, "model", HIDDEN_STATES, rotary_width=0 if positions else a.head_dim
    )
    states = after.norm("model.norm", states, style, biases)
    parts.head(after, states, a, "model.embed_tokens" if tied else None)
    return ModelSpec(a, before, "model.layers", [block] * a.layers, after)
