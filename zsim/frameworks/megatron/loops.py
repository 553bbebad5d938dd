"""Megatron-Core's data parallelism: permanent flat buffers, cut into buckets in reverse order."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from zsim.frameworks.buckets import Countdown
from zsim.frameworks.job import Job
from zsim.frameworks.layout import Layout
from zsim.frameworks.loop import TrainingLoop
from zsim.frameworks.megatron.offload import HybridUpdater
from zsim.frameworks.route import ModuleCall
from zsim.hardware.shares import within_group
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.program.operations import Allocate, Category, Collective


class Bucket(NamedTuple):
    tensors: Tensors
    chunk: int


class Unsharded(TrainingLoop):
    accumulates_in_place = passes_are_steady = True

    def __init__(self, job: Job, layouts: list[Layout], buckets: list[Bucket]) -> None:
        super().__init__(job, *layouts)
        self.buckets = tuple(bucket.tensors for bucket in buckets)
        self.countdown = Countdown(self.buckets)
        self.of_chunk = [
            [index for index, bucket in enumerate(buckets) if bucket.chunk == chunk]
            for chunk in range(job.pipeline.chunks)
        ]
        """The numbers of each chunk's buckets."""
        self.reduced_after = self._reduction_turns()
        self.reductions: list[Collective] = []
        self.wide_gradients: list[Allocate] = []

    def start(self) -> None:
        padded = self.padded_elements(self.model.trainable)
        frozen = self.precision.weight_bytes(self.model.frozen)
        self.out.allocate(
            "parameters", Category.PARAMETER, padded * self.precision.parameter_bytes + frozen
        )
        self.out.allocate(
            "gradient buffer", Category.GRADIENT, padded * self.precision.gradient_bytes
        )
        self.updater.allocate_master()

    @property
    def reduces_in_pass(self) -> bool:
        return self.completes_gradients and not self.reduced_after

    @property
    def widens_gradients(self) -> bool:
        """Whether a step makes fp32 gradients of the rank's whole share."""
        return self.precision.gradient_bytes < self.layout.master_width

    def variant(self) -> Hashable:
        return self.reduces_in_pass

    def before_step(self) -> None:
        if self.wide_gradients:
            self.out.begin(self.step, "forward")
            self.out.free(*self.wide_gradients)  # zero_grad

    def before_backward(self) -> None:
        if self.reduces_in_pass:
            self.countdown = Countdown(self.buckets, in_order=False)

    def gradient_ready(self, tensor: Tensor) -> None:
        if self.reduces_in_pass:
            self.reductions += map(self.reduce, self.countdown.completed_by(tensor))

    def after_pass(self) -> None:
        chunks = self.reduced_after.get(self.turn, ())
        if chunks or self.is_last_pass:
            self.begin()
            self.reductions += (
                self.reduce(self.buckets[i]) for c in chunks for i in self.of_chunk[c]
            )
        if self.is_last_pass:
            self.out.wait(*self.reductions)
            self.reductions = []
            self.sum_over_tensor_group(self.model.trainable, self.precision.gradient_bytes)
            self.sum_tied_gradients(self.precision.gradient_bytes)

    def reduce(self, bucket: Tensors) -> Collective:
        return self.all_reduce(bucket, elements_of(bucket) * self.precision.gradient_bytes)

    def update(self) -> None:
        for allocation in self.wide_gradients:
            self.out.again(allocation)
        if not self.wide_gradients and self.widens_gradients:
            self.wide_gradients = self.allocate_shares(
                "fp32 gradients", Category.GRADIENT, Layout.master_bytes
            )
        self.measure()
        self.updater.apply()
        self.share_parameters()

    def measure(self) -> None:
        self.updater.measure_whole(always=True)

    def share_parameters(self) -> None:
        """Nothing to share: every rank made the whole update."""

    def _reduction_turns(self) -> dict[int, list[int]]:
        """The chunks that are reduced after each turn. Empty if each is in its last backward."""
        pipeline, rank, last = self.job.pipeline, self.job.pipeline_rank, len(self.turns) - 1
        if not self.options.overlap_grad_reduce:
            return {last: list(range(pipeline.chunks))}
        if not self.options.align_grad_reduce or (rank == 0 and pipeline.chunks == 1):
            return {}
        # Aligned, rank r waits r backward passes, and so starts when the first rank does.
        backwards = [(turn, a) for turn, (_, a, _) in enumerate(self.turns) if a.kind == "B"]
        turns: dict[int, list[int]] = {}
        for index, (_, action) in enumerate(backwards):
            if action.micro_batch == pipeline.micro_batches - 1:
                turn, _ = backwards[min(index + rank, len(backwards) - 1)]
                turns.setdefault(turn, []).append(action.chunk)
        return turns


class LayerWise(Unsharded):
    """Whole tensors have owners; they return in one uneven all-gather, through a full copy."""

    def measure(self) -> None:
        self.updater.measure_shards(norms=[self.model.trainable], at_once=True)

    def share_parameters(self) -> None:
        for tensors in self.by_layout(self.model.trainable):
            size = elements_of(tensors) * self.precision.parameter_bytes
            copy = self.out.allocate("all-gather buffer", Category.COMMUNICATION, size)
            shares = within_group(self.layout_of(tensors).ownership.owned(tensors))
            self.out.wait(self.all_gather(tensors, size, shares=shares, releases=(copy,)))


class Distributed(LayerWise):
    """Each bucket is cut equally, and is reduce-scattered and all-gathered in place."""

    def __init__(self, job: Job, layouts: list[Layout], buckets: list[Bucket]) -> None:
        super().__init__(job, layouts, buckets)
        self.gathers: dict[int, Collective] = {}
        self.stale: set[int] = set()
        self.gathered_before = self._gather_turns()
        buffers = [(b.chunk, self.layout_of(b.tensors).of_experts) for b in buckets]
        self.followed = {i for i in range(1, len(buffers)) if buffers[i - 1] == buffers[i]}
        """Buckets after which forward needs another of the same buffer: the one before."""

    def reduce(self, bucket: Tensors) -> Collective:
        size = self.padded_elements(bucket) * self.precision.gradient_bytes
        return self.reduce_scatter(bucket, size)[-1]

    def share_parameters(self) -> None:
        # The experts' optimizer gathers every buffer again after the dense one's.
        for _ in () if self.options.overlap_param_gather else self.layouts:
            self.gathers = {}
            self._gather_chunks(range(len(self.of_chunk)))
            self.out.wait(*self.gathers.values())

    def variant(self) -> Hashable:
        if self.kind == "F":
            return self.options.overlap_param_gather and self.micro_batch == 0
        return self.reduces_in_pass

    def before_pass(self) -> None:
        if self.options.overlap_param_gather and self.turn == 0:
            self.gathers, self.stale = {}, set(range(len(self.buckets)))
        if chunks := self.gathered_before.get(self.turn):
            self.begin()
            self._gather_chunks(chunks)

    def enter_module(self, call: ModuleCall) -> None:
        for tensor in call.module.tensors if self.stale else ():
            if (index := self.countdown.index_of.get(tensor, -1)) in self.stale:
                self.stale.remove(index)
                self.out.wait(self._gather(index))
                if index in self.followed:
                    self._gather(index - 1)

    def _gather_chunks(self, chunks: Iterable[int]) -> None:
        for chunk in chunks:
            for index in self.of_chunk[chunk]:
                self._gather(index)

    def _gather(self, index: int) -> Collective:
        if index not in self.gathers:
            bucket = self.buckets[index]
            size = self.padded_elements(bucket) * self.precision.parameter_bytes
            self.gathers[index] = self.all_gather(bucket, size)
        return self.gathers[index]

    def _gather_turns(self) -> dict[int, list[int]]:
        """Aligned, rank r gathers a chunk r forward passes before the chunk ahead of it starts."""
        options, chunks = self.options, self.job.pipeline.chunks
        if not (options.overlap_param_gather and options.align_param_gather and chunks > 1):
            return {}
        forwards = [(turn, a) for turn, (_, a, _) in enumerate(self.turns) if a.kind == "F"]
        turns = {0: [0, 1]}
        for index, (_, action) in enumerate(forwards):
            if action.micro_batch == 0 and 0 < action.chunk < chunks - 1:
                turn, _ = forwards[index - self.job.pipeline_rank]
                turns.setdefault(turn, []).append(action.chunk + 1)
        return turns


class Offloaded(Distributed):
    """The distributed optimizer, with some or all of its state and its update on the host."""

    def __init__(self, job: Job, layouts: list[Layout], buckets: list[Bucket]) -> None:
        super().__init__(job, layouts, buckets)
        self.updater = HybridUpdater(layouts, self.out, self.buckets)

    @property
    def widens_gradients(self) -> bool:
        """Whether a step makes fp32 gradients. A precision-aware optimizer reads the buffer."""
        return super().widens_gradients and not self.options.use_precision_aware_optimizer
