"""This module reads LLaMA-Factory's keys for Megatron-Core, which mcore_adapter takes."""

from zsim.jobfiles.draft import Entry, first_enabled
from zsim.jobfiles.parsed_job import ParsedJob

_DEGREES = {
    "tensor": "tensor_model_parallel_size",
    "pipeline": "pipeline_model_parallel_size",
    "virtual_stages": "virtual_pipeline_model_parallel_size",
    "context": "context_parallel_size",
    "expert": "expert_model_parallel_size",
    "expert_tensor": "expert_tensor_parallel_size",
}
_SWITCHES = {
    "grad_reduce_in_fp32": "accumulate_allreduce_grads_in_fp32",
    **{
        name: name
        for name in (
            *("overlap_grad_reduce", "overlap_param_gather", "optimizer_cpu_offload"),
            *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
        )
    },
}
KEYS = (
    *(*_DEGREES.values(), *_SWITCHES.values(), "use_distributed_optimizer", "sequence_parallel"),
    *("tp_comm_overlap", "moe_token_dispatcher_type", "optimizer_offload_fraction"),
    *("recompute_granularity", "recompute_method", "recompute_num_layers", "recompute_modules"),
    *("sequence_packing", "bias_activation_fusion", "apply_rope_fusion", "moe_grouped_gemm"),
    *("moe_layer_recompute", "moe_shared_expert_overlap", "transformer_impl"),
    "calculate_per_token_loss",
)
"""LLaMA-Factory takes these only under USE_MCA=1."""


def is_used(job: ParsedJob) -> bool:
    """Return whether the job's variables or keys ask for Megatron-Core."""
    variables = job.variables
    return variables.is_on("USE_MCA") or job.keys.is_on("use_mca") or job.keys.has(*KEYS)


def put_mesh(job: ParsedJob) -> None:
    """Put the framework and the parallel degrees."""
    keys = job.keys
    job.draft.choose_framework("megatron", "derived: these keys need USE_MCA=1")
    for axis, name in _DEGREES.items():
        job.put_degree(axis, keys.count(name))
    if job.degree("tensor") > 1:
        job.put("parallel.sequence", keys.switch("sequence_parallel"))
        job.put_if(keys.switch("tp_comm_overlap"), "parallel.tensor_overlap", True)


def put_arguments(job: ParsedJob) -> None:
    """Put the batch, precision, recomputation, optimizer and Megatron-Core's options."""
    keys = job.keys
    job.put("training.micro_batch", job.in_sequences(keys.count("per_device_train_batch_size")))
    job.put("training.accumulation", keys.count("gradient_accumulation_steps"))
    halves = (keys.switch(h).derive(f"{h}-master") for h in ("bf16", "fp16") if keys.is_on(h))
    job.put("training.precision", first_enabled(*halves, Entry("fp32", "assumed")))
    recomputations = {"none": "none", "selective": "attention", "full": "full"}
    kind = keys.choice(recomputations, "recompute_granularity", default="none")
    job.put("training.recompute", kind.derive(recomputations[kind.value]))
    job.draft.put("optimizer.name", "adamw", "assumed, as Megatron-Core does")
    clip = keys.number("max_grad_norm")
    job.put_nonempty("optimizer.clip_norm", clip)
    is_sharded = keys.switch("use_distributed_optimizer")
    job.put("sharding.stage", is_sharded.derive(int(is_sharded.value)))
    for option, name in _SWITCHES.items():
        job.put_if(keys.switch(name), f"sharding.options.{option}", True)
    fraction = "optimizer_offload_fraction"
    if keys.is_on("optimizer_cpu_offload"):
        job.put(f"sharding.options.{fraction}", keys.number(fraction))
    if job.has_experts:
        dispatcher = "moe_token_dispatcher_type"
        job.put(f"sharding.options.{dispatcher}", keys.string(dispatcher))
