"""This module reads and writes `swift sft`, `pt` and `rlhf`, ms-swift's Trainer commands."""

import json
from dataclasses import replace

from zsim.frameworks.deepspeed.options import BATCH_KEYS
from zsim.jobfiles.fsdp_dialects import SWIFT
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
from zsim.jobfiles.tools import adapters, trainer_core
from zsim.jobfiles.tools.tool import Tool

_DEFAULT_GLOBAL_BATCH = 16
_ON_HOST = {"device": "cpu"}
_OFFLOAD = {"offload_optimizer": _ON_HOST}
_BUCKET = {"reduce_bucket_size": 200_000_000}
_STAGE_THREE = dict.fromkeys(
    ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"),
    "auto",
) | {"stage3_gather_16bit_weights_on_model_save": True}
_BUILT_IN: dict[str, dict[str, object]] = {
    **{f"zero{stage}": {"stage": stage, **_BUCKET} for stage in range(3)},
    "zero2_offload": {"stage": 2, **_BUCKET, **_OFFLOAD},
    "zero3": {"stage": 3, **_STAGE_THREE},
    "zero3_offload": {"stage": 3, **_STAGE_THREE, **_OFFLOAD, "offload_param": _ON_HOST},
}


def put_tuner(job: ParsedJob, default: str) -> None:
    """Put the adapters and the method, which ms-swift's `megatron` command spells alike."""
    keys = job.keys
    tuner = keys.string("tuner_type", "train_type", default=default)
    if tuner.value != "full":
        targets = keys.strings("target_modules", default=["all-linear"])
        rank = keys.count("lora_rank", default=8)
        adapters.put_lora(job, rank, targets, keys.strings("modules_to_save"), default_dropout=0.05)
    if tuner.value not in ("full", "lora"):
        job.warn(f"zsim does not model {tuner.value}: simulated as LoRA.")
    if job.program[-1:] == ["rlhf"]:
        method = keys.string("rlhf_type", default="dpo")
        has_pairs = method.value in ("dpo", "orpo", "simpo", "cpo", "rm")
        has_reference = method.value in ("dpo", "kto")
        adapters.put_method(job, method, has_pairs, has_reference, keys.has("ref_model"))
    freezing = ("freeze_parameters", "freeze_parameters_ratio")
    job.warn_unmodelled(dict.fromkeys(freezing, "this freezing (set model.frozen)"))


def read(job: ParsedJob) -> None:
    """Fill in the draft scenario from ms-swift's flags."""
    keys = job.keys
    keys.tool = "ms-swift"
    job.put_cluster(job.put_model("model"))
    job.put_length(keys.count("packing_length", "max_length"), "--max_length")
    put_tuner(job, "lora")
    nested = keys.switch("bnb_4bit_use_double_quant", default=True)
    adapters.put_quantization(job, keys.count("quant_bits"), nested)
    _open_built_in(job)
    arguments = trainer_core.standard_arguments(job, batch=1, checkpoints=True)
    if not arguments.accumulation.is_stated:
        steps = -(-_DEFAULT_GLOBAL_BATCH // (arguments.batch.value * job.data_ranks))
        arguments = replace(arguments, accumulation=arguments.accumulation._replace(value=steps))
    dtype = keys.string("torch_dtype", default="bfloat16")
    if not arguments.half.value:
        half = dtype.derive({"bfloat16": "bf16", "float16": "fp16"}.get(dtype.value))
        arguments = replace(arguments, half=half)
    trainer_core.put_arguments(job, replace(arguments, loads_bf16=dtype.value == "bfloat16"))
    trainer_core.put_liger(job, keys.switch("use_liger_kernel"))
    job.warn_unmodelled({"sequence_parallel_size": "ms-swift's sequence parallelism"})


def _open_built_in(job: ParsedJob) -> None:
    """Supply the ds_config that comes with ms-swift, for a name such as `--deepspeed zero2`."""
    if (stated := job.keys.find("deepspeed")) and (zero := _BUILT_IN.get(str(stated.value))):
        config = {
            **{dtype: {"enabled": "auto"} for dtype in ("bf16", "fp16")},
            **dict.fromkeys((*BATCH_KEYS, "gradient_clipping"), "auto"),
            "zero_optimization": zero | {"overlap_comm": False},
        }
        job.files.replaced.setdefault(stated.value, json.dumps(config, indent=2))


def write(job: ParsedJob, plan: PlannedSettings) -> None:
    """Set the keys that the plan changes."""
    if plan.changes("training.sequence_length"):
        job.keys.set(plan["training.sequence_length"], "max_length")
    trainer_core.write_arguments(job, plan, "per_device_train_batch_size")
    trainer_core.write_checkpointing(job, plan)
    trainer_core.write_liger(job, plan)


def detect(job: ParsedJob) -> bool:
    """Return whether the job is started by ms-swift's command."""
    return job.program[:1] == ["swift"]


TOOL = Tool(
    name="ms-swift",
    detect=detect,
    read=read,
    fsdp_dialect=SWIFT,
    write=write,
    frameworks=("ddp", "deepspeed"),
    recomputations=trainer_core.RECOMPUTATIONS,
    losses=("full", "in-place", "fused"),
)
