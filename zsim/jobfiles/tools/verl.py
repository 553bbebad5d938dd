"""This module reads and writes verl's RL jobs: a script with Hydra's overrides, or a YAML."""

import re
from dataclasses import replace
from pathlib import PurePosixPath

from zsim.io.schema import Fraction
from zsim.io.units import MIB
from zsim.jobfiles.draft import Entry, first_enabled
from zsim.jobfiles.keys import Keys, Statement
from zsim.jobfiles.launchers import LaunchSize
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import OPTIONS, PlannedSettings
from zsim.jobfiles.references import resolve_references
from zsim.jobfiles.table import key_table
from zsim.jobfiles.tools import adapters, components, generation, megatron_core
from zsim.jobfiles.tools.tool import Tool
from zsim.model.tensors import elements_of

_ACTOR, _MODEL, _ROLLOUT = (f"actor_rollout_ref.{part}." for part in ("actor", "model", "rollout"))
_FSDP, _MEGATRON = f"{_ACTOR}fsdp_config.", f"{_ACTOR}megatron."
_LAYERS = f"{_MEGATRON}override_transformer_config."
_HOST_ADAM = f"{_ACTOR}optim.override_optimizer_config."
_BUDGET, _BATCH = f"{_ACTOR}ppo_max_token_len_per_gpu", f"{_ACTOR}ppo_micro_batch_size_per_gpu"
_ULYSSES = f"{_ACTOR}ulysses_sequence_parallel_size"
_REFERENCE_OFFLOAD = "actor_rollout_ref.ref.megatron.param_offload"
_FRAMEWORKS = {"fsdp": "fsdp1", "fsdp2": "fsdp", "megatron": "megatron"}
_OWN_CONFIG = re.compile(r"(_generated_)?ppo_(megatron_)?trainer")


def detect(job: ParsedJob) -> bool:
    """Return whether the job has verl's keys, or starts its trainer."""
    is_own = re.search(r"verl[./]trainer[./]main_ppo", "".join(job.program[:1]))
    return bool(is_own or job.keys.with_prefix("actor_rollout_ref."))


def read(job: ParsedJob) -> None:
    """Fill in the draft scenario from verl's keys, or refuse what it would not start."""
    _open_config(job)
    keys, job.has_engine = job.keys, True
    keys.use(key_table("verl"))
    resolve_references(keys, job.launcher.variables)
    size = LaunchSize(
        nodes=keys.count("trainer.nnodes"), per_node=keys.count("trainer.n_gpus_per_node")
    )
    job.put_cluster(job.put_model(f"{_MODEL}path"), size, starts_ranks=True)
    strategy = _strategy(job)
    if strategy.value not in _FRAMEWORKS:
        job.gap(strategy.key, f"{strategy.value} is simulated as FSDP2", "either")
    if strategy.value != "megatron":
        _put_saves(job)
    _put_adapters(job)
    if strategy.value == "megatron":
        _put_megatron(job)
    else:
        _put_fsdp(job, strategy)
    _put_loss(job)
    _put_batches(job)
    _put_engine(job)
    _put_other_models(job)
    clip = keys.number(f"{_ACTOR}grad_clip")
    job.put_nonempty("optimizer.clip_norm", clip)


def _open_config(job: ParsedJob) -> None:
    """Put the user's own YAML, if the launch names one, under the overrides."""
    keys = job.keys
    keys.document.takes_overrides = True
    if not (named := keys.find("config_name")):
        return
    name = PurePosixPath(str(named.value)).name.removesuffix(".yaml")
    folder = keys.find("config_path", "config_dir")
    path = f"{folder.value if folder else '.'}/{name}.yaml"
    if _OWN_CONFIG.fullmatch(name):
        return
    if document := job.files.open(path, "yaml", None):
        for key, statements in Keys.from_document(document).statements.items():
            keys.statements.setdefault(key, []).extend(statements)
    else:
        settle = f"Copy {name}.yaml beside the script."
        job.gap(
            named,
            "this config was not found, so verl's defaults are taken",
            "either",
            settle=settle,
        )


def _strategy(job: ParsedJob) -> Entry:
    keys = job.keys
    if (engine := keys.string("model_engine")).value != "dp":
        return engine
    bases = keys.get(object, "config_name", "defaults", default="")
    default = "megatron" if "megatron" in str(bases.value) else "fsdp"
    return keys.string(f"{_ACTOR}strategy", default=default)


def _listed(entry: Entry) -> Entry:
    """Return the names in a list that may still be Hydra's text, as `[q_proj,v_proj]` is."""
    return entry.derive(re.findall(r"[\w.*-]+", " ".join(entry.value)))


def _put_saves(job: ParsedJob) -> None:
    job.draft.put("checkpoint.mode", "sharded", "derived: each of verl's ranks saves its shards")
    only_adapters = job.keys.switch(f"{_ACTOR}checkpoint.save_lora_only", default=False)
    job.put("checkpoint.exclude_frozen_parameters", only_adapters)


def _put_adapters(job: ParsedJob) -> None:
    keys = job.keys
    if name := next(filter(keys.is_on, (f"{_MODEL}lora_rank", f"{_MODEL}lora.rank")), None):
        targets = _listed(keys.strings(f"{_MODEL}target_modules", default=["all-linear"]))
        adapters.put_lora(job, keys.count(name), targets, targets.derive([]))
        merges = keys.switch(f"{_MODEL}lora.merge")
        job.put_if(merges.derive(not merges.value), "rl.sync.gather", "adapters")
    elif (frozen := keys.switch(f"{_ACTOR}freeze_vision_tower")).value:
        adapters.put_trained(job, frozen, lambda name: job.model.part_of(name) == "language")


def _put_fsdp(job: ParsedJob, strategy: Entry) -> None:
    keys, framework = job.keys, _FRAMEWORKS.get(strategy.value, "fsdp")
    if framework == "fsdp1" and keys.count(_ULYSSES).value > 1:
        framework, block = "fsdp", elements_of(job.model.tensors) // job.blocks
        reason = "FSDP1 under Ulysses is simulated as FSDP2, whose buffers differ"
        job.gap(_ULYSSES, reason, "either", at_most=8 * block)  # Two blocks in fp32.
    job.draft.choose_framework(framework, strategy.derive(0).origin)
    stored = keys.string(f"{_FSDP}model_dtype")
    job.put(
        "training.precision",
        stored.derive("bf16-true" if stored.value.endswith("16") else "bf16-master"),
    )
    job.draft.put(f"{OPTIONS}reduce_dtype", "fp32", "derived: verl reduces in fp32")
    if (split := keys.count(_ULYSSES)).value > 1:
        job.put("parallel.context", split)
        job.put("parallel.context_exchange", split.derive("all-to-all"))
    if 0 < (group := keys.get(int, f"{_FSDP}fsdp_size")).value < job.draft.get("cluster.ranks"):
        job.put("sharding.shard_group", group)
    defers = keys.switch(f"{_FSDP}use_no_sync_for_gradient_accumulation")
    reshards = keys.switch(f"{_FSDP}reshard_after_forward")
    if framework == "fsdp":
        job.put_if(defers, f"{OPTIONS}requires_gradient_sync", False)
        job.put_if(reshards.derive(not reshards.value), f"{OPTIONS}reshard_after_forward", False)
        job.put_if(keys.switch(f"{_FSDP}offload_policy"), f"{OPTIONS}offload_policy", "cpu")
    else:
        job.put_if(defers, f"{OPTIONS}no_sync", True)
        job.put_if(
            reshards.derive(not reshards.value), f"{OPTIONS}sharding_strategy", "SHARD_GRAD_OP"
        )
        job.put(f"{OPTIONS}use_orig_params", keys.switch(f"{_FSDP}use_orig_params"))
    recomputes = keys.switch(f"{_MODEL}enable_gradient_checkpointing")
    job.put("training.recompute", recomputes.derive("full" if recomputes.value else "none"))
    job.put_if(keys.switch(f"{_MODEL}use_liger"), "training.kernels", "fused")
    _put_attention(job)
    job.put(
        "optimizer.name",
        Entry(None if keys.has(f"{_ACTOR}optim.optimizer") else "adamw", "assumed"),
    )
    components.put_optimizer(job, f"{_ACTOR}optim.optimizer")


def _put_attention(job: ParsedJob) -> None:
    kernel = job.keys.string(f"{_MODEL}override_config.attn_implementation")
    if kernel.value != "sdpa":
        job.put("training.attention", kernel.derive(components.ATTENTION.get(kernel.value)))
        job.draft.put("training.attention", "flash2", "derived: verl loads the model with it")
    if kernel.value in ("eager", "sdpa") and job.keys.switch(f"{_MODEL}use_remove_padding").value:
        reason = "without FlashAttention, joined sequences need a mask over all their tokens"
        job.gap(kernel.key, reason, "more")


def _put_megatron(job: ParsedJob) -> None:
    """Read the layout and the recomputation as Megatron's own flags, whose names they have."""
    keys, own = job.keys, Keys(job.keys.document)
    own.statements = keys.with_prefix(_LAYERS, _MEGATRON)
    own.add("sequence_parallel", Statement(True, keys.document, (f"{_MEGATRON}sequence_parallel",)))
    own.use(key_table("swift_megatron"))
    own.tool = keys.tool
    megatron_core.put_layout(inner := replace(job, keys=own))
    megatron_core.put_recompute(inner)
    job.draft.put("training.precision", "bf16-master", "derived: Megatron keeps a master copy")
    job.draft.put(f"{OPTIONS}grad_reduce_in_fp32", True, "derived: verl reduces in fp32")
    sharded = keys.switch(f"{_MEGATRON}use_distributed_optimizer")
    job.put("sharding.stage", sharded.derive(int(sharded.value)))
    if (on_host := keys.switch(f"{_HOST_ADAM}optimizer_cpu_offload")).value:
        job.put(f"{OPTIONS}optimizer_cpu_offload", on_host)
        share = keys.get(Fraction, f"{_HOST_ADAM}optimizer_offload_fraction")
        job.put(f"{OPTIONS}optimizer_offload_fraction", share)
    if job.has_experts:
        sender = keys.string(f"{_LAYERS}moe_token_dispatcher_type", default="alltoall")
        job.put(f"{OPTIONS}moe_token_dispatcher_type", sender)
    if keys.string(name := f"{_ACTOR}optim.optimizer").value.lower() not in ("adam", "adamw"):
        job.gap(
            name, "this optimizer is simulated as AdamW", "either", settled_by=["optimizer.name"]
        )


def _put_loss(job: ParsedJob) -> None:
    """The loss writes its gradient over the logits, unless the entropy needs them."""
    keys = job.keys
    job.put_if(keys.switch(f"{_MODEL}use_fused_kernels"), "training.loss", "fused")
    if name := next(
        filter(keys.is_on, (f"{_ACTOR}entropy_coeff", f"{_ACTOR}calculate_entropy")), None
    ):
        job.put("training.loss", keys.get(object, name).derive("full"))
    is_megatron = job.draft.get("sharding.framework") == "megatron"
    job.draft.put(
        "training.loss",
        "in-place" if is_megatron else "chunked",
        "derived: how verl takes log-probs",
    )


def _put_batches(job: ParsedJob) -> None:
    keys = job.keys
    prompts, generations = keys.count("data.train_batch_size"), keys.count(f"{_ROLLOUT}n")
    if (mini := keys.count(name := f"{_ACTOR}ppo_mini_batch_size")).value > prompts.value:
        raise job.refusal(name, f"verl stops: {mini.value} exceeds the batch of {prompts.value}")
    job.put("rl.mini_batch", mini.derive(mini.value * generations.value))
    limits = "data.max_prompt_length", "data.max_response_length"
    generation.put_lengths(job, keys.count(limits[0]), keys.count(limits[1]), limits)
    joins = keys.switch(f"{_MODEL}use_remove_padding")
    job.put("data.batching", joins.derive("padding-free" if joins.value else "pad"))
    dynamic, budget = keys.switch(f"{_ACTOR}use_dynamic_bsz"), keys.count(_BUDGET)
    if dynamic.value:
        job.put("training.micro_batch_tokens", budget.derive(budget.value * job.degree("context")))
    elif (batch := _per_rank(job, _BATCH)).value:
        job.put("training.micro_batch", batch)
    else:
        raise job.refusal(_BATCH, "verl will not start without this, or use_dynamic_bsz")
    # The reference's pass has sizes of its own, and the larger of the two decides memory.
    parts = (_ROLLOUT, "actor_rollout_ref.ref.")
    if keys.switch(f"{_ROLLOUT}log_prob_use_dynamic_bsz", default=dynamic.value).value:
        sizes = (
            keys.count(f"{p}log_prob_max_token_len_per_gpu", default=budget.value) for p in parts
        )
        most = max(sizes, key=lambda size: size.value)
        job.put("rl.log_prob_tokens", most.derive(most.value * job.degree("context")))
    else:
        sizes = (_per_rank(job, f"{part}log_prob_micro_batch_size_per_gpu") for part in parts)
        job.put("rl.log_prob_batch", max(sizes, key=lambda size: size.value or 0))
    bypasses = keys.switch("algorithm.rollout_correction.bypass_mode")
    job.put_if(bypasses, "rl.old_log_probs", False)


def _per_rank(job: ParsedJob, name: str) -> Entry:
    """Return a micro-batch, which its older key counts over all ranks."""
    total = job.keys.count(name.removesuffix("_per_gpu"))
    return (
        total.derive(max(1, total.value // job.data_ranks)) if total.value else job.keys.count(name)
    )


def _offload_keys(framework: str) -> dict[str, str]:
    section = _MEGATRON if framework == "megatron" else _FSDP
    return {"parameters": f"{section}param_offload", "optimizer": f"{section}optimizer_offload"}


def _put_engine(job: ParsedJob) -> None:
    keys, framework = job.keys, job.draft.get("sharding.framework")
    if (engine := keys.string(f"{_ROLLOUT}name", default="vllm")).value != "vllm":
        memory = "same" if engine.value in ("sglang", "trtllm") else "either"
        job.gap(engine.key, f"{engine.value} is simulated as vLLM", memory)
    bucket = keys.count(f"{_ROLLOUT}checkpoint_engine.update_weights_bucket_megabytes")
    mode = keys.string("trainer.v1.trainer_mode")
    is_apart = (
        mode.value == "separate_async" or not keys.switch("actor_rollout_ref.hybrid_engine").value
    )
    job.put("rl.sync.bucket", bucket.derive(bucket.value * MIB * (1 + is_apart)))
    if is_apart:
        each = keys.count(
            f"{_ROLLOUT}n_gpus_per_node", default=keys.count("trainer.n_gpus_per_node").value
        )
        nodes = max(1, keys.get(int, f"{_ROLLOUT}nnodes").value)
        job.put("rl.engine.ranks", each.derive(each.value * nodes))
        job.put("rl.engine.server", mode.derive(True))
        job.put("rl.engine.asynchronous", mode.derive(True))
    elif mode.value != "sync":
        job.gap(mode.key, f"{mode.value} is timed as generating and training in turn", "same")
    job.put("rl.engine.max_length", keys.count(f"{_ROLLOUT}max_model_len"))
    generation.put_model_s_context(job)
    _put_offload(job, framework)


def _put_offload(job: ParsedJob, framework: str) -> None:
    """FSDP always keeps the reference on the host, and Megatron has a switch for it."""
    keys, names = job.keys, _offload_keys(framework)
    is_away = _has_reference(job).value and not job.draft.get("model.lora.rank")
    if is_away and framework == "megatron":
        follows, own = (
            keys.switch(names["parameters"]).value,
            keys.switch(_REFERENCE_OFFLOAD, default=None),
        )
        is_away = own.value and not follows
        if follows and own.value is False:
            job.gap(own.key, "zsim moves the reference to the host with the parameters", "more")
    generation.put_offload(job, names, ("reference",) * bool(is_away))


def _has_reference(job: ParsedJob) -> Entry:
    return first_enabled(
        job.keys.switch(f"{_ACTOR}use_kl_loss"), job.keys.switch("algorithm.use_kl_in_reward")
    )


def _put_other_models(job: ParsedJob) -> None:
    keys, reference = job.keys, _has_reference(job)
    adapters.put_method(job, reference, has_pairs=False, has_reference=reference.value)
    estimator = keys.string("algorithm.adv_estimator")
    if (critic := keys.switch("critic.enable", default=estimator.value == "gae")).value:
        reason = "the critic, a second trained model, is not modelled"
        job.gap(critic.key or "algorithm.adv_estimator", reason, "more")
    if (scores := keys.switch("reward.reward_model.enable")).value:
        is_apart = keys.switch("reward.reward_model.enable_resource_pool").value
        job.gap(scores.key, "the reward model is not modelled", "same" if is_apart else "more")


def write(job: ParsedJob, plan: PlannedSettings) -> None:
    """Set the keys that the plan changes."""
    keys, framework = job.keys, plan["sharding.framework"]
    if not plan["rl.prompts"]:
        return
    plan.write_regular_keys(keys)
    names = {
        "cluster.ranks_per_node": "trainer.n_gpus_per_node",
        "rl.prompt_lengths.max": "data.max_prompt_length",
        "rl.response_lengths.max": "data.max_response_length",
    }
    if framework == "megatron":
        names |= {
            f"parallel.{axis}": _MEGATRON + name for axis, name in megatron_core.DEGREES.items()
        }
    else:
        names["parallel.context"] = _ULYSSES
    generation.write_changed(job, plan, names)
    generation.write_offload(job, plan, _offload_keys(framework))
    if plan.changes("cluster.ranks"):
        keys.set(plan.job.cluster.nodes, "trainer.nnodes")
    if plan.changes("training.loss"):
        keys.set(plan["training.loss"] == "fused", f"{_MODEL}use_fused_kernels")
    _write_batches(job, plan)
    if framework == "megatron":
        _write_megatron(job, plan)
    else:
        _write_fsdp(job, plan)


def _write_batches(job: ParsedJob, plan: PlannedSettings) -> None:
    keys, context = job.keys, plan["parallel.context"]
    if plan.changes("rl.mini_batch", "rl.generations") and plan["rl.mini_batch"]:
        keys.set(
            max(1, plan["rl.mini_batch"] // plan["rl.generations"]), f"{_ACTOR}ppo_mini_batch_size"
        )
    budget = plan["training.micro_batch_tokens"]
    if bool(budget) != bool(plan.original.get("training.micro_batch_tokens")):
        keys.set(bool(budget), f"{_ACTOR}use_dynamic_bsz")
    if budget and plan.changes("training.micro_batch_tokens", "parallel.context"):
        keys.set(budget // context, _BUDGET)
    elif not budget and plan.changes("training.micro_batch"):
        _write_per_rank(job, plan, plan["training.micro_batch"], _BATCH)
    for part in (_ROLLOUT, "actor_rollout_ref.ref."):
        # Its default follows the actor's budget, so it is pinned when that changes.
        if plan["rl.log_prob_tokens"] and plan.changes(
            "rl.log_prob_tokens", "parallel.context", "training.micro_batch_tokens"
        ):
            keys.set(plan["rl.log_prob_tokens"] // context, f"{part}log_prob_max_token_len_per_gpu")
        if plan["rl.log_prob_batch"] and plan.changes("rl.log_prob_batch"):
            _write_per_rank(
                job, plan, plan["rl.log_prob_batch"], f"{part}log_prob_micro_batch_size_per_gpu"
            )


def _write_per_rank(job: ParsedJob, plan: PlannedSettings, size: int, name: str) -> None:
    if job.keys.has(total := name.removesuffix("_per_gpu")):
        size, name = size * plan.data_ranks, total
    job.keys.set(size, name)


def _write_fsdp(job: ParsedJob, plan: PlannedSettings) -> None:
    keys, framework = job.keys, plan["sharding.framework"]
    if plan.changes("sharding.framework"):
        keys.set("fsdp2" if framework == "fsdp" else "fsdp", f"{_ACTOR}strategy")
    if plan.changes("training.recompute"):
        keys.set(plan["training.recompute"] != "none", f"{_MODEL}enable_gradient_checkpointing")
    if plan.changes("training.kernels"):
        keys.set(plan["training.kernels"] == "fused", f"{_MODEL}use_liger")
    if plan.changes("sharding.shard_group"):
        keys.set(plan["sharding.shard_group"] or -1, f"{_FSDP}fsdp_size")
    if framework == "fsdp" and plan.changes(f"{OPTIONS}offload_policy"):
        keys.set(plan.option("offload_policy") == "cpu", f"{_FSDP}offload_policy")


def _write_megatron(job: ParsedJob, plan: PlannedSettings) -> None:
    keys = job.keys
    is_away = not {"parameters", "reference"}.isdisjoint(plan["rl.offload"])
    is_own = keys.has(_REFERENCE_OFFLOAD) or "parameters" not in plan["rl.offload"]
    if plan.changes("rl.offload") and is_own and _has_reference(job).value:
        keys.set(is_away, _REFERENCE_OFFLOAD)
    if plan.changes("training.recompute") and plan["training.recompute"] != "none":
        is_full = plan["training.recompute"] != "attention"
        keys.set("full" if is_full else "selective", f"{_LAYERS}recompute_granularity")
        keys.set("uniform" if is_full else None, f"{_LAYERS}recompute_method")
        keys.set(1 if is_full else None, f"{_LAYERS}recompute_num_layers")
    if plan.changes(f"{OPTIONS}optimizer_cpu_offload"):
        for name in ("optimizer_cpu_offload", "use_precision_aware_optimizer"):
            keys.set(plan.option("optimizer_cpu_offload"), _HOST_ADAM + name)


TOOL = Tool(
    name="verl",
    detect=detect,
    read=read,
    write=write,
    frameworks=tuple(_FRAMEWORKS.values()),
    degrees=("tensor", "context", "pipeline", "expert"),
    losses=("chunked", "in-place", "fused"),
)
