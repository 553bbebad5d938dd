"""PyTorch's DistributedDataParallel: replicated state, and gradients all-reduced in buckets.

Start at `DdpHooks.gradient_ready`.
"""

from collections.abc import Iterator
from typing import ClassVar, Self

from zsim.checkpointing.formats import ASYNC, DISTRIBUTED, TORCH_SAVE
from zsim.frameworks.framework import (
    Change,
    Choice,
    Framework,
    Guarantees,
    SearchSpace,
    StatedOptions,
    own_options,
    replicated_stage,
)
from zsim.io.schema import Positive
from zsim.io.units import MIB
from zsim.job.job import Job
from zsim.job.layout import Layout
from zsim.mesh import ParallelDims
from zsim.model.precision import bytes_beside
from zsim.model.tensors import Tensor, Tensors
from zsim.program.operations import Category, Collective
from zsim.scenario.options import KEY, Options, Scale
from zsim.training import comm
from zsim.training.actions import StepPolicy
from zsim.training.gradients import BucketTracker, Gradients, fill_buckets
from zsim.training.hooks import Hooks, PassContext
from zsim.training.stage import Stage

PYTORCH = "PyTorch 2.13.0"
_INT32 = 4


class DdpOptions(Options):
    """These are the arguments of `DistributedDataParallel`."""

    bucket_cap_mb: Positive | None = None
    """MiB at which a bucket closes. Left out: 1 for the first bucket, then 25."""
    gradient_as_bucket_view: bool = False
    """Gradients live in the buckets, instead of being a second copy."""
    find_unused_parameters: bool = False
    """Buckets keep registration order, and each step all-reduces a map of used tensors."""
    static_graph: bool = False
    """Rebuilds buckets and drops that map even with `find_unused_parameters`."""
    init_sync: bool = True
    """Rank 0 broadcasts the parameters at the start."""
    no_sync: bool = True
    """Whether all micro-batches but the last run under `no_sync()`."""

    ignored: ClassVar = dict.fromkeys(
        ("device_ids", "output_device", "dim", "process_group"), "placement only"
    )
    inert: ClassVar = {"broadcast_buffers": "zsim's models list parameters and no buffers"}
    refused: ClassVar = {
        "mixed_precision": "DDP's own mixed precision",
        "delay_all_reduce_named_params": "delayed all-reduces",
    }

    def shrunk(self, scale: Scale) -> Self:
        cap = scale.bytes((self.bucket_cap_mb or 25) * MIB) / MIB
        return self.model_copy(update={"bucket_cap_mb": cap})


def rebuilt_buckets(job: Job) -> tuple[Tensors, ...]:
    """Return the buckets from step 2 on, in the order in which they are reduced."""
    options, width = job.options, job.precision.gradient_bytes
    caps = (int(options.bucket_cap_mb * MIB),) * 2 if options.bucket_cap_mb else (25 * MIB, MIB)
    cap, first_cap = (size / width for size in caps)
    if _looks_for_unused(job):
        return fill_buckets(job.model.trainable, cap, first_cap)[::-1]
    return fill_buckets((t for t in job.model.ready_order if t.trainable), cap, first_cap)


def _looks_for_unused(job: Job) -> bool:
    return bool(job.options.find_unused_parameters and not job.options.static_graph)


class DdpHooks(Hooks):
    """Follows DDP's reducer: each bucket is all-reduced as soon as its gradients are ready."""

    step_policy = StepPolicy(warm_up_steps=2)

    def __init__(self, stage: Stage) -> None:
        job, width = stage.job, stage.precision.gradient_bytes
        super().__init__(stage, Gradients(stage, width, job.options.gradient_as_bucket_view))
        self.gradient_bytes = bytes_beside(job.model.trainable, width)
        self.rebuilds_buckets = not _looks_for_unused(job)
        """Whether step 1 uses one bucket, and step 2 rebuilds them in the order that it saw."""
        self.is_wrapped = job.cluster.ranks > 1
        """A script on one device runs without DDP, and so without its buckets."""
        self.step, self.tracker = 0, BucketTracker(())
        self.reductions: dict[Tensors, Collective] = {}
        if job.precision.master:
            job.remarks.notes.append(
                f"{job.settings.sharding.framework} keeps no master copy by itself; "
                "this one is simulated as if your optimizer kept it."
            )

    def start(self) -> None:
        stage = self.stage
        stage.allocate_parameters()
        if self.options.init_sync:
            size = stage.precision.weight_bytes(stage.model.tensors)
            self._broadcast_from_rank_0("initial parameters", size)
        category = (
            Category.GRADIENT if self.gradients.accumulates_in_buffer else Category.COMMUNICATION
        )
        if self.is_wrapped or self.gradients.accumulates_in_buffer:
            self.out.allocate("gradient buckets", category, self.gradient_bytes)
        stage.optimizer.allocate_master()

    def before_step(self, step: int) -> None:
        self.step = step

    def before_pass(self, ctx: PassContext) -> None:
        trainable, buckets = self.stage.model.trainable, self.stage.buckets
        if ctx.kind == "B":
            has_one_bucket = self.step == 1 and self.rebuilds_buckets
            self.tracker = BucketTracker([trainable] if has_one_bucket else buckets)
            self.reductions = {}
        elif self.step == 2 and ctx.is_first and self.rebuilds_buckets:
            for count in (len(trainable) + 1, len(buckets)):
                self._broadcast_from_rank_0("bucket order", count * _INT32)

    def gradient_ready(self, ctx: PassContext, tensor: Tensor) -> None:
        for bucket in self.tracker.mark_ready(tensor) if self._syncs(ctx) else ():
            size = bytes_beside(bucket, self.gradients.width)
            self.reductions[bucket] = comm.all_reduce(self.stage, bucket, size)

    def after_pass(self, ctx: PassContext) -> None:
        if ctx.kind != "B" or not self._syncs(ctx):
            return
        job, last = self.stage.job, [*self.reductions.values()][-1]
        if _looks_for_unused(job):
            size = len(job.model.trainable) * _INT32
            last = self.out.collective("used tensors", "all_reduce", size, job.cluster.world)
        self.out.wait(last)
        if self.is_wrapped and not self.gradients.accumulates_in_buffer:
            self.stage.copy_on_device("copy gradients to and from buckets", 2 * self.gradient_bytes)

    def update(self) -> None:
        self.stage.optimizer.clip_whole_gradients()
        self.stage.optimizer.step()
        self.gradients.free()

    def _syncs(self, ctx: PassContext) -> bool:
        return ctx.is_last or not self.options.no_sync

    def _broadcast_from_rank_0(self, name: str, size: int) -> None:
        world = self.stage.job.cluster.world
        self.out.wait(self.out.collective(name, "broadcast", size, world, root=0))


def ddp_fixes(layout: Layout) -> Iterator[Change]:
    """Yield the changes that could lower the peak memory of a job under DDP."""
    precision = layout.job.precision
    if layout.job.cluster.ranks == 1:  # There are no buckets, and no ranks to shard over.
        on_host, dtype = {"device": "cpu"}, precision.compute
        optimizer = {"stage": 2, "offload_optimizer": on_host}
        half = {} if dtype == "fp32" else {dtype: {"enabled": True}}
        for zero in (optimizer, optimizer | {"stage": 3, "offload_param": on_host}):
            sharding = {"framework": "deepspeed", "options": half | {"zero_optimization": zero}}
            yield {"sharding": sharding, "training.precision": precision.with_master(dtype).name}
        return
    if not layout.job.options.gradient_as_bucket_view:
        yield {f"{KEY}.gradient_as_bucket_view": True}
    yield {"sharding": "fsdp"}
    yield {"sharding": {"framework": "fsdp", "options": {"offload_policy": "cpu"}}}


def planned_options(choice: Choice, _: ParallelDims, job: Job) -> StatedOptions:
    """Return DDP's options in a plan: the choice's buckets, with the gradients inside them."""
    searched = {"gradient_as_bucket_view": True, "bucket_cap_mb": (choice.bucket_size or 0) / MIB}
    return own_options(job, choice.framework, searched) | searched


FRAMEWORK = Framework(
    name="ddp",
    follows=PYTORCH,
    options=DdpOptions,
    build_hooks=lambda job: DdpHooks(replicated_stage(job, rebuilt_buckets(job))),
    checkpoints={"consolidated": TORCH_SAVE, "sharded": DISTRIBUTED, "async": ASYNC},
    precision="bf16-autocast",
    casting="never",
    fixes=ddp_fixes,
    search_space=SearchSpace(
        stages=(0,), options=planned_options, guarantees=lambda *_: Guarantees(state_on_device=True)
    ),
)
