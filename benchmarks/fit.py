"""Fits the presets' constants to the published measurements, and writes zsim/hardware/fitted.json.

Each constant belongs to a chip or a link. Each has a prior, so that one with no measurement behind
it stays at a published or usual value. Run it with `python -m benchmarks.fit`.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.optimize import least_squares
from scipy.stats import gmean

import zsim
from benchmarks import measurements

FITTED = Path(__file__).parents[1] / "zsim/hardware/fitted.json"
# Preset: its chip, and the link inside its node.
PARTS = {
    "v100-16gb": ("volta", "nvlink2"),
    "v100-32gb": ("volta", "nvlink2"),
    "a100-40gb": ("ampere", "nvlink3"),
    "a100-80gb": ("ampere", "nvlink3"),
    "h100-80gb": ("hopper", "nvlink4"),
    "h200": ("hopper", "nvlink4"),
    "b200": ("blackwell", "nvlink4"),
    "l40s": ("ada", "pcie through the host"),
    "rtx4090": ("ada", "pcie peer to peer"),
    "mi300x": ("cdna3", "xgmi"),
}
# The best measured product over the vendor's peak, from stas00/ml-engineering.
BEST_MATMUL = {
    "ampere": 271.2 / 312,
    "hopper": 794.5 / 989,
    "blackwell": 1745 / 2250,
    "cdna3": 668.4 / 1300,
}
USUAL_MATMUL, USUAL_ATTENTION = 0.8, 0.6
"""The second is flash attention's rate over that of the best product."""
LINK_PRIORS = {
    "efficiency": 0.75,
    "latency": 1e-6,
    "start_seconds": 6e-6,
    "half_rate_bytes": 1e6,
    "pair_penalty": 0.2,
}
NETWORK_PRIORS = {
    "efficiency": 0.9,
    "latency": 10e-6,
    "start_seconds": 30e-6,
    "half_rate_bytes": 1e6,
}
NOISE, PRIOR_WEIGHT = 0.05, 0.3

Key = tuple[str, str]
"""An owner, and the name of one of its constants."""
Values = dict[Key, float]
PerRow = Callable[[Values], np.ndarray]


def priors() -> Values:
    values = {("network", name): value for name, value in NETWORK_PRIORS.items()}
    values |= {("every chip", "memory_efficiency"): 0.8, ("every chip", "overlap_slowdown"): 0.1}
    values["nvlink4", "switch_efficiency"] = 0.7
    values["pcie through the host", "contention"] = 1.0
    for chip, link in PARTS.values():
        best = BEST_MATMUL.get(chip, USUAL_MATMUL)
        values[chip, "matmul_efficiency"] = best
        values[chip, "attention_efficiency"] = best * USUAL_ATTENTION
        values |= {(link, name): value for name, value in LINK_PRIORS.items()}
    return values


def by_preset(values: Values) -> measurements.Presets:
    def of(*owners: str) -> dict[str, float]:
        found = {name: value for (owner, name), value in values.items() if owner in owners}
        return {n: round(v) if n.endswith("bytes") else float(f"{v:.6g}") for n, v in found.items()}

    return {
        preset: {
            "device": of(chip, "every chip"),
            "intra_node": of(link),
            "inter_node": of("network"),
        }
        for preset, (chip, link) in PARTS.items()
    }


def solve(values: Values, keys: list[Key], errors: PerRow, loss: str) -> Values:
    """Moves `keys` to make `errors(values)`, which are log ratios, small."""
    start = np.log([priors()[key] for key in keys])

    def residuals(x: np.ndarray) -> np.ndarray:
        return np.r_[
            errors(values | dict(zip(keys, np.exp(x), strict=True))), PRIOR_WEIGHT * (x - start)
        ]

    highest = [0 if name.endswith("efficiency") else np.inf for _, name in keys]
    found = least_squares(
        residuals,
        start,
        bounds=(-np.inf, highest),
        loss=loss,
        f_scale=NOISE,
        diff_step=1e-3,
        ftol=1e-4,
        max_nfev=30,
    )
    return values | dict(zip(keys, np.exp(found.x).tolist(), strict=True))


def source_weights(rows: pd.DataFrame) -> np.ndarray:
    """Rows of one source share their mistakes, so n of them count as the square root of n."""
    weights = rows.groupby("source").source.transform("size").to_numpy() ** -0.25
    return weights / weights.max()


def fit_links(values: Values, rows: pd.DataFrame) -> Values:
    """Each link from its single-node rows, and then the network from the others."""
    rows = rows[rows.size_bytes >= measurements.MIB]
    links = rows.device.map(lambda preset: PARTS[preset][1])
    owners = links.where(rows.ranks <= rows.gpus_per_node, "network")
    for owner in sorted(set(owners), key=lambda owner: owner == "network"):
        own = list(rows[owners == owner].itertuples())
        weights = source_weights(rows[owners == owner])

        def errors(
            trial: Values, own: list[Any] = own, weights: np.ndarray = weights
        ) -> np.ndarray:
            constants = by_preset(trial)
            return weights * np.log(
                [measurements.collective_seconds(r, constants) * 1e6 / r.time_us for r in own]
            )

        # Cauchy's loss all but ignores a cluster whose network is not the one assumed.
        values = solve(values, [key for key in values if key[0] == owner], errors, "cauchy")
    return values


def step_times(runs: pd.DataFrame, values: Values) -> np.ndarray:
    constants = by_preset(values)
    scenarios = (measurements.scenario_of(run, constants) for run in runs.itertuples())
    return np.array(Parallel(-1)(delayed(_step_time)(scenario) for scenario in scenarios))


def _step_time(scenario: dict[str, Any]) -> float:
    return zsim.simulate(scenario).step_time


def linearized(runs: pd.DataFrame, values: Values) -> PerRow:
    """A quick stand-in for `step_times`: a step is nearly linear in each cost, 1 / efficiency."""
    names = ("matmul_efficiency", "attention_efficiency", "memory_efficiency", "overlap_slowdown")
    base = step_times(runs, values)
    slopes = {}
    for name in names:
        slower = {
            k: v * (1.1 if name == "overlap_slowdown" else 1 / 1.1)
            for k, v in values.items()
            if k[1] == name
        }
        slopes[name] = (step_times(runs, values | slower) - base) / 0.1
    chips = [PARTS[preset][0] for preset in runs.device]

    def predict(trial: Values) -> np.ndarray:
        total = base.copy()
        for name in names:
            keys = [
                (chip, name) if (chip, name) in values else ("every chip", name) for chip in chips
            ]
            ratio = np.array([trial[key] / values[key] for key in keys])
            total += slopes[name] * ((ratio if name == "overlap_slowdown" else 1 / ratio) - 1)
        return total

    return predict


def fit_chips(
    values: Values, runs: pd.DataFrame, predict: PerRow, used: np.ndarray | bool
) -> Values:
    """Only the runs where `used` holds count."""
    chips = {"every chip", *(chip for chip, _ in PARTS.values())}
    weights = source_weights(runs) * used
    measured = runs.step_time_s.to_numpy()
    keys = [key for key in values if key[0] in chips]
    values = solve(
        values, keys, lambda trial: np.log(predict(trial) / measured) * weights, "soft_l1"
    )
    # A chip without runs falls as far short of its prior as those with runs do.
    timed = sorted({PARTS[preset][0] for preset in runs.device[weights > 0]})
    for name in ("matmul_efficiency", "attention_efficiency"):
        shortfall = gmean([values[chip, name] / priors()[chip, name] for chip in timed])
        for chip in chips - {"every chip", *timed}:
            values[chip, name] = priors()[chip, name] * shortfall
    return values


def fit_everything(runs: pd.DataFrame, rows: pd.DataFrame) -> tuple[Values, PerRow]:
    values = fit_links(priors(), rows)
    for _ in range(2):
        predict = linearized(runs, values)
        values = fit_chips(values, runs, predict, used=True)
    return values, predict


if __name__ == "__main__":
    timed = measurements.training_runs().query("status == 'ok'")
    fitted, _ = fit_everything(timed, measurements.collectives())
    FITTED.write_text(json.dumps(by_preset(fitted), indent=1) + "\n")
    print("\n".join(f"{owner:22} {name:22} {value:.3g}" for (owner, name), value in fitted.items()))
