"""Megatron-Core's data parallelism: permanent flat buffers, cut into buckets in reverse order."""

import math
from pathlib import Path
from typing import ClassVar, Self

from zsim.errors import ScenarioError
from zsim.frameworks.buckets import Countdown, closed_after
from zsim.frameworks.checkpoints import formats
from zsim.frameworks.framework import Framework
from zsim.frameworks.job import Job, Remarks
from zsim.frameworks.layout import (
    Layout,
    map_of,
    partition_of,
    require_whole,
    shard_ranks,
    stage_of,
)
from zsim.frameworks.loop import TrainingLoop
from zsim.frameworks.options import KEY, Options, Scale, agree, parse_options
from zsim.frameworks.route import Visit
from zsim.model.precision import Precision
from zsim.model.tensors import Model, Tensor, Tensors, elements_of
from zsim.program.operations import Allocate, Category, Collective
from zsim.scenario.settings import Settings
from zsim.schema import Count

_LEAST_BUCKET = 40_000_000
_OTHER_PARALLELISM = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
)
_TENSOR_ALIGNMENT = 64
_BUCKET_MULTIPLE, _HIGH_BANDWIDTH_MULTIPLE = 128, 2**16


class MegatronOptions(Options):
    use_distributed_optimizer: bool | None = None
    """Left out it is on, unless the stage is 0 or the partition keeps tensors whole."""
    grad_reduce_in_fp32: bool = False
    """Accumulate and reduce gradients in fp32."""
    overlap_grad_reduce: bool = False
    """Reduce buckets during backward. Without it there is one bucket."""
    overlap_param_gather: bool = False
    """Gather parameters during the next forward."""
    bucket_size: Count | None = None
    """Elements at which a bucket closes; the default is max(4e7, 1e6 x ranks)."""
    pad_buckets_for_high_nccl_busbw: bool = False
    """Pad buckets to a multiple of 65,536."""
    num_distributed_optimizer_instances: Count | None = None
    """Copies of the sharded state: the ranks over `shard_group`."""

    ignored: ClassVar = {
        **dict.fromkeys(("check_for_nan_in_grad", "check_for_large_grads"), "a check"),
        **dict.fromkeys(
            ("average_in_collective", "gradient_reduce_div_fusion"), "where the division happens"
        ),
        **dict.fromkeys(
            (
                "suggested_communication_unit_size",
                "preserve_fp32_weights",
                "keep_fp8_transpose_cache",
                "fsdp_double_buffer",
                "disable_symmetric_registration",
                "fsdp_manual_registration",
            ),
            "only read by features that are refused",
        ),
    }
    inert: ClassVar = {"align_param_gather": "it only matters with pipeline parallelism"}
    refused: ClassVar = {
        **dict.fromkeys(
            ("fp8_param_gather", "reuse_grad_buf_for_mxfp8_param_ag"), "fp8 parameters"
        ),
        **dict.fromkeys(
            (
                "use_megatron_fsdp",
                "use_custom_fsdp",
                "data_parallel_sharding_strategy",
                "outer_dp_sharding_strategy",
            ),
            "Megatron's own FSDP",
        ),
        "reduce_scatter_with_fp32_accumulation": "reducing by all-to-all",
        **dict.fromkeys(_OTHER_PARALLELISM, "parallelism other than data parallelism"),
        "nccl_ub": "NCCL's user buffers",
        "delay_wgrad_compute": "delayed weight gradients",
    }

    def shrunk(self, scale: Scale) -> Self:
        cap = scale.elements(self.bucket_size or _LEAST_BUCKET)
        return self.model_copy(
            update={"bucket_size": cap, "pad_buckets_for_high_nccl_busbw": False}
        )


class Unsharded(TrainingLoop):
    accumulates_in_place = True

    def __init__(self, job: Job, layout: Layout, buckets: tuple[Tensors, ...]) -> None:
        super().__init__(job, layout)
        self.buckets, self.countdown = buckets, Countdown(buckets)
        self.last_reduction: Collective | None = None
        self.wide_gradients: Allocate | None = None

    def start(self) -> None:
        padded = self.ownership.padded_elements(self.model.trainable)
        frozen = elements_of(self.model.frozen)
        self.out.allocate(
            "parameters", Category.PARAMETER, (padded + frozen) * self.precision.parameter_bytes
        )
        self.out.allocate(
            "gradient buffer", Category.GRADIENT, padded * self.precision.gradient_bytes
        )
        self.updater.allocate_master()

    def before_forward(self) -> None:
        if self.micro_batch == 0:
            self.out.free(self.wide_gradients)  # zero_grad

    def before_backward(self) -> None:
        self.countdown = Countdown(self.buckets, in_order=False)

    def gradient_ready(self, tensor: Tensor) -> None:
        if self.is_last_micro_batch and self.options.overlap_grad_reduce:
            for bucket in self.countdown.completed_by(tensor):
                self.last_reduction = self.reduce(bucket)

    def after_backward(self) -> None:
        if self.is_last_micro_batch:
            self.out.wait(
                self.last_reduction
                if self.options.overlap_grad_reduce
                else self.reduce(*self.buckets)
            )

    def reduce(self, bucket: Tensors) -> Collective:
        return self.all_reduce(bucket, elements_of(bucket) * self.precision.gradient_bytes)

    def update(self) -> None:
        if self.wide_gradients:
            self.out.again(self.wide_gradients)
        elif self.precision.gradient_bytes < self.layout.master_width:
            size = self.layout.master_bytes()
            self.wide_gradients = self.out.allocate("fp32 gradients", Category.GRADIENT, size)
        self.measure()
        self.updater.apply()
        self.share_parameters()

    def measure(self) -> None:
        self.updater.measure_whole()

    def share_parameters(self) -> None:
        """Nothing to share: every rank made the whole update."""


class LayerWise(Unsharded):
    """Whole tensors have owners; they return in one uneven all-gather, through a full copy."""

    def measure(self) -> None:
        self.updater.measure_shards(norms=[self.model.trainable])

    def share_parameters(self) -> None:
        size = elements_of(self.model.trainable) * self.precision.parameter_bytes
        copy = self.out.allocate("all-gather buffer", Category.COMMUNICATION, size)
        self.out.wait(self.all_gather(self.model.trainable, size, releases=(copy,)))


class Distributed(LayerWise):
    """Each bucket is cut equally, and is reduce-scattered and all-gathered in place."""

    def __init__(self, job: Job, layout: Layout, buckets: tuple[Tensors, ...]) -> None:
        super().__init__(job, layout, buckets)
        self.gathers: dict[int, Collective] = {}
        self.stale: set[int] = set()

    def reduce(self, bucket: Tensors) -> Collective:
        size = self.ownership.padded_elements(bucket) * self.precision.gradient_bytes
        return self.reduce_scatter(bucket, size)[-1]

    def share_parameters(self) -> None:
        if not self.options.overlap_param_gather:
            self.gathers = {}
            self.out.wait(*map(self._gather, range(len(self.buckets))))

    def before_forward(self) -> None:
        super().before_forward()
        if self.options.overlap_param_gather and self.micro_batch == 0:
            self.gathers, self.stale = {}, set(range(len(self.buckets)))

    def enter_module(self, visit: Visit) -> None:
        for tensor in visit.module.tensors if self.stale else ():
            if (index := self.countdown.index_of.get(tensor, -1)) in self.stale:
                self.stale.remove(index)
                self.out.wait(self._gather(index))
                if index:
                    self._gather(index - 1)

    def _gather(self, index: int) -> Collective:
        if index not in self.gathers:
            bucket = self.buckets[index]
            size = self.ownership.padded_elements(bucket) * self.precision.parameter_bytes
            self.gathers[index] = self.all_gather(bucket, size)
        return self.gathers[index]


def _configure(
    settings: Settings, _: Model, __: Path, remarks: Remarks
) -> tuple[Settings, MegatronOptions]:
    options = parse_options(MegatronOptions, settings.sharding.options, remarks)
    training, sharding = settings.training, settings.sharding
    precision = training.precision or Precision.model_validate(FRAMEWORK.precision)
    if options.grad_reduce_in_fp32:
        training = training.model_copy(
            update={"precision": precision.model_copy(update={"gradient": "fp32"})}
        )
    if not precision.is_mixed_or_fp32:
        remarks.notes.append(
            f"Megatron does not offer {precision.name} by itself; it is simulated as stated."
        )
    if copies := options.num_distributed_optimizer_instances:
        key = "num_distributed_optimizer_instances"
        if settings.cluster.ranks % copies:
            raise ScenarioError(f"must divide the {settings.cluster.ranks} ranks", f"{KEY}.{key}")
        if options.use_distributed_optimizer is not False:
            sharding = agree(
                sharding, "shard_group", settings.cluster.ranks // copies, "sharding", key
            )
    if options.stated("bucket_size") and not options.overlap_grad_reduce:
        remarks.notes.append("bucket_size has no effect without overlap_grad_reduce.")
    if options.overlap_param_gather and not options.overlap_grad_reduce:
        remarks.notes.append(
            "Without overlap_grad_reduce there is one bucket, so no gather overlaps."
        )
    return settings.model_copy(update={"training": training, "sharding": sharding}), options


def _buckets(job: Job, alignment: int = 1) -> tuple[Tensors, ...]:
    cap = job.options.bucket_size or max(_LEAST_BUCKET, 1_000_000 * job.cluster.ranks)
    return closed_after(
        job.model.trainable[::-1],
        cap if job.options.overlap_grad_reduce else math.inf,
        alignment=alignment,
    )


def _distributed(job: Job) -> TrainingLoop:
    if any(group.optimizer == "muon" for group in job.groups):
        message = "Megatron's Muon refuses the distributed optimizer; use the snake partition"
        raise ScenarioError(message, "optimizer.name")
    stage, partition = stage_of(job, 1, [1]), partition_of(job, "bucket-slice", fixed=True)
    buckets = _buckets(job, _TENSOR_ALIGNMENT)
    multiple = (
        _HIGH_BANDWIDTH_MULTIPLE
        if job.options.pad_buckets_for_high_nccl_busbw
        else _BUCKET_MULTIPLE
    )
    request = {"buckets": buckets, "tensor_alignment": _TENSOR_ALIGNMENT, "flat_multiple": multiple}
    ownership = map_of(job, partition, shard_ranks(job, stage), **request)
    layout = Layout(
        job,
        stage,
        partition,
        ownership,
        job.precision.master_bytes,
        pads_master=False,
        pads_moments=False,
    )
    return Distributed(job, layout, buckets)


def _whole_tensors(job: Job, stage: int) -> TrainingLoop:
    if job.options.overlap_param_gather:
        raise ScenarioError("needs the distributed optimizer", f"{KEY}.overlap_param_gather")
    partition = partition_of(job, "snake" if stage else "replicated", fixed=not stage)
    ownership = map_of(
        job, partition, shard_ranks(job, stage_of(job, stage, [stage]), hybrid=False)
    )
    require_whole(job, ownership, "Megatron's layer-wise optimizer")
    if stage and partition.name != "snake":
        job.remarks.notes.append(
            f"Megatron's layer-wise optimizer itself uses snake, not {partition.name}."
        )
    layout = Layout(job, stage, partition, ownership, job.precision.master_bytes)
    return (LayerWise if stage else Unsharded)(job, layout, _buckets(job))


def _loop(job: Job) -> TrainingLoop:
    sharding, distributed = job.settings.sharding, job.options.use_distributed_optimizer
    muon = any(group.optimizer == "muon" for group in job.groups)
    if muon and job.precision.scales_loss:
        raise ScenarioError("Megatron's Muon refuses fp16; use bf16-master", "training.precision")
    strategy = sharding.partition.strategy or ("snake" if muon and sharding.stage != 0 else None)
    layer_wise = strategy not in (None, "bucket-slice", "replicated")
    if distributed is None:
        distributed = sharding.stage != 0 and strategy in (None, "bucket-slice")
    return _distributed(job) if distributed else _whole_tensors(job, int(layer_wise))


FRAMEWORK: Framework = Framework(
    name="megatron",
    follows="Megatron-Core 0.16.1",
    options=MegatronOptions,
    loop=_loop,
    checkpoints=formats.MEGATRON,
    configure=_configure,
)
