"""The 80% interval of the step time: how far a real step may lie from the simulated one.

The factors in hardware/data/errors.json are those of published runs, each predicted by a fit that
never saw its source. docs/accuracy.md gives the method.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from zsim.hardware.cluster import Cluster
from zsim.hardware.collectives import collective_cost
from zsim.hardware.presets import ERRORS, NODES, SHEETS
from zsim.io.units import GIB
from zsim.job.job import Job
from zsim.job.layout import Layout
from zsim.mesh import RankGroup, footprint
from zsim.model.operators.recurrences import is_recurrent
from zsim.model.precision import INT8
from zsim.result.timing import CohortStep
from zsim.result.traffic import step_traffic

CPU_BOUND = 0.2
"""The share of compute spent waiting for the CPU, above which the host decides the step."""
NETWORK_BOUND = 0.2
"""The exposed communication, as a share of the step, above which a job counts as bound by it."""
_FEW_TOKENS = 1500
"""Published fine-tunes whose mean micro-batch was smaller took up to 1.7 times as long."""
_UNMEASURED = "no measured run "
_THROUGH_HOST = ("pcie-host", "pcie-bridge")


class StepRange(NamedTuple):
    """The 80% interval of a real run's step time in seconds, and why it is so wide."""

    low: float
    high: float
    reason: str

    def figures(self) -> dict[str, Any]:
        """Return the interval under its keys in the public JSON."""
        return {"step_time_range": [self.low, self.high], "step_time_range_reason": self.reason}


def step_range(
    layout: Layout,
    steps: Sequence[CohortStep],
    step_time: float,
    cpu_share: float,
    exposed_share: float,
) -> StepRange:
    """Return the interval around a simulated step, which widens for jobs unlike those measured."""
    job = layout.job.whole
    cluster = job.settings.cluster
    is_calibrated = all(map(cluster.device.stated, ("matmul_efficiency", "memory_efficiency")))
    if is_calibrated:
        bands = {"the device is calibrated": "calibrated"}
    else:
        bands = _unfamiliar(_compute_traits(layout))
        if cpu_share > CPU_BOUND:
            bands["the CPU paces it, and few such runs were measured"] = "unfamiliar"
        if job.batches and job.batches.typical < _FEW_TOKENS and not job.workload.compile:
            bands["published runs of such small micro-batches were slower"] = "unfamiliar"
    has_network = job.cluster.ranks > job.cluster.ranks_per_domain
    link = cluster.inter_node if has_network else cluster.intra_node
    # A device's efficiencies say nothing about the network.
    if not (is_calibrated and link.stated("efficiency")):
        bands |= _unfamiliar(_network_traits(job))
        if exposed_share > NETWORK_BOUND:
            bands["transfers bind it"] = "network-bound"
    uses_ideal = (has_network and cluster.inter_node.ideal) or (
        min(job.cluster.ranks, job.cluster.ranks_per_domain) > 1 and cluster.intra_node.ideal
    )
    bands |= _unfamiliar({"over an ideal link": uses_ideal})
    shortest = longest = step_time
    if _link_inside(job) in _THROUGH_HOST:
        shortest, longest = _on_other_hosts(job.cluster, steps, step_time)
        slowest, fastest = ERRORS["through_host"]
        reason = f"its GPUs talk through the host, and hosts differ {fastest / slowest:.0f}-fold"
        bands[reason] = "usual"
    bands = bands or {"jobs like it were measured": "usual"}
    lows, highs = zip(*(ERRORS["factors"][band] for band in bands.values()), strict=True)
    reason = "; ".join(bands)
    if reason.count(_UNMEASURED) > 1:  # The words stand once, before all that they apply to.
        traits = [band.removeprefix(_UNMEASURED) for band in bands if _UNMEASURED in band]
        others = [band for band in bands if _UNMEASURED not in band]
        reason = "; ".join([_UNMEASURED + ", nor ".join(traits), *others])
    return StepRange(shortest * min(1, *lows), longest * max(1, *highs), reason)


def is_tie(one: float, other: float) -> bool:
    """Return whether zsim cannot tell two speeds apart, of one model on one cluster."""
    return abs(math.log(one / other)) <= math.log(ERRORS["tie"])


def _link_inside(job: Job) -> str | None:
    """Return the kind of link between a node's ranks, if zsim relies on a preset for its rate."""
    section = job.settings.cluster
    link = section.intra_node
    if job.cluster.ranks_per_node == 1 or link.ideal or link.stated("efficiency"):
        return None
    return SHEETS.get(section.device.preset, {}).get("link")


def _on_other_hosts(
    cluster: Cluster, steps: Sequence[CohortStep], step: float
) -> tuple[float, float]:
    """Return the step on the fastest and on the slowest host whose rate was reported."""
    local = cluster.ranks_per_node
    at_full_rate = 2 * (local - 1) / local * GIB / cluster.intra_node.bandwidth
    share = at_full_rate / collective_cost(cluster, "all_reduce", GIB, RankGroup(local)).seconds
    slower, faster = (share / reported for reported in ERRORS["through_host"])
    inside = [row for row in step_traffic(steps, cluster.ranks) if row.link == "intra_node"]
    busy, exposed = sum(row.seconds for row in inside), sum(row.exposed for row in inside)
    # What compute hides today stays hidden, and all the time that a slower link adds may show.
    return step - min(exposed, busy * max(0, 1 - faster)), step + busy * max(0, slower - 1)


def _unfamiliar(traits: dict[str, bool]) -> dict[str, str]:
    return {_UNMEASURED + how: "unfamiliar" for how, applies in traits.items() if applies}


def _compute_traits(layout: Layout) -> dict[str, bool]:
    """Return what may set the job's compute apart from every published run, and whether it does."""
    job, measured = layout.job.whole, ERRORS["measured"]
    device, workload = job.cluster.device, job.workload
    rules = sorted({group.optimizer for group in job.groups} - {"adam", "adamw"})
    framework = job.settings.sharding.framework
    preset = NODES[job.settings.cluster.device.preset].device
    return {
        f"on the {device.name}": SHEETS.get(device.name, {}).get("chip") not in measured["chips"]
        or device.relative is not None,
        "on a device with this peak": device.peak_flops != preset.peak_flops,
        f"with sequences over {measured['length']:,}": workload.sequence_length
        > measured["length"],
        "at the fp32 rate": device.runs_as_fp32(workload.precision.compute),
        f"under {framework} on several ranks": job.cluster.ranks > 1
        and framework not in measured["frameworks"],
        f"with offload under {framework}": (layout.state_space == "host" or layout.offloads_some)
        and framework not in measured["offloading"],
        f"compiled under {framework}": workload.compile and framework not in measured["compiling"],
        "compiled with frozen weights": workload.compile and bool(job.model.frozen),
        "with a paged optimizer": any(group.paged for group in job.groups),
        "of a model outside the built-in families": not (
            job.model.architecture and job.model.graphs
        ),
        "of a hybrid's recurrences": is_recurrent(job.model.tensors),
        "of a vision tower": bool(job.model.patching) and workload.inputs.images != 0,
        "with int8 weights": any(tensor.dtype == INT8 for tensor in job.model.frozen),
        f"with {' or '.join(rules)}": bool(rules),
        f"under {job.pipeline.schedule}": job.pipeline.schedule not in ("1f1b", "gpipe"),
    }


def _network_traits(job: Job) -> dict[str, bool]:
    """Return the same for the job's transfers."""
    cluster, measured = job.cluster, ERRORS["measured"]
    most, link = measured["ranks"], _link_inside(job)
    network, framework = job.settings.cluster.fabric.network, job.settings.sharding.framework
    domain, fabric = cluster.ranks_per_domain, cluster.fabric
    below_one_switch = max(domain, fabric.nodes_per_switch * cluster.ranks_per_node)
    return {
        f"on over {most:,} ranks": cluster.ranks > most,
        "over PCIe": link is not None and link not in measured["links"],
        f"over {network}": cluster.ranks > domain and network not in measured["networks"],
        "with experts across nodes under fsdp": job.settings.sharding.framework == "fsdp"
        and footprint(cluster.mesh.group("expert"), cluster.ranks, domain).nodes > 1,
        f"with experts across nodes under {framework}": framework != "megatron"
        and job.mesh.group("expert").members(0).max() >= domain,
        "in an NVLink domain": cluster.nodes > 1 and domain > cluster.ranks_per_node,
        "on an oversubscribed fabric": fabric.oversubscription > 1
        and cluster.ranks > below_one_switch,
    }
