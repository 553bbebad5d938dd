"""A script that parses Trainer's arguments, and TRL's recipes and commands."""

from dataclasses import replace
from pathlib import PurePosixPath

from zsim.jobfiles.draft import Entry
from zsim.jobfiles.launch.plan import Plan
from zsim.jobfiles.reading import Reading
from zsim.jobfiles.tools import adapters, trainer_core, trainer_writing
from zsim.jobfiles.tools.tool import Tool

MODEL_KEYS = ("model_name_or_path", "model_name", "model_id", "model_path", "model")
_TRAINER_LENGTHS = ("model_max_length", "block_size")
_LENGTHS = ("max_length", "max_seq_length", *_TRAINER_LENGTHS, "max_seq_len", "seq_length")
_ONLY_IN_TRL = (
    *("use_peft", "packing", "dataset_text_field", "dataset_num_proc", "accelerate_config"),
    *("loss_type", "beta", "assistant_only_loss", "completion_only_loss", "padding_free"),
)
_TRAINERS = ("sft", "dpo", "orpo", "cpo", "kto", "reward", "grpo", "rloo", "ppo")
_WITH_PAIRS = ("dpo", "orpo", "cpo", "reward")
_DTYPE = ("dtype", "torch_dtype")


def _named_trainer(job: Reading) -> str | None:
    """As in `trl sft`, `sft.py`, `run_dpo.py` or `trl.scripts.sft`."""
    name = PurePosixPath(job.program[-1]).name.removesuffix(".py") if job.program else ""
    words = name.lower().replace(".", "_").replace("-", "_").split("_")
    return next((word for word in words if word in _TRAINERS), None)


def _is_trl(job: Reading) -> bool:
    keys = job.keys
    if keys.has(*_ONLY_IN_TRL) or any(
        "trl" in word.replace(".", "/").split("/") for word in job.program
    ):
        return True
    is_recipe = keys.home.syntax == "yaml"
    return not keys.has(*_TRAINER_LENGTHS) and (is_recipe or _named_trainer(job) is not None)


def _trainer(job: Reading) -> Entry:
    if named := _named_trainer(job):
        return Entry(named, f"derived from the command {' '.join(job.program)}")
    if stated := job.keys.find("num_generations"):
        return Entry("grpo", f"derived from {stated.place}")
    is_sft = job.keys.words("loss_type").value[:1] in (["nll"], ["dft"], ["chunked_nll"])
    if not is_sft and (stated := job.keys.find("beta", "loss_type")):
        return Entry("dpo", f"derived from {stated.place}")
    return Entry("sft", "assumed")


def read(job: Reading) -> None:
    keys, is_trl = job.keys, _is_trl(job)
    keys.tool = "TRL" if is_trl else "Trainer"
    job.settle(job.put_model(*MODEL_KEYS))
    trainer = _trainer(job) if is_trl else Entry("sft", "assumed")
    job.put_length(keys.count(*_LENGTHS, default=1024 if is_trl else None), "max_length")
    dtype = keys.word(*_DTYPE)
    if keys.switch("use_peft", "use_lora", "lora_enable").value:
        targets = keys.words("lora_target_modules", default=adapters.usual_targets(job))
        rank = keys.count("lora_r", "lora_rank", default=16)
        adapters.put_lora(job, rank, targets, keys.words("lora_modules_to_save"), 0.05)
    adapters.put_quantization(job, adapters.loaded_bits(job), keys.switch("use_bnb_nested_quant"))
    _put_frozen_dtype(job, dtype)
    adapters.put_method(job, trainer, trainer.value in _WITH_PAIRS, trainer.value in ("dpo", "kto"))
    arguments = trainer_core.usual_arguments(job, checkpoints=is_trl)
    if is_trl and not arguments.half.value and not keys.has("bf16", "no_bf16"):
        arguments = replace(arguments, half=Entry("bf16", "assumed, as TRL does without bf16"))
    trainer_core.put_arguments(
        job, replace(arguments, loads_bf16=dtype.value in ("bfloat16", "auto"))
    )
    trainer_core.put_liger(job, keys.switch("use_liger_kernel", "use_liger"))
    is_own_script = not job.program or _named_trainer(job)
    if (
        is_trl
        and is_own_script
        and trainer.value == "sft"
        and not keys.has("max_seq_length", "torch_dtype")
    ):
        job.draft.put("training.loss", "chunked", "assumed, as TRL 1.20 does; `full` in 0.24")


def _put_frozen_dtype(job: Reading, dtype: Entry) -> None:
    if not job.draft.get("model.lora.rank") or job.draft.get("model.frozen_dtype"):
        return
    if dtype.value == "float32":
        job.put("model.frozen_dtype", dtype.gives("fp32"))
    elif dtype.value is None:
        job.draft.notes.append(
            "Is the frozen model loaded in 16 bits, as assumed? TRL loads it in fp32 without "
            "--dtype; then set model.frozen_dtype to fp32."
        )


def write(job: Reading, plan: Plan) -> None:
    keys = job.keys
    if plan.changes("model.parameters"):
        keys.set(plan.model_name, *MODEL_KEYS)
    if plan.changes("training.sequence_length"):
        keys.set(plan["training.sequence_length"], *(_LENGTHS if plan.before else _TRAINER_LENGTHS))
    if plan.changes("model.") and (lora := plan.lora):
        keys.set(True, "use_peft")
        keys.set(lora.rank, "lora_r", "lora_rank")
        keys.set(lora.dropout, "lora_dropout")
        keys.set(list(lora.targets), "lora_target_modules")
        keys.set(list(lora.modules_to_save) or None, "lora_modules_to_save")
        for name, dtype in (("load_in_4bit", "nf4"), ("load_in_8bit", "int8")):
            keys.set(plan.frozen_dtype == dtype or None, name)
    if plan.changes("training.precision") and (
        plan.lora or plan["training.precision"] == "bf16-true"
    ):
        keys.set("float32" if plan.frozen_dtype == "fp32" else "bfloat16", *_DTYPE)
    elif plan["training.precision"] == "bf16-autocast" and keys.has(*_DTYPE) and not plan.lora:
        keys.set("float32", *_DTYPE)
    trainer_writing.write_arguments(job, plan, "per_device_train_batch_size")
    trainer_writing.write_checkpointing(job, plan)
    trainer_writing.write_liger(job, plan)


TOOL = Tool(
    name="Trainer",
    read=read,
    write=write,
    frameworks=trainer_core.FRAMEWORKS,
    recomputations=trainer_core.RECOMPUTATIONS,
    losses=("full", "in-place", "fused"),
    blank=("train.sh", "torchrun --nnodes 1 --nproc_per_node 1 train.py\n"),
)
