"""The screen that `zsim verify` prints."""

import math

from rich.console import Group

from zsim.io.errors import counted
from zsim.job.layout import Layout
from zsim.mesh import DENSE_AXES
from zsim.report.console import labelled, verdict_line
from zsim.verification.audit import RULES
from zsim.verification.execution import TOLERANCE, Difference
from zsim.verification.faults import FAULTS
from zsim.verification.proof import Proof


def proof_screen(proof: Proof) -> Group:
    """Return whether the sharded update was verified, and what was and was not checked."""
    run, job = proof.execution, proof.layout.job.whole
    word, answer = "verified", "the sharded update equals the unsharded one."
    if run.problem.blocks:
        answer = "the sharded update equals the unsharded one, with Muon working piece by piece."
    if proof.findings:
        word, answer = "failed", f"{proof.findings[0].detail}."
    elif run.difference:
        word, answer = "failed", _difference(run.difference)
    checks = [f"broken: {rule} ({detail})" for rule, detail in proof.findings]
    audited = f"{len(job.model.tensors):,} tensors on {job.cluster.ranks:,} ranks, at full size"
    if proof.fault:
        audited += ", and without the injected fault"
    outcome = f"{run.steps} steps matched, with a largest relative error of {run.largest_error:.1e}"
    if run.difference:
        outcome = f"they first differ in step {run.difference.step}"
    trained = (
        f"{run.problem.size:,} elements in float64: "
        f"{run.restored_after} steps {_where(run.before)}, "
        f"a save, and the rest {_where(run.after)}\n"
        f"{outcome}; the tolerance is {TOLERANCE:.0e}"
    )
    lines = [("Fault", f"{proof.fault}: {FAULTS[proof.fault].description}")] if proof.fault else []
    lines += [("Audit", "\n".join([audited, *(checks or (f"holds: {rule}" for rule in RULES))]))]
    lines += [("Execution", trained)]
    if proof.limits:
        lines += [("Not checked", "\n".join(proof.limits))]
    return Group(verdict_line(word, answer), "", labelled(lines))


def _where(layout: Layout) -> str:
    framework, ranks = layout.job.settings.sharding.framework, layout.job.cluster.ranks
    size, details = layout.job.mesh.size, [framework, layout.partition.name]
    if size("data") < ranks:
        details.append(" x ".join(f"{axis} {size(axis)}" for axis in DENSE_AXES if size(axis) > 1))
    if size("expert") > 1:
        details.append(f"expert parallel {size('expert')}")
    return f"on {counted(ranks, 'rank')} ({', '.join(details)})"


def _difference(at: Difference) -> str:
    value = "missing or not a number" if math.isnan(at.sharded) else f"{at.sharded:.12g}"
    return (
        f"step {at.step}, tensor {at.tensor}, rank {at.rank}: the {at.quantity} "
        f"is {value}, and the reference has {at.reference:.12g}."
    )
