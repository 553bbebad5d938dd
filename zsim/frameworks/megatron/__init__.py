"""Megatron-Core: its optimizers, and the buckets of each chunk."""

import math
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from zsim.frameworks.framework import Change, Framework
from zsim.frameworks.megatron.formats import FORMATS
from zsim.frameworks.megatron.hooks import ChunkBucket, DistributedOptimizerHooks, MegatronHooks
from zsim.frameworks.megatron.offer import SEARCH_SPACE
from zsim.frameworks.megatron.options import LEAST_BUCKET, MegatronOptions
from zsim.frameworks.megatron.parallelism import conventions_of, options_behind, parallel_of
from zsim.io.errors import ScenarioError
from zsim.job.job import Job
from zsim.job.layout import (
    Layout,
    map_of,
    partition_of,
    require_whole,
    shard_sets_of,
    zero_stage_of,
)
from zsim.model.model import Model
from zsim.model.precision import Precision
from zsim.model.tensors import Tensors
from zsim.scenario.options import KEY, agree, parse_options
from zsim.scenario.remarks import Remarks
from zsim.scenario.settings import Settings
from zsim.training.gradients import fill_buckets
from zsim.training.hooks import Hooks

_OFFLOADABLE = {"adam", "adamw", "sgd", "sgd-momentum"}
_TENSOR_ALIGNMENT = 64
_BUCKET_MULTIPLE, _HIGH_BANDWIDTH_MULTIPLE = 128, 2**16


def _configure(
    settings: Settings, model: Model, _: Path, remarks: Remarks
) -> tuple[Settings, MegatronOptions]:
    options = parse_options(MegatronOptions, settings.sharding.options, remarks)
    training, sharding = settings.training, settings.sharding
    parallel = parallel_of(settings.parallel, options, model, remarks)
    precision = training.precision or Precision.model_validate(FRAMEWORK.precision)
    if options.grad_reduce_in_fp32:
        training = training.model_copy(
            update={"precision": precision.model_copy(update={"gradient": "fp32"})}
        )
    elif precision.gradient == "bf16" and not options.stated("grad_reduce_in_fp32"):
        remarks.assumptions[f"{KEY}.grad_reduce_in_fp32"] = (
            "false (as Megatron-Core; Megatron-LM's --bf16 turns it on)"
        )
    if not precision.is_mixed_or_fp32:
        remarks.notes.append(
            f"Megatron does not offer {precision.name} by itself; it is simulated as stated."
        )
    if copies := options.num_distributed_optimizer_instances:
        key = "num_distributed_optimizer_instances"
        ranks = settings.cluster.ranks // (parallel.tensor * parallel.pipeline)
        if ranks % copies:
            raise ScenarioError(f"must divide the {ranks} ranks", f"{KEY}.{key}")
        if options.use_distributed_optimizer is not False:
            sharding = agree(sharding, "shard_group", ranks // copies, "sharding", key)
    if options.stated("bucket_size") and not options.overlap_grad_reduce:
        remarks.notes.append("bucket_size has no effect without overlap_grad_reduce.")
    if options.overlap_param_gather and not options.overlap_grad_reduce:
        remarks.notes.append(
            "Without overlap_grad_reduce there is one bucket, so no gather overlaps."
        )
    if options.recompute_method == "uniform" and options.recompute_num_layers > 1:
        remarks.notes.append(
            f"Recomputation is simulated block by block, not {options.recompute_num_layers} at a "
            "time: the same work, with more inputs kept and fewer activations rebuilt at once."
        )
    _remark_on_offload(options, precision, remarks)
    sections = {"training": training, "sharding": sharding, "parallel": parallel}
    return settings.model_copy(update=sections), options


def _remark_on_offload(options: MegatronOptions, precision: Precision, remarks: Remarks) -> None:
    is_aware = options.use_precision_aware_optimizer
    if not options.optimizer_cpu_offload:
        if is_aware and options.stated("use_precision_aware_optimizer"):
            remarks.warnings.append(
                "zsim does not model narrower optimizer state: simulated without "
                "use_precision_aware_optimizer."
            )
        remarks.notes += (
            f"{key} has no effect without optimizer_cpu_offload."
            for key in ("optimizer_offload_fraction", "overlap_cpu_optimizer_d2h_h2d")
            if options.stated(key)
        )
        return
    for key, value in (
        ("optimizer_offload_fraction", "1 (as ms-swift; Megatron-Core alone offloads nothing)"),
        ("use_precision_aware_optimizer", "true (Megatron-Core alone leaves it off)"),
    ):
        if not options.stated(key):
            remarks.assumptions[f"{KEY}.{key}"] = value
    if not (is_aware and precision.master):
        remarks.warnings.append(
            "Megatron-Core 0.16.1 can resume an offloaded optimizer only with 16-bit weights and "
            "use_precision_aware_optimizer; this job's resume would end in a KeyError."
        )


def _obstacle_to_offload(job: Job) -> str | None:
    """Return what Megatron's offloaded optimizer needs and this job lacks."""
    rules = {group.optimizer for group in job.groups}
    if len(rules) > 1 or not rules <= _OFFLOADABLE or any(group.paged for group in job.groups):
        return "AdamW or SGD for every tensor"
    return None if job.precision.is_mixed_or_fp32 else "fp32 weights or an fp32 master copy"


def _buckets(job: Job, alignment: int = 1, alone: Tensors = ()) -> list[ChunkBucket]:
    """Each chunk has its own. Only the model's first is cut, since only its backward comes last."""
    cap = job.options.bucket_size or max(LEAST_BUCKET, 1_000_000 * job.data_group.size)
    held = set(job.model.trainable)
    buckets: list[ChunkBucket] = []
    for number, chunk in enumerate(job.chunks):
        is_cut = job.options.overlap_grad_reduce and (job.pipeline_rank, number) == (0, 0)
        tensors = (t for t in reversed(chunk.tensors) if t in held)
        for _, run in groupby(tensors, lambda t: t in alone):
            closed = fill_buckets(run, cap if is_cut else math.inf, alignment=alignment)
            buckets += (ChunkBucket(bucket, number) for bucket in closed)
    return buckets


def _distributed(job: Job) -> Hooks:
    if any(group.optimizer == "muon" for group in job.groups):
        message = "Megatron's Muon refuses the distributed optimizer; use the snake partition"
        raise ScenarioError(message, "optimizer.name")
    stage, partition = zero_stage_of(job, 1, [1]), partition_of(job, "bucket-slice", fixed=True)
    multiple = (
        _HIGH_BANDWIDTH_MULTIPLE
        if job.options.pad_buckets_for_high_nccl_busbw
        else _BUCKET_MULTIPLE
    )
    layouts, buckets = [], []
    for part, ranks, of_experts in shard_sets_of(job, stage, apart=False):
        # Both ends of a pipeline must cut a tied embedding alike, so it has its own bucket.
        own = _buckets(part, _TENSOR_ALIGNMENT, alone=job.tied)
        ownership = map_of(
            part,
            partition,
            ranks,
            buckets=tuple(bucket.tensors for bucket in own),
            tensor_alignment=_TENSOR_ALIGNMENT,
            flat_multiple=multiple,
        )
        width = job.precision.master_bytes
        stored: dict[str, Any] = {"pads_master": False, "pads_moments": False}
        stored["optimizer_sees"] = "flat pieces"
        layouts.append(
            Layout(part, stage, partition, ownership, width, of_experts=of_experts, **stored)
        )
        buckets += own
    return DistributedOptimizerHooks(job, layouts, buckets)


def _whole_tensors(job: Job, stage: int) -> Hooks:
    if job.options.overlap_param_gather:
        raise ScenarioError("needs the distributed optimizer", f"{KEY}.overlap_param_gather")
    partition = partition_of(job, "snake" if stage else "replicated", fixed=not stage)
    if stage and partition.name != "snake":
        job.remarks.notes.append(
            f"Megatron's layer-wise optimizer itself uses snake, not {partition.name}."
        )
    layouts, width = [], job.precision.master_bytes
    shard_sets = shard_sets_of(job, zero_stage_of(job, stage, [stage]), hybrid=False, apart=False)
    for part, ranks, of_experts in shard_sets:
        ownership = map_of(part, partition, ranks)
        require_whole(part, ownership, "Megatron's layer-wise optimizer")
        layouts.append(Layout(part, stage, partition, ownership, width, of_experts=of_experts))
    buckets = [bucket for layout in layouts for bucket in _buckets(layout.job)]
    return MegatronHooks(job, layouts, buckets)


def _hooks(job: Job) -> Hooks:
    sharding, distributed = job.settings.sharding, job.options.use_distributed_optimizer
    muon = any(group.optimizer == "muon" for group in job.groups)
    if muon and job.precision.scales_loss:
        raise ScenarioError("Megatron's Muon refuses fp16; use bf16-master", "training.precision")
    strategy = sharding.partition.strategy or ("snake" if muon and sharding.stage != 0 else None)
    layer_wise = strategy not in (None, "bucket-slice", "replicated")
    if distributed is None:
        distributed = sharding.stage != 0 and strategy in (None, "bucket-slice")
    if job.options.optimizer_cpu_offload and (
        lacking := _obstacle_to_offload(job) or (not distributed and "the distributed optimizer")
    ):
        raise ScenarioError(f"needs {lacking}", f"{KEY}.optimizer_cpu_offload")
    return _distributed(job) if distributed else _whole_tensors(job, int(layer_wise))


def _fixes(layout: Layout) -> Iterator[Change]:
    if not layout.zero_stage:
        yield {"sharding.stage": None, f"{KEY}.use_distributed_optimizer": True}
    if not layout.job.splits_model:
        yield {"sharding": "fsdp"}
    job = layout.job
    if layout.optimizer_sees != "flat pieces" or _obstacle_to_offload(job):
        return
    if not job.options.optimizer_cpu_offload:
        yield {f"{KEY}.optimizer_cpu_offload": True}
    elif job.options.optimizer_offload_fraction < 1:
        yield {f"{KEY}.optimizer_offload_fraction": 1.0}


FRAMEWORK: Framework = Framework(
    name="megatron",
    follows="Megatron-Core 0.16.1",
    options=MegatronOptions,
    hooks=_hooks,
    checkpoints=FORMATS,
    conventions=conventions_of,
    options_behind=options_behind,
    fp8="transformer-engine",
    casting="at start-up",
    lacks=("nf4", "int8", "adamw-8bit", "adafactor", "a paged optimizer"),
    kernels="fused",
    loss="in-place",
    configure=_configure,
    fixes=_fixes,
    search_space=SEARCH_SPACE,
)
