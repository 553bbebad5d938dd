"""The families from before Llama, with LayerNorm, biases and a plain MLP."""

from functools import partial

from zsim.model.families import parts
from zsim.model.families.builder import Builder, Config, ModelSpec
from zsim.model.operators.attention import Rotary, SharedTables
from zsim.model.operators.loss import Loss
from zsim.model.operators.operator import HIDDEN_STATES
from zsim.model.operators.pointwise import Activation, Add, FirstToken


def gpt2(config: Config) -> ModelSpec:
    """Describe GPT-2, which has learned positions and stores its matrices transposed."""
    usual_names = {
        "hidden_size": config["n_embd"],
        "num_attention_heads": config["n_head"],
        "num_hidden_layers": config["n_layer"],
        "intermediate_size": config.get("n_inner") or 4 * config["n_embd"],
        "max_position_embeddings": config["n_positions"],
    }
    a = parts.architecture_of({**config, **usual_names}, gated_mlp=False)
    before, ids, words = parts.embedding(a, "transformer.wte")
    positions = before.lookup("transformer.wpe", ids, config["n_positions"])
    embedded = before.add(Add, "transformer", words, positions)
    before.dropout("transformer.drop", embedded, config.get("embd_pdrop", 0.1))

    b, dropout = Builder(a.hidden), config.get("resid_pdrop", 0.1)
    conv1d = partial(b.linear, bias=True, transposed=True)
    source = b.norm("ln_1", HIDDEN_STATES, "layer", True)
    fused = conv1d("attn.c_attn", source, 3 * a.hidden, parallel="column")
    operands = b.slices("attn", fused, *[a.hidden] * 3, unit=a.head_dim)
    drops = bool(config.get("attn_pdrop", 0.1))
    mixed = parts.attend(b, "attn", a, *operands, dropout=drops, wide_softmax=False)
    update = conv1d("attn.c_proj", mixed, a.hidden, parallel="row")
    states = b.residual(HIDDEN_STATES, update, dropout)
    source, names = b.norm("ln_2", states, "layer", True), ("mlp.c_fc", "mlp.c_proj")
    function = config.get("activation_function", "gelu_new")
    b.residual(states, parts.plain_mlp(b, source, names, a.ffn, function, transposed=True), dropout)

    after = Builder(a.hidden)
    states = after.add(SharedTables, "transformer", HIDDEN_STATES)
    states = after.norm("transformer.ln_f", states, "layer", True)
    tied = config.get("tie_word_embeddings", True)
    parts.head(after, states, a, "transformer.wte" if tied else None)
    return ModelSpec(a, before, "transformer.h", [b] * a.layers, after)


def gpt_neox(config: Config) -> ModelSpec:
    """Describe GPT-NeoX, which rotates a part of each head, and may run its sublayers abreast."""
    a = parts.architecture_of(config, gated_mlp=False)
    before, _, words = parts.embedding(a, "gpt_neox.embed_in")
    dropout, bias = config.get("hidden_dropout", 0.0), config.get("attention_bias", True)
    before.dropout("gpt_neox.emb_dropout", words, dropout)

    b = Builder(a.hidden, ("input_layernorm", "post_attention_layernorm"))
    source = b.norm("input_layernorm", HIDDEN_STATES, "layer", True)
    fused = b.linear("attention.query_key_value", source, 3 * a.hidden, bias, parallel="column")
    *rotated, values = b.slices("attention", fused, *[a.hidden] * 3, unit=a.head_dim)
    share = config.get("rotary_pct", 0.25)
    queries, keys = (b.add(Rotary, "attention", value, share=share) for value in rotated)
    fields = {"dropout": bool(config.get("attention_dropout")), "copies_output": True}
    mixed = parts.attend(b, "attention", a, queries, keys, values, **fields)
    update = b.linear("attention.dense", mixed, a.hidden, bias, parallel="row")
    states = b.residual(HIDDEN_STATES, update, dropout)
    beside = config.get("use_parallel_residual", True)
    source = b.norm("post_attention_layernorm", HIDDEN_STATES if beside else states, "layer", True)
    names = "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"
    function = parts.activation_of(config, "gelu")
    b.residual(states, parts.plain_mlp(b, source, names, a.ffn, function), dropout)

    after = Builder(a.hidden)
    width = int(a.head_dim * share)
    states = after.add(SharedTables, "gpt_neox.rotary_emb", HIDDEN_STATES, rotary_width=width)
    states = after.norm("gpt_neox.final_layer_norm", states, "layer", True)
    parts.head(after, states, a, "gpt_neox.embed_in" if config.get("tie_word_embeddings") else None)
    return ModelSpec(a, before, "gpt_neox.layers", [b] * a.layers, after)


def bert(config: Config) -> ModelSpec:
    """Describe BERT, an encoder with a norm after each sublayer."""
    a = parts.architecture_of(config, gated_mlp=False)
    dropout, function = config.get("hidden_dropout_prob", 0.1), parts.activation_of(config, "gelu")
    name = "bert.embeddings"
    before, ids, states = parts.embedding(a, f"{name}.word_embeddings")
    before.registered = (f"{name}.word_embeddings", f"{name}.position_embeddings")
    tables = {"token_type": config.get("type_vocab_size", 2)}
    for table, rows in (tables | {"position": config["max_position_embeddings"]}).items():
        embedded = before.lookup(f"{name}.{table}_embeddings", ids, rows)
        states = before.add(Add, name, states, embedded)
    before.dropout(name, before.norm(f"{name}.LayerNorm", states, "layer", True), dropout)

    b = Builder(a.hidden)
    fields = {"parallel": "column", "fuses_into": "attention.self.query_key_value"}
    operands = [
        b.linear(f"attention.self.{operand}", HIDDEN_STATES, a.hidden, True, **fields)
        for operand in ("query", "key", "value")
    ]
    drops = bool(config.get("attention_probs_dropout_prob", 0.1))
    mixed = parts.attend(
        b, "attention.self", a, *operands, causal=False, dropout=drops, wide_softmax=False
    )
    update = b.linear("attention.output.dense", mixed, a.hidden, True, parallel="row")
    states = b.residual(HIDDEN_STATES, update, dropout)
    states = b.norm("attention.output.LayerNorm", states, "layer", True)
    update = parts.plain_mlp(b, states, ("intermediate.dense", "output.dense"), a.ffn, function)
    b.norm("output.LayerNorm", b.residual(states, update, dropout), "layer", True)

    return ModelSpec(a, before, "bert.encoder.layer", [b] * a.layers, _bert_heads(config, function))


def _bert_heads(config: Config, function: str) -> Builder:
    """Return the head for masked words, and in pretraining for the next sentence too."""
    hidden, vocab, name = config["hidden_size"], config["vocab_size"], "cls.predictions"
    b, pooled = Builder(hidden), None
    if "BertForMaskedLM" not in (config.get("architectures") or ()):
        first = b.add(FirstToken, "bert.pooler", HIDDEN_STATES)
        pooled = b.linear("bert.pooler.dense", first, hidden, True)
        pooled = b.add(Activation, "bert.pooler", pooled, function="tanh")
    tied = config.get("tie_word_embeddings", True)
    b.declare(name, None if tied else "other", bias=(vocab,))
    states = b.linear(f"{name}.transform.dense", HIDDEN_STATES, hidden, True)
    states = b.add(Activation, f"{name}.transform", states, function=function)
    states = b.norm(f"{name}.transform.LayerNorm", states, "layer", True)
    logits = b.linear(f"{name}.decoder", states, vocab, True, parallel="column", is_head=True)
    if tied:
        b.ties[f"{name}.decoder.weight"] = "bert.embeddings.word_embeddings.weight"
        b.ties[f"{name}.decoder.bias"] = f"{name}.bias"
    loss = b.add(Loss, "loss", logits, upcasts=False)
    if pooled:
        logits = b.linear("cls.seq_relationship", pooled, 2, True)
        b.add(Add, "loss", loss, b.add(Loss, "loss", logits, upcasts=False))
    return b
