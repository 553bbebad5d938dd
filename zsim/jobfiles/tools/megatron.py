"""Megatron-LM's flags, and ms-swift's `megatron` command, which has them with other defaults."""

import re
from typing import Any

from zsim.frameworks.megatron.options import CUDA_GRAPHS
from zsim.jobfiles.draft import Entry
from zsim.jobfiles.reading import Reading
from zsim.jobfiles.tools.megatron_model import put_sizes
from zsim.jobfiles.tools.swift import put_tuner

DEGREES = {
    "tensor": "tensor_model_parallel_size",
    "context": "context_parallel_size",
    "pipeline": "pipeline_model_parallel_size",
    "expert": "expert_model_parallel_size",
}
CHUNKS = ("num_virtual_stages_per_pipeline_rank", "virtual_pipeline_model_parallel_size")
LAYERS_PER_CHUNK, LAYOUT = "num_layers_per_virtual_pipeline_stage", "pipeline_model_parallel_layout"
ENDS = {
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
}
COUNTED_ENDS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
EXCHANGES = {
    "p2p": "ring",
    "a2a": "all-to-all",
    "all_gather": "all-gather",
    "allgather": "all-gather",
}
OPTIONS: dict[str, tuple[str, Any, Any, Any]] = {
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
"""By the framework's option: the flag, its type, and Megatron-LM's and swift's default."""
OFFLOAD: dict[str, tuple[Any, Any]] = {
    "optimizer_offload_fraction": (float, 1.0),
    "use_precision_aware_optimizer": (bool, False),
    "overlap_cpu_optimizer_d2h_h2d": (bool, False),
    "pin_cpu_grads": (bool, True),
}
"""The flags that go with `optimizer_cpu_offload`, each with its type and its default."""
PIPELINE_FIRST = "tp-cp-ep-pp-dp"
_OF_INTERLEAVING = ("align_param_gather", "overlap_p2p_comm", "microbatch_group_size_per_vp_stage")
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


def is_swift(job: Reading) -> bool:
    return job.program[:1] == ["megatron"]


def read(job: Reading) -> None:
    keys, swift = job.keys, is_swift(job)
    keys.tool = "ms-swift" if swift else "Megatron-LM"
    job.settle(job.put_model("model") if swift else put_sizes(job))
    if swift:
        put_tuner(job, "full")
    job.draft.choose_framework("megatron", f"derived from the command {' '.join(job.program)}")
    _put_mesh(job)
    lengths = ("packing_length", "max_length", "seq_length", "encoder_seq_length")
    job.put_length(keys.count(*lengths), "--max_length" if swift else "--seq-length")
    batch = keys.count("micro_batch_size", default=1)
    total = keys.count("global_batch_size", default=16 if swift else batch.value * job.data_ranks)
    job.put("training.micro_batch", batch.gives(2 * batch.value) if job.has_pairs else batch)
    job.put("training.accumulation", job.accumulation_for(total, batch.value, "global_batch_size"))
    _put_precision(job)
    _put_recompute(job)
    _put_optimizer(job)
    _put_options(job)
    _put_offload(job)
    if (backend := keys.word("attention_backend")).value in ("unfused", "local", "fused"):
        job.put(
            "training.attention", backend.gives("cudnn" if backend.value == "fused" else "unfused")
        )
    if (saves := keys.switch("async_save")).value:
        job.put("checkpoint.mode", saves.gives("async"))
    if (form := keys.word("ckpt_format")).value == "torch":
        job.put("checkpoint.mode", form.gives("consolidated"))
    if (minutes := keys.count("distributed_timeout_minutes")).value:
        job.put("checkpoint.timeout", minutes.gives(60 * minutes.value))
    job.warn_of(_UNMODELLED)


def _put_mesh(job: Reading) -> None:
    keys = job.keys
    for axis, name in DEGREES.items():
        job.put(f"parallel.{axis}", keys.count(name, default=1))
    tensor, sequence = job.degree("tensor"), keys.switch("sequence_parallel")
    if tensor == 1 and sequence.value:
        sequence = Entry(False, "derived: Megatron turns it off where tensor is 1")
    job.put("parallel.sequence", sequence)
    if tensor > 1:
        job.put("parallel.tensor_overlap", keys.switch("tp_comm_overlap"))
    if job.degree("context") > 1:
        exchange = keys.words("cp_comm_type", default=["p2p"])
        if len({*exchange.value}) > 1 or exchange.value[0] not in EXCHANGES:
            job.warn_of({"cp_comm_type": "a mix of exchanges"})
        job.put("parallel.context_exchange", exchange.gives(EXCHANGES.get(exchange.value[0])))
    if job.has_experts:
        usual = 1 if is_swift(job) else tensor
        job.put("parallel.expert_tensor", keys.count("expert_tensor_parallel_size", default=usual))
    if job.degree("pipeline") > 1:
        job.draft.put("parallel.schedule", "1f1b", "derived: Megatron has no other")
        _put_chunks(job)


def _put_chunks(job: Reading) -> None:
    keys, ranks = job.keys, job.degree("pipeline")
    if stated := keys.find(LAYOUT):
        layout = keys.word(LAYOUT)
        layers = _layout_blocks(layout.value)
        if not layers or len(layers) % ranks:
            raise stated.error(f"must give the {ranks} pipeline ranks equally many stages")
        job.put("parallel.virtual_stages", layout.gives(len(layers) // ranks))
        job.put("parallel.layers", layout.gives(layers))
        return
    counted = [name for name in COUNTED_ENDS if keys.switch(name).value]
    if stated := keys.find(LAYERS_PER_CHUNK):
        each, blocks = keys.count(LAYERS_PER_CHUNK), job.blocks + len(counted)
        if blocks % (ranks * each.value):
            raise stated.error(
                f"{ranks} pipeline ranks cannot cut {blocks} layers into chunks of {each.value}"
            )
        job.put("parallel.virtual_stages", each.gives(blocks // (ranks * each.value)))
    job.put("parallel.virtual_stages", keys.count(*CHUNKS, default=1))
    for name in counted:
        job.put(f"sharding.options.{name}", keys.switch(name))
    for option, name in ENDS.items():
        job.put(f"sharding.options.{option}", keys.count(name))


def _layout_blocks(layout: str) -> list[int]:
    """Blocks per stage of a layout such as `Et*3|(tt|)*29,m|L`."""
    for pattern in (r"\(([^()]*)\)\*(\d{1,3})", r"(.)\*(\d{1,3})"):
        layout = re.sub(
            pattern, lambda found: found[1] * int(found[2]), layout[: 100 * _MOST_CHUNKS]
        )
    return [stage.count("t") for stage in layout.split("|")][:_MOST_CHUNKS]


def _put_precision(job: Reading) -> None:
    keys, swift = job.keys, is_swift(job)
    fp16, bf16 = keys.switch("fp16"), keys.switch("bf16", default=swift)
    if (dtype := keys.word("torch_dtype")).value == "float16":
        fp16 = dtype.gives(True)
    half = (
        fp16.gives("fp16-master")
        if fp16.value
        else bf16.gives("bf16-master" if bf16.value else "fp32")
    )
    job.put("training.precision", half)
    wide, narrow = (
        keys.switch("accumulate_allreduce_grads_in_fp32"),
        keys.switch("grad_reduce_in_bf16"),
    )
    if (main := keys.word("main_grads_dtype")).value == "bf16":
        narrow = main.gives(True)
    if half.value == "bf16-master" and not wide.value:
        origin = "derived: with bf16 the script accumulates in fp32; Megatron-Core alone does not"
        wide = narrow.gives(False) if narrow.value else Entry(True, origin)
    if half.value != "fp32":
        job.put("sharding.options.grad_reduce_in_fp32", wide)
    if keys.is_on("fp8_format"):
        job.put("training.matmul_dtype", keys.word("fp8_format").gives("fp8"))


def _put_recompute(job: Reading) -> None:
    keys = job.keys
    usual = "selective" if is_swift(job) else "none"
    kind = keys.choice(("none", "selective", "full"), "recompute_granularity", default=usual)
    for name, meaning in (
        ("checkpoint_activations", "full"),
        ("recompute_activations", "selective"),
    ):
        if (flag := keys.switch(name)).value:
            kind = flag.gives(meaning)
    count = keys.count("recompute_num_layers", default=1)
    if kind.value == "selective":
        modules = keys.words("recompute_modules", default=["core_attn"]).value
        if others := [name for name in modules if name != "core_attn"]:
            job.draft.warnings.append(f"zsim does not model recomputing {', '.join(others)} alone.")
        kind = kind.gives("attention" if "core_attn" in modules else "none")
    elif kind.value == "full" and keys.word("recompute_method").value == "block":
        share = count.value * job.degree("pipeline") * job.degree("virtual_stages") / job.blocks
        kind = count.gives("full" if share >= 1 else share)
    elif kind.value == "full" and count.value > 1:
        job.put("sharding.options.recompute_num_layers", count)
    job.put("training.recompute", kind)


def _put_optimizer(job: Reading) -> None:
    keys = job.keys
    name, clip = (
        keys.choice(_OPTIMIZERS, "optimizer", default="adam"),
        keys.number("clip_grad", default=1.0),
    )
    job.put("optimizer.name", name.gives(_OPTIMIZERS[name.value]))
    job.put("optimizer.clip_norm", clip._replace(value=clip.value or None))
    is_sharded = keys.switch("use_distributed_optimizer", default=is_swift(job))
    if _OPTIMIZERS[name.value] == "muon":
        is_sharded = name.gives(name.value == "dist_muon")
    job.put("sharding.stage", is_sharded.gives(1 if is_sharded.value else 0))
    if (
        is_sharded.value
        and (copies := keys.count("num_distributed_optimizer_instances", default=1)).value > 1
    ):
        job.put(
            "sharding.shard_group",
            copies.gives(job.data_ranks * job.degree("context") // copies.value),
        )


def _put_offload(job: Reading) -> None:
    keys = job.keys
    if not (offloads := keys.switch("optimizer_cpu_offload")).value:
        job.warn_of({"use_precision_aware_optimizer": "narrower optimizer state"})
        return
    job.put("sharding.options.optimizer_cpu_offload", offloads)
    for name, (kind, default) in OFFLOAD.items():
        read = keys.switch if kind is bool else keys.number
        job.put(f"sharding.options.{name}", read(name, default=default))


def _put_options(job: Reading) -> None:
    keys = job.keys
    for option, (flag, kind, usual, swifts) in OPTIONS.items():
        is_idle = (
            (option in _OF_INTERLEAVING and job.degree("virtual_stages") == 1)
            or (option == "align_grad_reduce" and job.degree("pipeline") == 1)
            or (option.startswith("moe_") and not job.has_experts)
        )
        default = swifts if is_swift(job) else usual
        if kind is bool:
            entry = keys.switch(flag, option, default=default)
        else:
            entry = keys.get(kind, flag, option, default=default)
        if entry.value == "alltoall_seq":
            entry = entry.gives("alltoall")
        if entry.value not in (None, False, "none") and not is_idle:
            job.put(f"sharding.options.{option}", entry)
    if (order := keys.switch("use_tp_pp_dp_mapping")).value:
        job.put("sharding.options.order", order.gives(PIPELINE_FIRST))
