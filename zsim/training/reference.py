"""The reference model: where its weights rest, and how they are gathered for its forward.

In a pipeline, the reference's activations are not sent between stages.
"""

from zsim.job.passes import SegmentPass
from zsim.job.weights import scales_of
from zsim.model.tensors import Segment, Tensors
from zsim.program.operations import Allocate, Category, Collective, Timed
from zsim.training.hooks import Hooks, PassContext
from zsim.training.offload import REFERENCE
from zsim.training.stage import Stage


class ReferenceHooks(Hooks):
    """The reference is sharded only if the trained model's parameters are, by the same map."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self.is_copy = stage.model.reference == "copy"
        """Otherwise it is the trained model itself, with its adapters switched off."""
        rl = stage.job.settings.rl  # verl, which keeps it on the host, wraps each of its blocks.
        is_away = rl and rl.offload_for == "all-phases" and {*rl.offload} - {"optimizer"}
        self.is_one_unit = self.is_copy and stage.layout.gathers_reference_whole and not is_away
        self.gathers_segments = stage.layout.shards_parameters and not self.is_one_unit
        self.upcoming: list[Segment] = []
        self.gathered: list[tuple[Allocate, list[Collective]]] = []

    def start(self) -> None:
        if not self.is_copy:
            return
        stage, name, tensors = self.stage, REFERENCE, _base(self.stage.model.tensors)
        weight_bytes = stage.precision.weight_bytes
        if scales := scales_of(tensors):
            self.out.allocate("scales of quantized weights", Category.PARAMETER, scales)
        if not stage.layout.shards_parameters:
            self.out.allocate(name, Category.PARAMETER, weight_bytes(tensors))
            return
        stage.allocate_shards(
            name,
            Category.PARAMETER,
            lambda layout: weight_bytes(tensors, layout.ownership.stored),
            stage.layout.parameter_space,
        )

    def before_pass(self, ctx: PassContext) -> None:
        if self.is_one_unit:
            gathers = self._gather(ctx.chunk.tensors)
            self.out.wait(*gathers)
            size = sum(gather.bytes for gather in gathers if gather.group.size > 1)
            self.out.scratch("all-gather buffer", Category.COMMUNICATION, size)
            self.stage.copy_on_device("copy out of the all-gather", size)
        elif self.gathers_segments:
            first, *self.upcoming = self.stage.job.chunks[ctx.chunk.index].segments
            self._gather(first.tensors)

    def before_segment(self, ctx: PassContext, segment_pass: SegmentPass) -> None:
        if self.gathers_segments:
            if self.upcoming:  # The next segment arrives while this one runs.
                self._gather(self.upcoming.pop(0).tensors)
            self.out.wait(*self.gathered[0][1])

    def after_segment(self, ctx: PassContext, segment_pass: SegmentPass) -> None:
        if self.gathers_segments:
            self.out.free(self.gathered.pop(0)[0])

    def after_pass(self, ctx: PassContext) -> None:
        if self.is_one_unit:
            self.out.free(self.gathered.pop()[0])

    def _gather(self, tensors: Tensors) -> list[Collective]:
        parts = self.stage.by_layout(_base(tensors) if self.is_copy else tensors)
        size = sum(map(self.stage.padded_bytes, parts))
        whole = self.out.allocate("gathered reference model", Category.PARAMETER, size)
        self.gathered.append((whole, gathers := list(map(self._all_gather, parts))))
        return gathers

    def _all_gather(self, tensors: Tensors) -> Collective:
        out, group = self.out, self.stage.layout_of(tensors).shard_group
        size, shares = self.stage.gather_buffer(tensors)
        after: tuple[Timed, ...] = ()
        if self.stage.layout.parameter_space == "host":
            shard = size // group.size
            after = (out.copy("reference to device", shard, "pcie", stream="to device"),)
        return out.collective(REFERENCE, "all_gather", size, group, after=after, shares=shares)


def _base(tensors: Tensors) -> Tensors:
    return tuple(t for t in tensors if not t.is_adapter)
