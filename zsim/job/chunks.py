"""The chunks that a pipeline cuts the model into, with their passes at any batch shape."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from zsim.hardware.devices import Device
from zsim.io.errors import ScenarioError
from zsim.job.passes import SegmentPass, segment_passes
from zsim.model.model import Model, rewritten, with_tensors
from zsim.model.tensors import Segment, Tensor, Tensors
from zsim.model.transforms.lora import without_adapters
from zsim.model.workload import Workload
from zsim.parallel.assignment import positions_of
from zsim.parallel.schedules import Pipeline

Role = Literal["trained", "reference", "evaluated", "scoring"]
"""The trained model, the frozen one that preference training compares it with, or the trained one
without gradients: in an evaluation, or as it gives an RL step its log-probs."""


@dataclass(frozen=True, eq=False)
class Chunk:
    """One pass runs this stretch of a model. Without a pipeline it is the whole model."""

    role: Role
    index: int
    """Its place among its own stage's chunks."""
    forward: list[SegmentPass]
    backward: list[SegmentPass]
    tensors: Tensors
    """The trained model's tensors in this stretch, in module order."""
    input_bytes: int
    output_bytes: int
    """The bytes of one micro-batch's activations, and of their gradient."""
    ends_model: bool

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        """Return the segments in forward's order."""
        return tuple(segment_pass.segment for segment_pass in self.forward)

    @cached_property
    def trainable(self) -> Tensors:
        """Return the tensors that get gradients."""
        return tuple(t for t in self.tensors if t.trainable)


@dataclass(eq=False)
class ChunkTable:
    """Cuts one rank's model into chunks for all stages, once for each role and batch shape."""

    model: Model
    workload: Workload
    device: Device
    pipeline: Pipeline
    stated_activations: int | None
    """The scenario's `activation_memory`, which holds at the workload's own shape."""
    evaluated: Model
    evaluation: Workload
    """An evaluation runs this model, which differs where it must return whole logits."""
    _by_stage: dict[tuple[Role, int, int, int | None], list[tuple[Chunk, ...]]] = field(
        default_factory=dict
    )

    def workload_of(self, role: Role) -> Workload:
        """Return how a role runs. Log-probs take the training's loss, whatever is evaluated."""
        if role == "scoring":
            return replace(self.evaluation, loss=self.workload.loss)
        return self.evaluation if role == "evaluated" else self.workload

    def of_stage(
        self, rank: int, role: Role, sequences: int, length: int, document: int | None = None
    ) -> tuple[Chunk, ...]:
        """Return a pipeline rank's chunks for a micro-batch of this shape.

        Its documents are as long as is usual for the role, unless `document` gives their length.
        """
        if (key := (role, sequences, length, document)) not in self._by_stage:
            usual = self.workload_of(role)
            workload = replace(usual, micro_batch=sequences, sequence_length=length)
            workload = replace(workload, document_length=document or usual.document_length)
            chunks, pipeline = self._cut(role, workload), self.pipeline
            self._by_stage[key] = [
                tuple(chunks[pipeline.position(stage, index)] for index in range(pipeline.chunks))
                for stage in range(pipeline.ranks)
            ]
        return self._by_stage[key][rank]

    def _cut(self, role: Role, workload: Workload) -> list[Chunk]:
        model, pipeline, stated = self.model, self.pipeline, self.stated_activations
        positions = positions_of(model, pipeline.blocks)
        place_of = _places(positions)
        tensors: list[list[Tensor]] = [[] for _ in range(pipeline.length)]
        for tensor in model.tensors:
            tensors[place_of.get(tensor, 0)].append(tensor)
        if role == "reference":
            frozen = {t: replace(t, trainable=False) for t in model.trainable}
            model = rewritten(with_tensors(model, frozen), without_adapters)
            workload = replace(workload, fp8=None)
            positions = dict(zip(model.segments, positions.values(), strict=True))

        runs_as = self.evaluated if role == "evaluated" else None
        stated = None if workload.evaluates else stated

        def by_chunk(passes: Iterable[SegmentPass]) -> list[list[SegmentPass]]:
            lists: list[list[SegmentPass]] = [[] for _ in tensors]
            for segment_pass in passes:
                lists[positions[segment_pass.segment]].append(segment_pass)
            return lists

        stated = stated and stated * workload.tokens // self.workload.tokens
        passes = segment_passes(model, workload, self.device, stated, sum(pipeline.blocks), runs_as)
        forward, backward = map(by_chunk, passes)
        if not all(forward[:-1]):
            message = f"the model has too few blocks to fill {pipeline.length} chunks"
            raise ScenarioError(message, "parallel.pipeline")
        sent = [0, *(own[-1].output_bytes for own in forward[:-1]), 0]
        return [
            Chunk(
                *(role, p // pipeline.ranks, forward[p], backward[p], tuple(tensors[p])),
                input_bytes=sent[p],
                output_bytes=sent[p + 1],
                ends_model=p == pipeline.length - 1,
            )
            for p in range(pipeline.length)
        ]


def _places(positions: Mapping[Segment, int]) -> dict[Tensor, int]:
    """Return each tensor's chunk, by position in the model."""
    places: dict[Tensor, int] = {}
    for segment, position in positions.items():
        for tensor in segment.tensors:
            if places.setdefault(tensor, position) != position:
                raise ScenarioError(
                    f"chunks {places[tensor]} and {position} both use {tensor.name!r}, and a "
                    "pipeline can share a weight only between the model's two ends",
                    "parallel.pipeline",
                )
    return places
