"""Stage 3: every tensor is cut, and gathered module by module."""

import math
from collections import deque
from collections.abc import Iterable

from zsim.frameworks.deepspeed.engine import DeepSpeedEngine, GradientBucket
from zsim.frameworks.deepspeed.prefetch import Fetches, plan_fetches
from zsim.io.errors import ScenarioError
from zsim.job.chunks import Chunk
from zsim.job.job import Job
from zsim.job.passes import ModuleCall
from zsim.mesh import RankGroup
from zsim.model.precision import FP32, PACKED_WIDTHS
from zsim.model.tensors import Module, Tensor, Tensors, elements_of
from zsim.program.operations import COMMUNICATION, Allocate, Category, Collective, Effect, Timed
from zsim.scenario.options import KEY
from zsim.training import comm
from zsim.training.gradients import Gradients, fill_buckets
from zsim.training.hooks import Hooks, PassContext

_REDUCTIONS_IN_FLIGHT = 2
_SECONDARY_STREAM = "secondary communication"


class Stage3Hooks(Hooks):
    """Gathers each module's tensors as the prefetcher plans, and reduces every micro-batch."""

    stage: DeepSpeedEngine

    def __init__(self, job: Job) -> None:
        engine = DeepSpeedEngine(job, "tensor-slice", flats=(job.model.tensors,))
        super().__init__(engine, Gradients(engine, engine.width))
        self.ranks = job.cluster.ranks
        self.secondary_group = RankGroup(engine.zero.zero_hpz_partition_size or 1)
        if self.ranks % self.secondary_group.size:
            key = f"{KEY}.zero_optimization.zero_hpz_partition_size"
            raise ScenarioError(f"must divide the {self.ranks} ranks", key)
        if not engine.zero.gather_16bit_weights_on_model_save:
            engine.gather_obstacle = (
                "stage 3 needs stage3_gather_16bit_weights_on_model_save for this; or use "
                "checkpoint.export offline"
            )
        self.offloads_parameters = engine.layout.parameter_space == "host"
        self.bucket = GradientBucket(engine.zero, self.gradients, self._reduce)
        self.padded = {t: engine.padded_elements((t,)) for t in job.model.tensors}
        self.persistent = self._persistent()
        self.fetches: dict[ModuleCall, Fetches] = {}
        self.saving: set[ModuleCall] = set()
        self.whole: dict[Tensor, Allocate] = {}
        self.saved: dict[Module, Allocate] = {}
        self.arriving: dict[Tensor, Collective] = {}
        self.secondary: dict[Tensor, Allocate] = {}
        self.reductions: deque[Timed] = deque()

    def _persistent(self) -> Tensors:
        chosen, room = [], self.stage.zero.model_persistence_threshold
        for tensor in self.stage.model.tensors:
            if tensor.elements <= min(self.stage.zero.param_persistence_threshold, room):
                chosen.append(tensor)
                room -= tensor.elements
        return tuple(chosen)

    def start(self) -> None:
        out, state_space = self.out, self.stage.layout.state_space
        if any(t.dtype in PACKED_WIDTHS for t in self.stage.model.frozen):  # It skips zero.Init.
            size = self._bytes(self.stage.model.tensors)
            out.scratch("quantized model before it is cut", Category.PARAMETER, size)
        shard = self.stage.precision.weight_bytes(
            self.stage.model.tensors, self.stage.ownership.stored
        )
        out.allocate(
            "parameter shard", Category.PARAMETER, shard, self.stage.layout.parameter_space
        )
        width = self.stage.precision.gradient_bytes + FP32 * self.stage.offloads
        out.allocate(
            "gradient shard",
            Category.GRADIENT,
            self.stage.ownership.stored(self.stage.model.trainable) * width,
            state_space,
        )
        self.stage.optimizer.allocate_master()
        self._pin()
        if self.stage.zero.contiguous_gradients:
            out.allocate(
                "gradient bucket",
                Category.COMMUNICATION,
                self.stage.zero.reduce_bucket_size * self.stage.width,
            )
        out.allocate("persistent parameters", Category.PARAMETER, self._bytes(self.persistent))
        self._gather_persistent()

    def _pin(self) -> None:
        blocks: list[int] = []
        freed: list[int] = []
        if self.stage.offloads and self.stage.zero.offload_optimizer.pin_memory:
            blocks += [
                self._share(piece) * FP32 for piece in self._sub_groups()
            ] * 2  # Master, gradient.
            blocks.append(
                self._share(self.stage.model.trainable) * self.stage.precision.gradient_bytes
            )
        if (
            self.offloads_parameters
        ):  # Each group's flat buffer is pinned, whatever the config says.
            blocks += [self._share(group) * self.stage.width for group in self.stage.groups]
        if self.offloads_parameters and self.stage.zero.offload_param.pin_memory:
            # zero.Init pins each tensor's shard; trainable ones then move to the flat buffer.
            on_device = set(self.persistent)
            for tensor in (t for t in self.stage.model.tensors if t not in on_device):
                (freed if tensor.trainable else blocks).append(self._bytes((tensor,)) // self.ranks)
        self.stage.allocate_pinned_rounding(blocks, freed)

    def _share(self, tensors: Iterable[Tensor]) -> int:
        return sum(self.padded[t] for t in tensors) // self.ranks

    def _sub_groups(self) -> list[Tensors]:
        limit = self.stage.zero.sub_group_size
        return [
            piece
            for tensors in self.stage.groups
            for piece in fill_buckets(tensors, limit, size=lambda t: self._share([t]))
        ]

    def _calls_that_save_weights(self, chunk: Chunk) -> set[ModuleCall]:
        """PyTorch's own linear function saves a view of the weight, which outlives the release."""
        if self.stage.zero.memory_efficient_linear:
            return set()
        last: dict[Module, ModuleCall] = {}
        saving = set()
        for segment_pass in (*chunk.forward, *chunk.backward):
            for call in (call for call in segment_pass.calls if call.module.kind == "linear"):
                if call.kind == "backward":
                    saving.add(last[call.module])
                else:
                    last[call.module] = call
        return saving

    def before_pass(self, ctx: PassContext) -> None:
        if ctx.chunk.forward[0].calls[0] not in self.fetches:
            self.fetches |= plan_fetches(ctx.chunk, self.stage.zero, set(self.persistent))
            self.saving |= self._calls_that_save_weights(ctx.chunk)

    def before_module(self, ctx: PassContext, call: ModuleCall) -> None:
        fetches = self.fetches[call]
        for tensors in (*fetches.ahead, fetches.missing):
            self._gather(tensors)
        for tensor in call.module.tensors:
            if gather := self.arriving.get(tensor):
                self.out.wait(gather)
                if len(gather.tensors) > 1:  # Copied out of one coalesced buffer.
                    self.out.scratch("all-gather buffer", Category.COMMUNICATION, gather.bytes)
                for arrived in gather.tensors:
                    del self.arriving[arrived]
        self._gather(fetches.prefetch)

    def after_module(self, ctx: PassContext, call: ModuleCall) -> None:
        released = self.fetches[call].release
        for tensor in released if self.secondary_group.size > 1 else ():
            if tensor not in self.secondary:
                size = self._bytes((tensor,)) // self.secondary_group.size
                self.secondary[tensor] = self.out.allocate(
                    "secondary shard", Category.PARAMETER, size
                )
        self.out.free(*map(self.whole.pop, released), drops=released)
        if call in self.saving and (weights := tuple(t for t in released if len(t.shape) > 1)):
            self.saved[call.module] = self.out.allocate(
                "weights saved for backward", Category.PARAMETER, self._bytes(weights)
            )
        elif call.kind == "backward" and call.module in self.saved:
            self.out.free(self.saved.pop(call.module))

    def gradient_ready(self, ctx: PassContext, tensor: Tensor) -> None:
        self.bucket.add(ctx, tensor)

    def _reduce(self, ctx: PassContext, bucket: Tensors) -> None:
        out, zero, releases = self.out, self.stage.zero, self.gradients.take(bucket)
        padded = sum(self.padded[t] for t in bucket)
        self.stage.copy_on_device(
            "fill the bucket", padded * (self.stage.width + self.stage.wire_width)
        )
        if (
            zero.contiguous_gradients
            and not zero.reduce_scatter
            and elements_of(bucket) <= zero.reduce_bucket_size
        ):
            last: Timed = comm.all_reduce(
                self.stage, bucket, elements_of(bucket) * self.stage.wire_width, releases=releases
            )
        else:
            flat = out.allocate(
                "flattened bucket", Category.COMMUNICATION, padded * self.stage.wire_width
            )
            (last,) = comm.reduce_scatter(
                self.stage, bucket, padded * self.stage.wire_width, releases=(flat, *releases)
            )
        if self.stage.offloads:
            width = self.stage.width if ctx.is_first else 2 * self.stage.width
            if ctx.is_last:
                width += FP32
            last = out.copy(
                "gradients to host", padded // self.ranks * width, "pcie", stream=COMMUNICATION
            )
        self.reductions.append(last)
        if len(self.reductions) > _REDUCTIONS_IN_FLIGHT * zero.overlaps:
            out.wait(self.reductions.popleft())

    def after_pass(self, ctx: PassContext) -> None:
        self.bucket.flush(ctx)
        self.out.wait(*self.reductions)
        self.reductions.clear()

    def update(self) -> None:
        pieces = self._sub_groups()
        self.stage.measure(pieces, overflow=False)
        for tensors in pieces:
            self.stage.update_piece(tensors, self.stage.precision.gradient_bytes)
            if self.stage.offloads != self.offloads_parameters:
                name = "parameters to device" if self.stage.offloads else "parameters to host"
                self.out.copy(name, self._bytes(tensors) // self.ranks, "pcie")
        self.out.free(*self.secondary.values())
        self.secondary = {}
        self._gather_persistent()

    def _gather_persistent(self) -> None:
        self.out.wait(*[self._from_owners((tensor,)) for tensor in self.persistent][-1:])

    def _gather(self, tensors: Tensors) -> None:
        for tensor in tensors:
            self.whole[tensor] = self.out.allocate(
                "gathered parameters", Category.PARAMETER, self._bytes((tensor,))
            )
        if cached := tuple(t for t in tensors if t in self.secondary):
            gather = self.out.collective(
                "parameters",
                "all_gather",
                self._bytes(cached),
                self.secondary_group,
                _SECONDARY_STREAM,
                effect=Effect.CACHED_PARAMETER,
                tensors=cached,
            )
            self.arriving |= dict.fromkeys(cached, gather)
        if rest := tuple(t for t in tensors if t not in self.secondary):
            self.arriving |= dict.fromkeys(rest, self._from_owners(rest))

    def _from_owners(self, tensors: Tensors) -> Collective:
        size = self._bytes(tensors)
        if not self.offloads_parameters:
            return comm.all_gather(self.stage, tensors, size)
        upload = self.out.copy(
            "parameters to device", size // self.ranks, "pcie", stream="to device"
        )
        return comm.all_gather(self.stage, tensors, size, after=(upload,))

    def _bytes(self, tensors: Tensors) -> int:
        return math.ceil(sum(self.padded[t] * self.stage.precision.width_of(t) for t in tensors))
