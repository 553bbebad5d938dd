"""accelerate's config file, under the flags of `accelerate launch`."""

from zsim.io.errors import ScenarioError
from zsim.jobfiles.documents import Document
from zsim.jobfiles.draft import Entry
from zsim.jobfiles.keys import Keys
from zsim.jobfiles.reading import Reading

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
"""What the accelerate files that come with TRL decide, by the names that it takes for them."""


def accelerate_keys(flags: Keys, file: Document | None) -> Keys:
    """A section's keys also go by their own names, which are those of the flags."""
    if file is None:
        return flags
    keys = Keys.of_document(file)
    if not keys.has("distributed_type"):
        message = "an accelerate config has this key; for a ds_config, use --deepspeed"
        raise ScenarioError(message, "distributed_type", str(file.path or file.name))
    keys.stated = keys.starting(*_SECTIONS) | keys.stated
    return flags.over(keys)


def distributed_type(keys: Keys) -> Entry:
    for flag, kind in (("use_deepspeed", "deepspeed"), ("use_fsdp", "fsdp"), ("multi_gpu",) * 2):
        if (entry := keys.switch(flag)).value:
            return entry.gives(kind)
    return keys.choice(_KINDS, "distributed_type")


def mixed_precision(keys: Keys) -> Entry:
    """`bf16`, `fp16` or None. Products in fp8 stand on bf16."""
    entry = keys.choice(("no", "bf16", "fp16", "fp8"), "mixed_precision")
    return entry.gives({"no": None, "fp8": "bf16"}.get(entry.value, entry.value))


def read_accelerate(job: Reading) -> None:
    """What it decides beside the framework and the cluster."""
    keys = job.accelerate
    if keys.is_on("dynamo_backend"):
        job.put("training.compile", keys.word("dynamo_backend").gives(True))
    if (precision := keys.word("mixed_precision")).value == "fp8":
        job.put("training.matmul_dtype", precision)
    for axis, name in (("tensor", "tp_size"), ("context", "cp_size"), ("context", "sp_size")):
        if (degree := keys.count(_PARALLEL + name, default=1)).value > 1:
            job.put(f"parallel.{axis}", degree)


def shard_size(keys: Keys) -> Entry:
    """Along data, where the rest of the data ranks are copies."""
    has_copies = keys.count(f"{_PARALLEL}dp_replicate_size", default=1).value > 1
    return keys.count(f"{_PARALLEL}dp_shard_size") if has_copies else Entry(None, "assumed")


def leave_sharding_to_trainer(keys: Keys) -> None:
    if keys.has("distributed_type"):
        keys.set("MULTI_GPU", "distributed_type")
    for name in ("use_deepspeed", "use_fsdp", "deepspeed_config", "fsdp_config"):
        keys.set(None, name)
