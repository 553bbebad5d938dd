"""The scenario's `checkpoint` section."""

from typing import Annotated

from zsim.schema import Index, Section, one_of


class CheckpointSection(Section):
    mode: Annotated[str, one_of("mode", "consolidated", "sharded", "async")] | None = None
    """How the state is saved; the default is the framework's usual way."""
    target_rank: Index = 0
    """The rank that collects a consolidated save."""
