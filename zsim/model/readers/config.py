"""Hugging Face's config.json, in old and new spellings, and PEFT's adapter_config.json."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from zsim.io.errors import MissingExtra, ScenarioError
from zsim.io.files import naming, read_json
from zsim.io.schema import Count, Fraction, Index, Positive, parse, parse_value
from zsim.model.families import FAMILIES
from zsim.model.families.builder import Config, ModelSpec, build_model
from zsim.model.model import Model
from zsim.model.precision import INT8, NF4, NF4_DOUBLE
from zsim.model.readers import live
from zsim.model.transforms.lora import Lora
from zsim.model.workload import SampleBatch

_SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings", "type_vocab_size"),
    *("num_local_experts", "num_experts_per_tok", "n_embd", "n_head", "n_layer", "n_inner"),
    *("n_positions", "num_experts", "n_routed_experts", "moe_intermediate_size", "q_lora_rank"),
    *("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
    *("shared_expert_intermediate_size", "decoder_sparse_step", "sliding_window_pattern"),
)
_FRACTIONS = (
    *("attention_dropout", "hidden_dropout", "attn_pdrop", "resid_pdrop", "embd_pdrop"),
    *("rotary_pct", "hidden_dropout_prob", "attention_probs_dropout_prob"),
)
_KINDS: dict[str, Any] = {
    **dict.fromkeys(_SIZES, Count),
    **dict.fromkeys(_FRACTIONS, Fraction),
    **dict.fromkeys(("tie_word_embeddings", "attention_bias", "mlp_bias"), bool),
    **dict.fromkeys(("use_sliding_window", "use_parallel_residual", "qkv_bias"), bool),
    **dict.fromkeys(("first_k_dense_replace", "n_shared_experts", "max_window_layers"), Index),
    "sliding_window": Index,
    "mlp_only_layers": tuple[Index, ...],
    "layer_types": tuple[str, ...],
    **dict.fromkeys(("model_type", "hidden_act", "hidden_activation", "activation_function"), str),
    "architectures": tuple[str, ...],
}
_OFF_IF_NULL = (
    *("q_lora_rank", "sliding_window", "n_shared_experts"),
    *("attn_logit_softcapping", "final_logit_softcapping"),
)
"""For any other key, null means its default."""
_DESCRIBED_HEADS = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForPreTraining")
_FLOATS = ("fp8", "fbgemm_fp8", "mxfp4", "nvfp4", "modelopt")
"""These formats have no backward, so they are widened for training."""
_BY_BITS = {4: NF4, 8: INT8}
_UNMODELLED = (
    *("use_dora", "rank_pattern", "layers_to_transform", "layer_replication", "lora_bias"),
    *("exclude_modules", "trainable_token_indices"),
)


def from_config(name: str, config: Config, sample: SampleBatch) -> Model:
    """Return the config's model. A built-in family needs no torch, and any other is traced."""
    is_traced = not _is_described(config) or _other_head(config)
    return _from_text(name, json.dumps(config, default=str), sample if is_traced else SampleBatch())


def described_by(config: Config) -> Model | None:
    """Return the config's model if its family is built in, and otherwise None."""
    return build_model("", _describe(config)) if _family(config) in FAMILIES else None


@lru_cache(maxsize=16)
def _from_text(name: str, text: str, sample: SampleBatch) -> Model:
    config = json.loads(text)
    dtype, notes = read_quantization(config)
    config.pop("quantization_config", None)
    model = _unquantized(name, config, sample)
    return replace(model, quantized_as=dtype, notes=(*model.notes, *notes))


def _unquantized(name: str, config: Config, sample: SampleBatch) -> Model:
    if _is_described(config) and not _other_head(config):
        return build_model(name, _describe(config))
    text = config.get("text_config")
    if isinstance(text, Mapping) and _is_described(text) and not _is_described(config):
        tied = {key: config[key] for key in ("tie_word_embeddings",) if key in config}
        part, gap = tied | dict(text), "Only the language model in text_config is counted"
    elif _is_described(config):
        part, gap = dict(config), f"{_other_head(config)} is taken to have a language-model head"
    else:
        return live.traced(name, config, sample)
    try:
        return live.traced(name, config, sample)
    except MissingExtra:
        reason = "the whole is traced after pip install 'zsim[torch]'"
    except ScenarioError as error:
        if sample.inputs.given:
            raise
        reason = error.message
    return replace(build_model(name, _describe(part)), warnings=(f"{gap}; {reason}.",))


def _is_described(config: Config) -> bool:
    return _family(config) in FAMILIES and not config.get("add_cross_attention")


def _other_head(config: Config) -> str | None:
    stated = config.get("architectures") or ()
    classes = parse_value(_KINDS["architectures"], stated, "architectures")
    return classes[0] if classes and not classes[0].endswith(_DESCRIBED_HEADS) else None


def _family(config: Config) -> str:
    return str(config.get("model_type")).lower()


def _describe(config: Config) -> ModelSpec:
    family = _family(config)
    stated = {key: value for key, value in config.items() if value is not None}
    checked = {key: parse_value(_KINDS[key], stated[key], key) for key in _KINDS if key in stated}
    stated |= {key: None for key in _OFF_IF_NULL if key in config and config[key] is None}
    if checked.get("sliding_window") == 0:
        checked["sliding_window"] = None
    try:
        return FAMILIES[family](stated | checked | {"model_type": family})
    except KeyError as missing:
        raise ScenarioError(f"a {family} config needs this key", missing.args[0]) from None


def read_quantization(config: Mapping[str, Any]) -> tuple[str | None, list[str]]:
    """Return the dtype of the frozen linear layers if they stay packed, and notes on it."""
    stated = config.get("quantization_config") or config.get("quantization")
    if not stated:
        return None, []
    stated = stated if isinstance(stated, Mapping) else {}
    method = str(stated.get("quant_method") or "an unnamed method").strip().lower()

    def read(kind: Any, *spellings: str) -> Any:
        key = next((key for key in spellings if stated.get(key) is not None), None)
        return key and parse_value(kind, stated[key], f"quantization_config.{key}")

    trained = "A tensor that is trained is taken as unquantized."
    if read(bool, "load_in_8bit", "_load_in_8bit"):
        return INT8, [f"Frozen linear layers are int8, as the config says. {trained}"]
    if read(bool, "load_in_4bit", "_load_in_4bit"):
        dtype = NF4_DOUBLE if read(bool, "bnb_4bit_use_double_quant") else NF4
        return dtype, [f"Frozen linear layers have 4 bits, as the config says. {trained}"]
    bits = read(Positive, "bits", "w_bit")
    if method not in _FLOATS and bits in _BY_BITS:
        return _BY_BITS[bits], [
            f"Frozen linear layers have {bits:g} bits by {method}, which zsim takes as "
            f"{_BY_BITS[bits]}: its scales and kernels differ. {trained}"
        ]
    return None, [
        f"The weights are saved quantized by {method}, and are taken as widened for training; "
        "set frozen_dtype if they stay packed."
    ]


def read_adapter_config(path: Path) -> tuple[Lora, Any]:
    """Return the LoRA settings in PEFT's adapter_config.json, and the base model that it names."""
    config = read_json(path)
    with naming(path):
        kind = config.get("peft_type", "lora") if isinstance(config, Mapping) else None
        if str(kind).strip().lower() != "lora":
            raise ScenarioError("zsim models LORA adapters only", "peft_type")
        for key in (*_UNMODELLED, "bias"):
            if config.get(key) not in (None, "none", {}, []) and config[key] is not False:
                raise ScenarioError("zsim does not model this setting", key)
        if not config.get("target_modules") and not config.get("target_parameters"):
            raise ScenarioError("this key is required", "target_modules")
        names = {"rank": "r", "targets": "target_modules", "modules_to_save": "modules_to_save"}
        stated = {ours: config.get(theirs) for ours, theirs in names.items()}
        stated["dropout"] = config.get("lora_dropout")
        if parameters := config.get("target_parameters"):
            stated |= {"targets": stated["targets"] or (), "target_parameters": parameters}
        lora = parse(Lora, stated)
    return lora, config.get("base_model_name_or_path")
