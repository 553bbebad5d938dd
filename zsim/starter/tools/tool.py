"""What a training tool's module declares."""

from collections.abc import Callable
from dataclasses import dataclass

from zsim.starter.launch.plan import Plan
from zsim.starter.reading import Reading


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
    losses: tuple[str, ...] = ("full",)
    blank: tuple[str, str] | None = None
    """The name and text of a job file with no settings yet."""
