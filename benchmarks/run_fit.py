"""Fits the few constants that only whole runs show, and judges them on sources left out.

Each run is simulated with the constants as they are, and again with each one moved. The fits then
work on those slopes, which holds for small moves: refit until the constants stand still.
"""

import math
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import zsim
from benchmarks import measurements
from benchmarks.solver import Constants, Prior, by_owner, solve
from zsim.hardware.presets import SHEETS, SUSTAINED
from zsim.simulation.run import simulate

EVERY_CHIP = "every chip"
PRIORS = {
    "sustained_clock": Prior(0.9, highest=1.1),
    "wrapper_cost": Prior(5.0, lowest=1.0),
    # NCCL takes at most 32 of a device's processors.
    "overlap_slowdown": Prior(0.1, highest=0.25),
    # FlashAttention-2's paper reports twice the rate of its forerunner.
    "flash1_rate": Prior(0.5, highest=1.0),
}
_MOVES = {
    "sustained_clock": 0.9,
    "wrapper_cost": 1.1,
    "overlap_slowdown": 2,
    "flash1_rate": 1.2,
}
_PULL = 0.04
"""A prior weighs this much, where a source on one chip weighs 1."""
_CHIP_PULL = 1.0
"""The common clock pulls this hard on a chip's own, so that every chip has one vote on it."""


def simulated(runs: pd.DataFrame) -> pd.DataFrame:
    """Return `runs` with zsim's answers, and each constant's slope: log seconds over its log."""
    answers = Parallel(-1)(delayed(_answer)(run) for run in _records(runs))
    chips = runs.device.map(lambda device: SHEETS[device]["chip"])
    return runs.assign(chip=chips).join(pd.DataFrame(answers, runs.index))


def _records(runs: pd.DataFrame) -> list[pd.Series]:
    return [run for _, run in runs.astype(object).iterrows()]


def _answer(run: Any) -> dict[str, Any]:
    scenario = zsim.load(measurements.scenario_of(run))
    outcome = simulate(scenario)
    step, device = outcome.step_time, outcome.job.cluster.device
    answer = {
        "predicted": step,
        "verdict": outcome.verdict.word,
        "peak_gib": outcome.rank_columns["steady_peak_bytes"].max() / 2**30,
        "exposed": outcome.exposed_share,
        "utilization": outcome.flops_utilization * step / run.step_time_s,
    }
    keys = {
        "sustained_clock": ("matmul_efficiency", "attention_efficiency"),
        "wrapper_cost": ("dispatch_seconds",) if run.framework == "megatron" else (),
        "overlap_slowdown": ("overlap_slowdown",) if run.gpus > 1 else (),
        "flash1_rate": ("attention_efficiency",) if run.attention == "flash1" else (),
    }
    for name, move in _MOVES.items():
        change = {f"cluster.device.{key}": getattr(device, key) * move for key in keys[name]}
        moved = (
            simulate(scenario.replace(change)).step_time if change and run.status == "ok" else step
        )
        answer[name] = math.log(moved / step) / math.log(move)
    return answer


def errors(runs: pd.DataFrame, constants: Constants) -> np.ndarray:
    """Return each run's predicted over measured time, less one."""

    def logs(of: Constants, name: str) -> np.ndarray:
        return np.log([of.get(chip, {}).get(name, of[EVERY_CHIP][name]) for chip in runs.chip])

    shift = sum(runs[name] * (logs(constants, name) - logs(SUSTAINED, name)) for name in PRIORS)
    return (runs.predicted * np.exp(shift) / runs.step_time_s - 1).to_numpy()


def fit(runs: pd.DataFrame) -> Constants:
    """Return the constants. Every source weighs the same on each chip, however many runs it has."""
    weights = runs.groupby(["source", "chip"]).source.transform("size").to_numpy() ** -0.5
    # With one source, a chip's own clock would be that source's constant.
    chips = [chip for chip, sources in runs.groupby("chip").source.nunique().items() if sources > 1]
    priors = {(EVERY_CHIP, name): prior for name, prior in PRIORS.items()}
    priors |= {(chip, "sustained_clock"): PRIORS["sustained_clock"] for chip in chips}

    def residuals(values: dict[tuple[str, str], float]) -> np.ndarray:
        common = values[EVERY_CHIP, "sustained_clock"]
        apart = np.log([values[chip, "sustained_clock"] / common for chip in chips])
        return np.r_[weights * np.log1p(errors(runs, by_owner(values))), _CHIP_PULL * apart]

    return by_owner(solve(priors, residuals, _PULL))


def constant_utilization(runs: pd.DataFrame) -> pd.Series:
    """Return the errors of a baseline: other sources' median utilization, on the chip if known."""
    found = []
    for (source, chip), own in runs.groupby(["source", "chip"]):
        others = runs[runs.source != source]
        others = others[others.chip == chip] if (others.chip == chip).any() else others
        found.append(own.utilization / others.groupby("source").utilization.median().median() - 1)
    return pd.concat(found)
