"""When DeepSpeed reduces and gathers in stages 0 to 2, where each group is one flat buffer.

The engine and the gradient bucket serve stage 3 too.

Start-up has two more peaks, both from DeepSpeed's source. With offload, a rank clones its partition
on the device before it moves it, where releases before 0.18.3 clone on the host. And a device
without room for a second copy of a parameter group has it flattened on the host, in two copies.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from zsim.frameworks.deepspeed.options import ZeroConfig
from zsim.io.units import format_bytes
from zsim.job.job import Job
from zsim.job.layout import Layout, map_of, partition_of, shard_ranks
from zsim.mesh import Counts
from zsim.model.precision import FP32, WIDTHS
from zsim.model.tensors import Tensor, Tensors, elements_of
from zsim.program.operations import COMMUNICATION, Allocate, Category, Effect, Timed
from zsim.training import comm
from zsim.training.gradients import Gradients
from zsim.training.hooks import Hooks, PassContext
from zsim.training.stage import Stage

_NORM_WIDTH = 8  # Each gradient is cast to float64 for its norm.
_ALIGNMENT_BYTES = 16
_ENGINE_BUCKET = 500_000_000  # Fixed, whatever reduce_bucket_size says.


class DeepSpeedEngine(Stage):
    """Lays a job out as the ds_config says. `request` goes to the partition `strategy`."""

    def __init__(self, job: Job, strategy: str, **request: Any) -> None:
        self.zero: ZeroConfig = job.options.zero_optimization
        stage, precision = self.zero.stage, job.precision
        partition = partition_of(job, strategy, fixed=True)
        is_fp32 = precision.parameter == "fp32"
        offloads_parameters = stage == 3 and self.zero.offload_param.device != "none"
        layout = Layout(
            job,
            stage,
            partition,
            map_of(job, partition, shard_ranks(job, stage, hybrid=False), **request),
            # ZeRO keeps a master even in fp32.
            master_width=FP32 if stage and is_fp32 else precision.master_bytes,
            state_space="host" if stage and self.zero.offloads_optimizer else "device",
            parameter_space="host" if offloads_parameters else "device",
            master_is_parameter=stage == 3 and is_fp32 and not self.zero.offloads_optimizer,
            optimizer_sees="flat groups" if stage else "tensors",
        )
        super().__init__(job, layout)
        self.width = precision.parameter_bytes
        self.wire_width = WIDTHS[job.options.communication_data_type or precision.parameter]
        """The bytes per element of a gradient as it is made, and as it is reduced."""
        self.offloads = layout.state_space == "host"
        self.groups = [group.trainable for group in job.groups if group.trainable]

    def measure(self, pieces: list[Tensors], overflow: bool) -> None:
        """Agree on the gradient's norm, piece by piece, and on `overflow` if asked."""
        if not self.offloads:
            largest = self.ownership.largest(self.model.trainable)
            self.out.scratch("float64 copy for the norm", Category.TEMPORARY, largest * _NORM_WIDTH)
        wanted = self.zero.compute_grad_norm or self.job.settings.optimizer.clip_norm
        self.optimizer.clip_sharded_gradients(pieces if wanted else [], overflow)

    def update_piece(
        self, tensors: Tensors, gradient_width: int, used_up: Sequence[Allocate] = ()
    ) -> None:
        """Update some tensors from one flat fp32 gradient, which is cast from a flat copy.

        The gradients that are `used_up` by that are freed before the optimizer runs.
        """
        out, share = self.out, self.ownership.stored(tensors)
        flat = None
        if not self.offloads:
            flat = out.allocate("flat fp32 gradient", Category.TEMPORARY, share * FP32)
            if gradient_width != FP32:
                out.scratch("flat gradient", Category.TEMPORARY, share * gradient_width)
            moved = int(share.max()) * (FP32 + gradient_width)
            self.copy_on_device("flatten and cast gradients", moved)
        out.free(*used_up)
        self.optimizer.step(tensors)
        out.free(flat)


class FlatEngine(DeepSpeedEngine):
    """Keeps the parameters whole, in one flat buffer for each group."""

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
        width = job.precision.parameter_bytes
        alignment = _ALIGNMENT_BYTES // width if zero.parameter_alignment else 1
        super().__init__(
            job, "slice", flats=flats, flat_multiple=2 * ranks, tensor_alignment=alignment
        )

    def allocate_weights(self) -> None:
        """Allocate the parameters and the master copy."""
        frozen = self.precision.weight_bytes(self.model.frozen)
        size = self.padded_bytes(self.model.trainable) + frozen
        self.out.allocate("parameters", Category.PARAMETER, size)
        if self.layout.zero_stage:
            self._flatten_and_partition(size)
        self.optimizer.allocate_master()

    def all_gather_groups(self) -> None:
        """Bring each group's updated slices to every rank, one group after the other."""
        for tensors in self.groups:
            size = self.ownership.padded_elements(tensors) * self.width
            self.out.wait(comm.all_gather(self, tensors, size))

    def _flatten_and_partition(self, parameters: int) -> None:
        """Write the temporaries of a rank whose device holds `parameters` bytes of weights.

        A group is flattened on the device only if there is room, so that copy is left out.
        """
        out, device = self.out, self.job.cluster.device
        flat = max(map(self.padded_bytes, self.groups))
        room = device.memory - device.reserve - parameters
        if flat > room and not device.unified_memory:  # The tensors and their flat copy.
            out.scratch("group flattened on the host", Category.TEMPORARY, 2 * flat, "host")
        if not self.offloads:  # The clone is then smaller than the moments that follow.
            return
        clone = flat // self.ownership.ranks
        out.scratch("clone of the rank's partition", Category.TEMPORARY, clone)
        if 0 <= room < device.with_margin(parameters + clone, clone) - parameters:
            self.job.remarks.warnings.append(
                f"At start-up DeepSpeed clones {format_bytes(clone)} of weights on the device "
                "before it offloads them. Releases before 0.18.3 clone on the host, and do not "
                "have this peak."
            )


class GradientBucket:
    """Gradients collect here during backward, and are given to `send` when the bucket is full."""

    def __init__(
        self, zero: ZeroConfig, gradients: Gradients, send: Callable[[PassContext, Tensors], None]
    ) -> None:
        self.zero, self.gradients, self.send = zero, gradients, send
        self.tensors: list[Tensor] = []
        self.elements = 0

    def add(self, ctx: PassContext, tensor: Tensor) -> None:
        """Add a gradient. The bucket leaves first if that would overfill it."""
        cap = self.zero.reduce_bucket_size
        if self.elements + tensor.elements > cap:
            self.flush(ctx)
        self.tensors.append(tensor)
        self.elements += tensor.elements
        if self.zero.contiguous_gradients and tensor.elements <= cap:  # It is copied in.
            self.gradients.free([tensor])

    def flush(self, ctx: PassContext) -> None:
        """Send what the bucket holds."""
        if self.tensors:
            self.send(ctx, tuple(self.tensors))
        self.tensors, self.elements = [], 0


class BucketPart(NamedTuple):
    """One collective reduces this part of a bucket."""

    elements: int
    tensors: Tensors
    owners: tuple[int, ...] | None = None
    root: int | None = None


class EngineAllReduceHooks(Hooks):
    """In stage 0 the engine itself all-reduces whole gradients, after the last backward.

    So it does for `BF16_Optimizer`: stage 1 with bf16 weights and an fp32 gradient of each group.
    """

    stage: FlatEngine

    def __init__(self, engine: FlatEngine) -> None:
        super().__init__(engine, Gradients(engine, engine.width))
        self.is_bf16_optimizer = engine.zero.stage == 1

    def start(self) -> None:
        engine = self.stage
        engine.allocate_weights()
        if self.is_bf16_optimizer:
            size = engine.padded_elements(engine.model.trainable) * FP32
            self.out.allocate("fp32 gradients", Category.GRADIENT, size)

    def after_pass(self, ctx: PassContext) -> None:
        if ctx.kind != "B" or not ctx.is_last:
            return
        engine = self.stage
        parts = engine.groups if self.is_bf16_optimizer else [(t,) for t in engine.model.trainable]
        bucket: Tensors = ()
        filled = 0
        for part in parts:
            bucket, filled = bucket + part, filled + engine.padded_elements(part)
            if filled > _ENGINE_BUCKET or part is parts[-1]:
                self._all_reduce(bucket, filled)
                bucket, filled = (), 0

    def update(self) -> None:
        engine = self.stage
        engine.optimizer.clip_whole_gradients()
        if self.is_bf16_optimizer:
            engine.optimizer.step()
            engine.all_gather_groups()
        else:
            size = engine.layout.master_bytes()
            flat = self.out.allocate("flat fp32 gradient", Category.TEMPORARY, size)
            if engine.layout.master_width:
                self.gradients.free()
            engine.optimizer.step()
            self.out.free(flat)
        self.gradients.free()

    def _all_reduce(self, bucket: Tensors, elements: int) -> None:
        engine, wire_width = self.stage, self.stage.wire_width
        size = elements * sum({engine.precision.gradient_bytes, wire_width})
        flat = self.out.allocate("flattened bucket", Category.COMMUNICATION, size)
        engine.copy_on_device("flatten the bucket", size)
        self.out.wait(comm.all_reduce(engine, bucket, elements * wire_width, releases=(flat,)))


class Stage1And2Hooks(Hooks):
    """Stage 2 reduces every micro-batch during backward, and ranks keep what touches their slice.

    Stage 1 reduces only the last micro-batch, and after its backward unless `overlap_comm` is set.
    """

    stage: FlatEngine

    def __init__(self, engine: FlatEngine) -> None:
        super().__init__(engine, Gradients(engine, engine.width))
        self.bucket = GradientBucket(engine.zero, self.gradients, self._reduce)
        self.accumulates_wide = engine.precision.gradient_bytes > engine.width
        self.buffer: Allocate | None = None
        self.in_flight: Timed | None = None
        self.kept: list[Allocate] = []
        """The step's reduced gradients."""
        self.arrived: list[Allocate] = []
        """This micro-batch's reduced gradients, which are added to the kept ones as it ends."""
        touched = engine.ownership.touched(engine.model.trainable, whole=True)
        self.touched_bytes = self.unallocated = touched * engine.width

    def start(self) -> None:
        engine = self.stage
        engine.allocate_weights()
        if not engine.offloads:
            return
        accumulates = engine.job.settings.training.accumulation > 1
        width = FP32 + engine.width + accumulates * engine.precision.gradient_bytes
        size = engine.ownership.stored(engine.model.trainable) * width
        self.out.allocate("gradients and staging", Category.GRADIENT, size, "host")
        if engine.zero.offload_optimizer.pin_memory:
            # The master, its gradient, the 16-bit staging copy and the accumulator.
            widths = [FP32, FP32, engine.width] + [engine.width] * accumulates
            shares = (int(engine.ownership.stored(group).max()) for group in engine.groups)
            engine.allocate_pinned_rounding(n * w for n in shares for w in widths)

    def gradient_ready(self, ctx: PassContext, tensor: Tensor) -> None:
        zero = self.stage.zero
        if zero.contiguous_gradients and not self.buffer:
            size = zero.reduce_bucket_size * self.stage.width * (1 + zero.overlaps)
            self.buffer = self.out.allocate("gradient bucket", Category.COMMUNICATION, size)
        if zero.stage == 2 or (ctx.is_last and zero.overlaps):
            self.bucket.add(ctx, tensor)

    def after_pass(self, ctx: PassContext) -> None:
        zero = self.stage.zero
        if ctx.kind != "B" or not (zero.stage == 2 or ctx.is_last):
            return
        for tensors in self.stage.groups if zero.stage == 1 and not zero.overlaps else ():
            for tensor in tensors:
                self.bucket.add(ctx, tensor)
        self.bucket.flush(ctx)
        self.out.wait(self.in_flight)
        self.out.free(self.buffer, *(self.arrived if self.kept else ()))
        self.kept = self.kept or self.arrived
        self.buffer = self.in_flight = None
        self.arrived, self.unallocated = [], self.touched_bytes

    def update(self) -> None:
        engine = self.stage
        engine.measure(engine.groups, overflow=engine.precision.parameter != "fp32")
        for tensors in engine.groups:
            used_up = self.kept if tensors is engine.groups[-1] else ()
            engine.update_piece(tensors, engine.precision.gradient_bytes, used_up)
        self.kept = []
        if engine.offloads:
            size = engine.ownership.stored(engine.model.trainable) * engine.width
            self.out.copy("parameters to device", size, "pcie")
        engine.all_gather_groups()

    def _reduce(self, ctx: PassContext, bucket: Tensors) -> None:
        engine, out, zero = self.stage, self.out, self.stage.zero
        out.wait(self.in_flight)
        parts = list(self._parts(bucket))
        in_place = zero.contiguous_gradients and not zero.reduce_scatter
        copy_width = 0 if in_place else engine.width
        if engine.wire_width != engine.width:
            copy_width += engine.wire_width
        size = max(part.elements for part in parts) * copy_width
        flat = out.allocate("flattened bucket", Category.COMMUNICATION, size)
        engine.copy_on_device("fill the bucket", elements_of(bucket) * (engine.width + copy_width))
        for part in parts:
            self.in_flight = out.collective(
                "gradients",
                "all_reduce" if part.root is None else "reduce",
                part.elements * engine.wire_width,
                engine.job.cluster.world,
                effect=Effect.GRADIENT,
                tensors=part.tensors,
                root=part.root,
                owners=part.owners,
                releases=(flat,) if part is parts[-1] else (),
            )
        if engine.offloads:
            moved = self._offloaded(ctx, bucket)
            self.in_flight = out.copy("gradients to host", moved, "pcie", stream=COMMUNICATION)
        if not zero.overlaps:
            out.wait(self.in_flight)
        self._keep(bucket)

    def _parts(self, bucket: Tensors) -> Iterator[BucketPart]:
        """Yield the whole bucket, or the parts of it that are reduced for their owners alone."""
        zero, total = self.stage.zero, elements_of(bucket)
        by_owner = zero.contiguous_gradients and zero.reduce_scatter and total
        fits = total <= zero.reduce_bucket_size
        if not by_owner or (zero.use_multi_rank_bucket_allreduce and fits):
            yield BucketPart(total, bucket)
            return
        shares: Counter[int] = Counter()
        for pieces in (self.stage.ownership[tensor].pieces() for tensor in bucket):
            shares.update(dict(zip(pieces.rank.tolist(), pieces.elements.tolist(), strict=True)))
        own = self.stage.ownership.by_owner(bucket)
        if not zero.use_multi_rank_bucket_allreduce:
            yield from (BucketPart(n, own[owner], (owner,), owner) for owner, n in shares.items())
            return
        owners, filled = [], 0  # An oversized gradient is cut at its owners' boundaries.
        for owner, elements in shares.items():
            owners.append(owner)
            filled, total = filled + elements, total - elements
            if filled > zero.reduce_bucket_size or not total:
                yield BucketPart(filled, bucket, tuple(owners))
                owners, filled = [], 0

    def _offloaded(self, ctx: PassContext, bucket: Tensors) -> Counts:
        """Return the bytes that go to and from the host's accumulator, or to its update."""
        engine = self.stage
        first = ctx.is_first or engine.zero.stage == 1
        width = engine.width if first else 2 * engine.width
        if ctx.is_last:
            width = FP32 if first else width + FP32
        return engine.ownership.owned(bucket) * width

    def _keep(self, bucket: Tensors) -> None:
        """Allocate what each rank keeps of a bucket: every gradient that touches its slice."""
        engine = self.stage
        if engine.offloads or (self.accumulates_wide and (self.kept or self.arrived)):
            size = None
        elif self.accumulates_wide:
            size = engine.ownership.stored(engine.model.trainable) * FP32
        elif engine.zero.contiguous_gradients:  # One buffer for all, made for the first of them.
            size = np.where(engine.ownership.touched(bucket), self.unallocated, 0)
            self.unallocated = self.unallocated - size
        else:
            self.gradients.free(bucket)
            size = engine.ownership.touched(bucket, whole=True) * engine.width
        if size is not None and size.any():
            self.arrived.append(self.out.allocate("owned gradients", Category.GRADIENT, size))
        self.gradients.free(bucket)
