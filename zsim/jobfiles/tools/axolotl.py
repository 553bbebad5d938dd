"""This module reads and writes axolotl's YAML."""

from zsim.jobfiles.draft import Entry
from zsim.jobfiles.fsdp_dialects import AXOLOTL
from zsim.jobfiles.launchers import LaunchSize
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
from zsim.jobfiles.tools import adapters, trainer_core
from zsim.jobfiles.tools.tool import Tool

OWN_KEYS = ("base_model", "sequence_len")
_CONTEXT = ("context_parallel_size", "sequence_parallel_degree")
_LIGER = "axolotl.integrations.liger.LigerPlugin"
_CUT_CROSS_ENTROPY = "CutCrossEntropyPlugin"
_LOSSES = {
    "fused": "liger_fused_linear_cross_entropy",
    "in-place": "liger_cross_entropy",
    "chunked": "chunked_cross_entropy",
}
_KERNELS = {"norm": "liger_rms_norm", "rotary": "liger_rope", "activation": "liger_glu_activation"}
_UNMODELLED = {
    **dict.fromkeys(("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel"), "fused adapters"),
    "peft_layers_to_transform": "adapters on some blocks only",
    "unfrozen_parameters": "patterns of trainable tensors (set model.frozen)",
    "selective_checkpointing": "axolotl's selective recomputation",
    "layer_offloading": "offloaded layers",
    "tiled_mlp": "a tiled MLP",
    "qat": "quantization-aware training",
    "quantize_moe_experts": "quantized experts",
    "gptq": "GPTQ weights",
    "deepcompile": "DeepCompile",
    "expert_parallel_size": "axolotl's expert parallelism",
    "flash_attn_cross_entropy": "this loss kernel",
}


def read(job: ParsedJob) -> None:
    """Fill in the draft scenario from axolotl's keys."""
    keys = job.keys
    keys.tool = "axolotl"
    job.put_degree("tensor", keys.count("tensor_parallel_size"))
    job.put_degree("context", keys.count(*_CONTEXT))
    shards, replicas = keys.count("dp_shard_size"), keys.count("dp_replicate_size", default=1)
    others = replicas.value * job.degree("tensor") * job.degree("context")
    size = LaunchSize(shards.derive(shards.value * others)) if shards.value else None
    job.put_cluster(job.put_model("base_model"), size)
    job.put_length(keys.count("sequence_len", default=512), "sequence_len")
    _put_adapter(job)
    method = keys.string("rl", default="sft")
    has_pairs = method.value in ("dpo", "ipo", "orpo", "simpo") or keys.is_on("reward_model")
    adapters.put_method(job, method, has_pairs, method.value in ("dpo", "ipo", "kto"))
    batch, half = keys.count("micro_batch_size", default=1), _half(job)
    accumulation = keys.count("gradient_accumulation_steps", default=1)
    if (total := keys.count("batch_size")).value and not accumulation.is_stated:
        accumulation = total.derive(max(1, total.value // batch.value))
    checkpointing = keys.get(bool | str, "gradient_checkpointing", default=False)
    if str(checkpointing.value).startswith("offload"):
        job.warn("zsim does not model offloaded activations: they stay on the device.")
    arguments = trainer_core.TrainerArguments(
        batch=batch,
        accumulation=accumulation,
        half=half,
        optimizer=keys.string("optimizer", default="adamw_torch_fused"),
        checkpointing=checkpointing.derive(keys.is_on("gradient_checkpointing")),
        loads_bf16=half.value == "bf16",
        shard_size=shards if replicas.value > 1 else None,
    )
    trainer_core.put_arguments(job, arguments)
    _put_kernels(job)
    job.warn_unmodelled(_UNMODELLED)


def _half(job: ParsedJob) -> Entry:
    keys = job.keys
    if (fp16 := keys.switch("fp16", "float16")).value:
        return fp16.derive("fp16")
    bf16 = keys.get(bool | str, "bf16", "bfloat16", default="auto")
    return bf16.derive("bf16" if keys.is_on("bf16") or bf16.value in ("auto", True) else None)


def _put_adapter(job: ParsedJob) -> None:
    keys = job.keys
    if keys.string("adapter").value:
        if (is_all := keys.switch("lora_target_linear")).value:
            targets = is_all.derive(["all-linear"])
        else:
            targets = keys.strings("lora_target_modules", default=adapters.default_targets(job))
        rank = keys.count("lora_r", default=8)
        adapters.put_lora(job, rank, targets, keys.strings("lora_modules_to_save"))
    bits = adapters.loaded_bits(job)
    adapters.put_quantization(job, bits, Entry(True, "assumed, as axolotl does"))


def _plugins(job: ParsedJob) -> list[str]:
    return [name.rpartition(".")[2] for name in job.keys.strings("plugins").value]


def _put_kernels(job: ParsedJob) -> None:
    keys, plugins = job.keys, _plugins(job)
    has_liger = "LigerPlugin" in plugins
    if _CUT_CROSS_ENTROPY in plugins and keys.switch("cut_cross_entropy", default=True).value:
        job.put("training.loss", keys.strings("plugins").derive("fused"))
    for loss, name in _LOSSES.items():
        if (entry := keys.switch(name)).value and (has_liger or loss == "chunked"):
            job.put("training.loss", entry.derive(loss))
    job.draft.put("training.loss", "full", "assumed, as axolotl does")
    switches = {kernel: keys.switch(name) for kernel, name in _KERNELS.items()}
    enabled = next((switch for switch in switches.values() if switch.value), None)
    if has_liger and enabled:
        trainer_core.put_kernels(job, switches, enabled)
    if not has_liger and (enabled or any(keys.is_on(_LOSSES[n]) for n in ("fused", "in-place"))):
        job.warn(f"The liger_ keys have no effect without {_LIGER} in plugins.")
    job.put_if(keys.switch("fp8"), "training.matmul_dtype", "fp8")
    job.put_if(keys.switch("flash_attention"), "training.attention", "flash2")
    job.put_if(keys.switch("eager_attention"), "training.attention", "unfused")


def write(job: ParsedJob, plan: PlannedSettings) -> None:
    """Set the keys that the plan changes."""
    keys = job.keys
    if plan.changes("training.sequence_length"):
        keys.set(plan["training.sequence_length"], "sequence_len")
    if plan.changes("training.micro_batch", "training.accumulation"):
        keys.set(None, "batch_size")
    trainer_core.write_arguments(job, plan, "micro_batch_size", "optimizer")
    trainer_core.write_checkpointing(job, plan, "gradient_checkpointing")
    if plan.changes("parallel.", "cluster.ranks", "sharding.shard_group", "sharding.framework"):
        _write_mesh(job, plan)
    if plan.changes("training.kernels", "training.loss"):
        _write_kernels(job, plan)
    if plan.changes("training.matmul_dtype"):
        keys.set(plan["training.matmul_dtype"] == "fp8", "fp8")


def _write_mesh(job: ParsedJob, plan: PlannedSettings) -> None:
    keys, context, tensor = job.keys, plan["parallel.context"], plan["parallel.tensor"]
    keys.set(context if context > 1 else None, *_CONTEXT)
    keys.set(tensor if tensor > 1 else None, "tensor_parallel_size")
    shards = max(1, (plan["sharding.shard_group"] or plan.data_ranks * context) // context)
    is_fsdp = plan["sharding.framework"] == "fsdp"
    is_needed = keys.has("dp_shard_size") or shards < plan["cluster.ranks"]
    keys.set(shards if is_fsdp and is_needed else None, "dp_shard_size")
    has_replicas = is_fsdp and shards < plan.data_ranks
    keys.set(plan.data_ranks // shards if has_replicas else None, "dp_replicate_size")


def _write_kernels(job: ParsedJob, plan: PlannedSettings) -> None:
    keys, loss = job.keys, plan["training.loss"]
    is_cut = _CUT_CROSS_ENTROPY in _plugins(job)
    if is_cut:
        keys.set(None if loss == "fused" else False, "cut_cross_entropy")
    wanted = [name for kernel, name in _KERNELS.items() if plan.fuses(kernel)]
    if loss in _LOSSES and not (is_cut and loss == "fused"):
        wanted.append(_LOSSES[loss])
    for name in (*_KERNELS.values(), *_LOSSES.values()):
        keys.set(name in wanted or None, name)
    if {*wanted} - {_LOSSES["chunked"]} and "LigerPlugin" not in _plugins(job):
        keys.set([*keys.strings("plugins").value, _LIGER], "plugins")


def detect(job: ParsedJob) -> bool:
    """Return whether the job is a config with keys that only axolotl has."""
    return job.keys.document.syntax in ("yaml", "json") and job.keys.has(*OWN_KEYS)


TOOL = Tool(
    name="axolotl",
    detect=detect,
    read=read,
    fsdp_dialect=AXOLOTL,
    write=write,
    frameworks=trainer_core.FRAMEWORKS,
    degrees=("tensor", "context"),
    losses=("full", *_LOSSES),
)
