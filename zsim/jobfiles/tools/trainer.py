"""This module reads and writes scripts that take Trainer's arguments, as transformers' examples do.

TRL's reader shares its steps for the model's dtype, adapters and kernels.
"""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath

from zsim.io.files import read_json
from zsim.jobfiles.draft import Entry, first_enabled
from zsim.jobfiles.keys import Keys
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
from zsim.jobfiles.table import key_table
from zsim.jobfiles.tools import accelerate, adapters, trainer_core
from zsim.jobfiles.tools.tool import Tool

_LENGTHS = ("block_size", "model_max_length")
_CLASSIFIERS = re.compile("run_(glue|classification|xnli|ner|qa)")
_FP32_FAMILIES = ("gpt2", "bert")
"""These checkpoints were published in fp32. Later language models come in 16 bits."""
_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "float"), "fp32"),
    **dict.fromkeys(("bfloat16", "bf16"), "bf16"),
    **dict.fromkeys(("float16", "fp16", "half"), "fp16"),
    "auto": None,
}
_HUB_KERNELS = "USE_HUB_KERNELS"
_USUAL_RANK, _LARGE_RANK = 16, 128


def program_name(job: ParsedJob) -> str:
    """Return the script's name without its folder and suffix, or the tool's subcommand."""
    return PurePosixPath(job.program[-1]).name.removesuffix(".py") if job.program else ""


def read(job: ParsedJob) -> None:
    """Fill in the draft scenario from Trainer's keys, and from those that scripts usually add."""
    keys = job.keys
    keys.use(key_table("trainer_script"))
    job.put_cluster(job.put_model("model_name_or_path"))
    labels = keys.count("num_labels")
    if not labels.value and _CLASSIFIERS.fullmatch(program_name(job)):
        labels = Entry(2, f"assumed, for {program_name(job)}.py")
    adapters.put_head(job, labels)
    put_script_adapters(job, keys.switch("use_lora"))
    dtype = loaded_dtype(job, keys, "dtype")
    if not keys.has("dtype") and any(job.retired_keys("transformers 4")):
        dtype = Entry("fp32", "assumed, as transformers 4 does without dtype")
    uses_fp16 = keys.is_on("fp16") or accelerate.mixed_precision(job.accelerate).value == "fp16"
    if uses_fp16 and not keys.has("dtype"):
        dtype = Entry("fp32", "assumed: the loss scaler works only on fp32 weights")
    put_training(job, trainer_core.standard_arguments(job), dtype, uses_hub_kernels(job))
    _doubt_precision(job, dtype)
    batching = _batching(job)
    name = "block_size" if batching.value == "pack" else "model_max_length"
    job.put_length(keys.count(*_LENGTHS), name, batching)
    if job.draft.get("evaluation.micro_batch"):
        job.put("evaluation.samples", keys.count("max_eval_samples"))


def _doubt_precision(job: ParsedJob, dtype: Entry) -> None:
    """Make a gap of the weights' dtype, where no flag and no release settles it."""
    precision = job.draft.get("training.precision")
    if dtype.is_stated or job.draft.get("model.lora.rank"):
        return
    if precision == "bf16-true" and (older := next(job.retired_keys(), None)):
        half = job.keys.is_on("bf16") or accelerate.mixed_precision(job.accelerate).value
        job.gap(
            older,
            "only older releases have this key; the weights are taken to load in 16 bits, and "
            "before transformers 5 they load in fp32",
            "more",
            settled_by=["training.precision"],
            extremes=[{"training.precision": "bf16-autocast" if half else "fp32"}],
        )
    if precision == "fp32" or precision.endswith("autocast"):
        is_replicated = job.draft.get("sharding.framework") in ("ddp", "generic")
        job.gap(
            "dtype",
            "the weights are taken to be in fp32, and the script may load them in 16 bits",
            "less",
            settled_by=["training.precision"],
            extremes=[{"training.precision": "bf16-true" if is_replicated else "bf16-master"}],
        )


def _batching(job: ParsedJob) -> Entry:
    keys, name = job.keys, program_name(job)
    joins_texts = keys.has("block_size") or name in ("run_clm", "run_mlm")
    if joins_texts and not keys.is_on("line_by_line"):
        return job.streams("the texts are joined and cut into blocks")
    fills = keys.switch("pad_to_max_length", default=bool(_CLASSIFIERS.fullmatch(name)))
    return fills.derive("pad-full" if fills.value else "pad")


def put_script_adapters(job: ParsedJob, switch: Entry) -> None:
    """Put LoRA and quantization under the names that people's own scripts give them."""
    keys, bits = job.keys, job.keys.count("bits", default=16)
    bits = first_enabled(adapters.loaded_bits(job), bits.derive(bits.value < 16 and bits.value))
    if not (switch.value or bits.value):  # Quantized weights cannot be trained without adapters.
        if not switch.is_stated and (stated := keys.find("lora_r")):
            job.gap(stated, "only your own script knows whether this turns LoRA on", "less")
        return
    rank = keys.count("lora_r", default=_USUAL_RANK)
    targets = keys.strings("lora_target_modules", default=["all-linear"])
    adapters.put_lora(job, rank, targets, keys.strings("lora_modules_to_save"))
    adapters.put_quantization(job, bits, keys.switch("use_bnb_nested_quant"))
    if not rank.is_stated:
        reason = f"the adapters' rank is the script's own, and is taken as {_USUAL_RANK}"
        ranks = [{"model.lora.rank": each} for each in (1, _LARGE_RANK)]
        job.gap("lora_r", reason, "either", settled_by=["model.lora.rank"], extremes=ranks)
    if not targets.is_stated:
        reason = "the adapted modules are the script's own, and all linear layers are taken"
        few = [{"model.lora.targets": list(adapters.default_targets(job))}]
        job.gap("lora_target_modules", reason, "less", settled_by=[*few[0]], extremes=few)


def loaded_dtype(job: ParsedJob, keys: Keys, *names: str) -> Entry:
    """Return `fp32`, `bf16` or `fp16`: the stated dtype, or for `auto` the checkpoint's."""
    stated = keys.choice([*_DTYPES, *(f"torch.{name}" for name in _DTYPES)], *names)
    if dtype := _DTYPES.get(str(stated.value).removeprefix("torch.")):
        return stated._replace(value=dtype)
    source = job.draft.get("model.source")
    file = source / "config.json" if isinstance(source, Path) and source.is_dir() else source
    if isinstance(file, Path) and file.name == "config.json" and file.is_file():
        config = read_json(file, mapping=True)
        if dtype := _DTYPES.get(str(config.get("dtype") or config.get("torch_dtype"))):
            return Entry(dtype, "derived from the model's config.json")
    family = job.model.architecture and job.model.architecture.family
    return Entry(
        "fp32" if family in _FP32_FAMILIES else "bf16", "assumed, as the checkpoint's dtype"
    )


def uses_hub_kernels(job: ParsedJob) -> Entry:
    """Return whether transformers fetches its kernels from the Hub, as 5.27 does by default."""
    if any(job.retired_keys()):
        return Entry(False, "assumed, as older releases of transformers do")
    stated = job.keys.section("env", job.files) if job.keys.has("env") else job.variables
    if stated.has(_HUB_KERNELS):
        return stated.switch(_HUB_KERNELS)
    return Entry(True, "assumed, as transformers 5.27 does")


def put_training(
    job: ParsedJob, arguments: trainer_core.TrainerArguments, dtype: Entry, hub_kernels: Entry
) -> None:
    """Put Trainer's arguments for a model that is loaded in `dtype`, and its kernels."""
    keys, draft = job.keys, job.draft
    job.put_if(keys.switch("use_flash_attention_2"), "training.attention", "flash2")
    arguments = replace(arguments, loads_bf16=dtype.value != "fp32", finds_unused=True)
    trainer_core.put_arguments(job, arguments)
    trainer_core.doubt_sharding(job)
    _doubt_visible_devices(job)
    trainer_core.put_liger(job, keys.switch("use_liger_kernel"), hub_kernels)
    framework, precision = draft.get("sharding.framework"), draft.get("training.precision")
    if not draft.get("model.lora.rank"):
        stated = keys.find("fp16") if dtype.value == "fp16" and keys.is_on("fp16") else None
        if stated and dtype.is_stated and framework == "ddp":
            raise stated.error("PyTorch cannot scale fp16 gradients; load the model in float32")
    elif draft.get("model.frozen_dtype"):
        job.put_if(dtype.derive(dtype.value == "fp32"), "model.unquantized_dtype", "fp32")
    elif framework != "deepspeed" and (dtype.value == "fp32") != (precision == "fp32"):
        job.put("model.frozen_dtype", dtype)  # DeepSpeed casts the whole model.


def _doubt_visible_devices(job: ParsedJob) -> None:
    """Make a gap of one process that sees several GPUs, all of which Trainer then uses."""
    visible = job.variables.find("CUDA_VISIBLE_DEVICES")
    is_alone = job.launcher.name == "python" and job.draft.get("cluster.ranks") == 1
    if is_alone and visible and "," in visible.value.strip(", "):
        job.gap(
            visible,
            "one process sees several GPUs, so Trainer uses DataParallel or the script a "
            "device_map, and one GPU is simulated",
            "either",
            settle="Start it with torchrun, or show it one GPU.",
        )


def write(job: ParsedJob, plan: PlannedSettings) -> None:
    """Set the keys that the plan changes."""
    job.keys.use(key_table("trainer_script"))
    if plan.changes("training.sequence_length"):
        job.keys.set(plan["training.sequence_length"], *_LENGTHS)
    if not plan.original:
        job.launch_notes.append("The flags are those of transformers' example run_clm.py.")
    write_training(job, plan, loads_fp32=False)


def write_training(job: ParsedJob, plan: PlannedSettings, loads_fp32: bool) -> None:
    """Write the model, its dtype and Trainer's arguments. `loads_fp32` is the tool's default."""
    keys, precision = job.keys, plan["training.precision"]
    if plan.changes("model.parameters"):
        keys.set(plan.model_name, "model_name_or_path")
    if plan.changes("training.precision", "model."):
        if plan.lora:
            is_fp32 = plan.frozen_dtype == "fp32" or (precision == "fp32" and not plan.frozen_dtype)
        else:
            is_fp32 = precision == "fp32" or precision.endswith("autocast")
        # A framework that keeps a master copy casts the model, whatever it was loaded in.
        matters = plan.lora or not precision.endswith("master")
        if matters and (keys.has("dtype") or not (is_fp32 and loads_fp32)):
            half = "float16" if precision.startswith("fp16") else "bfloat16"
            keys.set("float32" if is_fp32 else half, "dtype")
    if plan.changes("training.attention"):
        keys.set(
            trainer_core.ATTENTION_NAMES.get(plan["training.attention"]), "attn_implementation"
        )
    trainer_core.write_arguments(job, plan, "per_device_train_batch_size")
    trainer_core.write_checkpointing(job, plan)
    trainer_core.write_liger(job, plan)
    if plan.changes("training.kernels") and job.variables.has(_HUB_KERNELS):
        job.variables.set(int(plan["training.kernels"] != "eager"), _HUB_KERNELS)


def detect(job: ParsedJob) -> bool:
    """Return whether the job has Trainer's keys. The tools built on Trainer are asked first."""
    return job.keys.document.syntax != "toml" and job.keys.has(
        "model_name_or_path", "per_device_train_batch_size", "gradient_accumulation_steps"
    )


LAUNCH = f"{_HUB_KERNELS}=1 torchrun --nnodes 1 --nproc_per_node 1"
TOOL = Tool(
    name="Trainer",
    detect=detect,
    read=read,
    write=write,
    frameworks=trainer_core.FRAMEWORKS,
    optimizers=trainer_core.OPTIMIZERS,
    imposes=trainer_core.imposed,
    can_set=trainer_core.can_set,
    recomputations=trainer_core.RECOMPUTATIONS,
    losses=("full", "in-place", "fused"),
    fine_tunes=False,
    blank=("train.sh", f"{LAUNCH} train.py\n"),
)
