"""The parts that families are composed of: attention, MLPs, experts, and a decoder's two ends."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from zsim.io.errors import ScenarioError
from zsim.model.families.builder import Builder, Config, ModelSpec
from zsim.model.model import Architecture
from zsim.model.operators.attention import CoreAttention, Rotary, SharedTables
from zsim.model.operators.experts import Experts, TopK
from zsim.model.operators.linear import TokenIds
from zsim.model.operators.loss import Loss
from zsim.model.operators.operator import HIDDEN_STATES
from zsim.model.operators.pointwise import Activation, Concat, Multiply, NormStyle

Sublayer = Callable[[Builder, str], str]
PROJECTIONS = tuple(f"self_attn.{name}_proj" for name in "qkvo")
EXPERT_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts")
"""Configs spell the number of routed experts in one of these ways."""


def architecture_of(config: Config, gated_mlp: bool = True, **more: Any) -> Architecture:
    """Read the sizes from a config in Llama's spelling. `more` adds to them or overrides them."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    sizes = {
        "family": config.get("model_type"),
        "layers": config["num_hidden_layers"],
        "kv_heads": config.get("num_key_value_heads", heads),
        "head_dim": config.get("head_dim", hidden // heads),
        "ffn": config["intermediate_size"],
        "vocab": config["vocab_size"],
        "max_positions": config.get("max_position_embeddings"),
    }
    a = Architecture(hidden=hidden, heads=heads, gated_mlp=gated_mlp, **(sizes | more))
    if a.active_experts > a.experts:
        message = f"a token cannot go to {a.active_experts} of {a.experts} experts"
        raise ScenarioError(message, "num_experts_per_tok")
    return a


def attend(b: Builder, module: str, a: Architecture, *operands: str, **fields: Any) -> str:
    """Add core attention over queries, keys and values. `fields` are `CoreAttention`'s."""
    sizes = {"heads": a.heads, "kv_heads": a.kv_heads, "head_dim": a.head_dim}
    fields = sizes | {"value_dim": a.head_dim} | fields
    if fields.get("sinks"):
        b.declare(module, "other", sinks=(a.heads,))
    return b.add(CoreAttention, module, *operands, width=a.heads * fields["value_dim"], **fields)


def grouped_attention(
    b: Builder,
    source: str,
    a: Architecture,
    *,
    bias: bool = False,
    output_bias: bool = False,
    head_norm: NormStyle | None = None,
    norm_spans_heads: bool = False,
    rotary: float = 1.0,
    gated: bool = False,
    name: str = "self_attn",
    **fields: Any,
) -> str:
    """Add grouped-query attention with its four projections, as in Llama.

    `rotary` is the share of each head that is rotated. If `gated`, the queries' projection also
    makes a gate for the output.
    """
    operands, gate = [], None
    project = partial(b.linear, bias=bias, parallel="column", fuses_into=f"{name}.qkv_proj")
    for letter, heads in zip("qkv", (a.heads, a.kv_heads, a.kv_heads), strict=True):
        module, width = f"{name}.{letter}", heads * a.head_dim
        if gated and letter == "q":
            value, gate = b.slices(name, project(f"{module}_proj", source, 2 * width), width, width)
        else:
            value = project(f"{module}_proj", source, width)
        if head_norm and letter != "v":
            width = width if norm_spans_heads else a.head_dim
            value = b.norm(
                f"{module}_norm", value, head_norm, width=width, spans_heads=norm_spans_heads
            )
        operands.append(value)
    if rotary:
        operands[:2] = [b.add(Rotary, name, value, share=rotary) for value in operands[:2]]
    # Joining a head's two parts lays the queries out head by head.
    mixed = attend(b, name, a, *operands, **{"copies_output": 0 < rotary < 1, **fields})
    if gate:
        mixed = b.add(Multiply, name, mixed, b.add(Activation, name, gate, function="sigmoid"))
    return b.linear(f"{name}.o_proj", mixed, a.hidden, output_bias, parallel="row")


def latent_attention(b: Builder, source: str, a: Architecture, config: Config) -> str:
    """Add DeepSeek's attention, whose queries, keys and values pass through low-rank factors."""
    plain, rotated = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    value_dim, rank, bias = config["v_head_dim"], config["kv_lora_rank"], config["attention_bias"]
    width = a.heads * a.head_dim
    if query_rank := config.get("q_lora_rank"):
        narrow = b.linear("self_attn.q_a_proj", source, query_rank, bias)
        narrow = b.norm("self_attn.q_a_layernorm", narrow, "rms")
        queries = b.linear("self_attn.q_b_proj", narrow, width, parallel="column")
    else:
        queries = b.linear("self_attn.q_proj", source, width, parallel="column")
    both = b.linear("self_attn.kv_a_proj_with_mqa", source, rank + rotated, bias)
    latent, positions = b.slices("self_attn", both, rank, rotated)
    latent = b.norm("self_attn.kv_a_layernorm", latent, "rms")
    queries = b.add(Rotary, "self_attn", queries, share=rotated / a.head_dim)
    positions = b.add(Rotary, "self_attn", positions)
    wide = b.linear("self_attn.kv_b_proj", latent, a.heads * (plain + value_dim), parallel="column")
    keys, values = b.slices("self_attn", wide, a.heads * plain, a.heads * value_dim)
    keys = b.add(Concat, "self_attn", keys, positions, width=width, columns=width)
    dropout = bool(config.get("attention_dropout"))
    # Only the memory-efficient kernel takes narrower values, and it writes token by token.
    fields = {"value_dim": value_dim, "dropout": dropout, "copies_output": value_dim == a.head_dim}
    mixed = attend(b, "self_attn", a, queries, keys, values, **fields)
    return b.linear("self_attn.o_proj", mixed, a.hidden, bias, parallel="row")


def gated_mlp(
    b: Builder, source: str, width: int, function: str, bias: bool = False, name: str = "mlp"
) -> str:
    """Add an MLP with gate, up and down projections, as in Llama."""
    fields: dict[str, Any] = {"parallel": "column", "fuses_into": f"{name}.gate_up_proj"}
    gate = b.linear(f"{name}.gate_proj", source, width, bias, **fields)
    up = b.linear(f"{name}.up_proj", source, width, bias, **fields)
    inner = b.add(Activation, name, gate, up, function=function, gated=True)
    return b.linear(f"{name}.down_proj", inner, b.widths[source], bias, parallel="row")


def plain_mlp(
    b: Builder,
    source: str,
    names: tuple[str, str],
    width: int,
    function: str,
    outputs: int = 0,
    **fields: Any,
) -> str:
    """Add an MLP of two linear layers with these `names`. They have biases by default."""
    (up, down), fields = names, {"bias": True, **fields}
    inner = b.linear(up, source, width, parallel="column", **fields)
    inner = b.add(Activation, up.rpartition(".")[0], inner, function=function)
    return b.linear(down, inner, outputs or b.widths[source], parallel="row", **fields)


def routed_experts(
    b: Builder,
    source: str,
    a: Architecture,
    function: str,
    *,
    router: str = "mlp.gate",
    router_in_fp32: bool = False,
    bias: bool = False,
    transposed: bool = False,
    scores_all: bool = True,
) -> str:
    """Add a router, and the experts that it chooses."""
    weights = routing(b, source, a, router, bias, router_in_fp32, scores_all)
    return stacked_experts(b, source, weights, a, function, "mlp.experts", bias, transposed)


def routing(
    b: Builder,
    source: str,
    a: Architecture,
    module: str,
    bias: bool = False,
    in_fp32: bool = False,
    scores_all: bool = True,
) -> str:
    """Add a router, and return the weights of each token's experts."""
    logits = b.linear(module, source, a.experts, bias, in_fp32=in_fp32, is_router=True)
    chosen, outer = a.active_experts, module.rpartition(".")[0]
    return b.add(TopK, outer, logits, width=chosen, chosen=chosen, scores_all=scores_all)


def stacked_experts(
    b: Builder,
    source: str,
    weights: str,
    a: Architecture,
    function: str,
    module: str,
    bias: bool = False,
    transposed: bool = False,
) -> str:
    """Add experts that are as wide as `source`, and mix their outputs by a router's `weights`."""
    inward = ("gate_up_proj", 2 * a.expert_ffn) if a.gated_mlp else ("up_proj", a.expert_ffn)
    shapes: dict[str, tuple[int, ...]] = {}
    width = b.widths[source]
    for name, outputs, inputs in ((*inward, width), ("down_proj", width, a.expert_ffn)):
        shapes[name] = (a.experts, inputs, outputs) if transposed else (a.experts, outputs, inputs)
        if bias:
            shapes[f"{name}_bias"] = (a.experts, outputs)
    b.declare(module, "experts", **shapes)
    fields: dict[str, Any] = {"function": function, "gated": a.gated_mlp, "transposed": transposed}
    return b.add(Experts, module, source, weights, experts=a.experts, **fields)


def pre_norm_block(
    a: Architecture,
    attention: Sublayer,
    mlp: Sublayer,
    *,
    style: NormStyle = "rms",
    norm_bias: bool = False,
    dropout: float = 0.0,
    registered: Sequence[str] = (*PROJECTIONS, "self_attn", "mlp"),
) -> Builder:
    """Return a block with a norm before each sublayer, and a residual connection around it."""
    b = Builder(a.hidden, registered)
    states = HIDDEN_STATES
    for name, sublayer in (("input_layernorm", attention), ("post_attention_layernorm", mlp)):
        update = sublayer(b, b.norm(name, states, style, norm_bias))
        states = b.residual(states, update, dropout)
    return b


def embedding(a: Architecture, name: str = "model.embed_tokens") -> tuple[Builder, str, str]:
    """Return a model's first segment, its token ids, and their embeddings."""
    b = Builder(a.hidden)
    ids = b.add(TokenIds, name, width=1)
    return b, ids, b.lookup(name, ids, a.vocab, is_vocabulary=True)


def head(b: Builder, source: str, a: Architecture, tied_to: str | None, cap: bool = False) -> None:
    """Add the logits of the next token, with a soft `cap` if asked, and their loss."""
    logits = b.linear("lm_head", source, a.vocab, parallel="column", is_head=True)
    if tied_to:
        b.ties["lm_head.weight"] = f"{tied_to}.weight"
    b.add(Loss, "loss", b.add(Activation, "lm_head", logits, function="softcap") if cap else logits)


def decoder(
    a: Architecture, config: Config, blocks: list[Builder], style: NormStyle = "rms"
) -> ModelSpec:
    """Return a model with Llama's embedding, last norm and head around `blocks`."""
    operators = (op for block in set(blocks) for op in block.operators)
    attention = [op for op in operators if isinstance(op, CoreAttention)]
    windows = {op.window for op in attention}
    after, sizes = Builder(a.hidden), tuple(sorted(filter(None, windows)))
    shared: dict[str, Any] = {"rotary_width": a.head_dim, "masks": len(windows), "windows": sizes}
    shared["masks_images"] = any(op.masks_images for op in attention)
    states = after.add(SharedTables, "model.rotary_emb", HIDDEN_STATES, **shared)
    tied_to = "model.embed_tokens" if config.get("tie_word_embeddings") else None
    softcap = bool(config.get("final_logit_softcapping"))
    head(after, after.norm("model.norm", states, style), a, tied_to, softcap)
    return ModelSpec(a, embedding(a)[0], "model.layers", blocks, after)


def layers_of_type(config: Config, kind: str, otherwise: Callable[[int], bool]) -> list[bool]:
    """Return whether each layer is of this kind, by `layer_types` if the config has them."""
    kinds, layers = config.get("layer_types"), config["num_hidden_layers"]
    if kinds is not None and len(kinds) < layers:
        raise ScenarioError(
            f"this list has {len(kinds)} entries for {layers} layers", "layer_types"
        )
    return [kinds[n] == kind if kinds else otherwise(n) for n in range(layers)]


def windows_of(config: Config, slides: Callable[[int], bool]) -> list[int | None]:
    """Return each layer's window. `slides` decides for a config without `layer_types`."""
    sliding = layers_of_type(config, "sliding_attention", slides)
    return [config.get("sliding_window") if each else None for each in sliding]


def rotary_share(config: Config) -> float:
    """Return the share of each head that is rotated, in either spelling."""
    key = "partial_rotary_factor"
    return float(config.get("rope_parameters", {}).get(key, config[key]))


def activation_of(config: Config, default: str = "silu") -> str:
    """Return the name of the config's activation function."""
    return str(config.get("hidden_activation") or config.get("hidden_act") or default)
