"""Megatron-Core's data parallelism: permanent flat buffers, cut into buckets in reverse order.

Megatron can end a bucket between two experts, and zsim only between their stacks, so the padding in
a rank's share may differ by a few KiB.
"""

from dataclasses import replace
from typing import NamedTuple

from zsim.frameworks.megatron.offload import HybridOptimizer
from zsim.hardware.collectives import within_group
from zsim.job.job import Job
from zsim.job.layout import Layout
from zsim.job.passes import ModuleCall
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.program.operations import Allocate, Category, Collective
from zsim.training import comm
from zsim.training.actions import StepPolicy
from zsim.training.gradients import BucketTracker, Gradients
from zsim.training.hooks import Hooks, PassContext
from zsim.training.stage import Stage


class ChunkBucket(NamedTuple):
    """A bucket lies in the buffer of one chunk of the model."""

    tensors: Tensors
    chunk: int


class MegatronHooks(Hooks):
    """Buckets are all-reduced, and every rank updates everything.

    Under the layer-wise optimizer whole tensors have owners instead, and return in one uneven
    all-gather.
    """

    def __init__(self, job: Job, layouts: list[Layout], buckets: list[ChunkBucket]) -> None:
        stage = Stage(job, *layouts, buckets=tuple(bucket.tensors for bucket in buckets))
        super().__init__(
            stage, Gradients(stage, job.precision.gradient_bytes, accumulates_in_buffer=True)
        )
        options, starts_model = self.options, job.pipeline_rank == 0 and job.pipeline.chunks == 1
        if not options.overlap_grad_reduce:
            policy = StepPolicy(reduce="after schedule", sees_last=())
        elif options.align_grad_reduce and not starts_model:
            policy = StepPolicy(reduce="aligned", sees_last=())
        else:
            policy = StepPolicy(sees_last=("B",))
        self.step_policy = replace(policy, sees_first=(), passes_are_steady=True)
        self.chunk_buckets = [
            [index for index, bucket in enumerate(buckets) if bucket.chunk == chunk]
            for chunk in range(job.pipeline.chunks)
        ]
        """The indices of each chunk's buckets."""
        self.tracker = BucketTracker(stage.buckets)
        self.reductions: list[Collective] = []
        self.needs_fp32_gradients = self.gradients.width < stage.layout.master_width
        self.fp32_gradients: list[Allocate] = []

    def start(self) -> None:
        stage, out, precision = self.stage, self.out, self.stage.precision
        padded = stage.padded_elements(stage.model.trainable)
        size = padded * precision.parameter_bytes + precision.weight_bytes(stage.model.frozen)
        out.allocate("parameters", Category.PARAMETER, size)
        out.allocate("gradient buffer", Category.GRADIENT, padded * precision.gradient_bytes)
        stage.optimizer.allocate_master()

    def before_step(self, step: int) -> None:
        self.out.free(*self.fp32_gradients)

    def before_pass(self, ctx: PassContext) -> None:
        if self._reduces_in(ctx):
            self.tracker = BucketTracker(self.stage.buckets, in_order=False)

    def gradient_ready(self, ctx: PassContext, tensor: Tensor) -> None:
        if self._reduces_in(ctx):
            self.reductions += map(self._reduce, self.tracker.mark_ready(tensor))

    def reduce_gradients(self, chunk: int) -> None:
        self.reductions += (self._reduce(self.stage.buckets[i]) for i in self.chunk_buckets[chunk])

    def finalize_gradients(self) -> None:
        self.out.wait(*self.reductions)
        self.reductions = []
        comm.sum_over_tensor_group(self.stage, self.stage.model.trainable, self.gradients.width)
        comm.sum_tied_gradients(self.stage, self.gradients.width)

    def update(self) -> None:
        stage = self.stage
        for allocation in self.fp32_gradients:
            self.out.allocate_again(allocation)
        if self.needs_fp32_gradients and not self.fp32_gradients:
            name, size = "fp32 gradients", Layout.master_bytes
            self.fp32_gradients = stage.allocate_shards(name, Category.GRADIENT, size)
        if not stage.layout.zero_stage:
            stage.optimizer.clip_whole_gradients(always=True)
            stage.optimizer.step()
            return
        stage.optimizer.clip_sharded_gradients(norms=[stage.model.trainable], at_once=True)
        stage.optimizer.step()
        self._sync_parameters()

    def _reduces_in(self, ctx: PassContext) -> bool:
        return ctx.kind == "B" and ctx.is_last and not self.step_policy.reduce

    def _reduce(self, bucket: Tensors) -> Collective:
        return comm.all_reduce(self.stage, bucket, elements_of(bucket) * self.gradients.width)

    def _sync_parameters(self) -> None:
        stage = self.stage
        for tensors in stage.by_layout(stage.model.trainable):
            size = elements_of(tensors) * stage.precision.parameter_bytes
            copy = self.out.allocate("all-gather buffer", Category.COMMUNICATION, size)
            shares = within_group(stage.layout_of(tensors).ownership.owned(tensors))
            self.out.wait(comm.all_gather(stage, tensors, size, shares=shares, releases=(copy,)))


class DistributedOptimizerHooks(MegatronHooks):
    """Each bucket is cut equally, and is reduce-scattered and all-gathered in place."""

    def __init__(self, job: Job, layouts: list[Layout], buckets: list[ChunkBucket]) -> None:
        super().__init__(job, layouts, buckets)
        stage, options = self.stage, self.options
        if options.overlap_param_gather:
            aligns = options.align_param_gather and job.pipeline.chunks > 1
            self.step_policy = replace(
                self.step_policy, sees_first=("F",), unshard="aligned" if aligns else None
            )
        if options.optimizer_cpu_offload:
            stage.optimizer = HybridOptimizer(layouts, self.out, stage.buckets)
        # A precision-aware optimizer reads the gradient buffer itself.
        self.needs_fp32_gradients &= not options.use_precision_aware_optimizer
        self.gathers: dict[int, Collective] = {}
        self.stale: set[int] = set()
        """The buckets whose new parameters forward has yet to wait for."""
        buffers = [(b.chunk, stage.layout_of(b.tensors).of_experts) for b in buckets]
        self.prefetching = {i for i in range(1, len(buffers)) if buffers[i - 1] == buffers[i]}
        """The buckets whose use prefetches the one before them, which forward needs next."""

    def before_step(self, step: int) -> None:
        super().before_step(step)
        if self.options.overlap_param_gather:
            self.gathers, self.stale = {}, set(range(len(self.stage.buckets)))

    def unshard(self, chunk: int) -> None:
        for index in self.chunk_buckets[chunk]:
            self._all_gather(index)

    def before_module(self, ctx: PassContext, call: ModuleCall) -> None:
        for tensor in call.module.tensors if self.stale else ():
            if (index := self.tracker.index_of.get(tensor, -1)) in self.stale:
                self.stale.remove(index)
                self.out.wait(self._all_gather(index))
                if index in self.prefetching:
                    self._all_gather(index - 1)

    def _reduce(self, bucket: Tensors) -> Collective:
        size = self.stage.padded_elements(bucket) * self.gradients.width
        return comm.reduce_scatter(self.stage, bucket, size)[-1]

    def _sync_parameters(self) -> None:
        # The experts' optimizer gathers every buffer again after the dense one's.
        for _ in () if self.options.overlap_param_gather else self.stage.layouts:
            self.gathers = {}
            for chunk in range(len(self.chunk_buckets)):
                self.unshard(chunk)
            self.out.wait(*self.gathers.values())

    def _all_gather(self, index: int) -> Collective:
        if index not in self.gathers:
            stage, bucket = self.stage, self.stage.buckets[index]
            size = stage.padded_elements(bucket) * stage.precision.parameter_bytes
            self.gathers[index] = comm.all_gather(stage, bucket, size)
        return self.gathers[index]
