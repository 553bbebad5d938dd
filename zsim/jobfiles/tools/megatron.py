"""This module reads and writes Megatron-LM's flags, which ms-swift's `megatron` also takes."""

import math
import re
from typing import Any

from zsim.frameworks.megatron.options import CUDA_GRAPHS
from zsim.jobfiles.draft import Entry
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import OPTIONS, PlannedSettings
from zsim.jobfiles.tools.megatron_model import put_sizes, size_flags
from zsim.jobfiles.tools.swift import put_tuner
from zsim.jobfiles.tools.tool import Tool

_DEGREES = {
    "tensor": "tensor_model_parallel_size",
    "context": "context_parallel_size",
    "pipeline": "pipeline_model_parallel_size",
    "expert": "expert_model_parallel_size",
}
_CHUNKS = ("num_virtual_stages_per_pipeline_rank", "virtual_pipeline_model_parallel_size")
_LAYERS_PER_CHUNK, _LAYOUT = (
    "num_layers_per_virtual_pipeline_stage",
    "pipeline_model_parallel_layout",
)
_END_STAGE_LAYERS = {
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
}
_ACCOUNT_FOR_ENDS = (
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)
_EXCHANGES = {
    "p2p": "ring",
    "a2a": "all-to-all",
    "all_gather": "all-gather",
    "allgather": "all-gather",
}
_OPTION_FLAGS: dict[str, tuple[str, Any, Any, Any]] = {
    "overlap_grad_reduce": ("overlap_grad_reduce", bool, False, False),
    "overlap_param_gather": ("overlap_param_gather", bool, False, False),
    "bucket_size": ("ddp_bucket_size", int, None, None),
    "pad_buckets_for_high_nccl_busbw": ("ddp_pad_buckets_for_high_nccl_busbw", bool, False, False),
    "make_vocab_size_divisible_by": ("make_vocab_size_divisible_by", int, 128, 128),
    "cross_entropy_loss_fusion": ("cross_entropy_loss_fusion", bool, False, True),
    "align_grad_reduce": ("align_grad_reduce", bool, True, True),
    "align_param_gather": ("align_param_gather", bool, True, True),
    "overlap_p2p_comm": ("overlap_p2p_communication", bool, True, True),
    "microbatch_group_size_per_vp_stage": (
        "microbatch_group_size_per_virtual_pipeline_stage",
        int,
        None,
        None,
    ),
    "moe_token_dispatcher_type": ("moe_token_dispatcher_type", str, "allgather", "alltoall"),
    "moe_router_dtype": ("moe_router_dtype", str, None, "fp32"),
    "moe_aux_loss_coeff": ("moe_aux_loss_coeff", float, 0.0, 0.0),
    "moe_expert_capacity_factor": ("moe_expert_capacity_factor", float, None, None),
    "moe_pad_expert_input_to_capacity": ("moe_pad_expert_input_to_capacity", bool, False, False),
}
"""Each option of the framework has a flag, a type, and Megatron-LM's and ms-swift's default."""
_OFFLOAD: dict[str, tuple[Any, Any]] = {
    "optimizer_offload_fraction": (float, 1.0),
    "use_precision_aware_optimizer": (bool, False),
    "overlap_cpu_optimizer_d2h_h2d": (bool, False),
    "pin_cpu_grads": (bool, True),
}
"""These flags go with `optimizer_cpu_offload`, and each has a type and a default."""
_INSTANCES = "num_distributed_optimizer_instances"
_NOT_IN_SWIFT = ("bucket_size", "pad_buckets_for_high_nccl_busbw", "make_vocab_size_divisible_by")
_PIPELINE_FIRST = "tp-cp-ep-pp-dp"
_INTERLEAVING_OPTIONS = (
    "align_param_gather",
    "overlap_p2p_comm",
    "microbatch_group_size_per_vp_stage",
)
_OPTIMIZERS = {"adam": "adamw", "sgd": "sgd-momentum", "muon": "muon", "dist_muon": "muon"}
_MOST_CHUNKS = 4096
_UNMODELLED = {
    **dict.fromkeys(
        ("use_torch_fsdp2", "use_megatron_fsdp", "use_custom_fsdp"), "FSDP under Megatron"
    ),
    **dict.fromkeys(("fp8_param_gather", "fp4_format"), "8-bit or 4-bit parameters"),
    **dict.fromkeys(
        ("moe_shared_expert_overlap", "overlap_moe_expert_parallel_comm"),
        "overlapping the experts' traffic",
    ),
    **dict.fromkeys(
        ("cpu_offloading_num_layers", "fine_grained_activation_offloading"), "offloaded activations"
    ),
    "moe_layer_recompute": "recomputing only the experts",
    "mtp_num_layers": "multi-token prediction",
    "rampup_batch_size": "a growing batch",
    "distribute_saved_activations": "saved inputs split over the tensor group",
    "delay_wgrad_compute": "delayed weight gradients",
    **CUDA_GRAPHS,
    "window_size": "windowed attention in a model given by sizes",
}


def _is_swift(job: ParsedJob) -> bool:
    """Return whether the job runs ms-swift's `megatron` command."""
    return job.program[:1] == ["megatron"]


def read(job: ParsedJob) -> None:
    """Fill in the draft scenario from the flags, with the defaults of the tool in use."""
    keys, swift = job.keys, _is_swift(job)
    keys.tool = "ms-swift" if swift else "Megatron-LM"
    job.put_cluster(job.put_model("model") if swift else put_sizes(job))
    if swift:
        put_tuner(job, "full")
    job.draft.choose_framework("megatron", f"derived from the command {' '.join(job.program)}")
    _put_mesh(job)
    lengths = ("packing_length", "max_length", "seq_length", "encoder_seq_length")
    job.put_length(keys.count(*lengths), "--max_length" if swift else "--seq-length")
    batch = keys.count("micro_batch_size", default=1)
    total = keys.count("global_batch_size", default=16 if swift else batch.value * job.data_ranks)
    job.put("training.micro_batch", batch.derive(2 * batch.value) if job.has_pairs else batch)
    job.put("training.accumulation", job.accumulation_for(total, batch.value, "global_batch_size"))
    _put_precision(job)
    _put_recompute(job)
    _put_optimizer(job)
    _put_options(job)
    _put_offload(job)
    if (backend := keys.string("attention_backend")).value in ("unfused", "local", "fused"):
        attention = "cudnn" if backend.value == "fused" else "unfused"
        job.put("training.attention", backend.derive(attention))
    job.put_if(keys.switch("async_save"), "checkpoint.mode", "async")
    if (form := keys.string("ckpt_format")).value == "torch":
        job.put("checkpoint.mode", form.derive("consolidated"))
    if (minutes := keys.count("distributed_timeout_minutes")).value:
        job.put("checkpoint.timeout", minutes.derive(60 * minutes.value))
    job.warn_unmodelled(_UNMODELLED)


def _put_mesh(job: ParsedJob) -> None:
    keys = job.keys
    for axis, name in _DEGREES.items():
        job.put(f"parallel.{axis}", keys.count(name, default=1))
    tensor, sequence = job.degree("tensor"), keys.switch("sequence_parallel")
    if tensor == 1 and sequence.value:
        sequence = Entry(False, "derived: Megatron turns it off where tensor is 1")
    job.put("parallel.sequence", sequence)
    if tensor > 1:
        job.put("parallel.tensor_overlap", keys.switch("tp_comm_overlap"))
    if job.degree("context") > 1:
        exchange = keys.strings("cp_comm_type", default=["p2p"])
        if len({*exchange.value}) > 1 or exchange.value[0] not in _EXCHANGES:
            job.warn_unmodelled({"cp_comm_type": "a mix of exchanges"})
        job.put("parallel.context_exchange", exchange.derive(_EXCHANGES.get(exchange.value[0])))
    if job.has_experts:
        default = 1 if _is_swift(job) else tensor
        job.put(
            "parallel.expert_tensor", keys.count("expert_tensor_parallel_size", default=default)
        )
    if job.degree("pipeline") > 1:
        job.draft.put("parallel.schedule", "1f1b", "derived: Megatron has no other")
        _put_chunks(job)


def _put_chunks(job: ParsedJob) -> None:
    keys, ranks = job.keys, job.degree("pipeline")
    if stated := keys.find(_LAYOUT):
        layout = keys.string(_LAYOUT)
        layers = _layout_blocks(layout.value)
        if not layers or len(layers) % ranks:
            raise stated.error(f"must give the {ranks} pipeline ranks equally many stages")
        job.put("parallel.virtual_stages", layout.derive(len(layers) // ranks))
        job.put("parallel.layers", layout.derive(layers))
        return
    counted = [name for name in _ACCOUNT_FOR_ENDS if keys.switch(name).value]
    if stated := keys.find(_LAYERS_PER_CHUNK):
        each, blocks = keys.count(_LAYERS_PER_CHUNK), job.blocks + len(counted)
        if blocks % (ranks * each.value):
            raise stated.error(
                f"{ranks} pipeline ranks cannot cut {blocks} layers into chunks of {each.value}"
            )
        job.put("parallel.virtual_stages", each.derive(blocks // (ranks * each.value)))
    job.put("parallel.virtual_stages", keys.count(*_CHUNKS, default=1))
    for name in counted:
        job.put(f"sharding.options.{name}", keys.switch(name))
    for option, name in _END_STAGE_LAYERS.items():
        job.put(f"sharding.options.{option}", keys.count(name))


def _layout_blocks(layout: str) -> list[int]:
    """Return the blocks per stage of a layout such as `Et*3|(tt|)*29,m|L`."""
    for pattern in (r"\(([^()]*)\)\*(\d{1,3})", r"(.)\*(\d{1,3})"):
        layout = re.sub(
            pattern, lambda found: found[1] * int(found[2]), layout[: 100 * _MOST_CHUNKS]
        )
    return [stage.count("t") for stage in layout.split("|")][:_MOST_CHUNKS]


def _put_precision(job: ParsedJob) -> None:
    keys, swift = job.keys, _is_swift(job)
    fp16, bf16 = keys.switch("fp16"), keys.switch("bf16", default=swift)
    if (dtype := keys.string("torch_dtype")).value == "float16":
        fp16 = dtype.derive(True)
    precision = bf16.derive("bf16-master" if bf16.value else "fp32")
    if fp16.value:
        precision = fp16.derive("fp16-master")
    job.put("training.precision", precision)
    in_fp32 = keys.switch("accumulate_allreduce_grads_in_fp32")
    in_bf16 = keys.switch("grad_reduce_in_bf16")
    if (main := keys.string("main_grads_dtype")).value == "bf16":
        in_bf16 = main.derive(True)
    if precision.value == "bf16-master" and not in_fp32.value:
        origin = "derived: with bf16 the script accumulates in fp32; Megatron-Core alone does not"
        in_fp32 = in_bf16.derive(False) if in_bf16.value else Entry(True, origin)
    if precision.value != "fp32":
        job.put("sharding.options.grad_reduce_in_fp32", in_fp32)
    if keys.is_on("fp8_format"):
        job.put("training.matmul_dtype", keys.string("fp8_format").derive("fp8"))


def _put_recompute(job: ParsedJob) -> None:
    keys = job.keys
    default = "selective" if _is_swift(job) else "none"
    kind = keys.choice(("none", "selective", "full"), "recompute_granularity", default=default)
    old_flags = {"checkpoint_activations": "full", "recompute_activations": "selective"}
    for name, meaning in old_flags.items():
        if (flag := keys.switch(name)).value:
            kind = flag.derive(meaning)
    count = keys.count("recompute_num_layers", default=1)
    if kind.value == "selective":
        modules = keys.strings("recompute_modules", default=["core_attn"]).value
        if others := [name for name in modules if name != "core_attn"]:
            job.warn(f"zsim does not model recomputing {', '.join(others)} alone.")
        kind = kind.derive("attention" if "core_attn" in modules else "none")
    elif kind.value == "full" and keys.string("recompute_method").value == "block":
        share = count.value * job.degree("pipeline") * job.degree("virtual_stages") / job.blocks
        kind = count.derive("full" if share >= 1 else share)
    elif kind.value == "full" and count.value > 1:
        job.put("sharding.options.recompute_num_layers", count)
    job.put("training.recompute", kind)


def _put_optimizer(job: ParsedJob) -> None:
    keys = job.keys
    name = keys.choice(_OPTIMIZERS, "optimizer", default="adam")
    clip = keys.number("clip_grad", default=1.0)
    job.put("optimizer.name", name.derive(_OPTIMIZERS[name.value]))
    job.put("optimizer.clip_norm", clip._replace(value=clip.value or None))
    is_sharded = keys.switch("use_distributed_optimizer", default=_is_swift(job))
    if _OPTIMIZERS[name.value] == "muon":
        is_sharded = name.derive(name.value == "dist_muon")
    job.put("sharding.stage", is_sharded.derive(1 if is_sharded.value else 0))
    if is_sharded.value and (replicas := keys.count(_INSTANCES, default=1)).value > 1:
        group = job.data_ranks * job.degree("context") // replicas.value
        job.put("sharding.shard_group", replicas.derive(group))


def _put_offload(job: ParsedJob) -> None:
    keys = job.keys
    if not (offloads := keys.switch("optimizer_cpu_offload")).value:
        job.warn_unmodelled({"use_precision_aware_optimizer": "narrower optimizer state"})
        return
    job.put("sharding.options.optimizer_cpu_offload", offloads)
    for name, (kind, default) in _OFFLOAD.items():
        read = keys.switch if kind is bool else keys.number
        job.put(f"sharding.options.{name}", read(name, default=default))


def _put_options(job: ParsedJob) -> None:
    keys = job.keys
    for option, (flag, kind, in_megatron, in_swift) in _OPTION_FLAGS.items():
        is_inactive = (
            (option in _INTERLEAVING_OPTIONS and job.degree("virtual_stages") == 1)
            or (option == "align_grad_reduce" and job.degree("pipeline") == 1)
            or (option.startswith("moe_") and not job.has_experts)
        )
        default = in_swift if _is_swift(job) else in_megatron
        if kind is bool:
            entry = keys.switch(flag, option, default=default)
        else:
            entry = keys.get(kind, flag, option, default=default)
        if entry.value == "alltoall_seq":
            entry = entry.derive("alltoall")
        if entry.value not in (None, False, "none") and not is_inactive:
            job.put(f"sharding.options.{option}", entry)
    job.put_if(keys.switch("use_tp_pp_dp_mapping"), "sharding.options.order", _PIPELINE_FIRST)


class _MegatronFlags:
    """This writes a switch bare or with `--no-` for Megatron-LM, and with a value for ms-swift."""

    def __init__(self, job: ParsedJob) -> None:
        self.keys, self.is_swift = job.keys, _is_swift(job)

    def set(self, value: Any, *names: str, default: Any = None) -> None:
        """Set a flag, but write its default only over a flag that is already there."""
        unset = bool(default) if isinstance(value, bool) else default
        if isinstance(value, bool) and not self.is_swift:
            if default and not value:
                self.keys.set(True, f"no_{names[0]}")
            else:
                self.keys.set(True if value and not default else None, *names)
        elif value != unset or self.keys.has(*names):
            self.keys.set(value, *names)


def write(job: ParsedJob, plan: PlannedSettings) -> None:
    """Set the keys that the plan changes."""
    flags = _MegatronFlags(job)
    job.keys.document.has_dashes = not flags.is_swift
    if not plan.original:
        for name, value in size_flags(plan).items():
            flags.set(value, name)
    if plan.changes("training.sequence_length"):
        name = "max_length" if flags.is_swift else "seq_length"
        flags.set(plan["training.sequence_length"], name)
    if plan.changes("training.micro_batch", "training.accumulation", "parallel.", "cluster.ranks"):
        per_sample = 2 if job.has_pairs else 1
        flags.set(max(1, plan["training.micro_batch"] // per_sample), "micro_batch_size")
        flags.set(plan.job.global_batch // per_sample, "global_batch_size")
    if plan.changes("parallel."):
        _write_mesh(flags, plan)
    if plan.changes("training.recompute", "parallel.layers"):
        _write_recompute(flags, plan)
    _write_numerics(flags, plan)
    _write_options(flags, plan)


def _write_mesh(flags: _MegatronFlags, plan: PlannedSettings) -> None:
    for axis, name in _DEGREES.items():
        flags.set(plan[f"parallel.{axis}"], name, default=1)
    if plan["parallel.tensor"] > 1:
        flags.set(plan["parallel.sequence"], "sequence_parallel")
    flags.set(bool(plan["parallel.tensor_overlap"]), "tp_comm_overlap")
    if exchange := plan["parallel.context_exchange"]:
        spellings = {own: theirs for theirs, own in _EXCHANGES.items()}
        flags.set(spellings[exchange], "cp_comm_type", default="p2p")
    default = 1 if flags.is_swift else plan["parallel.tensor"]
    flags.set(
        plan["parallel.expert_tensor"] or default, "expert_tensor_parallel_size", default=default
    )
    if plan.changes("parallel.layers", "parallel.virtual_stages"):
        _write_chunks(flags, plan)


def _write_chunks(flags: _MegatronFlags, plan: PlannedSettings) -> None:
    layers, chunks = plan["parallel.layers"] or (plan.blocks,), plan["parallel.virtual_stages"] or 1
    each = max(layers)
    is_even = len({*layers}) == 1
    counts_ends = len(layers) > 2 and layers == (each - 1, *[each] * (len(layers) - 2), each - 1)
    for name in _END_STAGE_LAYERS.values():
        flags.set(None, name)
    for name in _ACCOUNT_FOR_ENDS:
        flags.set(counts_ends, name)
    is_plain = is_even or counts_ends
    layout = "E" + "|".join("t" * count for count in layers) + "L"
    flags.set(None if is_plain else layout, _LAYOUT)
    interleaves, by_layers = is_plain and chunks > 1, flags.keys.has(_LAYERS_PER_CHUNK)
    flags.set(each if interleaves and by_layers else None, _LAYERS_PER_CHUNK)
    names = _CHUNKS[::-1] if flags.is_swift else _CHUNKS
    flags.set(chunks if interleaves and not by_layers else None, *names)


def _write_recompute(flags: _MegatronFlags, plan: PlannedSettings) -> None:
    """Write the recomputation, rounded up to what Megatron can do so that the job still fits."""
    recompute = plan["training.recompute"]
    if not isinstance(recompute, float) and not plan.changes("training.recompute"):
        return
    for name in ("recompute_activations", "checkpoint_activations", "recompute_modules"):
        flags.set(None, name)
    kinds = {"none": "none" if flags.is_swift else None, "attention": "selective"}
    flags.set(kinds.get(recompute, "full"), "recompute_granularity")
    if recompute in kinds:
        method, count = None, None
    elif isinstance(recompute, float):
        chunks = len(plan["parallel.layers"] or [0])
        method, count = "block", math.ceil(round(recompute * plan.blocks / chunks, 6))
    else:
        method, count = plan.job.options.recompute_method, plan.job.options.recompute_num_layers
    flags.set(method, "recompute_method")
    flags.set(count, "recompute_num_layers")


def _write_numerics(flags: _MegatronFlags, plan: PlannedSettings) -> None:
    precision = plan.job.workload.precision
    if plan.changes("training.precision"):
        flags.set(precision.compute == "bf16", "bf16", default=flags.is_swift)
        flags.set(precision.compute == "fp16", "fp16")
        in_fp32 = precision.gradient == "fp32"
        if not flags.is_swift:
            flags.set(precision.parameter == "bf16" and not in_fp32, "grad_reduce_in_bf16")
        flags.set(precision.parameter == "fp16" and in_fp32, "accumulate_allreduce_grads_in_fp32")
    if plan.changes("training.matmul_dtype"):
        flags.set("hybrid" if plan["training.matmul_dtype"] == "fp8" else None, "fp8_format")
    if plan.changes("training.attention"):
        backends = {"cudnn": "fused", "unfused": "unfused"}
        flags.set(backends.get(plan["training.attention"], "flash"), "attention_backend")
    is_muon, is_sharded = plan["optimizer.name"] == "muon", plan["sharding.stage"] == 1
    if plan.changes("optimizer.name", "sharding.stage"):
        names = {"sgd-momentum": "sgd", "muon": "dist_muon" if is_sharded else "muon"}
        flags.set(names.get(plan["optimizer.name"], "adam"), "optimizer", default="adam")
        flags.set(is_sharded and not is_muon, "use_distributed_optimizer", default=flags.is_swift)
    if plan.changes("optimizer.clip_norm"):
        flags.set(plan["optimizer.clip_norm"] or 0, "clip_grad")


def _write_options(flags: _MegatronFlags, plan: PlannedSettings) -> None:
    for option, (flag, _, in_megatron, in_swift) in _OPTION_FLAGS.items():
        if OPTIONS + option in plan.values and plan.changes(OPTIONS + option):
            if flags.is_swift and option in _NOT_IN_SWIFT:
                continue
            names = (option, flag) if flags.is_swift else (flag, option)
            flags.set(
                plan.option(option), *names, default=in_swift if flags.is_swift else in_megatron
            )
    _write_offload(flags, plan)
    if plan.changes("checkpoint.mode"):
        flags.set(plan["checkpoint.mode"] == "async", "async_save")
    if flags.is_swift:
        return
    if plan.changes("checkpoint.mode"):
        flags.set("torch" if plan["checkpoint.mode"] == "consolidated" else None, "ckpt_format")
    shard_ranks = plan.data_ranks * plan["parallel.context"]
    replicas = shard_ranks // (plan["sharding.shard_group"] or shard_ranks)
    flags.set(replicas, _INSTANCES, default=1)
    flags.set(plan.option("order") == _PIPELINE_FIRST, "use_tp_pp_dp_mapping")


def _write_offload(flags: _MegatronFlags, plan: PlannedSettings) -> None:
    options = plan.job.options
    if not plan.changes(*(OPTIONS + name for name in ("optimizer_cpu_offload", *_OFFLOAD))):
        return
    flags.set(options.optimizer_cpu_offload, "optimizer_cpu_offload")
    for name, (_, default) in _OFFLOAD.items() if options.optimizer_cpu_offload else ():
        flags.set(getattr(options, name), name, default=default)


def detect(job: ParsedJob) -> bool:
    """Return whether a script starts the job with Megatron-LM's flags and none of Trainer's."""
    own = job.keys.has("micro_batch_size", "num_layers", "tensor_model_parallel_size")
    trainers = ("model_name_or_path", "per_device_train_batch_size", "gradient_accumulation_steps")
    return job.program[:1] == ["megatron"] or bool(
        job.program and own and not job.keys.has(*trainers)
    )


TOOL = Tool(
    name="Megatron-LM",
    detect=detect,
    read=read,
    write=write,
    frameworks=("megatron",),
    degrees=(*_DEGREES, "expert_tensor"),
    recomputations=("none", "attention", 0.25, 0.5, "full"),
    recomputes_by_chunk=True,
    losses=("in-place",),
    fine_tunes=False,
    blank=(
        "pretrain.sh",
        "export CUDA_DEVICE_MAX_CONNECTIONS=1\n\n"
        "torchrun --nnodes 1 --nproc_per_node 1 pretrain_gpt.py\n",
    ),
)
