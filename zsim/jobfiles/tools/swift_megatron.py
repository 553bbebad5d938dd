"""This module reads and writes ms-swift's `megatron sft`, `pt` and `rlhf`."""

from dataclasses import replace

from zsim.gaps import Overrides
from zsim.jobfiles.draft import Entry
from zsim.jobfiles.launchers import LaunchSize
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
from zsim.jobfiles.tools import megatron, megatron_core, swift_common
from zsim.jobfiles.tools.megatron_flags import Flags, write_flags
from zsim.jobfiles.tools.tool import Request
from zsim.model.preset_names import preset_named
from zsim.model.transforms.lora import is_target

_MODULES = {
    "linear_qkv": ("q_proj", "k_proj", "v_proj", "qkv_proj"),
    "linear_proj": ("o_proj",),
    "linear_fc1": ("gate_proj", "up_proj", "gate_up_proj", "w1", "w3"),
    "linear_fc2": ("down_proj", "w2"),
    "linear_q_proj": ("q_proj",),
    "linear_q_down_proj": ("q_a_proj",),
    "linear_q_up_proj": ("q_b_proj",),
    "linear_kv_down_proj": ("kv_a_proj_with_mqa",),
    "linear_kv_up_proj": ("kv_b_proj",),
    **dict.fromkeys(("word_embeddings", "embedding", "all-embedding"), ("embed_tokens",)),
    **dict.fromkeys(("router", "all-router"), ("gate", "router")),
    "output_layer": ("lm_head",),
}
"""Megatron's modules have these names in Hugging Face's models."""
_LACKS = (
    *("ddp_bucket_size", "ddp_pad_buckets_for_high_nccl_busbw", "make_vocab_size_divisible_by"),
    *("grad_reduce_in_bf16", "overlap_cpu_optimizer_d2h_h2d", "pin_cpu_grads", "ckpt_format"),
    *("num_distributed_optimizer_instances", "use_tp_pp_dp_mapping"),
)


def detect(job: ParsedJob) -> bool:
    """Return whether the job is one of the command `megatron`."""
    return (swift_common.command_of(job) or [""])[0] == "megatron"


def read(job: ParsedJob) -> None:
    """Fill in the draft scenario from the command's arguments."""
    keys = job.keys
    gpus = keys.count("train.gpus")
    for name, statements in keys.with_prefix("train.", "rollout.").items():  # Under Ray these win.
        if name != "gpus":
            keys.statements[name] = statements + keys.statements.get(name, [])
    swift_common.use_table(job, "swift_megatron")
    if converted := keys.find("mcore_model"):  # `swift export` names its folder after the model.
        name = str(converted.value).rstrip("/").removesuffix("-mcore")
        if preset_named(name):
            keys.add("model", converted._replace(value=name))
    job.put_cluster(job.put_model("model"), LaunchSize(gpus) if gpus.value else None)
    _put_tuner(job)
    megatron_core.put_layout(job)
    swift_common.put_length(job)
    precision = megatron_core.stated_precision(job)
    if precision.value == "fp32" and not keys.has("bf16"):
        dtype = keys.choice(("bfloat16", "float16", "float32"), "torch_dtype", default="bfloat16")
        precision = dtype.derive("bf16-master" if dtype.value == "bfloat16" else "fp16-master")
    megatron_core.put_training(job, precision)
    _put_rollout(job)
    swift_common.doubt_tower_recomputation(job, by_default=True)
    job.put_if(keys.switch("group_by_length"), "data.grouped", True)
    if swift_common.evaluates(job):
        batch = job.draft.get("training.micro_batch")
        job.put("evaluation.micro_batch", Entry(batch, "derived: it evaluates as it trains"))


def _put_rollout(job: ParsedJob) -> None:
    """A generation counts global batches. Under Ray, the engine may have a group of its own."""
    keys, draft = job.keys, job.draft
    own = keys.count("rollout.gpus")
    if (
        job.has_engine
        and own.value
        and "rollout" not in str(keys.get(object, "colocate_groups").value)
    ):
        job.put("rl.engine.server", own.derive(True))
        job.put("rl.engine.ranks", own)
    unit = draft.get("training.micro_batch") * draft.get("training.accumulation") * job.data_ranks
    swift_common.put_rollout(job, unit, 1)


def _put_tuner(job: ParsedJob) -> None:
    keys = job.keys
    loaded = keys.find("adapters", "mcore_adapter")
    if loaded and keys.string("tuner_type").value == "full":
        keys.statements["tuner_type"] = [loaded._replace(value="lora")]
    targets = swift_common.stated_targets(job)
    if keys.has("target_regex"):
        reason = "this matches Megatron's names, so zsim adapts every linear layer"
        job.gap("target_regex", reason, "less", settled_by=["model.lora.targets"])
        targets = targets.derive(["all-linear"])
    names = [name for name in targets.value if name != "all-linear"]
    if names != targets.value and (names or job.has_experts):  # It leaves out the routers.
        targets = targets.derive(names + [name for name in _MODULES if name.startswith("linear")])
    saved = keys.strings("modules_to_save")
    swift_common.put_tuner(job, _translated(job, targets), _translated(job, saved))
    # PEFT reaches some families' experts only as parameters, and not by a module's name.
    is_stacked = job.has_experts and not is_target(job.model, r".*\.experts\.(down_proj|w2)")
    if job.draft.get("model.lora.rank") and is_stacked:
        stacks = {"linear_fc1": r".*\.experts\.(gate_)?up_proj", "linear_fc2": "experts.down_proj"}
        adapted = [stack for name, stack in stacks.items() if name in targets.value]
        job.put("model.lora.target_parameters", targets.derive(adapted or None))


def _translated(job: ParsedJob, names: Entry) -> Entry:
    """Return the model's own names for Megatron's. Any other name stays as it is."""
    own = (
        each
        for name in names.value
        for each in _MODULES.get(name, (name,))
        if name not in _MODULES or is_target(job.model, each)
    )
    return names._replace(value=list(dict.fromkeys(own)))


def write(job: ParsedJob, plan: PlannedSettings) -> None:
    """Set the arguments that the plan changes."""
    swift_common.write_samples(job, plan)
    if plan.changes("cluster.ranks") and job.keys.has("train.gpus"):
        job.keys.set(plan["cluster.ranks"], "train.gpus")
    swift_common.write_devices(job, plan)
    write_flags(job, plan, Flags(job.keys, bare_switches=False, lacks=_LACKS))


def _imposed(request: Request) -> Overrides | None:
    decided = megatron.TOOL.imposes(request) or {}
    return None if request.shard_group else decided | {"sharding.options.bucket_size": None}


TOOL = replace(
    megatron.TOOL,
    name="ms-swift",
    detect=detect,
    read=read,
    write=write,
    imposes=_imposed,
    blank=None,
)
