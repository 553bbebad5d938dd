"""How one micro-batch and the layers that it passes through are divided among ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from zsim.mesh import ParallelDims
from zsim.model.precision import Precision
from zsim.model.tensors import Segment
from zsim.schema import Count, Section


@dataclass(frozen=True, kw_only=True)
class LayerStyle:
    """What a framework's layers do. The default is the model's own code, sharded by PyTorch."""

    rewrite: Callable[[Any], Any] | None = None
    """Turns a built-in family's `Model` into one with the framework's own layers."""
    regathers_inputs: bool = False
    """Whether a column-parallel layer saves only its own tokens, and gathers again in backward."""
    overlaps_input_gradient: bool = False
    """Whether it reduces its input's gradient while it computes its weight's."""
    checkpoint_stops_early: bool = True
    """Whether recomputation stops once it has all that backward needs."""
    pads_vocabulary_per_rank: bool = False
    """Whether `vocab_multiple` applies to each tensor rank's rows, and not to the whole."""
    merges_expert_adapters: bool = True
    """Whether LoRA is added into a copy of the experts, as in PEFT, or runs as GEMMs of its own."""
    overwrites_activations: bool = True
    """Whether fused kernels write gradients over what they saved, as Liger's do."""
    stepwise_loss: bool = False
    """Whether the in-place loss is a chain of elementwise kernels, and not a single one."""
    splits_kv_heads: bool = False
    """Whether a tensor rank can compute a part of a key-value head, and gather the rest."""
    repeats_kv_heads: bool = True
    """Whether all-to-all context parallelism can give one key-value head to several ranks."""
    balances_all_to_all: bool = False
    """Whether it, like a ring, gives each rank one early and one late piece of the sequence."""
    experts_need_sequence_parallel: bool = False


@dataclass(frozen=True, kw_only=True)
class Split:
    """The default divides nothing."""

    dims: ParallelDims = field(default_factory=ParallelDims)
    """The degrees within a stage, so that jobs that differ in their pipelines share profiles."""
    style: LayerStyle = field(default_factory=LayerStyle)
    sequence: bool = False
    """Whether the tokens are divided over the tensor axis between the products."""
    tensor_overlap: bool = False
    context_exchange: str = "ring"
    """`ring`, `all-to-all` or `all-gather`."""
    dispatcher: str = "alltoall"
    """`alltoall`, `allgather`, or `flex`, which is DeepEP."""
    expert_nodes: int = 1
    """The nodes, or NVLink domains, that share one set of experts. Only `flex` reads it."""
    expert_imbalance: float = 1.0
    capacity_factor: float | None = None
    """Set where every expert's input is padded to its capacity."""
    router_bytes: int | None = None
    """Of a routing weight; the default is an activation's."""
    aux_loss: bool = False
    wrapped_kernels: bool = False
    """Whether Python of Megatron's or Transformer Engine's stands around each kernel."""
    loss_parallel: bool = True
    loss_fusion: bool = False
    """Whether two of the split loss's three all-reduces travel as one."""
    vocab_multiple: int = 1
    """One tensor rank's rows of the embedding are padded to a multiple of this."""
    untied: bool = False
    """Whether a tied head needs a copy of its own, because it is on another pipeline rank."""


USUAL_SEQUENCE_LENGTH = 2048


class Inputs(Section):
    image: Annotated[tuple[Count, ...], Field(min_length=3, max_length=4)] | None = None
    """One sample's channels, height and width, after its frames if it is a video."""
    audio: Annotated[tuple[Count, ...], Field(min_length=1, max_length=2)] | None = None
    """One sample's mel bins and frames, or the length of its waveform."""
    decoder_length: Count | None = None
    """An encoder-decoder's target tokens; the default is `sequence_length`, or its maximum."""

    @property
    def given(self) -> list[str]:
        return [name for name, value in self if value is not None]


class SampleBatch(NamedTuple):
    """The fields are those of the scenario's `training`."""

    sequence_length: int | None = None
    micro_batch: int = 1
    inputs: Inputs = Inputs()
    unfused: bool = False
    """Whether attention stores its scores."""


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
        return -(-self.sequence_length // self.split.dims.context)

    @property
    def fused(self) -> bool:
        """Whether fused kernels stand in for the chains of operators in Hugging Face's code."""
        return self.compile or self.kernels == "fused"

    def fuses(self, kernel: Literal["norm", "rotary", "activation"]) -> bool:
        return self.compile or (self.fused and kernel not in self.eager_kernels)

    def recomputation(self, segments: Sequence[Segment]) -> dict[Segment, Recomputation]:
        """How each segment is recomputed. A fraction is spread evenly over the blocks."""
        modes: dict[Segment, Recomputation] = dict.fromkeys(segments, "none")
        for number, block in enumerate(s for s in segments if s.is_block):
            if self._recomputes(number):
                modes[block] = _MODES.get(self.recompute, "full")
        return modes

    def _recomputes(self, block: int) -> bool:
        if self.recomputed_blocks is not None:
            return block in self.recomputed_blocks
        if isinstance(self.recompute, str):
            return self.recompute != "none"
        return int((block + 1) * self.recompute + 1e-9) > int(block * self.recompute + 1e-9)
