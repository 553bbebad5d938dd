"""Stages 0 to 2, in which each optimizer group is one flat buffer."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from zsim.frameworks.deepspeed.common import DeepSpeedLoop
from zsim.frameworks.deepspeed.start import flatten_and_partition
from zsim.frameworks.job import Job
from zsim.frameworks.pinned import allocate_rounding
from zsim.mesh import Counts
from zsim.model.precision import FP32
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.program.operations import COMMUNICATION, Allocate, Category, Effect, Timed

_ALIGNMENT_BYTES = 16
_ENGINE_BUCKET = 500_000_000  # Fixed, whatever reduce_bucket_size says.


class Call(NamedTuple):
    """One collective of a bucket."""

    elements: int
    tensors: Tensors
    owners: tuple[int, ...] | None = None
    root: int | None = None


class Flat(DeepSpeedLoop):
    def __init__(self, job: Job) -> None:
        zero, ranks = job.options.zero_optimization, job.cluster.ranks
        if zero.stage == 0:
            super().__init__(job, "replicated")
            return
        flats = tuple(group.trainable for group in job.groups)
        if zero.round_robin_gradients:
            flats = tuple(
                tuple(t for first in range(min(ranks, len(f))) for t in f[first::ranks])
                for f in flats
            )
        alignment = (
            _ALIGNMENT_BYTES // job.precision.parameter_bytes if zero.parameter_alignment else 1
        )
        super().__init__(
            job, "slice", flats=flats, flat_multiple=2 * ranks, tensor_alignment=alignment
        )

    def start(self) -> None:
        frozen = self.precision.weight_bytes(self.model.frozen)
        size = self.padded_bytes(self.model.trainable) + frozen
        self.out.allocate("parameters", Category.PARAMETER, size)
        if self.layout.stage:
            flatten_and_partition(self, size)
        self.updater.allocate_master()

    def gather_groups(self) -> None:
        for tensors in self.groups:
            self.out.wait(
                self.all_gather(tensors, self.ownership.padded_elements(tensors) * self.width)
            )


class Unsharded(Flat):
    """Stage 0: the engine itself all-reduces, after backward."""

    def after_backward(self) -> None:
        if not self.is_last_micro_batch:
            return
        bucket: Tensors = ()
        filled, parts = 0, self.parts()
        for part in parts:
            bucket, filled = bucket + part, filled + self.ownership.padded_elements(part)
            if filled > _ENGINE_BUCKET or part is parts[-1]:
                self.send(bucket)
                bucket, filled = (), 0

    def parts(self) -> list[Tensors]:
        """What the engine sees as one gradient."""
        return [(tensor,) for tensor in self.model.trainable]

    def send(self, bucket: Tensors) -> None:
        elements = self.ownership.padded_elements(bucket)
        copies = sum({self.precision.gradient_bytes, self.wire_width})
        flat = self.out.allocate("flattened bucket", Category.COMMUNICATION, elements * copies)
        self.copy_on_device("flatten the bucket", elements * copies)
        self.out.wait(self.all_reduce(bucket, elements * self.wire_width, releases=(flat,)))

    def update(self) -> None:
        self.updater.measure_whole()
        wide = self.out.allocate(
            "flat fp32 gradient", Category.TEMPORARY, self.layout.master_bytes()
        )
        self.drop_gradients(self.gradients if self.layout.master_width else ())
        self.updater.apply()
        self.out.free(wide, *self.take_gradients(self.gradients))


class Bf16Optimizer(Unsharded):
    """Stage 1 with bf16 and fp32 accumulation: sliced state, and a whole fp32 gradient."""

    def start(self) -> None:
        super().start()
        size = self.ownership.padded_elements(self.model.trainable) * FP32
        self.out.allocate("fp32 gradients", Category.GRADIENT, size)

    def parts(self) -> list[Tensors]:
        return self.groups

    def update(self) -> None:
        self.updater.measure_whole()
        self.updater.apply()
        self.gather_groups()
        self.drop_gradients(self.gradients)


class PartitionedGradients(Flat):
    """Stage 2: every micro-batch is reduced during backward, and ranks keep what they touch."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.accumulates_wide = self.precision.gradient_bytes > self.width
        self.buffer: Allocate | None = None
        self.in_flight: Timed | None = None
        self.kept: list[Allocate] = []
        """The step's reduced gradients."""
        self.arrived: list[Allocate] = []
        """This micro-batch's, which are added to them as it ends."""
        self.touched_bytes = self.ownership.touched(self.model.trainable, whole=True) * self.width
        self.unallocated = self.touched_bytes

    def start(self) -> None:
        super().start()
        if self.offloads:
            accumulates = self.job.settings.training.accumulation > 1
            width = FP32 + self.width + accumulates * self.precision.gradient_bytes
            size = self.ownership.stored(self.model.trainable) * width
            self.out.allocate("gradients and staging", Category.GRADIENT, size, "host")
            if self.zero.offload_optimizer.pin_memory:
                # The master, its gradient, the 16-bit staging copy and the accumulator.
                widths = (FP32, FP32, self.width, *([self.width] if accumulates else []))
                shares = (int(self.ownership.stored(group).max()) for group in self.groups)
                allocate_rounding(self.job, self.out, (n * w for n in shares for w in widths))

    def gradient_ready(self, tensor: Tensor) -> None:
        self.allocate_buffer()
        self.add_to_bucket(tensor)

    def allocate_buffer(self) -> None:
        if self.zero.contiguous_gradients and not self.buffer:
            size = self.zero.reduce_bucket_size * self.width * (1 + self.zero.overlaps)
            self.buffer = self.out.allocate("gradient bucket", Category.COMMUNICATION, size)

    def after_backward(self) -> None:
        self.flush_bucket()
        self.out.wait(self.in_flight)
        self.out.free(self.buffer, *(self.arrived if self.kept else ()))
        self.kept = self.kept or self.arrived
        self.buffer, self.in_flight, self.arrived, self.unallocated = (
            None,
            None,
            [],
            self.touched_bytes,
        )

    def send(self, bucket: Tensors) -> None:
        out, zero = self.out, self.zero
        out.wait(self.in_flight)
        calls = list(self._calls(bucket))
        in_place = zero.contiguous_gradients and not zero.reduce_scatter
        copies = 0 if in_place else self.width
        if self.wire_width != self.width:
            copies += self.wire_width
        flat = out.allocate(
            "flattened bucket", Category.COMMUNICATION, max(c.elements for c in calls) * copies
        )
        self.copy_on_device("fill the bucket", elements_of(bucket) * (self.width + copies))
        for call in calls:
            op, size = (
                "all_reduce" if call.root is None else "reduce",
                call.elements * self.wire_width,
            )
            releases = (flat,) if call is calls[-1] else ()
            self.in_flight = out.collective(
                "gradients",
                op,
                size,
                self.world,
                effect=Effect.GRADIENT,
                tensors=call.tensors,
                root=call.root,
                owners=call.owners,
                releases=releases,
            )
        if self.offloads:
            self.in_flight = out.copy(
                "gradients to host", self._offloaded(bucket), "pcie", stream=COMMUNICATION
            )
        if not zero.overlaps:
            out.wait(self.in_flight)
        self._keep(bucket)

    def _calls(self, bucket: Tensors) -> Iterator[Call]:
        zero, total = self.zero, elements_of(bucket)
        by_owner = zero.contiguous_gradients and zero.reduce_scatter and total
        if not by_owner or (
            zero.use_multi_rank_bucket_allreduce and total <= zero.reduce_bucket_size
        ):
            yield Call(total, bucket)
            return
        shares: Counter[int] = Counter()
        for pieces in (self.ownership[tensor].pieces() for tensor in bucket):
            shares.update(dict(zip(pieces.rank.tolist(), pieces.elements.tolist(), strict=True)))
        own = self.ownership.by_owner(bucket)
        if not zero.use_multi_rank_bucket_allreduce:
            yield from (Call(n, own[owner], (owner,), owner) for owner, n in shares.items())
            return
        owners, filled = [], 0  # An oversized gradient is cut at its owners' boundaries.
        for owner, elements in shares.items():
            owners.append(owner)
            filled, total = filled + elements, total - elements
            if filled > zero.reduce_bucket_size or not total:
                yield Call(filled, bucket, tuple(owners))
                owners, filled = [], 0

    def _offloaded(self, bucket: Tensors) -> Counts:
        """Bytes over PCIe: to and from the host's accumulator, then in fp32 for the update."""
        first = self.micro_batch == 0 or self.zero.stage == 1
        width = self.width if first else 2 * self.width
        if self.is_last_micro_batch:
            width = FP32 if first else width + FP32
        return self.ownership.owned(bucket) * width

    def _keep(self, bucket: Tensors) -> None:
        """A rank keeps, whole, every gradient that touches its slice."""
        if self.offloads or (self.accumulates_wide and (self.kept or self.arrived)):
            size = None
        elif self.accumulates_wide:
            size = self.ownership.stored(self.model.trainable) * FP32
        elif self.zero.contiguous_gradients:  # One buffer for all, made for the first of them.
            size = np.where(self.ownership.touched(bucket), self.unallocated, 0)
            self.unallocated = self.unallocated - size
        else:
            self.drop_gradients(bucket)
            size = self.ownership.touched(bucket, whole=True) * self.width
        if size is not None and size.any():
            self.arrived.append(self.out.allocate("owned gradients", Category.GRADIENT, size))
        self.drop_gradients(bucket)

    def update(self) -> None:
        self.measure(self.groups, overflow=self.precision.parameter != "fp32")
        for tensors in self.groups:
            used_up = self.kept if tensors is self.groups[-1] else ()
            self.update_piece(tensors, self.precision.gradient_bytes, used_up)
        self.kept = []
        if self.offloads:
            self.out.copy(
                "parameters to device",
                self.ownership.stored(self.model.trainable) * self.width,
                "pcie",
            )
        self.gather_groups()


class ZeroOne(PartitionedGradients):
    """Stage 1: only the last micro-batch is reduced, and after backward unless `overlap_comm`."""

    def gradient_ready(self, tensor: Tensor) -> None:
        self.allocate_buffer()
        if self.is_last_micro_batch and self.zero.overlaps:
            self.add_to_bucket(tensor)

    def after_backward(self) -> None:
        if not self.is_last_micro_batch:
            return
        for tensors in () if self.zero.overlaps else self.groups:
            for tensor in tensors:
                self.add_to_bucket(tensor)
        super().after_backward()
