"""How far a real step may lie from the simulated one.

The factors in hardware/data/errors.json are those of published runs, each predicted by a fit that
never saw its source. docs/accuracy.md gives the method.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

from zsim.hardware.presets import ERRORS, SHEETS

if TYPE_CHECKING:
    from zsim.result.outcome import Outcome

NETWORK_BOUND = 0.2
"""The exposed communication, as a share of the step, above which a job counts as bound by it."""


class StepRange(NamedTuple):
    """Seconds, meant to hold four real runs in five."""

    low: float
    high: float
    reason: str


def step_range(outcome: "Outcome") -> StepRange:
    job, step = outcome.job, outcome.step_time
    cluster = job.settings.cluster
    exposed = outcome.step_split.exposed_communication / step
    is_calibrated = all(map(cluster.device.stated, ("matmul_efficiency", "memory_efficiency")))
    if is_calibrated:
        bands = {"the device is calibrated": "calibrated"}
    else:
        bands = dict.fromkeys(_unmeasured(outcome), "unfamiliar")
    if exposed > NETWORK_BOUND:
        links = cluster.inter_node if job.cluster.nodes > 1 else cluster.intra_node
        if not (is_calibrated and links.stated("efficiency")):
            bands["transfers bind it"] = "network-bound"
    bands = bands or {"jobs like it were measured": "usual"}
    lows, highs = zip(*(ERRORS["factors"][band] for band in bands.values()), strict=True)
    return StepRange(step * min(1, *lows), step * max(1, *highs), "; ".join(bands))


def is_tie(one: float, other: float) -> bool:
    """Whether zsim cannot tell two speeds apart, of one model on one cluster."""
    return abs(math.log(one / other)) <= math.log(ERRORS["tie"])


def _unmeasured(outcome: "Outcome") -> list[str]:
    """What sets the job apart from every published run."""
    job, measured = outcome.job, ERRORS["measured"]
    device, workload = job.cluster.device, job.workload
    rules = sorted({group.optimizer for group in job.groups if group.rule.couples})
    unlike = {
        f"on the {device.name}": SHEETS.get(device.name, {}).get("chip") not in measured["chips"]
        or device.relative is not None,
        f"on over {measured['ranks']:,} ranks": job.cluster.ranks > measured["ranks"],
        f"with sequences over {measured['length']:,}": workload.sequence_length
        > measured["length"],
        "in fp32": workload.precision.compute == "fp32",
        "of a model outside the built-in families": not (
            job.model.architecture and job.model.graphs
        ),
        f"with {' or '.join(rules)}": bool(rules),
    }
    return [f"no measured run {how}" for how, applies in unlike.items() if applies]
