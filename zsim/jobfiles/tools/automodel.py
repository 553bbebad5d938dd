"""This module reads and writes NeMo Automodel's YAML."""

import math
import re
from collections.abc import Mapping

from zsim.io.schema import Fraction
from zsim.jobfiles.draft import Entry, first_enabled
from zsim.jobfiles.launchers import LaunchSize
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import OPTIONS, PlannedSettings
from zsim.jobfiles.references import resolve_references
from zsim.jobfiles.table import key_table
from zsim.jobfiles.tools import adapters, components, multimodal, trainer_run
from zsim.jobfiles.tools.tool import Tool
from zsim.model.transforms.lora import target_names

_MODEL = "model.pretrained_model_name_or_path"
_BATCH, _TOTAL = "step_scheduler.local_batch_size", "step_scheduler.global_batch_size"
_PACK, _LENGTH = "packed_sequence.packed_sequence_size", "dataset.seq_length"
_RECOMPUTE, _PIPELINE = "distributed.activation_checkpointing", "distributed.pipeline."
_DEGREES = {"tensor": "tp", "context": "cp", "pipeline": "pp", "expert": "ep"}
_RECIPES = re.compile(
    r"(TrainFinetune|Benchmarking|KnowledgeDistillation|Finetune)Recipe"
    r"For(NextTokenPrediction|VLM|SequenceClassification)"
)
_SCHEDULES = {
    "1f1b": ("1f1b", 1),
    "gpipe": ("gpipe", 1),
    "interleaved1f1b": ("1f1b", 2),
    "interleavedzerobubble": ("zero-bubble", 2),
    "zbvzerobubble": ("zero-bubble-v", 2),
    "dualpipev": ("dualpipe-v", 2),
}
_LOSSES = {
    "MaskedCrossEntropy": "full",
    "FusedLinearCrossEntropy": "fused",
    "ChunkedCrossEntropy": "chunked",
    "TEParallelCrossEntropy": "in-place",
}
_OWN_CLASSES = ("llama", "qwen2")
"""Automodel has its own code for these dense families, and for most with experts."""


def detect(job: ParsedJob) -> bool:
    """Return whether the job has sections that only Automodel has."""
    return job.keys.has("step_scheduler", "dist_env", "recipe_args") or job.program[:1] == [
        "automodel"
    ]


def read(job: ParsedJob) -> None:
    """Fill in the draft scenario from Automodel's keys, or refuse what it would not start."""
    keys = job.keys
    keys.use(key_table("automodel"))
    resolve_references(keys, job.launcher.variables)
    for statements in keys.statements.values():
        if statements[0].value == "none":  # Its loader makes None of this.
            statements[0] = statements[0]._replace(value=None)
    for axis in ("tensor", "context", "pipeline"):
        job.put(f"parallel.{axis}", keys.count(f"distributed.{_DEGREES[axis]}_size"))
    job.put_cluster(job.put_model(_MODEL), _size(job))
    recipe = (
        keys.string("recipe._target_") if keys.has("recipe._target_") else keys.string("recipe")
    )
    if recipe.value and not _RECIPES.search(recipe.value):
        job.gap("recipe", f"{recipe.value} is simulated as plain fine-tuning", "either")
    if "SequenceClassification" in f"{recipe.value} {keys.string('model._target_').value}":
        adapters.put_head(job, keys.count("model.num_labels", default=2))
    _put_sharding(job)
    _put_weights(job)
    _put_quantization(job)
    _put_numerics(job)
    _put_batch(job)
    _put_length(job)
    _put_recompute(job)
    components.put_optimizer(job, "optimizer._target_")
    clip = keys.number("clip_grad_norm.max_norm")
    job.put_nonempty("optimizer.clip_norm", clip)
    if keys.switch("checkpoint.enabled").value:
        saves = keys.switch("checkpoint.is_async")
        if job.draft.get("sharding.framework") == "fsdp":
            job.put("checkpoint.mode", saves.derive("async" if saves.value else "sharded"))


def _size(job: ParsedJob) -> LaunchSize | None:
    keys = job.keys
    if (each := keys.count("nproc_per_node", "slurm.ntasks_per_node")).value:
        nodes = keys.count("slurm.nodes", default=1)
        return LaunchSize(each.derive(each.value * nodes.value), nodes)
    data = keys.count("distributed.dp_size")
    split = job.degree("tensor") * job.degree("context") * job.degree("pipeline")
    return LaunchSize(data.derive(data.value * split)) if data.value else None


def _put_sharding(job: ParsedJob) -> None:
    keys = job.keys
    strategy = keys.string("distributed.strategy")
    if (manager := components.class_name(job, "distributed._target_")).value:
        strategy = manager.derive(re.sub("manager|config", "", manager.value.lower()))
    if strategy.value == "ddp" or job.draft.get("cluster.ranks") == 1:
        job.draft.choose_framework("ddp", "derived: nothing is sharded")
        job.put(f"{OPTIONS}bucket_cap_mb", keys.count("distributed.bucket_cap_mb"))
        return
    job.draft.choose_framework("fsdp", strategy.derive(0).origin)
    if strategy.value != "fsdp2":
        job.gap(strategy.key, f"{strategy.value} is simulated as FSDP2", "either")
    defers = keys.switch("distributed.defer_fsdp_grad_sync")
    job.put(f"{OPTIONS}requires_gradient_sync", defers.derive(not defers.value))
    reduced = keys.string("distributed.mp_policy.reduce_dtype")
    job.put(f"{OPTIONS}reduce_dtype", reduced.derive("bf16" if _is_half(reduced) else "fp32"))
    if keys.is_on("distributed.offload_policy"):
        job.put(
            f"{OPTIONS}offload_policy", keys.get(object, "distributed.offload_policy").derive("cpu")
        )
    components.put_replicas(job, "distributed.dp_replicate_size")
    if job.degree("tensor") > 1:
        job.put("parallel.sequence", keys.switch("distributed.sequence_parallel"))
    reshards = keys.switch("distributed.reshard_after_forward", default=None)
    if (experts := keys.count("distributed.ep_size")).value > 1 and job.has_experts:
        job.put("parallel.expert", experts)
        reshards = keys.switch("distributed.moe.reshard_after_forward")
        sender = keys.string("model.backend.dispatcher")
        job.put_if(sender.derive(sender.value != "torch"), f"{OPTIONS}deepep", True)
    job.put(f"{OPTIONS}reshard_after_forward", reshards)
    if job.degree("pipeline") > 1:
        _put_pipeline(job)


def _put_pipeline(job: ParsedJob) -> None:
    keys, ranks = job.keys, job.degree("pipeline")
    named = keys.string(f"{_PIPELINE}pp_schedule")
    if (spelling := named.value.lower().replace("_", "")) not in _SCHEDULES:
        job.gap(named.key, f"{named.value} is simulated as interleaved 1F1B", "more")
    schedule, chunks = _SCHEDULES.get(spelling, ("1f1b", 2))
    job.put("parallel.schedule", named.derive(schedule))
    if (each := keys.count(name := f"{_PIPELINE}layers_per_stage")).value:
        stages = math.ceil(job.blocks / each.value)
        rounding = keys.choice(("up", "down"), f"{_PIPELINE}round_virtual_stages_to_pp_multiple")
        if stages % ranks and not rounding.value:
            raise job.refusal(name, f"gives {stages} stages, which {ranks} ranks cannot share")
        own = -(-stages // ranks) if rounding.value == "up" else stages // ranks
        if not own or (own > 1) != (chunks > 1):
            raise job.refusal(name, f"gives each rank {own} stages, which {named.value} refuses")
        job.put("parallel.virtual_stages", each.derive(own))
    job.put("parallel.virtual_stages", named.derive(chunks))


def _is_half(dtype: Entry) -> bool:
    return str(dtype.value).endswith("16")


def _put_weights(job: ParsedJob) -> None:
    keys = job.keys
    freezes = {
        "tower": keys.switch(
            "freeze_config.freeze_vision_tower", default=keys.has("freeze_config")
        ),
        "language": keys.switch("freeze_config.freeze_language_model"),
        "projector": Entry(False, "assumed"),
    }
    if "VLM" not in str(keys.string("recipe._target_", "recipe").value) and not keys.has(
        "freeze_config", "processor"
    ):
        multimodal.put_text_alone(job, "the recipe is for text")
    if not keys.with_prefix("peft."):
        if job.model.patching:
            origin = first_enabled(*freezes.values())
            adapters.put_trained(
                job, origin, lambda name: not freezes[job.model.part_of(name)].value
            )
        elif freezes["language"].value:
            job.gap(
                freezes["language"].key, "only parts that zsim's model lacks are trained", "either"
            )
        return
    job.put("model.lora.dropout", keys.get(Fraction, "peft.dropout"))
    adapters.put_lora(job, keys.count("peft.dim"), _targets(job), Entry([], "assumed"))
    dtype = keys.string("peft.lora_dtype")
    job.put_if(dtype.derive(dtype.value and not _is_half(dtype)), "model.lora.dtype", "fp32")


def _put_quantization(job: ParsedJob) -> None:
    keys = job.keys
    four, eight = (keys.switch(f"quantization.load_in_{bits}bit") for bits in (4, 8))
    bits = four.derive(4) if four.value else eight.derive(8 if eight.value else None)
    adapters.put_quantization(job, bits, keys.switch("quantization.bnb_4bit_use_double_quant"))


def _targets(job: ParsedJob) -> Entry:
    """Return the linear layers that Automodel's wildcards choose, by their last names."""
    keys = job.keys
    wanted, left_out = keys.strings("peft.target_modules"), keys.strings("peft.exclude_modules")
    if (everything := keys.switch("peft.match_all_linear")).value:
        return everything.derive(["all-linear"])

    def matched(patterns: list[str], name: str) -> bool:
        own = (
            ".*".join(map(re.escape, re.split(r"\.?\*+", each, maxsplit=4))) for each in patterns
        )
        return any(re.fullmatch(rf"(.*\.)?{each}", name) for each in own)

    linear = target_names(job.model, ["all-linear"])
    if left_out.value and not wanted.value:
        wanted, names = left_out, [name for name in linear if not matched(left_out.value, name)]
    else:
        names = [name for name in linear if matched(wanted.value or ["*_proj"], name)]
    if not names:
        reason = "no layer of zsim's model has such a name, so all linear layers get adapters"
        job.gap("peft.target_modules", reason, "less", settled_by=["model.lora.targets"])
    if len(names) in (0, len(linear)):
        return wanted.derive(["all-linear"])
    return wanted.derive(multimodal.in_any_block(names))


def _uses_own_class(job: ParsedJob) -> bool:
    sizes = job.model.architecture
    is_own = job.has_experts or bool(sizes and sizes.family in _OWN_CLASSES)
    return (
        is_own and not job.keys.switch("model.force_hf").value and not job.keys.has("quantization")
    )


def _put_numerics(job: ParsedJob) -> None:
    keys, stored = job.keys, job.keys.string("model.torch_dtype")
    is_wide = stored.value.endswith("32")
    master = keys.switch("optimizer.master_weights")
    if is_wide and job.draft.get("sharding.framework") == "ddp":
        job.put("training.precision", stored.derive("fp32"))
    elif is_wide or master.value:
        job.put("training.precision", (stored if is_wide else master).derive("bf16-master"))
    job.put("training.precision", stored.derive("bf16-true"))
    loss = components.class_name(job, "loss_fn._target_")
    if loss.value and loss.value not in _LOSSES:
        job.gap(
            loss.key,
            f"{loss.value} is simulated as cross-entropy",
            "either",
            settled_by=["training.loss"],
        )
    job.put("training.loss", loss.derive(_LOSSES.get(loss.value, "full")))
    compiles = first_enabled(
        keys.switch("compile.enabled"), keys.switch("distributed.enable_compile")
    )
    job.put("training.compile", compiles)
    job.put_if(
        compiles.derive(compiles.value and loss.value != "ChunkedCrossEntropy"),
        "training.compile_loss",
        False,
    )
    job.put_if(keys.switch("fp8.enabled"), "training.matmul_dtype", "fp8")
    if keys.is_on("model.backend.te_fp8"):
        job.put("training.matmul_dtype", keys.get(object, "model.backend.te_fp8").derive("fp8"))
    kernel = keys.string("model.attn_implementation")
    job.put("training.attention", kernel.derive(components.ATTENTION.get(kernel.value)))
    is_split = job.degree("tensor") * job.degree("context") > 1
    may_fuse = _uses_own_class(job) or (
        keys.switch("model.use_liger_kernel").value and not is_split
    )
    if may_fuse and not compiles.value:
        job.gap(
            "model.use_liger_kernel",
            "Automodel fuses kernels if Liger or Transformer Engine is installed",
            "less",
            settled_by=["training.kernels"],
            extremes=[{"training.kernels": "fused"}],
        )


def _put_batch(job: ParsedJob) -> None:
    keys = job.keys
    batch = local = keys.count(_BATCH)
    total = keys.count(_TOTAL)
    if keys.has("recipe_args"):
        job.put(
            "training.accumulation", keys.count("recipe_args.grad_accumulation_steps", default=1)
        )
        job.put("training.micro_batch", keys.count("recipe_args.micro_batch_size", default=1))
        return
    runs = job.accumulation_for(total, local.value, _TOTAL).value
    if job.degree("pipeline") > 1:
        batch = keys.count(name := f"{_PIPELINE}pp_microbatch_size")
        if local.value % batch.value:
            raise job.refusal(name, f"does not divide the local batch of {local.value}")
        if runs > 1:
            job.put(f"{OPTIONS}n_microbatches", local.derive(local.value // batch.value))
            job.gap(
                _TOTAL,
                f"the pipeline fills and drains {runs} times a step, and in zsim once",
                "same",
            )
    elif keys.has("validation_dataset"):
        job.put("evaluation.micro_batch", local)
    job.put("training.micro_batch", batch)
    job.put("training.accumulation", job.accumulation_for(total, batch.value, _TOTAL))


def _put_length(job: ParsedJob) -> None:
    keys = job.keys
    if keys.is_on(_PACK):
        size = keys.count(_PACK)
        trainer_run.doubt_documents(job, size)
        job.put_length(size, _PACK, size.derive("pack"))
        return
    length, padding = keys.count(_LENGTH), keys.get(object, "dataset.padding")
    source = keys.string("dataset._target_", default="").value.lower()
    if length.value and re.search("mock|megatron|nanogpt", source):
        batching = job.streams("the dataset cuts its text into rows")
    else:
        batching = padding.derive("pad-full" if padding.value == "max_length" else "pad")
    job.put_length(length, _LENGTH, batching)
    if isinstance(keys.get(object, "dataloader.collate_fn").value, Mapping):
        job.put("data.pad_multiple", keys.count("dataloader.collate_fn.pad_seq_len_divisible"))


def _put_recompute(job: ParsedJob) -> None:
    keys = job.keys
    name = next(
        filter(keys.is_on, keys.table.spellings(_RECOMPUTE) if keys.table else ()), _RECOMPUTE
    )
    mode = keys.get(bool | str, name, default=False)
    is_on = keys.is_on(name)
    kind = "selective" if mode.value == "selective" else "full" if is_on else "none"
    job.put("training.recompute", mode.derive(kind))
    if (
        kind == "full"
        and job.draft.get("sharding.framework") == "fsdp"
        and job.degree("expert") == 1
    ):
        is_apart = (
            _uses_own_class(job) or job.model.patching or keys.is_on("distributed.enable_compile")
        )
        job.put_if(mode.derive(bool(is_apart)), f"{OPTIONS}checkpoint_submodules", True)


def write(job: ParsedJob, plan: PlannedSettings) -> None:
    """Set the keys that the plan changes."""
    keys = job.keys
    if plan.changes("training.sequence_length"):
        keys.set(plan["training.sequence_length"], _PACK if keys.is_on(_PACK) else _LENGTH)
    if plan.changes("training.micro_batch", "training.accumulation", "parallel.", "cluster.ranks"):
        batch, steps = plan["training.micro_batch"], plan["training.accumulation"]
        if plan["parallel.pipeline"] > 1:
            keys.set(batch, f"{_PIPELINE}pp_microbatch_size")
            batch *= math.gcd(plan.option("n_microbatches") or steps, steps)
        keys.set(batch, _BATCH)
        keys.set(plan.job.global_batch, _TOTAL)
    if plan.changes("training.recompute"):
        recompute = plan["training.recompute"]
        keys.set(recompute if recompute == "selective" else recompute != "none", _RECOMPUTE)
    if plan.changes("training.loss") and plan["training.loss"] in ("full", "fused"):
        name = (
            "linear_ce.FusedLinearCrossEntropy"
            if plan["training.loss"] == "fused"
            else "masked_ce.MaskedCrossEntropy"
        )
        keys.set(f"nemo_automodel.components.loss.{name}", "loss_fn._target_")
        keys.set(plan["training.loss"] == "fused" or None, "model.output_hidden_states")
    if plan["training.compile"] != plan.original.get("training.compile"):
        keys.set(plan["training.compile"], "compile.enabled")
        keys.set(None, "distributed.enable_compile")
    components.write_optimizer(job, plan, "optimizer._target_")
    if plan.changes("sharding.framework"):
        keys.set("ddp" if plan["sharding.framework"] == "ddp" else "fsdp2", "distributed.strategy")
    if plan["sharding.framework"] == "fsdp":
        _write_sharding(job, plan)


def _write_sharding(job: ParsedJob, plan: PlannedSettings) -> None:
    keys = job.keys
    for axis, short in _DEGREES.items():
        if plan[f"parallel.{axis}"] != plan.original.get(f"parallel.{axis}"):
            keys.set(plan[f"parallel.{axis}"], f"distributed.{short}_size")
    if plan.changes("parallel.", "cluster.ranks", "sharding.shard_group"):
        components.write_replicas(job, plan, "distributed.dp_replicate_size")
        keys.set(
            plan.data_ranks if keys.has("distributed.dp_size") else None, "distributed.dp_size"
        )
    if plan.changes("parallel.sequence") and plan["parallel.tensor"] > 1:
        keys.set(plan["parallel.sequence"], "distributed.sequence_parallel")
    if (
        plan.changes("parallel.schedule", "parallel.virtual_stages")
        and plan["parallel.pipeline"] > 1
    ):
        chunks = plan["parallel.virtual_stages"]
        names = {own: name for name, own in _SCHEDULES.items()}
        keys.set(names.get((plan["parallel.schedule"], min(chunks, 2))), f"{_PIPELINE}pp_schedule")
        each = -(-plan.blocks // (chunks * plan["parallel.pipeline"]))
        keys.set(each if chunks > 2 else None, f"{_PIPELINE}layers_per_stage")
    if plan.changes(f"{OPTIONS}requires_gradient_sync") and plan["training.accumulation"] > 1:
        keys.set(plan.option("requires_gradient_sync") is False, "distributed.defer_fsdp_grad_sync")
    if plan.changes(f"{OPTIONS}reshard_after_forward"):
        section = "distributed.moe" if plan["parallel.expert"] > 1 else "distributed"
        keys.set(plan.option("reshard_after_forward"), f"{section}.reshard_after_forward")
    if plan.changes(f"{OPTIONS}offload_policy"):
        policy = {"_target_": "torch.distributed.fsdp.CPUOffloadPolicy"}
        keys.set(
            policy if plan.option("offload_policy") == "cpu" else None, "distributed.offload_policy"
        )


TOOL = Tool(
    name="NeMo Automodel",
    detect=detect,
    read=read,
    write=write,
    frameworks=("fsdp", "ddp"),
    degrees=tuple(_DEGREES),
    recomputations=("none", "selective", "full"),
    losses=("full", "fused"),
)
