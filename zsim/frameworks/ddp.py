"""PyTorch's DistributedDataParallel: replicated state, and gradients all-reduced in buckets."""

from collections.abc import Iterator
from typing import ClassVar, Self

from zsim.frameworks.buckets import Countdown, closed_after
from zsim.frameworks.checkpoints import formats
from zsim.frameworks.framework import Change, Framework
from zsim.frameworks.job import Job
from zsim.frameworks.layout import Layout, map_of, partition_of, shard_ranks, stage_of
from zsim.frameworks.loop import TrainingLoop
from zsim.frameworks.offers import Choice, Habits, Offer, Stated, own_options
from zsim.frameworks.options import KEY, Options, Scale
from zsim.mesh import ParallelDims
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.program.operations import Category, Collective
from zsim.schema import Positive
from zsim.units import MIB

PYTORCH = "PyTorch 2.13.0"
_INT32 = 4


class DdpOptions(Options):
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
    """The buckets from step 2 on, in the order they are reduced."""
    options, width = job.options, job.precision.gradient_bytes
    caps = (int(options.bucket_cap_mb * MIB),) * 2 if options.bucket_cap_mb else (25 * MIB, MIB)
    cap, first_cap = (size / width for size in caps)
    if _looks_for_unused(job):
        return closed_after(job.model.trainable, cap, first_cap)[::-1]
    return closed_after((t for t in job.model.ready_order if t.trainable), cap, first_cap)


def _looks_for_unused(job: Job) -> bool:
    return bool(job.options.find_unused_parameters and not job.options.static_graph)


class Ddp(TrainingLoop):
    warm_up_steps = 2

    def __init__(self, job: Job, layout: Layout) -> None:
        super().__init__(job, layout)
        self.accumulates_in_place = self.options.gradient_as_bucket_view
        self.gradient_bytes = elements_of(self.model.trainable) * self.precision.gradient_bytes
        self.buckets = rebuilt_buckets(job)
        self.learns_order = not _looks_for_unused(job)
        """Whether step 1 uses one bucket, and step 2 rebuilds them in the order it saw."""
        self.is_wrapped = job.cluster.ranks > 1
        """A script on one device runs without DDP, and so without its buckets."""
        self.countdown = Countdown(())
        self.reductions: dict[Tensors, Collective] = {}
        if self.precision.master:
            job.remarks.notes.append(
                f"{job.settings.sharding.framework} keeps no master copy by itself; "
                "this one is simulated as if your optimizer kept it."
            )

    @property
    def synchronizes(self) -> bool:
        return self.is_last_micro_batch or not self.options.no_sync

    def start(self) -> None:
        self.allocate_parameters()
        if self.options.init_sync:
            size = self.precision.weight_bytes(self.model.tensors)
            self.out.wait(
                self.out.collective("initial parameters", "broadcast", size, self.world, root=0)
            )
        category = Category.GRADIENT if self.accumulates_in_place else Category.COMMUNICATION
        if self.is_wrapped or self.accumulates_in_place:
            self.out.allocate("gradient buckets", category, self.gradient_bytes)
        self.updater.allocate_master()

    def before_forward(self) -> None:
        if (self.step, self.micro_batch) == (2, 0) and self.learns_order:
            for count in (len(self.model.trainable) + 1, len(self.buckets)):
                self.out.wait(
                    self.out.collective(
                        "bucket order", "broadcast", count * _INT32, self.world, root=0
                    )
                )

    def before_backward(self) -> None:
        one_bucket = self.step == 1 and self.learns_order
        self.countdown = Countdown([self.model.trainable] if one_bucket else self.buckets)
        self.reductions = {}

    def gradient_ready(self, tensor: Tensor) -> None:
        for bucket in self.countdown.completed_by(tensor) if self.synchronizes else ():
            size = elements_of(bucket) * self.precision.gradient_bytes
            self.reductions[bucket] = self.all_reduce(bucket, size)

    def after_backward(self) -> None:
        if not self.synchronizes:
            return
        last = [*self.reductions.values()][-1]
        if _looks_for_unused(self.job):
            size = len(self.model.trainable) * _INT32
            last = self.out.collective("used tensors", "all_reduce", size, self.world)
        self.out.wait(last)
        if self.is_wrapped and not self.accumulates_in_place:
            self.copy_on_device("copy gradients to and from buckets", 2 * self.gradient_bytes)

    def update(self) -> None:
        self.updater.measure_whole()
        self.updater.apply()
        self.share_parameters()
        self.drop_gradients(self.gradients)

    def share_parameters(self) -> None:
        """Nothing to share: every rank made the whole update."""


def _loop(job: Job) -> TrainingLoop:
    stage = stage_of(job, 0, [0])
    partition = partition_of(job, "replicated", fixed=True)
    ownership = map_of(job, partition, shard_ranks(job, stage))
    return Ddp(job, Layout(job, stage, partition, ownership, job.precision.master_bytes))


def savings(layout: Layout) -> Iterator[Change]:
    if not layout.job.options.gradient_as_bucket_view:
        yield {f"{KEY}.gradient_as_bucket_view": True}
    yield {"sharding": "fsdp"}


def offered(choice: Choice, _: ParallelDims, job: Job) -> Stated:
    searched = {"gradient_as_bucket_view": True, "bucket_cap_mb": (choice.bucket_size or 0) / MIB}
    return own_options(job, choice.framework, searched) | searched


OFFER = Offer(stages=(0,), options=offered, habits=lambda *_: Habits(state_on_device=True))

FRAMEWORK = Framework(
    name="ddp",
    follows=PYTORCH,
    options=DdpOptions,
    loop=_loop,
    checkpoints=formats.DDP,
    precision="bf16-autocast",
    savings=savings,
    offer=OFFER,
)
