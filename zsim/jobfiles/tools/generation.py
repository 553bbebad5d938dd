"""This module fills the `rl` section, for GRPO under TRL, axolotl and ms-swift, and for verl."""

from collections.abc import Mapping
from typing import NamedTuple

from zsim.io.schema import Fraction
from zsim.io.units import GIB, MIB
from zsim.jobfiles.draft import Entry
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
from zsim.model.tensors import elements_of

_METHODS = ("grpo", "gdpo", "gmpo", "rloo")
"""These generate with an engine, and train one model on its responses."""
_USUAL_PROMPT = 512
_SHORTEST = 64
_SERVER_WEIGHTS = 24 * GIB
"""A server is taken to have enough ranks to hold no more of the weights than this on each."""


class Dialect(NamedTuple):
    """These are a tool's names for the keys that TRL and its relatives share."""

    prefix: str = ""
    fraction: str = "vllm_gpu_memory_utilization"
    tensor: str = "vllm_tensor_parallel_size"
    context: str = "vllm_max_model_length"
    sleep: str = "vllm_enable_sleep_mode"
    prompt: str = "max_prompt_length"
    bucket: int = 2 * GIB
    """These bytes carry the weights to a server."""


TRL = Dialect()
AXOLOTL = Dialect(
    prefix="trl.",
    fraction="vllm.gpu_memory_utilization",
    tensor="vllm.tensor_parallel_size",
    context="vllm.max_model_len",
    sleep="trl.vllm_enable_sleep_mode",
    prompt="sequence_len",
)
SWIFT = Dialect(
    context="vllm_max_model_len", sleep="sleep_level", prompt="max_length", bucket=512 * MIB
)


def find_engine(job: ParsedJob, method: str, dialect: Dialect) -> None:
    """Note whether vLLM generates for this method. Call this before the length is put."""
    job.has_engine = method in _METHODS and job.keys.switch(f"{dialect.prefix}use_vllm").value


def put_lengths(job: ParsedJob, prompt: Entry, response: Entry, names: tuple[str, str]) -> None:
    """Put prompts and responses at their limits, which `names` state, with a gap for each."""
    job.put("training.sequence_length", response.derive(prompt.value + response.value))
    for name, limit, own in zip(("prompt", "response"), (prompt, response), names, strict=True):
        key, short = f"rl.{name}_lengths", min(limit.value, _SHORTEST)
        job.put(key, limit.derive({"mean": limit.value, "max": limit.value}))
        job.gap(
            limit.key or own,
            f"the {name}s' lengths are unknown, so each is taken at the limit of {limit.value:,}",
            "less",
            settle=f"Give their mean, as in --set {key}.mean={max(1, limit.value // 3)}.",
            settled_by=[key, f"{key}.mean"],
            extremes=[{key: {"mean": short, "max": short}}],
        )


def put_rollout(job: ParsedJob, dialect: Dialect, unit: int, steps: int) -> None:
    """Put the RL step, once the training is put.

    `steps_per_generation` counts batches of `unit` sequences over all ranks, by default `steps`.
    """
    keys, draft, own = job.keys, job.draft, dialect.prefix
    generations = keys.count(f"{own}num_generations")
    if not (total := keys.count(f"{own}generation_batch_size")).value:
        count = keys.count(f"{own}steps_per_generation", default=steps)
        total = count.derive(count.value * unit)
    if total.value % generations.value or total.value % unit:
        raise job.refusal(
            f"{own}num_generations",
            f"{keys.tool} will not start: a generation of {total.value} sequences must hold whole "
            f"groups of {generations.value} and whole batches of {unit}; --ranks sets the ranks",
        )
    step = draft.get("training.micro_batch") * draft.get("training.accumulation") * job.data_ranks
    epochs = keys.count(f"{own}num_iterations")
    job.put("rl.prompts", total.derive(total.value // generations.value))
    job.put("rl.generations", generations)
    draft.put(
        "rl.mini_batch", min(step, total.value), "derived from the batch and its accumulation"
    )
    job.put("rl.epochs", epochs)
    if step > total.value * epochs.value:
        reason = "an optimizer step spans several generations, and zsim updates after each"
        job.gap(total.key or f"{own}generation_batch_size", reason, "same")
    is_stale = dialect is SWIFT or bool(step % (total.value * epochs.value))
    draft.put("rl.old_log_probs", is_stale, f"derived: when {keys.tool} needs them")
    _put_limits(job, dialect)
    _put_engine(job, dialect, total.value)
    if dialect is not SWIFT:
        _put_gather(job)


def put_trainer_rollout(job: ParsedJob, dialect: Dialect) -> None:
    """Put the RL step of a subclass of Trainer, which counts a generation in micro-batches."""
    if job.has_engine:
        unit = job.draft.get("training.micro_batch") * job.data_ranks
        put_rollout(job, dialect, unit, job.draft.get("training.accumulation"))


def _put_limits(job: ParsedJob, dialect: Dialect) -> None:
    keys = job.keys
    response = keys.count(name := f"{dialect.prefix}max_completion_length")
    prompt, context = keys.count(dialect.prompt, default=None), keys.count(dialect.context)
    job.put("rl.engine.max_length", context)
    is_sized = dialect is TRL and prompt.value  # Releases with that key size the engine by it.
    if context.value:  # The engine takes no longer sequence.
        response = min(response, context.derive(max(1, context.value - 1)), key=lambda e: e.value)
        left = context.derive(max(1, context.value - response.value))
        prompt = prompt if prompt.value and prompt.value <= left.value else left
    if not prompt.value:
        prompt = Entry(_USUAL_PROMPT, "assumed")
        most = _positions(job) - response.value  # The engine takes no longer prompt.
        job.gap(
            dialect.context,
            f"only the model's context limits a prompt, which is taken as {_USUAL_PROMPT} tokens",
            "more",
            settle="Give the longest, as in --set 'rl.prompt_lengths={mean: 200, max: 512}'.",
            settled_by=["rl.prompt_lengths", "rl.prompt_lengths.mean", "rl.prompt_lengths.max"],
            extremes=[{"rl.prompt_lengths": {"mean": most, "max": most}}] if most > 0 else (),
        )
    put_lengths(job, prompt, response, (dialect.context, name))
    if not is_sized:
        put_model_s_context(job)


def _positions(job: ParsedJob) -> int:
    sizes = job.model.architecture
    return (sizes and sizes.max_positions) or 0


def put_model_s_context(job: ParsedJob) -> None:
    """Put that an engine without a limit must have room for the model's whole context."""
    if (context := _positions(job)) > job.draft.get("training.sequence_length"):
        job.draft.put("rl.engine.max_length", context, "derived: vLLM takes the model's context")


def _put_engine(job: ParsedJob, dialect: Dialect, sequences: int) -> None:
    keys, tensor = job.keys, job.keys.count(dialect.tensor)
    mode = keys.choice(("colocate", "server"), f"{dialect.prefix}vllm_mode")
    if dialect is AXOLOTL and not mode.value:
        mode = keys.string("trl.vllm_mode", default="server")
    if (device := keys.string("vllm_device")).value:  # Early releases spare a GPU for it.
        mode = device.derive("server")
    if mode.value == "server":
        key = mode.key or f"{dialect.prefix}vllm_mode"
        _put_server(job, key, mode, tensor if dialect is AXOLOTL else Entry(None, "assumed"))
        job.put("rl.sync.bucket", mode.derive(dialect.bucket))
        return
    job.put("rl.engine.tensor", tensor)
    job.put("rl.engine.memory_fraction", keys.get(Fraction, dialect.fraction))
    job.put("rl.engine.sleep", keys.get(object, dialect.sleep).derive(keys.is_on(dialect.sleep)))
    each = max(1, sequences * tensor.value // job.draft.get("cluster.ranks"))
    job.put("rl.engine.max_sequences", keys.count("vllm_max_num_seqs", default=each))


def _put_server(job: ParsedJob, key: str, mode: Entry, tensor: Entry) -> None:
    """Put a server of a likely size, since another command starts it."""
    if not tensor.is_stated:
        parts = -(-2 * elements_of(job.model.tensors) // _SERVER_WEIGHTS)
        tensor = Entry(1 << (parts - 1).bit_length(), "assumed, to hold the weights")
    job.put("rl.engine.server", mode.derive(True))
    job.put("rl.engine.tensor", tensor)
    job.put("rl.engine.ranks", tensor)
    job.draft.put("rl.engine.memory_fraction", 0.9, "assumed, as a server does")
    reason = f"the job does not say how many GPUs its server has, and {tensor.value} is taken"
    job.gap(key, reason, "same", settled_by=["rl.engine.ranks"])


def _put_gather(job: ParsedJob) -> None:
    draft, framework = job.draft, job.draft.get("sharding.framework")
    is_merged = framework == "deepspeed" and draft.get("model.lora.rank")
    piece = "model" if is_merged else "block" if framework == "fsdp1" else "tensor"
    draft.put("rl.sync.gather", piece, "derived: how TRL gathers the weights")


def write_rollout(job: ParsedJob, plan: PlannedSettings, dialect: Dialect) -> None:
    """Set the keys of the engine and of the generation that the plan changes."""
    if not job.has_engine or not plan["rl.prompts"]:
        return
    keys, own = job.keys, dialect.prefix
    names = {
        "rl.generations": f"{own}num_generations",
        "rl.epochs": f"{own}num_iterations",
        "rl.response_lengths.max": f"{own}max_completion_length",
    }
    if not plan["rl.engine.ranks"]:
        names |= {"rl.engine.tensor": dialect.tensor, "rl.engine.memory_fraction": dialect.fraction}
        if plan.changes("rl.engine.sleep"):
            sleeps = plan["rl.engine.sleep"]
            keys.set(int(sleeps) if dialect is SWIFT else sleeps, dialect.sleep)
    write_changed(job, plan, names)
    sequences = plan["rl.prompts"] * plan["rl.generations"]
    has_size = keys.has(f"{own}generation_batch_size", f"{own}steps_per_generation")
    resized = plan.changes(
        "rl.prompts", "rl.generations", "training.micro_batch", "parallel.", "cluster.ranks"
    )
    if resized and (has_size or sequences != plan.job.global_batch):
        keys.set(None, f"{own}steps_per_generation")
        keys.set(sequences, f"{own}generation_batch_size")


def write_changed(job: ParsedJob, plan: PlannedSettings, names: Mapping[str, str]) -> None:
    """Set the tool's key for each of these scenario keys that the plan gives another value."""
    for setting, name in names.items():
        if plan[setting] is not None and plan[setting] != plan.original.get(setting):
            job.keys.set(plan[setting], name)


def put_offload(job: ParsedJob, names: Mapping[str, str], always: tuple[str, ...] = ()) -> None:
    """Put the states that wait on the host. `names` has the switch for each."""
    switches = {state: job.keys.switch(name) for state, name in names.items()}
    states = [*(state for state, switch in switches.items() if switch.value), *always]
    origin = max(switches.values(), key=lambda switch: switch.value)
    job.put("rl.offload", origin.derive(states or None))


def write_offload(job: ParsedJob, plan: PlannedSettings, names: Mapping[str, str]) -> None:
    """Set the switch of each state that the plan moves to the host, or back."""
    for state, name in names.items():
        if (is_away := state in plan["rl.offload"]) != job.keys.switch(name).value:
            job.keys.set(is_away, name)
