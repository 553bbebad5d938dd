"""What one micro-batch asks of the model."""

from dataclasses import dataclass
from typing import Literal

from zsim.model.precision import Precision
from zsim.model.tensors import Model, Segment

Recomputation = Literal["none", "selective", "full"]


@dataclass(frozen=True)
class Workload:
    sequence_length: int
    micro_batch: int
    precision: Precision
    recompute: str | float
    """`none`, `selective`, `full`, or the fraction of blocks that are recomputed in full."""
    attention: str
    compile: bool

    @property
    def tokens(self) -> int:
        return self.sequence_length * self.micro_batch

    def recomputation(self, model: Model) -> dict[Segment, Recomputation]:
        """How each segment is recomputed. A fraction is spread evenly over the blocks."""
        modes: dict[Segment, Recomputation] = dict.fromkeys(model.segments, "none")
        share = {"none": 0.0, "full": 1.0, "selective": 1.0}.get(str(self.recompute))
        share = float(self.recompute) if share is None else share
        for index, block in enumerate(s for s in model.segments if s.is_block):
            if int((index + 1) * share + 1e-9) > int(index * share + 1e-9):
                modes[block] = "selective" if self.recompute == "selective" else "full"
        return modes
