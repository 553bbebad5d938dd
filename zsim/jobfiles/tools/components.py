"""This module reads what torchtune and Automodel share: classes that a file names by path."""

import re

from zsim.jobfiles.draft import Entry
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
from zsim.jobfiles.tools.trainer_core import ATTENTION_NAMES

ATTENTION = {name: kernel for kernel, name in ATTENTION_NAMES.items()}
"""These are zsim's kernels for transformers' `attn_implementation`."""
_ADAM = re.compile(r"(paged|fused)?adam(w)?(8bit|4bit|fp8)?")


def class_name(job: ParsedJob, name: str) -> Entry:
    """Return the last part of the path that a key holds, or nothing if it is not stated."""
    path = job.keys.string(name, default="")
    return path.derive(path.value.rpartition(".")[2])


def put_optimizer(job: ParsedJob, name: str) -> None:
    """Put the optimizer whose class the key names, with its arguments under `optimizer`."""
    keys, named = job.keys, class_name(job, name)
    kind, settles = named.value.lower(), ["optimizer.name"]
    if found := _ADAM.fullmatch(kind):
        form, decoupled, bits = found.groups()
        is_adamw = decoupled or (form and keys.switch("optimizer.adam_w_mode", default=True).value)
        job.put(
            "optimizer.name",
            named.derive("adamw-8bit" if bits else "adamw" if is_adamw else "adam"),
        )
        job.put_if(named.derive(form == "paged"), "optimizer.paged", True)
        job.put_if(named.derive(form or bits), "optimizer.implementation", "fused")
        if bits == "4bit":
            job.gap(name, "4-bit moments are simulated in 8 bits", "less", settled_by=settles)
    elif kind == "sgd":
        job.put(
            "optimizer.name",
            named.derive("sgd-momentum" if keys.is_on("optimizer.momentum") else "sgd"),
        )
    elif kind == "muon":
        job.put("optimizer.name", named.derive("muon"))
    elif kind:
        job.put("optimizer.name", named.derive("adamw"))
        is_smaller = re.search("flash|dion|muon|adafactor|lion|offload|apollo", kind)
        reason = f"{named.value} is simulated as AdamW"
        if is_smaller:
            job.gap(name, reason, "less", settled_by=settles, extremes=[{settles[0]: "sgd"}])
        else:
            job.gap(name, reason, "either", settled_by=settles)
    job.put_if(keys.switch("optimizer.fused"), "optimizer.implementation", "fused")
    foreach = keys.switch("optimizer.foreach", default=True)
    job.put("optimizer.implementation", foreach.derive("foreach" if foreach.value else "for-loop"))


def write_optimizer(job: ParsedJob, plan: PlannedSettings, name: str) -> None:
    """Set the implementation of one of PyTorch's optimizers, if the plan changes it."""
    is_torch = job.keys.string(name, default="").value.startswith("torch.optim")
    if is_torch and plan.changes("optimizer.implementation"):
        form = plan["optimizer.implementation"]
        job.keys.set(form == "fused" or None, "optimizer.fused")
        job.keys.set(False if form == "for-loop" else None, "optimizer.foreach")


def put_replicas(job: ParsedJob, name: str) -> None:
    """Put HSDP's shard group, from the key that counts the replicas."""
    if (replicas := job.keys.count(name, default=1)).value > 1:
        if job.data_ranks % replicas.value:
            message = f"does not divide the {job.data_ranks} data-parallel ranks; --ranks sets them"
            raise job.refusal(name, message)
        group = job.data_ranks // replicas.value * job.degree("context")
        job.put("sharding.shard_group", replicas.derive(group))


def write_replicas(job: ParsedJob, plan: PlannedSettings, name: str) -> int:
    """Set the key that counts HSDP's replicas, and return their number."""
    ranks = plan.data_ranks * plan["parallel.context"]
    replicas: int = ranks // (plan["sharding.shard_group"] or ranks)
    if replicas > 1 or job.keys.has(name):
        job.keys.set(replicas, name)
    return replicas
