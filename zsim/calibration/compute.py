"""Fits a device's efficiencies to one measured step."""

from collections.abc import Mapping
from functools import cache

from zsim.io.errors import ScenarioError
from zsim.io.units import format_seconds
from zsim.result.interval import CPU_BOUND, NETWORK_BOUND
from zsim.result.outcome import Outcome
from zsim.scenario.loading import Scenario
from zsim.simulation.run import simulate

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
        return simulate(with_device(scenario, slowed(factor))).step_time

    is_slower = step_time >= seconds(1.0)
    bound = _SLOWEST if is_slower else min(getattr(device, name) for name in _EFFICIENCIES)
    if (step_time >= seconds(bound)) == is_slower:
        why = "at its slowest" if is_slower else "at its peak rates"
        message = (
            f"the device {why} gives {format_seconds(seconds(bound))}, so compute cannot "
            f"explain {format_seconds(step_time)}; check the unit, the links and the scenario"
        )
        if not is_slower and (note := _cpu_note(simulate(scenario))):
            message += f". {note}"
        raise ScenarioError(message, "--step-time")
    low, high = sorted((1.0, bound))
    factor = brentq(lambda x: seconds(x) - step_time, low, high, xtol=1e-4)
    # Written too, so that the file means the same when a preset is refitted.
    return slowed(float(factor)) | {"wrapper_cost": device.wrapper_cost}


def with_device(scenario: Scenario, values: Mapping[str, float]) -> Scenario:
    return scenario.replace({f"cluster.device.{name}": value for name, value in values.items()})


def doubts_about(outcome: Outcome) -> list[str]:
    """Why this step says little about the device, so that the fit may mislead for other jobs."""
    notes = []
    if (exposed := outcome.exposed_share) > NETWORK_BOUND:
        notes.append(
            f"Transfers take {exposed:.0%} of this step, and any error in them went into the "
            "device's efficiencies. For other jobs, time a step that compute limits."
        )
    if note := _cpu_note(outcome):
        notes.append(f"{note} Otherwise, time a larger micro-batch to learn about the device.")
    return notes


def _cpu_note(outcome: Outcome) -> str:
    if outcome.cpu_share <= CPU_BOUND:
        return ""
    return (
        f"The device waits for the CPU in {outcome.cpu_share:.0%} of this job's compute. "
        "If the job uses CUDA graphs, set cluster.device.dispatch_seconds=0."
    )
