"""The model that Megatron-LM's flags describe."""

from pathlib import Path
from typing import Any

from zsim.jobfiles.draft import Entry
from zsim.jobfiles.launch.plan import Plan
from zsim.jobfiles.reading import Reading
from zsim.model.model import Architecture
from zsim.model.presets import PRESETS, preset_on_hub
from zsim.model.readers.sources import load_model

_VOCABULARIES = {
    "GPT2BPETokenizer": 50257,
    "BertWordPieceLowerCase": 30522,
    "BertWordPieceCase": 28996,
    "Llama2Tokenizer": 32000,
    "Llama3Tokenizer": 128256,
}
_BEYOND_SIZES = {
    "multi_latent_attention": "latent attention",
    "moe_shared_expert_intermediate_size": "shared experts",
    "moe_layer_freq": "dense blocks among the experts'",
    "kv_channels": "a head that is not hidden / heads wide",
}


def put_sizes(job: Reading) -> str:
    """Gives the reason if the flags leave the model open."""
    keys = job.keys
    if job.draft.get("model.source") is not None:
        return ""
    layers, hidden = keys.count("num_layers", "encoder_num_layers"), keys.count("hidden_size")
    heads = keys.count("num_attention_heads")
    if not (layers.value and hidden.value and heads.value):
        return "--num-layers, --hidden-size or --num-attention-heads is missing"
    gated = keys.switch("swiglu", "quick_geglu")
    usual_ffn = int(4 * hidden.value * 2 / 3 / 64) * 64 if gated.value else 4 * hidden.value
    experts = keys.count("num_experts")
    ffn_names = (
        ("moe_ffn_hidden_size", "ffn_hidden_size") if experts.value else ("ffn_hidden_size",)
    )
    untied, no_bias = (
        keys.switch("untie_embeddings_and_output_weights"),
        keys.switch("disable_bias_linear"),
    )
    sizes = {
        "layers": layers,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": keys.count("num_query_groups", default=1)
        if keys.is_on("group_query_attention")
        else heads,
        "ffn": keys.count(*ffn_names, default=usual_ffn),
        "vocab": _vocabulary(job),
        "gated_mlp": gated,
        "tied_embeddings": untied.gives(not untied.value),
        "biases": no_bias.gives(not no_bias.value),
        "experts": experts,
        "experts_per_token": keys.count("moe_router_topk", default=2) if experts.value else experts,
        "positions": _positions(job),
    }
    if keys.number("hidden_dropout", default=0.1).value:
        job.draft.notes.append(
            "Dropout's masks are not counted; Megatron-LM has them unless --hidden-dropout is 0."
        )
    usual = {"kv_channels": str(hidden.value // heads.value), "moe_layer_freq": "1"}
    beyond = {
        name: what
        for name, what in _BEYOND_SIZES.items()
        if (stated := keys.find(name)) and str(stated.value) != usual.get(name)
    }
    if (beyond or not sizes["vocab"].value) and (preset := _preset_like(sizes)):
        job.draft.put("model.source", preset, "derived: the flags' sizes are this preset's")
        return ""
    if not sizes["vocab"].value:
        return "there is no --vocab-size, and the tokenizer is not at hand"
    for name, entry in sizes.items():
        job.put(f"model.{name}", entry)
    job.warn_of(
        {
            name: f"{what} in a model given by sizes (--model takes a config.json)"
            for name, what in beyond.items()
        }
    )
    return ""


def _vocabulary(job: Reading) -> Entry:
    keys = job.keys
    if keys.has("padded_vocab_size", "vocab_size"):
        return keys.count("padded_vocab_size", "vocab_size")
    if (stated := keys.find("tokenizer_model")) and (preset := preset_on_hub(str(stated.value))):
        return Entry(_architecture(preset).vocab, f"derived from {stated.place}")
    kind = keys.word(
        "tokenizer_type", default="GPT2BPETokenizer" if keys.has("merge_file") else None
    )
    return kind.gives(_VOCABULARIES.get(kind.value))


def _positions(job: Reading) -> Entry:
    keys = job.keys
    kind = keys.word("position_embedding_type", default="learned_absolute")
    is_off = keys.has("use_rotary_position_embeddings", "no_position_embedding")
    if kind.value == "learned_absolute" and not is_off:
        return keys.count("max_position_embeddings", "seq_length")
    return kind.gives(None)


def _architecture(preset: str) -> Architecture:
    architecture = load_model(preset, Path()).architecture
    if architecture is None:
        raise LookupError(preset)
    return architecture


def _preset_like(sizes: dict[str, Entry]) -> str | None:
    s = {name: entry.value for name, entry in sizes.items()}
    for name, preset in PRESETS.items():
        if (preset.config.get("hidden_size"), preset.config.get("num_hidden_layers")) == (
            s["hidden"],
            s["layers"],
        ):
            a = _architecture(name)
            same = (a.heads, a.experts, a.expert_ffn or a.ffn) == (
                s["heads"],
                s["experts"] or 1,
                s["ffn"],
            )
            if same and abs((s["vocab"] or a.vocab) / a.vocab - 1) < 0.01:
                return str(name)
    return None


def size_flags(plan: Plan) -> dict[str, Any]:
    """Empty for a model whose architecture is not known."""
    model, length = plan.job.model, plan["training.sequence_length"]
    if (a := model.architecture) is None:
        return {}
    tables = [module for module in model.modules if module.kind == "embedding"]
    is_learned = len(tables) > 1
    linear = [module for module in model.modules if module.kind == "linear"][:-1]  # Not the head.
    has_experts = a.experts > 1
    has_biases = all(len(module.tensors) > 1 for module in linear)
    names = [tensor.name for tensor in model.tensors]
    return {
        "num_layers": a.layers,
        "hidden_size": a.hidden,
        "ffn_hidden_size": a.ffn,
        "num_attention_heads": a.heads,
        "group_query_attention": a.kv_heads != a.heads,
        "num_query_groups": a.kv_heads if a.kv_heads != a.heads else None,
        "kv_channels": a.head_dim if a.head_dim * a.heads != a.hidden else None,
        "vocab_size": a.vocab,
        "max_position_embeddings": a.max_positions
        if is_learned
        else max(length, a.max_positions or 0),
        "position_embedding_type": "learned_absolute" if is_learned else "rope",
        "attention_dropout": "0",
        "hidden_dropout": "0",
        "swiglu": a.gated_mlp,
        "normalization": "RMSNorm" if a.gated_mlp else "LayerNorm",
        "disable_bias_linear": not has_biases,
        "add_qkv_bias": not has_biases and any(name.endswith("q_proj.bias") for name in names),
        "qk_layernorm": any(name.endswith("q_norm.weight") for name in names),
        "untie_embeddings_and_output_weights": not any(t.aliases for t in model.tensors),
        "num_experts": a.experts if has_experts else None,
        "moe_router_topk": a.active_experts if has_experts else None,
        "moe_ffn_hidden_size": a.expert_ffn if has_experts else None,
        "moe_grouped_gemm": has_experts,
    }
