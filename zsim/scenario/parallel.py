"""The scenario's `parallel` section."""

from typing import Annotated

from pydantic import BeforeValidator

from zsim.io.schema import Count, Index, Section, one_of

SCHEDULES = ("1f1b", "gpipe", "zero-bubble", "zero-bubble-v", "dualpipe-v")
_EXCHANGES = ("ring", "all-to-all", "all-gather")
DEGREES = ("tensor", "context", "pipeline", "expert", "expert_tensor")


def _listed(value: object) -> object:
    if not isinstance(value, list | tuple):
        raise ValueError(f"must list the blocks of each chunk, as [7, 8, 8, 7], not {value!r:.60}")
    return value


class ParallelSection(Section):
    """This section says how the model is split over ranks, besides data parallelism."""

    tensor: Count = 1
    """Ranks that split each matrix."""
    sequence: bool | None = None
    """Whether the tensor group also splits the tokens between GEMMs; the default is true."""
    tensor_overlap: bool = False
    """Whether the tensor group's collectives are cut into pieces that overlap the GEMMs."""
    context: Count = 1
    """Ranks that split each sequence."""
    context_exchange: Annotated[str, one_of("exchange", *_EXCHANGES)] = "ring"
    """How attention reaches all tokens: `ring`, `all-to-all` (Ulysses), `all-gather`."""
    pipeline: Count = 1
    """Ranks that the blocks are divided among."""
    virtual_stages: Count | None = None
    """Chunks of blocks per pipeline rank; the default is 1, or 2 in a V-shaped schedule."""
    schedule: Annotated[str, one_of("schedule", *SCHEDULES)] = "1f1b"
    """`1f1b` (interleaved over chunks), `gpipe`, `zero-bubble`, `zero-bubble-v`, `dualpipe-v`."""
    layers: Annotated[tuple[Index, ...], BeforeValidator(_listed)] | None = None
    """Blocks per chunk, in model order; the default assigns them evenly."""
    expert: Count = 1
    """Ranks that the experts are divided among."""
    expert_tensor: Count | None = None
    """Ranks that split each expert; the default is `tensor` under megatron, and 1 elsewhere."""
