"""A stretch of the model that one pipeline rank runs in one pass."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from zsim.model.tensors import Segment, Tensors

if TYPE_CHECKING:
    from zsim.frameworks.route import SegmentPass


@dataclass(frozen=True, eq=False)
class Chunk:
    """Without a pipeline it is the whole model."""

    forward: list["SegmentPass"]
    backward: list["SegmentPass"]
    tensors: Tensors
    """In module order."""
    input_bytes: int
    output_bytes: int
    """Of one micro-batch's activations, and of their gradient."""
    ends_model: bool
    reference: list["SegmentPass"]
    """The forward of DPO's reference model, if there is one."""

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        return tuple(segment_pass.segment for segment_pass in self.forward)

    @cached_property
    def trainable(self) -> Tensors:
        return tuple(t for t in self.tensors if t.trainable)
