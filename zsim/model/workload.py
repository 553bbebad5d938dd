"""What one micro-batch asks of the model."""

from dataclasses import dataclass, field
from typing import Literal

from zsim.model.precision import Precision
from zsim.model.split import Split
from zsim.model.tensors import Model, Segment

Recomputation = Literal["none", "attention", "selective", "full"]
Fp8Library = Literal["transformer-engine", "torchao"]
_MODES: dict[object, Recomputation] = {"attention": "attention", "selective": "selective"}


@dataclass(frozen=True)
class Workload:
    """The fields are described in the scenario's `TrainingSection`."""

    sequence_length: int
    micro_batch: int
    precision: Precision
    recompute: str | float = "none"
    attention: str = "flash"
    compile: bool = False
    kernels: str = "eager"
    eager_kernels: frozenset[str] = frozenset()
    loss: str = "full"
    document_length: int | None = None
    fp8: Fp8Library | None = None
    """Set where products run in fp8."""
    split: Split = field(default_factory=Split)
    recomputed_blocks: frozenset[int] | None = None
    """If set, the numbers of the blocks that are recomputed in full, whatever `recompute` is."""

    @property
    def tokens(self) -> int:
        """Of the whole micro-batch."""
        return self.sequence_length * self.micro_batch

    @property
    def local_length(self) -> int:
        """One context rank's part of a sequence."""
        return -(-self.sequence_length // self.split.context)

    @property
    def fused(self) -> bool:
        """Whether fused kernels stand in for the chains of operators in Hugging Face's code."""
        return self.compile or self.kernels == "fused"

    def fuses(self, kernel: Literal["norm", "rotary", "activation"]) -> bool:
        return self.compile or (self.fused and kernel not in self.eager_kernels)

    def recomputation(self, model: Model) -> dict[Segment, Recomputation]:
        """How each segment is recomputed. A fraction is spread evenly over the blocks."""
        modes: dict[Segment, Recomputation] = dict.fromkeys(model.segments, "none")
        for number, block in enumerate(s for s in model.segments if s.is_block):
            if self._recomputes(number):
                modes[block] = _MODES.get(self.recompute, "full")
        return modes

    def _recomputes(self, block: int) -> bool:
        if self.recomputed_blocks is not None:
            return block in self.recomputed_blocks
        if isinstance(self.recompute, str):
            return self.recompute != "none"
        return int((block + 1) * self.recompute + 1e-9) > int(block * self.recompute + 1e-9)
