"""Fits a link's constants to timed collectives."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from zsim.calibration.samples import Sample
from zsim.hardware.cluster import Cluster
from zsim.hardware.collectives import collective_cost
from zsim.hardware.devices import Link
from zsim.hardware.presets import SHEETS
from zsim.io.units import MIB
from zsim.mesh import RankGroup

_CONSTANTS = (
    "bandwidth",
    "latency",
    "start_seconds",
    "half_rate_bytes",
    "switch_efficiency",
    "tree_efficiency",
)
_FIRST_GUESS = {"start_seconds": 1e-5, "half_rate_bytes": 1e5}
_SHARES = ("switch_efficiency", "tree_efficiency", "send_efficiency")
_CEILINGS = dict.fromkeys(_SHARES, 1.0) | {"half_rate_bytes": 64 * MIB}
_SMALL_MESSAGE_WEIGHT = 0.02
"""Messages under 1 MiB use another protocol, and carry little of a step."""
_PULL_TO_PRESET = 0.003
_NOISE = 0.03
_SOME_CONTENTION = 0.1


def is_between_nodes(sample: Sample, cluster: Cluster) -> bool:
    per_node = sample.ranks_per_node or cluster.ranks_per_node
    return sample.span > max(per_node, cluster.fabric.nvlink_domain)


def predicted(cluster: Cluster, sample: Sample) -> float:
    per_node = min(sample.ranks_per_node or cluster.ranks_per_node, sample.span)
    machines = replace(cluster, ranks=sample.span, ranks_per_node=per_node)
    group = RankGroup(sample.ranks, sample.stride)
    return collective_cost(machines, sample.op, sample.bytes, group).seconds


def fit_links(cluster: Cluster, samples: Sequence[Sample]) -> dict[str, Link]:
    """The link inside nodes first, since collectives between nodes cross it too."""
    links: dict[str, Link] = {}
    for name, between in (("intra_node", False), ("inter_node", True)):
        if own := [s for s in samples if is_between_nodes(s, cluster) == between]:
            links[name] = _fit(cluster, name, own)
            cluster = with_link(cluster, name, links[name])
    return links


def with_link(cluster: Cluster, name: str, link: Link) -> Cluster:
    return (
        replace(cluster, intra_node=link)
        if name == "intra_node"
        else replace(cluster, inter_node=link)
    )


def _is_bus(cluster: Cluster) -> bool:
    return SHEETS.get(cluster.device.name, {}).get("link", "").startswith("pcie")


def _fit(cluster: Cluster, name: str, samples: list[Sample]) -> Link:
    from scipy.optimize import least_squares  # Slow to import, and only a fit needs it.

    # On one cluster's log, a second protocol predicts the sizes left out no better than one curve.
    preset: Link = replace(getattr(cluster, name), low_latency_efficiency=0.0, fence_seconds=0.0)
    guesses = {key: getattr(preset, key) or _FIRST_GUESS.get(key) for key in _CONSTANTS}
    if name == "intra_node" and len({sample.ranks for sample in samples}) > 1:
        # Hosts differ in how much each further card slows the others.
        guesses["contention"] = preset.contention or (_SOME_CONTENTION if _is_bus(cluster) else 0)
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
        errors = np.log([predicted(trial, sample) / sample.seconds for sample in samples])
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
