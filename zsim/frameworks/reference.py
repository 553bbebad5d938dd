"""DPO's reference: a forward without gradients that follows each of the policy's own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from zsim.frameworks.job import Job
from zsim.frameworks.route import Route, SegmentPass
from zsim.frameworks.weights import scales_of
from zsim.model.model import rewritten, with_tensors
from zsim.model.tensors import Tensors
from zsim.model.transforms.lora import without_adapters
from zsim.program.operations import Allocate, Category, Collective, Timed

if TYPE_CHECKING:
    from zsim.frameworks.loop import TrainingLoop

_Gathering = tuple[Allocate, list[Collective]]


def reference_passes(job: Job) -> list[SegmentPass]:
    """One for each of the policy's segments, if there is a reference."""
    if not job.model.reference:
        return []
    frozen = {t: replace(t, trainable=False) for t in job.model.trainable}
    model = rewritten(with_tensors(job.model, frozen), without_adapters)
    return Route(replace(job, model=model, workload=replace(job.workload, fp8=None))).forward


class Reference:
    """It is sharded only where the policy's parameters are, and then by the same map."""

    def __init__(self, loop: "TrainingLoop") -> None:
        self.loop, self.out, self.precision = loop, loop.out, loop.precision
        self.is_copy = loop.model.reference == "copy"
        self.is_sharded = loop.layout.shards_parameters

    def allocate(self) -> None:
        if not self.is_copy:
            return
        tensors, name = _base(self.loop.model.tensors), "reference model"
        if scales := scales_of(tensors):
            self.out.allocate("scales of quantized weights", Category.PARAMETER, scales)
        if not self.is_sharded:
            self.out.allocate(name, Category.PARAMETER, self.precision.weight_bytes(tensors))
            return
        self.loop.allocate_shares(
            *(name, Category.PARAMETER),
            lambda layout: self.precision.weight_bytes(tensors, layout.ownership.stored),
            self.loop.parameter_space,
        )

    def forward(self) -> None:
        """Through the loop's current chunk, while the policy's activations are held."""
        loop, chunk = self.loop, self.loop.chunk
        if not chunk.reference:
            return
        if not self.is_sharded:
            self._run(chunk.reference)
        elif self.is_copy and loop.wraps_reference_whole:
            whole, gathers = self._gather(chunk.tensors)
            self.out.wait(*gathers)
            size = sum(gather.bytes for gather in gathers if gather.group.size > 1)
            self.out.scratch("all-gather buffer", Category.COMMUNICATION, size)
            loop.copy_on_device("copy out of the all-gather", size)
            self._run(chunk.reference)
            self.out.free(whole)
        else:
            self._run_segment_by_segment()
        loop.autograd.end_reference()

    def _run(self, passes: Sequence[SegmentPass]) -> None:
        for segment_pass in passes:
            self.loop.autograd.reference_forward(segment_pass)

    def _run_segment_by_segment(self) -> None:
        """Each is gathered while the one before it runs."""
        chunk = self.loop.chunk
        ahead = self._gather(chunk.segments[0].tensors)
        for segment_pass, upcoming in zip(
            chunk.reference, (*chunk.segments[1:], None), strict=True
        ):
            whole, gathers = ahead
            if upcoming:
                ahead = self._gather(upcoming.tensors)
            self.out.wait(*gathers)
            self._run([segment_pass])
            self.out.free(whole)

    def _gather(self, tensors: Tensors) -> _Gathering:
        parts = self.loop.by_layout(_base(tensors) if self.is_copy else tensors)
        size = sum(map(self.loop.padded_bytes, parts))
        whole = self.out.allocate("gathered reference model", Category.PARAMETER, size)
        return whole, list(map(self._from_owners, parts))

    def _from_owners(self, tensors: Tensors) -> Collective:
        group, out = self.loop.layout_of(tensors).shard_group, self.out
        size, shares = self.loop.parameter_buffer(tensors)
        after: tuple[Timed, ...] = ()
        if self.loop.parameter_space == "host":
            after = (
                out.copy("reference to device", size // group.size, "pcie", stream="to device"),
            )
        return out.collective(
            "reference model", "all_gather", size, group, after=after, shares=shares
        )


def _base(tensors: Tensors) -> Tensors:
    return tuple(t for t in tensors if not t.is_adapter)
