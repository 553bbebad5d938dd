"""What one micro-batch asks of the model, and how its layers are divided among ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from zsim.io.schema import Count, Index, Section
from zsim.mesh import ParallelDims
from zsim.model.precision import Precision
from zsim.model.tensors import Segment

USUAL_SEQUENCE_LENGTH = 2048
_MOST_IMAGES = 100_000
Recomputation = Literal["none", "attention", "selective", "full"]
Fp8Library = Literal["transformer-engine", "torchao"]
_MODES: dict[object, Recomputation] = {"attention": "attention", "selective": "selective"}


@dataclass(frozen=True, kw_only=True)
class LayerStyle:
    """A style says what a framework's layers do. The default is the model's own code, sharded."""

    rewrite: Callable[[Any], Any] | None = None
    """If set, this turns a built-in family's `Model` into one with the framework's layers."""
    regathers_inputs: bool = False
    """If true, a column-parallel layer saves its own tokens, and gathers again in backward."""
    overlaps_input_gradient: bool = False
    """If true, it reduces its input's gradient while it computes its weight's."""
    checkpoint_stops_early: bool = True
    """If true, recomputation stops once it has all that backward needs."""
    checkpoints_submodules: bool = False
    """If true, each child of a block is a checkpoint of its own, and keeps its input."""
    pads_vocabulary_per_rank: bool = False
    """If true, `vocab_multiple` applies to each tensor rank's rows, and not to the whole."""
    merges_expert_adapters: bool = True
    """If true, LoRA is added into a copy of the experts, as in PEFT; if not, it runs apart."""
    overwrites_activations: bool = True
    """If true, fused kernels write gradients over what they saved, as Liger's do."""
    stepwise_loss: bool = False
    """If true, the in-place loss is a chain of elementwise kernels, and not a single one."""
    decomposed_loss: bool = False
    """If true, the full loss on split logits is DTensor's, whose every term is a new tensor."""
    splits_kv_heads: bool = False
    """If true, a tensor rank can compute a part of a key-value head, and gather the rest."""
    repeats_kv_heads: bool = True
    """If true, all-to-all context parallelism can give one key-value head to several ranks."""
    balances_all_to_all: bool = False
    """If true, it gives each rank an early and a late piece of the sequence, as a ring does."""
    experts_need_sequence_parallel: bool = False
    modular_mixers: bool = False
    """If true, a recurrence's gated norm is a kernel of its own, and each head has its keys."""
    differentiates_inputs: bool = True
    """If true, recomputation gives a tower's input a gradient, even if the tower is frozen."""


@dataclass(frozen=True, kw_only=True)
class Split:
    """A split says how a micro-batch and its layers are divided. The default divides nothing."""

    dims: ParallelDims = field(default_factory=ParallelDims)
    """These leave out the pipeline, so that jobs that differ only in it share their profiles."""
    style: LayerStyle = field(default_factory=LayerStyle)
    sequence: bool = False
    """If true, sequence parallelism shards the tokens between the tensor-parallel layers."""
    tensor_overlap: bool = False
    context_exchange: str = "ring"
    """This is `ring`, `all-to-all` or `all-gather`."""
    dispatcher: str = "alltoall"
    """This is `alltoall`, `allgather`, or `flex`, which is DeepEP."""
    expert_nodes: int = 1
    """So many nodes, or NVLink domains, share one set of experts. Only `flex` reads it."""
    expert_imbalance: float = 1.0
    capacity_factor: float | None = None
    """If set, every expert's input is padded to its capacity."""
    router_bytes: int | None = None
    """A routing weight has this many bytes, or by default as many as an activation."""
    aux_loss: bool = False
    wrapped_kernels: bool = False
    """If true, the framework wraps each kernel in Python of its own, which slows launches."""
    loss_parallel: bool = True
    loss_fusion: bool = False
    """If true, two of the split loss's three all-reduces travel as one."""
    vocab_multiple: int = 1
    """The embedding's rows are padded to a multiple of this."""
    untied: bool = False
    """If true, a tied head needs a copy of its own, because it is on another pipeline rank."""


class Inputs(Section):
    """These are the shapes of what a model takes besides text."""

    image: Annotated[tuple[Count, ...], Field(min_length=3, max_length=4)] | None = None
    """One image's channels, height and width once resized, after its frames if it is a video."""
    images: Annotated[Index, Field(le=_MOST_IMAGES)] | Literal["fill"] | None = None
    """Images in each sequence, whose tokens count in its length; 0 for text alone, or `fill`."""
    audio: Annotated[tuple[Count, ...], Field(min_length=1, max_length=2)] | None = None
    """One sample's mel bins and frames, or the length of its waveform."""
    decoder_length: Count | None = None
    """An encoder-decoder's target tokens; the default is `sequence_length`, or its maximum."""

    @property
    def given(self) -> list[str]:
        """Return the names of the fields that are set."""
        return [name for name, value in self if value is not None]


class SampleBatch(NamedTuple):
    """A model is traced with this batch. The fields are those of the scenario's `training`."""

    sequence_length: int | None = None
    micro_batch: int = 1
    inputs: Inputs = Inputs()
    unfused: bool = False
    """If true, attention stores its scores."""


@dataclass(frozen=True)
class Workload:
    """A workload says how one micro-batch is run. `TrainingSection` describes its fields."""

    sequence_length: int
    micro_batch: int
    precision: Precision
    recompute: str | float = "none"
    attention: str = "flash"
    compile: bool = False
    compile_loss: bool = False
    kernels: str = "eager"
    eager_kernels: frozenset[str] = frozenset()
    recurrence: str | None = None
    loss: str = "full"
    document_length: int | None = None
    fp8: Fp8Library | None = None
    """If set, this library runs the GEMMs in fp8."""
    split: Split = field(default_factory=Split)
    recomputed_blocks: frozenset[int] | None = None
    """If set, the blocks of these numbers are recomputed in full, whatever `recompute` is."""
    inputs: Inputs = field(default_factory=Inputs)
    masked: bool = False
    """If true, rows hold padding or several samples, so attention must be told of them."""
    evaluates: bool = False
    """If true, it runs as under `model.eval()` and `torch.no_grad()`."""

    @property
    def tokens(self) -> int:
        """Return the tokens in the whole micro-batch."""
        return self.sequence_length * self.micro_batch

    @property
    def local_length(self) -> int:
        """Return the tokens of one sequence that one context rank has."""
        return -(-self.sequence_length // self.split.dims.context)

    @property
    def fused(self) -> bool:
        """Return whether fused kernels replace the chains of operators in Hugging Face's code."""
        return self.compile or self.kernels == "fused"

    @property
    def fuses_recurrence(self) -> bool:
        """Return whether a hybrid's layers run on fused kernels, which compiling does not make."""
        return (self.recurrence or self.kernels) != "eager"

    @property
    def in_tower(self) -> "Workload":
        """Return the workload of a vision tower, which each rank runs whole, in its own code."""
        split = Split(style=self.split.style)
        return replace(self, split=split, kernels="eager", document_length=None, masked=False)

    @property
    def has_dense_mask(self) -> bool:
        """Return whether transformers tells SDPA of padding or packing, by a length² mask."""
        is_sdpa = self.attention == "flash" and not self.split.style.rewrite
        return self.masked and is_sdpa and self.split.dims.context == 1

    def fuses(self, kernel: Literal["norm", "rotary", "activation"]) -> bool:
        """Return whether this kind of operator runs as one fused kernel."""
        if self.kernels == "hub" and kernel != "activation":  # The Hub's activations are not gated.
            return True
        return self.compile or (self.fused and kernel not in self.eager_kernels)

    def recomputation(self, segments: Sequence[Segment]) -> dict[Segment, Recomputation]:
        """Return how each segment is recomputed. A fraction is spread evenly over the blocks."""
        modes: dict[Segment, Recomputation] = dict.fromkeys(segments, "none")
        stacks = [[s for s in segments if s.is_layer]]
        if self.recomputed_blocks is None:
            stacks.append([s for s in segments if s.is_block and s.in_tower])
        for number, block in (pair for stack in stacks for pair in enumerate(stack)):
            if self._recomputes(number):
                modes[block] = _MODES.get(self.recompute, "full")
        return modes

    def _recomputes(self, block: int) -> bool:
        if self.recomputed_blocks is not None:
            return block in self.recomputed_blocks
        if isinstance(self.recompute, str):
            return self.recompute != "none"
        return int((block + 1) * self.recompute + 1e-9) > int(block * self.recompute + 1e-9)
