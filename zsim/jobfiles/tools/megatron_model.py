"""This module reads the flags with which Megatron-LM describes a model."""

from pathlib import Path

from zsim.jobfiles.draft import Entry
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.tools.megatron_hybrids import hybrid_config, layer_count
from zsim.model.model import Architecture
from zsim.model.preset_names import preset_named
from zsim.model.presets import PRESETS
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
_ONLY_IN_HYBRIDS = {
    "experimental_attention_variant": "this kind of attention",
    "attention_output_gate": "the gate on attention's output",
    "moe_latent_size": "a latent space for the experts",
}
_NO_VOCABULARY = "there is no --vocab-size, and the tokenizer is not at hand"


def put_sizes(job: ParsedJob) -> str:
    """Put the model's sizes or a preset that has them, or else return what is missing."""
    keys = job.keys
    if job.draft.get("model.source") is not None:
        return ""
    layers, hidden = layer_count(job), keys.count("hidden_size")
    heads = keys.count("num_attention_heads")
    if not (layers.value and hidden.value and heads.value):
        return "--num-layers, --hidden-size or --num-attention-heads is missing"
    gated = keys.switch("swiglu")
    default_ffn = int(4 * hidden.value * 2 / 3 / 64) * 64 if gated.value else 4 * hidden.value
    experts = keys.count("num_experts") if keys.is_on("num_experts") else Entry(None, "assumed")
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
        "kv_heads": keys.count("num_query_groups") if is_grouped else heads,
        "ffn": keys.count(*ffn_names, default=default_ffn),
        "vocab": _vocabulary(job),
        "gated_mlp": gated,
        "tied_embeddings": untied.derive(not untied.value),
        "biases": no_bias.derive(not no_bias.value),
        "experts": experts,
        "experts_per_token": keys.count("moe_router_topk") if experts.value else experts,
        "positions": _positions(job),
        "dropout": _dropout(job, "hidden_dropout"),
        "attention_dropout": _dropout(job, "attention_dropout"),
    }
    if config := hybrid_config(job, sizes):
        job.draft.put(
            "model.source", config if sizes["vocab"].value else None, "read from the flags"
        )
        return "" if sizes["vocab"].value else _NO_VOCABULARY
    for name in filter(keys.is_on, _ONLY_IN_HYBRIDS):
        job.gap(name, f"{_ONLY_IN_HYBRIDS[name]} is modelled only in the usual hybrids", "either")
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
        return _NO_VOCABULARY
    for name, entry in sizes.items():
        job.put(f"model.{name}", entry)
    for name, what in beyond.items():
        reason = f"a model given by sizes is simulated without {what}"
        memory = "more" if "shared" in name else "either"
        job.gap(name, reason, memory, settle="Give --model its config.json.")
    return ""


def _dropout(job: ParsedJob, name: str) -> Entry:
    rate = job.keys.number(name)
    return rate.derive(True if rate.value else None)


def doubt_dropout(job: ParsedJob) -> None:
    """Make a gap of dropout's masks in a model that the flags' sizes did not give."""
    architecture, length = job.model.architecture, job.draft.get("training.sequence_length")
    has_flags = job.keys.has("num_layers", "hidden_dropout")
    if job.draft.get("model.layers") or not (has_flags and architecture and length):
        return
    if job.keys.number("hidden_dropout").value:
        # A block has two masks, and a rank at most twice the model's blocks in flight.
        masks = 4 * job.blocks + 1 if job.degree("pipeline") > 1 else 2 * job.blocks + 1
        split = job.degree("context") * (
            job.degree("tensor") if job.draft.get("parallel.sequence") else 1
        )
        tokens = job.draft.get("training.micro_batch") * length // split
        reason = "the masks of dropout, which is on unless this is 0, are not counted"
        job.gap("hidden_dropout", reason, "more", at_most=masks * tokens * architecture.hidden)


def _vocabulary(job: ParsedJob) -> Entry:
    keys = job.keys
    if keys.has("padded_vocab_size", "vocab_size"):
        return keys.count("padded_vocab_size", "vocab_size")
    if (stated := keys.find("tokenizer_model")) and (preset := preset_named(str(stated.value))):
        config = PRESETS[preset].config
        return Entry(
            config.get("text_config", config)["vocab_size"], f"derived from {stated.place}"
        )
    kind = keys.string(
        "tokenizer_type", default="GPT2BPETokenizer" if keys.has("merge_file") else None
    )
    return kind.derive(_VOCABULARIES.get(kind.value))


def _positions(job: ParsedJob) -> Entry:
    keys = job.keys
    kind = keys.string("position_embedding_type")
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
        has_outer = preset.config.get("hidden_size"), preset.config.get("num_hidden_layers")
        if has_outer == outer and not preset.parameters:
            arch = _architecture(name)
            same = (
                not arch.mixer_heads
                and (arch.heads, arch.experts, arch.expert_ffn or arch.ffn) == inner
            )
            if same and abs((stated["vocab"] or arch.vocab) / arch.vocab - 1) < 0.01:
                return str(name)
    return None
