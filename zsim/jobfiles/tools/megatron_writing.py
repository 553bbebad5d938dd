"""A plan in Megatron-LM's or ms-swift's flags."""

import math
from typing import Any

from zsim.jobfiles.launch.plan import OPTIONS, Plan
from zsim.jobfiles.reading import Reading
from zsim.jobfiles.tools import megatron
from zsim.jobfiles.tools.megatron_model import size_flags
from zsim.jobfiles.tools.tool import Tool


class _Flags:
    """Megatron-LM's switches are bare, with `--no-` forms; swift's take `true` or `false`."""

    def __init__(self, job: Reading) -> None:
        self.keys, self.is_swift = job.keys, megatron.is_swift(job)

    def set(self, value: Any, *names: str, default: Any = None) -> None:
        """The default is written only over a flag that is there."""
        if isinstance(value, bool) and not self.is_swift:
            if default and not value:
                self.keys.set(True, f"no_{names[0]}")
            else:
                self.keys.set(True if value and not default else None, *names)
        elif value != (default or (False if isinstance(value, bool) else default)) or self.keys.has(
            *names
        ):
            self.keys.set(value, *names)


def write(job: Reading, plan: Plan) -> None:
    flags = _Flags(job)
    job.keys.home.has_dashes = not flags.is_swift
    if not plan.before:
        for name, value in size_flags(plan).items():
            flags.set(value, name)
    if plan.changes("training.sequence_length"):
        flags.set(
            plan["training.sequence_length"], "max_length" if flags.is_swift else "seq_length"
        )
    batch = (
        max(1, plan["training.micro_batch"] // 2) if job.has_pairs else plan["training.micro_batch"]
    )
    if plan.changes("training.micro_batch", "training.accumulation", "parallel.", "cluster.ranks"):
        flags.set(batch, "micro_batch_size")
        total = plan.job.global_batch
        flags.set(total // 2 if job.has_pairs else total, "global_batch_size")
    if plan.changes("parallel."):
        _write_mesh(flags, plan)
    if plan.changes("training.recompute", "parallel.layers"):
        _write_recompute(flags, plan)
    _write_numbers(flags, plan)
    _write_options(flags, plan)


def _write_mesh(flags: _Flags, plan: Plan) -> None:
    for axis, name in megatron.DEGREES.items():
        flags.set(plan[f"parallel.{axis}"], name, default=1)
    if plan["parallel.tensor"] > 1:
        flags.set(plan["parallel.sequence"], "sequence_parallel")
    flags.set(bool(plan["parallel.tensor_overlap"]), "tp_comm_overlap")
    if exchange := plan["parallel.context_exchange"]:
        spellings = {own: theirs for theirs, own in megatron.EXCHANGES.items()}
        flags.set(spellings[exchange], "cp_comm_type", default="p2p")
    usual = 1 if flags.is_swift else plan["parallel.tensor"]
    flags.set(plan["parallel.expert_tensor"] or usual, "expert_tensor_parallel_size", default=usual)
    if plan.changes("parallel.layers", "parallel.virtual_stages"):
        _write_chunks(flags, plan)


def _write_chunks(flags: _Flags, plan: Plan) -> None:
    layers, chunks = plan["parallel.layers"] or (plan.blocks,), plan["parallel.virtual_stages"] or 1
    each = max(layers)
    is_even = len({*layers}) == 1
    counts_ends = len(layers) > 2 and layers == (each - 1, *[each] * (len(layers) - 2), each - 1)
    for name in megatron.ENDS.values():
        flags.set(None, name)
    for name in megatron.COUNTED_ENDS:
        flags.set(counts_ends, name)
    is_plain = is_even or counts_ends
    layout = "E" + "|".join("t" * count for count in layers) + "L"
    flags.set(None if is_plain else layout, megatron.LAYOUT)
    interleaves, by_layers = is_plain and chunks > 1, flags.keys.has(megatron.LAYERS_PER_CHUNK)
    flags.set(each if interleaves and by_layers else None, megatron.LAYERS_PER_CHUNK)
    names = megatron.CHUNKS[::-1] if flags.is_swift else megatron.CHUNKS
    flags.set(chunks if interleaves and not by_layers else None, *names)


def _write_recompute(flags: _Flags, plan: Plan) -> None:
    """What Megatron cannot do is rounded up, so that the job still fits."""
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


def _write_numbers(flags: _Flags, plan: Plan) -> None:
    precision = plan.job.workload.precision
    if plan.changes("training.precision"):
        flags.set(precision.compute == "bf16", "bf16", default=flags.is_swift)
        flags.set(precision.compute == "fp16", "fp16")
        is_wide = precision.gradient == "fp32"
        if not flags.is_swift:
            flags.set(precision.parameter == "bf16" and not is_wide, "grad_reduce_in_bf16")
        flags.set(precision.parameter == "fp16" and is_wide, "accumulate_allreduce_grads_in_fp32")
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


def _write_options(flags: _Flags, plan: Plan) -> None:
    for option, (flag, _, usual, swifts) in megatron.OPTIONS.items():
        if OPTIONS + option in plan.values and plan.changes(OPTIONS + option):
            if flags.is_swift and option in _NOT_IN_SWIFT:
                continue
            names = (option, flag) if flags.is_swift else (flag, option)
            flags.set(plan.option(option), *names, default=swifts if flags.is_swift else usual)
    _write_offload(flags, plan)
    if plan.changes("checkpoint.mode"):
        flags.set(plan["checkpoint.mode"] == "async", "async_save")
    if flags.is_swift:
        return
    if plan.changes("checkpoint.mode"):
        flags.set("torch" if plan["checkpoint.mode"] == "consolidated" else None, "ckpt_format")
    sharers = plan.data_ranks * plan["parallel.context"]
    copies = sharers // (plan["sharding.shard_group"] or sharers)
    flags.set(copies, "num_distributed_optimizer_instances", default=1)
    flags.set(plan.option("order") == megatron.PIPELINE_FIRST, "use_tp_pp_dp_mapping")


def _write_offload(flags: _Flags, plan: Plan) -> None:
    options = plan.job.options
    if not plan.changes(*(OPTIONS + name for name in ("optimizer_cpu_offload", *megatron.OFFLOAD))):
        return
    flags.set(options.optimizer_cpu_offload, "optimizer_cpu_offload")
    for name, (_, default) in megatron.OFFLOAD.items() if options.optimizer_cpu_offload else ():
        flags.set(getattr(options, name), name, default=default)


_NOT_IN_SWIFT = ("bucket_size", "pad_buckets_for_high_nccl_busbw", "make_vocab_size_divisible_by")
TOOL = Tool(
    name="Megatron-LM",
    read=megatron.read,
    write=write,
    frameworks=("megatron",),
    degrees=(*megatron.DEGREES, "expert_tensor"),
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
