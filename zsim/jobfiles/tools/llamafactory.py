"""This module reads and writes LLaMA-Factory's YAML."""

from dataclasses import replace
from functools import partial

from zsim.gaps import Overrides
from zsim.jobfiles.draft import Entry, first_enabled
from zsim.jobfiles.fsdp_dialects import LLAMA_FACTORY
from zsim.jobfiles.launchers import LaunchSize
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
from zsim.jobfiles.table import key_table
from zsim.jobfiles.tools import (
    adapters,
    llamafactory_megatron,
    multimodal,
    trainer_core,
    trainer_run,
)
from zsim.jobfiles.tools.tool import Request, Tool

OWN_KEYS = ("finetuning_type", "cutoff_len", "stage", "template", "lora_target", "dataset_dir")
_STAGES = ("pt", "sft", "rm", "ppo", "dpo", "kto")
_PREFERENCE_LOSSES = ("sigmoid", "hinge", "ipo", "kto_pair", "orpo", "simpo")
_ATTENTION = {"flash2": "fa2", "flash3": "fa3", "unfused": "disabled"}
_FREEZES = {
    "tower": "freeze_vision_tower",
    "projector": "freeze_multi_modal_projector",
    "language": "freeze_language_model",
}
_PROJECTING = ("use_galore", "use_apollo")


def read(job: ParsedJob) -> None:
    """Fill in the draft scenario from LLaMA-Factory's keys."""
    keys = job.keys
    keys.use(key_table("llamafactory"))
    workers = LaunchSize(keys.count("ray_num_workers")) if keys.has("ray_num_workers") else None
    job.put_cluster(job.put_model("model_name_or_path"), workers)
    stage = keys.choice(_STAGES, "stage")
    if uses_megatron := llamafactory_megatron.is_used(job):
        llamafactory_megatron.put_mesh(job)
    job.put_length(keys.count("cutoff_len"), "cutoff_len", _batching(job, stage))
    _put_tuning(job, stage)
    _put_stage(job, stage)
    _put_images(job, stage)
    if uses_megatron:
        llamafactory_megatron.put_arguments(job)
    else:
        _put_arguments(job, stage)
    _put_allocator(job, uses_megatron)
    _check(job, stage.value)


def _batching(job: ParsedJob, stage: Entry) -> Entry:
    keys = job.keys
    neat = first_enabled(keys.switch("neat_packing"), keys.switch("sequence_packing"))
    if neat.value:
        trainer_run.doubt_documents(job, neat)
    packs = first_enabled(neat, keys.switch("packing", default=stage.value == "pt"))
    if packs.value and stage.value in ("pt", "sft"):
        if not neat.value:
            job.put("data.packing", packs.derive("stream" if stage.value == "pt" else "joined"))
        return packs.derive("pack")
    job.put("data.pad_multiple", Entry(8, "derived: LLaMA-Factory pads to a multiple of 8"))
    return packs.derive("pad-full" if job.degree("expert") > 1 else "pad")


def _put_stage(job: ParsedJob, stage: Entry) -> None:
    keys = job.keys
    is_reference_free = keys.choice(_PREFERENCE_LOSSES, "pref_loss").value in ("orpo", "simpo")
    has_reference = stage.value in ("kto", "ppo") or (
        stage.value == "dpo" and not is_reference_free
    )
    if is_anchored := stage.value == "sft" and keys.is_on("use_asft_loss"):
        job.gap("use_asft_loss", "ASFT's divergence over the whole logits is not modelled", "more")
    has_pairs = stage.value in ("dpo", "rm")
    adapters.put_method(job, stage, has_pairs, has_reference or is_anchored, keys.has("ref_model"))
    reference = keys.string("ref_model").value
    if has_reference and reference not in (None, keys.string("model_name_or_path").value):
        job.gap("ref_model", "it is taken to have the sizes of the model that is trained", "either")
    if stage.value == "rm":
        adapters.put_head(job, stage.derive(1))
        job.put("model.head.keeps_logits", stage.derive(True))


def _put_arguments(job: ParsedJob, stage: Entry) -> None:
    keys = job.keys
    arguments = trainer_core.standard_arguments(job)
    is_off = keys.switch("disable_gradient_checkpointing")
    is_full = keys.string("finetuning_type").value != "lora"
    if (is_pure := keys.switch("pure_bf16")).value:
        # PEFT makes its adapters fp32 whatever LLaMA-Factory asks for.
        arguments = replace(arguments, half=is_pure.derive("bf16"), is_pure=is_full)
    if (muon := keys.switch("use_muon")).value:
        arguments = replace(arguments, optimizer=muon.derive("muon"))
    if (liger := keys.switch("enable_liger_kernel", "use_liger_kernel")).value:
        job.put("training.kernels", liger.derive("fused"))
        if stage.value in ("pt", "sft"):  # The other stages read the logits.
            job.put("training.loss", liger.derive("fused"))
    if stage.value in ("dpo", "kto"):
        job.put("training.loss", stage.derive("log-probs"))
    checkpointing = first_enabled(is_off.derive(not is_off.value), arguments.checkpointing)
    arguments = replace(
        arguments, checkpointing=checkpointing, finds_unused=is_full and is_off.value
    )
    trainer_core.put_arguments(job, arguments)
    job.put_if(keys.switch("fp8"), "training.matmul_dtype", "fp8")
    has_norms = any("norm" in tensor.name for tensor in job.model.tensors)
    if has_norms and job.draft.get("sharding.framework") == "ddp":
        job.put_if(keys.switch("upcast_layernorm"), "model.upcast", ["*norm*"])


def _put_tuning(job: ParsedJob, stage: Entry) -> None:
    keys = job.keys
    kind = keys.choice(("lora", "oft", "freeze", "full"), "finetuning_type")
    if kind.value in ("lora", "oft"):
        if stage.value in ("dpo", "kto"):
            job.draft.put("model.lora.dropout", 0.0, "derived: this stage turns it off")
        resized = ["embed_tokens", "lm_head"] if keys.is_on("resize_vocab") else []
        saved = keys.strings("additional_target", default=resized)
        adapters.put_lora(job, keys.count("lora_rank"), keys.strings(f"{kind.value}_target"), saved)
        multimodal.limit_adapters(job, partial(_may_train, job))
        if keys.is_on("use_llama_pro"):
            job.gap("use_llama_pro", "zsim gives adapters to every block", "less")
    if kind.value == "oft":
        job.gap("finetuning_type", "OFT is simulated as LoRA", "either")
    if kind.value == "freeze":
        _put_frozen_blocks(job)
    if kind.value == "full" and job.model.patching:
        adapters.put_trained(job, keys.switch(_FREEZES["tower"]), partial(_may_train, job))
    if not keys.is_on("create_new_adapter"):
        adapters.doubt_saved(job, "adapter_name_or_path", "lora_rank")
    if keys.is_on("quantization_bit"):
        why = "LLaMA-Factory quantizes only for finetuning_type lora or oft"
        keys.refuse("quantization_bit", why, kind.value in ("full", "freeze"))
        nested = keys.switch("double_quantization")
        adapters.put_quantization(job, keys.count("quantization_bit"), nested)


def _may_train(job: ParsedJob, name: str) -> bool:
    """Return whether a tensor or module lies outside a vision-language model's frozen parts."""
    part = "tower" if ".deepstack_merger_list." in name else job.model.part_of(name)
    return not (job.model.patching and job.keys.switch(_FREEZES[part]).value)


def _put_images(job: ParsedJob, stage: Entry) -> None:
    if stage.value == "pt":
        multimodal.put_text_alone(job, "stage pt reads text alone")
    multimodal.put_images(job, job.keys.count("image_max_pixels"))


def _put_frozen_blocks(job: ParsedJob) -> None:
    """Train the last blocks, or with a negative count the first, or LLaMA Pro's every nth."""
    keys = job.keys
    count = keys.get(int, "freeze_trainable_layers")
    blocks = [segment.name for segment in job.model.layers]
    trained = blocks[-count.value :] if count.value > 0 else blocks[: -count.value]
    if keys.is_on("use_llama_pro") and count.value > 0:
        stride = max(1, len(blocks) // count.value)
        trained = blocks[::-stride][: count.value]
    parts = ["" if n == "all" else n for n in keys.strings("freeze_trainable_modules").value]
    prefixes = tuple(f"{block}.{part}" for block in trained for part in parts)
    extra = keys.strings("freeze_extra_modules").value

    def is_trained(name: str) -> bool:
        is_named = name.startswith(prefixes) or any(part in name for part in extra)
        return (is_named or job.model.part_of(name) == "projector") and _may_train(job, name)

    adapters.put_trained(job, count, is_trained)


def _put_allocator(job: ParsedJob, uses_megatron: bool) -> None:
    """`llamafactory-cli` turns expandable segments on where it starts torchrun itself."""
    variables = job.variables
    is_own = job.launcher.name in ("", "llamafactory-cli", "lmf") and not job.accelerate.statements
    starts_torchrun = job.draft.get("cluster.ranks") > 1 and not job.keys.has("ray_num_workers")
    starts_torchrun |= variables.is_on("FORCE_TORCHRUN") or uses_megatron
    if is_own and starts_torchrun and variables.switch("OPTIM_TORCH", default=True).value:
        job.draft.put("cluster.device.allocator", "expandable", "derived: its launcher turns it on")


def _check(job: ParsedJob, stage: str) -> None:
    """Raise an error at the first key for which LLaMA-Factory would not train."""
    keys, framework = job.keys, job.draft.get("sharding.framework")

    def refuse(condition: object, why: str, *names: str) -> None:
        for name in names:
            keys.refuse(name, f"LLaMA-Factory refuses this {why}", condition)

    for name in () if keys.is_on("do_train") else ("export_dir", "infer_backend", "do_predict"):
        keys.refuse(name, "without do_train this file trains nothing, so there is no step")
    kind = keys.string("finetuning_type").value
    is_stage_3 = framework == "deepspeed" and job.draft.get("sharding.stage") == 3
    refuse(is_stage_3, "under ZeRO-3", "pure_bf16", "pissa_init", "use_unsloth", "use_kt")
    refuse(is_stage_3, "under ZeRO-3", "predict_with_generate")
    refuse(keys.has("deepspeed"), "beside deepspeed", *_PROJECTING)
    refuse(kind == "lora", "with LoRA", *_PROJECTING, "use_badam")
    refuse(kind != "lora", "without LoRA", "use_dora", "use_rslora", "adapter_name_or_path")
    refuse(kind == "full", "with finetuning_type full", "use_llama_pro")
    refuse(stage != "sft", "outside stage sft", "neat_packing", "predict_with_generate")
    refuse(
        keys.is_on("quantization_bit"), "on quantized weights", "fp8", "resize_vocab", "pissa_init"
    )
    if job.draft.get("model.frozen_dtype") == "int8":
        is_sharded = is_stage_3 or framework in ("fsdp", "fsdp1")
        refuse(is_sharded, "under FSDP and ZeRO-3, which take only 4 bits", "quantization_bit")
    is_spread = job.draft.get("cluster.ranks") > 1
    refuse(is_spread and not is_stage_3, "on several GPUs without ZeRO-3", "use_badam")
    for name in ("galore", "apollo"):
        is_used = is_spread and keys.is_on(f"use_{name}")
        refuse(is_used, "on several GPUs", f"{name}_layerwise")


def write(job: ParsedJob, plan: PlannedSettings) -> None:
    """Set the keys that the plan changes."""
    keys = job.keys
    if plan.changes("training.sequence_length"):
        keys.set(plan["training.sequence_length"], "cutoff_len")
    if plan["sharding.framework"] != "megatron":
        keys.set(None, "use_mca", *llamafactory_megatron.KEYS)
    is_pure = plan["training.precision"] == "bf16-true"
    if plan.changes("training.precision") and (is_pure or keys.has("pure_bf16")):
        keys.set(is_pure, "pure_bf16")
        keys.set(plan.job.workload.precision.compute == "bf16", "bf16")
    trainer_core.write_arguments(job, plan, "per_device_train_batch_size")
    trainer_core.write_checkpointing(job, plan, "disable_gradient_checkpointing", is_inverted=True)
    trainer_run.write_batching(job, plan, {"pack": "packing"})
    if lora := adapters.added_lora(job, plan):
        keys.set("lora", "finetuning_type")
        keys.set(lora.rank, "lora_rank")
        keys.set("all", "lora_target")
    if bits := adapters.changed_bits(job, plan):
        keys.set(bits, "quantization_bit")
    if plan["training.recompute"] == "none":
        keys.set(None, *trainer_core.CHECKPOINTING)
    if plan.changes("training.kernels", "training.loss"):
        is_fused = plan["training.kernels"] == "fused" or plan["training.loss"] == "fused"
        keys.set(is_fused, "enable_liger_kernel", "use_liger_kernel")
    if plan.changes("training.attention"):
        keys.set(_ATTENTION.get(plan["training.attention"], "sdpa"), "flash_attn")
    if plan.changes("training.matmul_dtype"):
        keys.set(plan["training.matmul_dtype"] == "fp8", "fp8")


def _imposed(request: Request) -> Overrides | None:
    is_pure = request.job.workload.precision.name == "bf16-true"
    decided = trainer_core.imposed(request, in_bf16=("fsdp", "fsdp1") if is_pure else ())
    wrap = {"sharding.options.wrap": "blocks"} if request.framework == "fsdp" else {}
    return None if decided is None else decided | wrap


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
    refuses_repeated_keys=True,  # It loads its file with OmegaConf.
    read=read,
    fsdp_dialect=LLAMA_FACTORY,
    write=write,
    frameworks=trainer_core.FRAMEWORKS,
    imposes=_imposed,
    can_set=trainer_core.can_set,
    losses=("full", "fused"),
)
