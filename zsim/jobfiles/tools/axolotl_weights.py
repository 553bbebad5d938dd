"""This module reads which weights an axolotl job trains, and the dtypes that it loads them in."""

import math
import re
from collections.abc import Mapping

from zsim.io.schema import Count
from zsim.jobfiles.draft import Entry, first_enabled
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.tools import adapters, multimodal
from zsim.jobfiles.tools.axolotl_rules import LORA_KERNELS

_TOWERS_PREFIX = re.compile(r"language_model\\?\.")
_ROWS = re.compile(r"(?<=.)\[\d*(:\d*)?\]$")
"""A pattern may end in the rows that learn. The others keep their gradients, as zeros."""
_PLAIN_OVERRIDES = re.compile(r"router|rope|max_position|use_cache|_token_id|pretraining_tp")


def put_weights(job: ParsedJob) -> None:
    """Put the head, the adapters, and what is frozen or quantized."""
    keys = job.keys
    _put_head(job)
    if keys.is_on("adapter"):
        _put_adapter(job)
        _put_quantization(job)
    if keys.is_on("unfrozen_parameters"):
        _put_unfrozen(job)
    if job.model.patching:
        _put_tower(job)
    overrides = keys.find("model_config")
    for name in overrides.value if overrides and isinstance(overrides.value, Mapping) else ():
        if not _PLAIN_OVERRIDES.search(str(name)):
            reason = "zsim takes the model's config as it is published"
            job.gap(f"model_config.{name}", reason, "either", settled_by=["model"])
    keeps_packed = not keys.is_on("model_quantization_config_kwargs.dequantize")
    if keeps_packed and keys.is_on("model_quantization_config"):
        job.gap("model_quantization_config", "the weights are simulated unquantized", "less")


def _put_head(job: ParsedJob) -> None:
    keys, kind = job.keys, job.keys.string("model_type", default="")
    pairs, steps = keys.switch("reward_model"), keys.switch("process_reward_model")
    scores = first_enabled(pairs, steps, kind.derive(kind.value.endswith("Classification")))
    if scores.value:
        usual = scores.derive(1 if pairs.value else 2)
        adapters.put_head(job, keys.count("num_labels") if keys.has("num_labels") else usual)


def _put_adapter(job: ParsedJob) -> None:
    keys = job.keys
    targets = keys.strings("lora_target_modules", default=adapters.default_targets(job))
    if not job.model.patching:
        targets = targets._replace(value=[_TOWERS_PREFIX.sub("", name) for name in targets.value])
    if (is_all := keys.switch("lora_target_linear")).value:
        targets = is_all.derive(["all-linear"])
    adapters.put_lora(job, keys.count("lora_r"), targets, keys.strings("lora_modules_to_save"))
    if (kind := keys.string("adapter").value) not in ("lora", "qlora"):
        job.gap("adapter", f"{kind} is simulated as LoRA", "either")
    adapters.doubt_saved(job, "lora_model_dir", "lora_r")
    others = ("rl", "load_in_8bit", "trust_remote_code")
    is_automatic = not keys.has(*LORA_KERNELS, "lora_embedding_kernel")
    named = next(filter(keys.is_on, LORA_KERNELS), None)
    if named or (is_automatic and not any(map(keys.is_on, others))):
        # They save no more than fused activations with two adapters a block and no dropout do.
        least = {"training.kernels": "fused", "model.lora.dropout": 0}
        job.gap(
            named or LORA_KERNELS[0],
            f"axolotl's fused LoRA kernels{'' if named else ', on by default,'} are not modelled",
            "less",
            extremes=[least | {"model.lora.targets": list(adapters.default_targets(job))}],
        )


def _put_tower(job: ParsedJob) -> None:
    """`freeze_mm_modules` runs last, so it freezes the adapters in the tower too."""
    keys, frozen = job.keys, job.keys.switch("freeze_mm_modules", default=False)

    def is_language(name: str) -> bool:
        return job.model.part_of(name) == "language"

    if frozen.value and keys.is_on("adapter"):
        multimodal.limit_adapters(job, is_language)
    elif frozen.value:
        adapters.put_trained(job, frozen, is_language)
    if not keys.is_on("processor_type"):
        multimodal.put_text_alone(job, "axolotl collates images only with a processor_type")
    size = keys.get(Count | tuple[Count, Count], "image_size")
    pixels = math.prod(size.value) if isinstance(size.value, tuple) else (size.value or 0) ** 2
    multimodal.put_images(job, size.derive(pixels))


def _put_quantization(job: ParsedJob) -> None:
    keys, bits = job.keys, adapters.loaded_bits(job)
    if bits.value == 4 and keys.string("adapter").value == "lora":
        reason = "axolotl 0.21 quantizes to 4 bits only for `adapter: qlora`, unlike older releases"
        job.gap("load_in_4bit", reason, "less", extremes=[{"model.frozen_dtype": "nf4"}])
        return
    nested = keys.switch("bnb_config_kwargs.bnb_4bit_use_double_quant", default=True)
    adapters.put_quantization(job, bits, nested)


def _put_unfrozen(job: ParsedJob) -> None:
    """Freeze what no pattern matches. As in axolotl, a dot is literal unless a plus follows."""
    texts = job.keys.get(list[str] | str, "unfrozen_parameters")
    patterns = []
    for text in [texts.value] if isinstance(texts.value, str) else texts.value:
        try:
            patterns.append(re.compile(re.sub(r"\.(?!\+)", r"\\.", _ROWS.sub("", text))))
        except re.error as error:
            job.keys.refuse("unfrozen_parameters", f"{text!r} is no regular expression: {error}")
    has_adapters = job.keys.is_on("adapter")

    def is_trained(name: str) -> bool:
        if job.keys.is_on("freeze_mm_modules") and job.model.part_of(name) != "language":
            return False
        inside = name.replace("model.", "model.language_model.", 1), f"language_model.{name}"
        names = (f"base_model.model.{n}" if has_adapters else n for n in (name, *inside))
        return any(pattern.match(each) for each in names for pattern in patterns)

    if any(is_trained(tensor.name) for tensor in job.model.tensors):
        if has_adapters:
            job.gap("unfrozen_parameters", "zsim trains only the adapters", "more")
        else:
            adapters.put_trained(job, texts, is_trained)
    else:
        reason = "no pattern matches a weight of the language model, so axolotl may train none"
        job.gap("unfrozen_parameters", reason, "less", settled_by=["model.frozen"])


def put_dtypes(job: ParsedJob, half: Entry, attention: str) -> None:
    """Revise the dtypes where they are not Trainer's, for this `attn_implementation`."""
    keys, dtype, framework = job.keys, half.value, job.draft.get("sharding.framework")
    if not dtype or framework == "deepspeed":  # DeepSpeed casts every weight.
        return
    if keys.is_on("adapter"):
        _put_adapter_dtypes(job, half, framework)
    elif keys.is_on("reinit_weights"):
        _put_new_weights(job, half, framework)
    elif framework == "fsdp" and dtype == "bf16":
        origin = "derived: axolotl shards the weights as they are loaded, with no master copy"
        job.draft.revise("training.precision", "bf16-true", origin)
    elif framework == "ddp":
        restores = attention not in ("", "sdpa", "eager") or cuts_cross_entropy(job)
        upcast = [] if restores else _upcast(job)
        if upcast or dtype == "fp16":
            _put_autocast(
                job, half, upcast, "the embedding, head and norms without flash attention"
            )


def cuts_cross_entropy(job: ParsedJob) -> bool:
    """Return whether the job's loss is that of the plugin for Cut Cross Entropy."""
    return "CutCrossEntropyPlugin" in plugins(job) and job.keys.switch("cut_cross_entropy").value


def plugins(job: ParsedJob) -> list[str]:
    """Return the class names of the job's plugins."""
    return [re.split("[.:]", name)[-1] for name in job.keys.strings("plugins").value]


def _upcast(job: ParsedJob) -> list[str]:
    names = [name for tensor in job.model.tensors for name in tensor.names]
    head = () if job.draft.get("model.head.labels") else ("lm_head",)
    parts = ("embed_tokens", "embed_in", "word_embeddings", *head, "norm", ".gate.")
    return [f"*{part}*" for part in parts if any(part in name for name in names)]


def _put_autocast(job: ParsedJob, half: Entry, upcast: list[str], what: str) -> None:
    dtypes = dict.fromkeys(("parameter", "gradient", "moments", "autocast"), half.value)
    job.draft.revise("training.precision", *half.derive(dtypes))
    job.draft.put("model.upcast", upcast or None, f"derived: axolotl has fp32 for {what}")


def _put_adapter_dtypes(job: ParsedJob, half: Entry, framework: str) -> None:
    keys = job.keys
    if framework != "ddp":
        return
    if not keys.switch("peft_autocast_adapter_dtype", default=True).value:
        _put_autocast(job, half, [], "")
    elif keys.is_on("lora_modules_to_save"):
        _put_autocast(job, half, ["*.lora_[AB]*"], "the adapters, but not the saved modules")
    is_prepared = job.draft.get("model.frozen_dtype") and not keys.is_on("quantize_moe_experts")
    if is_prepared and job.has_experts:
        origin = "derived: PEFT widens what is not quantized, and axolotl leaves the experts so"
        job.draft.put("model.unquantized_dtype", "fp32", origin)


def _put_new_weights(job: ParsedJob, half: Entry, framework: str) -> None:
    """A model that is built from its config is not given the job's dtype."""
    layout = "master" if framework.startswith("fsdp") else "autocast"
    origin = "derived: a model that is built from its config is in fp32"
    job.draft.revise("training.precision", f"{half.value}-{layout}", origin)
    if job.keys.string("model_type", default="Auto").value.startswith("Auto"):
        job.gap(
            job.keys.find("reinit_weights") or "reinit_weights",
            "the weights are taken as fp32, but an Auto class follows a dtype in the config",
            "less",
            settled_by=["training.precision"],
            extremes=[{"training.precision": "bf16-true"}],
        )
