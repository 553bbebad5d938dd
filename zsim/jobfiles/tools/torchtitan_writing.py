"""A plan in torchtitan's TOML."""

from zsim.jobfiles.launch.plan import Plan
from zsim.jobfiles.reading import Reading
from zsim.jobfiles.tools.tool import Tool
from zsim.jobfiles.tools.torchtitan import (
    AXES,
    BATCH,
    COPIES,
    FLAVORS,
    FLOAT8,
    LESS,
    MODE,
    OPTION,
    PARTS,
    PIPELINE,
    SCHEDULES,
    SHARDS,
    dealt,
    read,
)
from zsim.model.presets import PRESETS


def write(job: Reading, plan: Plan) -> None:
    keys = job.keys
    if not plan.before:
        names = {PRESETS[preset].hub: name for name, preset in FLAVORS.items()}
        name, flavor = names.get(
            plan.model_name.replace("Meta-Llama-3", "Llama-3.1"), ("YOUR_MODEL",) * 2
        )
        keys.set(name, "model.name")
        keys.set(flavor, "model.flavor")
    if plan.changes("training.sequence_length"):
        keys.set(plan["training.sequence_length"], "training.seq_len")
    if plan.changes("training.micro_batch", "training.accumulation", "parallel.", "cluster.ranks"):
        batch, is_piped = plan["training.micro_batch"], plan["parallel.pipeline"] > 1
        keys.set(batch * plan["training.accumulation"] if is_piped else batch, *BATCH)
        keys.set(plan.job.global_batch, "training.global_batch_size")
        keys.set(batch if is_piped else None, f"{PIPELINE}microbatch_size")
    if plan.changes("parallel.", "cluster.ranks", "sharding.shard_group"):
        _write_mesh(job, plan)
    if plan.changes("training.recompute"):
        recompute = plan["training.recompute"]
        keys.set(recompute if recompute in ("none", "full") else "selective", MODE)
        if recompute not in ("none", "full"):  # A share is rounded up, so that the job still fits.
            keys.set(str(int(1 / recompute)) if isinstance(recompute, float) else "op", OPTION)
    _write_numbers(job, plan)
    _write_options(job, plan)


def _write_mesh(job: Reading, plan: Plan) -> None:
    keys, context = job.keys, plan["parallel.context"]
    for axis in (*AXES, "expert_tensor"):
        name, degree = f"parallelism.{axis}_parallel_degree", plan[f"parallel.{axis}"] or 1
        if degree > 1 or keys.has(name):
            keys.set(degree, name)
    shards = max(1, (plan["sharding.shard_group"] or plan.data_ranks * context) // context)
    keys.set(shards, SHARDS)
    keys.set(plan.data_ranks // shards, COPIES)
    keys.set(plan["parallel.tensor_overlap"] or None, "parallelism.enable_async_tensor_parallel")
    if context > 1:
        method = "allgather" if plan["parallel.context_exchange"] == "all-gather" else "alltoall"
        keys.set(method, "parallelism.context_parallel_rotate_method")
    if plan["parallel.pipeline"] > 1 and plan.changes("parallel.layers", "parallel.schedule"):
        _write_pipeline(job, plan)


def _write_pipeline(job: Reading, plan: Plan) -> None:
    keys, layers, chunks = job.keys, list(plan["parallel.layers"]), plan["parallel.virtual_stages"]
    names = [name for name, own in SCHEDULES.items() if own[0] == plan["parallel.schedule"]]
    keys.set(names[1] if chunks > 1 and names[1:] else names[0], f"{PIPELINE}schedule")
    is_usual = chunks <= 2 and layers == dealt(plan.blocks, len(layers))
    is_even = not is_usual and len({*layers}) == 1
    for name in LESS:
        keys.set(0 if is_even else None, name)
    keys.set(layers[0] if is_even and chunks > 2 else None, f"{PIPELINE}layers_per_stage")
    names_of_blocks = (f"layers.{number}" for number in range(plan.blocks))
    parts = [[next(names_of_blocks) for _ in range(count)] for count in layers]
    parts[0].insert(0, "tok_embeddings")
    parts[-1] += ["norm", "output"]
    keys.set(None if is_usual or is_even else parts, PARTS)


def _write_numbers(job: Reading, plan: Plan) -> None:
    keys, precision = job.keys, plan.job.workload.precision
    is_old = keys.has("training.compile", "checkpoint.enable_checkpoint")
    if plan.changes("training.precision"):
        keys.set("bfloat16" if precision.name == "bf16-true" else None, "training.dtype")
        keys.set(
            "float32" if precision.compute == "fp32" else None, "training.mixed_precision_param"
        )
    if plan.changes("training.compile"):
        keys.set(plan["training.compile"], "training.compile" if is_old else "compile.enable")
        if plan["training.compile"] and keys.has("compile.components"):
            keys.set(["model", "loss"], "compile.components")
    if plan["training.matmul_dtype"] != plan.before.get("training.matmul_dtype"):
        others = [name for name in keys.words("model.converters").value if name not in FLOAT8]
        float8 = [FLOAT8[1] if is_old else FLOAT8[0]] if plan["training.matmul_dtype"] else []
        keys.set(others + float8, "model.converters")
    if plan.changes("optimizer."):
        keys.set("Adam" if plan["optimizer.name"] == "adam" else "AdamW", "optimizer.name")
        keys.set(plan["optimizer.implementation"], "optimizer.implementation")
        keys.set(plan["optimizer.clip_norm"], "training.max_norm")


def _write_options(job: Reading, plan: Plan) -> None:
    keys = job.keys
    if plan.changes("sharding.options."):
        reshards = plan.option("reshard_after_forward")
        is_usual = reshards is None or (not reshards and plan["parallel.pipeline"] > 1)
        policy = "default" if is_usual else "always" if reshards else "never"
        keys.set(policy, "parallelism.fsdp_reshard_after_forward")
        keys.set(plan.option("offload_policy") == "cpu" or None, "training.enable_cpu_offload")
        keys.set(plan.option("loss_parallel") is False or None, "parallelism.disable_loss_parallel")
    if plan.changes("checkpoint.mode"):
        keys.set(
            "async" if plan["checkpoint.mode"] == "async" else "disabled", "checkpoint.async_mode"
        )


TOOL = Tool(
    name="torchtitan",
    read=read,
    write=write,
    frameworks=("fsdp",),
    degrees=(*AXES, "expert_tensor"),
    recomputations=("none", "selective", 0.25, 0.5, "full"),
    fine_tunes=False,
    blank=("train.toml", ""),
)
