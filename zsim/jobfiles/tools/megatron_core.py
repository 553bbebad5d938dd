"""This module reads the flags that Megatron-LM and ms-swift's `megatron` command share.

Each tool's table supplies its own spellings and defaults.
"""

import re
from typing import Any

from zsim.io.errors import ScenarioError
from zsim.jobfiles.draft import Entry
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import OPTIONS
from zsim.model.operators.recurrences import is_recurrent
from zsim.model.precision import PRECISIONS

DEGREES = {
    "tensor": "tensor_model_parallel_size",
    "context": "context_parallel_size",
    "pipeline": "pipeline_model_parallel_size",
    "expert": "expert_model_parallel_size",
}
_HYBRID_SPECS = ("mamba_stack_spec", "hybrid_stack_spec")
CHUNKS = "num_virtual_stages_per_pipeline_rank"
LAYERS_PER_CHUNK, LAYOUT = (
    "num_layers_per_virtual_pipeline_stage",
    "pipeline_model_parallel_layout",
)
END_STAGE_LAYERS = {
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
}
ACCOUNT_FOR_ENDS = (
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)
EXCHANGES = {
    "p2p": "ring",
    "a2a": "all-to-all",
    "all_gather": "all-gather",
    "allgather": "all-gather",
}
OPTION_FLAGS: dict[str, tuple[str, Any]] = {
    "overlap_grad_reduce": ("overlap_grad_reduce", bool),
    "overlap_param_gather": ("overlap_param_gather", bool),
    "bucket_size": ("ddp_bucket_size", int),
    "pad_buckets_for_high_nccl_busbw": ("ddp_pad_buckets_for_high_nccl_busbw", bool),
    "make_vocab_size_divisible_by": ("make_vocab_size_divisible_by", int),
    "cross_entropy_loss_fusion": ("cross_entropy_loss_fusion", bool),
    "align_grad_reduce": ("align_grad_reduce", bool),
    "align_param_gather": ("align_param_gather", bool),
    "overlap_p2p_comm": ("overlap_p2p_communication", bool),
    "microbatch_group_size_per_vp_stage": ("microbatch_group_size_per_virtual_pipeline_stage", int),
    "moe_token_dispatcher_type": ("moe_token_dispatcher_type", str),
    "moe_router_dtype": ("moe_router_dtype", str),
    "moe_aux_loss_coeff": ("moe_aux_loss_coeff", float | list[float]),
    "moe_expert_capacity_factor": ("moe_expert_capacity_factor", float),
    "moe_pad_expert_input_to_capacity": ("moe_pad_expert_input_to_capacity", bool),
}
"""Each option of the framework has a flag and a type."""
OFFLOAD = {
    "optimizer_offload_fraction": float,
    "overlap_cpu_optimizer_d2h_h2d": bool,
    "pin_cpu_grads": bool,
}
"""These flags go with `optimizer_cpu_offload`."""
KERNEL_FLAGS = {"rotary": "rope_fusion", "activation": "bias_swiglu_fusion"}
PRECISION_AWARE = "use_precision_aware_optimizer"
MOMENTS = ("exp_avg_dtype", "exp_avg_sq_dtype")
INSTANCES = "num_distributed_optimizer_instances"
PIPELINE_FIRST = "tp-cp-ep-pp-dp"
FORMAT_FLAGS = {
    "fully_reshardable_mem_efficient": (
        "dist_ckpt_optim_fully_reshardable",
        "distrib_optim_fully_reshardable_mem_efficient",
    ),
    "fully_reshardable": ("dist_ckpt_optim_fully_reshardable",),
    "fully_sharded_model_space": ("dist_ckpt_save_pre_mcore_014",),
    "async": ("async_save",),
}
"""These switches together choose each `checkpoint.mode`."""
BACKENDS = {
    **{"fused": "cudnn", "unfused": "unfused", "local": "unfused"},
    **{"flash_2": "flash2", "flash_3": "flash3", "flash_4": None, "flash": None, "auto": None},
}
_INTERLEAVING_OPTIONS = (
    "align_param_gather",
    "overlap_p2p_comm",
    "microbatch_group_size_per_vp_stage",
)
_OPTIMIZERS = {"adam": "adamw", "sgd": "sgd-momentum", "muon": "muon", "dist_muon": "muon"}
_MOST_CHUNKS = 4096


def refuse(job: ParsedJob, name: str, why: str) -> ScenarioError:
    """Return the error for a job that its tool would stop at the key `name`."""
    return job.refusal(name, f"{job.keys.tool} will not start: {why}")


def put_layout(job: ParsedJob) -> None:
    """Put the framework and the mesh. The cluster and the model must be put already."""
    keys = job.keys
    job.draft.choose_framework("megatron", f"derived: {keys.tool} runs on Megatron-Core")
    for axis, name in DEGREES.items():
        job.put(f"parallel.{axis}", keys.count(name))
    tensor, sequence = job.degree("tensor"), keys.switch("sequence_parallel")
    if tensor == 1 and sequence.value:
        sequence = Entry(False, "derived: Megatron turns it off where tensor is 1")
    job.put("parallel.sequence", sequence)
    if keys.switch("tp_comm_overlap").value and not sequence.value:
        raise refuse(job, "tp_comm_overlap", "this needs sequence_parallel and 2 tensor ranks")
    if tensor > 1:
        job.put("parallel.tensor_overlap", keys.switch("tp_comm_overlap"))
    if job.degree("context") > 1:
        exchange = keys.strings("cp_comm_type", default=["p2p"])
        if len({*exchange.value}) > 1 or exchange.value[0] not in EXCHANGES:
            job.gap(
                exchange.key,
                "a mix of exchanges is not modelled",
                "either",
                settled_by=["parallel.context_exchange"],
                extremes=[{"parallel.context_exchange": own} for own in ("ring", "all-gather")],
            )
        job.put("parallel.context_exchange", exchange.derive(EXCHANGES.get(exchange.value[0])))
    if job.has_experts:
        split = keys.count("expert_tensor_parallel_size")
        job.put("parallel.expert_tensor", split if split.value else split.derive(tensor))
    if job.degree("pipeline") > 1:
        job.draft.put("parallel.schedule", "1f1b", "derived: Megatron has no other")
        _put_chunks(job)


def put_training(job: ParsedJob, precision: Entry) -> None:
    """Put the batch, the dtypes, the kernels, the optimizer and the saves, after the layout.

    `precision` is `bf16-master`, `fp16-master` or `fp32`.
    """
    keys = job.keys
    batch, total = keys.count("micro_batch_size"), keys.count("global_batch_size")
    if not batch.value:
        raise refuse(job, "micro_batch_size", "it needs --micro-batch-size")
    total = total if total.value else total.derive(batch.value * job.data_ranks)
    job.put("training.micro_batch", job.in_sequences(batch))
    job.put("training.accumulation", job.accumulation_for(total, batch.value, "global_batch_size"))
    put_recompute(job)
    _put_kernels(job)
    _put_optimizer(job)
    _put_gradients(job, precision)
    _put_precision(job, precision)
    _put_options(job)
    _put_saves(job)


def stated_precision(job: ParsedJob) -> Entry:
    """Return the precision that `fp16` or `bf16` turns on, or else fp32."""
    fp16, bf16 = job.keys.switch("fp16"), job.keys.switch("bf16")
    if fp16.value and bf16.value:
        raise refuse(job, "fp16", "bf16 is on too; keep one of them")
    if fp16.value:
        return fp16.derive("fp16-master")
    return bf16.derive("bf16-master" if bf16.value else "fp32")


def _put_chunks(job: ParsedJob) -> None:
    if job.draft.get("parallel.layers"):  # A hybrid's pattern has said it.
        return
    keys, ranks = job.keys, job.degree("pipeline")
    if len(ways := list(filter(keys.has, (LAYOUT, LAYERS_PER_CHUNK, CHUNKS)))) > 1:
        raise refuse(job, ways[0], f"{ways[1]} cuts the model into chunks too; keep one of them")
    if stated := keys.find(LAYOUT):
        layout = keys.string(LAYOUT)
        layers = _layout_blocks(layout.value)
        if not layers or len(layers) % ranks:
            raise stated.error(f"must give the {ranks} pipeline ranks equally many stages")
        job.put("parallel.virtual_stages", layout.derive(len(layers) // ranks))
        job.put("parallel.layers", layout.derive(layers))
        return
    counted = [name for name in ACCOUNT_FOR_ENDS if keys.switch(name).value]
    if stated := keys.find(LAYERS_PER_CHUNK):
        each, blocks = keys.count(LAYERS_PER_CHUNK), job.blocks + len(counted)
        if blocks % (ranks * each.value):
            raise stated.error(
                f"{ranks} pipeline ranks cannot cut {blocks} layers into chunks of {each.value}"
            )
        job.put("parallel.virtual_stages", each.derive(blocks // (ranks * each.value)))
    job.put("parallel.virtual_stages", keys.count(CHUNKS, default=1))
    chunks = ranks * job.degree("virtual_stages")
    if not keys.has(*END_STAGE_LAYERS.values()) and (job.blocks + len(counted)) % chunks:
        why = f"{job.blocks} blocks do not divide over {chunks} chunks; give {LAYOUT}"
        raise refuse(job, DEGREES["pipeline"], why)
    for name in counted:
        job.put(f"sharding.options.{name}", keys.switch(name))
    for option, name in END_STAGE_LAYERS.items():
        job.put(f"sharding.options.{option}", keys.count(name))


def _layout_blocks(layout: str) -> list[int]:
    """Return the blocks per stage of a layout such as `Et*3|(tt|)*29,m|L`."""
    for pattern in (r"\(([^()]*)\)\*(\d{1,3})", r"(.)\*(\d{1,3})"):
        layout = re.sub(
            pattern, lambda found: found[1] * int(found[2]), layout[: 100 * _MOST_CHUNKS]
        )
    return [stage.count("t") for stage in layout.split("|")][:_MOST_CHUNKS]


def _put_gradients(job: ParsedJob, precision: Entry) -> None:
    keys = job.keys
    in_fp32 = keys.switch("accumulate_allreduce_grads_in_fp32")
    if (in_bf16 := keys.switch("grad_reduce_in_bf16")).value and precision.value == "bf16-master":
        in_fp32 = in_bf16.derive(False)
    elif precision.value == "bf16-master" and not in_fp32.value:
        origin = "derived: with bf16 the script accumulates in fp32; Megatron-Core alone does not"
        main = keys.string("main_grads_dtype")
        in_fp32 = main.derive(False) if main.value == "bf16" else Entry(True, origin)
    if precision.value != "fp32":
        job.put(f"{OPTIONS}grad_reduce_in_fp32", in_fp32)


def _put_precision(job: ParsedJob, precision: Entry) -> None:
    keys, is_aware = job.keys, job.keys.switch(PRECISION_AWARE)
    narrowed = (name for name in (*MOMENTS, "main_grads_dtype") if _dtype(job, name) != "fp32")
    if not is_aware.value and (name := next(narrowed, None)):
        raise refuse(job, name, f"this needs {PRECISION_AWARE}")
    shards_adam = job.draft.get("optimizer.name") == "adamw" and job.draft.get("sharding.stage")
    if is_aware.value and not shards_adam:
        raise refuse(job, PRECISION_AWARE, "this needs Adam and use_distributed_optimizer")
    if (offloads := keys.switch("optimizer_cpu_offload")).value:
        job.put(f"{OPTIONS}optimizer_cpu_offload", offloads)
        job.put(OPTIONS + PRECISION_AWARE, is_aware)
        for name, kind in OFFLOAD.items():
            job.put(OPTIONS + name, keys.switch(name) if kind is bool else keys.number(name))
    # With any other recipe of fp8, Megatron keeps the plain optimizer.
    elif is_aware.value and keys.string("fp8_recipe").value == "delayed":
        job.put(OPTIONS + PRECISION_AWARE, is_aware)
        precision = _with_moments(job, precision)
    job.put("training.precision", precision)
    if keys.is_on("fp8_format"):
        job.put("training.matmul_dtype", keys.string("fp8_format").derive("fp8"))
        if (recipe := keys.string("fp8_recipe")).value != "delayed":
            job.gap(recipe.key, "fp8 products are timed with one scale for each tensor", "same")


def _dtype(job: ParsedJob, name: str) -> str:
    return str(job.keys.choice(("fp32", "bf16", "fp16", "fp8"), name).value)


def _with_moments(job: ParsedJob, precision: Entry) -> Entry:
    """Return the precision with bf16 moments, the one narrow form that is updated in place."""
    if all(_dtype(job, name) == "bf16" for name in MOMENTS):
        dtypes = PRECISIONS[precision.value] | {"moments": "bf16"}
        return job.keys.string(MOMENTS[0]).derive(dtypes)
    for name in MOMENTS:
        if _dtype(job, name) != "fp32":
            reason = "moments that are stored narrow and widened for each update are not modelled"
            job.gap(name, reason, "either")
    return precision


def put_recompute(job: ParsedJob) -> None:
    """Put what is recomputed, after the layout."""
    keys = job.keys
    kind = keys.choice(("none", "selective", "full"), "recompute_granularity")
    method = keys.choice(("uniform", "block"), "recompute_method")
    count = keys.count("recompute_num_layers")
    if (flag := keys.switch("recompute_activations")).value:
        kind = flag.derive("selective")
    if (flag := keys.switch("checkpoint_activations")).value:
        job.note("--checkpoint-activations is read as in early releases; later ones stop at it.")
        kind, method, count = flag.derive("full"), flag.derive("uniform"), flag.derive(1)
    if kind.value == "full" and not (method.value and count.value):
        why = "full recomputation needs recompute_method and recompute_num_layers"
        raise refuse(job, "recompute_granularity", why)
    if kind.value == "selective" and (method.value or count.value):
        name = "recompute_method" if method.value else "recompute_num_layers"
        raise refuse(job, name, "selective recomputation does not take this")
    if (flag := keys.switch("moe_layer_recompute")).value and kind.value != "full":
        kind = flag.derive("selective")
        _doubt_recompute(job, flag.key, ["moe"])
    if kind.value == "selective":
        modules = keys.strings("recompute_modules", default=["core_attn"])
        if others := [name for name in modules.value if name != "core_attn"]:
            _doubt_recompute(job, modules.key, others)
        kind = kind.derive("attention" if "core_attn" in modules.value else "none")
    elif kind.value == "full" and method.value == "block":
        share = count.value * job.degree("pipeline") * job.degree("virtual_stages") / job.blocks
        kind = count.derive("full" if share >= 1 else share)
    elif kind.value == "full" and count.value > 1:
        job.put(f"{OPTIONS}recompute_num_layers", count)
    job.put("training.recompute", kind if kind.value else kind.derive("none"))


def _doubt_recompute(job: ParsedJob, key: str, modules: list[str]) -> None:
    job.gap(
        key,
        f"recomputing {', '.join(modules)} alone is not modelled",
        "less",
        settled_by=["training.recompute"],
        extremes=[{"training.recompute": "full"}],
    )


def _put_kernels(job: ParsedJob) -> None:
    keys = job.keys
    layers = keys.string("transformer_impl")
    if (spec := keys.strings("spec")).value == ["local"]:
        layers = spec.derive("local")
    elif spec.value and not (spec.value[-1] in _HYBRID_SPECS and is_recurrent(job.model.tensors)):
        job.gap(spec.key, f"the layers that {spec.value[-1]} builds are not known", "either")
    if layers.value == "local":
        _put_local_layers(job, layers)
    backend = keys.choice(BACKENDS, "attention_backend")
    job.put("training.attention", backend.derive(BACKENDS[backend.value]))
    switches = {kernel: keys.switch(name) for kernel, name in KERNEL_FLAGS.items()}
    if eager := [kernel for kernel, switch in switches.items() if not switch.value]:
        job.put("training.eager_kernels", switches[eager[0]].derive(eager))


def _put_local_layers(job: ParsedJob, layers: Entry) -> None:
    """Put what Megatron runs without Transformer Engine. Only its legacy models have flash."""
    flash = job.keys.switch("use_flash_attn")
    has_flash = flash.value and job.keys.switch("use_legacy_models").value
    job.put("training.attention", layers.derive("flash2" if has_flash else "unfused"))
    if flash.value and not has_flash:
        job.gap(
            flash.key,
            "Megatron-Core's local layers pass over this flag, but early releases and forks do not",
            "less",
            settled_by=["training.attention"],
            extremes=[{"training.attention": "flash2"}],
        )
    job.put("optimizer.implementation", layers.derive("foreach"))
    job.gap(
        layers.key,
        "the update is PyTorch's, unless Transformer Engine or Apex is installed",
        "less",
        settled_by=["optimizer.implementation"],
        extremes=[{"optimizer.implementation": "fused"}],
    )


def _put_optimizer(job: ParsedJob) -> None:
    keys = job.keys
    name, clip = keys.choice((*_OPTIMIZERS, "lion"), "optimizer"), keys.number("clip_grad")
    if name.value == "lion":
        job.gap(name.key, "Lion is timed as SGD with momentum, which keeps as much", "same")
    job.put("optimizer.name", name.derive(_OPTIMIZERS.get(name.value, "sgd-momentum")))
    job.put_nonempty("optimizer.clip_norm", clip)
    is_sharded = keys.switch("use_distributed_optimizer")
    if name.value == "muon" and keys.switch("overlap_grad_reduce").value:
        raise refuse(job, "overlap_grad_reduce", "muon does not take this; use dist_muon")
    if name.value.endswith("muon"):
        is_sharded = name.derive(name.value == "dist_muon")
    job.put("sharding.stage", is_sharded.derive(1 if is_sharded.value else 0))
    if is_sharded.value and (replicas := keys.count(INSTANCES)).value > 1:
        group, left = divmod(job.data_ranks * job.degree("context"), replicas.value)
        if left:
            raise refuse(job, INSTANCES, "this must divide the data and context ranks")
        job.put("sharding.shard_group", replicas.derive(group))


def _put_options(job: ParsedJob) -> None:
    keys, inactive = job.keys, set[str]()
    if keys.switch("overlap_param_gather").value:
        if not (keys.switch("overlap_grad_reduce").value and job.draft.get("sharding.stage")):
            why = "this needs overlap_grad_reduce and use_distributed_optimizer"
            raise refuse(job, "overlap_param_gather", why)
        if job.draft.get("optimizer.name") == "muon":
            job.gap("overlap_param_gather", "Muon's gather is timed after the update", "same")
            inactive.add("overlap_param_gather")
    if job.degree("virtual_stages") == 1:
        inactive.update(_INTERLEAVING_OPTIONS)
    if job.degree("pipeline") == 1:
        inactive.add("align_grad_reduce")
    for option, (flag, kind) in OPTION_FLAGS.items():
        entry = keys.switch(flag) if kind is bool else keys.get(kind, flag)
        if entry.value == "alltoall_seq":
            entry = entry.derive("alltoall")
        if isinstance(entry.value, list):  # One for each kind of balancing.
            entry = entry.derive(max(entry.value, default=0))
        is_inactive = option in inactive or (option.startswith("moe_") and not job.has_experts)
        if entry.value not in (None, False, "none") and not is_inactive:
            job.put(OPTIONS + option, entry)
    job.put_if(keys.switch("use_tp_pp_dp_mapping"), f"{OPTIONS}order", PIPELINE_FIRST)


def _put_saves(job: ParsedJob) -> None:
    keys = job.keys
    if (form := keys.string("ckpt_format")).value == "torch":
        job.put("checkpoint.mode", form.derive("consolidated"))
    for mode, names in FORMAT_FLAGS.items():
        if all(keys.switch(name).value for name in names):
            job.put("checkpoint.mode", keys.switch(names[0]).derive(mode))
    by_steps = keys.is_known("save_interval") and keys.string("save_strategy").value != "epoch"
    if by_steps and (steps := keys.count("save_interval")).value:
        job.put("checkpoint.interval", steps._replace(value=f"{steps.value} steps"))
    if keys.switch("no_save_optim").value:
        reason = "the job saves only its weights, and zsim the optimizer's state too"
        job.gap("no_save_optim", reason, "less", phases=["save"])
    loads_state = not (keys.switch("finetune").value or keys.switch("no_load_optim").value)
    if loads_state and (stated := keys.find("load")):
        job.draft.put("checkpoint.resume", "host", f"derived from {stated.place}")
    name = "distributed_timeout_minutes"
    if keys.is_known(name) and (minutes := keys.count(name, default=None)).value:
        job.put("checkpoint.timeout", minutes.derive(60 * minutes.value))
