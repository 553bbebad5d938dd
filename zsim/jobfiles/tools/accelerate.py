"""This module reads accelerate's config file, and the flags of `accelerate launch`."""

from dataclasses import replace

from zsim.io.errors import ScenarioError
from zsim.jobfiles.accounting import account_for, put_regular_keys
from zsim.jobfiles.documents import Document
from zsim.jobfiles.draft import Entry
from zsim.jobfiles.keys import Keys, Statement
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.table import key_table
from zsim.scenario.document import dump_document

_PREFIXES = {"fsdp_config": "fsdp_", "fp8_config": "fp8_", "dynamo_config": "dynamo_"}
"""accelerate adds these to the keys of a section that lack them."""
_SECTIONS = (*_PREFIXES, "deepspeed_config", "parallelism_config")
_KINDS = ("deepspeed", "fsdp", "multi_gpu", "no")
_FLAGS = {"use_deepspeed": "deepspeed", "use_fsdp": "fsdp", "multi_gpu": "multi_gpu"}
_PARALLEL = "parallelism_config_"
_EXCHANGES = {"allgather": "all-gather", "alltoall": "ring"}
_TRL_FSDP = {
    "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "fsdp_cpu_ram_efficient_loading": True,
    "fsdp_state_dict_type": "FULL_STATE_DICT",
}
_TRL_FSDP1 = {
    "fsdp_backward_prefetch": "BACKWARD_PRE",
    "fsdp_forward_prefetch": True,
    "fsdp_reshard_after_forward": "FULL_SHARD",
    "fsdp_use_orig_params": True,
}


def _trl_config(kind: str, **sections: dict[str, object]) -> str:
    common = {"distributed_type": kind, "num_processes": 8, "mixed_precision": "bf16"}
    return dump_document(common | sections).replace(": NO\n", ": 'NO'\n")


def _trl_zero(stage: int, **keys: object) -> str:
    section = {"zero_stage": stage, "zero3_init_flag": stage == 3, **keys}
    return _trl_config("DEEPSPEED", deepspeed_config=section)


TRL_CONFIGS = {
    "single_gpu": _trl_config("NO"),
    "multi_gpu": _trl_config("MULTI_GPU"),
    "zero1": _trl_zero(1, gradient_accumulation_steps=1),
    "zero2": _trl_zero(2),
    "zero3": _trl_zero(3, zero3_save_16bit_model=True),
    "fsdp1": _trl_config("FSDP", fsdp_config={"fsdp_version": 1, **_TRL_FSDP, **_TRL_FSDP1}),
    "fsdp2": _trl_config("FSDP", fsdp_config={"fsdp_version": 2, **_TRL_FSDP}),
}
"""These are the settings of the accelerate files that come with TRL, by its names for them."""


def accelerate_keys(flags: Keys, file: Document | None) -> Keys:
    """Return the flags over the file's keys. A section's keys go by their flags' names."""
    if file is None:
        return flags
    stated, keys = Keys.from_document(file), Keys(file)
    if not stated.has("distributed_type"):
        message = "an accelerate config has this key; for a ds_config, use --deepspeed"
        raise ScenarioError(message, "distributed_type", str(file.path or file.name))
    for name, (statement, *_) in stated.statements.items():
        section, _, inner = name.partition(".")
        if inner and section in _SECTIONS:
            prefix = _PREFIXES.get(section, "")
            name = prefix + inner.removeprefix(prefix)
        keys.add(name, statement)
    merged = flags.over(keys)
    if distributed_type(merged).value == "no":  # It then starts one process, whatever is stated.
        merged.statements["num_processes"] = [Statement(1, file, ("distributed_type",))]
    return merged


def framework_statement(keys: Keys) -> Statement:
    """Return the flag or key that chooses the framework, in keys that are known to have one."""
    return next(
        keys.statements[name][0] for name in (*_FLAGS, "distributed_type") if keys.has(name)
    )


def distributed_type(keys: Keys) -> Entry:
    """Return `deepspeed`, `fsdp`, `multi_gpu`, `no` or None."""
    chosen = [flag for flag in _FLAGS if keys.switch(flag).value]
    if chosen[1:]:
        raise framework_statement(keys).error(f"accelerate refuses this beside --{chosen[1]}")
    if chosen:
        return keys.switch(chosen[0]).derive(_FLAGS[chosen[0]])
    return keys.choice(_KINDS, "distributed_type")


def mixed_precision(keys: Keys) -> Entry:
    """Return `bf16`, `fp16` or None. A job with fp8 GEMMs keeps the rest in bf16."""
    if not keys.has("mixed_precision") and (older := keys.switch("fp16")).value:
        return older.derive("fp16")
    entry = keys.choice(("no", "bf16", "fp16", "fp8"), "mixed_precision")
    return entry.derive({"no": None, "fp8": "bf16"}.get(entry.value, entry.value))


def read_accelerate(job: ParsedJob) -> None:
    """Account for accelerate's keys, and put its compilation, fp8 and parallel degrees."""
    keys = job.accelerate
    _account(job)
    if keys.is_on("dynamo_backend"):
        job.put("training.compile", keys.string("dynamo_backend").derive(True))
    if (precision := keys.string("mixed_precision")).value == "fp8":
        job.put("training.matmul_dtype", precision)
    for axis, name in (("tensor", "tp_size"), ("context", "cp_size"), ("context", "sp_size")):
        if (degree := keys.count(_PARALLEL + name, default=1)).value > 1:
            job.put(f"parallel.{axis}", degree)
    if keys.count(f"{_PARALLEL}cp_size", default=1).value > 1:
        name = f"{_PARALLEL}cp_comm_strategy"
        way = keys.choice(("allgather", "alltoall"), name, default="allgather")
        job.put("parallel.context_exchange", way.derive(_EXCHANGES[way.value]))


def _account(job: ParsedJob) -> None:
    """accelerate stops at an unknown flag or top-level key, and passes over one in a section."""
    table = key_table("accelerate")
    for in_section in (False, True):
        keys = Keys(job.accelerate.document)
        keys.use(replace(table, unknown_keys="ignored") if in_section else table)
        keys.statements = {
            name: statements
            for name, statements in job.accelerate.statements.items()
            if (len(statements[0].path) > 1) == in_section and not name.startswith("fsdp_")
        }
        account_for(job, keys)
        if keys.is_on("use_cpu") and (stated := keys.find("use_cpu")):
            raise stated.error("this job trains on CPUs, and zsim simulates only GPUs")
    if job.keys.is_on("parallelism_config"):
        reason = "Trainer's own mesh is not read, as accelerate's parallelism_config is"
        job.gap("parallelism_config", reason, "either")
    if job.keys.has("accelerator_config"):
        put_regular_keys(job, keys := accelerator_config(job))
        account_for(job, keys)


def accelerator_config(job: ParsedJob) -> Keys:
    """Return the keys of Trainer's `accelerator_config`."""
    keys = job.keys.section("accelerator_config", job.files)
    keys.use(key_table("accelerator_config"))
    return keys


def shard_size(keys: Keys) -> Entry:
    """Return the size of HSDP's shard dimension, or None if there are no replicas."""
    has_replicas = keys.count(f"{_PARALLEL}dp_replicate_size", default=1).value > 1
    return keys.count(f"{_PARALLEL}dp_shard_size") if has_replicas else Entry(None, "assumed")


def leave_sharding_to_trainer(keys: Keys) -> None:
    """Remove DeepSpeed and FSDP from accelerate's keys, so that Trainer's own decide."""
    if keys.has("distributed_type"):
        keys.set("MULTI_GPU", "distributed_type")
    for name in ("use_deepspeed", "use_fsdp", "deepspeed_config", "fsdp_config"):
        keys.set(None, name)
