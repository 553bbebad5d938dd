"""This module reads and writes the keys that all tools built on Hugging Face's Trainer share."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from zsim.frameworks.deepspeed.options import BATCH_KEYS
from zsim.gaps import Overrides
from zsim.jobfiles.draft import Entry, first_enabled
from zsim.jobfiles.keys import Keys
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import OPTIONS, PlannedSettings
from zsim.jobfiles.tools import accelerate, ds_config, trainer_run
from zsim.jobfiles.tools.ds_config import DsConfig
from zsim.jobfiles.tools.fsdp_config import fsdp_keys, put_fsdp, write_fsdp
from zsim.jobfiles.tools.tool import Request

FRAMEWORKS = ("ddp", "deepspeed", "fsdp", "fsdp1")
CHECKPOINTING = ("gradient_checkpointing", "activation_checkpointing")
RECOMPUTATIONS = ("none", 0.25, 0.5, "full")
_OPTIMIZERS = {
    "adamw": (
        *("adamw_torch_fused", "adamw_torch", "adamw_hf", "adamw_apex_fused", "adamw_torch_xla"),
        *("adamw_torch_npu_fused", "paged_adamw_32bit"),
    ),
    "adamw-8bit": (
        *("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit", "ao_adamw_8bit"),
    ),
    "adafactor": ("adafactor",),
    "sgd": ("sgd",),
    "muon": ("muon",),
}
OPTIMIZERS = tuple(_OPTIMIZERS)
_LESS_STATE = {"lion", "adagrad", "rmsprop", "galore", "apollo", "4bit", "fp8", "sgd", "came"}
"""An optimizer with one of these words in its name keeps less state than AdamW."""
_UPDATE_IN_BACKWARD = {"lomo", "adalomo", "layerwise"}
"""These keep no gradients either."""
_IMPLEMENTATIONS = {"adamw_torch": "foreach", "adamw_hf": "for-loop"}
ATTENTION_NAMES = {"unfused": "eager", "flash2": "flash_attention_2", "flash3": "flash_attention_3"}
"""These are transformers' names for zsim's kernels. Its own default is PyTorch's."""
_FLASH = re.compile(r"(?:flash[-_]att(?:entio)?n_?|^fa)([23])\b")
"""This finds FlashAttention's version, also in a Hub name such as kernels-community/flash-attn2."""
_COMPILING = ("torch_compile", "torch_compile_backend", "torch_compile_mode")
_NO_HUB = Entry(False, "assumed")
_DDP_OPTIONS = ("find_unused_parameters", "bucket_cap_mb", "static_graph")


@dataclass(frozen=True, kw_only=True)
class TrainerArguments:
    """These are Trainer's arguments, as a tool's own keys and defaults give them."""

    batch: Entry
    accumulation: Entry
    half: Entry
    """Its value is `bf16`, `fp16` or None."""
    optimizer: Entry
    checkpointing: Entry
    loads_bf16: bool = False
    """If true, trainable weights stay in bf16 unless the framework makes a master copy."""
    is_pure: bool = False
    """If true, they stay in bf16 even under FSDP."""
    shard_size: Entry | None = None
    evaluation: Entry | None = None
    """These are the samples that a rank evaluates at once. The default is from Trainer's keys."""
    finds_unused: bool = False
    """If true, DDP looks for unused parameters without recomputation, unless the job says."""


def standard_arguments(job: ParsedJob) -> TrainerArguments:
    """Return the arguments under Trainer's own names, with the defaults of the tool's table."""
    keys = job.keys
    bf16, fp16, adafactor = map(keys.switch, ("bf16", "fp16", "adafactor"))
    if bf16.value and fp16.value and bf16.is_stated and (stated := keys.find("fp16")):
        raise stated.error("Trainer refuses this beside bf16; turn one of them off")
    return TrainerArguments(
        batch=keys.count("per_device_train_batch_size"),
        accumulation=keys.count("gradient_accumulation_steps"),
        half=first_enabled(
            bf16.derive("bf16" if bf16.value else None), fp16.derive("fp16" if fp16.value else None)
        ),
        optimizer=adafactor.derive("adafactor") if adafactor.value else keys.string("optim"),
        checkpointing=keys.switch(*reversed(CHECKPOINTING)),
    )


def put_arguments(job: ParsedJob, arguments: TrainerArguments) -> None:
    """Put the batch, precision, recomputation, optimizer, framework, evaluation and saves."""
    accelerate.read_accelerate(job)
    config = ds_config.ds_config_of(job)
    fsdp = None if config else fsdp_keys(job)
    clip, overridden = job.keys.number("max_grad_norm", default=1.0), list[str]()
    if config:
        arguments, clip = _reconcile(job, config, arguments, clip, overridden)
    job.put("training.micro_batch", job.in_sequences(arguments.batch))
    job.put("training.accumulation", arguments.accumulation)
    in_fsdp = [fsdp.switch("activation_checkpointing")] if fsdp else []
    _put_recompute(job, first_enabled(arguments.checkpointing, *in_fsdp))
    if config:
        job.put("optimizer.name", config.optimizer)
        ds_config.put_ds_config(job, config, overridden)
    elif fsdp:
        put_fsdp(job, fsdp, arguments.shard_size or accelerate.shard_size(job.accelerate))
    else:
        _put_ddp(job, arguments.finds_unused)
    _put_precision(job, arguments, config)
    _put_optimizer(job, arguments.optimizer)
    if fsdp and job.draft.get("optimizer.name") == "muon":
        job.draft.put("optimizer.gather", job.fsdp_dialect.muon_gather, "derived: the tool's Muon")
    job.put_nonempty("optimizer.clip_norm", clip)
    _put_other_keys(job)
    if job.keys.statements:
        trainer_run.put_sampling(job)
        trainer_run.put_evaluation(job, arguments.evaluation or trainer_run.evaluation_batch(job))
        trainer_run.put_saves(job, config)


def _reconcile(
    job: ParsedJob,
    config: DsConfig,
    arguments: TrainerArguments,
    clip: Entry,
    overridden: list[str],
) -> tuple[TrainerArguments, Entry]:
    """Return the arguments and clipping norm, with the ds_config's where Trainer's are unset."""

    table = job.keys.table
    has_own_code = not table or table.unknown_keys == "own"

    def choose(name: str, own_name: str, own: Entry, theirs: Entry) -> Entry:
        """A script may set what its flags leave out, and starts only if that agrees."""
        if theirs.value in (None, own.value):
            return own if own.is_stated or theirs.value is None else theirs
        if job.is_from_file and (own.is_stated or not has_own_code):
            raise config.keys.statements[name][0].error(
                f"Trainer will not start: this is {theirs.value:g}, and its {own_name} is "
                f'{own.value:g}. Write "auto" here, or make them equal'
            )
        if own.is_stated:
            overridden.append(name)
        return own if own.is_stated else theirs

    keys, (whole, each, times) = config.keys, BATCH_KEYS
    total = keys.count(whole)
    batch = choose(each, "per_device_train_batch_size", arguments.batch, keys.count(each))
    steps = choose(times, times, arguments.accumulation, keys.count(times))
    if total.value and not batch.is_stated and not job.keys.statements:
        batch = job.accumulation_for(total, steps.value, whole)
    elif total.value and not steps.is_stated and has_own_code:
        steps = job.accumulation_for(total, batch.value, whole)
    product = Entry(batch.value * steps.value * job.data_ranks, "derived")
    choose(whole, "batch x accumulation x ranks", product, total)
    if job.has_pairs:
        overridden += (name for name in (whole, each) if keys.has(name))
    clip = choose(ds_config.CLIPPING, "max_grad_norm", clip, keys.number(ds_config.CLIPPING))
    own, theirs = arguments.half.value, config.half.value
    if own and theirs and own != theirs and (stated := keys.find(f"{theirs}.enabled")):
        raise stated.error(f'Trainer will not start: it trains in {own}. Write "auto" here')
    return replace(arguments, batch=batch, accumulation=steps), clip


def _put_recompute(job: ParsedJob, checkpointing: Entry) -> None:
    for name in CHECKPOINTING:
        if f"{name}_kwargs" not in job.keys.statements or not job.keys.has(f"{name}_kwargs"):
            continue
        options = job.keys.section(f"{name}_kwargs", job.files)
        if checkpointing.value and (every := options.count("every_n_layers", default=1)).value > 1:
            job.put("training.recompute", every.derive(1 / every.value))
        if checkpointing.value and options.is_on("selective"):
            reason = "the outputs of attention, which TRL then keeps, are not counted"
            job.gap(
                f"{name}_kwargs.selective",
                reason,
                "more",
                extremes=[{"training.recompute": "selective"}],
            )
        if checkpointing.value and options.is_on("offload") and (stated := options.find("offload")):
            job.gap(stated, "offloaded activations are not modelled", "less")
    job.put("training.recompute", checkpointing.derive("full" if checkpointing.value else "none"))


def _put_ddp(job: ParsedJob, finds_unused: bool) -> None:
    kind = accelerate.distributed_type(job.accelerate)
    origin = (
        kind.derive(None).origin if kind.value else "derived: neither DeepSpeed nor FSDP is named"
    )
    if job.data_ranks < job.draft.get("cluster.ranks"):
        job.draft.choose_framework("generic", f"{origin}; nothing is sharded")
        job.draft.put("sharding.stage", 0, origin)
        return
    job.draft.choose_framework("ddp", origin)
    keys = job.keys
    if job.data_ranks == 1:
        return
    if keys.statements:
        default = finds_unused and job.draft.get("training.recompute") == "none"
        looks = keys.switch("ddp_find_unused_parameters", default=default)
        job.put("sharding.options.find_unused_parameters", looks)
    job.put("sharding.options.bucket_cap_mb", keys.number("ddp_bucket_cap_mb"))
    job.put("sharding.options.static_graph", keys.switch("ddp_static_graph", default=None))


def _put_precision(job: ParsedJob, arguments: TrainerArguments, config: DsConfig | None) -> None:
    stated = [arguments.half, accelerate.mixed_precision(job.accelerate)]
    half = (
        first_enabled(config.half, *stated)
        if config and config.half.value
        else first_enabled(*stated)
    )
    framework = job.draft.get("sharding.framework")
    is_replicated = framework in ("ddp", "generic")
    stays_bf16 = arguments.loads_bf16 and not job.draft.get("model.lora.rank")
    if config and half.value:
        enabled = config.keys.switch(f"{half.value}.enabled")
        if enabled.is_stated and not config.half.value:
            half = enabled.derive(None)
    if not config and (arguments.is_pure or (stays_bf16 and (is_replicated or not half.value))):
        job.draft.put("training.precision", "bf16-true", "derived: the weights are loaded in bf16")
    elif half.value:
        layout = "autocast" if is_replicated else "master"
        job.put("training.precision", half.derive(f"{half.value}-{layout}"))
    else:
        job.put("training.precision", half.derive("fp32"))


def _put_optimizer(job: ParsedJob, optimizer: Entry) -> None:
    if job.draft.get("optimizer.name"):
        return
    spelling = optimizer.value.lower()
    name = next((name for name, own in _OPTIMIZERS.items() if spelling in own), None)
    if name is None:
        name = "adamw-8bit" if spelling.endswith(("8bit", "4bit", "fp8")) else "adamw"
        _doubt_optimizer(job, optimizer.value, name)
    job.put("optimizer.name", optimizer.derive(name))
    job.put("optimizer.implementation", optimizer.derive(_IMPLEMENTATIONS.get(spelling)))
    if spelling.startswith("paged_adamw"):
        job.put("optimizer.paged", optimizer.derive(True))


def _doubt_optimizer(job: ParsedJob, spelling: str, simulated: str) -> None:
    """Make a gap of an optimizer that zsim lacks, with the direction that its state gives."""
    words, key = set(spelling.lower().split("_")), job.keys.find("optim", "optimizer") or "optim"
    reason = f"{spelling} is not modelled, so {simulated} is simulated"
    if words & _UPDATE_IN_BACKWARD:
        job.gap(key, reason, "less", settled_by=["optimizer.name"])
    elif words & _LESS_STATE:
        bound = [{"optimizer.name": "sgd"}]
        job.gap(key, reason, "less", settled_by=["optimizer.name"], extremes=bound)
    else:
        job.gap(key, reason, "either", settled_by=["optimizer.name"])


def _put_other_keys(job: ParsedJob) -> None:
    keys, draft = job.keys, job.draft
    if job.degree("tensor") > 1:
        draft.put("parallel.sequence", False, "derived: transformers' tensor plans do not use it")
    if job.degree("context") > 1 and draft.get("sharding.framework") == "deepspeed":
        draft.put(
            "parallel.context_exchange", "all-to-all", "assumed: zsim's DeepSpeed has no ring"
        )
    read = (name for name in _COMPILING if not keys.table or keys.table.keys[name].role == "read")
    compiles = next(filter(keys.is_on, read), None)
    job.put("training.compile", keys.get(object, compiles or _COMPILING[0]).derive(bool(compiles)))
    job.put("training.attention", attention_of(keys))
    if keys.is_on("label_smoothing_factor"):
        job.put("training.loss", keys.number("label_smoothing_factor").derive("smoothed"))
    if draft.get("training.precision") == "fp32" and keys.is_on("tf32"):
        job.gap("tf32", "products are timed in full fp32", "same")
    if keys.statements:
        job.put("checkpoint.timeout", keys.count("ddp_timeout", default=1800))
    if keys.is_on("use_cpu") and (stated := keys.find("use_cpu")):
        raise stated.error("this job trains on CPUs, and zsim simulates only GPUs")


def attention_of(keys: Keys) -> Entry:
    """Return zsim's name for the stated attention, or None for the device's usual kernel."""
    stated = keys.string("attn_implementation", "flash_attn", "attn_impl", default="")
    if flash := _FLASH.search(name := stated.value.lower()):
        return stated.derive(f"flash{flash[1]}")
    return stated.derive("unfused" if name in ("eager", "disabled") else None)


def doubt_sharding(job: ParsedJob) -> None:
    """Make a gap of a recipe for several ranks that leaves its sharding to the launch command."""
    is_launched = job.program or accelerate.distributed_type(job.accelerate).value
    if job.draft.get("sharding.framework") == "ddp" and job.data_ranks > 1 and not is_launched:
        job.gap(
            "accelerate_config",
            "the recipe names no sharding, so DDP is taken, but its launch command may shard",
            "less",
            settle="Give the launch command's file with --accelerate or --deepspeed.",
            settled_by=["sharding", "sharding.framework"],
        )


def _liger_switches(job: ParsedJob) -> dict[str, str]:
    """Return Liger's switch for each of zsim's kernels."""
    family = job.model.architecture and job.model.architecture.family
    activation = "geglu" if str(family).startswith("gemma") else "swiglu"
    return {"norm": "rms_norm", "rotary": "rope", "activation": activation}


def put_kernels(job: ParsedJob, switches: dict[str, Entry], origin: Entry) -> None:
    """Put which kernels are fused, given a switch for each."""
    eager = [kernel for kernel, switch in switches.items() if not switch.value]
    job.put("training.kernels", origin.derive("eager" if eager == list(switches) else "fused"))
    if 0 < len(eager) < len(switches):
        job.put("training.eager_kernels", switches[eager[0]].derive(eager))


def put_liger(job: ParsedJob, liger: Entry, hub: Entry = _NO_HUB) -> None:
    """Put the kernels and the loss of `liger_kernel_config`, if `liger` is on.

    With `hub`, transformers has fetched kernels for norms and rotary positions already.
    """
    if not liger.value:
        job.put_if(hub, "training.kernels", "hub")
        return
    parts = job.keys.section("liger_kernel_config", job.files)
    switches = {k: parts.switch(name, default=True) for k, name in _liger_switches(job).items()}
    if not any(switch.value for switch in switches.values()):
        job.put_if(hub, "training.kernels", "hub")
    switches |= {kernel: hub for kernel in ("norm", "rotary") if hub.value}
    put_kernels(job, switches, liger)
    in_place = parts.switch("cross_entropy").value
    if parts.switch("fused_linear_cross_entropy", default=not in_place).value:
        job.put("training.loss", liger.derive("fused"))
    job.put("training.loss", liger.derive("in-place" if in_place else "full"))


def imposed(request: Request, in_bf16: Collection[str] = ()) -> Overrides | None:
    """Return what Trainer decides for a plan, or None if it has no keys for it.

    Under the frameworks of `in_bf16`, the tool trains all weights in bf16 with no master copy.
    """
    job, framework, precision = request.job, request.framework, request.job.workload.precision
    is_by_node = framework == "fsdp1" and request.shard_group == job.cluster.ranks_per_node
    reads_logits = request.has_pairs or job.workload.loss in ("log-probs", "smoothed")
    if request.loss != job.workload.loss and reads_logits:
        return None
    if request.shard_group and not is_by_node:
        return None
    decided: Overrides = {}
    if not request.edits_own_file and request.loss not in ("fused", "tiled"):
        decided |= {"training.kernels": "hub", "training.eager_kernels": None}
    if framework == "ddp":
        decided[f"{OPTIONS}gradient_as_bucket_view"] = False
    if framework == job.settings.sharding.framework or precision.compute == "fp32":
        return decided
    if framework in in_bf16 and precision.compute == "bf16" and not job.model.frozen:
        is_wide = precision.master or precision.parameter == "fp32"
        return None if is_wide else decided | {"training.precision": "bf16-true"}
    if framework != "ddp":
        decided["training.precision"] = f"{precision.compute}-master"
    return decided


def can_set(framework: str, key: str, value: Any) -> bool:
    """Return whether Trainer has a key for this setting of the evaluation or the checkpoints."""
    if key == "checkpoint.start":
        return value == "one-rank" and framework in ("fsdp", "fsdp1")
    is_gather = key == "checkpoint.gather_on_save" and framework == "deepspeed"
    return is_gather or key == "evaluation.micro_batch"


def write_arguments(
    job: ParsedJob, plan: PlannedSettings, batch_key: str, optimizer_key: str = "optim"
) -> None:
    """Write the batch, precision, optimizer, compilation and framework."""
    keys, per_sample = job.keys, 2 if job.has_pairs else 1
    batch = max(1, plan["training.micro_batch"] // per_sample)
    if plan.changes("training.micro_batch", "training.accumulation"):
        keys.set(batch, batch_key)
        sequences = plan["training.micro_batch"] * plan["training.accumulation"]
        keys.set(max(1, sequences // (per_sample * batch)), "gradient_accumulation_steps")
    compute = plan.job.workload.precision.compute
    before = str(plan.original.get("training.precision"))
    is_stated = before != "bf16-true" and before.startswith(compute)
    if plan.changes("training.precision") and not is_stated:
        for dtype in ("bf16", "fp16"):
            if dtype in (compute, "bf16") or keys.has(dtype):
                keys.set(dtype == compute, dtype)
    if plan.changes("optimizer.name", "optimizer.implementation"):
        spelling = _OPTIMIZERS.get(plan["optimizer.name"], _OPTIMIZERS["adamw"])[0]
        if plan["optimizer.name"] == "adamw" and plan["optimizer.implementation"] != "fused":
            spelling = "adamw_torch"
        keys.set(spelling, optimizer_key)
    if plan.changes("optimizer.clip_norm"):
        keys.set(plan["optimizer.clip_norm"] or 0, "max_grad_norm")
    if plan["training.compile"] != plan.original.get("training.compile", False):
        keys.set(plan["training.compile"], "torch_compile")
    _write_framework(job, plan, batch)
    trainer_run.write_run(job, plan)


def _write_framework(job: ParsedJob, plan: PlannedSettings, batch: int) -> None:
    framework, keys = plan["sharding.framework"], job.keys
    if framework != "deepspeed" and ds_config.ds_config_of(job):
        keys.set(None, "deepspeed")
        accelerate.leave_sharding_to_trainer(job.accelerate)
    if framework not in ("fsdp", "fsdp1") and fsdp_keys(job):
        for name in ("fsdp", "fsdp_config", "fsdp_version"):
            keys.set(None, name)
        accelerate.leave_sharding_to_trainer(job.accelerate)
    if framework == "deepspeed":
        ds_config.write_ds_config(job, plan, batch)
    elif framework in ("fsdp", "fsdp1"):
        write_fsdp(job, plan)
    elif framework == "ddp" and plan.changes("sharding.", "training.recompute"):
        for name in _DDP_OPTIONS:
            value = plan.option(name)
            if value or name == "find_unused_parameters" or keys.has(f"ddp_{name}"):
                keys.set(round(value) if isinstance(value, float) else value, f"ddp_{name}")


def write_checkpointing(
    job: ParsedJob, plan: PlannedSettings, key: str = "", is_inverted: bool = False
) -> None:
    """Write the recomputation, rounded up to what the tool can do so that the job still fits."""
    recompute, keys = plan["training.recompute"], job.keys
    fsdp = fsdp_keys(job)
    in_fsdp = fsdp is not None and fsdp.is_on("activation_checkpointing")
    keeps_fsdp = plan["sharding.framework"] in ("fsdp", "fsdp1")
    if not plan.changes("training.recompute") and (keeps_fsdp or not in_fsdp):
        return
    is_on = recompute != "none"
    has_shares = not key and keys.document.holds_json
    every = int(1 / recompute) if isinstance(recompute, float) and has_shares else 1
    if fsdp and in_fsdp and keeps_fsdp:
        if is_on and every == 1:
            return
        fsdp.set(False, "activation_checkpointing")
    keys.set(is_on != is_inverted, *([key] if key else CHECKPOINTING))
    stated = (n for n in CHECKPOINTING if {n, f"{n}_kwargs"} & keys.statements.keys())
    name = next(stated, CHECKPOINTING[0])
    if every > 1:
        job.launch_notes.append("every_n_layers needs transformers 5.")
    if every > 1 or keys.has(f"{name}_kwargs"):
        options = keys.section(f"{name}_kwargs", job.files)
        options.set(every if every > 1 else None, "every_n_layers")


def write_liger(job: ParsedJob, plan: PlannedSettings) -> None:
    """Write the plan's kernels and loss as Liger's switches."""
    if not plan.changes("training.kernels", "training.loss"):
        return
    is_fused, loss = plan["training.kernels"] == "fused", plan["training.loss"]
    uses_it = is_fused or loss in ("fused", "chunked", "in-place")
    if uses_it or job.keys.has("use_liger_kernel"):
        job.keys.set(uses_it, "use_liger_kernel")
    # Trainer's parser takes no such mapping as a flag, so a script gets all of Liger or none.
    if uses_it and (job.keys.document.syntax != "script" or job.keys.has("liger_kernel_config")):
        parts = job.keys.section("liger_kernel_config", job.files)
        for kernel, name in _liger_switches(job).items():
            parts.set(None if plan.fuses(kernel) else False, name)
        parts.set(False if loss in ("full", "in-place") else None, "fused_linear_cross_entropy")
        parts.set(True if loss == "in-place" else None, "cross_entropy")
