"""When DeepSpeed gathers and reduces in stage 3, where every tensor is cut and is prefetched.

It prefetches from step 1, where the real one first traces a step. With an offload `ratio` below 1,
the first sub-groups stay on the device; their count is rounded down, so a rank with a single one
still offloads all of it. With `offload_param`, the blocks that `zero.Init` pinned stay in PyTorch's
cache. A quantized model is first whole on every device, since transformers skips `zero.Init` for
it.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from zsim.frameworks.deepspeed.hooks import DeepSpeedEngine, GradientBucket
from zsim.frameworks.deepspeed.options import ZeroConfig
from zsim.io.errors import ScenarioError
from zsim.job.chunks import Chunk
from zsim.job.job import Job
from zsim.job.passes import ModuleCall
from zsim.mesh import RankGroup
from zsim.model.precision import FP32, PACKED_WIDTHS
from zsim.model.tensors import Module, Tensor, Tensors, elements_of
from zsim.program.operations import (
    COMMUNICATION,
    Allocate,
    Category,
    Collective,
    Effect,
    Space,
    Timed,
)
from zsim.scenario.options import KEY
from zsim.training import comm
from zsim.training.gradients import Gradients, fill_buckets
from zsim.training.hooks import Hooks, PassContext
from zsim.training.optimizer import Optimizer

_REDUCTIONS_IN_FLIGHT = 2
_SECONDARY_STREAM = "secondary communication"


class Fetches(NamedTuple):
    """Lists what is gathered and released around one module's call, in this order."""

    ahead: list[Tensors]
    """Prefetches made as its enclosing modules are entered."""
    missing: Tensors
    """Its own tensors that no one has asked for yet."""
    prefetch: Tensors
    release: Tensors
    """The tensors that are freed after the module has run."""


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
        pieces, ratio = self._sub_groups(), engine.zero.offload_optimizer.ratio
        self.not_offloaded = pieces[: int((1 - ratio) * len(pieces))] if engine.offloads else []
        """Under a partial offload, the state of these sub-groups stays on the device."""
        self.device_optimizer = _device_optimizer(engine) if self.not_offloaded else None
        self.fetches: dict[ModuleCall, Fetches] = {}
        self.calls_that_save: set[ModuleCall] = set()
        self.unsharded: dict[Tensor, Allocate] = {}
        self.saved_weights: dict[Module, Allocate] = {}
        self.arriving: dict[Tensor, Collective] = {}
        self.secondary_shards: dict[Tensor, Allocate] = {}
        self.reductions: deque[Timed] = deque()

    def start(self) -> None:
        engine, out, model, layout = self.stage, self.out, self.stage.model, self.stage.layout
        if any(t.dtype in PACKED_WIDTHS for t in model.frozen):  # It skips zero.Init.
            size = self._bytes(model.tensors)
            out.scratch("quantized model before it is cut", Category.PARAMETER, size)
        shard = engine.precision.weight_bytes(model.tensors, engine.ownership.stored)
        out.allocate("parameter shard", Category.PARAMETER, shard, layout.parameter_space)
        width = engine.precision.gradient_bytes + FP32 * (
            engine.offloads and not self.not_offloaded
        )
        shard = engine.ownership.stored(model.trainable) * width
        out.allocate("gradient shard", Category.GRADIENT, shard, layout.state_space)
        if self.not_offloaded:
            self._allocate_split_state()
        else:
            engine.optimizer.allocate_master()
        self._pin()
        if engine.zero.contiguous_gradients:
            size = engine.zero.reduce_bucket_size * engine.width
            out.allocate("gradient bucket", Category.COMMUNICATION, size)
        self._allocate("persistent parameters", self.persistent)
        self._gather_persistent()

    def before_pass(self, ctx: PassContext) -> None:
        if ctx.chunk.forward[0].calls[0] not in self.fetches:
            self.fetches |= _plan_fetches(ctx.chunk, self.stage.zero, set(self.persistent))
            self.calls_that_save |= self._calls_that_save_weights(ctx.chunk)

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

    def gradient_ready(self, ctx: PassContext, tensor: Tensor) -> None:
        self.bucket.add(ctx, tensor)

    def after_module(self, ctx: PassContext, call: ModuleCall) -> None:
        released = self.fetches[call].release
        for tensor in released if self.secondary_group.size > 1 else ():
            if tensor not in self.secondary_shards:
                size = self._bytes((tensor,)) // self.secondary_group.size
                self.secondary_shards[tensor] = self.out.allocate(
                    "secondary shard", Category.PARAMETER, size
                )
        self.out.free(*map(self.unsharded.pop, released), drops=released)
        if call in self.calls_that_save and (
            weights := tuple(t for t in released if len(t.shape) > 1)
        ):
            self.saved_weights[call.module] = self._allocate("weights saved for backward", weights)
        elif call.kind == "backward" and call.module in self.saved_weights:
            self.out.free(self.saved_weights.pop(call.module))

    def after_pass(self, ctx: PassContext) -> None:
        self.bucket.flush(ctx)
        self.out.wait(*self.reductions)
        self.reductions.clear()

    def update(self) -> None:
        engine = self.stage
        pieces = self._sub_groups()
        engine.measure(pieces, overflow=False)
        for tensors in pieces:
            on_host = engine.offloads and tensors not in self.not_offloaded
            if self.device_optimizer and not on_host:
                self.device_optimizer.step(tensors)
            else:
                engine.update_piece(tensors, engine.precision.gradient_bytes)
            if on_host != self.offloads_parameters:
                name = "parameters to device" if on_host else "parameters to host"
                self.out.copy(name, self._bytes(tensors) // self.ranks, "pcie")
        self._free_secondary_shards()
        self._gather_persistent()

    def after_evaluation(self) -> None:
        self._free_secondary_shards()

    def _free_secondary_shards(self) -> None:
        self.out.free(*self.secondary_shards.values())
        self.secondary_shards = {}

    def _allocate_split_state(self) -> None:
        """Allocate each sub-group's master copy, and the fp32 gradient that stays beside it."""
        for piece in self._sub_groups():
            space: Space = "device" if piece in self.not_offloaded else "host"
            size = self._share(piece) * FP32
            self.out.allocate("master copy", Category.MASTER, size, space)
            self.out.allocate("flat fp32 gradient", Category.GRADIENT, size, space)

    def _gather(self, tensors: Tensors) -> None:
        """Start to gather tensors, from their secondary shards where those exist."""
        for tensor in tensors:
            self.unsharded[tensor] = self._allocate("gathered parameters", (tensor,))
        if cached := tuple(t for t in tensors if t in self.secondary_shards):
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
        if rest := tuple(t for t in tensors if t not in self.secondary_shards):
            self.arriving |= dict.fromkeys(rest, self._from_owners(rest))

    def _gather_persistent(self) -> None:
        self.out.wait(*[self._from_owners((tensor,)) for tensor in self.persistent][-1:])

    def _from_owners(self, tensors: Tensors) -> Collective:
        size = self._bytes(tensors)
        if not self.offloads_parameters:
            return comm.all_gather(self.stage, tensors, size)
        shard = size // self.ranks
        upload = self.out.copy("parameters to device", shard, "pcie", stream="to device")
        return comm.all_gather(self.stage, tensors, size, after=(upload,))

    def _reduce(self, ctx: PassContext, bucket: Tensors) -> None:
        engine, out, zero = self.stage, self.out, self.stage.zero
        releases, elements = self.gradients.take(bucket), elements_of(bucket)
        padded = sum(self.padded[t] for t in bucket)
        engine.copy_on_device("fill the bucket", padded * (engine.width + engine.wire_width))
        in_place = zero.contiguous_gradients and not zero.reduce_scatter
        if in_place and elements <= zero.reduce_bucket_size:
            size = elements * engine.wire_width
            last: Timed = comm.all_reduce(engine, bucket, size, releases=releases)
        else:
            size = padded * engine.wire_width
            flat = out.allocate("flattened bucket", Category.COMMUNICATION, size)
            (last,) = comm.reduce_scatter(engine, bucket, size, releases=(flat, *releases))
        if engine.offloads:
            width = engine.width * (1 if ctx.is_first else 2) + FP32 * ctx.is_last
            size = padded // self.ranks * width
            last = out.copy("gradients to host", size, "pcie", stream=COMMUNICATION)
        self.reductions.append(last)
        if len(self.reductions) > _REDUCTIONS_IN_FLIGHT * zero.overlaps:
            out.wait(self.reductions.popleft())

    def _persistent(self) -> Tensors:
        """Return the small tensors that stay gathered between uses."""
        chosen, room = [], self.stage.zero.model_persistence_threshold
        for tensor in self.stage.model.tensors:
            if tensor.elements <= min(self.stage.zero.param_persistence_threshold, room):
                chosen.append(tensor)
                room -= tensor.elements
        return tuple(chosen)

    def _calls_that_save_weights(self, chunk: Chunk) -> set[ModuleCall]:
        """Return the calls in which `F.linear` saves the weight, which outlives its release."""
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

    def _pin(self) -> None:
        """Allocate what the host loses to the rounding of pinned blocks."""
        engine = self.stage
        blocks: list[int] = []
        freed: list[int] = []
        if engine.offloads and engine.zero.offload_optimizer.pin_memory:
            masters = [
                self._share(piece) * FP32 for piece in self._sub_groups()[len(self.not_offloaded) :]
            ]
            blocks += masters * 2  # Each has an fp32 gradient.
            blocks.append(self._share(engine.model.trainable) * engine.precision.gradient_bytes)
        if self.offloads_parameters:  # Each group's flat buffer is pinned, whatever is configured.
            blocks += [self._share(group) * engine.width for group in engine.groups]
        if self.offloads_parameters and engine.zero.offload_param.pin_memory:
            # zero.Init pins each tensor's shard; trainable ones then move to the flat buffer.
            on_device = set(self.persistent)
            for tensor in (t for t in engine.model.tensors if t not in on_device):
                (freed if tensor.trainable else blocks).append(self._bytes((tensor,)) // self.ranks)
        engine.allocate_pinned_rounding(blocks, freed)

    def _sub_groups(self) -> list[Tensors]:
        limit = self.stage.zero.sub_group_size
        return [
            piece
            for tensors in self.stage.groups
            for piece in fill_buckets(tensors, limit, size=lambda t: self._share([t]))
        ]

    def _share(self, tensors: Iterable[Tensor]) -> int:
        return sum(self.padded[t] for t in tensors) // self.ranks

    def _allocate(self, name: str, tensors: Tensors) -> Allocate:
        return self.out.allocate(name, Category.PARAMETER, self._bytes(tensors))

    def _bytes(self, tensors: Tensors) -> int:
        return math.ceil(sum(self.padded[t] * self.stage.precision.width_of(t) for t in tensors))


def _device_optimizer(engine: DeepSpeedEngine) -> Optimizer:
    """Return PyTorch's own AdamW, which updates the sub-groups that are not offloaded."""
    settings = engine.job.settings
    optimizer = settings.optimizer.model_copy(update={"implementation": "foreach"})
    job = replace(engine.job, settings=settings.model_copy(update={"optimizer": optimizer}))
    return Optimizer([replace(engine.layout, job=job, state_space="device")], engine.out)


def _plan_fetches(
    chunk: Chunk, zero: ZeroConfig, persistent: set[Tensor]
) -> dict[ModuleCall, Fetches]:
    """Return the fetches of every module call in one micro-batch, as DeepSpeed's trace has them."""
    trace = list(_trace(chunk))
    steps = [call.module.tensors if call else () for call in trace]
    coordinator = _Coordinator(steps, zero, persistent)
    fetches = {}
    ahead: list[Tensors] = []
    for step, call in enumerate(trace):
        missing, prefetch = coordinator.fetch(step), coordinator.prefetch(step)
        if call:
            fetches[call] = Fetches(ahead, missing, prefetch, coordinator.release(step))
            ahead = []
        elif prefetch:
            ahead.append(prefetch)
    return fetches


def _trace(chunk: Chunk) -> Iterator[ModuleCall | None]:
    """Yield every module that one micro-batch enters, and None for one that only holds others."""
    for passes in (chunk.forward, chunk.backward):
        inside: set[str] = set()
        for call in (call for segment_pass in passes for call in segment_pass.calls):
            parts = call.module.name.split(".")
            # A list of numbered modules is never called itself.
            around = {".".join(parts[:n]) for n in range(len(parts)) if not parts[n].isdigit()}
            yield from [None] * len(around - inside)
            yield call
            inside = around


class _Coordinator:
    """Follows `PartitionedParameterCoordinator` through the `steps` of a trace."""

    def __init__(self, steps: list[Tensors], zero: ZeroConfig, persistent: set[Tensor]) -> None:
        self.steps, self.zero, self.persistent = steps, zero, persistent
        self.queue = [(step, tensor) for step, tensors in enumerate(steps) for tensor in tensors]
        self.position = 0
        self.last_queued_use: dict[Tensor, int] = {}
        self.available, self.live = set(persistent), 0
        self.elements_before = list(accumulate(map(elements_of, steps), initial=0))
        self.next_use: dict[tuple[int, Tensor], int | None] = {}
        upcoming: dict[Tensor, int] = {}
        for step, tensor in reversed(self.queue):
            self.next_use[step, tensor], upcoming[tensor] = upcoming.get(tensor), step

    def fetch(self, step: int) -> Tensors:
        missing = tuple(t for t in self.steps[step] if t not in self.available)
        self.available.update(missing)
        self.live += elements_of(missing)
        return missing

    def prefetch(self, step: int) -> Tensors:
        room = min(self.zero.max_live_parameters - self.live, self.zero.prefetch_bucket_size)
        chosen = []
        while self.position < len(self.queue) and (
            room > 0 or self.queue[self.position][0] <= step
        ):
            use, tensor = self.queue[self.position]
            self.position += 1
            self.last_queued_use[tensor] = use
            if use > step and tensor not in self.available:
                chosen.append(tensor)
                self.available.add(tensor)
                self.live, room = self.live + tensor.elements, room - tensor.elements
        return tuple(chosen)

    def release(self, step: int) -> Tensors:
        released = tuple(t for t in self.steps[step] if not self._stays(step, t))
        self.available.difference_update(released)
        self.live -= elements_of(released)
        return released

    def _stays(self, step: int, tensor: Tensor) -> bool:
        if tensor in self.persistent or self.last_queued_use[tensor] > step + 1:
            return True
        if (use := self.next_use[step, tensor]) is None:
            return False
        distance = self.elements_before[use] - self.elements_before[step + 1]
        return distance < self.zero.max_reuse_distance
