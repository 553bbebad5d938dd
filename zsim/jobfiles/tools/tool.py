"""What a training tool's module declares."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from zsim.jobfiles.launch.plan import Plan
from zsim.jobfiles.reading import Reading


@dataclass(frozen=True, kw_only=True)
class Tool:
    name: str
    read: Callable[[Reading], None]
    write: Callable[[Reading, Plan], None]
    """Sets the keys that the plan changes."""
    frameworks: tuple[str, ...]
    """Those that it can launch."""
    degrees: tuple[str, ...] = ()
    """The keys of `parallel` that it can set above 1."""
    recomputations: tuple[str | float, ...] | None = ("none", "full")
    """None is any."""
    recomputes_by_chunk: bool = False
    """Whether a share is a number of blocks, the same in each of a pipeline's chunks."""
    losses: tuple[str, ...] = ("full",)
    fine_tunes: bool = True
    """Whether a new job file can have adapters, frozen weights or a reference model."""
    sample_sequences: int = 1
    """Two where the user's job trains on pairs, which no micro-batch may split."""
    blank: tuple[str, str] | None = None
    """The name and text of a job file with no settings yet."""

    def launches(self, framework: str, degrees: Collection[str]) -> bool:
        return framework in self.frameworks and {*degrees} <= {*self.degrees}
