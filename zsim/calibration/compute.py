"""Fits a device's efficiencies to one measured step."""

from zsim.errors import ScenarioError
from zsim.scenario.loading import Scenario
from zsim.simulation import simulate
from zsim.units import format_seconds

_EFFICIENCIES = ("matmul_efficiency", "attention_efficiency", "memory_efficiency")
_SLOWEST = 1000.0


def fit_compute(scenario: Scenario, step_time: float) -> dict[str, float]:
    """One measurement can fix one number, so the three efficiencies move by one factor."""
    from scipy.optimize import brentq  # Slow to import, and only a fit needs it.

    device = scenario.settings.cluster.build().device
    presets = {name: getattr(device, name) for name in _EFFICIENCIES}

    def slowed(factor: float) -> dict[str, float]:
        return {name: min(1.0, value / factor) for name, value in presets.items()}

    def excess(factor: float) -> float:
        changes = {f"cluster.device.{name}": value for name, value in slowed(factor).items()}
        return simulate(scenario.replace(changes)).step_time - step_time

    fastest = min(presets.values())
    for bound, sign, why in ((fastest, 1, "at its peak rates"), (_SLOWEST, -1, "at its slowest")):
        if sign * (gap := excess(bound)) > 0:
            raise ScenarioError(
                f"the device {why} gives {format_seconds(step_time + gap)}, so compute cannot "
                f"explain {format_seconds(step_time)}; check the unit, the links and the scenario",
                "--step-time",
            )
    return slowed(float(brentq(excess, fastest, _SLOWEST, rtol=1e-5)))
