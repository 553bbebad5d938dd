"""zsim simulates sharded training steps. The names in `__all__` are its whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zsim.api import Result, collective_time, simulate
    from zsim.errors import DeadlockError, ScenarioError
    from zsim.scenario.loading import Scenario, load

__all__ = [
    "DeadlockError",
    "Result",
    "Scenario",
    "ScenarioError",
    "collective_time",
    "load",
    "simulate",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `zsim --help` does not wait for pandas.
    if name not in __all__:
        raise AttributeError(f"module 'zsim' has no attribute {name!r}")
    homes = (import_module(f"zsim.{module}") for module in ("errors", "scenario.loading", "api"))
    return next(getattr(home, name) for home in homes if hasattr(home, name))
