"""How far a real step may lie from the simulated one.

The factors in hardware/data/errors.json are those of published runs, each predicted by a fit that
never saw its source. docs/accuracy.md gives the method.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from zsim.hardware.presets import ERRORS, NODES, SHEETS
from zsim.model.precision import INT8

if TYPE_CHECKING:
    from zsim.result.outcome import Outcome

CPU_BOUND = 0.2
"""The share of compute spent waiting for the CPU, above which the host decides the step."""
NETWORK_BOUND = 0.2
"""The exposed communication, as a share of the step, above which a job counts as bound by it."""


class StepRange(NamedTuple):
    """Seconds, meant to hold four real runs in five."""

    low: float
    high: float
    reason: str

    def figures(self) -> dict[str, Any]:
        """These keys are the public JSON."""
        return {"step_time_range": [self.low, self.high], "step_time_range_reason": self.reason}


def step_range(outcome: "Outcome") -> StepRange:
    job, step = outcome.job, outcome.step_time
    cluster = job.settings.cluster
    is_calibrated = all(map(cluster.device.stated, ("matmul_efficiency", "memory_efficiency")))
    if is_calibrated:
        bands = {"the device is calibrated": "calibrated"}
    else:
        bands = _unfamiliar(_work(outcome))
        if outcome.cpu_share > CPU_BOUND:
            bands["the CPU paces it, and few such runs were measured"] = "unfamiliar"
    has_network = job.cluster.ranks > job.cluster.ranks_per_island
    link = cluster.inter_node if has_network else cluster.intra_node
    # A device's efficiencies say nothing about the network.
    if not (is_calibrated and link.stated("efficiency")):
        bands |= _unfamiliar(_network(outcome))
        if outcome.exposed_share > NETWORK_BOUND:
            bands["transfers bind it"] = "network-bound"
    bands = bands or {"jobs like it were measured": "usual"}
    lows, highs = zip(*(ERRORS["factors"][band] for band in bands.values()), strict=True)
    return StepRange(step * min(1, *lows), step * max(1, *highs), "; ".join(bands))


def is_tie(one: float, other: float) -> bool:
    """Whether zsim cannot tell two speeds apart, of one model on one cluster."""
    return abs(math.log(one / other)) <= math.log(ERRORS["tie"])


def _unfamiliar(traits: dict[str, bool]) -> dict[str, str]:
    return {f"no measured run {how}": "unfamiliar" for how, applies in traits.items() if applies}


def _work(outcome: "Outcome") -> dict[str, bool]:
    """What may set the job's compute apart from that of every published run."""
    job, measured = outcome.job, ERRORS["measured"]
    device, workload = job.cluster.device, job.workload
    rules = sorted({group.optimizer for group in job.groups if group.rule.couples})
    preset = NODES[job.settings.cluster.device.preset].device
    return {
        f"on the {device.name}": SHEETS.get(device.name, {}).get("chip") not in measured["chips"]
        or device.relative is not None,
        "on a device with this peak": device.peak_flops != preset.peak_flops,
        f"with sequences over {measured['length']:,}": workload.sequence_length
        > measured["length"],
        "in fp32": workload.precision.compute == "fp32",
        "of a model outside the built-in families": not (
            job.model.architecture and job.model.graphs
        ),
        "with int8 weights": any(tensor.dtype == INT8 for tensor in job.model.frozen),
        f"with {' or '.join(rules)}": bool(rules),
        f"under {job.pipeline.schedule}": job.pipeline.schedule not in ("1f1b", "gpipe"),
    }


def _network(outcome: "Outcome") -> dict[str, bool]:
    """The same for its transfers."""
    cluster, most = outcome.job.cluster, ERRORS["measured"]["ranks"]
    island, fabric = cluster.ranks_per_island, cluster.fabric
    below_one_switch = max(island, fabric.nodes_per_switch * cluster.ranks_per_node)
    return {
        f"on over {most:,} ranks": cluster.ranks > most,
        "in an NVLink domain": cluster.nodes > 1 and island > cluster.ranks_per_node,
        "on an oversubscribed fabric": fabric.oversubscription > 1
        and cluster.ranks > below_one_switch,
    }
