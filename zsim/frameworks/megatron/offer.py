"""What Megatron offers a search for plans."""

from zsim.frameworks.framework import (
    GRADIENT_BYTES,
    Choice,
    Guarantees,
    SearchSpace,
    Stated,
    own_options,
)
from zsim.frameworks.megatron.parallelism import LAYOUT_OPTIONS
from zsim.io.units import MIB
from zsim.job.job import Job
from zsim.mesh import ParallelDims

_OF_INTERLEAVING = ("overlap_p2p_comm", "align_param_gather")
_DISPATCHER = "moe_token_dispatcher_type"
_SEARCHED = (
    *LAYOUT_OPTIONS,
    *_OF_INTERLEAVING,
    "batch_p2p_comm",
    "microbatch_group_size_per_vp_stage",
    "num_distributed_optimizer_instances",
    "order",
    "recompute_method",
    "recompute_num_layers",
)


def _options(choice: Choice, shape: ParallelDims, job: Job) -> Stated:
    slices = choice.partition in (None, "bucket-slice") and job.settings.optimizer.name != "muon"
    options = own_options(job, "megatron", _SEARCHED) | {
        "overlap_grad_reduce": True,
        "bucket_size": (choice.bucket_size or 0) // GRADIENT_BYTES,
        "use_distributed_optimizer": slices,
        "overlap_param_gather": slices,
    }
    if shape.tensor > 1:
        options["cross_entropy_loss_fusion"] = True
    if shape.virtual_stages > 1:
        options |= dict.fromkeys(_OF_INTERLEAVING, True)
    # DeepEP is a package of its own, so only a job that has it is planned with it.
    has_deepep = options.get(_DISPATCHER) == "flex"
    if has_deepep != (shape.expert > 1):
        options[_DISPATCHER] = "alltoall"
    return options


def _guarantees(choice: Choice, shape: ParallelDims, job: Job) -> Guarantees:
    """Return what is promised. A plan keeps the job's own offload, and then its state may move."""
    offloads = job.settings.sharding.framework == "megatron" and job.options.optimizer_cpu_offload
    return Guarantees(state_on_device=not offloads, whole_gradients="always")


SEARCH_SPACE = SearchSpace(
    stages=(1,),
    options=_options,
    guarantees=_guarantees,
    buckets=(100 * MIB, 400 * MIB),
    hybrid=True,
    recomputations=("none", "attention", 0.5, "full"),
    fuses_loss=False,
)
