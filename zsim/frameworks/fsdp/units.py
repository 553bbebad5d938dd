"""The modules that `fully_shard` wraps."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from zsim.frameworks.fsdp.options import FsdpOptions
from zsim.frameworks.pipeline.chunks import Chunk
from zsim.model.tensors import Segment, Tensors
from zsim.program.operations import Allocate, Collective


@dataclass(eq=False)
class Unit:
    tensors: Tensors
    reshards: bool
    """After forward."""
    gathering: tuple[list[Collective], Allocate] | None = None
    """All-gathers under way, and their flat buffer."""
    whole: Allocate | None = None
    gradient_shards: list[Allocate] = field(default_factory=list)


class Units(NamedTuple):
    """Of one chunk."""

    root: Unit
    inner: dict[Segment, Unit]

    @property
    def all(self) -> list[Unit]:
        return [self.root, *self.inner.values()]


def units_of(chunk: Chunk, options: FsdpOptions) -> Units:
    """The root takes the rest, and ends that share a weight."""
    uses = Counter(t for segment in chunk.segments for t in segment.tensors)
    ends = [segment for segment in chunk.segments if not segment.is_block]
    wraps_ends = options.wrap == "blocks-and-ends" and all(
        uses[t] == 1 for end in ends for t in end.tensors
    )
    inner = {
        segment: Unit(
            tuple(t for t in segment.tensors if uses[t] == 1),
            # The head's backward comes next, so it would be gathered again at once.
            reshards=options.reshard_after_forward is not False
            and (segment.is_block or not chunk.ends_model or segment is not chunk.segments[-1]),
        )
        for segment in chunk.segments
        if segment.is_block or wraps_ends
    }
    wrapped = {t for unit in inner.values() for t in unit.tensors}
    rest = tuple(t for t in chunk.tensors if t not in wrapped)
    # Where the ends are wrapped, torchtitan leaves the root at its default, which keeps it whole.
    reshards = options.wrap == "blocks" and bool(options.reshard_after_forward)
    return Units(Unit(rest, reshards), inner)
