"""Hugging Face's config.json, in old and new spellings, and PEFT's adapter_config.json."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from zsim.gaps import Gap
from zsim.io.errors import MissingExtra, ScenarioError
from zsim.io.files import naming, read_json
from zsim.io.schema import Count, Fraction, Index, Positive, parse, parse_value
from zsim.model.families import FAMILIES
from zsim.model.families.builder import Config, ModelSpec, build_model
from zsim.model.families.parts import EXPERT_COUNTS
from zsim.model.model import Model, no_activations
from zsim.model.precision import INT8, NF4, NF4_DOUBLE
from zsim.model.readers import live
from zsim.model.transforms.head import Head, with_head
from zsim.model.transforms.lora import Lora
from zsim.model.workload import SampleBatch

_SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings", "type_vocab_size"),
    *("num_local_experts", "num_experts_per_tok", "n_embd", "n_head", "n_layer", "n_inner"),
    *("n_positions", "num_experts", "n_routed_experts", "moe_intermediate_size", "q_lora_rank"),
    *("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
    *("shared_expert_intermediate_size", "decoder_sparse_step", "sliding_window_pattern"),
    *("linear_num_key_heads", "linear_num_value_heads", "linear_conv_kernel_dim", "chunk_size"),
    *("linear_key_head_dim", "linear_value_head_dim", "full_attention_interval", "conv_kernel"),
    *("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "moe_latent_size"),
    *("mamba_n_groups", "mamba_d_conv", "mamba_chunk_size", "moe_shared_expert_intermediate_size"),
    *("depth", "embed_dim", "num_heads", "in_channels", "num_channels", "patch_size", "image_size"),
    *("spatial_merge_size", "temporal_patch_size", "window_size", "num_position_embeddings"),
    *("mm_tokens_per_image", "no_rope_layer_interval", "num_labels"),
)
_FRACTIONS = (
    *("attention_dropout", "hidden_dropout", "attn_pdrop", "resid_pdrop", "embd_pdrop"),
    *("rotary_pct", "hidden_dropout_prob", "attention_probs_dropout_prob"),
    "partial_rotary_factor",
)
_KINDS: dict[str, Any] = {
    **dict.fromkeys(_SIZES, Count),
    **dict.fromkeys(_FRACTIONS, Fraction),
    **dict.fromkeys(("tie_word_embeddings", "attention_bias", "mlp_bias"), bool),
    **dict.fromkeys(("use_sliding_window", "use_parallel_residual", "qkv_bias"), bool),
    **dict.fromkeys(("first_k_dense_replace", "n_shared_experts", "max_window_layers"), Index),
    "sliding_window": Index,
    **dict.fromkeys(("use_qk_norm", "use_bias", "use_conv_bias", "mamba_conv_bias"), bool),
    "gated_mlp": bool,
    **dict.fromkeys(("mlp_only_layers", "no_rope_layers"), tuple[Index, ...]),
    **dict.fromkeys(("fullatt_block_indexes", "deepstack_visual_indexes"), tuple[Index, ...]),
    **dict.fromkeys(("layer_types", "layers_block_type", "mlp_layer_types"), tuple[str, ...]),
    **dict.fromkeys(("hybrid_override_pattern", "mlp_hidden_act"), str),
    "mlp_ratio": Positive,
    **dict.fromkeys(("model_type", "hidden_act", "hidden_activation", "activation_function"), str),
    "architectures": tuple[str, ...],
}
_OFF_IF_NULL = (
    *("q_lora_rank", "sliding_window", "n_shared_experts"),
    *("attn_logit_softcapping", "final_logit_softcapping"),
)
"""For any other key, null means its default."""
_SECTIONS = ("text_config", "vision_config", "rope_parameters")
_DESCRIBED_HEADS = (
    *("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForPreTraining"),
    "ForConditionalGeneration",
)
_CLASSIFIER = "ForSequenceClassification"
_MOST_TOWER_BLOCKS = 256
_FLOATS = ("fp8", "fbgemm_fp8", "mxfp4", "nvfp4", "modelopt")
"""These formats have no backward, so they are widened for training."""
QUANTIZATION = "quantization_config"
_BY_BITS = {4: NF4, 8: INT8}
_UNMODELLED = (
    *("use_dora", "rank_pattern", "layers_to_transform", "layer_replication", "lora_bias"),
    *("exclude_modules", "trainable_token_indices"),
)


def from_config(
    name: str, config: Config, sample: SampleBatch, listed: Callable[[], Model] | None = None
) -> Model:
    """Return the config's model. A built-in family needs no torch, and any other is traced.

    Without torch, the `listed` tensors or a like model stand in, with a gap.
    """
    is_traced = not _is_described(config) or _other_head(config)
    text = json.dumps(config, default=str)
    try:
        return _from_text(name, text, sample if is_traced else SampleBatch())
    except MissingExtra:
        if listed and not _language_model(config):
            gap = no_activations(f"{_family(config)} is no built-in family", live.INSTALL)
            return replace(listed(), gaps=(gap,))
        if not (model := _stand_in(name, text)):
            raise
        return model


def described_by(config: Config) -> Model | None:
    """Return the config's model if its family is built in, and otherwise None."""
    return _built("", config) if _family(config) in FAMILIES else None


@lru_cache(maxsize=16)
def _from_text(name: str, text: str, sample: SampleBatch) -> Model:
    config = json.loads(text)
    return _quantized(config, _unquantized(name, _without_quantization(config), sample))


def _unquantized(name: str, config: Config, sample: SampleBatch) -> Model:
    if _is_described(config) and not _other_head(config):
        return _built(name, config)
    try:
        return live.traced(name, config, sample)
    except ScenarioError as error:
        part = _language_model(config)
        if isinstance(error, MissingExtra) or sample.inputs.given or not part:
            raise
        reason, memory = _left_out(config)
        gap = Gap(key="model", reason=f"{reason}, since {error.message}", memory=memory)
        return replace(_built(name, part), gaps=(gap,))


@lru_cache(maxsize=16)
def _stand_in(name: str, text: str) -> Model | None:
    """Return the nearest model that needs no trace, or None if the config has no usual sizes."""
    config = json.loads(text)
    if part := _language_model(config):
        gap = live.needs_torch(*_left_out(config))
    else:
        sizes = _text_config(config)
        has_experts = any(sizes.get(key) for key in EXPERT_COUNTS)
        family = "qwen3_moe" if has_experts else "llama"
        usual = {"moe_intermediate_size": sizes.get("intermediate_size"), "num_experts_per_tok": 2}
        part = usual | sizes | {"model_type": family}
        reason = f"{_family(config)} is no built-in family, and is taken as {family} of its sizes"
        gap = live.needs_torch(reason, "either")
    try:
        return _quantized(config, replace(_built(name, part), gaps=(gap,)))
    except ScenarioError:
        if _language_model(config):
            raise
        return None


def _text_config(config: Config) -> dict[str, Any]:
    if _is_described(config) or not isinstance(text := config.get("text_config"), Mapping):
        return dict(config)
    return {key: config[key] for key in ("tie_word_embeddings",) if key in config} | dict(text)


def _language_model(config: Config) -> Config | None:
    """Return the config of the built-in model that is a part of this one, if there is one."""
    return text if _is_described(text := _text_config(config)) else None


def _left_out(config: Config) -> tuple[str, str]:
    """Return what `_language_model` lacks of the whole, and what memory that may need."""
    if not _is_described(config):
        return "only the language model in text_config is counted, and no tower", "more"
    return f"{_other_head(config)} is taken to have a language-model head", "either"


def _is_described(config: Config) -> bool:
    vision = config.get("vision_config")
    pools = isinstance(vision, Mapping) and vision.get(
        "vision_use_head", _family(config) == "gemma3"
    )
    return _family(config) in FAMILIES and not (config.get("add_cross_attention") or pools)


def _class_of(config: Config) -> str:
    stated = config.get("architectures") or ("",)
    return str(parse_value(_KINDS["architectures"], stated, "architectures")[0])


def _labels(config: Config) -> int | None:
    """Return the outputs of a decoder's classifier, if that is the config's class."""
    if not _class_of(config).endswith(_CLASSIFIER) or _family(config) == "bert":
        return None
    named = config.get("id2label")
    stated = config.get("num_labels") or (len(named) if isinstance(named, Mapping) else 0)
    return int(parse_value(Count, stated or 2, "num_labels"))


def _other_head(config: Config) -> str | None:
    """Return the config's class, if no built-in family has its head."""
    name = _class_of(config)
    return None if not name or name.endswith(_DESCRIBED_HEADS) or _labels(config) else name


def _family(config: Config) -> str:
    return str(config.get("model_type")).lower()


def _built(name: str, config: Config) -> Model:
    model, labels = build_model(name, _describe(config)), _labels(config)
    return with_head(model, Head(labels=labels)) if labels else model


def _describe(config: Config) -> ModelSpec:
    family = _family(config)
    try:
        return FAMILIES[family](_checked(config) | {"model_type": family})
    except KeyError as missing:
        raise ScenarioError(f"a {family} config needs this key", missing.args[0]) from None


def _checked(config: Config, section: str = "") -> dict[str, Any]:
    """Return the config with its values parsed, and without the nulls that mean a default."""
    stated = {
        key: value for key, value in config.items() if value is not None or key in _OFF_IF_NULL
    }
    for key, value in stated.items():
        if key in _SECTIONS and section.count(".") < 2:
            stated[key] = _checked(
                parse_value(dict[str, Any], value, section + key), f"{section}{key}."
            )
        elif key in _KINDS and value is not None:
            stated[key] = parse_value(_KINDS[key], value, section + key)
    if stated.get("sliding_window") == 0:
        stated["sliding_window"] = None
    if section == "vision_config.":
        for key in ("depth", "num_hidden_layers"):
            if stated.get(key, 0) > _MOST_TOWER_BLOCKS:
                raise ScenarioError(f"the limit is {_MOST_TOWER_BLOCKS} blocks", section + key)
    return stated


def _without_quantization(config: Config) -> Config:
    return {key: value for key, value in config.items() if key != QUANTIZATION}


def _quantized(config: Config, model: Model) -> Model:
    """Return the model with the dtype in which the config keeps frozen linear layers packed."""
    stated = config.get(QUANTIZATION) or config.get("quantization")
    if not stated:
        return model
    stated = stated if isinstance(stated, Mapping) else {}
    method = str(stated.get("quant_method") or "an unnamed method").strip().lower()

    def read(kind: Any, *spellings: str) -> Any:
        key = next((key for key in spellings if stated.get(key) is not None), None)
        return key and parse_value(kind, stated[key], f"quantization_config.{key}")

    def packed(dtype: str | None, note: str, *gaps: Gap) -> Model:
        note += " A tensor that is trained is taken as unquantized." if dtype else ""
        notes = (*model.notes, note)
        return replace(model, quantized_as=dtype, notes=notes, gaps=(*model.gaps, *gaps))

    if read(bool, "load_in_8bit", "_load_in_8bit"):
        return packed(INT8, "Frozen linear layers are int8, as the config says.")
    if read(bool, "load_in_4bit", "_load_in_4bit"):
        dtype = NF4_DOUBLE if read(bool, "bnb_4bit_use_double_quant") else NF4
        return packed(dtype, "Frozen linear layers have 4 bits, as the config says.")
    widened = f"The weights are saved quantized by {method}, and are taken as widened for training."
    if method in _FLOATS:
        return packed(None, widened)
    doubt = partial(Gap, key=QUANTIZATION, memory="less", settled_by=("model.frozen_dtype",))
    if (bits := read(Positive, "bits", "w_bit")) not in _BY_BITS:
        return packed(None, widened, doubt(reason=f"frozen weights may stay packed by {method}"))
    dtype = _BY_BITS[bits]
    # Its groups are larger than nf4's blocks, so its scales take no more room.
    gap = doubt(
        reason=f"{method} has other scales and kernels than {dtype}",
        memory="less" if dtype == NF4 else "same",
        extremes=({"model.double_quantization": True},) if dtype == NF4 else (),
    )
    return packed(dtype, f"Frozen linear layers have {bits:g} bits by {method}.", gap)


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
