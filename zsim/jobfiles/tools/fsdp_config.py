"""This module reads and writes the `fsdp_config` of Trainer, axolotl or accelerate."""

from zsim.jobfiles.draft import Entry, first_enabled
from zsim.jobfiles.keys import Keys
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
from zsim.jobfiles.tools.accelerate import distributed_type, leave_sharding_to_trainer

_STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
_SPELLINGS = {"true": "full_shard", "false": "shard_grad_op"} | {
    spelling: name for n, name in enumerate(_STRATEGIES, 1) for spelling in (name, str(n))
}
_STRATEGY_KEYS = ("sharding_strategy", "reshard_after_forward")
_NO_RESHARD = ("shard_grad_op", "hybrid_shard_zero2")
"""These strategies do not gather again for backward."""
_ONLY_IN_FSDP1 = ("sharding_strategy", "backward_prefetch", "use_orig_params", "limit_all_gathers")
_SYNC = "gradient_accumulation_kwargs.sync_each_batch"


def fsdp_keys(job: ParsedJob) -> Keys | None:
    """Return FSDP's keys without their `fsdp_` prefix, or None if the job does not use FSDP."""
    own = _trainer_fsdp_keys(job) if job.keys.is_on("fsdp") or _uses_axolotl_fsdp(job) else None
    if distributed_type(job.accelerate).value != "fsdp":
        return own
    flags = Keys(job.accelerate.document)
    flags.statements = job.accelerate.with_prefix("fsdp_")
    keys = flags.over(job.accelerate.section("fsdp_config", job.files, "fsdp_"))
    keys.prefix, keys.tool = "fsdp_", "accelerate"
    return own.over(keys) if own else keys


def _uses_axolotl_fsdp(job: ParsedJob) -> bool:
    return job.keys.tool == "axolotl" and job.keys.is_on("fsdp_config")


def _trainer_fsdp_keys(job: ParsedJob) -> Keys:
    keys = job.keys.section("fsdp_config", job.files, "fsdp_")
    if stated := job.keys.find("fsdp_version"):
        keys.add("version", stated)
    return keys


def _legacy_options(job: ParsedJob) -> Entry:
    """Return the words of the older form, `fsdp: full_shard auto_wrap`."""
    stated = job.keys.find("fsdp")
    is_list = stated is not None and str(stated.value).lower() not in ("true", "false")
    return job.keys.strings("fsdp") if is_list else Entry([], "assumed")


def _strategy(job: ParsedJob, keys: Keys) -> Entry:
    if stated := keys.find(*_STRATEGY_KEYS):
        if (spelling := str(stated.value).lower()) not in _SPELLINGS:
            return keys.choice(_STRATEGIES, *_STRATEGY_KEYS)
        return Entry(_SPELLINGS[spelling], f"read from {stated.place}")
    legacy = _legacy_options(job)
    named = [word.lower() for word in legacy.value if word.lower() in _STRATEGIES]
    return legacy.derive(named[0]) if named else Entry("full_shard", "assumed, as FSDP does")


def _version(job: ParsedJob, keys: Keys, strategy: Entry) -> Entry:
    if (version := keys.choice(("1", "2"), "version")).value:
        return version.derive(int(version.value))
    if distributed_type(job.accelerate).value == "fsdp":
        return Entry(1, "assumed, as accelerate does without fsdp_version")
    if job.keys.tool == "axolotl":
        return _legacy_options(job).derive(1 if _legacy_options(job).value else 2)
    if old := keys.find(*_ONLY_IN_FSDP1):
        return Entry(1, f"derived from {old.place}")
    if strategy.value not in _STRATEGIES[:2]:
        return strategy.derive(1)
    job.note(
        "Which FSDP is it? transformers 4 uses the first and 5.27 the second, which is assumed; "
        "`version` in fsdp_config says."
    )
    return Entry(2, "assumed, as transformers 5.27 does")


def put_fsdp(job: ParsedJob, keys: Keys, shard_size: Entry) -> None:
    """Put FSDP's version, shard group, options, and ways to load and save."""
    strategy = _strategy(job, keys)
    version, legacy = _version(job, keys, strategy), _legacy_options(job)
    job.draft.choose_framework("fsdp" if version.value == 2 else "fsdp1", version.origin)
    if shard_size.value:
        job.put("sharding.shard_group", shard_size.derive(shard_size.value * job.degree("context")))
    node = min(job.draft.get("cluster.ranks_per_node") or 8, job.draft.get("cluster.ranks"))
    groups = {"no_shard": 1, "hybrid_shard": node, "hybrid_shard_zero2": node}
    job.put("sharding.shard_group", strategy.derive(groups.get(strategy.value)))
    offloads = first_enabled(
        keys.switch("offload_params", "cpu_offload"), legacy.derive("offload" in legacy.value)
    )
    syncs = job.keys.section("accelerator_config", job.files).switch(_SYNC)
    if not syncs.is_stated:
        syncs = Entry(False, "derived: Trainer and accelerate accumulate under no_sync")
    skips_reshard = strategy.value in _NO_RESHARD
    options = (
        {
            "reshard_after_forward": strategy.derive(False if skips_reshard else None),
            "offload_policy": offloads.derive("cpu" if offloads.value else None),
            "requires_gradient_sync": syncs,
            "loss_parallel": Entry(
                False if job.degree("tensor") > 1 else None,
                "derived: transformers gathers the logits",
            ),
        }
        if version.value == 2
        else {
            "sharding_strategy": strategy.derive(
                "SHARD_GRAD_OP" if skips_reshard else "FULL_SHARD"
            ),
            "cpu_offload": offloads.derive(offloads.value or None),
            "use_orig_params": keys.switch("use_orig_params", default=True),
            "no_sync": syncs.derive(not syncs.value),
            "backward_prefetch": keys.string("backward_prefetch", default="NO_PREFETCH"),
        }
    )
    for name, entry in options.items():
        job.put(f"sharding.options.{name}", entry)
    _put_loading_and_saving(job, keys, version.value)
    _warn_of_wrapping(job, keys)


def _put_loading_and_saving(job: ParsedJob, keys: Keys, version: int) -> None:
    if (once := keys.switch("cpu_ram_efficient_loading")).is_stated:
        job.put("checkpoint.start", once.derive("one-rank" if once.value else "every-rank"))
    is_full = version == 1 or keys.tool not in ("accelerate", "axolotl")
    kind = keys.string("state_dict_type", default="FULL_STATE_DICT" if is_full else "")
    mode = "consolidated" if kind.value.upper() == "FULL_STATE_DICT" else "sharded"
    job.put("checkpoint.mode", kind.derive(mode))


def _warn_of_wrapping(job: ParsedJob, keys: Keys) -> None:
    default = "NO_WRAP" if keys.tool == "accelerate" and not job.keys.has("fsdp") else None
    policy = str(keys.string("auto_wrap_policy", default=default).value).upper()
    effects = {
        "NO_WRAP": "gathers the whole model at once, and so needs more memory",
        "SIZE_BASED_WRAP": "cuts its units by size, and so has other collectives",
    }
    if policy in effects:
        job.warn(
            f"zsim wraps each block, as fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP does. "
            f"With {policy} the real job {effects[policy]}."
        )


def write_fsdp(job: ParsedJob, plan: PlannedSettings) -> None:
    """Write the plan's FSDP settings where the job has them, or else into Trainer's keys."""
    is_fsdp1 = plan["sharding.framework"] == "fsdp1"
    if (keys := fsdp_keys(job)) is None:
        leave_sharding_to_trainer(job.accelerate)
        if job.keys.tool != "axolotl":
            job.keys.set(True, "fsdp")
        keys = _trainer_fsdp_keys(job)
        keys.set("TRANSFORMER_BASED_WRAP", "auto_wrap_policy")
    is_trainers = keys.tool not in ("accelerate", "axolotl")
    if plan.changes("sharding."):
        if job.keys.tool == "axolotl" and not keys.has("version"):
            job.keys.set(1 if is_fsdp1 else 2, "fsdp_version")
        else:
            keys.set(1 if is_fsdp1 else 2, "version")
        if _legacy_options(job).value:
            job.keys.set(None if job.keys.tool == "axolotl" else True, "fsdp")
        _write_strategy(keys, plan, is_fsdp1)
        offloads = plan.option("cpu_offload") or plan.option("offload_policy") == "cpu"
        names = ("cpu_offload", "offload_params")
        if offloads or keys.has(*names):
            keys.set(offloads, *(names if is_trainers else reversed(names)))
        if is_fsdp1:
            keys.set(plan.option("use_orig_params"), "use_orig_params")
            keys.set(plan.option("backward_prefetch").upper(), "backward_prefetch")
    syncs = plan.option("requires_gradient_sync") or plan.option("no_sync") is False
    if plan["training.accumulation"] > 1:
        job.keys.section("accelerator_config", job.files).set(True if syncs else None, _SYNC)
    if plan.changes("checkpoint.mode", "sharding.framework"):
        is_full = plan["checkpoint.mode"] == "consolidated"
        keys.set("FULL_STATE_DICT" if is_full else "SHARDED_STATE_DICT", "state_dict_type")


def _write_strategy(keys: Keys, plan: PlannedSettings, is_fsdp1: bool) -> None:
    if not is_fsdp1:
        for name in _ONLY_IN_FSDP1:
            keys.set(None, name)
        keys.set(plan.option("reshard_after_forward") is not False, "reshard_after_forward")
        return
    own = plan.option("sharding_strategy").lower().lstrip("_")
    skips_reshard = own in _NO_RESHARD
    strategies = {
        1: "no_shard",
        plan["cluster.ranks_per_node"]: "hybrid_shard_zero2" if skips_reshard else "hybrid_shard",
    }
    names = _STRATEGY_KEYS if keys.has(_STRATEGY_KEYS[0]) else _STRATEGY_KEYS[1:]
    keys.set(strategies.get(plan["sharding.shard_group"], own).upper(), *names)
