"""PyTorch's first FSDP (`FullyShardedDataParallel`), which shards flat parameters.

Start at `Fsdp1Hooks` in `hooks.py`. This file cuts each flat parameter equally among the ranks.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from zsim.frameworks.ddp import PYTORCH
from zsim.frameworks.framework import (
    Change,
    Choice,
    Framework,
    Guarantees,
    Relief,
    SearchSpace,
    StatedOptions,
    own_options,
)
from zsim.frameworks.fsdp1.checkpoints import FORMATS
from zsim.frameworks.fsdp1.hooks import Fsdp1Hooks, wrapping_of
from zsim.frameworks.fsdp1.options import Fsdp1Options
from zsim.gaps import Gap
from zsim.io.errors import ScenarioError
from zsim.job.caveats import Caveats
from zsim.job.job import Job
from zsim.job.layout import Layout, map_of, partition_of, shard_ranks, zero_stage_of
from zsim.mesh import ParallelDims
from zsim.model.model import Model
from zsim.model.precision import Precision
from zsim.program.operations import Space
from zsim.scenario.options import KEY, agree, parse_options
from zsim.scenario.remarks import Remarks
from zsim.scenario.settings import Settings
from zsim.training.hooks import Hooks

_ALIGNMENT_BYTES = 16
_CAVEATS: Caveats = {
    "nf4": "4-bit weights are sharded only if bnb_4bit_quant_storage is the model's dtype, as is "
    "assumed.",
}


def unlimited_gathers(key: str) -> Gap:
    """Return the gap of a job whose `key` turns the rate limiter off."""
    return Gap(
        key=key,
        reason="without the limit, the CPU's lead decides how many units are gathered at once",
        memory="more",
        extremes=({f"{KEY}.sharding_strategy": "SHARD_GRAD_OP"},),
    )


def _configure(
    settings: Settings, _: Model, __: Path, remarks: Remarks
) -> tuple[Settings, Fsdp1Options]:
    options = parse_options(Fsdp1Options, settings.sharding.options, remarks)
    training, dtype = settings.training, options.param_dtype
    stated = training.precision
    if dtype and stated and stated.autocast == dtype:  # Autocast then finds nothing to cast.
        training = training.model_copy(update={"precision": Precision.with_master(dtype)})
    elif dtype and not (stated and stated.parameter == dtype):
        precision = Precision.with_master(dtype)
        training = agree(training, "precision", precision, "training", "param_dtype")
    if str(dict(settings.sharding.options).get("limit_all_gathers")).lower() == "false":
        remarks.gaps.append(unlimited_gathers("limit_all_gathers"))
    if options.cpu_offload and training.accumulation > 1 and not options.no_sync:
        remarks.warnings.append(
            "With cpu_offload FSDP1 accumulates gradients correctly only under no_sync."
        )
    return settings.model_copy(update={"training": training}), options


def _build_hooks(job: Job) -> Hooks:
    options, zero_stage, wrapping = job.options, zero_stage_of(job, 3, [3]), wrapping_of(job)
    partition = partition_of(job, "slice", fixed=True)
    alignment = _ALIGNMENT_BYTES // job.precision.parameter_bytes if options.use_orig_params else 1
    space: Space = "host" if options.cpu_offload else "device"
    layout = Layout(
        job,
        zero_stage,
        partition,
        map_of(job, partition, _shard_ranks(job), flats=wrapping.all, tensor_alignment=alignment),
        job.precision.master_bytes,
        pads_moments=not options.use_orig_params,
        state_space=space,
        parameter_space=space,
        master_is_parameter=True,
        flats=wrapping.all,
        optimizer_sees="flat pieces" if options.use_orig_params else "flat groups",
    )
    if coupled := next((group.optimizer for group in job.groups if group.rule.couples), None):
        job.remarks.notes.append(
            f"FSDP1 hands the optimizer flat pieces, and {coupled} needs whole tensors; it is "
            "simulated with the collectives that would assemble them."
        )
    if len(job.groups) > 1 and not options.use_orig_params:
        job.remarks.notes.append(
            "Without use_orig_params a flat parameter cannot be divided among optimizer groups; "
            "they are simulated as stated."
        )
    return Fsdp1Hooks(layout, wrapping)


def _shard_ranks(job: Job) -> int:
    strategy, sharding = job.options.sharding_strategy, job.settings.sharding
    if strategy == "NO_SHARD":
        if sharding.shard_group not in (None, 1):
            message = f"is 1 under {KEY}.sharding_strategy NO_SHARD; remove one"
            raise ScenarioError(message, "sharding.shard_group")
        return 1
    if "HYBRID" in strategy and not sharding.shard_group:  # PyTorch then shards inside a node.
        sharding = sharding.model_copy(update={"shard_group": job.cluster.ranks_per_node})
        job = replace(job, settings=job.settings.model_copy(update={"sharding": sharding}))
    return shard_ranks(job, 3)


def _first_fixes(layout: Layout) -> Iterator[Change]:
    job = layout.job
    if job.options.no_sync and job.pipeline.micro_batches > 1 and not job.options.cpu_offload:
        yield {f"{KEY}.no_sync": False}


def _fixes(layout: Layout) -> Iterator[Change]:
    options = layout.job.options
    if options.wrap == "none":
        yield {f"{KEY}.wrap": "blocks"}
    if options.keeps_parameters:
        yield {f"{KEY}.sharding_strategy": "FULL_SHARD"}
    if not options.cpu_offload:
        yield {f"{KEY}.cpu_offload": True}


def _reliefs(_: Choice, job: Job) -> Iterator[Relief]:
    if job.settings.sharding.framework == "fsdp1" and job.options.no_sync:
        yield Relief("sync each batch", ((f"{KEY}.no_sync", False),))
    yield Relief("offload", ((f"{KEY}.cpu_offload", True),), offloads=True)


def _planned_options(choice: Choice, _: ParallelDims, job: Job) -> StatedOptions:
    strategy = "SHARD_GRAD_OP" if choice.variant else "FULL_SHARD"
    return own_options(job, "fsdp1", ("cpu_offload", "wrap")) | {"sharding_strategy": strategy}


FRAMEWORK = Framework(
    name="fsdp1",
    follows=f"FSDP1 of {PYTORCH}",
    options=Fsdp1Options,
    build_hooks=_build_hooks,
    checkpoints=FORMATS,
    configure=_configure,
    casting="when gathered",
    caveats=_CAVEATS,
    lacks=("int8",),
    fixes=_fixes,
    first_fixes=_first_fixes,
    search_space=SearchSpace(
        stages=(3,),
        options=_planned_options,
        reliefs=_reliefs,
        guarantees=lambda *_: Guarantees(state_on_device=True),
        buckets=(),
        hybrid=True,
        variants=("", "no reshard"),
        unasked=False,  # FSDP2 replaces it.
    ),
)
