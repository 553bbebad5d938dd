"""FSDP's settings, in Trainer's or axolotl's `fsdp_config` or in an accelerate file."""

from zsim.jobfiles.draft import Entry, first_on
from zsim.jobfiles.keys import Keys
from zsim.jobfiles.launch.plan import Plan
from zsim.jobfiles.reading import Reading
from zsim.jobfiles.tools.accelerate import distributed_type, leave_sharding_to_trainer

_STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
_SPELLINGS = {"true": "full_shard", "false": "shard_grad_op"} | {
    spelling: name for n, name in enumerate(_STRATEGIES, 1) for spelling in (name, str(n))
}
_STRATEGY_KEYS = ("sharding_strategy", "reshard_after_forward")
_KEEPING = ("shard_grad_op", "hybrid_shard_zero2")
"""These do not gather again for backward."""
_ONLY_IN_FSDP1 = ("sharding_strategy", "backward_prefetch", "use_orig_params", "limit_all_gathers")
_SYNC = "gradient_accumulation_kwargs.sync_each_batch"


def fsdp_keys(job: Reading) -> Keys | None:
    """Without `fsdp_` before them; None unless the job uses FSDP."""
    own = _trainers(job) if job.keys.is_on("fsdp") or _axolotl_has_it(job) else None
    if distributed_type(job.accelerate).value != "fsdp":
        return own
    flags, keys = (
        Keys(job.accelerate.home),
        job.accelerate.section("fsdp_config", job.files, "fsdp_"),
    )
    flags.stated = job.accelerate.starting("fsdp_")
    keys = flags.over(keys)
    keys.prefix, keys.tool = "fsdp_", "accelerate"
    return own.over(keys) if own else keys


def _axolotl_has_it(job: Reading) -> bool:
    return job.keys.tool == "axolotl" and job.keys.is_on("fsdp_config")


def _trainers(job: Reading) -> Keys:
    keys = job.keys.section("fsdp_config", job.files, "fsdp_")
    if stated := job.keys.find("fsdp_version"):
        keys.add("version", stated)
    return keys


def _listed(job: Reading) -> Entry:
    """The words of the older `fsdp: full_shard auto_wrap`."""
    stated = job.keys.find("fsdp")
    is_list = stated is not None and str(stated.value).lower() not in ("true", "false")
    return job.keys.words("fsdp") if is_list else Entry([], "assumed")


def _strategy(job: Reading, keys: Keys) -> Entry:
    if stated := keys.find(*_STRATEGY_KEYS):
        if (spelling := str(stated.value).lower()) not in _SPELLINGS:
            return keys.choice(_STRATEGIES, *_STRATEGY_KEYS)
        return Entry(_SPELLINGS[spelling], f"read from {stated.place}")
    listed = _listed(job)
    named = [word.lower() for word in listed.value if word.lower() in _STRATEGIES]
    return listed.gives(named[0]) if named else Entry("full_shard", "assumed, as FSDP does")


def _version(job: Reading, keys: Keys, strategy: Entry) -> Entry:
    if (version := keys.choice(("1", "2"), "version")).value:
        return version.gives(int(version.value))
    if distributed_type(job.accelerate).value == "fsdp":
        return Entry(1, "assumed, as accelerate does without fsdp_version")
    if job.keys.tool == "axolotl":
        return _listed(job).gives(1 if _listed(job).value else 2)
    if old := keys.find(*_ONLY_IN_FSDP1):
        return Entry(1, f"derived from {old.place}")
    if strategy.value not in _STRATEGIES[:2]:
        return strategy.gives(1)
    job.draft.notes.append(
        "Which FSDP is it? transformers 4 uses the first and 5.27 the second, which is assumed; "
        "`version` in fsdp_config says."
    )
    return Entry(2, "assumed, as transformers 5.27 does")


def put_fsdp(job: Reading, keys: Keys, shard_size: Entry) -> None:
    strategy = _strategy(job, keys)
    version, listed = _version(job, keys, strategy), _listed(job)
    job.draft.choose_framework("fsdp" if version.value == 2 else "fsdp1", version.origin)
    if shard_size.value:
        job.put("sharding.shard_group", shard_size.gives(shard_size.value * job.degree("context")))
    node = min(job.draft.get("cluster.ranks_per_node") or 8, job.draft.get("cluster.ranks"))
    groups = {"no_shard": 1, "hybrid_shard": node, "hybrid_shard_zero2": node}
    job.put("sharding.shard_group", strategy.gives(groups.get(strategy.value)))
    offloads = first_on(
        keys.switch("offload_params", "cpu_offload"), listed.gives("offload" in listed.value)
    )
    syncs = job.keys.section("accelerator_config", job.files).switch(_SYNC)
    if not syncs.is_stated:
        syncs = Entry(False, "derived: Trainer and accelerate accumulate under no_sync")
    keeps = strategy.value in _KEEPING
    options = (
        {
            "reshard_after_forward": strategy.gives(False if keeps else None),
            "offload_policy": offloads.gives("cpu" if offloads.value else None),
            "requires_gradient_sync": syncs,
            "loss_parallel": Entry(
                False if job.degree("tensor") > 1 else None,
                "derived: transformers gathers the logits",
            ),
        }
        if version.value == 2
        else {
            "sharding_strategy": strategy.gives("SHARD_GRAD_OP" if keeps else "FULL_SHARD"),
            "cpu_offload": offloads.gives(offloads.value or None),
            "use_orig_params": keys.switch("use_orig_params", default=True),
            "no_sync": syncs.gives(not syncs.value),
            "backward_prefetch": keys.word("backward_prefetch", default="NO_PREFETCH"),
        }
    )
    for name, entry in options.items():
        job.put(f"sharding.options.{name}", entry)
    _put_life(job, keys, version.value)
    _warn_of_wrapping(job, keys)


def _put_life(job: Reading, keys: Keys, version: int) -> None:
    if (once := keys.switch("cpu_ram_efficient_loading")).is_stated:
        job.put("checkpoint.start", once.gives("one-rank" if once.value else "every-rank"))
    is_full = version == 1 or keys.tool not in ("accelerate", "axolotl")
    kind = keys.word("state_dict_type", default="FULL_STATE_DICT" if is_full else "")
    mode = "consolidated" if kind.value.upper() == "FULL_STATE_DICT" else "sharded"
    job.put("checkpoint.mode", kind.gives(mode))


def _warn_of_wrapping(job: Reading, keys: Keys) -> None:
    usual = "NO_WRAP" if keys.tool == "accelerate" and not job.keys.has("fsdp") else None
    policy = str(keys.word("auto_wrap_policy", default=usual).value).upper()
    effects = {
        "NO_WRAP": "gathers the whole model at once, and so needs more memory",
        "SIZE_BASED_WRAP": "cuts its units by size, and so has other collectives",
    }
    if policy in effects:
        job.draft.warnings.append(
            f"zsim wraps each block, as fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP does. "
            f"With {policy} the real job {effects[policy]}."
        )


def write_fsdp(job: Reading, plan: Plan) -> None:
    is_first = plan["sharding.framework"] == "fsdp1"
    if (keys := fsdp_keys(job)) is None:
        leave_sharding_to_trainer(job.accelerate)
        if job.keys.tool != "axolotl":
            job.keys.set(True, "fsdp")
        keys = _trainers(job)
        keys.set("TRANSFORMER_BASED_WRAP", "auto_wrap_policy")
    is_trainers = keys.tool not in ("accelerate", "axolotl")
    if plan.changes("sharding."):
        if job.keys.tool == "axolotl" and not keys.has("version"):
            job.keys.set(1 if is_first else 2, "fsdp_version")
        else:
            keys.set(1 if is_first else 2, "version")
        if _listed(job).value:
            job.keys.set(None if job.keys.tool == "axolotl" else True, "fsdp")
        _write_strategy(keys, plan, is_first)
        offloads = plan.option("cpu_offload") or plan.option("offload_policy") == "cpu"
        names = ("cpu_offload", "offload_params")
        if offloads or keys.has(*names):
            keys.set(offloads, *(names if is_trainers else reversed(names)))
        if is_first:
            keys.set(plan.option("use_orig_params"), "use_orig_params")
            keys.set(plan.option("backward_prefetch").upper(), "backward_prefetch")
    syncs = plan.option("requires_gradient_sync") or plan.option("no_sync") is False
    if plan["training.accumulation"] > 1:
        job.keys.section("accelerator_config", job.files).set(True if syncs else None, _SYNC)
    if plan.changes("checkpoint.mode", "sharding.framework"):
        is_full = plan["checkpoint.mode"] == "consolidated"
        keys.set("FULL_STATE_DICT" if is_full else "SHARDED_STATE_DICT", "state_dict_type")


def _write_strategy(keys: Keys, plan: Plan, is_first: bool) -> None:
    if not is_first:
        for name in _ONLY_IN_FSDP1:
            keys.set(None, name)
        keys.set(plan.option("reshard_after_forward") is not False, "reshard_after_forward")
        return
    own = plan.option("sharding_strategy").lower().lstrip("_")
    keeps = own in _KEEPING
    strategies = {
        1: "no_shard",
        plan["cluster.ranks_per_node"]: "hybrid_shard_zero2" if keeps else "hybrid_shard",
    }
    names = _STRATEGY_KEYS if keys.has(_STRATEGY_KEYS[0]) else _STRATEGY_KEYS[1:]
    keys.set(strategies.get(plan["sharding.shard_group"], own).upper(), *names)
