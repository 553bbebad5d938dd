"""Megatron-Core, with its plain, distributed and layer-wise optimizers.

Start at `MegatronHooks` in `hooks.py`. This file chooses the optimizer and fills its buckets.
`offload.py` has the optimizer that runs on the CPU, and `layers.py` Megatron's fused layers.
"""

import math
from collections.abc import Iterator
from itertools import groupby

from zsim.frameworks.framework import (
    GRADIENT_BYTES,
    Change,
    Choice,
    Framework,
    Guarantees,
    Relief,
    SearchSpace,
    StatedOptions,
    own_options,
)
from zsim.frameworks.megatron.checkpoints import FORMATS
from zsim.frameworks.megatron.config import (
    LAYOUT_OPTIONS,
    configure,
    conventions_of,
    options_behind,
)
from zsim.frameworks.megatron.hooks import ChunkBucket, DistributedOptimizerHooks, MegatronHooks
from zsim.frameworks.megatron.options import MIN_BUCKET_SIZE, MegatronOptions
from zsim.io.errors import ScenarioError
from zsim.io.units import MIB
from zsim.job.job import Job
from zsim.job.layout import (
    Layout,
    map_of,
    partition_of,
    require_whole,
    shard_sets_of,
    zero_stage_of,
)
from zsim.mesh import ParallelDims
from zsim.model.tensors import Tensors
from zsim.scenario.options import KEY
from zsim.training.gradients import fill_buckets
from zsim.training.hooks import Hooks

_OFFLOADABLE = {"adam", "adamw", "sgd", "sgd-momentum"}
_TENSOR_ALIGNMENT = 64
_BUCKET_MULTIPLE, _HIGH_BANDWIDTH_MULTIPLE = 128, 2**16
_INTERLEAVING_OPTIONS = ("overlap_p2p_comm", "align_param_gather")
_DISPATCHER = "moe_token_dispatcher_type"
_SEARCHED = (
    *LAYOUT_OPTIONS,
    *_INTERLEAVING_OPTIONS,
    "batch_p2p_comm",
    "microbatch_group_size_per_vp_stage",
    "num_distributed_optimizer_instances",
    "order",
    "recompute_method",
    "recompute_num_layers",
)


def _build_hooks(job: Job) -> Hooks:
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


def _distributed(job: Job) -> Hooks:
    """Return the distributed optimizer's hooks. Each rank owns a slice of every bucket."""
    if any(group.optimizer == "muon" for group in job.groups):
        message = "Megatron's Muon refuses the distributed optimizer; use the snake partition"
        raise ScenarioError(message, "optimizer.name")
    zero_stage = zero_stage_of(job, 1, [1])
    partition = partition_of(job, "bucket-slice", fixed=True)
    pads = job.options.pad_buckets_for_high_nccl_busbw
    layouts, buckets = [], []
    for part, ranks, of_experts in shard_sets_of(job, zero_stage, apart=False):
        # Both ends of a pipeline must cut a tied embedding alike, so it has its own bucket.
        own = _buckets(part, _TENSOR_ALIGNMENT, alone=job.tied)
        ownership = map_of(
            part,
            partition,
            ranks,
            buckets=tuple(bucket.tensors for bucket in own),
            tensor_alignment=_TENSOR_ALIGNMENT,
            flat_multiple=_HIGH_BANDWIDTH_MULTIPLE if pads else _BUCKET_MULTIPLE,
        )
        layout = Layout(
            part,
            zero_stage,
            partition,
            ownership,
            _master_width(job),
            pads_master=False,
            pads_moments=False,
            offloads_some=job.options.optimizer_cpu_offload,
            optimizer_sees="flat pieces",
            of_experts=of_experts,
        )
        layouts.append(layout)
        buckets += own
    return DistributedOptimizerHooks(job, layouts, buckets)


def _master_width(job: Job) -> int:
    """Return the master's bytes. A precision-aware one on the device has what bf16 lacks."""
    options, precision = job.options, job.precision
    keeps_remainders = options.use_precision_aware_optimizer and not options.optimizer_cpu_offload
    if keeps_remainders and (precision.parameter, precision.master) == ("bf16", "fp32"):
        return precision.master_bytes - precision.parameter_bytes
    return precision.master_bytes


def _whole_tensors(job: Job, zero_stage: int) -> Hooks:
    """Return the hooks of the plain optimizer, or in stage 1 of the layer-wise one."""
    if job.options.overlap_param_gather:
        raise ScenarioError("needs the distributed optimizer", f"{KEY}.overlap_param_gather")
    partition = partition_of(job, "snake" if zero_stage else "replicated", fixed=not zero_stage)
    if zero_stage and partition.name != "snake":
        job.remarks.notes.append(
            f"Megatron's layer-wise optimizer itself uses snake, not {partition.name}."
        )
    layouts, width = [], job.precision.master_bytes
    zero_stage = zero_stage_of(job, zero_stage, [zero_stage])
    for part, ranks, of_experts in shard_sets_of(job, zero_stage, hybrid=False, apart=False):
        ownership = map_of(part, partition, ranks)
        require_whole(part, ownership, "Megatron's layer-wise optimizer")
        layouts.append(Layout(part, zero_stage, partition, ownership, width, of_experts=of_experts))
    buckets = [bucket for layout in layouts for bucket in _buckets(layout.job)]
    return MegatronHooks(job, layouts, buckets)


def _buckets(job: Job, alignment: int = 1, alone: Tensors = ()) -> list[ChunkBucket]:
    """Return each chunk's buckets. Only the model's first is cut, as only its backward is last."""
    cap = job.options.bucket_size or max(MIN_BUCKET_SIZE, 1_000_000 * job.data_group.size)
    held = set(job.model.trainable)
    buckets: list[ChunkBucket] = []
    for number, chunk in enumerate(job.chunks):
        is_cut = job.options.overlap_grad_reduce and (job.pipeline_rank, number) == (0, 0)
        tensors = (t for t in reversed(chunk.tensors) if t in held)
        for _, run in groupby(tensors, lambda t: t in alone):
            closed = fill_buckets(run, cap if is_cut else math.inf, alignment=alignment)
            buckets += (ChunkBucket(bucket, number) for bucket in closed)
    return buckets


def _obstacle_to_offload(job: Job) -> str | None:
    """Return what Megatron's offloaded optimizer needs and this job lacks."""
    rules = {group.optimizer for group in job.groups}
    if len(rules) > 1 or not rules <= _OFFLOADABLE or any(group.paged for group in job.groups):
        return "AdamW or SGD for every tensor"
    return None if job.precision.is_mixed_or_fp32 else "fp32 weights or an fp32 master copy"


def _fixes(layout: Layout) -> Iterator[Change]:
    if not layout.zero_stage:
        yield {"sharding.stage": None, f"{KEY}.use_distributed_optimizer": True}
    job = layout.job
    if not job.splits_model:
        yield {"sharding": "fsdp"}
    if layout.optimizer_sees != "flat pieces" or _obstacle_to_offload(job):
        return
    if not job.options.optimizer_cpu_offload:
        yield {f"{KEY}.optimizer_cpu_offload": True}
    elif job.options.optimizer_offload_fraction < 1:
        yield {f"{KEY}.optimizer_offload_fraction": 1.0}


def _reliefs(choice: Choice, job: Job) -> Iterator[Relief]:
    if choice.partition in (None, "bucket-slice") and not _obstacle_to_offload(job):
        change = (f"{KEY}.optimizer_cpu_offload", True), (f"{KEY}.optimizer_offload_fraction", 1.0)
        yield Relief("optimizer offload", change, offloads=True)


def _planned_options(choice: Choice, dims: ParallelDims, job: Job) -> StatedOptions:
    slices = choice.partition in (None, "bucket-slice") and job.settings.optimizer.name != "muon"
    options = own_options(job, "megatron", _SEARCHED) | {
        "overlap_grad_reduce": True,
        "bucket_size": (choice.bucket_size or 0) // GRADIENT_BYTES,
        "use_distributed_optimizer": slices,
        "overlap_param_gather": slices,
    }
    if dims.tensor > 1:
        options["cross_entropy_loss_fusion"] = True
    if dims.virtual_stages > 1:
        options |= dict.fromkeys(_INTERLEAVING_OPTIONS, True)
    # DeepEP is a package of its own, so only a job that has it is planned with it.
    has_deepep = options.get(_DISPATCHER) == "flex"
    if has_deepep != (dims.expert > 1):
        options[_DISPATCHER] = "alltoall"
    return options


def _guarantees(choice: Choice, dims: ParallelDims, job: Job) -> Guarantees:
    """Return what is promised. A plan keeps the job's optimizer, whose state may move or shrink."""
    holds_less = job.settings.sharding.framework == "megatron" and (
        job.options.optimizer_cpu_offload or job.options.use_precision_aware_optimizer
    )
    return Guarantees(state_on_device=not holds_less, whole_gradients="always")


FRAMEWORK = Framework(
    name="megatron",
    follows="Megatron-Core 0.16.1",
    options=MegatronOptions,
    build_hooks=_build_hooks,
    checkpoints=FORMATS,
    conventions=conventions_of,
    options_behind=options_behind,
    fp8="transformer-engine",
    casting="at start-up",
    lacks=("nf4", "int8", "adamw-8bit", "adafactor", "a paged optimizer"),
    kernels="fused",
    compiles=False,
    loss="in-place",
    configure=configure,
    fixes=_fixes,
    search_space=SearchSpace(
        stages=(1,),
        options=_planned_options,
        reliefs=_reliefs,
        guarantees=_guarantees,
        buckets=(100 * MIB, 400 * MIB),
        hybrid=True,
        recomputations=("none", "attention", 0.5, "full"),
        fuses_loss=False,
    ),
)
