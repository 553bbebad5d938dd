"""This module reads and writes the `fsdp_config` of Trainer, axolotl or accelerate."""

from zsim.frameworks.fsdp1 import unlimited_gathers
from zsim.io.errors import suggestion
from zsim.jobfiles.accounting import account_for
from zsim.jobfiles.draft import Entry, first_enabled
from zsim.jobfiles.keys import Keys
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import OPTIONS, PlannedSettings
from zsim.jobfiles.table import key_table
from zsim.jobfiles.tools import accelerate
from zsim.model.tensors import elements_of

_STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
_SPELLINGS = {"true": "full_shard", "false": "shard_grad_op"} | {
    spelling: name for n, name in enumerate(_STRATEGIES, 1) for spelling in (name, str(n))
}
_STRATEGY, _RESHARD = "sharding_strategy", "reshard_after_forward"
_NO_RESHARD = ("shard_grad_op", "hybrid_shard_zero2")
"""These strategies do not gather again for backward."""
_ONLY_IN_FSDP1 = (_STRATEGY, "backward_prefetch", "use_orig_params", "limit_all_gathers")
_BY_BLOCK, _BY_SIZE, _NO_WRAP = _POLICIES = ("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP")
_STATE_DICTS = ("FULL_STATE_DICT", "SHARDED_STATE_DICT", "LOCAL_STATE_DICT")
_OFFLOAD = ("cpu_offload", "offload_params")
_BLOCKS = ("Layer", "Block")
"""transformers' classes of blocks have these endings."""
_STORAGE = "bnb_4bit_quant_storage"
_SYNC = "gradient_accumulation_kwargs.sync_each_batch"


def fsdp_keys(job: ParsedJob) -> Keys | None:
    """Return the FSDP keys that have an effect, without their prefix, or None without FSDP."""
    sources = _sources(job)
    for keys in sources:
        keys.statements = {
            name: statements
            for name, statements in keys.statements.items()
            if _reads(keys, name) or name in _ONLY_IN_FSDP1[1:]
        }
    if len(sources) < 2:
        return next(iter(sources), None)
    own, launcher = sources
    merged = own.over(launcher)
    merged.table, merged.tool = own.table, own.tool
    return merged


def _sources(job: ParsedJob) -> list[Keys]:
    """Return the tool's own FSDP keys and then accelerate's, of those that turn FSDP on."""
    sources = [_own_keys(job)] if _has_own(job) else []
    if accelerate.distributed_type(job.accelerate).value == "fsdp":
        is_file = job.accelerate.document.syntax != "script"
        keys = Keys(job.accelerate.document, ("fsdp_config",) if is_file else (), "fsdp_")
        keys.statements = job.accelerate.with_prefix("fsdp_")
        keys.statements.pop("config", None)
        keys.use(key_table("fsdp_accelerate"))
        sources.append(keys)
    return sources


def _has_own(job: ParsedJob) -> bool:
    return job.keys.is_on("fsdp") or job.keys.is_on(job.fsdp_dialect.switch)


def _own_keys(job: ParsedJob) -> Keys:
    keys = job.keys.section("fsdp_config", job.files, "fsdp_")
    for name in ("version", "min_num_params", "transformer_layer_cls_to_wrap"):
        if stated := job.keys.find(f"fsdp_{name}"):
            keys.add(name, stated)
    keys.use(key_table(job.fsdp_dialect.table))
    return keys


def _reads(keys: Keys, name: str) -> bool:
    key = keys.table.keys.get(name) if keys.table else None
    return key is not None and key.role == "read"


def _words(job: ParsedJob) -> Entry:
    """Return the words of the older form, `fsdp: full_shard auto_wrap`."""
    stated = job.keys.find("fsdp")
    if not stated or not job.keys.is_on("fsdp") or str(stated.value).lower() == "true":
        return Entry([], "assumed")
    words, known = job.keys.strings("fsdp"), (*_STRATEGIES, "auto_wrap", "offload")
    lower = [word.lower() for word in words.value]
    if unknown := next((word for word in lower if word not in known), None):
        raise stated.error(f"Trainer has no option {unknown!r}; {suggestion(unknown, known)}")
    return words._replace(value=lower)


def _strategy(job: ParsedJob, keys: Keys) -> Entry:
    is_second = keys.string("version", default=None).value == "2"
    names = (_RESHARD,) if is_second else (_STRATEGY, _RESHARD)
    if stated := keys.find(*names):
        spelling = str(stated.value).lower()
        if is_second:
            reshards = keys.switch(_RESHARD)
            return reshards.derive(_SPELLINGS[str(reshards.value).lower()])
        if spelling not in _SPELLINGS:
            return keys.choice(_STRATEGIES, *names)
        return Entry(_SPELLINGS[spelling], f"read from {stated.place}")
    words = _words(job)
    named = [word for word in words.value if word in _STRATEGIES]
    if is_second and named and named[0] not in _STRATEGIES[:2] and (word := job.keys.find("fsdp")):
        raise word.error(f"{named[0]} is only in FSDP1; set version to 1 in fsdp_config")
    return words.derive(named[0]) if named else Entry("full_shard", "assumed, as FSDP does")


def _version(job: ParsedJob, keys: Keys, strategy: Entry) -> Entry:
    """Return 1 or 2. Keys that only FSDP1 has tell of an older release, whose default it was."""
    if keys.has("version"):
        version = keys.choice(("1", "2"), "version")
        return version.derive(int(version.value))
    if (default := keys.count("version")).value == 1:
        return default
    old = keys.find(*_ONLY_IN_FSDP1)
    words_need_it = strategy.value not in _STRATEGIES[:2] or job.fsdp_dialect.switch != "fsdp"
    if words_need_it and _words(job).value:
        old = job.keys.find("fsdp")
    if (reshard := keys.find(_RESHARD)) and str(reshard.value).lower() in _STRATEGIES:
        old = reshard
    if not old and (retired := next(job.retired_keys("transformers 4"), None)):
        old = job.keys.find(retired)
    if not old:
        return default
    job.note(f"{old.place} is for FSDP1, so the job is read as releases with that default did.")
    return Entry(1, f"derived from {old.place}")


def put_fsdp(job: ParsedJob, keys: Keys, shard_size: Entry) -> None:
    """Put FSDP's version, shard group, options, and ways to load and save."""
    _account(job)
    strategy = _strategy(job, keys)
    version, words = _version(job, keys, strategy), _words(job)
    job.draft.choose_framework("fsdp" if version.value == 2 else "fsdp1", version.origin)
    if shard_size.value:
        job.put("sharding.shard_group", shard_size.derive(shard_size.value * job.degree("context")))
    node = min(job.draft.get("cluster.ranks_per_node") or 8, job.draft.get("cluster.ranks"))
    groups = {"no_shard": 1, "hybrid_shard": node, "hybrid_shard_zero2": node}
    job.put("sharding.shard_group", strategy.derive(groups.get(strategy.value)))
    offloads = first_enabled(keys.switch(*_OFFLOAD), words.derive("offload" in words.value))
    syncs = accelerate.accelerator_config(job).switch(_SYNC)
    if not syncs.is_stated:
        syncs = Entry(False, "derived: Trainer and accelerate accumulate under no_sync")
    options = _second_options if version.value == 2 else _first_options
    for name, entry in options(job, keys, strategy, offloads, syncs).items():
        job.put(OPTIONS + name, entry)
    _put_wrapping(job, keys, version.value)
    _put_loading_and_saving(job, keys, version.value)
    _refuse_second_recomputation(job, keys)


def _account(job: ParsedJob) -> None:
    for keys in _sources(job):
        account_for(job, keys)
        for name in _OFFLOAD:
            if keys.is_on(name) and not _reads(keys, name) and (stated := keys.find(name)):
                job.warn(f"{keys.tool} passes over {stated.place}, so that offloads nothing.")


def _second_options(
    job: ParsedJob, keys: Keys, strategy: Entry, offloads: Entry, syncs: Entry
) -> dict[str, Entry]:
    pins, storage = keys.switch("cpu_offload_pin_memory", default=None), _storage(job)
    if storage.value == "uint8" and not storage.is_stated and _is_own_script(job):
        key = f"{OPTIONS}quant_storage"
        reason = "4-bit weights stay whole on every rank, unless your script packs them in floats"
        job.gap(_STORAGE, reason, "less", settled_by=[key], extremes=[{key: "float"}])
    gathers_logits = False if job.degree("tensor") > 1 else None
    return {
        _RESHARD: strategy.derive(False if strategy.value in _NO_RESHARD else None),
        "offload_policy": offloads.derive("cpu" if offloads.value else None),
        "pin_memory": pins,
        "requires_gradient_sync": syncs,
        "loss_parallel": Entry(gathers_logits, "derived: transformers gathers the logits"),
        "quant_storage": storage,
    }


def _first_options(
    job: ParsedJob, keys: Keys, strategy: Entry, offloads: Entry, syncs: Entry
) -> dict[str, Entry]:
    storage = _storage(job)
    if storage.value == "uint8" and (storage.is_stated or not _is_own_script(job)):
        stated = job.keys.find(_STORAGE, "load_in_4bit", "quant_bits", "fsdp")
        message = f"FSDP1 cannot flatten 4-bit weights in uint8; set {_STORAGE} to bfloat16"
        raise (stated or accelerate.framework_statement(job.accelerate)).error(message)
    if (limit := keys.find("limit_all_gathers")) and not keys.is_on("limit_all_gathers"):
        job.draft.gaps.append(unlimited_gathers(limit.name))
    stated = keys.find(_RESHARD) or job.keys.find("fsdp")
    if strategy.value != "full_shard" and not keys.has(_STRATEGY) and stated:
        job.gap(
            stated,
            "accelerate 1.16 runs FULL_SHARD instead, unless FSDP_SHARDING_STRATEGY agrees",
            "less",
            extremes=[{OPTIONS + _STRATEGY: "FULL_SHARD", "sharding.shard_group": None}],
        )
    keeps = strategy.value in _NO_RESHARD
    return {
        _STRATEGY: strategy.derive("SHARD_GRAD_OP" if keeps else "FULL_SHARD"),
        "cpu_offload": offloads.derive(offloads.value or None),
        "use_orig_params": keys.switch("use_orig_params"),
        "no_sync": syncs.derive(not syncs.value),
        "backward_prefetch": keys.string("backward_prefetch"),
    }


def _is_own_script(job: ParsedJob) -> bool:
    return any(word.endswith(".py") and "trl/" not in word for word in job.program)


def _storage(job: ParsedJob) -> Entry:
    """Return `uint8` or `float` for a job with 4-bit weights, and else None."""
    if job.draft.get("model.frozen_dtype") != "nf4":
        return Entry(None, "assumed")
    default = "bfloat16" if job.fsdp_dialect.packs_in_floats else "uint8"
    storage = job.keys.string(_STORAGE, default=default)
    return storage.derive("uint8" if "int" in storage.value else "float")


def _policy(job: ParsedJob, keys: Keys) -> Entry:
    words = _words(job)
    if "auto_wrap" in words.value and not keys.has("auto_wrap_policy"):
        return words.derive(_BY_SIZE if keys.is_on("min_num_params") else _BY_BLOCK)
    policy = keys.choice(_POLICIES, "auto_wrap_policy")
    if policy.value is None:
        return Entry(_NO_WRAP, f"derived: {keys.tool} wraps nothing without auto_wrap in fsdp")
    return policy


def _put_wrapping(job: ParsedJob, keys: Keys, version: int) -> None:
    policy, key = _policy(job, keys), f"{OPTIONS}wrap"
    wraps_ends = version == 2 and job.fsdp_dialect.wraps_ends
    by_block, unwrapped = ("blocks-and-ends", "ends") if wraps_ends else ("blocks", "none")
    if version == 1 and job.draft.get("model.lora.rank"):
        job.draft.put(key, by_block, "derived: Trainer wraps adapters by PEFT's policy")
        return
    wraps = policy.value == _BY_BLOCK
    if policy.value == _BY_SIZE and (least := keys.number("min_num_params").value):
        wraps = all(elements_of(s.tensors) > least for s in job.model.segments if s.is_block)
        units = "each block" if wraps else "all blocks together"
        job.gap(
            keys.find("auto_wrap_policy", "min_num_params") or "min_num_params",
            f"units that are cut by size are not modelled, so {units} is taken as one",
            "less",
            settled_by=[key],
            extremes=[] if wraps else [{key: by_block}],
        )
    job.put(key, policy.derive(by_block if wraps else unwrapped))
    is_old_form = _words(job).value and "auto_wrap" not in _words(job).value
    if wraps and is_old_form and not policy.is_stated:
        reason = "without auto_wrap among these words, transformers 5.6 and earlier wrap nothing"
        settle = "Add auto_wrap, or give --ignore fsdp if your release wraps by default."
        job.gap("fsdp", reason, "more", settle=settle, extremes=[{key: "none"}])
    classes = keys.find("transformer_layer_cls_to_wrap")
    names = keys.strings("transformer_layer_cls_to_wrap").value
    if classes and policy.value == _BY_BLOCK and not any(n.endswith(_BLOCKS) for n in names):
        reason = "these classes do not seem to be the model's blocks, which zsim takes as units"
        job.gap(classes, reason, "more", settled_by=[key], extremes=[{key: unwrapped}])


def _put_loading_and_saving(job: ParsedJob, keys: Keys, version: int) -> None:
    once = keys.switch("cpu_ram_efficient_loading")
    job.put("checkpoint.start", once.derive("one-rank" if once.value else "every-rank"))
    kind = keys.choice(_STATE_DICTS, "state_dict_type")
    is_full = kind.value == _STATE_DICTS[0] if kind.value else version == 1
    job.put("checkpoint.mode", kind.derive("consolidated" if is_full else "sharded"))
    if version == 2 and kind.value == _STATE_DICTS[2] and (stated := keys.find("state_dict_type")):
        raise stated.error("FSDP2 has no such state dict; use SHARDED_STATE_DICT")
    only_model = job.keys.find("save_only_model")
    if not is_full and only_model and job.keys.is_on("save_only_model"):
        raise only_model.error("Trainer refuses this with FSDP's SHARDED_STATE_DICT")


def _refuse_second_recomputation(job: ParsedJob, keys: Keys) -> None:
    stated = keys.find("activation_checkpointing")
    if not stated or not keys.is_on("activation_checkpointing") or job.fsdp_dialect.recomputes_once:
        return
    if (own := job.keys.switch("gradient_checkpointing")).value:
        raise stated.error(
            f"Trainer refuses this beside gradient_checkpointing, which is on ({own.origin}); "
            "turn one of them off"
        )


def write_fsdp(job: ParsedJob, plan: PlannedSettings) -> None:
    """Write the plan's FSDP settings where the job has them, or else into its tool's keys."""
    is_fsdp1, is_new = plan["sharding.framework"] == "fsdp1", not _sources(job)
    if is_new:
        accelerate.leave_sharding_to_trainer(job.accelerate)
    keys = _own_keys(job) if is_new else _sources(job)[0]
    if is_new or plan.changes("sharding."):
        _write_sharding(job, keys, plan, is_own=is_new or _has_own(job))
        _write_storage(job, plan)
    syncs = not plan.option("no_sync") if is_fsdp1 else plan.option("requires_gradient_sync")
    if plan["training.accumulation"] > 1:
        accelerate.accelerator_config(job).set(True if syncs else None, _SYNC)
    if plan.changes("checkpoint.mode", "sharding.framework") and _reads(keys, "state_dict_type"):
        keys.set(_STATE_DICTS[plan["checkpoint.mode"] != "consolidated"], "state_dict_type")
    is_full = plan["checkpoint.mode"] == "consolidated"
    is_full = is_full if _reads(keys, "state_dict_type") else is_fsdp1
    if not is_full and job.keys.is_on("save_only_model"):  # Trainer refuses that.
        job.keys.set(False, "save_only_model")
    if is_new:  # Otherwise each rank loads the whole model into its host's memory.
        keys.set(plan.frozen_dtype not in ("nf4", "int8") or None, "cpu_ram_efficient_loading")
    elif plan.changed_setting(job.draft, "checkpoint.start") == "one-rank":
        keys.set(True, "cpu_ram_efficient_loading")


def _write_storage(job: ParsedJob, plan: PlannedSettings) -> None:
    if plan.frozen_dtype != "nf4" or job.fsdp_dialect.packs_in_floats:
        return
    if plan.option("quant_storage") == "uint8":
        job.keys.set(None, _STORAGE)
    elif _storage(job).value != "float":
        is_fp16 = plan.job.workload.precision.compute == "fp16"
        job.keys.set("float16" if is_fp16 else "bfloat16", _STORAGE)


def _write_switch(job: ParsedJob) -> None:
    """As a flag `fsdp` must be bare, since Trainer would take "true" for one of its words."""
    stated = job.keys.find("fsdp")
    if job.fsdp_dialect.switch != "fsdp":
        job.keys.set(None, "fsdp")
    elif not stated or stated.value is not True:
        job.keys.set([] if (stated or job.keys).document.syntax == "script" else True, "fsdp")


def _write_sharding(job: ParsedJob, keys: Keys, plan: PlannedSettings, is_own: bool) -> None:
    dialect, is_fsdp1 = job.fsdp_dialect, plan["sharding.framework"] == "fsdp1"
    offloads = bool(plan.option("cpu_offload") or plan.option("offload_policy") == "cpu")
    wraps, strategy = "blocks" in plan.option("wrap"), _planned_strategy(plan)
    if is_own and dialect.switch != "fsdp" and not keys.has("version"):
        job.keys.set(1 if is_fsdp1 else 2, "fsdp_version")
    else:
        keys.set(1 if is_fsdp1 else 2, "version")
    if is_own and dialect.reads_only_words:
        word = strategy if is_fsdp1 or strategy in _STRATEGIES[:2] else "full_shard"
        job.keys.set(" ".join([word, *["auto_wrap"] * wraps, *["offload"] * offloads]), "fsdp")
        keys.set(None, "min_num_params")
    else:
        if is_own:
            _write_switch(job)
        keys.set(_BY_BLOCK if wraps else _NO_WRAP, "auto_wrap_policy")
        name = next(name for name in _OFFLOAD if _reads(keys, name))
        if offloads or keys.has(name):
            keys.set(offloads, name)
    if not is_fsdp1:
        for name in _ONLY_IN_FSDP1:
            keys.set(None, name)
        keys.set(plan.option(_RESHARD) is not False, _RESHARD)
        return
    if _reads(keys, _STRATEGY):
        keys.set(strategy.upper(), _STRATEGY)
    elif strategy != "full_shard":
        job.launch_notes.append(f"Export FSDP_SHARDING_STRATEGY={strategy.upper()} too.")
    if keys.has(_RESHARD) or not _reads(keys, _STRATEGY):
        keys.set(strategy.upper(), _RESHARD)
    keys.set(plan.option("use_orig_params"), "use_orig_params")
    keys.set(plan.option("backward_prefetch").upper(), "backward_prefetch")


def _planned_strategy(plan: PlannedSettings) -> str:
    own = str(plan.option(_STRATEGY) or "full_shard").lower().lstrip("_")
    keeps = own in _NO_RESHARD or plan.option(_RESHARD) is False
    by_group = {
        plan["cluster.ranks_per_node"]: "hybrid_shard_zero2" if keeps else "hybrid_shard",
        1: "no_shard",
    }
    return by_group.get(plan["sharding.shard_group"], own)
