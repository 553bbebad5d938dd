"""Fits a device's efficiencies to one measured step."""

from functools import cache

from zsim.errors import ScenarioError
from zsim.scenario.loading import Scenario
from zsim.simulation import simulate
from zsim.units import format_seconds

_EFFICIENCIES = ("matmul_efficiency", "attention_efficiency", "memory_efficiency")
_DELAYS = ("launch_seconds", "dispatch_seconds")
_SLOWEST = 1000.0


def fit_compute(scenario: Scenario, step_time: float) -> dict[str, float]:
    """One measurement can fix one number, so the efficiencies and delays move by one factor."""
    from scipy.optimize import brentq  # Slow to import, and only a fit needs it.

    device = scenario.settings.cluster.build().device

    def slowed(factor: float) -> dict[str, float]:
        rates = {name: min(1.0, getattr(device, name) / factor) for name in _EFFICIENCIES}
        return rates | {name: getattr(device, name) * factor for name in _DELAYS}

    @cache
    def seconds(factor: float) -> float:
        changes = {f"cluster.device.{name}": value for name, value in slowed(factor).items()}
        return simulate(scenario.replace(changes)).step_time

    is_slower = step_time >= seconds(1.0)
    bound = _SLOWEST if is_slower else min(getattr(device, name) for name in _EFFICIENCIES)
    if (step_time >= seconds(bound)) == is_slower:
        why = "at its slowest" if is_slower else "at its peak rates"
        raise ScenarioError(
            f"the device {why} gives {format_seconds(seconds(bound))}, so compute cannot "
            f"explain {format_seconds(step_time)}; check the unit, the links and the scenario",
            "--step-time",
        )
    low, high = sorted((1.0, bound))
    factor = brentq(lambda x: seconds(x) - step_time, low, high, xtol=1e-4)
    return slowed(float(factor))
