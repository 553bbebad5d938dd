"""This module reads and writes axolotl's YAML."""

from pathlib import PurePosixPath
from typing import Any

from zsim.gaps import Overrides
from zsim.jobfiles.draft import Entry, first_enabled
from zsim.jobfiles.fsdp_dialects import AXOLOTL
from zsim.jobfiles.launchers import LaunchSize, passed_on_size
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
from zsim.jobfiles.table import key_table
from zsim.jobfiles.tools import (
    adapters,
    axolotl_rules,
    axolotl_weights,
    generation,
    trainer_core,
    trainer_run,
)
from zsim.jobfiles.tools.axolotl_rules import ATTENTION_FLAGS, BITSANDBYTES_ADAM, LOSSES
from zsim.jobfiles.tools.axolotl_weights import cuts_cross_entropy, plugins
from zsim.jobfiles.tools.ds_config import ON_HOST, supply_built_in
from zsim.jobfiles.tools.tool import Request, Tool

OWN_KEYS = ("base_model", "sequence_len")
_METHODS = ("sft", "dpo", "ipo", "kto", "orpo", "simpo", "grpo", "gdpo", "ebft")
_GENERATING = ("do_causal_lm_eval", "generate_samples")
_BATCHINGS = {
    "pack": "sample_packing",
    "padding-free": "batch_flattening",
    "pad-full": "pad_to_sequence_len",
}
_LIGER = "axolotl.integrations.liger.LigerPlugin"
_KERNELS = {"norm": "liger_rms_norm", "rotary": "liger_rope", "activation": "liger_glu_activation"}
_READ_PLUGINS = {
    *("LigerPlugin", "CutCrossEntropyPlugin", "ContextParallelPlugin", "ExpertParallelPlugin"),
    *("KernelsPlugin", "KDPlugin", "LMEvalPlugin", "SwanLabPlugin"),
}
"""These do nothing but what their keys say, or nothing to a step."""
_PLUGIN_GAPS = {
    "SpectrumPlugin": ("Spectrum freezes some of the matrices, and zsim trains all", "less"),
    "GrokfastPlugin": ("Grokfast's average of the gradients is not modelled", "more"),
    "DenseMixerPlugin": ("DenseMixer runs every expert in forward", "more"),
}
_OPTIMIZERS = {"optimi_adamw": "adamw_hf", "adopt_adamw": "adamw_torch", "adamc": "adamw_torch"}
"""These keep AdamW's two moments, and update them as the optimizer beside them does."""
_SMALLER_OPTIMIZERS = ("dion", "sinkgd", "muon_8bit", "flash_adam", "flash_adamw")
_STAGE_3 = {
    **{"stage": 3, "overlap_comm": True, "reduce_bucket_size": "auto"},
    **{"stage3_prefetch_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"},
    **{"stage3_max_live_parameters": 0, "stage3_max_reuse_distance": 0},
    "stage3_gather_16bit_weights_on_model_save": True,
}
_DEEPSPEED_CONFIGS: dict[str, dict[str, Any]] = {
    "zero1.json": {"stage": 1, "overlap_comm": True},
    "zero2.json": {"stage": 2, "overlap_comm": True, "offload_optimizer": {"device": "cpu"}},
    **dict.fromkeys(("zero3.json", "zero3_bf16.json"), _STAGE_3),
    "zero3_bf16_cpuoffload_params.json": _STAGE_3 | {"offload_param": ON_HOST},
    "zero3_bf16_cpuoffload_all.json": _STAGE_3
    | dict.fromkeys(("offload_param", "offload_optimizer"), ON_HOST),
}
"""These stand for the files of `axolotl fetch deepspeed_configs`. Only zero2.json is checked."""
_ZERO = "sharding.options.zero_optimization."
_UNCHECKED = (
    {f"{_ZERO}offload_optimizer.device": "cpu"},
    {f"{_ZERO}stage3_{name}": 10**9 for name in ("max_live_parameters", "max_reuse_distance")}
    | {f"{_ZERO}reduce_bucket_size": 5 * 10**8},
)
"""Such a file may also offload, as zero2.json does, or leave DeepSpeed its large defaults."""


def read(job: ParsedJob) -> None:
    """Fill in the draft scenario from axolotl's keys."""
    keys = job.keys
    keys.use(key_table("axolotl"))
    _supply_ds_config(job)
    axolotl_rules.check(keys)
    shard_size = _put_mesh(job)
    generation.find_engine(job, keys.string("rl").value, generation.AXOLOTL)
    job.put_length(keys.count("sequence_len"), "sequence_len", _batching(job))
    trainer_run.put_epochs(job, "num_epochs")
    _put_collation(job)
    method = keys.choice(_METHODS, "rl", default="sft")
    if method.value != "sft" or keys.is_on("reward_model"):
        job.draft.put(
            "model.lora.dropout",
            0.0 if keys.is_on("adapter") else None,
            "derived: TRL turns it off",
        )
    axolotl_weights.put_weights(job)
    if any(tensor.name.endswith("linear_attn.A_log") for tensor in job.model.tensors):
        job.draft.put(
            "training.recurrence", "fused", "derived: axolotl installs DeltaNet's kernels"
        )
    has_pairs = method.value in ("dpo", "ipo", "orpo", "simpo") or keys.is_on("reward_model")
    has_penalty = method.value in ("grpo", "gdpo") and keys.is_on("trl.beta")
    adapters.put_method(
        job, method, has_pairs, method.value in ("dpo", "ipo", "kto") or has_penalty
    )
    half, attention = _half(job), _attention(job)
    _put_kernels(job, attention)
    arguments = trainer_core.TrainerArguments(
        batch=keys.count("micro_batch_size"),
        accumulation=keys.count("gradient_accumulation_steps"),
        half=half,
        optimizer=_optimizer(job),
        checkpointing=_checkpointing(job),
        loads_bf16=half.value == "bf16",
        shard_size=shard_size,
        evaluation=_evaluation(job),
    )
    trainer_core.put_arguments(job, arguments)
    if keys.is_on("early_stopping_patience") and job.draft.get("sharding.framework") == "deepspeed":
        # It turns on load_best_model_at_end, which needs an evaluation.
        reloads = keys.count("early_stopping_patience").derive(
            job.draft.get("evaluation.micro_batch")
        )
        job.put_if(reloads, "checkpoint.resume", "in-place")
    axolotl_weights.put_dtypes(job, half, attention.value)
    if is_fsdp2 := job.draft.get("sharding.framework") == "fsdp":
        axolotl_rules.check_fsdp2(keys)
    if (experts := keys.count("expert_parallel_size", default=1)).value > 1:
        if is_fsdp2 and job.has_experts:
            job.put("parallel.expert", experts)
        else:
            job.gap(experts.key, "zsim spreads experts over ranks only under FSDP2", "less")
    if job.has_engine:
        _put_rollout(job)
    _doubt_generation(job)
    job.draft.put("cluster.device.allocator", "expandable", "derived: axolotl turns it on")
    for name in plugins(job):
        if name not in _READ_PLUGINS:
            job.gap("plugins", *_PLUGIN_GAPS.get(name, (f"{name} is not modelled", "either")))


def _put_rollout(job: ParsedJob) -> None:
    keys = job.keys
    if keys.is_on("adapter"):
        job.put_if(keys.switch("trl.vllm_lora_sync"), "rl.sync.gather", "adapters")
    generation.put_trainer_rollout(job, generation.AXOLOTL)
    if job.draft.get("rl.engine.server"):
        job.put_if(keys.switch("trl.async_prefetch"), "rl.engine.asynchronous", True)


def _supply_ds_config(job: ParsedJob) -> None:
    """Stand in for one of axolotl's own ds_configs, if the job names it and it is not there."""
    stated = job.keys.find("deepspeed")
    path = PurePosixPath(name := str(stated.value).strip() if stated else "")
    zero = _DEEPSPEED_CONFIGS.get(path.name)
    if zero and path.parent.name == "deepspeed_configs" and not job.files.find(name):
        supply_built_in(job, name, zero)
        if path.name == "zero2.json":
            job.note(f"{name} was not found, so it is taken as axolotl's; --deepspeed gives yours.")
            return
        job.gap(
            "deepspeed",
            f"{name} was not found, so its settings are guessed from its name",
            "either",
            settle="Give the file with --deepspeed; `axolotl fetch deepspeed_configs` gets it.",
            settled_by=["sharding.framework"],
            extremes=_UNCHECKED[: 2 if zero["stage"] == 3 else 1],
        )


def _put_mesh(job: ParsedJob) -> Entry | None:
    """Put the degrees and the cluster, and return the size of HSDP's shard dimension, if any."""
    keys = job.keys
    job.put_degree("tensor", keys.count("tensor_parallel_size"))
    job.put_degree("context", keys.count("context_parallel_size", "context_parallel.size"))
    if keys.string("context_parallel.backend").value == "ulysses":
        job.put(
            "parallel.context_exchange",
            keys.string("context_parallel.backend").derive("all-to-all"),
        )
    shards, replicas = keys.count("dp_shard_size"), keys.count("dp_replicate_size", default=1)
    experts = keys.count("expert_parallel_size", default=1)
    others = replicas.value * experts.value * job.degree("tensor") * job.degree("context")
    size = LaunchSize(shards.derive(shards.value * others)) if shards.value else None
    size = passed_on_size(keys) or size
    if (launcher := keys.string("launcher")).value == "python":
        size = LaunchSize(launcher.derive(1))
    if keys.is_on("use_ray"):
        size = LaunchSize(keys.count("ray_num_workers", default=1))
    job.put_cluster(job.put_model("base_model"), size)
    if shards.value or replicas.value > 1:
        shards = (
            shards
            if shards.value
            else replicas.derive(max(1, job.data_ranks // replicas.value // experts.value))
        )
        if (group := shards.value * experts.value) < job.data_ranks:
            return shards.derive(group)
    return None


def _batching(job: ParsedJob) -> Entry:
    keys = job.keys
    if (packs := keys.switch("sample_packing")).value:
        trainer_run.doubt_documents(job, packs)
        return packs.derive("pack")
    joins = keys.switch("pretraining_sample_concatenation", default=True)
    if keys.is_on("pretraining_dataset") and joins.value:
        return job.streams("axolotl joins the samples of a pretraining_dataset")
    for name in ("batch_flattening", "dpo_padding_free"):
        if keys.is_on(name):
            return keys.get(bool | str, name).derive("padding-free")
    fills = keys.switch("pad_to_sequence_len", default=keys.is_on("reward_model"))
    has_own_collator = keys.is_on("rl") or keys.is_on("processor_type")
    return fills.derive("pad-full" if fills.value and not has_own_collator else "pad")


def _put_collation(job: ParsedJob) -> None:
    """Put which samples axolotl drops, and the multiple to which it pads the others."""
    keys = job.keys
    excess = keys.choice(("drop", "truncate", "raise"), "excess_length_strategy", default="drop")
    job.put_if(excess.derive(excess.value == "drop"), "data.drop_long", True)
    job.put_if(keys.switch("dataloader_drop_last", default=True), "data.drop_last", True)
    if job.draft.get("data.batching") == "pad" and not keys.has("pad_to_sequence_len", "rl"):
        job.put("data.pad_multiple", keys.count("pad_to_multiple_of", default=64))


def _half(job: ParsedJob) -> Entry:
    keys = job.keys
    bf16, fp16 = keys.get(bool | str, "bf16"), keys.switch("fp16")
    is_auto = str(bf16.value).lower() == "auto"
    if (keys.is_on("bf16") and not is_auto) or (is_auto and not fp16.value):
        return bf16.derive("bf16")
    named = (("bfloat16", "bf16"), ("fp16", "fp16"), ("float16", "fp16"))
    return next((keys.switch(n).derive(d) for n, d in named if keys.is_on(n)), bf16.derive(None))


def _attention(job: ParsedJob) -> Entry:
    keys = job.keys
    flags = (keys.switch(f).derive(name) for f, name in ATTENTION_FLAGS.items() if keys.is_on(f))
    return first_enabled(keys.string("attn_implementation", default=""), *flags)


def _optimizer(job: ParsedJob) -> Entry:
    optimizer = job.keys.string("optimizer")
    if optimizer.value not in _SMALLER_OPTIMIZERS:
        return optimizer._replace(value=_OPTIMIZERS.get(optimizer.value, optimizer.value))
    reason = f"{optimizer.value} keeps less state than AdamW, which is simulated"
    bound = [{"optimizer.name": "sgd"}]
    job.gap("optimizer", reason, "less", settled_by=["optimizer.name"], extremes=bound)
    return optimizer.derive("adamw_torch_fused")


def _checkpointing(job: ParsedJob) -> Entry:
    keys = job.keys
    kind = keys.get(bool | str, "gradient_checkpointing", default=False)
    if str(kind.value).startswith(("offload", "unsloth")):
        row = key_table("axolotl").keys["activation_offloading"]
        job.gap("gradient_checkpointing", row.reason, row.memory, extremes=row.extremes)
    if keys.is_on("selective_checkpointing"):
        options = ("save", "save_modules", "save_matmul_min_k")
        is_plain = not keys.has(*(f"selective_checkpointing.{name}" for name in options))
        job.gap(
            "selective_checkpointing",
            "zsim recomputes whole blocks, and axolotl saves some of their results",
            "more",
            settled_by=["training.recompute"],
            extremes=[{"training.recompute": "selective" if is_plain else "none"}],
        )
    return kind.derive(keys.is_on("gradient_checkpointing"))


def _evaluation(job: ParsedJob) -> Entry:
    keys = job.keys
    has_samples = keys.is_on("val_set_size") or keys.is_on("test_datasets")
    is_off = keys.has("eval_strategy") and not keys.is_on("eval_strategy")
    is_due = any(map(keys.is_on, ("eval_steps", "evals_per_epoch", "eval_strategy")))
    if is_off or not (has_samples and is_due):
        return Entry(None, "assumed")
    if (longest := keys.count("eval_sequence_len", default=1).value) > keys.count(
        "sequence_len"
    ).value:
        job.gap(
            "eval_sequence_len",
            "zsim evaluates at sequence_len",
            "more",
            extremes=[{"training.sequence_length": longest}],
            phases=["evaluation"],
        )
    return keys.count("eval_batch_size", "micro_batch_size", default=1)


def _doubt_generation(job: ParsedJob) -> None:
    """Make a gap of generating between steps, if its cache could outgrow a step's activations."""
    sizes, name = job.model.architecture, next(filter(job.keys.is_on, _GENERATING), None)
    if not name:
        return
    if sizes:  # These are 16-bit values for each token; a full loss holds five for each logit.
        cache = 2 * sizes.kv_heads * sizes.head_dim * sizes.layers
        logits = 5 * sizes.vocab if job.draft.get("training.loss") == "full" else 0
        batch = job.draft.get("training.micro_batch")
        generated = job.keys.count("eval_batch_size", default=batch).value
        if generated * cache <= batch * (sizes.hidden * sizes.layers + logits):
            return
    job.gap(name, "generating text between steps is not modelled", "more")


def _put_kernels(job: ParsedJob, attention: Entry) -> None:
    keys, has_liger = job.keys, "LigerPlugin" in plugins(job)
    if keys.is_on("rl"):  # These trainers take the logits from the model, whatever its own loss.
        job.put_if(
            keys.switch("dpo_use_liger_kernel", "trl.use_liger_loss"), "training.loss", "fused"
        )
        job.draft.put("training.loss", "full", "derived: preference training reads the logits")
    if cuts_cross_entropy(job):
        job.put("training.loss", keys.strings("plugins").derive("fused"))
    for loss, name in LOSSES.items():
        if has_liger or loss == "chunked":
            job.put_if(keys.switch(name), "training.loss", loss)
    job.draft.put("training.loss", "full", "assumed, as axolotl does")
    switches = {kernel: keys.switch(name) for kernel, name in _KERNELS.items()}
    enabled = next((switch for switch in switches.values() if switch.value), None)
    if has_liger and enabled:
        trainer_core.put_kernels(job, switches, enabled)
    if not has_liger and (enabled or any(keys.is_on(LOSSES[n]) for n in ("fused", "in-place"))):
        job.warn(f"The liger_ keys have no effect without {_LIGER} in plugins.")
    job.put_if(keys.switch("fp8"), "training.matmul_dtype", "fp8")
    for kernel, name in trainer_core.ATTENTION_NAMES.items():
        job.put_if(attention.derive(attention.value == name), "training.attention", kernel)


def write(job: ParsedJob, plan: PlannedSettings) -> None:
    """Set the keys that the plan changes."""
    keys = job.keys
    generation.write_rollout(job, plan, generation.AXOLOTL)
    if plan.changes("training.sequence_length") and not job.has_engine:
        keys.set(plan["training.sequence_length"], "sequence_len")
    if plan.changes("training.micro_batch", "training.accumulation"):
        keys.set(None, "batch_size")
    trainer_core.write_arguments(job, plan, "micro_batch_size", "optimizer")
    trainer_core.write_checkpointing(job, plan, "gradient_checkpointing")
    trainer_run.write_batching(job, plan, _BATCHINGS)
    _write_adapter(job, plan)
    _drop_what_is_refused(job, plan)
    if plan.changes("parallel.", "cluster.ranks", "sharding.shard_group", "sharding.framework"):
        _write_mesh(job, plan)
    if plan.changes("training.kernels", "training.loss", "parallel.tensor"):
        _write_kernels(job, plan)
    if plan.changes("training.attention"):
        keys.set(None, *ATTENTION_FLAGS)
        keys.set(
            trainer_core.ATTENTION_NAMES.get(plan["training.attention"], "sdpa"),
            "attn_implementation",
        )
    if plan.changes("training.matmul_dtype"):
        keys.set(plan["training.matmul_dtype"] == "fp8", "fp8")


def _write_adapter(job: ParsedJob, plan: PlannedSettings) -> None:
    keys = job.keys
    if lora := adapters.added_lora(job, plan):
        keys.set("lora", "adapter")
        keys.set(lora.rank, "lora_r")
        keys.set(2 * lora.rank, "lora_alpha")  # axolotl has no default.
        keys.set(True, "lora_target_linear")
    if bits := adapters.changed_bits(job, plan):
        keys.set("qlora" if bits == 4 else "lora", "adapter")
        keys.set(bits == 4 or None, "load_in_4bit")
        keys.set(bits == 8 or None, "load_in_8bit")


def _drop_what_is_refused(job: ParsedJob, plan: PlannedSettings) -> None:
    """Remove or respell the keys that axolotl would refuse beside the plan's."""
    keys, framework = job.keys, plan["sharding.framework"]
    if plan["training.recompute"] == "none":
        keys.set(None, "activation_offloading", "selective_checkpointing")
    is_split = framework == "fsdp" or plan["parallel.tensor"] > 1
    is_bitsandbytes = keys.string("optimizer").value in (*BITSANDBYTES_ADAM, "paged_adamw_8bit")
    is_bitsandbytes |= plan.changes("optimizer.name", "optimizer.implementation")
    if is_split and is_bitsandbytes and plan["optimizer.name"] == "adamw-8bit":
        keys.set("adamw_torch_8bit", "optimizer")  # bitsandbytes cannot update a DTensor.
    if framework != "fsdp":
        keys.set(None, "fp8_enable_fsdp_float8_all_gather", "fp32_norms")
    if framework != "deepspeed":
        keys.set(None, "deepcompile")
    if framework == "fsdp1" and plan.changes("sharding.framework"):
        job.launch_notes.append("FSDP1 needs axolotl 0.19 or older.")


def _write_mesh(job: ParsedJob, plan: PlannedSettings) -> None:
    keys, context, tensor = job.keys, plan["parallel.context"], plan["parallel.tensor"]
    keys.set(context if context > 1 else None, "context_parallel_size")
    keys.set(tensor if tensor > 1 else None, "tensor_parallel_size")
    experts = plan["parallel.expert"]
    keys.set(experts if experts > 1 else None, "expert_parallel_size")
    shards = max(1, (plan["sharding.shard_group"] or plan.data_ranks * context) // context)
    is_fsdp = plan["sharding.framework"] == "fsdp"
    is_needed = keys.has("dp_shard_size") or shards < plan["cluster.ranks"]
    keys.set(max(1, shards // experts) if is_fsdp and is_needed else None, "dp_shard_size")
    has_replicas = is_fsdp and shards < plan.data_ranks
    keys.set(plan.data_ranks // shards if has_replicas else None, "dp_replicate_size")


def _write_kernels(job: ParsedJob, plan: PlannedSettings) -> None:
    keys, loss = job.keys, plan["training.loss"]
    is_cut = "CutCrossEntropyPlugin" in plugins(job)
    if is_cut:
        keys.set(None if loss == "fused" else False, "cut_cross_entropy")
    wanted = [name for kernel, name in _KERNELS.items() if plan.fuses(kernel)]
    if loss in LOSSES and not (is_cut and loss == "fused"):
        wanted.append(LOSSES[loss])
    if plan["parallel.tensor"] > 1:  # axolotl refuses Liger's norm and its fused loss there.
        wanted = [name for name in wanted if name in (LOSSES["chunked"], LOSSES["in-place"])]
    for name in (*_KERNELS.values(), *LOSSES.values()):
        keys.set(name in wanted or None, name)
    if loss != "fused" and not is_cut:
        keys.set(None, "cut_cross_entropy")
    if {*wanted} - {LOSSES["chunked"]} and "LigerPlugin" not in plugins(job):
        keys.set([*keys.strings("plugins").value, _LIGER], "plugins")


def _imposed(request: Request) -> Overrides | None:
    if request.framework == "fsdp":  # Its own keys give the mesh.
        request = request._replace(shard_group=None)
    decided = trainer_core.imposed(request, in_bf16=("ddp", "fsdp"))
    if decided is None or (request.dims.tensor > 1 and request.loss == "fused"):
        return None
    if request.framework != "fsdp":
        return decided
    decided["sharding.options.wrap"] = "blocks"
    if request.dims.tensor > 1:
        decided |= {"parallel.sequence": False, "sharding.options.loss_parallel": False}
    return decided


def detect(job: ParsedJob) -> bool:
    """Return whether the job is a config with keys that only axolotl has."""
    return job.keys.document.syntax in ("yaml", "json") and job.keys.has(*OWN_KEYS)


TOOL = Tool(
    name="axolotl",
    detect=detect,
    read=read,
    fsdp_dialect=AXOLOTL,
    write=write,
    frameworks=trainer_core.FRAMEWORKS,
    imposes=_imposed,
    can_set=trainer_core.can_set,
    degrees=("tensor", "context"),
    losses=("full", *LOSSES),
)
