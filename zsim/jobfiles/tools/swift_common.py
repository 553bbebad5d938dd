"""This module reads what ms-swift's commands `swift` and `megatron` spell alike."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate

from zsim.jobfiles.draft import Entry
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
from zsim.jobfiles.table import Key, key_table
from zsim.jobfiles.tools import adapters, generation, multimodal
from zsim.model.tensors import Tensor, globs_for

_BY_PATH = re.compile(r"(?:^|/)(?:swift[./])?cli[./](_megatron[./])?(sft|pt|rlhf)(?:\.py)?$")
_OWN_KEYS = ("tuner_type", "train_type", "rlhf_type", "train.tuner_type", "use_hf", "attn_impl")
_MEGATRON_KEYS = (
    "micro_batch_size",
    "global_batch_size",
    "tensor_model_parallel_size",
    "train.gpus",
)
_PAIRED = ("dpo", "orpo", "simpo", "cpo", "rm")
_TRUNCATIONS = ("delete", "left", "right", "split", "raise")
_PLAIN_CALLBACKS = {"early_stop", "perf_log", "graceful_exit", "deepspeed_elastic"}
_FREEZES = {"tower": "freeze_vit", "projector": "freeze_aligner", "language": "freeze_llm"}
_OFFLOADS = {"parameters": "offload_model", "optimizer": "offload_optimizer"}
_FREEZING = ("freeze_parameters", "freeze_parameters_regex", "freeze_parameters_ratio")


def command_of(job: ParsedJob) -> tuple[str, str] | None:
    """Return the command and subcommand, such as `swift sft`, or None for another tool's job.

    A file of arguments names neither, so its keys decide.
    """
    keys = job.keys
    if job.program[:1] in (["swift"], ["megatron"]):
        return job.program[0], job.program[-1]
    if not keys.has("model") or keys.with_prefix("model.") or keys.has("model_name_or_path"):
        return None
    if by_path := job.program and _BY_PATH.search(job.program[0]):
        return "megatron" if by_path[1] else "swift", by_path[2]
    if keys.has(*_OWN_KEYS) or (not job.program and keys.has("dataset", "cached_dataset")):
        command = "megatron" if keys.has(*_MEGATRON_KEYS) else "swift"
        return command, "rlhf" if keys.has("rlhf_type") else "sft"
    return None


def subcommand(job: ParsedJob) -> str:
    """Return `sft`, `pt` or `rlhf`."""
    return (command_of(job) or ("", "sft"))[1]


def use_table(job: ParsedJob, name: str) -> None:
    """Take aliases and defaults from a command's table, and the variables of a file's `ENV`."""
    keys, table = job.keys, key_table(name)
    keys.use(table)
    if keys.switch("ignore_args_error").value:
        keys.use(replace(table, unknown_keys="ignored"))
    if (stated := keys.find("ENV")) and isinstance(stated.value, Mapping):
        own = {str(name): [str(value)] for name, value in stated.value.items()}
        job.launcher.variables = own | job.launcher.variables
    job.put("checkpoint.timeout", keys.count("ddp_timeout"))
    callbacks = keys.strings("callbacks")
    if others := [name for name in callbacks.value if name not in _PLAIN_CALLBACKS]:
        job.gap("callbacks", f"what {', '.join(others)} does is not modelled", "either")


def put_length(job: ParsedJob) -> None:
    """Put the longest sample and the batching, once the parallel degrees are put."""
    keys = job.keys
    packs, flattens = keys.switch("packing"), keys.switch("padding_free")
    length = keys.count("max_length")
    excess = keys.choice(_TRUNCATIONS, "truncation_strategy", default="delete")
    job.put_if(excess.derive(excess.value == "delete"), "data.drop_long", True)
    if not packs.value:
        batching = flattens.derive("padding-free" if flattens.value else "pad")
        job.put_length(length, "--max_length", batching)
        return
    if keys.has("packing_length"):
        length = keys.count("packing_length")
    elif not length.value and job.model.architecture:
        length = Entry(
            job.model.architecture.max_positions, "derived: packs fill the model's context"
        )
    job.put_length(length, "--max_length", packs.derive("pack"))


def put_rollout(job: ParsedJob, unit: int, steps: int) -> None:
    """Put the RL step, if vLLM generates. `generation.put_rollout` says what the counts mean."""
    keys = job.keys
    if not job.has_engine:
        return
    generation.put_rollout(job, generation.SWIFT, unit, steps)
    if job.draft.get("rl.engine.server"):
        job.put_if(keys.switch("async_generate"), "rl.engine.asynchronous", True)
    else:
        generation.put_offload(job, _OFFLOADS)
        job.draft.put("rl.offload_for", "generation", "derived: ms-swift offloads only for that")
    if job.draft.get("model.lora.rank"):
        job.put_if(keys.switch("vllm_enable_lora"), "rl.sync.gather", "adapters")
    if job.draft.get("sharding.framework") != "megatron":
        job.draft.put("rl.sync.gather", "model", "derived: how ms-swift gathers the weights")
        job.put("rl.sync.parts", keys.count("move_model_batches"))
    if keys.table and keys.has("reward_funcs", "gym_env", "multi_turn_scheduler"):
        plugins = Key(name="external_plugins", role="harmless")  # They define what those name.
        keys.use(replace(keys.table, keys={**keys.table.keys, plugins.name: plugins}))
    if keys.is_on(name := "multi_turn_scheduler"):
        memory = "same" if keys.has("vllm_max_model_len") else "more"
        job.gap(name, "further turns are not modelled, and vllm_max_model_len bounds them", memory)
    if keys.is_on(name := "dynamic_sample"):
        job.gap(name, "this repeats the generation, and zsim generates once", "same")


def write_samples(job: ParsedJob, plan: PlannedSettings) -> None:
    """Set the RL step's keys, or else the longest sample and a stated length of a pack."""
    keys = job.keys
    if job.has_engine and plan["rl.prompts"]:
        generation.write_rollout(job, plan, generation.SWIFT)
        if not plan["rl.engine.ranks"]:
            generation.write_offload(job, plan, _OFFLOADS)
        names = {"rl.sync.parts": "move_model_batches", "rl.prompt_lengths.max": "max_length"}
        generation.write_changed(job, plan, names)
    elif plan.changes("training.sequence_length"):
        for name in ("max_length", *filter(keys.has, ["packing_length"])):
            keys.set(plan["training.sequence_length"], name)


def write_devices(job: ParsedJob, plan: PlannedSettings) -> None:
    """Show each node as many GPUs as it has processes, since a process takes all that it sees."""
    variables = job.variables
    per_node = plan["cluster.ranks_per_node"]
    if plan.changes("cluster.ranks_per_node") and variables.has("CUDA_VISIBLE_DEVICES"):
        variables.set(",".join(map(str, range(per_node))), "CUDA_VISIBLE_DEVICES")
    if per_node > 1 and not (job.launcher.keys.statements or variables.has("NPROC_PER_NODE")):
        job.launch_notes.append(f"Export NPROC_PER_NODE={per_node}, or one process takes all GPUs.")


def evaluates(job: ParsedJob) -> bool:
    """Return whether the job has a validation set."""
    return any(map(job.keys.is_on, ("val_dataset", "cached_val_dataset", "split_dataset_ratio")))


def stated_targets(job: ParsedJob) -> Entry:
    """Return the modules that get adapters."""
    pattern = job.keys.string("target_regex")
    return pattern.derive([pattern.value]) if pattern.value else job.keys.strings("target_modules")


def put_tuner(job: ParsedJob, targets: Entry, saved: Entry) -> None:
    """Put the adapters on these modules or else the frozen weights, the head and the method."""
    keys = job.keys
    tuner = keys.string("tuner_type")
    if tuner.value == "full":
        _put_frozen(job)
    else:
        adapters.put_lora(job, keys.count("lora_rank"), targets, saved, default_dropout=0.05)
        if "all-linear" in stated_targets(job).value:  # Any other target is matched everywhere.
            multimodal.limit_adapters(job, partial(_may_train, job))
        job.put("model.lora.dtype", keys.string("lora_dtype"))
    if tuner.value not in ("full", "lora"):
        job.gap(tuner.key, f"{tuner.value} is not modelled, so LoRA is simulated", "either")
    if tuner.value != "full":
        adapters.doubt_saved(job, "adapters", "lora_rank")
    _put_task(job)
    if patching := job.model.patching:
        multimodal.put_images(job, _most_pixels(job, (patching.patch * patching.merge) ** 2))


def _may_train(job: ParsedJob, name: str) -> bool:
    """Return whether a tensor or module lies outside a vision-language model's frozen parts."""
    return not (job.model.patching and job.keys.switch(_FREEZES[job.model.part_of(name)]).value)


def _most_pixels(job: ParsedJob, token_pixels: int) -> Entry:
    """Return the limit on one image, which a variable may give in pixels or in tokens."""
    variables = job.variables
    tokens = variables.count("IMAGE_MAX_TOKEN_NUM", default=None)
    in_tokens = tokens.derive(tokens.value and tokens.value * token_pixels)
    limits = job.keys.count("max_pixels"), variables.count("MAX_PIXELS", default=None), in_tokens
    return min(limits, key=lambda limit: limit.value or math.inf)


def doubt_tower_recomputation(job: ParsedJob, by_default: bool) -> None:
    """Make a gap if the tower is recomputed otherwise than the language model."""
    name = "vit_gradient_checkpointing"
    recomputes = job.keys.switch(name, default=by_default).value
    is_alike = recomputes == (job.draft.get("training.recompute") == "full")
    if job.model.patching and not is_alike and not job.keys.switch(_FREEZES["tower"]).value:
        reason = "the tower is simulated with the language model's recomputation"
        job.gap(name, reason, "less" if recomputes else "more")


def _put_task(job: ParsedJob) -> None:
    keys = job.keys
    if subcommand(job) == "rlhf":
        method = keys.string("rlhf_type")
        has_reference = method.value in ("dpo", "kto") and not keys.is_on("reference_free")
        has_reference |= method.value == "grpo" and (keys.is_on("beta") or not keys.has("beta"))
        generation.find_engine(job, method.value, generation.SWIFT)
        adapters.put_method(job, method, method.value in _PAIRED, has_reference)
        if method.value == "rm":
            adapters.put_head(job, method.derive(1))
    task, labels = keys.string("task_type"), keys.count("num_labels")
    if task.value == "seq_cls" or (labels.value and not task.value):
        adapters.put_head(job, labels if labels.value else task.derive(1))
    elif task.value not in (None, "causal_lm"):
        if task.value != "generative_reranker":
            adapters.put_head(job, task.derive(1))
        reason = "each sample is several sequences, and the data decide how many"
        job.gap(task.key, reason, "more", settled_by=["training.micro_batch"])


def _put_frozen(job: ParsedJob) -> None:
    """Freeze a leading share of the weights and those that are named, and then thaw others."""
    keys, tensors = job.keys, job.model.tensors
    first = next(filter(keys.is_on, _FREEZING), _FREEZES["tower"] if job.model.patching else None)
    if not first:
        return
    ends = list(accumulate(tensor.elements for tensor in tensors))
    share = keys.number("freeze_parameters_ratio").value * ends[-1]
    frozen = {tensor for tensor, end in zip(tensors, ends, strict=True) if end <= share}
    frozen |= {tensor for tensor in tensors if not _may_train(job, tensor.name)}
    frozen = (frozen | _named(job, "freeze_parameters")) - _named(job, "trainable_parameters")
    if 0 < len(frozen) < len(tensors):
        globs = globs_for((tensor for tensor in tensors if tensor in frozen), tensors)
        job.put("model.frozen", keys.get(object, first).derive(globs))


def _named(job: ParsedJob, name: str) -> set[Tensor]:
    """Return the tensors that a key's prefixes or its regular expression match."""
    patterns = [f"^{re.escape(prefix)}" for prefix in job.keys.strings(name).value]
    patterns += filter(None, [job.keys.string(f"{name}_regex").value])
    found: set[Tensor] = set()
    for pattern in patterns:
        try:
            hits = {tensor for tensor in job.model.tensors if re.search(pattern, tensor.name)}
        except re.error:
            continue  # ms-swift passes over it too.
        if not hits:
            memory = "less" if name in _FREEZING else "more"
            reason = f"no tensor of zsim's model matches {pattern}"
            job.gap(name, reason, memory, settled_by=["model.frozen"])
        found |= hits
    return found
