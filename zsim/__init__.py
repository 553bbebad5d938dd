"""zsim simulates sharded training steps. The names in `__all__` are its whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zsim.api.plots import plot_curves as plot_curves
    from zsim.api.reference import collective_time as collective_time
    from zsim.api.result import Result as Result
    from zsim.api.result import simulate as simulate
    from zsim.api.scenarios import from_torch as from_torch
    from zsim.api.studies import checkpoint as checkpoint
    from zsim.api.studies import diagnose as diagnose
    from zsim.api.studies import verify as verify
    from zsim.api.sweeps import compare as compare
    from zsim.api.sweeps import launch_files as launch_files
    from zsim.api.sweeps import plan as plan
    from zsim.io.errors import DeadlockError as DeadlockError
    from zsim.io.errors import ScenarioError as ScenarioError
    from zsim.jobfiles.opening import load as load
    from zsim.scenario.loading import Scenario as Scenario

_HOMES = {
    "DeadlockError": "io.errors",
    "Result": "api.result",
    "Scenario": "api.scenarios",
    "ScenarioError": "io.errors",
    "checkpoint": "api.studies",
    "collective_time": "api.reference",
    "compare": "api.sweeps",
    "diagnose": "api.studies",
    "from_torch": "api.scenarios",
    "launch_files": "api.sweeps",
    "load": "jobfiles.opening",
    "plan": "api.sweeps",
    "plot_curves": "api.plots",
    "simulate": "api.result",
    "verify": "api.studies",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    # Each name is imported on first use, so that `zsim --help` waits for none of them.
    if name not in _HOMES:
        raise AttributeError(f"module 'zsim' has no attribute {name!r}")
    return getattr(import_module(f"zsim.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
