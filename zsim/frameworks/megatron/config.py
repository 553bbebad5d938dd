"""Lets Megatron's options decide the scenario's precision, shard group and mesh."""

from collections.abc import Collection
from pathlib import Path

from zsim.frameworks.framework import Framework
from zsim.frameworks.megatron.layers import MEGATRON_LAYERS
from zsim.frameworks.megatron.options import AXES, MegatronOptions
from zsim.gaps import Gap
from zsim.io.errors import ScenarioError
from zsim.job.job import Job
from zsim.model.model import Model
from zsim.model.precision import FP32, Precision
from zsim.parallel.conventions import Conventions
from zsim.scenario.options import KEY, agree, parse_options
from zsim.scenario.parallel import DEGREES, ParallelSection
from zsim.scenario.remarks import Remarks
from zsim.scenario.settings import Settings

_SAME_AS = {
    "tensor_model_parallel_size": "tensor",
    "sequence_parallel": "sequence",
    "tp_comm_overlap": "tensor_overlap",
    "context_parallel_size": "context",
    "pipeline_model_parallel_size": "pipeline",
    "virtual_pipeline_model_parallel_size": "virtual_stages",
    "expert_model_parallel_size": "expert",
    "expert_tensor_parallel_size": "expert_tensor",
}
_EXCHANGES = {"p2p": "ring", "a2a": "all-to-all", "all_gather": "all-gather", None: None}
_FIRST, _LAST = "num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"
_EMBEDDING, _LOSS = "account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"
LAYOUT_OPTIONS = (*_SAME_AS, "cp_comm_type", _FIRST, _LAST, _EMBEDDING, _LOSS)
"""These options state what the section `parallel` states too."""


def configure(
    settings: Settings, model: Model, _: Path, remarks: Remarks
) -> tuple[Settings, MegatronOptions]:
    """Return the checked options, with the precision, shard group and mesh that they decide."""
    options = parse_options(MegatronOptions, settings.sharding.options, remarks)
    training, sharding = settings.training, settings.sharding
    parallel = _parallel_of(settings.parallel, options, model, remarks)
    precision = training.precision or Precision.model_validate(Framework.precision)
    if options.grad_reduce_in_fp32:
        widened = precision.model_copy(update={"gradient": "fp32"})
        training = training.model_copy(update={"precision": widened})
    elif precision.gradient == "bf16" and not options.stated("grad_reduce_in_fp32"):
        remarks.assumptions[f"{KEY}.grad_reduce_in_fp32"] = (
            "false (as Megatron-Core; Megatron-LM's --bf16 turns it on)"
        )
    if not precision.is_mixed_or_fp32:
        remarks.notes.append(
            f"Megatron does not offer {precision.name} by itself; it is simulated as stated."
        )
    if copies := options.num_distributed_optimizer_instances:
        key = "num_distributed_optimizer_instances"
        ranks = settings.cluster.ranks // (parallel.tensor * parallel.pipeline)
        if ranks % copies:
            raise ScenarioError(f"must divide the {ranks} ranks", f"{KEY}.{key}")
        if options.use_distributed_optimizer is not False:
            sharding = agree(sharding, "shard_group", ranks // copies, "sharding", key)
    _remark_on_buckets(options, remarks)
    if training.recompute == "full" and options.recompute_method == "uniform":
        _doubt_recompute_groups(options.recompute_num_layers, model, parallel, remarks)
    _remark_on_offload(options, precision, remarks)
    if options.use_precision_aware_optimizer is None:
        is_aware = options.optimizer_cpu_offload
        options = options.model_copy(update={"use_precision_aware_optimizer": is_aware})
    sections = {"training": training, "sharding": sharding, "parallel": parallel}
    return settings.model_copy(update=sections), options


def _remark_on_buckets(options: MegatronOptions, remarks: Remarks) -> None:
    if options.stated("bucket_size") and not options.overlap_grad_reduce:
        remarks.notes.append("bucket_size has no effect without overlap_grad_reduce.")
    if options.overlap_param_gather and not options.overlap_grad_reduce:
        remarks.notes.append(
            "Without overlap_grad_reduce there is one bucket, so no gather overlaps."
        )


def _doubt_recompute_groups(
    size: int, model: Model, parallel: ParallelSection, remarks: Remarks
) -> None:
    """Make gaps of recomputing `size` blocks at a time, which zsim does one by one."""
    if size == 1:
        return
    key, chunks = "recompute_num_layers", parallel.pipeline * (parallel.virtual_stages or 1)
    blocks = len(model.layers)
    # Never recomputing the other blocks of one group in each chunk holds at least as much.
    share = 1 - (size - 1) * chunks / max(blocks, 1)
    bound = {"training.recompute": share if share > 0 else "none", f"{KEY}.{key}": 1}
    rebuilt = f"{size} blocks' activations are rebuilt at once, and zsim rebuilds one's"
    remarks.gaps += [
        Gap(key=key, reason=rebuilt, memory="more", extremes=(bound,)),
        Gap(key=key, reason=f"one input in {size} is kept, and zsim keeps all", memory="less"),
    ]


def _remark_on_offload(options: MegatronOptions, precision: Precision, remarks: Remarks) -> None:
    is_aware = options.use_precision_aware_optimizer is not False
    if not options.optimizer_cpu_offload:
        remarks.notes += (
            f"{key} has no effect without optimizer_cpu_offload."
            for key in ("optimizer_offload_fraction", "overlap_cpu_optimizer_d2h_h2d")
            if options.stated(key)
        )
        return
    for key, value in (
        ("optimizer_offload_fraction", "1 (as ms-swift; Megatron-Core alone offloads nothing)"),
        ("use_precision_aware_optimizer", "true (Megatron-Core alone leaves it off)"),
    ):
        if not options.stated(key):
            remarks.assumptions[f"{KEY}.{key}"] = value
    if not (is_aware and precision.master):
        remarks.cannot_resume = (
            "Megatron-Core 0.16.1 ends in a KeyError, unless its offloaded optimizer has 16-bit "
            "weights and use_precision_aware_optimizer"
        )


def _parallel_of(
    parallel: ParallelSection, options: MegatronOptions, model: Model, remarks: Remarks
) -> ParallelSection:
    """Return the section `parallel`, with what Megatron's own names for its fields state."""
    for option, field in _SAME_AS.items():
        parallel = agree(parallel, field, getattr(options, option), "parallel", option)
    exchange = _EXCHANGES[options.cp_comm_type]
    parallel = agree(parallel, "context_exchange", exchange, "parallel", "cp_comm_type")
    interleaves = (parallel.virtual_stages or 1) > 1
    if interleaves and parallel.pipeline == 1:
        message = "Megatron interleaves only over 2 or more pipeline ranks; remove this key"
        raise ScenarioError(message, "parallel.virtual_stages")
    if interleaves and options.overlap_p2p_comm and options.batch_p2p_comm:
        message = "Megatron cannot batch messages that overlap_p2p_comm overlaps; set this to false"
        raise ScenarioError(message, f"{KEY}.batch_p2p_comm")
    for option in ("overlap_p2p_comm", "align_param_gather", "microbatch_group_size_per_vp_stage"):
        if getattr(options, option) and not interleaves:
            remarks.notes.append(f"{option} has no effect without an interleaved pipeline.")
    uneven = [name for name in (_FIRST, _LAST, _EMBEDDING, _LOSS) if getattr(options, name)]
    if uneven and parallel.pipeline > 1:
        blocks = len(model.layers)
        layers = _layers(options, uneven, blocks, parallel.pipeline, parallel.virtual_stages or 1)
        parallel = agree(parallel, "layers", layers, "parallel", uneven[0])
    elif uneven:
        remarks.notes.append(f"{uneven[0]} has no effect without a pipeline.")
    return parallel


def options_behind(job: Job, fields: Collection[str]) -> list[str]:
    """Return the keys of the job's own options that state some `fields` of `parallel` again."""
    field_of = _SAME_AS | {"cp_comm_type": "context_exchange"}
    field_of |= dict.fromkeys((_FIRST, _LAST, _EMBEDDING, _LOSS), "layers")
    stated = (option for option in field_of if job.options.stated(option))
    return [f"{KEY}.{option}" for option in stated if field_of[option] in fields]


def conventions_of(settings: Settings, options: MegatronOptions) -> Conventions:
    """Return how Megatron uses a mesh under these options."""
    interleaves = (settings.parallel.virtual_stages or 1) > 1
    by_block = options.recompute_method == "block" and settings.training.recompute == "full"
    padded = options.moe_pad_expert_input_to_capacity
    return Conventions(
        degrees=DEGREES,
        schedules=("1f1b",),
        round_size=options.microbatch_group_size_per_vp_stage,
        overlap_messages=interleaves and options.overlap_p2p_comm,
        order=tuple(AXES[name] for name in options.order.split("-")),
        splits_experts=True,
        layer_style=MEGATRON_LAYERS,
        inside_layers={
            "wrapped_kernels": True,
            "vocab_multiple": options.make_vocab_size_divisible_by,
            "loss_fusion": options.cross_entropy_loss_fusion,
            "dispatcher": options.moe_token_dispatcher_type,
            "router_bytes": {"fp32": FP32, "fp64": 2 * FP32, None: None}[options.moe_router_dtype],
            "capacity_factor": options.moe_expert_capacity_factor if padded else None,
            "aux_loss": options.moe_aux_loss_coeff > 0,
        },
        recomputed_per_chunk=options.recompute_num_layers if by_block else None,
    )


def _layers(
    options: MegatronOptions, stated: list[str], blocks: int, ranks: int, chunks: int
) -> tuple[int, ...]:
    """Return each chunk's blocks in model order, as the `stated` options for the ends say."""
    key = f"{KEY}.{stated[0]}"
    if stated[0] in (_EMBEDDING, _LOSS):
        share, left = divmod(blocks + len(stated), ranks * chunks)
        if left or not share:
            raise ScenarioError(
                f"{blocks} blocks and {len(stated)} counted ends do not divide over "
                f"{ranks * chunks} chunks; without this option zsim spreads the remainder",
                key,
            )
        counts = [share] * (ranks * chunks)
        for name in stated:
            counts[0 if name == _EMBEDDING else -1] -= 1
        return tuple(counts)
    if stated[-1] in (_EMBEDDING, _LOSS):
        raise ScenarioError(f"Megatron refuses this together with {stated[-1]}; remove one", key)
    fixed = {0 if name == _FIRST else ranks - 1: getattr(options, name) for name in stated}
    rest, others = blocks - sum(fixed.values()), ranks - len(fixed)
    totals = [fixed.get(rank, rest // max(others, 1)) for rank in range(ranks)]
    if sum(totals) != blocks or min(totals) < 1:
        message = (
            f"leaves {rest} of {blocks} blocks, which {others} other ranks cannot share evenly"
        )
        raise ScenarioError(message, key)
    if odd := next((total for total in totals if total % chunks), None):
        raise ScenarioError(f"gives a rank {odd} blocks, which {chunks} chunks cannot share", key)
    return tuple(total // chunks for total in totals) * chunks
