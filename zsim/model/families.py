"""The tensors of each Hugging Face model family, from its config.json and without torch.

Names, shapes and order follow transformers 5.27.1.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from zsim.model.architecture import Architecture
from zsim.model.assembly import Row, assemble, check_tensor_count
from zsim.model.tensors import Model

Config = Mapping[str, Any]


class Part(NamedTuple):
    """A module. Parts are listed as registered; forward calls them by `call`, then as listed."""

    name: str
    shapes: dict[str, tuple[int, ...]]
    call: int | None = 0
    ties: Mapping[str, str] = {}


class Description(NamedTuple):
    architecture: Architecture
    before: list[Part]
    block_prefix: str
    block: list[Part]
    after: list[Part]


def linear(name: str, inputs: int, outputs: int, bias: bool = False, call: int = 0) -> Part:
    return Part(name, {"weight": (outputs, inputs)} | ({"bias": (outputs,)} if bias else {}), call)


def norm(name: str, width: int, bias: bool = False, call: int = 0) -> Part:
    return Part(name, {"weight": (width,)} | ({"bias": (width,)} if bias else {}), call)


def table(name: str, rows: int, width: int, call: int = 0) -> Part:
    return Part(name, {"weight": (rows, width)}, call)


def head(name: str, embedding: Part, tied: bool) -> Part:
    return Part(name, embedding.shapes, ties={"weight": f"{embedding.name}.weight"} if tied else {})


def architecture_of(config: Config, gated_mlp: bool) -> Architecture:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    return Architecture(
        family=config.get("model_type"),
        layers=config["num_hidden_layers"],
        hidden=hidden,
        heads=heads,
        kv_heads=config.get("num_key_value_heads", heads),
        head_dim=config.get("head_dim", hidden // heads),
        ffn=config["intermediate_size"],
        vocab=config["vocab_size"],
        gated_mlp=gated_mlp,
        activation=config.get("hidden_activation") or config.get("hidden_act", "silu"),
        max_positions=config.get("max_position_embeddings"),
        experts=config.get("num_local_experts", 1),
        active_experts=config.get("num_experts_per_tok", 1),
        attention_dropout=config.get("attention_dropout", 0.0),
        residual_dropout=config.get("hidden_dropout", 0.0),
    )


def _attention(a: Architecture, config: Config) -> list[Part]:
    bias = config.get("attention_bias", False)
    qkv_bias = config.get("qkv_bias", bias)
    return [
        linear("self_attn.q_proj", a.hidden, a.heads * a.head_dim, qkv_bias, call=1),
        linear("self_attn.k_proj", a.hidden, a.kv_heads * a.head_dim, qkv_bias, call=3),
        linear("self_attn.v_proj", a.hidden, a.kv_heads * a.head_dim, qkv_bias, call=5),
        linear("self_attn.o_proj", a.heads * a.head_dim, a.hidden, bias, call=6),
    ]


def _normed_attention(a: Architecture, config: Config) -> list[Part]:
    return [
        *_attention(a, config),
        norm("self_attn.q_norm", a.head_dim, call=2),
        norm("self_attn.k_norm", a.head_dim, call=4),
    ]


def _fused_attention(a: Architecture, _: Config) -> list[Part]:
    return [
        linear("self_attn.o_proj", a.heads * a.head_dim, a.hidden, call=6),
        linear("self_attn.qkv_proj", a.hidden, (a.heads + 2 * a.kv_heads) * a.head_dim, call=1),
    ]


def _mlp(a: Architecture, config: Config) -> list[Part]:
    bias = config.get("mlp_bias", False)
    inward = ["mlp.gate_proj", "mlp.up_proj"] if a.gated_mlp else ["mlp.up_proj"]
    return [
        *(linear(name, a.hidden, a.ffn, bias, call=9) for name in inward),
        linear("mlp.down_proj", a.ffn, a.hidden, bias, call=9),
    ]


def _fused_mlp(a: Architecture, _: Config) -> list[Part]:
    return [
        linear("mlp.gate_up_proj", a.hidden, 2 * a.ffn, call=9),
        linear("mlp.down_proj", a.ffn, a.hidden, call=9),
    ]


def _experts(a: Architecture, _: Config) -> list[Part]:
    stacked: dict[str, tuple[int, ...]] = {
        "gate_up_proj": (a.experts, 2 * a.ffn, a.hidden),
        "down_proj": (a.experts, a.hidden, a.ffn),
    }
    return [linear("mlp.gate", a.hidden, a.experts, call=9), Part("mlp.experts", stacked, call=9)]


_NORMS = {"input_layernorm": 0, "post_attention_layernorm": 7}
_SANDWICH_NORMS = _NORMS | {"pre_feedforward_layernorm": 8, "post_feedforward_layernorm": 10}


def decoder(
    config: Config,
    attention: Callable[[Architecture, Config], list[Part]] = _attention,
    mlp: Callable[[Architecture, Config], list[Part]] = _mlp,
    norms: Mapping[str, int] = _NORMS,
    gated_mlp: bool = True,
) -> Description:
    """Llama, and the families that swap one of its pieces."""
    a = architecture_of(config, gated_mlp)
    embedding = table("model.embed_tokens", a.vocab, a.hidden)
    block_norms = [norm(name, a.hidden, call=call) for name, call in norms.items()]
    block = [*attention(a, config), *mlp(a, config), *block_norms]
    tied = config.get("tie_word_embeddings", False)
    after = [norm("model.norm", a.hidden), head("lm_head", embedding, tied)]
    return Description(a, [embedding], "model.layers", block, after)


def _gpt2(config: Config) -> Description:
    def conv1d(name: str, inputs: int, outputs: int) -> Part:
        return Part(name, {"weight": (inputs, outputs), "bias": (outputs,)})

    usual_names = {
        "hidden_size": config["n_embd"],
        "num_attention_heads": config["n_head"],
        "num_hidden_layers": config["n_layer"],
        "intermediate_size": config.get("n_inner", 4 * config["n_embd"]),
        "max_position_embeddings": config["n_positions"],
        "hidden_act": config.get("activation_function", "gelu_new"),
        "attention_dropout": config.get("attn_pdrop", 0.1),
        "hidden_dropout": config.get("resid_pdrop", 0.1),
    }
    a = architecture_of({**config, **usual_names}, gated_mlp=False)
    embedding = table("transformer.wte", a.vocab, a.hidden)
    before = [embedding, table("transformer.wpe", config["n_positions"], a.hidden)]
    block = [
        norm("ln_1", a.hidden, bias=True),
        conv1d("attn.c_attn", a.hidden, 3 * a.hidden),
        conv1d("attn.c_proj", a.hidden, a.hidden),
        norm("ln_2", a.hidden, bias=True),
        conv1d("mlp.c_fc", a.hidden, a.ffn),
        conv1d("mlp.c_proj", a.ffn, a.hidden),
    ]
    tied = config.get("tie_word_embeddings", True)
    after = [norm("transformer.ln_f", a.hidden, bias=True), head("lm_head", embedding, tied)]
    return Description(a, before, "transformer.h", block, after)


def _gpt_neox(config: Config) -> Description:
    a = architecture_of({"hidden_act": "gelu", **config}, gated_mlp=False)
    embedding = table("gpt_neox.embed_in", a.vocab, a.hidden)
    bias = config.get("attention_bias", True)
    block = [
        norm("input_layernorm", a.hidden, bias=True),
        norm("post_attention_layernorm", a.hidden, bias=True, call=1),
        linear("attention.query_key_value", a.hidden, 3 * a.hidden, bias),
        linear("attention.dense", a.hidden, a.hidden, bias),
        linear("mlp.dense_h_to_4h", a.hidden, a.ffn, bias=True, call=1),
        linear("mlp.dense_4h_to_h", a.ffn, a.hidden, bias=True, call=1),
    ]
    after = [
        norm("gpt_neox.final_layer_norm", a.hidden, bias=True),
        head("lm_head", embedding, config.get("tie_word_embeddings", False)),
    ]
    return Description(a, [embedding], "gpt_neox.layers", block, after)


def _bert(config: Config) -> Description:
    a = replace(
        architecture_of({"hidden_act": "gelu", **config}, gated_mlp=False),
        causal=False,
        attention_dropout=config.get("attention_probs_dropout_prob", 0.1),
        residual_dropout=config.get("hidden_dropout_prob", 0.1),
    )
    width, dense = a.hidden, partial(linear, bias=True)
    words = table("bert.embeddings.word_embeddings", a.vocab, width)
    before = [
        words,
        table("bert.embeddings.position_embeddings", config["max_position_embeddings"], width, 2),
        table("bert.embeddings.token_type_embeddings", config.get("type_vocab_size", 2), width, 1),
        norm("bert.embeddings.LayerNorm", width, bias=True, call=3),
    ]
    block = [
        *(dense(f"attention.self.{name}", width, width) for name in ("query", "key", "value")),
        dense("attention.output.dense", width, width),
        norm("attention.output.LayerNorm", width, bias=True),
        dense("intermediate.dense", width, a.ffn),
        dense("output.dense", a.ffn, width),
        norm("output.LayerNorm", width, bias=True),
    ]
    ties = {"weight": f"{words.name}.weight", "bias": "cls.predictions.bias"}
    tied = config.get("tie_word_embeddings", True)
    after = [
        Part("cls.predictions", {"bias": (a.vocab,)}, call=None if tied else 0),
        dense("cls.predictions.transform.dense", width, width),
        norm("cls.predictions.transform.LayerNorm", width, bias=True),
        dense("cls.predictions.decoder", width, a.vocab)._replace(ties=ties if tied else {}),
    ]
    if "BertForMaskedLM" not in config.get("architectures", ()):
        pooler = dense("bert.pooler.dense", width, width)
        after = [pooler, *after, dense("cls.seq_relationship", width, 2)]
    return Description(a, before, "bert.encoder.layer", block, after)


FAMILIES: dict[str, Callable[[Config], Description]] = {
    "llama": decoder,
    "mistral": lambda c: decoder({"num_key_value_heads": 8, **c}),
    "mixtral": lambda c: decoder(
        {"num_local_experts": 8, "num_experts_per_tok": 2, **c}, mlp=_experts
    ),
    "qwen2": lambda c: decoder({**c, "qkv_bias": True, "attention_bias": False}),
    "qwen3": lambda c: decoder({"head_dim": 128, **c}, attention=_normed_attention),
    "gemma2": lambda c: decoder(
        {"head_dim": 256, "tie_word_embeddings": True, **c}, norms=_SANDWICH_NORMS
    ),
    "phi3": partial(decoder, attention=_fused_attention, mlp=_fused_mlp),
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
    "bert": _bert,
}


def from_description(name: str, description: Description) -> Model:
    architecture, before, prefix, block, after = description
    check_tensor_count(architecture.layers * sum(len(part.shapes) for part in block), "model")
    stages = [
        ("", before),
        *((f"{prefix}.{i}.", block) for i in range(architecture.layers)),
        ("", after),
    ]
    rows = [
        Row(f"{path}{part.name}.{leaf}", shape, tied_to=part.ties.get(leaf))
        for path, parts in stages
        for part in parts
        for leaf, shape in part.shapes.items()
    ]
    calls = [
        path + part.name
        for path, parts in stages
        for part in sorted(parts, key=lambda part: part.call or 0)
        if part.call is not None
    ]
    return assemble(name, rows, architecture, calls)
