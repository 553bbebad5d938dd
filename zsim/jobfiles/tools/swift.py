"""This module reads and writes `swift sft`, `pt` and `rlhf`, ms-swift's Trainer commands."""

import json
import math
import re
from dataclasses import replace

from zsim.gaps import Overrides
from zsim.io.errors import ScenarioError
from zsim.jobfiles.draft import Entry
from zsim.jobfiles.fsdp_dialects import SWIFT
from zsim.jobfiles.keys import Keys, Statement, named_document
from zsim.jobfiles.launchers import LaunchSize, launch_size
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings
from zsim.jobfiles.shell.unknown import first_unknown
from zsim.jobfiles.tools import adapters, swift_common, trainer_core, trainer_run
from zsim.jobfiles.tools.ds_config import ON_HOST, supply_built_in
from zsim.jobfiles.tools.tool import Request, Tool

_DEFAULT_GLOBAL_BATCH = 16
_OFFLOAD = {"offload_optimizer": ON_HOST}
_BUCKET = {"reduce_bucket_size": 200_000_000}
_STAGE_THREE = dict.fromkeys(
    ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"),
    "auto",
) | {"stage3_gather_16bit_weights_on_model_save": True}
_BUILT_IN: dict[str, dict[str, object]] = {
    **{f"zero{stage}": {"stage": stage, **_BUCKET} for stage in range(3)},
    "zero2_offload": {"stage": 2, **_BUCKET, **_OFFLOAD},
    "zero3": {"stage": 3, **_STAGE_THREE},
    "zero3_offload": {"stage": 3, **_STAGE_THREE, **_OFFLOAD, "offload_param": ON_HOST},
}
_FSDP = ("fsdp", "fsdp1")
_FSDP_OPTIONS = "full_shard auto_wrap"
_FSDP2 = {
    "fsdp_version": 2,
    "reshard_after_forward": True,
    "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "cpu_ram_efficient_loading": True,
    "state_dict_type": "SHARDED_STATE_DICT",
    "activation_checkpointing": True,
}
_FLASH = {"flash_attn": "flash2", **{f"flash_attention_{n}": f"flash{n}" for n in (2, 3)}}


def detect(job: ParsedJob) -> bool:
    """Return whether the job is one of the command `swift`."""
    return (swift_common.command_of(job) or [""])[0] == "swift"


def read(job: ParsedJob) -> None:
    """Fill in the draft scenario from ms-swift's arguments."""
    keys = job.keys
    swift_common.use_table(job, "swift")
    is_given = job.draft.get("cluster.ranks") is not None
    job.put_cluster(job.put_model("model"), _ray_size(job))
    processes = job.draft.get("cluster.ranks") if is_given else _put_device_map(job)
    saved = _with_embedding(job, keys.strings("modules_to_save"))
    swift_common.put_tuner(job, _with_embedding(job, swift_common.stated_targets(job)), saved)
    _put_quantization(job)
    _put_attention(job)
    swift_common.put_length(job)
    _put_optimizer(job)
    if keys.is_on("fsdp") and keys.is_on("deepspeed"):
        raise ScenarioError("ms-swift will not start: deepspeed is on too; keep one", "fsdp")
    _open_deepspeed(job)
    _open_fsdp(job)
    trainer_core.put_arguments(job, _arguments(job, processes))
    trainer_core.put_liger(job, keys.switch("use_liger_kernel"))
    unit = job.draft.get("training.micro_batch") * job.data_ranks
    swift_common.put_rollout(job, unit, job.draft.get("training.accumulation"))
    _doubt_logits(job)
    swift_common.doubt_tower_recomputation(job, job.draft.get("training.recompute") == "full")
    if job.data_ranks > 1 and not (job.program or keys.is_on("deepspeed") or keys.is_on("fsdp")):
        reason = "the command line may add --deepspeed or --fsdp to this file"
        job.gap("deepspeed", reason, "less", settle="Give the script that starts it.")


def _arguments(job: ParsedJob, processes: int) -> trainer_core.TrainerArguments:
    keys, arguments = job.keys, trainer_core.standard_arguments(job)
    if not arguments.accumulation.is_stated:
        steps = math.ceil(_DEFAULT_GLOBAL_BATCH / (arguments.batch.value * processes))
        arguments = replace(arguments, accumulation=arguments.accumulation.derive(steps))
    dtype = keys.choice(("bfloat16", "float16", "float32"), "torch_dtype", default="bfloat16")
    half = "bf16" if dtype.value == "bfloat16" else "fp16"  # Weights in fp32 get fp16 autocast.
    if not arguments.half.value and not keys.has(half):
        arguments = replace(arguments, half=dtype.derive(half))
    has_master = job.draft.get("model.lora.rank") or keys.is_on("deepspeed") or keys.is_on("fsdp")
    if dtype.value == "float16" and arguments.half.value == "fp16" and not has_master:
        message = "the first step stops, since PyTorch cannot unscale fp16 gradients; use float32"
        raise ScenarioError(message, "torch_dtype")
    if job.draft.get("model.lora.rank") and dtype.value == "float32":
        job.put("model.frozen_dtype", dtype.derive("fp32"))
    strategy = "eval_strategy" if keys.has("eval_strategy") else "save_strategy"
    evaluates = swift_common.evaluates(job) and (keys.is_on(strategy) or not keys.has(strategy))
    batch = keys.count("per_device_eval_batch_size")
    evaluation = batch if evaluates else batch.derive(None)
    return replace(arguments, loads_bf16=dtype.value == "bfloat16", evaluation=evaluation)


def _ray_size(job: ParsedJob) -> LaunchSize | None:
    """Return the GPUs that `device_groups` gives to Ray's workers."""
    if not job.keys.switch("use_ray").value:
        return None
    groups = job.keys.section("device_groups", job.files)
    named = [name for name in groups.statements if name.endswith(".ranks")]
    if len(named) != 1:
        return None
    ranks = groups.get(object, named[0])
    if isinstance(ranks.value, list | int):
        return LaunchSize(
            ranks.derive(ranks.value if isinstance(ranks.value, int) else len(ranks.value))
        )
    span = re.fullmatch(r"list\(range\((?:(\d+),)?(\d+)\)\)", str(ranks.value).replace(" ", ""))
    return LaunchSize(ranks.derive(int(span[2]) - int(span[1] or 0))) if span else None


def _put_device_map(job: ParsedJob) -> int:
    """Put a pipeline where a process sees several GPUs, and return the number of processes."""
    keys, draft, launcher = job.keys, job.draft, job.launcher
    variables = job.variables
    ranks: int = draft.get("cluster.ranks")
    visible = variables.find("CUDA_VISIBLE_DEVICES")
    if not visible or first_unknown(visible.value) or keys.is_on("use_ray"):
        return ranks
    size = launch_size(launcher, job.accelerate)
    is_launched = launcher.name not in ("swift", "") or variables.has("NPROC_PER_NODE")
    per_node = (size.per_node.value or ranks) if is_launched else 1
    processes = ranks if is_launched else size.nodes.value or 1
    each, placed = len(visible.value.split(",")) // per_node, keys.string("device_map").value
    if each < 2 or variables.is_on("SWIFT_SINGLE_DEVICE_MODE"):
        return ranks
    if name := next(filter(keys.is_on, ("deepspeed", "fsdp", "use_liger_kernel")), None):
        raise ScenarioError(
            f"ms-swift will not start: each process sees {each} GPUs and deals its layers over "
            f"them with a device_map, which {name} refuses. Set NPROC_PER_NODE to their number",
            name,
        )
    origin = f"derived from {visible.place}"
    draft.entries["cluster.ranks"] = Entry(processes * each, origin)
    draft.entries["cluster.ranks_per_node"] = Entry(per_node * each, origin)
    draft.put("parallel.pipeline", each, origin)
    job.gap(
        "device_map",
        f"each process deals its layers over {each} GPUs, which then work one at a time; zsim "
        f"simulates a pipeline, which holds more and is up to {each} times as fast",
        "less" if placed in (None, "auto", "balanced") else "either",
        settle="For a replica on each GPU, set NPROC_PER_NODE to their number.",
    )
    return processes


def _with_embedding(job: ParsedJob, names: Entry) -> Entry:
    """Return the names with the model's own for `all-embedding`."""
    tables = [m.name.rpartition(".")[2] for m in job.model.modules if m.kind == "embedding"]
    own = [each for name in names.value for each in (tables if name == "all-embedding" else [name])]
    return names._replace(value=own)


def _put_quantization(job: ParsedJob) -> None:
    keys = job.keys
    if not (method := keys.string("quant_method")).value:
        return  # ms-swift passes over `quant_bits` alone.
    is_float = method.value == "fp8" or keys.string("quant_bits").value == "float8"
    bits = method.derive(8) if is_float else keys.count("quant_bits")
    if method.value != "bnb":
        reason = f"{method.value}'s weights are simulated as bitsandbytes stores them"
        job.gap(method.key, reason, "either")
    elif not bits.value:
        raise ScenarioError("ms-swift will not start: bnb needs quant_bits", "quant_bits")
    adapters.put_quantization(job, bits, keys.switch("bnb_4bit_use_double_quant"))


def _put_attention(job: ParsedJob) -> None:
    keys = job.keys
    kernel = keys.string("attn_impl", default="")
    job.put("training.attention", kernel.derive(_FLASH.get(kernel.value)))
    for name in ("packing", "padding_free"):
        if keys.switch(name).value and not kernel.value.startswith("flash_att"):
            raise ScenarioError("ms-swift will not start: this needs --attn_impl flash_attn", name)
    if (split := keys.count("sequence_parallel_size")).value > 1:
        job.put("parallel.context", split)
        job.put("parallel.context_exchange", split.derive("all-to-all"))
        if (sizes := job.model.architecture) and sizes.kv_heads % split.value:
            reason = "the ranks beyond the key heads form a ring, and are timed as an all-to-all"
            job.gap(split.key, reason, "same")


def _put_optimizer(job: ParsedJob) -> None:
    """Put ms-swift's own optimizers. The others only set Trainer's learning rates."""
    name = job.keys.string("optimizer")
    if name.value in ("muon", "muonclip"):
        job.put("optimizer.name", name.derive("muon"))
    elif name.value == "galore":
        job.gap(name.key, "GaLore's projected optimizer state is not modelled", "less")
    elif name.value not in (None, "default", "lorap", "multimodal"):
        job.gap(
            name.key, f"{name.value} is a plugin, so Trainer's optimizer is simulated", "either"
        )


def _open_deepspeed(job: ParsedJob) -> None:
    """Supply the ds_config that comes with ms-swift, for a name such as `--deepspeed zero2`."""
    if (stated := job.keys.find("deepspeed")) and (zero := _BUILT_IN.get(str(stated.value))):
        supply_built_in(job, stated.value, zero | {"overlap_comm": False})


def _open_fsdp(job: ParsedJob) -> None:
    """Replace `fsdp`, which names a file that holds Trainer's `fsdp` and `fsdp_config`, by them."""
    keys = job.keys
    if not (keys.is_on("fsdp") and (stated := keys.find("fsdp"))):
        return
    built_in = {"fsdp": _FSDP_OPTIONS, "fsdp_config": _FSDP2}
    job.files.replaced.setdefault("fsdp2", json.dumps(built_in, indent=2))
    file = Keys.from_document(named_document(stated, job.files, "json"))
    keys.statements = {n: s for n, s in keys.statements.items() if not n.startswith("fsdp")}
    keys.statements |= {n: s for n, s in file.statements.items() if n.startswith("fsdp")}
    keys.add("fsdp", Statement(_FSDP_OPTIONS, file.document, ("fsdp",)))
    keys.add("fsdp", stated)  # It is last, so that only removing the key reaches it.


def _doubt_logits(job: ParsedJob) -> None:
    """Make a gap of the logits that ms-swift spares by default: those of the prompt."""
    keeps_some = job.keys.switch("use_logits_to_keep", default=job.degree("context") == 1).value
    has_logits = job.draft.get("training.loss") != "fused" and not job.draft.get(
        "model.head.labels"
    )
    if keeps_some and has_logits and swift_common.subcommand(job) != "pt":
        job.gap(
            "use_logits_to_keep",
            "only the answers' tokens get logits, and their share of a sample is unknown",
            "less",
            settled_by=["training.loss"],
            extremes=[{"training.loss": "fused"}],
        )


def write(job: ParsedJob, plan: PlannedSettings) -> None:
    """Set the keys that the plan changes."""
    keys = job.keys
    swift_common.write_samples(job, plan)
    if plan.changes("parallel.context"):
        keys.set(plan["parallel.context"], "sequence_parallel_size")
    if plan.changes("training.attention"):
        names = {"unfused": "eager", "flash2": "flash_attn", "flash3": "flash_attention_3"}
        keys.set(names.get(plan["training.attention"], "sdpa"), "attn_impl")
    if plan.changes("cluster.ranks"):  # Its default follows the ranks.
        keys.set(plan["training.accumulation"], "gradient_accumulation_steps")
    swift_common.write_devices(job, plan)
    trainer_run.write_batching(job, plan, {"pack": "packing", "padding-free": "padding_free"})
    if lora := adapters.added_lora(job, plan):
        keys.set("lora", "tuner_type")
        keys.set(lora.rank, "lora_rank")
    if bits := adapters.changed_bits(job, plan):
        keys.set("bnb", "quant_method")
        keys.set(bits, "quant_bits")
    _switch_fsdp(job, plan)
    trainer_core.write_arguments(job, plan, "per_device_train_batch_size")
    trainer_core.write_checkpointing(job, plan)
    trainer_core.write_liger(job, plan)
    if plan["sharding.framework"] in _FSDP:
        _name_fsdp_file(keys)


def _name_fsdp_file(keys: Keys) -> None:
    """Keep the file's switch as words, and name the built-in file where that needs no change."""
    switch, *_, named = keys.statements["fsdp"]
    switch.document.edits.pop(switch.path, None)
    keys.set(_FSDP_OPTIONS, "fsdp")
    if not switch.document.edits and named.line is None:
        named.document.edits[named.path] = named.value


def _switch_fsdp(job: ParsedJob, plan: PlannedSettings) -> None:
    """Name the built-in FSDP file for Trainer's writer to edit, or drop the job's own."""
    keys, is_planned = job.keys, plan["sharding.framework"] in _FSDP
    if is_planned and not keys.is_on("fsdp"):
        path = ("--fsdp",) if keys.document.syntax == "script" else ("fsdp",)
        keys.statements["fsdp"] = [Statement("fsdp2", keys.document, path)]
        _open_fsdp(job)
        keys.set(plan["training.recompute"] == "full", "fsdp_config.activation_checkpointing")
    elif not is_planned and keys.is_on("fsdp"):
        named = keys.statements["fsdp"][-1]
        named.document.edits[named.path] = None
        if keys.is_on("fsdp_config.activation_checkpointing"):
            keys.set(plan["training.recompute"] != "none", "gradient_checkpointing")
        keys.statements = {n: s for n, s in keys.statements.items() if not n.startswith("fsdp")}


def _imposed(request: Request) -> Overrides | None:
    decided = trainer_core.imposed(request, in_bf16=["ddp"])
    ulysses = {"parallel.context_exchange": "all-to-all"} if request.dims.context > 1 else {}
    return None if decided is None else decided | ulysses


TOOL = Tool(
    name="ms-swift",
    detect=detect,
    read=read,
    write=write,
    frameworks=trainer_core.FRAMEWORKS,
    imposes=_imposed,
    can_set=trainer_core.can_set,
    degrees=("context",),
    recomputations=trainer_core.RECOMPUTATIONS,
    losses=("full", "in-place", "fused"),
    fsdp_dialect=SWIFT,
)
