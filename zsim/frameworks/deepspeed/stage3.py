"""Stage 3: every tensor is cut, and gathered module by module."""

import math
from collections import deque
from collections.abc import Iterable

from zsim.errors import ScenarioError
from zsim.frameworks.buckets import closed_after
from zsim.frameworks.deepspeed.common import DeepSpeedLoop
from zsim.frameworks.deepspeed.prefetch import plan_moves
from zsim.frameworks.job import Job
from zsim.frameworks.options import KEY
from zsim.frameworks.pinned import allocate_rounding
from zsim.frameworks.route import ModuleCall
from zsim.mesh import RankGroup
from zsim.model.precision import FP32, PACKED_WIDTHS
from zsim.model.tensors import Module, Tensor, Tensors, elements_of
from zsim.program.operations import COMMUNICATION, Allocate, Category, Collective, Effect, Timed

_REDUCTIONS_IN_FLIGHT = 2
_SECONDARY_STREAM = "secondary communication"


class ZeroThree(DeepSpeedLoop):
    def __init__(self, job: Job) -> None:
        super().__init__(job, "tensor-slice", flats=(job.model.tensors,))
        self.ranks, self.secondary_group = (
            job.cluster.ranks,
            RankGroup(self.zero.zero_hpz_partition_size or 1),
        )
        if self.ranks % self.secondary_group.size:
            key = f"{KEY}.zero_optimization.zero_hpz_partition_size"
            raise ScenarioError(f"must divide the {self.ranks} ranks", key)
        self.offloads_parameters = self.zero.offload_param.device != "none"
        self.parameter_space = "host" if self.offloads_parameters else "device"
        self.padded = {t: self.ownership.padded_elements([t]) for t in self.model.tensors}
        self.persistent = self._persistent()
        self.moves = plan_moves(self.chunk, self.zero, set(self.persistent))
        self.whole: dict[Tensor, Allocate] = {}
        self.saving = self._calls_that_save_weights()
        self.saved: dict[Module, Allocate] = {}
        self.arriving: dict[Tensor, Collective] = {}
        self.secondary: dict[Tensor, Allocate] = {}
        self.reductions: deque[Timed] = deque()

    def _persistent(self) -> Tensors:
        chosen, room = [], self.zero.model_persistence_threshold
        for tensor in self.model.tensors:
            if tensor.elements <= min(self.zero.param_persistence_threshold, room):
                chosen.append(tensor)
                room -= tensor.elements
        return tuple(chosen)

    def start(self) -> None:
        out, state_space = self.out, self.layout.state_space
        if any(t.dtype in PACKED_WIDTHS for t in self.model.frozen):  # It skips zero.Init.
            size = self._bytes(self.model.tensors)
            out.scratch("quantized model before it is cut", Category.PARAMETER, size)
        shard = self.precision.weight_bytes(self.model.tensors, self.ownership.stored)
        out.allocate("parameter shard", Category.PARAMETER, shard, self.parameter_space)
        width = self.precision.gradient_bytes + FP32 * self.offloads
        out.allocate(
            "gradient shard",
            Category.GRADIENT,
            self.ownership.stored(self.model.trainable) * width,
            state_space,
        )
        self.updater.allocate_master()
        self._pin()
        if self.zero.contiguous_gradients:
            out.allocate(
                "gradient bucket", Category.COMMUNICATION, self.zero.reduce_bucket_size * self.width
            )
        out.allocate("persistent parameters", Category.PARAMETER, self._bytes(self.persistent))
        self._gather_persistent()

    def _pin(self) -> None:
        blocks: list[int] = []
        freed: list[int] = []
        if self.offloads and self.zero.offload_optimizer.pin_memory:
            blocks += [
                self._share(piece) * FP32 for piece in self._sub_groups()
            ] * 2  # Master, gradient.
            blocks.append(self._share(self.model.trainable) * self.precision.gradient_bytes)
        if (
            self.offloads_parameters
        ):  # Each group's flat buffer is pinned, whatever the config says.
            blocks += [self._share(group) * self.width for group in self.groups]
        if self.offloads_parameters and self.zero.offload_param.pin_memory:
            # zero.Init pins each tensor's shard; trainable ones then move to the flat buffer.
            on_device = set(self.persistent)
            for tensor in (t for t in self.model.tensors if t not in on_device):
                (freed if tensor.trainable else blocks).append(self._bytes((tensor,)) // self.ranks)
        allocate_rounding(self.job, self.out, blocks, freed)

    def _share(self, tensors: Iterable[Tensor]) -> int:
        return sum(self.padded[t] for t in tensors) // self.ranks

    def _sub_groups(self) -> list[Tensors]:
        limit = self.zero.sub_group_size
        return [
            piece
            for tensors in self.groups
            for piece in closed_after(tensors, limit, size=lambda t: self._share([t]))
        ]

    def _calls_that_save_weights(self) -> set[ModuleCall]:
        """PyTorch's own linear function saves a view of the weight, which outlives the release."""
        if self.zero.memory_efficient_linear:
            return set()
        last: dict[Module, ModuleCall] = {}
        saving = set()
        for segment_pass in (*self.chunk.forward, *self.chunk.backward):
            for call in (call for call in segment_pass.calls if call.module.kind == "linear"):
                if call.kind == "backward":
                    saving.add(last[call.module])
                else:
                    last[call.module] = call
        return saving

    def obstacle_to_gathering(self) -> str | None:
        if self.zero.gather_16bit_weights_on_model_save:
            return None
        return (
            "stage 3 needs stage3_gather_16bit_weights_on_model_save for this; or use "
            "checkpoint.export offline"
        )

    def enter_module(self, call: ModuleCall) -> None:
        moves = self.moves[call]
        for tensors in (*moves.ahead, moves.missing):
            self._gather(tensors)
        for tensor in call.module.tensors:
            if gather := self.arriving.get(tensor):
                self.out.wait(gather)
                if len(gather.tensors) > 1:  # Copied out of one coalesced buffer.
                    self.out.scratch("all-gather buffer", Category.COMMUNICATION, gather.bytes)
                for arrived in gather.tensors:
                    del self.arriving[arrived]
        self._gather(moves.prefetch)

    def leave_module(self, call: ModuleCall) -> None:
        released = self.moves[call].release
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

    def gradient_ready(self, tensor: Tensor) -> None:
        self.add_to_bucket(tensor)

    def send(self, bucket: Tensors) -> None:
        out, zero, releases = self.out, self.zero, self.take_gradients(bucket)
        padded = sum(self.padded[t] for t in bucket)
        self.copy_on_device("fill the bucket", padded * (self.width + self.wire_width))
        if (
            zero.contiguous_gradients
            and not zero.reduce_scatter
            and elements_of(bucket) <= zero.reduce_bucket_size
        ):
            last: Timed = self.all_reduce(
                bucket, elements_of(bucket) * self.wire_width, releases=releases
            )
        else:
            flat = out.allocate(
                "flattened bucket", Category.COMMUNICATION, padded * self.wire_width
            )
            (last,) = self.reduce_scatter(
                bucket, padded * self.wire_width, releases=(flat, *releases)
            )
        if self.offloads:
            width = self.width if self.micro_batch == 0 else 2 * self.width
            if self.is_last_micro_batch:
                width += FP32
            last = out.copy(
                "gradients to host", padded // self.ranks * width, "pcie", stream=COMMUNICATION
            )
        self.reductions.append(last)
        if len(self.reductions) > _REDUCTIONS_IN_FLIGHT * zero.overlaps:
            out.wait(self.reductions.popleft())

    def after_backward(self) -> None:
        self.flush_bucket()
        self.out.wait(*self.reductions)
        self.reductions.clear()

    def update(self) -> None:
        pieces = self._sub_groups()
        self.measure(pieces, overflow=False)
        for tensors in pieces:
            self.update_piece(tensors, self.precision.gradient_bytes)
            if self.offloads != self.offloads_parameters:
                name = "parameters to device" if self.offloads else "parameters to host"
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
            return self.all_gather(tensors, size)
        upload = self.out.copy(
            "parameters to device", size // self.ranks, "pcie", stream="to device"
        )
        return self.all_gather(tensors, size, after=(upload,))

    def _bytes(self, tensors: Tensors) -> int:
        return math.ceil(sum(self.padded[t] * self.precision.width_of(t) for t in tensors))
