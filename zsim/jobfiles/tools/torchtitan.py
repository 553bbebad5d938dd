"""torchtitan's TOML, as of 0.1 and 0.2."""

import math

from zsim.jobfiles.draft import Entry, first_on
from zsim.jobfiles.ranks import Size
from zsim.jobfiles.reading import Reading
from zsim.model.presets import PRESETS

FLAVORS = {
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
SCHEDULES = {
    "1F1B": ("1f1b", 1),
    "GPipe": ("gpipe", 1),
    "Interleaved1F1B": ("1f1b", 2),
    "InterleavedZeroBubble": ("zero-bubble", 2),
    "ZBVZeroBubble": ("zero-bubble-v", 2),
    "DualPipeV": ("dualpipe-v", 2),
    "LoopedBFS": ("1f1b", 2),
}
AXES = ("tensor", "context", "pipeline", "expert")
_DTYPES = {"bfloat16": "bf16", "float32": "fp32"}
FLOAT8 = ("quantize.linear.float8", "float8")
BATCH = ("training.local_batch_size", "training.batch_size")
SHARDS, COPIES = (f"parallelism.data_parallel_{kind}_degree" for kind in ("shard", "replicate"))
PIPELINE, PARTS = "parallelism.pipeline_parallel_", "parallelism.module_fqns_per_model_part"
LESS = (f"{PIPELINE}first_stage_less_layers", f"{PIPELINE}last_stage_less_layers")
MODE, OPTION = "activation_checkpoint.mode", "activation_checkpoint.selective_ac_option"
_UNMODELLED = {
    "optimizer.early_step_in_backward": "updates during backward",
    f"{PIPELINE}schedule_csv": "a schedule from a file",
    f"{PIPELINE}split_points": "split points (set parallel.layers)",
    "parallelism.enable_compiled_autograd": "compiled autograd",
    "fault_tolerance.enable": "fault-tolerant replicas",
}


def read(job: Reading) -> None:
    keys = job.keys
    keys.tool = "torchtitan"
    for axis in AXES:
        job.put(f"parallel.{axis}", keys.count(f"parallelism.{axis}_parallel_degree", default=1))
    shards, copies = keys.get(int, SHARDS, default=-1), keys.count(COPIES, default=1)
    others = copies.value * math.prod(job.degree(axis) for axis in AXES[:3])
    ranks = Entry(shards.value * others, f"derived from the degrees in {keys.home.name}")
    job.settle(_put_model(job), Size(ranks) if shards.value > 0 else None)
    job.draft.choose_framework("fsdp", "derived: torchtitan uses FSDP2")
    if copies.value > 1:
        group = max(1, job.data_ranks // copies.value) * job.degree("context")
        job.put("sharding.shard_group", copies.gives(group))
    _put_mesh(job)
    job.put_length(keys.count("training.seq_len", default=2048), "seq_len")
    _put_batch(job)
    _put_recompute(job)
    _put_numbers(job)
    _put_options(job)
    job.warn_of(_UNMODELLED)


def _put_model(job: Reading) -> str:
    name, flavor = job.keys.word("model.name", default="llama3"), job.keys.word("model.flavor")
    spelt = {(family, size.lower()): preset for (family, size), preset in FLAVORS.items()}
    preset = spelt.get((name.value.lower(), str(flavor.value).lower()))
    job.put("model.source", flavor.gives(preset if preset in PRESETS else None))
    return f"no preset is {name.value}'s {flavor.value or 'debugmodel'}"


def _put_mesh(job: Reading) -> None:
    keys = job.keys
    if job.degree("tensor") > 1:
        job.draft.put(
            "parallel.sequence", True, "derived: torchtitan's tensor plan splits the tokens"
        )
        job.put("parallel.tensor_overlap", keys.switch("parallelism.enable_async_tensor_parallel"))
        is_off = keys.switch("parallelism.disable_loss_parallel")
        job.put("sharding.options.loss_parallel", is_off.gives(not is_off.value))
    if job.degree("context") > 1:
        method = keys.choice(
            ("allgather", "alltoall"),
            "parallelism.context_parallel_rotate_method",
            default="allgather",
        )
        job.put(
            "parallel.context_exchange",
            method.gives("all-gather" if method.value == "allgather" else "ring"),
        )
    if job.has_experts:
        job.put(
            "parallel.expert_tensor",
            keys.count("parallelism.expert_tensor_parallel_degree", default=1),
        )
    if job.degree("pipeline") > 1:
        _put_pipeline(job)


def _put_pipeline(job: Reading) -> None:
    keys, ranks = job.keys, job.degree("pipeline")
    named = keys.choice(SCHEDULES, f"{PIPELINE}schedule", default="1F1B")
    if named.value == "LoopedBFS":
        job.draft.warnings.append("zsim does not model LoopedBFS: simulated as Interleaved1F1B.")
    schedule, chunks = SCHEDULES[named.value]
    first, last = (keys.get(int, name, default=1).value for name in LESS)
    layers, why = dealt(job.blocks, ranks * chunks, first, last), named
    if (parts := keys.get(list[list[str]], PARTS)).value:
        layers, why = (
            [sum(name.startswith("layers.") for name in part) for part in parts.value],
            parts,
        )
    elif (each := keys.count(f"{PIPELINE}layers_per_stage")).value:
        stages = math.ceil((job.blocks + first + last) / each.value)
        layers, why = dealt(job.blocks, stages, first, last), each
    job.put("parallel.schedule", named.gives(schedule))
    job.put("parallel.virtual_stages", why.gives(max(1, len(layers) // ranks)))
    job.draft.put("parallel.layers", layers, "derived, as torchtitan deals the blocks")


def dealt(blocks: int, stages: int, first: int = 1, last: int = 1) -> list[int]:
    """The ends count as `first` and `last` blocks, and the earliest stages take the remainder."""
    share, left = divmod(blocks + first + last, stages)
    layers = [share + 1] * left + [share] * (stages - left)
    layers[0] -= first
    layers[-1] -= last
    return layers


def _put_batch(job: Reading) -> None:
    keys = job.keys
    local = keys.count(*BATCH, default=8)
    total = keys.get(int, "training.global_batch_size", default=-1)
    if total.value < 0:
        total = local.gives(local.value * job.data_ranks)
    runs = job.accumulation_for(total, local.value, "training.global_batch_size").value
    batch = local
    if job.degree("pipeline") > 1:
        batch = keys.count(f"{PIPELINE}microbatch_size", default=1)
        if runs > 1:
            job.draft.notes.append(
                f"torchtitan fills and drains the pipeline {runs} times a step, and zsim once. "
                f"With local_batch_size = {local.value * runs} it would too, and idle less."
            )
    job.put("training.micro_batch", batch)
    job.put("training.accumulation", job.accumulation_for(total, batch.value, *BATCH))


def _put_recompute(job: Reading) -> None:
    keys = job.keys
    mode = keys.choice(("none", "full", "selective", "memory_budget"), MODE, default="selective")
    if mode.value == "memory_budget":
        job.draft.warnings.append("zsim does not model memory_budget: simulated as selective.")
        mode = mode.gives("selective")
    elif mode.value == "selective" and (option := keys.word(OPTION, default="2")).value != "op":
        every = keys.get(int, OPTION, default=2).value
        mode = option.gives(1 / every if every > 1 else "full")
    job.put("training.recompute", mode)


def _put_numbers(job: Reading) -> None:
    keys = job.keys
    stored = keys.choice(_DTYPES, "training.dtype", default="float32")
    gathered = keys.choice(_DTYPES, "training.mixed_precision_param", default="bfloat16")
    mixed = gathered.gives("bf16-master" if gathered.value == "bfloat16" else "fp32")
    job.put(
        "training.precision", stored.gives("bf16-true") if stored.value == "bfloat16" else mixed
    )
    reduced = keys.choice(_DTYPES, "training.mixed_precision_reduce", default="float32")
    job.put("sharding.options.reduce_dtype", reduced.gives(_DTYPES[reduced.value]))
    compiles = keys.switch("compile.enable")
    if "model" not in (parts := keys.words("compile.components", default=["model"])).value:
        compiles = parts.gives(False)
    job.put("training.compile", first_on(compiles, keys.switch("training.compile")))
    converters = keys.words("model.converters")
    if {*converters.value} & {*FLOAT8} or keys.is_on("float8.enable_float8_linear"):
        job.put("training.matmul_dtype", converters.gives("fp8"))
    if others := [name for name in converters.value if name not in FLOAT8]:
        job.draft.warnings.append(f"zsim does not model {', '.join(others)}: simulated without.")
    name = keys.choice(("AdamW", "Adam"), "optimizer.name", default="AdamW")
    job.put("optimizer.name", name.gives(name.value.lower()))
    job.put("optimizer.implementation", keys.word("optimizer.implementation", default="fused"))
    clip = keys.number("training.max_norm", default=1.0)
    job.put("optimizer.clip_norm", clip._replace(value=clip.value or None))


def _put_options(job: Reading) -> None:
    keys = job.keys
    job.draft.put("sharding.options.wrap", "blocks-and-ends", "derived: torchtitan wraps so")
    policies = {"default": None, "always": True, "never": False}
    policy = keys.choice(policies, "parallelism.fsdp_reshard_after_forward", default="default")
    job.put("sharding.options.reshard_after_forward", policy.gives(policies[policy.value]))
    if (offloads := keys.switch("training.enable_cpu_offload")).value:
        job.put("sharding.options.offload_policy", offloads.gives("cpu"))
    if (mode := keys.word("checkpoint.async_mode", default="disabled")).value.startswith("async"):
        job.put("checkpoint.mode", mode.gives("async"))
