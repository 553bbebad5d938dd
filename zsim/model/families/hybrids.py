"""Hybrids, in most of whose layers a recurrence takes the place of attention."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

from zsim.io.errors import ScenarioError
from zsim.model.families import mixtures, parts
from zsim.model.families.builder import Builder, Config, ModelSpec
from zsim.model.families.decoders import attention_fields
from zsim.model.model import Architecture
from zsim.model.operators.mixers import CausalConvolution, GatedNorm, HeadsToTokens, TokensToHeads
from zsim.model.operators.operator import HIDDEN_STATES
from zsim.model.operators.pointwise import Add, Concat
from zsim.model.operators.recurrences import GatedDeltaRule, SelectiveScan

_DELTA_NET = {
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128, "full_attention_interval": 4},
    **{"head_dim": 256, "partial_rotary_factor": 0.25},
}
_MAMBA = {
    **{"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8},
    **{"conv_kernel": 4, "chunk_size": 128, "use_conv_bias": True, "use_bias": False},
    **{"num_key_value_heads": 8, "head_dim": 128, "mlp_hidden_act": "relu2", "mlp_bias": False},
}
_MAMBA_SPELLINGS = {
    **{"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel"},
    **{"mamba_conv_bias": "use_conv_bias", "mamba_chunk_size": "chunk_size"},
}
_LETTERS = {
    **{"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*"},
    **{"mlp": "-", "moe": "E"},
}
"""Megatron's patterns give each layer one of these letters."""


def gated_delta_net(b: Builder, source: str, config: Config, joined: bool) -> str:
    """Add Gated DeltaNet. If `joined`, it has two projections in place of four."""
    name, heads = "linear_attn", config["linear_num_value_heads"]
    keys = config["linear_num_key_heads"], config["linear_key_head_dim"]
    values = heads, config["linear_value_head_dim"]
    width = values[0] * values[1]
    channels = 2 * keys[0] * keys[1] + width
    project = partial(b.linear, source=source, parallel="column", fuses_into=f"{name}.in_proj")
    if joined:
        wide = project(f"{name}.in_proj_qkvz", width=channels + width)
        narrow = project(f"{name}.in_proj_ba", width=2 * heads)
        mixed, gate = b.slices(name, wide, channels, width)
        # They lie interleaved by head, so each is copied out.
        mixed, gate = (b.add(Concat, name, v, columns=b.widths[v]) for v in (mixed, gate))
        operands = [mixed, gate, *b.slices(name, narrow, heads, heads)]
    else:
        widths = {"qkv": channels, "z": width, "b": heads, "a": heads}
        operands = [project(f"{name}.in_proj_{part}", width=n) for part, n in widths.items()]
    layout = (keys, keys, values), (values,), ((heads, 1),), ((heads, 1),)
    mixed, gate, *rest = b.add_each(TokensToHeads, name, *operands, heads=layout, at_once=True)
    b.declare(f"{name}.conv1d", "other", weight=(channels, 1, config["linear_conv_kernel_dim"]))
    mixed = b.add(CausalConvolution, f"{name}.conv1d", mixed)
    b.declare(name, "other", dt_bias=(heads,), A_log=(heads,))
    sizes = {"key_dim": keys[1], "value_dim": values[1]}
    mixed = b.add(GatedDeltaRule, name, mixed, *rest, width=width, **sizes)
    b.declare(f"{name}.norm", "norm", weight=(values[1],))
    mixed = b.add(
        HeadsToTokens, name, b.add(GatedNorm, f"{name}.norm", mixed, gate, features=values[1])
    )
    return b.linear(f"{name}.out_proj", mixed, b.widths[source], parallel="row")


def mamba2(b: Builder, source: str, config: Config) -> str:
    """Add a Mamba-2 mixer."""
    heads = config["mamba_num_heads"], config["mamba_head_dim"]
    groups = config["n_groups"], config["ssm_state_size"]
    width, bias = heads[0] * heads[1], config["use_bias"]
    widths = width, (channels := width + 2 * groups[0] * groups[1]), heads[0]
    projected = b.linear("mixer.in_proj", source, sum(widths), bias, parallel="column")
    operands = b.slices("mixer", projected, *widths)
    layout = (heads,), (heads, groups, groups), ((heads[0], 1),)
    gate, mixed, steps = b.add_each(TokensToHeads, "mixer", *operands, heads=layout, at_once=False)
    biases = {"bias": (channels,)} if config["use_conv_bias"] else {}
    b.declare("mixer.conv1d", "other", weight=(channels, 1, config["conv_kernel"]), **biases)
    mixed = b.add(CausalConvolution, "mixer.conv1d", mixed, is_rebuilt=True)
    b.declare("mixer", "other", **dict.fromkeys(("dt_bias", "A_log", "D"), heads[:1]))
    sizes = {"head_dim": heads[1], "state_dim": groups[1], "chunk": config["chunk_size"]}
    mixed = b.add(SelectiveScan, "mixer", mixed, steps, width=width, **sizes)
    b.declare("mixer.norm", "norm", weight=(width,))
    mixed = b.add(GatedNorm, "mixer.norm", mixed, gate, features=width // groups[0], is_mambas=True)
    mixed = b.add(HeadsToTokens, "mixer", mixed)
    return b.linear("mixer.out_proj", mixed, b.widths[source], bias, parallel="row")


def qwen3_5(config: Config) -> ModelSpec:
    """Describe Qwen3.5's language model: Gated DeltaNet, and gated attention in a few layers."""
    config = {**_DELTA_NET, **config}
    a = parts.architecture_of(config)
    mlp = partial(parts.gated_mlp, width=a.ffn, function=parts.activation_of(config))
    return _with_delta_net(a, config, [mlp] * a.layers, joined=False)


def qwen3_5_moe(config: Config, joined: bool = False) -> ModelSpec:
    """Describe the same with Qwen2-MoE's experts."""
    config = {**_DELTA_NET, "intermediate_size": config["moe_intermediate_size"], **config}
    a = mixtures.architecture_of(config, config["moe_intermediate_size"])
    experts = partial(mixtures.experts_with_gated_share, a=a, config=config)
    return _with_delta_net(a, config, mixtures.qwen_mlps(a, config, experts), joined)


def qwen3_next(config: Config) -> ModelSpec:
    """Describe Qwen3-Next, which is Qwen3.5's mixture with fewer, wider projections."""
    return qwen3_5_moe(config, joined=True)


def _with_delta_net(
    a: Architecture, config: Config, mlps: list[parts.Sublayer], joined: bool
) -> ModelSpec:
    counts = [
        (f"DeltaNet's {kind} heads", config[f"linear_num_{kind}_heads"])
        for kind in ("key", "value")
    ]
    a = replace(a, mixer_heads=tuple(counts))
    fields: dict[str, Any] = attention_fields(config) | {
        "rotary": parts.rotary_share(config),
        "gated": True,
    }
    attention = partial(parts.grouped_attention, a=a, head_norm="rms-fp32", **fields)
    recurrence = partial(gated_delta_net, config=config, joined=joined)
    own = ("conv1d", *(("in_proj_qkvz", "in_proj_ba") if joined else ()), "norm", "out_proj")
    own += ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
    order = ("linear_attn", *(f"linear_attn.{name}" for name in own), *parts.PROJECTIONS)
    order += ("self_attn", "mlp.gate", "mlp.experts", "mlp")

    @cache
    def block(attends: bool, mlp: parts.Sublayer) -> Builder:
        mixer = attention if attends else recurrence
        return parts.pre_norm_block(a, mixer, mlp, style="rms-fp32", registered=order)

    every = config["full_attention_interval"]
    attends = parts.layers_of_type(config, "full_attention", lambda n: (n + 1) % every == 0)
    return parts.decoder(a, config, [*map(block, attends, mlps)], "rms-fp32")


def nemotron_h(config: Config) -> ModelSpec:
    """Describe Nemotron-H, each of whose layers is Mamba-2, attention, an MLP or experts alone."""
    respelt = {new: config[old] for old, new in _MAMBA_SPELLINGS.items() if old in config}
    pattern = _pattern(config)
    config = {**_MAMBA, **config, **respelt, "num_hidden_layers": len(pattern)}
    gated = config.get("gated_mlp", False)  # Only Megatron's flags give this.
    a = parts.architecture_of(config, gated_mlp=gated)
    if "E" in pattern:
        a = mixtures.architecture_of(config, config["moe_intermediate_size"], gated_mlp=gated)
    if "M" in pattern:
        heads = (("Mamba's heads", config["mamba_num_heads"]),)
        a = replace(a, mixer_heads=heads, mixer_groups=config["n_groups"])
    function, bias = config["mlp_hidden_act"], config["mlp_bias"]

    def mlp(b: Builder, source: str, name: str = "mixer", width: int = a.ffn) -> str:
        if gated:
            return parts.gated_mlp(b, source, width, function, bias, name)
        names = f"{name}.up_proj", f"{name}.down_proj"
        return parts.plain_mlp(b, source, names, width, function, bias=bias)

    def experts(b: Builder, source: str) -> str:
        weights = parts.routing(b, source, a, "mixer.gate", in_fp32=True)
        latent = config.get("moe_latent_size")
        tokens = b.linear("mixer.fc1_latent_proj", source, latent, bias) if latent else source
        routed = parts.stacked_experts(b, tokens, weights, a, function, "mixer.experts")
        routed = b.linear("mixer.fc2_latent_proj", routed, a.hidden, bias) if latent else routed
        if config.get("n_shared_experts") == 0:
            return routed
        width = config["moe_shared_expert_intermediate_size"]
        return b.add(Add, "mixer", routed, mlp(b, source, "mixer.shared_experts", width))

    fields: dict[str, Any] = {"rotary": 0, "dropout": bool(config.get("attention_dropout"))}
    mixers: dict[str, parts.Sublayer] = {
        "M": partial(mamba2, config=config),
        "-": mlp,
        "E": experts,
    }
    mixers["*"] = partial(parts.grouped_attention, a=a, name="mixer", **fields)
    own = ["conv1d", "in_proj", "norm", "out_proj", "experts", "gate", "shared_experts"]
    own += ["fc1_latent_proj", "fc2_latent_proj"]

    @cache
    def block(letter: str) -> Builder:
        b = Builder(a.hidden, ("norm", "mixer", *(f"mixer.{name}" for name in own)))
        b.residual(HIDDEN_STATES, mixers[letter](b, b.norm("norm", HIDDEN_STATES, "rms-fp32")))
        return b

    spec = parts.decoder(a, config, [*map(block, pattern)], "rms-fp32")
    return spec.renamed("model.embed_tokens", "model.embeddings").renamed(
        "model.norm", "model.norm_f"
    )


def _pattern(config: Config) -> str:
    key = next((k for k in ("layers_block_type", "layer_types") if k in config), None)
    key = key or "hybrid_override_pattern"
    letters = [_LETTERS.get(kind, kind) for kind in config[key]]
    unknown = sorted(set(letters) - set(_LETTERS.values()))
    if unknown or not letters:
        found = f"{unknown[0]!r} is no kind of layer" if letters else "this is empty"
        raise ScenarioError(f"{found}; use M for Mamba, * for attention, - or E", key)
    return "".join(letters)
