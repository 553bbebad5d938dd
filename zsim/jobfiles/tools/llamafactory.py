"""This module reads and writes LLaMA-Factory's YAML."""

from dataclasses import replace

from zsim.jobfiles.draft import first_enabled
from zsim.jobfiles.fsdp_dialects import LLAMA_FACTORY
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
from zsim.jobfiles.tools import adapters, trainer_core
from zsim.jobfiles.tools.tool import Tool

OWN_KEYS = ("finetuning_type", "cutoff_len", "stage", "template", "lora_target", "dataset_dir")
_STAGES = ("pt", "sft", "rm", "ppo", "dpo", "kto")
_UNMODELLED = {
    **dict.fromkeys(("use_galore", "use_apollo", "use_badam", "use_adam_mini"), "this optimizer"),
    **dict.fromkeys(("use_unsloth", "use_unsloth_gc", "use_v1_kernels"), "these kernels"),
    **dict.fromkeys(("use_mca", "use_hyper_parallel", "use_kt"), "this back end"),
    **dict.fromkeys(("upcast_layernorm", "upcast_lmhead_output"), "upcasts to fp32"),
    "use_llama_pro": "training only the added blocks",
    "shift_attn": "shifted attention",
    "mixture_of_depths": "a mixture of depths",
    "neat_packing": "documents of unknown length (set training.document_length)",
    "ref_model_quantization_bit": "a quantized reference model",
}


def read(job: ParsedJob) -> None:
    """Fill in the draft scenario from LLaMA-Factory's keys."""
    keys = job.keys
    keys.tool = "LLaMA-Factory"
    job.put_cluster(job.put_model("model_name_or_path"))
    job.put_length(keys.count("cutoff_len", default=2048), "cutoff_len")
    _put_tuning(job)
    stage = keys.choice(_STAGES, "stage", default="sft")
    is_reference_free = stage.value == "dpo" and keys.string("pref_loss").value in ("orpo", "simpo")
    has_reference = stage.value in ("dpo", "kto", "ppo") and not is_reference_free
    has_pairs = stage.value in ("dpo", "rm")
    adapters.put_method(job, stage, has_pairs, has_reference, keys.has("ref_model"))
    arguments = trainer_core.standard_arguments(job)
    is_off = keys.switch("disable_gradient_checkpointing")
    if (is_pure := keys.switch("pure_bf16")).value:
        arguments = replace(arguments, half=is_pure.derive("bf16"), is_pure=True)
    if (muon := keys.switch("use_muon")).value:
        arguments = replace(arguments, optimizer=muon.derive("muon"))
    checkpointing = first_enabled(is_off.derive(not is_off.value), arguments.checkpointing)
    trainer_core.put_arguments(job, replace(arguments, checkpointing=checkpointing))
    if (liger := keys.switch("enable_liger_kernel", "use_liger_kernel")).value:
        job.put("training.kernels", liger.derive("fused"))
        if stage.value in ("pt", "sft"):  # The other stages read the logits.
            job.put("training.loss", liger.derive("fused"))
    job.put_if(keys.switch("fp8"), "training.matmul_dtype", "fp8")
    job.warn_unmodelled(_UNMODELLED)


def _put_tuning(job: ParsedJob) -> None:
    keys = job.keys
    kind = keys.choice(("lora", "oft", "freeze", "full"), "finetuning_type", default="lora")
    if kind.value in ("lora", "oft"):
        targets = keys.strings("lora_target", default=["all"])
        rank = keys.count("lora_rank", default=8)
        adapters.put_lora(job, rank, targets, keys.strings("additional_target"))
    if kind.value == "oft":
        job.warn("zsim does not model OFT: simulated as LoRA.")
    if kind.value == "freeze":
        _put_frozen_blocks(job)
    nested = keys.switch("double_quantization", default=True)
    if keys.is_on("quantization_bit"):
        adapters.put_quantization(job, keys.count("quantization_bit"), nested)


def _put_frozen_blocks(job: ParsedJob) -> None:
    """Freeze all but the last blocks, or with a negative count all but the first."""
    count = job.keys.get(int, "freeze_trainable_layers", default=2)
    blocks = [segment for segment in job.model.segments if segment.is_block]
    trained = blocks[-count.value :] if count.value > 0 else blocks[: -count.value]
    extra = {*job.keys.strings("freeze_extra_modules").value}
    ends = (t.name for s in job.model.segments if not s.is_block for t in s.tensors)
    frozen = [name for name in dict.fromkeys(ends) if not extra & {*name.split(".")}]
    frozen += (f"{block.name}.*" for block in blocks if block not in trained)
    job.put("model.frozen", count.derive(frozen))
    if job.keys.strings("freeze_trainable_modules", default=["all"]).value != ["all"]:
        job.warn_unmodelled(
            {"freeze_trainable_modules": "training parts of a block (set model.frozen)"}
        )


def write(job: ParsedJob, plan: PlannedSettings) -> None:
    """Set the keys that the plan changes."""
    keys = job.keys
    if plan.changes("training.sequence_length"):
        keys.set(plan["training.sequence_length"], "cutoff_len")
    is_pure = plan["training.precision"] == "bf16-true"
    if plan.changes("training.precision") and (is_pure or keys.has("pure_bf16")):
        keys.set(is_pure, "pure_bf16")
        keys.set(plan.job.workload.precision.compute == "bf16", "bf16")
    trainer_core.write_arguments(job, plan, "per_device_train_batch_size")
    trainer_core.write_checkpointing(job, plan, "disable_gradient_checkpointing", is_inverted=True)
    if plan["training.recompute"] == "none":
        keys.set(None, *trainer_core.CHECKPOINTING)
    if plan.changes("training.kernels", "training.loss"):
        is_fused = plan["training.kernels"] == "fused" or plan["training.loss"] != "full"
        keys.set(is_fused, "enable_liger_kernel", "use_liger_kernel")
    if plan.changes("training.matmul_dtype"):
        keys.set(plan["training.matmul_dtype"] == "fp8", "fp8")


def detect(job: ParsedJob) -> bool:
    """Return whether the job has LLaMA-Factory's command, or keys that only it has."""
    keys = job.keys
    return job.program[:1] in (["llamafactory-cli"], ["lmf"]) or (
        keys.has(*OWN_KEYS)
        and keys.has("model_name_or_path")
        and keys.has("dataset", *OWN_KEYS[:3])
    )


TOOL = Tool(
    name="LLaMA-Factory",
    detect=detect,
    read=read,
    fsdp_dialect=LLAMA_FACTORY,
    write=write,
    frameworks=trainer_core.FRAMEWORKS,
    losses=("full", "fused"),
)
