"""Fits the constants of each link inside a node, and of each kind of network, to collectives."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

from benchmarks import measurements
from benchmarks.solver import Constants, Prior, Values, by_owner, series_weights, solve
from zsim.hardware.cluster import Cluster
from zsim.hardware.collectives import collective_cost
from zsim.hardware.devices import Link
from zsim.hardware.presets import NETWORKS, SHEETS
from zsim.io.units import MIB
from zsim.scenario.cluster import ClusterSection

SMALLEST = 2**16
"""Smaller messages take as long as these."""
INSIDE = {
    "efficiency": Prior(0.75, 1),
    "latency": Prior(1e-6),
    "start_seconds": Prior(6e-6),
    "half_rate_bytes": Prior(1e6),
    "pair_penalty": Prior(0.2),
    "low_latency_efficiency": Prior(0.4, 1),
    "fence_seconds": Prior(2e-6),
}
FROM_BUS_RATES = {name: prior for name, prior in INSIDE.items() if name != "pair_penalty"}
"""A few rates of large all-reduces are all that some links have, and show no pair's penalty."""
BETWEEN = {
    "efficiency": Prior(0.9, 1),
    "latency": Prior(4e-6),
    "start_seconds": Prior(30e-6),
    "half_rate_bytes": Prior(1e6),
    "tree_efficiency": Prior(0.9, 1, 0.4),
    "low_latency_efficiency": Prior(0.4, 1),
    "fence_seconds": Prior(5e-6),
    "send_efficiency": Prior(0.7, 1),
}
PRIORS = dict.fromkeys(sorted({sheet["link"] for sheet in SHEETS.values()}), INSIDE) | {
    "nvlink4": INSIDE | {"switch_efficiency": Prior(0.7, 1)},
    "nvlink5": INSIDE | {"switch_efficiency": Prior(0.7, 1)},
    "pcie-bridge": INSIDE | {"contention": Prior(1.0)},
    **dict.fromkeys(("pcie-host", "xgmi"), FROM_BUS_RATES),
    **dict.fromkeys(NETWORKS, BETWEEN),
}
"""Links come before networks, whose collectives cross them too."""
RELATIVES = {"nvlink2": "nvlink3", "nvlink5": "nvlink4"} | dict.fromkeys(NETWORKS[1:], NETWORKS[0])
"""A link without timings takes the constants of its relative."""
PULL = 0.05
_SMALL_MESSAGE_WEIGHT = 0.3


def timings() -> pd.DataFrame:
    """Return a row per timing, with the `owner` of the constants that it shows."""
    rows = pd.concat([measurements.collectives(), measurements.bus_rates()], ignore_index=True)
    rows = rows[(rows.size_bytes >= SMALLEST) & (rows.network != "tcp")]
    links = rows.device.map(lambda name: SHEETS[name]["link"])
    clusters = [
        _cluster(r.device, r.ranks, r.gpus_per_node, r.inter_gbps_per_node, r.rings_only == 1)
        for r in rows.fillna({"inter_gbps_per_node": 0}).itertuples()
    ]
    return rows.assign(link=links, owner=rows.network.fillna(links), cluster=clusters)


@cache
def _cluster(device: str, ranks: int, ranks_per_node: int, gbits: float, rings: bool) -> Cluster:
    network = {"bandwidth": f"{gbits} Gbit/s"} if gbits else {}
    machines = {"device": device, "ranks": ranks, "ranks_per_node": ranks_per_node}
    wiring = {"inter_node": network, "fabric": {"rings_only": rings}}
    return ClusterSection.model_validate(machines | wiring).build()


def errors(rows: pd.DataFrame, constants: Constants) -> np.ndarray:
    """Return each row's predicted over measured time, less one."""
    trials: dict[tuple[int, str], Cluster] = {}
    seconds = []
    for row in rows.itertuples():
        if (key := (id(row.cluster), row.owner)) not in trials:
            inside = row.cluster.intra_node
            trials[key] = replace(
                row.cluster,
                intra_node=Link(inside.bandwidth, peers=inside.peers, **constants[row.link]),
                inter_node=Link(row.cluster.inter_node.bandwidth, **constants[row.owner]),
            )
        trial = trials[key]
        seconds.append(collective_cost(trial, row.op, row.size_bytes, trial.world).seconds)
    return np.array(seconds) * 1e6 / rows.time_us.to_numpy() - 1


def fit(rows: pd.DataFrame) -> Constants:
    """Return the constants of every link and network."""
    constants: Constants = {}
    for owner, priors in PRIORS.items():
        constants[owner] = {name: prior.value for name, prior in priors.items()}
        if len(own := rows[rows.owner == owner]):
            constants |= _fit_one(owner, own, constants)
    unmeasured = RELATIVES.keys() - set(rows.owner)
    return constants | {owner: constants[RELATIVES[owner]] for owner in unmeasured}


def _fit_one(owner: str, rows: pd.DataFrame, known: Constants) -> Constants:
    weights = series_weights(rows, ["family"])
    weights = weights * np.where(rows.size_bytes < MIB, _SMALL_MESSAGE_WEIGHT, 1)

    def weighted(values: Values) -> np.ndarray:
        return weights * np.log1p(errors(rows, known | by_owner(values)))

    priors = {(owner, name): prior for name, prior in PRIORS[owner].items()}
    return by_owner(solve(priors, weighted, PULL))
