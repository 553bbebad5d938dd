"""PyTorch's FSDP2 (`fully_shard`), alone or over DTensor's splits and its pipelines.

Start at `Fsdp2Hooks` in `hooks.py`. This file gives each rank its rows of every tensor.
"""

import math
from collections.abc import Iterator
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
    gathering_for_muon,
    own_options,
)
from zsim.frameworks.fsdp2.hooks import Fsdp2Hooks, PipelinedFsdp2Hooks
from zsim.frameworks.fsdp2.options import Fsdp2Options
from zsim.frameworks.fsdp2.unwrapped import UnwrappedHooks
from zsim.job.caveats import Caveats
from zsim.job.job import Job
from zsim.job.layout import Layout, ShardSet, map_of, partition_of, shard_sets_of, zero_stage_of
from zsim.mesh import ParallelDims
from zsim.model.model import Model
from zsim.model.precision import NF4, NF4_DOUBLE, Precision
from zsim.model.tensors import elements_of
from zsim.model.workload import LayerStyle
from zsim.parallel.conventions import Conventions
from zsim.partition.choice import Partition
from zsim.partition.ownership import OwnershipMap
from zsim.partition.placement import Replicated
from zsim.program.operations import Space
from zsim.scenario.options import KEY, agree, parse_options
from zsim.scenario.parallel import DEGREES
from zsim.scenario.remarks import Remarks
from zsim.scenario.settings import Settings
from zsim.training.hooks import Hooks
from zsim.training.stage import Stage

_NOTICEABLE_PADDING = 0.1
_CAVEATS: Caveats = {
    "adamw-8bit": "bitsandbytes' optimizers take no sharded tensors; torchao's AdamW8bit does, "
    "with the same bytes.",
}


def _configure(
    settings: Settings, model: Model, _: Path, remarks: Remarks
) -> tuple[Settings, Fsdp2Options]:
    options = parse_options(Fsdp2Options, settings.sharding.options, remarks)
    training, dtype = settings.training, options.param_dtype
    if dtype and not (training.precision and training.precision.parameter == dtype):
        precision = Precision.with_master(dtype)
        training = agree(training, "precision", precision, "training", "param_dtype")
    if settings.parallel.pipeline > 1 and options.stated("requires_gradient_sync"):
        remarks.notes.append(
            "requires_gradient_sync has no effect: a pipeline reduces once a step."
        )
    if settings.parallel.pipeline > 1 and options.reshard_after_forward is None:
        remarks.assumptions[f"{KEY}.reshard_after_forward"] = "false"
        options = options.model_copy(update={"reshard_after_forward": False})
    if any(t.dtype in (NF4, NF4_DOUBLE) for t in model.frozen) and not options.stated(
        "quant_storage"
    ):
        remarks.assumptions[f"{KEY}.quant_storage"] = "float (set bnb_4bit_quant_storage to one)"
    settings = gathering_for_muon(settings, model, remarks)
    return settings.model_copy(update={"training": training}), options


def _conventions(settings: Settings, options: Fsdp2Options) -> Conventions:
    inside: dict[str, object] = {"loss_parallel": options.loss_parallel}
    if options.deepep and settings.parallel.expert > 1:
        inside["dispatcher"] = "flex"
    style = LayerStyle(
        decomposed_loss=True,
        checkpoint_stops_early=options.early_stop,
        checkpoints_submodules=options.checkpoint_submodules,
    )
    return Conventions(
        degrees=DEGREES, one_f_one_b="pytorch", layer_style=style, inside_layers=inside
    )


def _build_hooks(job: Job) -> Hooks:
    layouts = list(map(_layout, shard_sets_of(job, zero_stage_of(job, 3, [3]))))
    # Experts may be sharded over the tensor ranks, and must then be gathered.
    is_whole = job.data_group.size == 1 and all(each.ownership.ranks == 1 for each in layouts)
    if is_whole and not job.options.wrap_one_rank:
        return UnwrappedHooks(Stage(job, *layouts))
    return (PipelinedFsdp2Hooks if job.pipeline.ranks > 1 else Fsdp2Hooks)(Stage(job, *layouts))


def _layout(shard_set: ShardSet) -> Layout:
    job, ranks, of_experts = shard_set
    partition = partition_of(job, "rows", fixed=True)
    if of_experts and any(t.shape[0] < ranks for t in job.model.tensors):
        # torchtitan then cuts within each expert, which gives shares of these sizes.
        partition = Partition(strategy="tensor-slice")
    elif partition.name == "rows":
        _warn_of_padding(job, ranks)
    space: Space = "host" if job.options.offload_policy == "cpu" else "device"
    ownership = map_of(job, partition, ranks, flats=(job.model.tensors,))
    whole = (t for t in job.model.frozen if not job.options.shards(t))
    if copies := {t.name: Replicated(t.elements, ranks) for t in whole}:
        ownership = OwnershipMap(ranks, {**ownership.placements, **copies})
    return Layout(
        job,
        zero_stage=3,
        partition=partition,
        ownership=ownership,
        master_width=job.precision.master_bytes,
        pads_moments=False,
        state_space=space,
        parameter_space=space,
        gathers_reference_whole=True,
        master_is_parameter=True,
        of_experts=of_experts,
    )


def _warn_of_padding(job: Job, ranks: int) -> None:
    """Warn where tensors have so few rows that padding them for the ranks is costly."""
    padding = {
        t: -t.shape[0] % ranks * math.prod(t.shape[1:]) for t in job.model.tensors if t.shape
    }
    share = sum(padding.values()) / max(elements_of(job.model.tensors), 1)
    if share > _NOTICEABLE_PADDING:
        worst = max(padding, key=padding.__getitem__)
        fix = "set parallel.expert, or shard" if worst.is_expert else "shard"
        job.remarks.warnings.append(
            f"FSDP2 pads each tensor's first dimension to a multiple of the {ranks:,} ranks, and "
            f"{worst.name} has only {worst.shape[0]:,} rows: state and traffic are {1 + share:.1f} "
            f"times the model's. To avoid it, {fix} on another dimension, as fsdp1 and "
            "generic's tensor-slice do."
        )


def _first_fixes(layout: Layout) -> Iterator[Change]:
    if not layout.job.options.requires_gradient_sync and layout.job.pipeline.micro_batches > 1:
        yield {f"{KEY}.requires_gradient_sync": True}


def _fixes(layout: Layout) -> Iterator[Change]:
    options = layout.job.options
    if options.quant_storage == "uint8":
        yield {f"{KEY}.quant_storage": "float"}
    if options.reshard_after_forward is False:
        yield {f"{KEY}.reshard_after_forward": True}
    if options.wrap != "blocks-and-ends":
        yield {f"{KEY}.wrap": "blocks-and-ends"}
    if options.offload_policy == "none":
        yield {f"{KEY}.offload_policy": "cpu"}


def _reliefs(_: Choice, job: Job) -> Iterator[Relief]:
    if not getattr(job.options, "requires_gradient_sync", True):
        yield Relief("sync each batch", ((f"{KEY}.requires_gradient_sync", True),))
    yield Relief("offload", ((f"{KEY}.offload_policy", "cpu"),), offloads=True)


def _planned_options(choice: Choice, _: ParallelDims, job: Job) -> StatedOptions:
    searched = ("reshard_after_forward", "offload_policy", "quant_storage", "n_microbatches")
    own = own_options(job, "fsdp", searched) | {"wrap": "blocks-and-ends"}
    return own | ({"reshard_after_forward": False} if choice.variant else {})


def _guarantees(choice: Choice, dims: ParallelDims, job: Job) -> Guarantees:
    wraps = choice.shard_group > 1  # A tool may leave a single rank's model unwrapped.
    if dims.pipeline > 1:
        return Guarantees(state_on_device=True, whole_gradients="once made", whole_weights=wraps)
    if not wraps:
        return Guarantees(state_on_device=True)
    gathers = 1 if choice.variant else 2
    keeps = job.settings.sharding.framework == "fsdp" and not job.options.requires_gradient_sync
    return Guarantees(
        state_on_device=True,
        whole_gradients="once made" if keeps else None,
        whole_weights=bool(choice.variant),
        gathers=gathers,
        copies=gathers if keeps else gathers + 1,
    )


FRAMEWORK = Framework(
    name="fsdp",
    follows=f"FSDP2 of {PYTORCH}",
    options=Fsdp2Options,
    build_hooks=_build_hooks,
    conventions=_conventions,
    casting="when gathered",
    caveats=_CAVEATS,
    lacks=("int8", "adafactor", "a paged optimizer"),
    configure=_configure,
    fixes=_fixes,
    first_fixes=_first_fixes,
    search_space=SearchSpace(
        stages=(3,),
        options=_planned_options,
        reliefs=_reliefs,
        guarantees=_guarantees,
        buckets=(),
        hybrid=True,
        variants=("", "no reshard"),
        schedules=("1f1b", "zero-bubble", "zero-bubble-v", "dualpipe-v"),
        most_chunks=2,
    ),
)
