"""This module reads and writes the flags with which Megatron-LM describes a model."""

from pathlib import Path
from typing import Any

from zsim.jobfiles.draft import Entry
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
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


def put_sizes(job: ParsedJob) -> str:
    """Put the model's sizes or a preset that has them, or else return what is missing."""
    keys = job.keys
    if job.draft.get("model.source") is not None:
        return ""
    layers, hidden = keys.count("num_layers", "encoder_num_layers"), keys.count("hidden_size")
    heads = keys.count("num_attention_heads")
    if not (layers.value and hidden.value and heads.value):
        return "--num-layers, --hidden-size or --num-attention-heads is missing"
    gated = keys.switch("swiglu", "quick_geglu")
    default_ffn = int(4 * hidden.value * 2 / 3 / 64) * 64 if gated.value else 4 * hidden.value
    experts = keys.count("num_experts")
    ffn_names = (
        ("moe_ffn_hidden_size", "ffn_hidden_size") if experts.value else ("ffn_hidden_size",)
    )
    untied = keys.switch("untie_embeddings_and_output_weights")
    no_bias = keys.switch("disable_bias_linear")
    is_grouped = keys.is_on("group_query_attention")
    sizes = {
        "layers": layers,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": keys.count("num_query_groups", default=1) if is_grouped else heads,
        "ffn": keys.count(*ffn_names, default=default_ffn),
        "vocab": _vocabulary(job),
        "gated_mlp": gated,
        "tied_embeddings": untied.derive(not untied.value),
        "biases": no_bias.derive(not no_bias.value),
        "experts": experts,
        "experts_per_token": keys.count("moe_router_topk", default=2) if experts.value else experts,
        "positions": _positions(job),
    }
    if keys.number("hidden_dropout", default=0.1).value:
        job.note(
            "Dropout's masks are not counted; Megatron-LM has them unless --hidden-dropout is 0."
        )
    defaults = {"kv_channels": str(hidden.value // heads.value), "moe_layer_freq": "1"}
    beyond = {
        name: what
        for name, what in _BEYOND_SIZES.items()
        if (stated := keys.find(name)) and str(stated.value) != defaults.get(name)
    }
    if (beyond or not sizes["vocab"].value) and (preset := _preset_like(sizes)):
        job.draft.put("model.source", preset, "derived: the flags' sizes are this preset's")
        return ""
    if not sizes["vocab"].value:
        return "there is no --vocab-size, and the tokenizer is not at hand"
    for name, entry in sizes.items():
        job.put(f"model.{name}", entry)
    where = "in a model given by sizes (--model takes a config.json)"
    job.warn_unmodelled({name: f"{what} {where}" for name, what in beyond.items()})
    return ""


def _vocabulary(job: ParsedJob) -> Entry:
    keys = job.keys
    if keys.has("padded_vocab_size", "vocab_size"):
        return keys.count("padded_vocab_size", "vocab_size")
    if (stated := keys.find("tokenizer_model")) and (preset := preset_on_hub(str(stated.value))):
        return Entry(_architecture(preset).vocab, f"derived from {stated.place}")
    kind = keys.string(
        "tokenizer_type", default="GPT2BPETokenizer" if keys.has("merge_file") else None
    )
    return kind.derive(_VOCABULARIES.get(kind.value))


def _positions(job: ParsedJob) -> Entry:
    keys = job.keys
    kind = keys.string("position_embedding_type", default="learned_absolute")
    is_off = keys.has("use_rotary_position_embeddings", "no_position_embedding")
    if kind.value == "learned_absolute" and not is_off:
        return keys.count("max_position_embeddings", "seq_length")
    return kind.derive(None)


def _architecture(preset: str) -> Architecture:
    architecture = load_model(preset, Path()).architecture
    if architecture is None:
        raise LookupError(preset)
    return architecture


def _preset_like(sizes: dict[str, Entry]) -> str | None:
    stated = {name: entry.value for name, entry in sizes.items()}
    outer = stated["hidden"], stated["layers"]
    inner = stated["heads"], stated["experts"] or 1, stated["ffn"]
    for name, preset in PRESETS.items():
        if (preset.config.get("hidden_size"), preset.config.get("num_hidden_layers")) == outer:
            arch = _architecture(name)
            same = (arch.heads, arch.experts, arch.expert_ffn or arch.ffn) == inner
            if same and abs((stated["vocab"] or arch.vocab) / arch.vocab - 1) < 0.01:
                return str(name)
    return None


def size_flags(plan: PlannedSettings) -> dict[str, Any]:
    """Return the flags for the plan's model, or none if its architecture is unknown."""
    model, length = plan.job.model, plan["training.sequence_length"]
    if (arch := model.architecture) is None:
        return {}
    tables = [module for module in model.modules if module.kind == "embedding"]
    is_learned = len(tables) > 1
    linear = [module for module in model.modules if module.kind == "linear"][:-1]  # Not the head.
    positions = arch.max_positions if is_learned else max(length, arch.max_positions or 0)
    has_experts = arch.experts > 1
    has_biases = all(len(module.tensors) > 1 for module in linear)
    names = [tensor.name for tensor in model.tensors]
    return {
        "num_layers": arch.layers,
        "hidden_size": arch.hidden,
        "ffn_hidden_size": arch.ffn,
        "num_attention_heads": arch.heads,
        "group_query_attention": arch.kv_heads != arch.heads,
        "num_query_groups": arch.kv_heads if arch.kv_heads != arch.heads else None,
        "kv_channels": arch.head_dim if arch.head_dim * arch.heads != arch.hidden else None,
        "vocab_size": arch.vocab,
        "max_position_embeddings": positions,
        "position_embedding_type": "learned_absolute" if is_learned else "rope",
        "attention_dropout": "0",
        "hidden_dropout": "0",
        "swiglu": arch.gated_mlp,
        "normalization": "RMSNorm" if arch.gated_mlp else "LayerNorm",
        "disable_bias_linear": not has_biases,
        "add_qkv_bias": not has_biases and any(name.endswith("q_proj.bias") for name in names),
        "qk_layernorm": any(name.endswith("q_norm.weight") for name in names),
        "untie_embeddings_and_output_weights": not any(t.aliases for t in model.tensors),
        "num_experts": arch.experts if has_experts else None,
        "moe_router_topk": arch.active_experts if has_experts else None,
        "moe_ffn_hidden_size": arch.expert_ffn if has_experts else None,
        "moe_grouped_gemm": has_experts,
    }
