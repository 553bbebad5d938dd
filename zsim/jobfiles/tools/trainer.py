"""This module reads and writes scripts that take Trainer's arguments, and TRL's recipes."""

from dataclasses import replace
from pathlib import PurePosixPath

from zsim.jobfiles.draft import Entry
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
from zsim.jobfiles.tools import adapters, trainer_core
from zsim.jobfiles.tools.tool import Tool

_MODEL_KEYS = ("model_name_or_path", "model_name", "model_id", "model_path", "model")
_TRAINER_LENGTHS = ("model_max_length", "block_size")
_LENGTHS = ("max_length", "max_seq_length", *_TRAINER_LENGTHS, "max_seq_len", "seq_length")
_ONLY_IN_TRL = (
    *("use_peft", "packing", "dataset_text_field", "dataset_num_proc", "accelerate_config"),
    *("loss_type", "beta", "assistant_only_loss", "completion_only_loss", "padding_free"),
)
_TRAINERS = ("sft", "dpo", "orpo", "cpo", "kto", "reward", "grpo", "rloo", "ppo")
_WITH_PAIRS = ("dpo", "orpo", "cpo", "reward")
_DTYPE = ("dtype", "torch_dtype")


def _named_trainer(job: ParsedJob) -> str | None:
    """Return the TRL trainer that a command such as `trl sft` or `run_dpo.py` names."""
    name = PurePosixPath(job.program[-1]).name.removesuffix(".py") if job.program else ""
    words = name.lower().replace(".", "_").replace("-", "_").split("_")
    return next((word for word in words if word in _TRAINERS), None)


def _is_trl(job: ParsedJob) -> bool:
    keys = job.keys
    runs_trl = any("trl" in word.replace(".", "/").split("/") for word in job.program)
    if runs_trl or keys.has(*_ONLY_IN_TRL):
        return True
    is_recipe = keys.document.syntax == "yaml"
    return not keys.has(*_TRAINER_LENGTHS) and (is_recipe or _named_trainer(job) is not None)


def _trainer(job: ParsedJob) -> Entry:
    if named := _named_trainer(job):
        return Entry(named, f"derived from the command {' '.join(job.program)}")
    if stated := job.keys.find("num_generations"):
        return Entry("grpo", f"derived from {stated.place}")
    is_sft = job.keys.strings("loss_type").value[:1] in (["nll"], ["dft"], ["chunked_nll"])
    if not is_sft and (stated := job.keys.find("beta", "loss_type")):
        return Entry("dpo", f"derived from {stated.place}")
    return Entry("sft", "assumed")


def read(job: ParsedJob) -> None:
    """Fill in the draft scenario from Trainer's or TRL's keys."""
    keys, is_trl = job.keys, _is_trl(job)
    keys.tool = "TRL" if is_trl else "Trainer"
    job.put_cluster(job.put_model(*_MODEL_KEYS))
    trainer = _trainer(job) if is_trl else Entry("sft", "assumed")
    job.put_length(keys.count(*_LENGTHS, default=1024 if is_trl else None), "max_length")
    dtype = keys.string(*_DTYPE)
    if keys.switch("use_peft", "use_lora", "lora_enable").value:
        targets = keys.strings("lora_target_modules", default=adapters.default_targets(job))
        rank = keys.count("lora_r", "lora_rank", default=16)
        adapters.put_lora(job, rank, targets, keys.strings("lora_modules_to_save"), 0.05)
    adapters.put_quantization(job, adapters.loaded_bits(job), keys.switch("use_bnb_nested_quant"))
    _put_frozen_dtype(job, dtype)
    adapters.put_method(job, trainer, trainer.value in _WITH_PAIRS, trainer.value in ("dpo", "kto"))
    arguments = trainer_core.standard_arguments(job, checkpoints=is_trl)
    if is_trl and not arguments.half.value and not keys.has("bf16", "no_bf16"):
        arguments = replace(arguments, half=Entry("bf16", "assumed, as TRL does without bf16"))
    loads_bf16 = dtype.value in ("bfloat16", "auto")
    trainer_core.put_arguments(job, replace(arguments, loads_bf16=loads_bf16, finds_unused=True))
    trainer_core.put_liger(job, keys.switch("use_liger_kernel", "use_liger"))
    is_own_script = not job.program or _named_trainer(job)
    has_old_keys = keys.has("max_seq_length", "torch_dtype")
    if is_trl and is_own_script and trainer.value == "sft" and not has_old_keys:
        job.draft.put("training.loss", "chunked", "assumed, as TRL 1.20 does; `full` in 0.24")


def _put_frozen_dtype(job: ParsedJob, dtype: Entry) -> None:
    if not job.draft.get("model.lora.rank") or job.draft.get("model.frozen_dtype"):
        return
    if dtype.value == "float32":
        job.put("model.frozen_dtype", dtype.derive("fp32"))
    elif dtype.value is None:
        job.note(
            "Is the frozen model loaded in 16 bits, as assumed? TRL loads it in fp32 without "
            "--dtype; then set model.frozen_dtype to fp32."
        )


def write(job: ParsedJob, plan: PlannedSettings) -> None:
    """Set the keys that the plan changes."""
    keys = job.keys
    if plan.changes("model.parameters"):
        keys.set(plan.model_name, *_MODEL_KEYS)
    if plan.changes("training.sequence_length"):
        keys.set(
            plan["training.sequence_length"], *(_LENGTHS if plan.original else _TRAINER_LENGTHS)
        )
    if plan.changes("model.") and (lora := plan.lora):
        keys.set(True, "use_peft")
        keys.set(lora.rank, "lora_r", "lora_rank")
        keys.set(lora.dropout, "lora_dropout")
        keys.set(list(lora.targets), "lora_target_modules")
        keys.set(list(lora.modules_to_save) or None, "lora_modules_to_save")
        for name, dtype in (("load_in_4bit", "nf4"), ("load_in_8bit", "int8")):
            keys.set(plan.frozen_dtype == dtype or None, name)
    precision = plan["training.precision"]
    if plan.changes("training.precision") and (plan.lora or precision == "bf16-true"):
        keys.set("float32" if plan.frozen_dtype == "fp32" else "bfloat16", *_DTYPE)
    elif precision == "bf16-autocast" and keys.has(*_DTYPE) and not plan.lora:
        keys.set("float32", *_DTYPE)
    trainer_core.write_arguments(job, plan, "per_device_train_batch_size")
    trainer_core.write_checkpointing(job, plan)
    trainer_core.write_liger(job, plan)


def detect(job: ParsedJob) -> bool:
    """Return whether the job has Trainer's keys. The tools built on Trainer are asked first."""
    return job.keys.document.syntax != "toml" and job.keys.has(
        "model_name_or_path", "per_device_train_batch_size", "gradient_accumulation_steps"
    )


TOOL = Tool(
    name="Trainer",
    detect=detect,
    read=read,
    write=write,
    frameworks=trainer_core.FRAMEWORKS,
    recomputations=trainer_core.RECOMPUTATIONS,
    losses=("full", "in-place", "fused"),
    blank=("train.sh", "torchrun --nnodes 1 --nproc_per_node 1 train.py\n"),
)
