"""Megatron-Core's settings, with its own defaults and not those of its training script."""

from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator, Field

from zsim.io.schema import Count, NonNegative, Positive, one_of
from zsim.scenario.options import Options, Scale

MIN_BUCKET_SIZE = 40_000_000
_DISPATCHERS = ("allgather", "alltoall", "flex")
AXES = {"tp": "tensor", "cp": "context", "ep": "expert", "dp": "data", "pp": "pipeline"}
_CUDA_GRAPHS = dict.fromkeys(
    ("cuda_graph_impl", "enable_cuda_graph", "external_cuda_graph"),
    "CUDA graphs (`cluster.device.dispatch_seconds: 0` gives the most that they save)",
)


def _order(value: str) -> str:
    if sorted(value.lower().split("-")) != sorted(AXES):
        raise ValueError(f"must name each axis once, as in {'-'.join(AXES)}, not {value!r:.60}")
    return value.lower()


class MegatronOptions(Options):
    """These are fields of Megatron-Core's configurations, under their own names."""

    use_distributed_optimizer: bool | None = None
    """Left out it is on, unless the stage is 0 or the partition keeps tensors whole."""
    grad_reduce_in_fp32: bool = False
    """Accumulate and reduce gradients in fp32."""
    overlap_grad_reduce: bool = False
    """Reduce buckets during backward. Without it there is one bucket."""
    overlap_param_gather: bool = False
    """Gather parameters during the next forward."""
    bucket_size: Count | None = None
    """Elements at which a bucket closes; the default is max(4e7, 1e6 x ranks)."""
    pad_buckets_for_high_nccl_busbw: bool = False
    """Pad buckets to a multiple of 65,536."""
    num_distributed_optimizer_instances: Count | None = None
    """Copies of the sharded state: the data ranks over `shard_group`."""
    optimizer_cpu_offload: bool = False
    """The distributed optimizer keeps state on the host, and the CPU updates it."""
    optimizer_offload_fraction: Annotated[NonNegative, Field(le=1)] = 1.0
    """Each rank offloads whole pieces until it has this share. Megatron-Core's default is 0."""
    use_precision_aware_optimizer: bool | None = None
    """The master keeps only the 16 bits that bf16 lacks, or is offloaded whole. On with offload."""
    overlap_cpu_optimizer_d2h_h2d: bool = False
    """Gradients travel to the host while the CPU updates."""
    pin_cpu_grads: bool = True
    """Each piece of the host's gradients takes the next power of two. Timed as pinned."""
    tensor_model_parallel_size: Count | None = None
    """`parallel.tensor`."""
    sequence_parallel: bool | None = None
    """`parallel.sequence`."""
    tp_comm_overlap: bool | None = None
    """`parallel.tensor_overlap`."""
    context_parallel_size: Count | None = None
    """`parallel.context`."""
    cp_comm_type: Annotated[str, one_of("exchange", "p2p", "a2a", "all_gather")] | None = None
    """`parallel.context_exchange`, as `p2p`, `a2a` or `all_gather`."""
    pipeline_model_parallel_size: Count | None = None
    """`parallel.pipeline`."""
    virtual_pipeline_model_parallel_size: Count | None = None
    """`parallel.virtual_stages`."""
    expert_model_parallel_size: Count | None = None
    """`parallel.expert`."""
    expert_tensor_parallel_size: Count | None = None
    """`parallel.expert_tensor`."""
    order: Annotated[str, AfterValidator(_order)] = "-".join(AXES)
    """The order of the axes in a rank's number, fastest first."""
    make_vocab_size_divisible_by: Count = 1
    """Pad each tensor rank's rows of the vocabulary to a multiple of this. The script's is 128."""
    cross_entropy_loss_fusion: bool = False
    """The split loss takes two all-reduces instead of three."""
    align_grad_reduce: bool = False
    """Later pipeline ranks put their reductions off until the first rank starts its own."""
    align_param_gather: bool = False
    """An interleaved pipeline gathers each chunk ahead, on all its ranks at once."""
    overlap_p2p_comm: bool = False
    """An interleaved pipeline computes while its messages travel."""
    batch_p2p_comm: bool | None = None
    """Left out, it is the opposite of `overlap_p2p_comm`. Both together are refused."""
    microbatch_group_size_per_vp_stage: Count | None = None
    """Micro-batches that pass one chunk before the next; the default is `parallel.pipeline`."""
    num_layers_in_first_pipeline_stage: Count | None = None
    """Blocks on the first pipeline rank, over all its chunks."""
    num_layers_in_last_pipeline_stage: Count | None = None
    """Blocks on the last pipeline rank, over all its chunks."""
    account_for_embedding_in_pipeline_split: bool = False
    """The embedding counts as a block when layers are assigned."""
    account_for_loss_in_pipeline_split: bool = False
    """The loss counts as a block when layers are assigned."""
    recompute_method: Annotated[str, one_of("method", "uniform", "block")] = "uniform"
    """Under full recomputation, `block` covers only each chunk's first `recompute_num_layers`."""
    recompute_num_layers: Count = 1
    """With `uniform`, any number is simulated as 1, with a gap."""
    moe_token_dispatcher_type: Annotated[str, one_of("dispatcher", *_DISPATCHERS)] = "allgather"
    """How tokens reach their experts: `allgather`, `alltoall`, or `flex`, which is DeepEP."""
    moe_router_dtype: Annotated[str, one_of("dtype", "fp32", "fp64")] | None = None
    """The dtype of the routing weights; the default is the activations'."""
    moe_aux_loss_coeff: NonNegative = 0.0
    """Above 0, each block all-reduces its token counts."""
    moe_expert_capacity_factor: Positive | None = None
    """The most tokens that an expert takes, as a multiple of the mean."""
    moe_pad_expert_input_to_capacity: bool = False
    """Every expert's input is padded to that capacity."""

    ignored: ClassVar = {
        **dict.fromkeys(
            (
                "moe_router_force_load_balancing",
                "moe_router_load_balancing_type",
                "moe_router_pre_softmax",
                "moe_router_score_function",
                "moe_token_drop_policy",
            ),
            "`training.expert_imbalance` says how even the routing is",
        ),
        **dict.fromkeys(("check_for_nan_in_grad", "check_for_large_grads"), "a check"),
        **dict.fromkeys(
            ("average_in_collective", "gradient_reduce_div_fusion"), "where the division happens"
        ),
        **dict.fromkeys(
            (
                "suggested_communication_unit_size",
                "preserve_fp32_weights",
                "keep_fp8_transpose_cache",
                "fsdp_double_buffer",
                "disable_symmetric_registration",
                "fsdp_manual_registration",
            ),
            "only read by features that are refused",
        ),
    }
    inert: ClassVar = {
        "pin_cpu_params": "Megatron-Core 0.16.1 never reads it",
        "use_torch_optimizer_for_cpu_offload": "Megatron-Core 0.16.1 overrides it",
        **dict.fromkeys(
            ("moe_grouped_gemm", "moe_permute_fusion", "moe_router_fusion"),
            "`training.kernels` decides which kernels are fused",
        ),
        **dict.fromkeys(
            ("moe_enable_deepep", "moe_flex_dispatcher_backend", "moe_deepep_num_sms"),
            "`flex` is always simulated as DeepEP",
        ),
    }
    unmodelled: ClassVar = _CUDA_GRAPHS
    memory_of_unmodelled: ClassVar = dict.fromkeys(_CUDA_GRAPHS, "more")
    refused: ClassVar = {
        **dict.fromkeys(
            ("fp8_param_gather", "reuse_grad_buf_for_mxfp8_param_ag"), "fp8 parameters"
        ),
        **dict.fromkeys(
            (
                "use_megatron_fsdp",
                "use_custom_fsdp",
                "data_parallel_sharding_strategy",
                "outer_dp_sharding_strategy",
            ),
            "Megatron's own FSDP",
        ),
        "reduce_scatter_with_fp32_accumulation": "reducing by all-to-all",
        **dict.fromkeys(
            ("moe_shared_expert_overlap", "overlap_moe_expert_parallel_comm"),
            "overlapping the experts' traffic",
        ),
        "pipeline_model_parallel_layout": "a layout string (give parallel.layers)",
        "nccl_ub": "NCCL's user buffers",
        "delay_wgrad_compute": "delayed weight gradients",
    }

    def shrunk(self, scale: Scale) -> Self:
        cap = scale.elements(self.bucket_size or MIN_BUCKET_SIZE)
        return self.model_copy(
            update={"bucket_size": cap, "pad_buckets_for_high_nccl_busbw": False}
        )
