"""The changes to a scenario that could lower one phase's peak, the mildest first."""

from collections.abc import Iterator
from typing import NamedTuple

from zsim.frameworks.framework import Change
from zsim.io.units import GIB
from zsim.job.job import Job
from zsim.result.outcome import Outcome


class Option(NamedTuple):
    change: Change
    changes_numbers: bool = False
    """Whether the training would compute something else, beyond rounding."""


def options_for(outcome: Outcome, phase: str) -> list[Option]:
    other_ways = {
        "init": ("one-rank", "meta") if outcome.job.settings.checkpoint.start != "meta" else (),
        "resume": ("host", "device"),
        "export": ("offline", "gather"),
    }
    key = f"checkpoint.{'start' if phase == 'init' else phase}"
    changes: list[Change] = [{key: way} for way in other_ways.get(phase, ())]
    # A step that fails only beside a background write is the save's fault too.
    first = outcome.verdict.worst.first_overflow
    if phase in ("save", "resume", "export") or (first and first.step > outcome.steady_step):
        return [*map(Option, changes), Option({"checkpoint.mode": "sharded"})]
    job = outcome.job
    changes += [*_kernels(job), *_batches(outcome), *_recomputation(job)]
    if outcome.layouts[0].zero_stage and outcome.layouts[0].replica_group.size > 1:
        changes.append({"sharding.shard_group": None})
    changes += [*outcome.framework.fixes(outcome.layouts[0]), *_mesh(outcome)]
    return [*map(Option, changes), *(Option(change, True) for change in _other_numbers(job))]


def more_hardware(outcome: Outcome) -> list[Option]:
    fit, job = outcome.verdict.worst, outcome.job
    if fit.space == "host":
        enough = -(-(fit.point.bytes + fit.reserve) // GIB)
        return [Option({"cluster.host_memory": f"{enough} GiB"})]
    freed = outcome.framework.batch_in_training(job)
    return [Option(freed | {"cluster.ranks": job.cluster.ranks * factor}) for factor in (2, 4, 8)]


def _estimates_activations(job: Job) -> bool:
    return job.settings.training.activation_memory is None and bool(job.model.graphs)


def _kernels(job: Job) -> Iterator[Change]:
    workload = job.workload
    if job.settings.optimizer.implementation != "fused":
        yield {"optimizer.implementation": "fused"}
    if not _estimates_activations(job):
        return
    if workload.attention == "unfused":
        yield {"training.attention": "flash"}
    if workload.loss != "fused":
        yield {"training.loss": "fused"}
    if not workload.fused:
        yield {"training.kernels": "fused"}
        yield {"training.compile": True}


def _batches(outcome: Outcome) -> Iterator[Change]:
    """Each halving or so of the micro-batch, with as many more of them."""
    job, training = outcome.job, outcome.job.settings.training
    batch, freed = training.micro_batch * training.accumulation, outcome.framework.batch_in_training
    size = training.micro_batch
    while size > 1 and _estimates_activations(job):
        size = next(n for n in range(size // 2, 0, -1) if batch % n == 0)
        yield freed(job) | {"training.micro_batch": size, "training.accumulation": batch // size}


def _recomputation(job: Job) -> Iterator[Change]:
    now = job.workload.recompute
    if now == "full" or not _estimates_activations(job):
        return
    if now in ("none", "attention"):
        yield {"training.recompute": "selective"}
    least = 0.0 if isinstance(now, str) else now
    yield from ({"training.recompute": share} for share in (0.5, "full") if share != least)


def _mesh(outcome: Outcome) -> Iterator[Change]:
    """Twice the degree of an axis, on the same ranks and with the same global batch."""
    job, parallel = outcome.job, outcome.job.settings.parallel
    architecture = job.model.architecture
    for axis in outcome.framework.conventions(job.settings, job.options).degrees:
        degree = getattr(parallel, axis)
        if axis == "expert" and architecture and architecture.experts > degree:
            yield {"parallel.expert": min(architecture.experts, job.data_group.size)}
        elif axis in ("tensor", "context", "pipeline") and job.mesh.size("data") % 2 == 0:
            micro_batches = 2 * job.settings.training.accumulation
            doubled = {f"parallel.{axis}": 2 * degree, "training.accumulation": micro_batches}
            yield outcome.framework.batch_in_training(job) | doubled


def _other_numbers(job: Job) -> Iterator[Change]:
    model, optimizer = job.settings.model, job.settings.optimizer
    if optimizer.name in ("adamw", "adam"):
        yield {"optimizer.name": "adamw-8bit"}
        yield {"optimizer.name": "adafactor"}
    if job.model.frozen and isinstance(model, dict) and "source" in model:
        yield from ({"model.frozen_dtype": dtype} for dtype in ("int8", "nf4"))
