"""This module reads and writes the TOML of torchtitan 0.1 and 0.2."""

import math

from zsim.jobfiles.draft import Entry, first_enabled
from zsim.jobfiles.launchers import LaunchSize
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
from zsim.jobfiles.tools.tool import Tool
from zsim.model.presets import PRESETS

_FLAVORS = {
    **{("llama3", size): f"llama-3.1-{size.lower()}" for size in ("8B", "70B", "405B")},
    **{
        ("qwen3", size): f"qwen3-{size.lower()}"
        for size in ("0.6B", "1.7B", "4B", "8B", "14B", "32B", "30B-A3B", "235B-A22B")
    },
    ("deepseek_v3", "16B"): "deepseek-v2-lite",
    ("deepseek_v3", "671B"): "deepseek-v3",
    ("gpt_oss", "20b"): "gpt-oss-20b",
    ("gpt_oss", "120b"): "gpt-oss-120b",
}
_SCHEDULES = {
    "1F1B": ("1f1b", 1),
    "GPipe": ("gpipe", 1),
    "Interleaved1F1B": ("1f1b", 2),
    "InterleavedZeroBubble": ("zero-bubble", 2),
    "ZBVZeroBubble": ("zero-bubble-v", 2),
    "DualPipeV": ("dualpipe-v", 2),
    "LoopedBFS": ("1f1b", 2),
}
_AXES = ("tensor", "context", "pipeline", "expert")
_ROTATE_METHOD = "parallelism.context_parallel_rotate_method"
_EXCHANGES = {"allgather": "all-gather", "alltoall": "ring"}
_DTYPES = {"bfloat16": "bf16", "float32": "fp32"}
_FLOAT8 = ("quantize.linear.float8", "float8")
_BATCH = ("training.local_batch_size", "training.batch_size")
_SHARDS, _REPLICAS = (f"parallelism.data_parallel_{kind}_degree" for kind in ("shard", "replicate"))
_PIPELINE, _PARTS = "parallelism.pipeline_parallel_", "parallelism.module_fqns_per_model_part"
_LESS_LAYERS = (f"{_PIPELINE}first_stage_less_layers", f"{_PIPELINE}last_stage_less_layers")
_MODE, _AC_OPTION = "activation_checkpoint.mode", "activation_checkpoint.selective_ac_option"
_UNMODELLED = {
    "optimizer.early_step_in_backward": "updates during backward",
    f"{_PIPELINE}schedule_csv": "a schedule from a file",
    f"{_PIPELINE}split_points": "split points (set parallel.layers)",
    "parallelism.enable_compiled_autograd": "compiled autograd",
    "fault_tolerance.enable": "fault-tolerant replicas",
}


def read(job: ParsedJob) -> None:
    """Fill in the draft scenario from torchtitan's keys."""
    keys = job.keys
    keys.tool = "torchtitan"
    for axis in _AXES:
        job.put(f"parallel.{axis}", keys.count(f"parallelism.{axis}_parallel_degree", default=1))
    shards, replicas = keys.get(int, _SHARDS, default=-1), keys.count(_REPLICAS, default=1)
    others = replicas.value * math.prod(job.degree(axis) for axis in _AXES[:3])
    ranks = Entry(shards.value * others, f"derived from the degrees in {keys.document.name}")
    job.put_cluster(_put_model(job), LaunchSize(ranks) if shards.value > 0 else None)
    job.draft.choose_framework("fsdp", "derived: torchtitan uses FSDP2")
    if replicas.value > 1:
        group = max(1, job.data_ranks // replicas.value) * job.degree("context")
        job.put("sharding.shard_group", replicas.derive(group))
    _put_mesh(job)
    job.put_length(keys.count("training.seq_len", default=2048), "seq_len")
    _put_batch(job)
    _put_recompute(job)
    _put_numerics(job)
    _put_options(job)
    job.warn_unmodelled(_UNMODELLED)


def _put_model(job: ParsedJob) -> str:
    name, flavor = job.keys.string("model.name", default="llama3"), job.keys.string("model.flavor")
    presets = {(family, size.lower()): preset for (family, size), preset in _FLAVORS.items()}
    preset = presets.get((name.value.lower(), str(flavor.value).lower()))
    job.put("model.source", flavor.derive(preset if preset in PRESETS else None))
    return f"no preset is {name.value}'s {flavor.value or 'debugmodel'}"


def _put_mesh(job: ParsedJob) -> None:
    keys = job.keys
    if job.degree("tensor") > 1:
        job.draft.put("parallel.sequence", True, "derived: torchtitan's tensor plan has it")
        job.put("parallel.tensor_overlap", keys.switch("parallelism.enable_async_tensor_parallel"))
        is_off = keys.switch("parallelism.disable_loss_parallel")
        job.put("sharding.options.loss_parallel", is_off.derive(not is_off.value))
    if job.degree("context") > 1:
        method = keys.choice(_EXCHANGES, _ROTATE_METHOD, default="allgather")
        job.put("parallel.context_exchange", method.derive(_EXCHANGES[method.value]))
    if job.has_experts:
        degree = keys.count("parallelism.expert_tensor_parallel_degree", default=1)
        job.put("parallel.expert_tensor", degree)
    if job.degree("pipeline") > 1:
        _put_pipeline(job)


def _put_pipeline(job: ParsedJob) -> None:
    keys, ranks = job.keys, job.degree("pipeline")
    named = keys.choice(_SCHEDULES, f"{_PIPELINE}schedule", default="1F1B")
    if named.value == "LoopedBFS":
        job.warn("zsim does not model LoopedBFS: simulated as Interleaved1F1B.")
    schedule, chunks = _SCHEDULES[named.value]
    first, last = (keys.get(int, name, default=1).value for name in _LESS_LAYERS)
    layers, decided_by = _assign_layers(job.blocks, ranks * chunks, first, last), named
    if (parts := keys.get(list[list[str]], _PARTS)).value:
        layers = [sum(name.startswith("layers.") for name in part) for part in parts.value]
        decided_by = parts
    elif (each := keys.count(f"{_PIPELINE}layers_per_stage")).value:
        stages = math.ceil((job.blocks + first + last) / each.value)
        layers, decided_by = _assign_layers(job.blocks, stages, first, last), each
    job.put("parallel.schedule", named.derive(schedule))
    job.put("parallel.virtual_stages", decided_by.derive(max(1, len(layers) // ranks)))
    job.draft.put("parallel.layers", layers, "derived, as torchtitan assigns the layers")


def _assign_layers(blocks: int, stages: int, first: int = 1, last: int = 1) -> list[int]:
    """Return the blocks per stage, as torchtitan assigns them.

    The embedding and head count as `first` and `last` blocks, and early stages take the remainder.
    """
    share, left = divmod(blocks + first + last, stages)
    layers = [share + 1] * left + [share] * (stages - left)
    layers[0] -= first
    layers[-1] -= last
    return layers


def _put_batch(job: ParsedJob) -> None:
    keys = job.keys
    local = keys.count(*_BATCH, default=8)
    total = keys.get(int, "training.global_batch_size", default=-1)
    if total.value < 0:
        total = local.derive(local.value * job.data_ranks)
    runs = job.accumulation_for(total, local.value, "training.global_batch_size").value
    batch = local
    if job.degree("pipeline") > 1:
        batch = keys.count(f"{_PIPELINE}microbatch_size", default=1)
        if runs > 1:
            job.note(
                f"torchtitan fills and drains the pipeline {runs} times a step, and zsim once. "
                f"With local_batch_size = {local.value * runs} it would too, and idle less."
            )
    job.put("training.micro_batch", batch)
    job.put("training.accumulation", job.accumulation_for(total, batch.value, *_BATCH))


def _put_recompute(job: ParsedJob) -> None:
    keys = job.keys
    mode = keys.choice(("none", "full", "selective", "memory_budget"), _MODE, default="selective")
    if mode.value == "memory_budget":
        job.warn("zsim does not model memory_budget: simulated as selective.")
        mode = mode.derive("selective")
    elif (
        mode.value == "selective" and (option := keys.string(_AC_OPTION, default="2")).value != "op"
    ):
        every = keys.get(int, _AC_OPTION, default=2).value
        mode = option.derive(1 / every if every > 1 else "full")
    job.put("training.recompute", mode)


def _put_numerics(job: ParsedJob) -> None:
    keys = job.keys
    stored = keys.choice(_DTYPES, "training.dtype", default="float32")
    gathered = keys.choice(_DTYPES, "training.mixed_precision_param", default="bfloat16")
    mixed = gathered.derive("bf16-master" if gathered.value == "bfloat16" else "fp32")
    job.put(
        "training.precision", stored.derive("bf16-true") if stored.value == "bfloat16" else mixed
    )
    reduced = keys.choice(_DTYPES, "training.mixed_precision_reduce", default="float32")
    job.put("sharding.options.reduce_dtype", reduced.derive(_DTYPES[reduced.value]))
    compiles = keys.switch("compile.enable")
    if "model" not in (parts := keys.strings("compile.components", default=["model"])).value:
        compiles = parts.derive(False)
    job.put("training.compile", first_enabled(compiles, keys.switch("training.compile")))
    converters = keys.strings("model.converters")
    if {*converters.value} & {*_FLOAT8} or keys.is_on("float8.enable_float8_linear"):
        job.put("training.matmul_dtype", converters.derive("fp8"))
    if others := [name for name in converters.value if name not in _FLOAT8]:
        job.warn(f"zsim does not model {', '.join(others)}: simulated without.")
    name = keys.choice(("AdamW", "Adam"), "optimizer.name", default="AdamW")
    job.put("optimizer.name", name.derive(name.value.lower()))
    job.put("optimizer.implementation", keys.string("optimizer.implementation", default="fused"))
    clip = keys.number("training.max_norm", default=1.0)
    job.put("optimizer.clip_norm", clip._replace(value=clip.value or None))


def _put_options(job: ParsedJob) -> None:
    keys = job.keys
    job.draft.put(
        "sharding.options.wrap", "blocks-and-ends", "derived: how torchtitan wraps a model"
    )
    policies = {"default": None, "always": True, "never": False}
    policy = keys.choice(policies, "parallelism.fsdp_reshard_after_forward", default="default")
    job.put("sharding.options.reshard_after_forward", policy.derive(policies[policy.value]))
    job.put_if(keys.switch("training.enable_cpu_offload"), "sharding.options.offload_policy", "cpu")
    if (mode := keys.string("checkpoint.async_mode", default="disabled")).value.startswith("async"):
        job.put("checkpoint.mode", mode.derive("async"))


def write(job: ParsedJob, plan: PlannedSettings) -> None:
    """Set the keys that the plan changes."""
    keys = job.keys
    if not plan.original:
        names = {PRESETS[preset].hub: name for name, preset in _FLAVORS.items()}
        hub_name = plan.model_name.replace("Meta-Llama-3", "Llama-3.1")
        name, flavor = names.get(hub_name, ("YOUR_MODEL", "YOUR_MODEL"))
        keys.set(name, "model.name")
        keys.set(flavor, "model.flavor")
    if plan.changes("training.sequence_length"):
        keys.set(plan["training.sequence_length"], "training.seq_len")
    if plan.changes("training.micro_batch", "training.accumulation", "parallel.", "cluster.ranks"):
        batch, is_piped = plan["training.micro_batch"], plan["parallel.pipeline"] > 1
        keys.set(batch * plan["training.accumulation"] if is_piped else batch, *_BATCH)
        keys.set(plan.job.global_batch, "training.global_batch_size")
        keys.set(batch if is_piped else None, f"{_PIPELINE}microbatch_size")
    if plan.changes("parallel.", "cluster.ranks", "sharding.shard_group"):
        _write_mesh(job, plan)
    if plan.changes("training.recompute"):
        recompute = plan["training.recompute"]
        keys.set(recompute if recompute in ("none", "full") else "selective", _MODE)
        if recompute not in ("none", "full"):  # A share is rounded up, so that the job still fits.
            keys.set(str(int(1 / recompute)) if isinstance(recompute, float) else "op", _AC_OPTION)
    _write_numerics(job, plan)
    _write_options(job, plan)


def _write_mesh(job: ParsedJob, plan: PlannedSettings) -> None:
    keys, context = job.keys, plan["parallel.context"]
    for axis in (*_AXES, "expert_tensor"):
        name, degree = f"parallelism.{axis}_parallel_degree", plan[f"parallel.{axis}"] or 1
        if degree > 1 or keys.has(name):
            keys.set(degree, name)
    shards = max(1, (plan["sharding.shard_group"] or plan.data_ranks * context) // context)
    keys.set(shards, _SHARDS)
    keys.set(plan.data_ranks // shards, _REPLICAS)
    keys.set(plan["parallel.tensor_overlap"] or None, "parallelism.enable_async_tensor_parallel")
    if context > 1:
        method = "allgather" if plan["parallel.context_exchange"] == "all-gather" else "alltoall"
        keys.set(method, _ROTATE_METHOD)
    if plan["parallel.pipeline"] > 1 and plan.changes("parallel.layers", "parallel.schedule"):
        _write_pipeline(job, plan)


def _write_pipeline(job: ParsedJob, plan: PlannedSettings) -> None:
    keys, layers, chunks = job.keys, list(plan["parallel.layers"]), plan["parallel.virtual_stages"]
    names = [name for name, own in _SCHEDULES.items() if own[0] == plan["parallel.schedule"]]
    keys.set(names[1] if chunks > 1 and names[1:] else names[0], f"{_PIPELINE}schedule")
    is_default = chunks <= 2 and layers == _assign_layers(plan.blocks, len(layers))
    is_even = not is_default and len({*layers}) == 1
    for name in _LESS_LAYERS:
        keys.set(0 if is_even else None, name)
    keys.set(layers[0] if is_even and chunks > 2 else None, f"{_PIPELINE}layers_per_stage")
    names_of_blocks = (f"layers.{number}" for number in range(plan.blocks))
    parts = [[next(names_of_blocks) for _ in range(count)] for count in layers]
    parts[0].insert(0, "tok_embeddings")
    parts[-1] += ["norm", "output"]
    keys.set(None if is_default or is_even else parts, _PARTS)


def _write_numerics(job: ParsedJob, plan: PlannedSettings) -> None:
    keys, precision = job.keys, plan.job.workload.precision
    is_old = keys.has("training.compile", "checkpoint.enable_checkpoint")
    if plan.changes("training.precision"):
        keys.set("bfloat16" if precision.name == "bf16-true" else None, "training.dtype")
        gathered = "float32" if precision.compute == "fp32" else None
        keys.set(gathered, "training.mixed_precision_param")
    if plan.changes("training.compile"):
        keys.set(plan["training.compile"], "training.compile" if is_old else "compile.enable")
        if plan["training.compile"] and keys.has("compile.components"):
            keys.set(["model", "loss"], "compile.components")
    if plan["training.matmul_dtype"] != plan.original.get("training.matmul_dtype"):
        others = [name for name in keys.strings("model.converters").value if name not in _FLOAT8]
        float8 = [_FLOAT8[1] if is_old else _FLOAT8[0]] if plan["training.matmul_dtype"] else []
        keys.set(others + float8, "model.converters")
    if plan.changes("optimizer."):
        keys.set("Adam" if plan["optimizer.name"] == "adam" else "AdamW", "optimizer.name")
        keys.set(plan["optimizer.implementation"], "optimizer.implementation")
        keys.set(plan["optimizer.clip_norm"], "training.max_norm")


def _write_options(job: ParsedJob, plan: PlannedSettings) -> None:
    keys = job.keys
    if plan.changes("sharding.options."):
        reshards = plan.option("reshard_after_forward")
        is_default = reshards is None or (not reshards and plan["parallel.pipeline"] > 1)
        policy = "default" if is_default else "always" if reshards else "never"
        keys.set(policy, "parallelism.fsdp_reshard_after_forward")
        keys.set(plan.option("offload_policy") == "cpu" or None, "training.enable_cpu_offload")
        keys.set(plan.option("loss_parallel") is False or None, "parallelism.disable_loss_parallel")
    if plan.changes("checkpoint.mode"):
        is_async = plan["checkpoint.mode"] == "async"
        keys.set("async" if is_async else "disabled", "checkpoint.async_mode")


def detect(job: ParsedJob) -> bool:
    """Return whether the job is a TOML file with torchtitan's keys."""
    own = ("model.flavor", "training.seq_len", "training.local_batch_size")
    return job.keys.document.syntax == "toml" and job.keys.has(*own)


TOOL = Tool(
    name="torchtitan",
    detect=detect,
    read=read,
    write=write,
    frameworks=("fsdp",),
    degrees=(*_AXES, "expert_tensor"),
    recomputations=("none", "selective", 0.25, 0.5, "full"),
    fine_tunes=False,
    blank=("train.toml", ""),
)
