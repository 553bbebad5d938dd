"""Refits generation and the RL tools' own work: `python -m benchmarks.rl_fit`.

It writes rl.json in zsim/hardware/data, and a table of docs/accuracy.md. Run it after the other
fits.
"""

from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

from benchmarks.fit import stored
from benchmarks.measurements import DATA
from benchmarks.solver import (
    Constants,
    Prior,
    by_owner,
    left_out,
    rounded,
    series_weights,
    solve,
    spread,
)
from docs.blocks import fill, markdown_table
from zsim import load
from zsim.generation.replica import Replica
from zsim.hardware.presets import RL
from zsim.model.readers.sources import load_model
from zsim.scenario.cluster import ClusterSection
from zsim.simulation.run import simulate

_DECODING = {
    ("decoding", "bandwidth_share"): Prior(0.8, highest=1.0),
    ("decoding", "layer_seconds"): Prior(1e-4),
    ("decoding", "sequence_seconds"): Prior(3e-5),
}
_TOOLS = {
    ("tools", "generation_factor"): Prior(1.2),
    ("tools", "pass_factor"): Prior(1.2),
    ("tools", "token_seconds"): Prior(1e-6),
}
_PULL = 0.02
_PARTS = {"rollout": "Sync and generation", "update": "Updates", "step": "Whole RL step"}


@cache
def _replica(name: str, device: str, tensor: int, weights: str) -> Replica:
    model = load_model(name, Path())
    cluster = ClusterSection.model_validate({"device": device, "ranks": tensor}).build()
    return Replica(model, model.architecture, cluster, tensor, 1 if weights == "fp8" else 2)


def token_times() -> pd.DataFrame:
    """Return the published times of a token."""
    return pd.read_csv(DATA / "decoding.csv")


def decoding_errors(rows: pd.DataFrame, constants: Constants) -> np.ndarray:
    """Return each row's relative error. Under `serving`, only the others' prompts delay a token."""
    seconds = []
    for row in rows.itertuples():
        replica = _replica(row.model, row.device, row.tensor, row.weights)
        prompts = row.batch - (row.kind == "serving")
        prefill = replica.prefill_seconds(prompts * row.prompt, row.prompt)
        length = row.prompt + row.response / 2
        each = replica.token_seconds(row.batch, length, constants["decoding"])
        seconds.append(each + prefill / row.response)
    return np.array(seconds) / rows.s_per_token.to_numpy() - 1


def rl_steps() -> pd.DataFrame:
    """Return a row for each published time, with its job's phases before any tool's own work."""
    rows = []
    for run in pd.read_json(DATA / "rl_runs.jsonl", lines=True).itertuples():
        with patch.dict(RL["tools"], generation_factor=1, pass_factor=1):
            outcome = simulate(load(run.scenario))
            bare = outcome.rl_step.phases | {"tokens": outcome.job.rollout.tokens}
        rows += [
            bare | {"source": run.source, "part": part, "seconds": seconds}
            for part, seconds in run.seconds.items()
        ]
    return pd.DataFrame(rows)


def step_errors(rows: pd.DataFrame, constants: Constants) -> np.ndarray:
    """Return each row's relative error."""
    tools = constants["tools"]
    rollout = rows["sync"] + tools["generation_factor"] * rows["generate"]
    update, log_probs = (tools["pass_factor"] * rows[name] for name in ("update", "log_probs"))
    step = rollout + log_probs + update + tools["token_seconds"] * rows["tokens"]
    ours = np.select([rows.part == "rollout", rows.part == "update"], [rollout, update], step)
    return ours / rows.seconds.to_numpy() - 1


def fit_decoding(rows: pd.DataFrame) -> Constants:
    """Return the constants of a decoding step, which are the same for every device and engine."""
    weights = series_weights(rows, ["source", "device", "model"])
    return by_owner(
        solve(_DECODING, lambda v: weights * np.log1p(decoding_errors(rows, by_owner(v))), _PULL)
    )


def fit_tools(rows: pd.DataFrame) -> Constants:
    """Return the constants of the tools' own work, which are the same for every tool."""
    weights = series_weights(rows, ["source", "part"])
    return by_owner(
        solve(_TOOLS, lambda v: weights * np.log1p(step_errors(rows, by_owner(v))), _PULL)
    )


def range_of(steps: pd.DataFrame) -> dict[str, float]:
    """Return the factors that hold every whole step whose source was left out of the fit.

    Three sources are too few to cut a tenth off each end, so their extremes stand for 80%.
    """
    ratios = 1 / (1 + steps.loc[steps.part == "step", "unseen"])
    return {"low": ratios.min(), "high": ratios.max()}


def main() -> None:
    """Refit and store the constants, and write the table of their errors."""
    tokens = token_times()
    decoding = rounded(fit_decoding(tokens))
    tokens["error"] = decoding_errors(tokens, decoding)
    tokens["unseen"] = left_out(tokens, "source", fit_decoding, decoding_errors)
    RL["decoding"].update(decoding["decoding"])
    steps = rl_steps()
    tools = rounded(fit_tools(steps))
    steps["error"] = step_errors(steps, tools)
    steps["unseen"] = left_out(steps, "source", fit_tools, step_errors)
    stored("rl", decoding | tools | {"range": range_of(steps)})
    groups = [
        ("One token", tokens),
        *((name, steps[steps.part == p]) for p, name in _PARTS.items()),
    ]
    table = markdown_table(
        (
            "Time of",
            "Sources",
            "Timings",
            "Median error",
            "90th",
            "Source left out: median",
            "90th",
        ),
        [(n, r.source.nunique(), len(r), *spread(r.error), *spread(r.unseen)) for n, r in groups],
    )
    fill("accuracy.md", {"rl": table})


if __name__ == "__main__":
    main()
