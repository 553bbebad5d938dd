"""This module fits links to timed collectives, and a device's efficiencies to a timed step."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from zsim.calibration.measurements import TimedCollective
from zsim.hardware.cluster import Cluster
from zsim.hardware.collectives import collective_cost
from zsim.hardware.devices import Link
from zsim.hardware.presets import SHEETS
from zsim.io.errors import ScenarioError
from zsim.io.units import MIB, format_seconds
from zsim.mesh import RankGroup
from zsim.result.interval import CPU_BOUND, NETWORK_BOUND
from zsim.result.outcome import Outcome
from zsim.scenario.loading import Scenario
from zsim.simulation.run import simulate

_LINK_CONSTANTS = (
    "bandwidth",
    "latency",
    "start_seconds",
    "half_rate_bytes",
    "switch_efficiency",
    "tree_efficiency",
)
_FIRST_GUESS = {"start_seconds": 1e-5, "half_rate_bytes": 1e5}
_LINK_EFFICIENCIES = ("switch_efficiency", "tree_efficiency", "send_efficiency")
_CEILINGS = dict.fromkeys(_LINK_EFFICIENCIES, 1.0) | {"half_rate_bytes": 64 * MIB}
_SMALL_MESSAGE_WEIGHT = 0.02
"""Messages under 1 MiB use another protocol, and carry little of a step."""
_PULL_TO_PRESET = 0.003
_NOISE = 0.03
_SOME_CONTENTION = 0.1
_DEVICE_EFFICIENCIES = ("matmul_efficiency", "attention_efficiency", "memory_efficiency")
_DELAYS = ("launch_seconds", "dispatch_seconds")
_SLOWEST = 1000.0


def is_between_nodes(sample: TimedCollective, cluster: Cluster) -> bool:
    """Return whether the collective's group reaches beyond one node and NVLink domain."""
    per_node = sample.ranks_per_node or cluster.ranks_per_node
    return sample.span > max(per_node, cluster.fabric.nvlink_domain)


def predicted_seconds(cluster: Cluster, sample: TimedCollective) -> float:
    """Return the time that the collective takes on this cluster."""
    per_node = min(sample.ranks_per_node or cluster.ranks_per_node, sample.span)
    machines = replace(cluster, ranks=sample.span, ranks_per_node=per_node)
    group = RankGroup(sample.ranks, sample.stride)
    return collective_cost(machines, sample.op, sample.bytes, group).seconds


def fit_links(cluster: Cluster, samples: Sequence[TimedCollective]) -> dict[str, Link]:
    """Return the fitted links by name. `intra_node` comes first, since all collectives cross it."""
    links: dict[str, Link] = {}
    for name, between in (("intra_node", False), ("inter_node", True)):
        if own := [s for s in samples if is_between_nodes(s, cluster) == between]:
            links[name] = _fit_link(cluster, name, own)
            cluster = with_link(cluster, name, links[name])
    return links


def with_link(cluster: Cluster, name: str, link: Link) -> Cluster:
    """Return the cluster with its `intra_node` or `inter_node` link replaced."""
    if name == "intra_node":
        return replace(cluster, intra_node=link)
    return replace(cluster, inter_node=link)


def _uses_pcie(cluster: Cluster) -> bool:
    return SHEETS.get(cluster.device.name, {}).get("link", "").startswith("pcie")


def _fit_link(cluster: Cluster, name: str, samples: list[TimedCollective]) -> Link:
    from scipy.optimize import least_squares  # Slow to import, and only a fit needs it.

    # On one cluster's log, a second protocol predicts the sizes left out no better than one curve.
    preset: Link = replace(getattr(cluster, name), low_latency_efficiency=0.0, fence_seconds=0.0)
    guesses = {key: getattr(preset, key) or _FIRST_GUESS.get(key) for key in _LINK_CONSTANTS}
    if name == "intra_node" and len({sample.ranks for sample in samples}) > 1:
        # Hosts differ in how much each further GPU slows the others.
        guesses["contention"] = preset.contention or (
            _SOME_CONTENTION if _uses_pcie(cluster) else 0
        )
    if name == "inter_node" and any(sample.op == "send" for sample in samples):
        guesses["send_efficiency"] = preset.send_efficiency
    else:  # Inside a node a send has no constant of its own, and would bend the others.
        samples = [sample for sample in samples if sample.op != "send"] or samples
    free = {key: value for key, value in guesses.items() if value}
    start = np.log(list(free.values()))
    weights = np.array([1.0 if s.bytes >= MIB else _SMALL_MESSAGE_WEIGHT for s in samples])

    def link_at(x: NDArray[np.float64]) -> Link:
        return replace(preset, **dict(zip(free, np.exp(x).tolist(), strict=True)))

    def residuals(x: NDArray[np.float64]) -> NDArray[np.float64]:
        trial = with_link(cluster, name, link_at(x))
        errors = np.log([predicted_seconds(trial, sample) / sample.seconds for sample in samples])
        return np.concatenate([weights * errors, _PULL_TO_PRESET * (x - start)])

    # Neither a link that is not the slowest nor an algorithm that is not the fastest has a
    # gradient, so start from several places.
    axis = {key: np.arange(len(free)) == index for index, key in enumerate(free)}
    ceiling = np.maximum(np.log([_CEILINGS.get(key, np.inf) for key in free]), start + 1e-9)
    fits = [
        least_squares(
            residuals,
            start + slower * axis["bandwidth"] + worse * axis["tree_efficiency"],
            bounds=(-np.inf, ceiling),
            loss="soft_l1",
            f_scale=_NOISE,
        )
        for slower in (0, -2, -5)
        for worse in ((0, -0.5, -1.5) if name == "inter_node" else (0,))
    ]
    return link_at(min(fits, key=lambda fit: fit.cost).x)


def fit_compute(scenario: Scenario, step_time: float) -> dict[str, float]:
    """Return device constants that give this step time, all moved by one factor."""
    from scipy.optimize import brentq  # Slow to import, and only a fit needs it.

    device = scenario.settings.cluster.build().device

    def slowed(factor: float) -> dict[str, float]:
        rates = {name: min(1.0, getattr(device, name) / factor) for name in _DEVICE_EFFICIENCIES}
        return rates | {name: getattr(device, name) * factor for name in _DELAYS}

    @cache
    def seconds(factor: float) -> float:
        return simulate(with_device(scenario, slowed(factor))).step_time

    is_slower = step_time >= seconds(1.0)
    bound = _SLOWEST if is_slower else min(getattr(device, name) for name in _DEVICE_EFFICIENCIES)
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
    """Return the scenario with these constants of its device replaced."""
    return scenario.replace({f"cluster.device.{name}": value for name, value in values.items()})


def fit_caveats(outcome: Outcome) -> list[str]:
    """Return the reasons why a fit to this step may mislead for other jobs."""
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
