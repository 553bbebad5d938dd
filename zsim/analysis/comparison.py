"""A comparison ranks its runs, and tests whether the winner's lead rests on an assumed value.

The best slower run that assumes other values is run again with each of the winner's, and then with
all that gained over 1%. Precision is never tried, since it changes what the model learns.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from zsim.analysis.goodput import risk_of
from zsim.analysis.sweep import Point, Runner, grid
from zsim.result.interval import is_tie
from zsim.result.outcome import Outcome
from zsim.result.summary import Row, heaviest_tensor
from zsim.scenario.loading import Scenario
from zsim.simulation.prepare import values_in_effect

Run = tuple[Point, Row]
Runs = Sequence[Run]
"""Each point of a comparison comes with its row of figures, or with its error."""
VERDICTS = ("fits", "tight", "unknown", "out-of-memory")
NET_SPEED = "net_tokens_per_second"
"""This column holds the tokens a second after saves, failures and resumes."""
_SETTABLE = ("training.kernels", "training.loss", "sharding.stage", "sharding.partition")
"""Their defaults differ by framework, and none changes the hardware or what the model learns."""
_SAME = 1e-3
_GAIN = 1.01


def points_of(scenarios: Sequence[Scenario], axes: Mapping[str, Sequence[Any]]) -> list[Point]:
    """Return a comparison's points, which all resume if whole runs or checkpoints are compared."""
    points = grid(scenarios, axes)
    is_net = any(scenario.settings.training.tokens for scenario in scenarios) or any(
        key == "training.tokens" or key.partition(".")[0] == "checkpoint" for key in axes
    )
    figures = partial(_figures, is_net=is_net)
    return [point._replace(resumes=is_net, more_figures=figures) for point in points]


def _figures(outcome: Outcome, is_net: bool) -> Row:
    job, assumed = outcome.job, outcome.job.remarks.assumptions
    values = assumed | values_in_effect(outcome.layouts[0])
    if outcome.layouts[0].ownership.ranks == job.data_group.size:
        values["sharding.shard_group"] = "all ranks"  # One choice, whatever their number.
    row = {
        "model_name": job.model.name,
        "device_name": job.cluster.device.name,
        "ranks": job.devices,
        "launchable": outcome.framework.launchable,
        **heaviest_tensor(outcome),
        "assumed": list(assumed),
        "values": values,
    }
    if is_net or job.settings.training.tokens:
        risk = risk_of(outcome)
        row[NET_SPEED] = risk and risk.goodput * outcome.tokens_per_second
        row |= {"goodput": risk.goodput} if risk else {}
    return row


def explained(runs: Runs, runner: Runner) -> list[Run]:
    """Return the runs with the `assumed` values that differ, and a `rematch` for one loser."""
    done = [row for _, row in runs if not row["error"]]
    seen: dict[str, set[str]] = {}
    for row in done:
        for key, value in row["values"].items():
            seen.setdefault(key, set()).add(value)
    for row in done:
        values = row.pop("values")
        row["assumed"] = {key: values[key] for key in row["assumed"] if len(seen[key]) > 1}
        row["rematch"] = None
    if done and (rival := _rival(runs)):
        rival[1]["rematch"] = _rematch(rival, _borrowed(winner_of(runs)[1], rival[1]), runner)
    return list(runs)


def speed_of(row: Row) -> float:
    """Return the tokens a second by which a run is ranked: the net ones, where it has them."""
    net = row.get(NET_SPEED)
    return float(row["tokens_per_second"] if net is None else net)


def standing(row: Row) -> tuple[int, bool, float]:
    """Return what sorts runs: the verdict, then whether they can resume, then their speed."""
    return VERDICTS.index(row["verdict"]), bool(row["cannot_resume"]), -speed_of(row)


def are_tied(one: Row, other: Row) -> bool:
    """Return whether zsim cannot tell two runs' speeds apart.

    Equal steps share their error, so it cannot hide a difference in goodput.
    """
    speeds = speed_of(one), speed_of(other)
    if math.isclose(one["tokens_per_second"], other["tokens_per_second"], rel_tol=_SAME):
        return math.isclose(*speeds, rel_tol=_SAME)
    return min(speeds) > 0 and is_tie(*speeds)


def winner_of(runs: Runs) -> Run:
    """Return the best run that starts, a launchable one if any, or else the nearest miss."""
    if not (starting := _starting(runs)):
        return max((run for run in runs if not run[1]["error"]), key=lambda r: r[1]["room_bytes"])
    return next((run for run in starting if run[1]["launchable"]), starting[0])


def _starting(runs: Iterable[Run]) -> list[Run]:
    starting = (run for run in runs if run[1]["verdict"] in VERDICTS[:-1])
    return sorted(starting, key=lambda run: standing(run[1]))


def _rival(runs: Runs) -> Run | None:
    """Return the best slower run that could be set as the winner is assumed to be."""
    _, winner = winner_of(runs)
    for point, row in _starting(runs):
        is_peer = row["launchable"] == winner["launchable"] and not row["cannot_resume"]
        if is_peer and speed_of(row) < speed_of(winner) and _borrowed(winner, row):
            return point, row
    return None


def _borrowed(winner: Row, loser: Row) -> dict[str, Any]:
    """Return the winner's assumed values, where the loser assumes others and might set these."""
    keys = [*_SETTABLE, "checkpoint.mode"] if NET_SPEED in winner else _SETTABLE
    theirs, own = winner["assumed"], loser["assumed"]
    return {
        key: int(theirs[key]) if theirs[key].isdigit() else theirs[key]
        for key in keys
        if key in theirs and key in own and theirs[key] != own[key]
    }


def _rematch(loser: Run, borrowed: Mapping[str, Any], runner: Runner) -> Row | None:
    """Run the loser with each borrowed value, and then with all those that gained together.

    Return the `settings` of the best of these runs, which are none if nothing gained, and its
    speed. A value that the loser's framework refuses is not among those `tried`.
    """
    point, before = loser

    def rerun(changes: Sequence[Mapping[str, Any]]) -> list[Run]:
        points = [point._replace(overrides={**point.overrides, **c}, labels=c) for c in changes]
        return [run for run in runner.run(points) if not run[1]["error"]]

    def gains(run: Run) -> bool:
        is_as_safe = standing(run[1])[:2] <= standing(before)[:2] and not run[1]["cannot_resume"]
        return is_as_safe and speed_of(run[1]) > _GAIN * speed_of(before)

    tried = rerun([{key: value} for key, value in borrowed.items()])
    if len(better := list(filter(gains, tried))) > 1:
        better += filter(gains, rerun([_settings(better)]))
    if not tried or runner.interrupted:
        return None
    best = max(better, key=lambda run: speed_of(run[1]), default=None)
    row = best[1] if best else before
    return {
        "tried": _settings(tried),
        "settings": _settings([best] if best else []),
        **{key: row[key] for key in ("verdict", "tokens_per_second", NET_SPEED) if key in row},
    }


def _settings(reruns: Runs) -> dict[str, Any]:
    return {key: value for point, _ in reruns for key, value in point.labels.items()}
