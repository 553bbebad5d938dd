"""zsim simulates sharded training steps. The names in `__all__` are its whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zsim.api.checks import checkpoint as checkpoint
    from zsim.api.checks import verify as verify
    from zsim.api.inventory import from_torch as from_torch
    from zsim.api.result import Result as Result
    from zsim.api.simulate import collective_time as collective_time
    from zsim.api.simulate import simulate as simulate
    from zsim.api.sweeps import compare as compare
    from zsim.api.sweeps import plan as plan
    from zsim.io.errors import DeadlockError as DeadlockError
    from zsim.io.errors import ScenarioError as ScenarioError
    from zsim.jobfiles.opening import load as load
    from zsim.scenario.loading import Scenario as Scenario

_HOMES = {
    "DeadlockError": "io.errors",
    "Result": "api.result",
    "Scenario": "scenario.loading",
    "ScenarioError": "io.errors",
    "checkpoint": "api.checks",
    "collective_time": "api.simulate",
    "compare": "api.sweeps",
    "from_torch": "api.inventory",
    "load": "jobfiles.opening",
    "plan": "api.sweeps",
    "simulate": "api.simulate",
    "verify": "api.checks",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `zsim --help` does not wait for pandas.
    if name not in _HOMES:
        raise AttributeError(f"module 'zsim' has no attribute {name!r}")
    return getattr(import_module(f"zsim.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
