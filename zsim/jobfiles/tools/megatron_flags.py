"""This module writes a plan as the flags of Megatron-LM, or of ms-swift's `megatron` command."""

import math
from collections.abc import Collection
from typing import Any

from zsim.jobfiles.keys import Keys
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import OPTIONS, PlannedSettings
from zsim.jobfiles.tools.megatron_core import (
    ACCOUNT_FOR_ENDS,
    BACKENDS,
    CHUNKS,
    DEGREES,
    END_STAGE_LAYERS,
    EXCHANGES,
    FORMAT_FLAGS,
    INSTANCES,
    KERNEL_FLAGS,
    LAYERS_PER_CHUNK,
    LAYOUT,
    MOMENTS,
    OFFLOAD,
    OPTION_FLAGS,
    PIPELINE_FIRST,
    PRECISION_AWARE,
)

RECOMPUTATIONS = ("none", "attention", 0.25, 0.5, "full")
_OTHER_RECOMPUTATION = (
    "recompute_activations",
    "checkpoint_activations",
    "recompute_modules",
    "moe_layer_recompute",
)


class Flags:
    """This sets a tool's flags under the names, and with the defaults, of its table."""

    def __init__(self, keys: Keys, bare_switches: bool, lacks: Collection[str] = ()) -> None:
        self.keys = keys
        self.bare_switches = bare_switches
        """If true, a switch takes no value, and one that is on by default has a `no_` form."""
        self.lacks = lacks
        """The tool has no such flags, so they are never written."""

    def set(self, value: Any, name: str) -> None:
        """Set a flag, but write its default only over a flag that is already there."""
        if name in self.lacks or not self.keys.table:
            return
        key = self.keys.table.keys[name]
        default = bool(key.default) if isinstance(value, bool) else key.default
        if isinstance(value, bool) and self.bare_switches:
            self.keys.set(None if value == default else True, f"no_{name}" if default else name)
        elif value != default or self.keys.has(name, f"no_{name}"):
            self.keys.set(value, key.name)


def write_flags(job: ParsedJob, plan: PlannedSettings, flags: Flags) -> None:
    """Set the layout, batch and optimizer flags that the plan changes, and never the model's."""
    if plan.changes("training.micro_batch", "training.accumulation", "parallel.", "cluster.ranks"):
        per_sample = 2 if job.has_pairs else 1
        flags.set(max(1, plan["training.micro_batch"] // per_sample), "micro_batch_size")
        flags.set(plan.job.global_batch // per_sample, "global_batch_size")
    if plan.changes("parallel."):
        _write_mesh(flags, plan)
    if plan.changes("training.recompute", "parallel.layers"):
        _write_recompute(flags, plan)
    _write_numerics(flags, plan)
    _write_optimizer(flags, plan)
    _write_options(flags, plan)


def _write_mesh(flags: Flags, plan: PlannedSettings) -> None:
    for axis, name in DEGREES.items():
        flags.set(plan[f"parallel.{axis}"], name)
    if plan["parallel.tensor"] > 1:
        flags.set(plan["parallel.sequence"], "sequence_parallel")
    flags.set(bool(plan["parallel.tensor_overlap"]), "tp_comm_overlap")
    if exchange := plan["parallel.context_exchange"]:
        spellings = {own: theirs for theirs, own in reversed(EXCHANGES.items())}
        if exchange != "ring" or flags.keys.has("cp_comm_type"):
            flags.set(spellings[exchange], "cp_comm_type")
    if split := plan["parallel.expert_tensor"]:
        flags.set(split, "expert_tensor_parallel_size")
    if plan.changes("parallel.layers", "parallel.virtual_stages"):
        _write_chunks(flags, plan)


def _write_chunks(flags: Flags, plan: PlannedSettings) -> None:
    layers, chunks = plan["parallel.layers"] or (plan.blocks,), plan["parallel.virtual_stages"] or 1
    each = max(layers)
    is_even = len({*layers}) == 1
    counts_ends = len(layers) > 2 and layers == (each - 1, *[each] * (len(layers) - 2), each - 1)
    for name in END_STAGE_LAYERS.values():
        flags.set(None, name)
    for name in ACCOUNT_FOR_ENDS:
        flags.set(counts_ends, name)
    is_plain = is_even or counts_ends
    layout = "E" + "|".join("t" * count for count in layers) + "L"
    flags.set(None if is_plain else layout, LAYOUT)
    interleaves, by_layers = is_plain and chunks > 1, flags.keys.has(LAYERS_PER_CHUNK)
    flags.set(each if interleaves and by_layers else None, LAYERS_PER_CHUNK)
    flags.set(chunks if interleaves and not by_layers else None, CHUNKS)


def _write_recompute(flags: Flags, plan: PlannedSettings) -> None:
    """Write the recomputation, rounded up to what Megatron can do so that the job still fits."""
    recompute = plan["training.recompute"]
    if not isinstance(recompute, float) and not plan.changes("training.recompute"):
        return
    for name in _OTHER_RECOMPUTATION:
        flags.set(None, name)
    kinds = {"none": None if flags.bare_switches else "none", "attention": "selective"}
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


def _write_numerics(flags: Flags, plan: PlannedSettings) -> None:
    precision = plan.job.workload.precision
    if plan.changes("training.precision"):
        flags.set(precision.compute == "bf16", "bf16")
        flags.set(precision.compute == "fp16", "fp16")
        in_fp32 = precision.gradient == "fp32"
        flags.set(precision.parameter == "bf16" and not in_fp32, "grad_reduce_in_bf16")
        flags.set(precision.parameter == "fp16" and in_fp32, "accumulate_allreduce_grads_in_fp32")
    if plan.changes("training.matmul_dtype"):
        flags.set("hybrid" if plan["training.matmul_dtype"] == "fp8" else None, "fp8_format")
    if plan.changes("training.attention"):
        named = (
            name for name in ("fused", "unfused") if BACKENDS[name] == plan["training.attention"]
        )
        flags.set(next(named, "flash"), "attention_backend")
    if plan.changes("training.kernels"):
        for kernel, name in KERNEL_FLAGS.items():
            flags.set(plan.fuses(kernel), name)


def _write_optimizer(flags: Flags, plan: PlannedSettings) -> None:
    options = plan.job.options
    is_muon, is_sharded = plan["optimizer.name"] == "muon", plan["sharding.stage"] == 1
    if plan.changes("optimizer.name", "sharding.stage"):
        names = {"sgd-momentum": "sgd", "muon": "dist_muon" if is_sharded else "muon"}
        flags.set(names.get(plan["optimizer.name"], "adam"), "optimizer")
        flags.set(is_sharded and not is_muon, "use_distributed_optimizer")
    if plan.changes("optimizer.clip_norm"):
        flags.set(plan["optimizer.clip_norm"] or 0, "clip_grad")
    if plan.changes(*(OPTIONS + name for name in ("optimizer_cpu_offload", *OFFLOAD))):
        flags.set(options.optimizer_cpu_offload, "optimizer_cpu_offload")
        for name in OFFLOAD if options.optimizer_cpu_offload else ():
            flags.set(getattr(options, name), name)
    if plan.changes("training.precision", "sharding.stage", OPTIONS + PRECISION_AWARE):
        can_be_aware = is_sharded and plan["optimizer.name"] in ("adam", "adamw")
        is_narrow = can_be_aware and plan.job.workload.precision.moments == "bf16"
        is_aware = can_be_aware and options.use_precision_aware_optimizer
        flags.set(is_aware or is_narrow, PRECISION_AWARE)
        for name in MOMENTS:
            flags.set("bf16" if is_narrow else "fp32", name)


def _write_options(flags: Flags, plan: PlannedSettings) -> None:
    for option, (flag, _) in OPTION_FLAGS.items():
        if OPTIONS + option in plan.values and plan.changes(OPTIONS + option):
            flags.set(plan.option(option), flag)
    if plan.changes("checkpoint.mode"):
        mode = plan["checkpoint.mode"]
        for name in dict.fromkeys(name for names in FORMAT_FLAGS.values() for name in names):
            flags.set(name in FORMAT_FLAGS.get(mode, ()), name)
        if mode == "async":
            flags.set(True, "use_persistent_ckpt_worker")
        is_gathered = mode in ("consolidated", "dp_zero_gather_scatter")
        flags.set("torch" if is_gathered else None, "ckpt_format")
    shard_ranks = plan.data_ranks * plan["parallel.context"]
    flags.set(shard_ranks // (plan["sharding.shard_group"] or shard_ranks), INSTANCES)
    flags.set(plan.option("order") == PIPELINE_FIRST, "use_tp_pp_dp_mapping")
