"""This module reads and writes the TOML of torchtitan, up to 0.2.2."""

import math
from dataclasses import replace
from itertools import pairwise

from zsim.gaps import Overrides
from zsim.io.errors import ScenarioError
from zsim.jobfiles.draft import Entry
from zsim.jobfiles.keys import Keys
from zsim.jobfiles.launchers import LaunchSize, launch_size
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import OPTIONS, PlannedSettings
from zsim.jobfiles.table import key_table
from zsim.jobfiles.tools.tool import Request, Tool
from zsim.model.presets import PRESETS
from zsim.model.tensors import elements_of
from zsim.scenario.cluster import ALLOCATOR

_FAMILIES = ("llama3", "llama3_ft", "llama4", "qwen3", "deepseek_v3", "gpt_oss")
"""These language models train under torchtitan's own loop, with FSDP2."""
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
_BY_DOCUMENT = ("_flex", "_varlen")
"""These endings of a flavor change only its attention's mask."""
_BATCH, _TOTAL = "training.local_batch_size", "training.global_batch_size"
_SHARDS, _REPLICAS = (f"parallelism.data_parallel_{kind}_degree" for kind in ("shard", "replicate"))
_PIPELINE, _PARTS = "parallelism.pipeline_parallel_", "parallelism.module_fqns_per_model_part"
_LESS_LAYERS = (f"{_PIPELINE}first_stage_less_layers", f"{_PIPELINE}last_stage_less_layers")
_MODE, _AC_OPTION = "activation_checkpoint.mode", "activation_checkpoint.selective_ac_option"
_EXPERT_TENSOR = "parallelism.expert_tensor_parallel_degree"
_BACKEND = "parallelism.expert_parallel_comm_backend"
_ASYNC_TENSOR = "parallelism.enable_async_tensor_parallel"
_FP8 = "quantize.linear.float8."
_DDP_BUCKET_MIB = 100
_RELEASE = "This TOML is for torchtitan 0.2.2. From 0.3 on, torchtitan reads no TOML."


def detect(job: ParsedJob) -> bool:
    """Return whether the job has torchtitan's keys, or starts its launcher."""
    if job.keys.document.syntax == "toml":
        return job.keys.has("model.flavor", "training.seq_len", _BATCH)
    return job.keys.has("model.flavor") or _has_python_config(job)


def _has_python_config(job: ParsedJob) -> bool:
    is_own = "".join(job.program[:1]).endswith(("run_train.sh", "torchtitan.train"))
    return is_own and (job.keys.has("module") or "MODULE" in job.launcher.variables)


def read(job: ParsedJob) -> None:
    """Fill in the draft scenario from torchtitan's keys, or refuse what it would not start."""
    if _has_python_config(job):
        raise ScenarioError(
            "from 0.3 on torchtitan takes its settings from the config registry of MODULE, in "
            "Python, which is not read; give the TOML of 0.2, or write a scenario with `zsim init`"
        )
    keys, table = job.keys, key_table("torchtitan")
    keys.use(table)
    if keys.has("job.custom_config_module"):
        keys.use(replace(table, unknown_keys="own"))
    if keys.switch(seeds := "checkpoint.create_seed_checkpoint").value:
        raise job.refusal(seeds, "this job saves, and never trains")
    _put_ranks(job)
    if "".join(job.program[:1]).endswith(".sh") or not job.program:
        job.draft.put(ALLOCATOR, "expandable", "assumed, as torchtitan's run_train.sh sets it")
    _put_sharding(job)
    _put_numerics(job)
    _put_mesh(job)
    _put_length(job)
    _put_batch(job)
    _put_recompute(job)
    _put_converters(job)
    _put_saving(job)
    job.draft.put("checkpoint.mode", "sharded", "derived: torchtitan's ranks each save a part")
    _put_validation(job)


def _is_old(keys: Keys) -> bool:
    """Return whether the file has a key that only 0.1, or an earlier release, knows."""
    retired = key_table("torchtitan").retired
    return any("0.1" in retired.get(name, "") for name in keys.statements)


def _put_ranks(job: ParsedJob) -> None:
    keys, is_given = job.keys, job.draft.get("cluster.ranks") is not None
    for axis in _AXES[:3]:
        job.put(f"parallel.{axis}", keys.count(f"parallelism.{axis}_parallel_degree"))
    shards, replicas = keys.get(int, _SHARDS).value, keys.count(_REPLICAS).value
    if shards < 1 and shards != -1:
        raise job.refusal(_SHARDS, "must be at least 1, or -1 for the ranks that are left")
    others = replicas * math.prod(job.degree(axis) for axis in _AXES[:3])
    product = Entry(shards * others, f"derived from the degrees in {keys.document.name}")
    job.put_cluster(_put_model(job), LaunchSize(product) if shards > 0 else None)
    ranks = job.draft.get("cluster.ranks")
    if job.data_ranks % replicas:
        message = f"does not divide the {job.data_ranks} data-parallel ranks; --ranks sets them"
        raise job.refusal(_REPLICAS, message)
    is_launched = not is_given and launch_size(job.launcher, job.accelerate).nodes.is_stated
    if is_launched and shards > 0 and product.value != ranks:
        message = f"the degrees multiply to {product.value}, but {ranks} ranks are launched"
        raise job.refusal(_SHARDS, f"{message}, so torchtitan stops; -1 takes those left")


def _put_model(job: ParsedJob) -> str:
    name, flavor = job.keys.string("model.name"), job.keys.string("model.flavor")
    family, size = name.value.lower(), flavor.value.lower()
    if family not in _FAMILIES:
        reason = f"{name.value} brings its own model or loop, and is simulated as a language model"
        job.gap("model.name", reason, "either")
    if size.endswith(_BY_DOCUMENT):
        reason = "attention stays within each document, whose length is not known"
        job.gap("model.flavor", reason, "same", settled_by=["training.document_length"])
        size = size.rpartition("_")[0]
    presets = {(own, each.lower()): preset for (own, each), preset in _FLAVORS.items()}
    preset = presets.get((family.removesuffix("_ft"), size))
    job.put("model.source", flavor.derive(preset if preset in PRESETS else None))
    return f"no preset is {name.value}'s {flavor.value}"


def _sharding_ranks(job: ParsedJob) -> int:
    """Return the ranks that FSDP2 shards over. torchtitan applies it only to several."""
    replicas: int = job.keys.count(_REPLICAS).value
    return job.data_ranks // replicas * job.degree("context")


def _is_split(job: ParsedJob) -> bool:
    return job.degree("tensor") * job.degree("pipeline") > 1


def _put_sharding(job: ParsedJob) -> None:
    keys, replicas = job.keys, job.keys.count(_REPLICAS)
    if _sharding_ranks(job) == 1 and not _is_split(job):
        origin = "derived: torchtitan replicates a model that it does not shard"
        job.draft.choose_framework("ddp", origin)
        job.draft.put(f"{OPTIONS}bucket_cap_mb", _DDP_BUCKET_MIB, origin)
        job.draft.put(f"{OPTIONS}no_sync", False, origin)
        return
    job.draft.choose_framework("fsdp", "derived: torchtitan uses FSDP2")
    job.draft.put(f"{OPTIONS}wrap", "blocks-and-ends", "derived: how torchtitan wraps a model")
    reduced = keys.choice(_DTYPES, "training.mixed_precision_reduce")
    job.put(f"{OPTIONS}reduce_dtype", reduced.derive(_DTYPES[reduced.value]))
    stops = keys.switch("activation_checkpoint.early_stop", default=_is_old(keys))
    job.put(f"{OPTIONS}early_stop", stops)
    if _sharding_ranks(job) == 1:
        if replicas.value > 1:
            message = "torchtitan replicates a split model only if it also shards it"
            raise job.refusal(_REPLICAS, f"{message}; raise data_parallel_shard_degree")
        job.draft.put(f"{OPTIONS}wrap_one_rank", False, "derived: there is nothing to shard over")
        return
    if replicas.value > 1:
        job.put("sharding.shard_group", replicas.derive(_sharding_ranks(job)))
    policies = {"default": None, "always": True, "never": False}
    policy = keys.choice(policies, "parallelism.fsdp_reshard_after_forward")
    job.put(f"{OPTIONS}reshard_after_forward", policy.derive(policies[policy.value]))
    job.put_if(keys.switch("training.enable_cpu_offload"), f"{OPTIONS}offload_policy", "cpu")


def _put_numerics(job: ParsedJob) -> None:
    keys = job.keys
    job.put("training.precision", _precision(job))
    norm = keys.string("model.norm_type", default="rmsnorm" if _is_old(keys) else "native")
    if norm.value != "rmsnorm":  # In older releases that is a chain of kernels.
        origin = "derived: torchtitan's norms are one kernel, and the rest is eager"
        job.draft.put("training.kernels", "fused", origin)
        job.draft.put("training.eager_kernels", ["rotary", "activation"], origin)
    _put_compile(job)
    name = keys.choice(("AdamW", "Adam"), "optimizer.name")
    job.put("optimizer.name", name.derive(name.value.lower()))
    if keys.has("optimizer.fused"):
        fused = keys.switch("optimizer.fused")
        job.put("optimizer.implementation", fused.derive("fused" if fused.value else "foreach"))
    forms = ("for-loop", "foreach", "fused")
    job.put("optimizer.implementation", keys.choice(forms, "optimizer.implementation"))
    clip = keys.number("training.max_norm")
    job.put_nonempty("optimizer.clip_norm", clip)


def _precision(job: ParsedJob) -> Entry:
    stored = job.keys.choice(_DTYPES, "training.dtype")
    computed = job.keys.choice(_DTYPES, "training.mixed_precision_param")
    if stored.value == "bfloat16":
        return stored.derive("bf16-true")
    if computed.value == "float32":
        return computed.derive("fp32")
    if _sharding_ranks(job) > 1:
        return computed.derive("bf16-master")
    if not _is_split(job):
        return computed.derive("bf16-autocast")
    job.warn(
        "torchtitan turns mixed precision off for a split model without FSDP, so this job runs in "
        'fp32. Shard over two ranks or more, or set training.dtype = "bfloat16".'
    )
    return Entry("fp32", "derived: a split model without FSDP has no mixed precision")


def _put_compile(job: ParsedJob) -> None:
    keys = job.keys
    enabled, parts = keys.switch("compile.enable"), keys.strings("compile.components")
    backend = keys.string("compile.backend")
    if not enabled.value or backend.value in ("eager", "aot_eager"):
        job.put("training.compile", backend.derive(False) if enabled.value else enabled)
        return
    if backend.value != "inductor":
        job.gap("compile.backend", "its kernels are taken to be Inductor's", "either")
    model, loss = ("model" in parts.value), ("loss" in parts.value)
    job.put("training.compile", enabled if model else parts.derive(False))
    if loss != model:
        job.put("training.compile_loss", parts.derive(loss))


def _put_converters(job: ParsedJob) -> None:
    keys = job.keys
    converters = keys.strings("model.converters")
    switch = keys.switch("float8.enable_float8_linear")
    if others := [name for name in converters.value if name not in _FLOAT8]:
        job.gap("model.converters", f"{', '.join(others)} is not modelled", "either")
    if len(others) == len(converters.value) and not switch.value:
        return
    job.put("training.matmul_dtype", (switch if switch.value else converters).derive("fp8"))
    if keys.switch(name := f"{_FP8}enable_fsdp_float8_all_gather").value:
        reason = "weights are gathered in fp8, and zsim gathers them in 16 bits"
        weights = elements_of(job.model.tensors) // (job.degree("tensor") * job.degree("pipeline"))
        job.gap(keys.find(name) or name, reason, "less", at_most=2 * weights)
    left_out = {*keys.strings(f"{_FP8}filter_fqns").value} - {"output", "router.gate"}
    is_rowwise = keys.string(f"{_FP8}recipe_name").value not in (None, "tensorwise")
    for name, departs in (
        ("filter_fqns", left_out),
        ("recipe_name", is_rowwise),
        ("emulate", keys.is_on(f"{_FP8}emulate")),
    ):
        if departs and (stated := keys.find(_FP8 + name)):
            job.gap(stated, "the blocks' products are all timed in fp8 with one scale", "same")


def _put_mesh(job: ParsedJob) -> None:
    keys = job.keys
    if job.degree("tensor") > 1:
        job.draft.put("parallel.sequence", True, "derived: torchtitan's tensor plan has it")
        job.put("parallel.tensor_overlap", overlaps := keys.switch(_ASYNC_TENSOR))
        if overlaps.value and not job.draft.get("training.compile"):
            raise job.refusal(_ASYNC_TENSOR, "torchtitan needs a compiled model for this")
        is_off = keys.switch("parallelism.disable_loss_parallel")
        is_on = not is_off.value and keys.switch("training.enable_loss_parallel").value
        job.put(f"{OPTIONS}loss_parallel", is_off.derive(is_on))
    if job.degree("context") > 1:
        method = keys.choice(_EXCHANGES, _ROTATE_METHOD)
        job.put("parallel.context_exchange", method.derive(_EXCHANGES[method.value]))
    if job.has_experts:
        _put_experts(job)
    job.draft.put("parallel.expert", 1, "derived: the model has no experts")
    if job.degree("pipeline") > 1:
        _put_pipeline(job)


def _put_experts(job: ParsedJob) -> None:
    keys, tensor = job.keys, job.degree("tensor")
    job.put("parallel.expert", degree := keys.count("parallelism.expert_parallel_degree"))
    if degree.value == 1:
        job.draft.put("parallel.expert_tensor", tensor, "derived: the tensor degree cuts them too")
        return
    job.put("parallel.expert_tensor", cut := keys.count(_EXPERT_TENSOR))
    if cut.value not in (1, tensor):
        raise job.refusal(_EXPERT_TENSOR, "torchtitan takes only 1, or the tensor degree")
    backend = keys.choice(("standard", "deepep"), _BACKEND)
    job.put_if(backend.derive(backend.value == "deepep"), f"{OPTIONS}deepep", True)


def _put_pipeline(job: ParsedJob) -> None:
    keys, ranks = job.keys, job.degree("pipeline")
    named = keys.choice(_SCHEDULES, f"{_PIPELINE}schedule")
    if named.value == "LoopedBFS":
        reason = "LoopedBFS runs every forward first, and is simulated as Interleaved1F1B"
        job.gap(f"{_PIPELINE}schedule", reason, "more")
    schedule, usual = _SCHEDULES[named.value]
    first, last = (keys.get(int, name).value for name in _LESS_LAYERS)
    layers, decided_by = _assign_layers(job.blocks, ranks * usual, first, last), named.derive(0)
    name = f"{_PIPELINE}schedule"
    if (parts := keys.get(list[list[str]], _PARTS)).value:
        layers = [sum(each.startswith("layers.") for each in part) for part in parts.value]
        decided_by, name = parts, _PARTS
    elif (points := keys.strings(f"{_PIPELINE}split_points")).value:
        decided_by, name = points, f"{_PIPELINE}split_points"
        starts = [point.removeprefix("layers.") for point in points.value]
        if not all(start.isdecimal() and len(start) < 10 for start in starts):
            raise job.refusal(name, "expected the names of blocks, such as layers.4")
        layers = [end - start for start, end in pairwise([0, *map(int, starts), job.blocks])]
    elif (each := keys.count(f"{_PIPELINE}layers_per_stage")).value:
        stages = math.ceil((job.blocks + first + last) / each.value)
        layers = _assign_layers(job.blocks, stages, first, last)
        decided_by, name = each, f"{_PIPELINE}layers_per_stage"
    chunks, left = divmod(len(layers), ranks)
    if left or (chunks > 1) != (usual > 1):
        needed = "two or more" if usual > 1 else "one"
        message = f"this makes {len(layers)} stages, and {named.value} needs {needed} on each"
        raise job.refusal(name, f"{message} of the {ranks} pipeline ranks alike")
    job.put("parallel.schedule", named.derive(schedule))
    job.put("parallel.virtual_stages", decided_by.derive(chunks))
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


def _put_length(job: ParsedJob) -> None:
    length = job.keys.count("training.seq_len")
    if length.value % (divisor := 2 * job.degree("tensor") * job.degree("context")):
        message = f"torchtitan needs a multiple of {divisor}, which is 2 x tensor x context"
        raise job.refusal("training.seq_len", message)
    job.put_length(length, "training.seq_len", job.streams("torchtitan joins documents"))


def _put_batch(job: ParsedJob) -> None:
    keys = job.keys
    batch = local = keys.count(_BATCH)
    if (total := keys.get(int, _TOTAL)).value == 0:
        raise job.refusal(_TOTAL, "must be at least 1, or -1 for one batch on each rank")
    if total.value < 0:
        total = local.derive(local.value * job.data_ranks)
    runs = job.accumulation_for(total, local.value, _TOTAL).value
    if job.degree("pipeline") > 1:
        batch = keys.count(name := f"{_PIPELINE}microbatch_size")
        if (count := keys.count("experimental.pipeline_parallel_microbatches")).value:
            batch = count.derive(max(1, local.value // count.value))
        if local.value % batch.value:
            raise job.refusal(name, f"does not divide the local batch of {local.value}")
        if runs > 1:
            job.put(f"{OPTIONS}n_microbatches", local.derive(local.value // batch.value))
            reason = f"torchtitan fills and drains the pipeline {runs} times a step, and zsim once"
            settle = f"With local_batch_size = {local.value * runs} it would too, and idle less."
            job.gap(_TOTAL, reason, "same", settle=settle)
    job.put("training.micro_batch", batch)
    job.put("training.accumulation", job.accumulation_for(total, batch.value, _BATCH))


def _put_recompute(job: ParsedJob) -> None:
    keys = job.keys
    mode = keys.choice(("none", "full", "selective", "memory_budget"), _MODE)
    if mode.value == "memory_budget":
        if not job.draft.get("training.compile"):
            raise job.refusal(_MODE, "torchtitan needs a compiled model for memory_budget")
        budget = keys.number("activation_checkpoint.memory_budget").value
        mode = mode.derive(round(max(0.0, 1 - budget), 6))
        job.gap(
            _MODE,
            "under memory_budget the compiler chooses what to keep, which is simulated as that "
            "share of the blocks",
            "either",
            settled_by=["training.recompute"],
            extremes=[{"training.recompute": each} for each in ("none", "full")],
        )
    elif mode.value == "selective" and (option := keys.string(_AC_OPTION)).value != "op":
        if not option.value.isdecimal():
            raise job.refusal(_AC_OPTION, 'expected "op", or n for every nth block')
        every = keys.get(int, _AC_OPTION, default=int(option.value[:9])).value
        mode = option.derive(1 / every if every > 1 else "full")
    job.put("training.recompute", mode)


def _put_saving(job: ParsedJob) -> None:
    keys = job.keys
    if not keys.switch("checkpoint.enable").value:
        return
    weights_only = keys.switch("checkpoint.initial_load_model_only")
    if keys.has("checkpoint.initial_load_path") and not weights_only.value:
        job.put("checkpoint.resume", weights_only.derive("in-place"))
    if keys.switch("checkpoint.load_only").value:
        return
    if keys.is_known("checkpoint.interval"):
        interval = keys.count("checkpoint.interval")
        unit = "s" if keys.string("checkpoint.interval_type").value == "seconds" else "steps"
        job.put("checkpoint.interval", interval.derive(f"{interval.value} {unit}"))
    mode = keys.choice(("disabled", "async", "async_with_pinned_mem"), "checkpoint.async_mode")
    if mode.value != "disabled":
        job.put("checkpoint.mode", mode.derive("async"))
        job.put_if(mode.derive(mode.value != "async"), "checkpoint.staging", "pinned")


def _put_validation(job: ParsedJob) -> None:
    """zsim evaluates at the training's length, so the batch becomes one of as many tokens."""
    keys = job.keys
    if not keys.switch("validation.enable").value:
        return
    batch, length = keys.count("validation.local_batch_size"), keys.count("validation.seq_len")
    sequences = math.ceil(batch.value * length.value / job.draft.get("training.sequence_length"))
    if job.degree("pipeline") > 1:  # It goes through the training's schedule.
        job.put("evaluation.micro_batch", batch.derive(job.draft.get("training.micro_batch")))
    job.put("evaluation.micro_batch", batch.derive(sequences))
    if (steps := keys.get(int, "validation.steps")).value > 0:
        job.put("evaluation.samples", steps.derive(steps.value * sequences * job.data_ranks))


def write(job: ParsedJob, plan: PlannedSettings) -> None:
    """Set the keys that the plan changes."""
    keys = job.keys
    keys.use(key_table("torchtitan"))
    if not _is_old(keys):
        job.launch_notes.append(_RELEASE)
    if not plan.original:
        names = {PRESETS[preset].hub: name for name, preset in _FLAVORS.items()}
        hub_name = plan.model_name.replace("Meta-Llama-3", "Llama-3.1")
        name, flavor = names.get(hub_name, ("YOUR_MODEL", "YOUR_MODEL"))
        keys.set(name, "model.name")
        keys.set(flavor, "model.flavor")
    if plan.changes("training.sequence_length"):
        keys.set(plan["training.sequence_length"], "training.seq_len")
    batches = ("training.micro_batch", "training.accumulation", f"{OPTIONS}n_microbatches")
    if plan.changes(*batches, "parallel.", "cluster.ranks"):
        batch, is_piped = plan["training.micro_batch"], plan["parallel.pipeline"] > 1
        in_step = plan["training.accumulation"]
        in_schedule = math.gcd(plan.option("n_microbatches") or in_step, in_step)
        keys.set(batch * in_schedule if is_piped else batch, _BATCH)
        keys.set(plan.job.global_batch, _TOTAL)
        keys.set(None, "experimental.pipeline_parallel_microbatches")
        keys.set(batch if is_piped else None, f"{_PIPELINE}microbatch_size")
    if plan.changes("parallel.", "cluster.ranks", "sharding.shard_group", "sharding.framework"):
        _write_mesh(job, plan)
    if plan.changes("parallel.tensor", "training.compile"):
        overlaps = plan["parallel.tensor_overlap"] and plan["training.compile"]
        keys.set(overlaps or None, _ASYNC_TENSOR)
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
    shards = 1 if plan["sharding.framework"] != "fsdp" else shards
    keys.set(shards, _SHARDS)
    keys.set(plan.data_ranks // shards, _REPLICAS)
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
    keys.set(None, f"{_PIPELINE}split_points")


def _write_numerics(job: ParsedJob, plan: PlannedSettings) -> None:
    keys, precision = job.keys, plan.job.workload.precision
    is_old = _is_old(keys)
    if plan.changes("training.precision"):
        keys.set("bfloat16" if precision.name == "bf16-true" else None, "training.dtype")
        gathered = "float32" if precision.compute == "fp32" else None
        keys.set(gathered, "training.mixed_precision_param")
    if plan.changes("training.compile"):
        workload = plan.job.workload
        parts = ["model"] * workload.compile + ["loss"] * workload.compile_loss
        if is_old:
            keys.set(workload.compile, "training.compile")
        else:
            keys.set(bool(parts), "compile.enable")
            if len(parts) == 1 or (parts and keys.has("compile.components")):
                keys.set(parts, "compile.components")
    if plan["training.matmul_dtype"] != plan.original.get("training.matmul_dtype"):
        others = [name for name in keys.strings("model.converters").value if name not in _FLOAT8]
        float8 = [_FLOAT8[1] if is_old else _FLOAT8[0]] if plan["training.matmul_dtype"] else []
        keys.set(others + float8, "model.converters")
    if plan.changes("optimizer."):
        keys.set("Adam" if plan["optimizer.name"] == "adam" else "AdamW", "optimizer.name")
        if keys.has("optimizer.fused"):
            keys.set(plan["optimizer.implementation"] == "fused", "optimizer.fused")
        else:
            keys.set(plan["optimizer.implementation"], "optimizer.implementation")
        keys.set(plan["optimizer.clip_norm"], "training.max_norm")


def _write_options(job: ParsedJob, plan: PlannedSettings) -> None:
    keys = job.keys
    if plan.changes(OPTIONS):
        reshards = plan.option("reshard_after_forward")
        is_default = reshards is None or (not reshards and plan["parallel.pipeline"] > 1)
        policy = "default" if is_default else "always" if reshards else "never"
        keys.set(policy, "parallelism.fsdp_reshard_after_forward")
        keys.set(plan.option("offload_policy") == "cpu" or None, "training.enable_cpu_offload")
        keys.set(plan.option("loss_parallel") is False or None, "parallelism.disable_loss_parallel")
        if not _is_old(keys):
            keys.set(plan.option("early_stop") or None, "activation_checkpoint.early_stop")
            keys.set("deepep" if plan.option("deepep") else None, _BACKEND)
    if plan.changes("checkpoint.mode"):
        if is_async := plan["checkpoint.mode"] == "async":
            keys.set(True, "checkpoint.enable_checkpoint" if _is_old(keys) else "checkpoint.enable")
        keys.set("async" if is_async else "disabled", "checkpoint.async_mode")


def _imposed(request: Request) -> Overrides | None:
    decided: Overrides = {}
    if request.framework == "ddp":
        decided[f"{OPTIONS}gradient_as_bucket_view"] = decided[f"{OPTIONS}no_sync"] = False
        decided[f"{OPTIONS}bucket_cap_mb"] = _DDP_BUCKET_MIB
    elif request.data_ranks == 1 and not request.dims.enabled:
        return None  # With nothing to shard over, it runs as DDP does.
    elif request.data_ranks == 1:
        precision = request.job.workload.precision
        if precision.name not in ("fp32", "bf16-true"):
            return None  # Only FSDP brings mixed precision to a split model.
        decided[f"{OPTIONS}wrap_one_rank"] = False
    if request.framework == "fsdp":
        decided[f"{OPTIONS}reduce_dtype"] = "fp32"
    if not request.edits_own_file:
        decided |= {"training.attention": None, "training.kernels": "fused"}
        decided["training.eager_kernels"] = ("rotary", "activation")
    return decided


TOOL = Tool(
    name="torchtitan",
    detect=detect,
    read=read,
    write=write,
    frameworks=("fsdp", "ddp"),
    degrees=(*_AXES, "expert_tensor"),
    recomputations=("none", "selective", 0.25, 0.5, "full"),
    optimizers=("adamw", "adam"),
    has_fp8=True,
    imposes=_imposed,
    consolidates=False,
    fine_tunes=False,
    blank=("train.toml", f"# {_RELEASE}\n"),
)
