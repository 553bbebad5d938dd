"""The keys of a ds_config. Every size counts elements, not bytes."""

import math
from difflib import get_close_matches
from typing import Annotated, ClassVar, Self

from pydantic import Field

from zsim.io.errors import suggestion
from zsim.io.schema import Count, Fraction, Index, NonNegative, one_of
from zsim.model.precision import Dtype
from zsim.scenario.options import KEY, Options, Scale
from zsim.scenario.remarks import Remarks

_REMOVED = "this feature, which DeepSpeed has removed"


class _LooselyRead(Options):
    """In such a section DeepSpeed looks up the keys that it knows, and ignores the others."""

    @classmethod
    def meet_unknown(cls, name: str, key: str, remarks: Remarks) -> None:
        shown = key.removeprefix(f"{KEY}.")
        if near := get_close_matches(name, cls.names(), n=1, cutoff=0.8):
            remarks.warnings.append(f"DeepSpeed ignores {shown}; did you mean '{near[0]}'?")
        elif name in ZeroConfig.names():
            remarks.warnings.append(f"DeepSpeed ignores {shown} outside zero_optimization.")
        else:
            remarks.notes.append(f"DeepSpeed ignores {shown}, and so does zsim.")


class OffloadConfig(Options):
    """This is the section `offload_optimizer` or `offload_param`."""

    device: Annotated[str, one_of("device", "none", "cpu", "nvme")] = "none"
    """`cpu` or `none`; `nvme` is simulated as `cpu`, with a gap."""
    ratio: Fraction = 1.0
    """Stage 3: the share of the sub-groups on the host, rounded up. The first ones stay."""
    pin_memory: bool = True
    """Each pinned block takes the next power of two of host memory. Copies are timed as pinned."""

    ignored: ClassVar = {
        **dict.fromkeys(
            (
                "nvme_path",
                "buffer_count",
                "buffer_size",
                "max_in_cpu",
                "pipeline_read",
                "pipeline_write",
                "fast_init",
            ),
            "NVMe only",
        ),
        "cpuadam_cores_perc": "SuperOffload only",
    }
    unmodelled: ClassVar = {"super_offload": "SuperOffload"}
    memory_of_unmodelled: ClassVar = {"super_offload": "same"}


BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
STAGE_THREE_SIZES = (
    "sub_group_size",
    "prefetch_bucket_size",
    "param_persistence_threshold",
    "model_persistence_threshold",
    "max_live_parameters",
    "max_reuse_distance",
)


class ZeroConfig(Options):
    """This is the section `zero_optimization`."""

    stage: Annotated[Index, Field(le=3)] = 0
    """0 to 3."""
    reduce_bucket_size: Count = 500_000_000
    """The gradient bucket, which is allocated in full however small the model."""
    contiguous_gradients: bool = True
    """Copy gradients into that bucket."""
    overlap_comm: bool | None = None
    """Reduce beside compute; on by default in stage 3 only."""
    reduce_scatter: bool = True
    """Stages 1 and 2 all-reduce either way; stage 3 all-reduces without it."""
    use_multi_rank_bucket_allreduce: bool = True
    """False: one reduce per owner and bucket."""
    round_robin_gradients: bool = False
    """Reorders tensors before they are flattened."""
    parameter_alignment: bool = False
    """Starts each tensor on a 16-byte boundary."""
    compute_grad_norm: bool = True
    """Whether the norm is all-reduced even without clipping."""
    offload_optimizer: OffloadConfig = OffloadConfig()
    """Master, moments and the update go to the host."""
    offload_param: OffloadConfig = OffloadConfig()
    """Stage 3: the parameter shard goes to the host."""
    sub_group_size: Index = 1_000_000_000
    """Stage 3: a rank's elements per piece of the update."""
    prefetch_bucket_size: Index = 50_000_000
    """Stage 3: how much is gathered ahead."""
    param_persistence_threshold: Index = 100_000
    """Stage 3: tensors up to this size stay gathered."""
    model_persistence_threshold: Index = 2**63 - 1
    """Stage 3: the most that may stay gathered in all."""
    max_live_parameters: Index = 1_000_000_000
    """Stage 3: limits prefetching; it is no cap on memory."""
    max_reuse_distance: Index = 1_000_000_000
    """Stage 3: a tensor that is used again within this distance stays gathered."""
    zero_hpz_partition_size: Index = 1
    """Stage 3: ranks that share a second copy, from which later gathers come."""
    gather_16bit_weights_on_model_save: bool = False
    """Stage 3: allows the 16-bit export."""
    memory_efficient_linear: bool = True
    """Stage 3: if false, a linear layer's gathered weight stays until its backward."""

    ignored: ClassVar = {
        **dict.fromkeys(
            ("log_trace_cache_warnings", "enable_sanity_checks", "ignore_unused_parameters"),
            "a check",
        ),
        **dict.fromkeys(
            ("load_from_fp32_weights", "pipeline_loading_checkpoint", "override_module_apply"),
            "loading only",
        ),
        "cpu_offload_use_pin_memory": "DeepSpeed no longer reads it",
        "save_muon_momentum_buffer_in_memory": "NVMe only",
    }
    inert: ClassVar = dict.fromkeys(
        ("allgather_bucket_size", "allgather_partitions"),
        "DeepSpeed gathers each group in one call",
    )
    unmodelled: ClassVar = {
        **dict.fromkeys(
            (
                "zero_quantized_weights",
                "zero_quantized_nontrainable_weights",
                "zero_quantized_gradients",
            ),
            "quantized communication",
        ),
        **dict.fromkeys(
            ("leaf_module", "module_granularity_threshold"), "gathering by larger modules"
        ),
        **dict.fromkeys(
            ("use_all_reduce_for_fetch_params", "allgather_sequential"), "other ways to gather"
        ),
        "retain_gpu_grad_partition_until_step": "offloaded gradients that stay on the device",
        "elastic_checkpoint": "elastic checkpoints",
        "legacy_stage1": "the legacy stage 1",
        "zenflow": "ZenFlow",
        "reflow": "Reflow",
    }
    memory_of_unmodelled: ClassVar = {
        **dict.fromkeys(("leaf_module", "module_granularity_threshold", "zenflow"), "more"),
        "retain_gpu_grad_partition_until_step": "more",
        **dict.fromkeys(("use_all_reduce_for_fetch_params", "elastic_checkpoint"), "same"),
        **dict.fromkeys(("allgather_sequential", "zero_quantized_nontrainable_weights"), "less"),
    }
    refused: ClassVar = dict.fromkeys(
        ("mics_shard_size", "mics_hierarchical_params_gather", "zeropp_loco_param"), _REMOVED
    )

    @property
    def offloads_optimizer(self) -> bool:
        """Return whether the optimizer's state and update are on the host."""
        return self.offload_optimizer.device != "none"

    @property
    def overlaps(self) -> bool:
        """Return `overlap_comm`, or its default in this stage."""
        return self.stage == 3 if self.overlap_comm is None else self.overlap_comm

    def shrunk(self, scale: Scale) -> Self:
        sizes = {
            key: scale.elements(size)
            for key in ("reduce_bucket_size", *STAGE_THREE_SIZES)
            if (size := getattr(self, key))
        }
        secondary = math.gcd(self.zero_hpz_partition_size or 1, scale.ranks)
        return self.model_copy(update=sizes | {"zero_hpz_partition_size": secondary})


class HalfPrecisionConfig(Options):
    """This is the section `bf16` or `fp16`."""

    enabled: bool | None = None
    """Train in this dtype, with an fp32 master."""

    ignored: ClassVar = dict.fromkeys(
        (
            "loss_scale",
            "initial_scale_power",
            "loss_scale_window",
            "hysteresis",
            "consecutive_hysteresis",
            "min_loss_scale",
            "auto_cast",
            "check_overflow",
            "check_grad_overflow",
            "immediate_grad_update",
        ),
        "loss scaling and casts",
    )
    unmodelled: ClassVar = dict.fromkeys(
        ("fp16_master_weights_and_grads", "bf16_master_weights_and_grads", "bf16_optimizer_states"),
        "16-bit optimizer state",
    )
    memory_of_unmodelled: ClassVar = dict.fromkeys(unmodelled, "less")

    @classmethod
    def meet_unknown(cls, name: str, key: str, remarks: Remarks) -> None:
        remarks.warnings.append(
            f"DeepSpeed will not start with {key.removeprefix(f'{KEY}.')}, which older releases "
            f"ignored; {suggestion(name, cls.names())}"
        )


class DataTypesConfig(_LooselyRead):
    """This is the section `data_types`."""

    grad_accum_dtype: Dtype | None = None
    """`fp32` widens the accumulated gradients."""

    ignored: ClassVar = {"buffer_dtype": "zsim's models list no buffers"}
    unmodelled: ClassVar = dict.fromkeys(
        ("param_dtype", "keep_in_fp32_modules"), "a dtype per module"
    )
    memory_of_unmodelled: ClassVar = {"keep_in_fp32_modules": "more"}


class OptimizerConfig(_LooselyRead):
    """This is the section `optimizer`."""

    type: str | None = None
    """Adam, AdamW, Lamb, Muon or SGD; another is simulated as one with as much state."""
    params: dict[str, object] = Field(default_factory=dict)
    """Only SGD's `momentum` changes the state."""

    ignored: ClassVar = {"legacy_fusion": "a kernel choice"}


class DeepSpeedConfig(_LooselyRead):
    """This is a whole ds_config, checked."""

    zero_optimization: ZeroConfig = ZeroConfig()
    """ZeRO's settings; `true` is stage 1."""
    bf16: HalfPrecisionConfig = HalfPrecisionConfig()
    """Also spelt `bfloat16`."""
    fp16: HalfPrecisionConfig = HalfPrecisionConfig()
    """With a loss scale."""
    data_types: DataTypesConfig = DataTypesConfig()
    """The accumulation dtype."""
    communication_data_type: Dtype | None = None
    """The dtype in which gradients are reduced; the default is the model's."""
    optimizer: OptimizerConfig = OptimizerConfig()
    """The update rule."""
    gradient_clipping: NonNegative | None = None
    """The default is 1; 0 is none."""
    train_batch_size: Count | None = None
    """Micro-batch x accumulation x ranks."""
    train_micro_batch_size_per_gpu: Count | None = None
    """Sequences per rank in one forward and backward."""
    gradient_accumulation_steps: Count | None = None
    """Micro-batches per step."""

    ignored: ClassVar = {
        **dict.fromkeys(
            (
                "steps_per_print",
                "wall_clock_breakdown",
                "memory_breakdown",
                "dump_state",
                "log_level",
                "tensorboard",
                "wandb",
                "comet",
                "csv_monitor",
                "flops_profiler",
                "comms_logger",
                "timers",
            ),
            "logging",
        ),
        **dict.fromkeys(
            ("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"), "a check"
        ),
        **dict.fromkeys(
            ("prescale_gradients", "gradient_predivide_factor", "gradient_allreduce_op"),
            "where the division happens",
        ),
        **dict.fromkeys(
            ("scheduler", "dataloader_drop_last", "disable_python_gc", "checkpoint"),
            "outside the step",
        ),
        "aio": "NVMe only",
        "managed_gradient_accumulation": "who counts the micro-batches",
        "vocabulary_size": "a check",
        "use_data_before_expert_parallelism": "expert parallelism only",
    }
    inert: ClassVar = {"activation_checkpointing": "the model decides; set training.recompute"}
    unmodelled: ClassVar = {
        "torch_autocast": "autocast under DeepSpeed",
        **dict.fromkeys(
            ("pipeline", "tensor_parallel", "expert_parallel"), "DeepSpeed's own model parallelism"
        ),
        **dict.fromkeys(
            (
                "sequence_parallel_size",
                "data_parallel_size",
                "seq_parallel_communication_data_type",
            ),
            "a mesh given in the ds_config",
        ),
        **dict.fromkeys(("quantization", "weight_quantization"), "DeepSpeed's quantization"),
        "disable_allgather": "broadcasts in place of all-gathers",
        "data_efficiency": "changing sequence lengths",
        "deterministic_mode": "deterministic kernels",
        "datastates_ckpt": "DataStates checkpoints",
        "compile": "DeepCompile",
        "autotuning": "autotuning",
        "hybrid_engine": "the hybrid engine",
    }
    memory_of_unmodelled: ClassVar = {
        **dict.fromkeys(("disable_allgather", "deterministic_mode"), "same"),
        "seq_parallel_communication_data_type": "same",
        **dict.fromkeys(("tensor_parallel", "expert_parallel", "sequence_parallel_size"), "less"),
        **dict.fromkeys(("hybrid_engine", "datastates_ckpt"), "more"),
    }
    refused: ClassVar = dict.fromkeys(
        (
            *("amp", "sparse_gradients", "sparse_attention", "elasticity", "nebula", "eigenvalue"),
            *("compression_training", "quantize_training", "graph_harvesting"),
            *("curriculum_learning", "progressive_layer_drop"),
        ),
        _REMOVED,
    )

    def shrunk(self, scale: Scale) -> Self:
        return self.model_copy(update={"zero_optimization": self.zero_optimization.shrunk(scale)})
