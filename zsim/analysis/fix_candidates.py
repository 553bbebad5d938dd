"""The changes that could lower a peak, from which a fix is chosen."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from zsim.analysis.rl_fixes import passes_must_shrink, rl_changes
from zsim.checkpointing.formats import mode_of
from zsim.frameworks.framework import Change, Framework
from zsim.frameworks.registry import FRAMEWORKS, framework_of
from zsim.io.units import GIB
from zsim.job.caveats import features_of
from zsim.job.job import Job
from zsim.model.operators.loss import FUSED_LOSSES
from zsim.model.operators.recurrences import is_recurrent
from zsim.result.memory import Fit
from zsim.result.outcome import Outcome
from zsim.scenario.cluster import ALLOCATOR
from zsim.scenario.options import KEY

HOST_MEMORY = "cluster.host_memory"
_LORA_RANK = 16


class FixCandidate(NamedTuple):
    """This change might lower the peak."""

    change: Change
    changes_numbers: bool = False
    """This says whether training would compute something else, beyond rounding."""

    @property
    def offloads(self) -> bool:
        """Return whether it moves state to the host."""
        return "offload" in repr(self.change)


def fix_candidates(outcome: Outcome, phase: str) -> list[FixCandidate]:
    """Return the changes that could lower this phase's peak, the mildest first."""
    changes = other_ways(outcome.job, phase)
    # A step that fails only beside a background write is the save's fault too.
    first = outcome.verdict.worst.first_overflow
    is_crowded = first and first.step > outcome.steady_step and outcome.stall.background_write
    if phase in ("save", "resume", "export") or is_crowded:
        return [*map(FixCandidate, changes), *_other_saves(outcome, phase)]
    job = outcome.job
    if phase == "evaluation":
        return list(map(FixCandidate, _leaner_evaluations(job)))
    if job.rollout:
        changes += rl_changes(outcome, job.rollout)
        if not passes_must_shrink(outcome, job.rollout):
            return list(map(FixCandidate, changes))
    changes += [*_kernels(job), *_batches(outcome), *_recomputation(job)]
    if outcome.layouts[0].zero_stage and outcome.layouts[0].replica_group.size > 1:
        changes.append({"sharding.shard_group": None})
    changes += [*outcome.framework.fixes(outcome.layouts[0]), *_mesh(outcome)]
    return [*map(FixCandidate, changes), *(FixCandidate(change, True) for change in _numerics(job))]


def other_ways(job: Job, phase: str) -> list[Change]:
    """Return the other ways to start, resume or export, if `phase` is one of those."""
    ways = {
        "init": ("one-rank", "meta") if job.settings.checkpoint.start != "meta" else (),
        "resume": ("host", "device"),
        "export": ("offline", "gather"),
    }
    key = f"checkpoint.{'start' if phase == 'init' else phase}"
    return [{key: way} for way in ways.get(phase, ())]


def expandable_segments(job: Job) -> list[FixCandidate]:
    """Return expandable segments, where they would narrow the margin."""
    device = job.cluster.device
    helps = device.strands_blocks and device.allocator == "default"
    return [FixCandidate({ALLOCATOR: "expandable"})] if helps else []


def _leaner_evaluations(job: Job) -> Iterator[Change]:
    """Yield ever smaller micro-batches, and ways to do without whole logits."""
    size = job.evaluation.micro_batch
    while size := size // 2:
        yield {"evaluation.micro_batch": size}
    if job.evaluation.keeps_logits:
        yield {"evaluation.keeps_logits": False}
    if job.workload.attention == "unfused":
        yield {"training.attention": "flash"}
    if job.workload.loss not in FUSED_LOSSES:
        yield {"training.loss": "fused"}


def _other_saves(outcome: Outcome, phase: str) -> Iterator[FixCandidate]:
    """Yield leaner ways to save. A mode is offered only with a framework that has it."""
    framework, settings = outcome.framework, outcome.job.settings
    if phase == "save" and settings.checkpoint.gather_on_save:
        yield FixCandidate({"checkpoint.gather_on_save": False})
    mode = mode_of(outcome.layouts[0], framework.checkpoints)
    for other in (f"{mode}_mem_efficient", "sharded"):
        if other != mode and other in framework.checkpoints:
            yield FixCandidate({"checkpoint.mode": other})
    if "sharded" not in framework.checkpoints:
        own = [key for key in ("stage", "partition", "options") if settings.sharding.stated(key)]
        change: Change = {"sharding.framework": "fsdp"} | {f"sharding.{key}": None for key in own}
        if not settings.training.precision and FRAMEWORKS["fsdp"].precision != framework.precision:
            change["training.precision"] = framework.precision
        yield FixCandidate(change | {"checkpoint.mode": "sharded"})


def enough_host_memory(host: Fit) -> FixCandidate:
    """Return the change to a node that holds this peak."""
    return FixCandidate({HOST_MEMORY: f"{-(-(host.point.bytes + host.reserve) // GIB)} GiB"})


def more_ranks(outcome: Outcome) -> list[FixCandidate]:
    """Return ever larger clusters. A job on one rank is sharded too."""
    job = outcome.job
    change = outcome.framework.batch_in_training(job)
    if job.cluster.ranks == 1 and outcome.framework.name == "ddp":
        change = {"sharding": "fsdp"}
    return [FixCandidate(change | {"cluster.ranks": job.devices * factor}) for factor in (2, 4, 8)]


def adapters(outcome: Outcome) -> Iterator[tuple[str, FixCandidate]]:
    """Yield LoRA and QLoRA by name, unless the job has them or its framework lacks them."""
    job, model = outcome.job, outcome.job.settings.model
    stated = model if isinstance(model, Mapping) else {}
    if job.rollout or not job.model.graphs:
        return
    lora: Change = {} if stated.get("lora") else {"model.lora.rank": _LORA_RANK}
    if lora:
        yield "LoRA", FixCandidate(lora, True)
    if stated.get("frozen_dtype") != "nf4" and "nf4" not in outcome.framework.lacks:
        is_whole = getattr(job.options, "quant_storage", None) == "uint8"
        packed = {f"{KEY}.quant_storage": "float"} if is_whole else {}
        yield "QLoRA", FixCandidate(lora | {"model.frozen_dtype": "nf4"} | packed, True)


def estimates_activations(job: Job) -> bool:
    """Return whether zsim can tell what another micro-batch or recomputation would save."""
    return job.settings.training.activation_memory is None and bool(job.model.graphs)


def may_compile(job: Job, framework: Framework) -> bool:
    """Return whether to offer torch.compile, whose gain is unknown with quantized weights."""
    return framework.compiles and {"nf4", "int8"}.isdisjoint(features_of(job))


def _kernels(job: Job) -> Iterator[Change]:
    workload = job.workload
    if job.settings.optimizer.implementation != "fused":
        yield {"optimizer.implementation": "fused"}
    if not estimates_activations(job):
        return
    if workload.has_dense_mask:
        yield {"training.attention": "flash2"}
    if workload.attention == "unfused":
        yield {"training.attention": "flash"}
    scans_eagerly = not workload.fuses_recurrence and is_recurrent(job.model.tensors)
    yield from [{"training.recurrence": "fused"}] if scans_eagerly else ()
    if workload.loss not in FUSED_LOSSES:
        yield {"training.loss": "fused"}
    if not workload.fused:
        yield {"training.kernels": "fused"}
    if workload.compile and not workload.compile_loss:
        yield {"training.compile_loss": True}
    if (framework := framework_of(job.settings)).kernels == "fused":  # It has its own.
        yield from [{"training.eager_kernels": []}] if workload.eager_kernels else ()
    elif not workload.compile and (not workload.fused or workload.eager_kernels):
        yield from [{"training.compile": True}] if may_compile(job, framework) else ()


def _batches(outcome: Outcome) -> Iterator[Change]:
    """Yield ever smaller micro-batches, with the accumulation that keeps the global batch."""
    job, training = outcome.job, outcome.job.settings.training
    batch, freed = training.micro_batch * training.accumulation, outcome.framework.batch_in_training
    size = training.micro_batch
    while size > 1 and estimates_activations(job):
        size = next(n for n in range(size // 2, 0, -1) if batch % n == 0)
        yield freed(job) | {"training.micro_batch": size, "training.accumulation": batch // size}


def _recomputation(job: Job) -> Iterator[Change]:
    now = job.workload.recompute
    if now == "full" or not estimates_activations(job):
        return
    mildest = framework_of(job.settings).search_space.recomputations[1]
    if now in ("none", "attention") and now != mildest:
        yield {"training.recompute": mildest}
    least = 0.0 if isinstance(now, str) else now
    yield from ({"training.recompute": share} for share in (0.5, "full") if share != least)


def _mesh(outcome: Outcome) -> Iterator[Change]:
    """Yield a larger degree for each axis, on the same ranks and with the same global batch."""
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


def _numerics(job: Job) -> Iterator[Change]:
    model, optimizer = job.settings.model, job.settings.optimizer
    if optimizer.name in ("adamw", "adam"):
        yield {"optimizer.name": "adamw-8bit"}
        yield {"optimizer.name": "adafactor"}
    if job.model.frozen and isinstance(model, dict) and "source" in model:
        yield from ({"model.frozen_dtype": dtype} for dtype in ("int8", "nf4"))
