"""This module reads accelerate's config file, and the flags of `accelerate launch`."""

from zsim.io.errors import ScenarioError
from zsim.jobfiles.documents import Document
from zsim.jobfiles.draft import Entry
from zsim.jobfiles.keys import Keys
from zsim.jobfiles.parsed_job import ParsedJob

_SECTIONS = ("deepspeed_config.", "dynamo_config.", "parallelism_config.")
_KINDS = ("deepspeed", "fsdp", "multi_gpu", "no")
_PARALLEL = "parallelism_config_"
TRL_CONFIGS = {
    "single_gpu": "distributed_type: 'NO'\nnum_processes: 1\nmixed_precision: bf16\n",
    "multi_gpu": "distributed_type: MULTI_GPU\nnum_processes: 8\nmixed_precision: bf16\n",
    **{
        f"zero{stage}": "distributed_type: DEEPSPEED\nnum_processes: 8\nmixed_precision: bf16\n"
        f"deepspeed_config:\n  zero_stage: {stage}\n"
        for stage in (1, 2, 3)
    },
    **{
        f"fsdp{version}": "distributed_type: FSDP\nnum_processes: 8\nmixed_precision: bf16\n"
        f"fsdp_config:\n  fsdp_version: {version}\n  fsdp_state_dict_type: FULL_STATE_DICT\n"
        "  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP\n  fsdp_cpu_ram_efficient_loading: true\n"
        for version in (1, 2)
    },
}
"""These are the settings of the accelerate files that come with TRL, by its names for them."""


def accelerate_keys(flags: Keys, file: Document | None) -> Keys:
    """Return the flags over the file's keys. A section's keys also go by their flags' names."""
    if file is None:
        return flags
    keys = Keys.from_document(file)
    if not keys.has("distributed_type"):
        message = "an accelerate config has this key; for a ds_config, use --deepspeed"
        raise ScenarioError(message, "distributed_type", str(file.path or file.name))
    keys.statements = keys.with_prefix(*_SECTIONS) | keys.statements
    return flags.over(keys)


def distributed_type(keys: Keys) -> Entry:
    """Return `deepspeed`, `fsdp`, `multi_gpu`, `no` or None."""
    for flag, kind in (("use_deepspeed", "deepspeed"), ("use_fsdp", "fsdp"), ("multi_gpu",) * 2):
        if (entry := keys.switch(flag)).value:
            return entry.derive(kind)
    return keys.choice(_KINDS, "distributed_type")


def mixed_precision(keys: Keys) -> Entry:
    """Return `bf16`, `fp16` or None. A job with fp8 GEMMs keeps the rest in bf16."""
    entry = keys.choice(("no", "bf16", "fp16", "fp8"), "mixed_precision")
    return entry.derive({"no": None, "fp8": "bf16"}.get(entry.value, entry.value))


def read_accelerate(job: ParsedJob) -> None:
    """Put accelerate's compilation, fp8, and tensor and context degrees."""
    keys = job.accelerate
    if keys.is_on("dynamo_backend"):
        job.put("training.compile", keys.string("dynamo_backend").derive(True))
    if (precision := keys.string("mixed_precision")).value == "fp8":
        job.put("training.matmul_dtype", precision)
    for axis, name in (("tensor", "tp_size"), ("context", "cp_size"), ("context", "sp_size")):
        if (degree := keys.count(_PARALLEL + name, default=1)).value > 1:
            job.put(f"parallel.{axis}", degree)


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
