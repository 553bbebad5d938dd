"""What every tool that is built on Hugging Face's Trainer shares."""

from dataclasses import dataclass, replace

from zsim.jobfiles.draft import Entry, first_on
from zsim.jobfiles.reading import Reading
from zsim.jobfiles.tools import accelerate, ds_config
from zsim.jobfiles.tools.ds_config import DsConfig
from zsim.jobfiles.tools.fsdp_config import fsdp_keys, put_fsdp

FRAMEWORKS = ("ddp", "deepspeed", "fsdp", "fsdp1")
CHECKPOINTING = ("gradient_checkpointing", "activation_checkpointing")
RECOMPUTATIONS = ("none", 0.25, 0.5, "full")
OPTIMIZERS = {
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
_ONE_STATE = ("lion_32bit", "paged_lion_32bit", "adagrad", "rmsprop", "rmsprop_bnb")
_IMPLEMENTATIONS = {"adamw_torch": "foreach", "adamw_hf": "for-loop"}
_ATTENTION = {
    "eager": "unfused",
    "disabled": "unfused",
    **dict.fromkeys(("flash_attention_2", "fa2"), "flash2"),
    **dict.fromkeys(("flash_attention_3", "fa3"), "flash3"),
}
_UNMODELLED = {
    "auto_find_batch_size": "a batch that shrinks until it fits",
    "activation_offloading": "offloaded activations",
    "gradient_checkpointing_kwargs.offload": "offloaded activations",
    "activation_checkpointing_kwargs.offload": "offloaded activations",
    "label_smoothing_factor": "label smoothing's second pass over the logits",
    "torch_empty_cache_steps": "emptying the allocator's cache",
    "use_cpu": "training on CPUs",
}


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """Trainer's, as a tool's own keys and defaults give them."""

    batch: Entry
    accumulation: Entry
    half: Entry
    """`bf16`, `fp16` or None."""
    optimizer: Entry
    checkpointing: Entry
    loads_bf16: bool = False
    """The trainable weights stay in bf16 unless the framework makes a master copy."""
    is_pure: bool = False
    """They do so even under FSDP."""
    shard_size: Entry | None = None


def usual_arguments(job: Reading, batch: int = 8, checkpoints: bool = False) -> Arguments:
    keys = job.keys
    bf16, fp16 = keys.switch("bf16"), keys.switch("fp16")
    return Arguments(
        batch=keys.count("per_device_train_batch_size", default=batch),
        accumulation=keys.count("gradient_accumulation_steps", default=1),
        half=first_on(
            bf16.gives("bf16" if bf16.value else None), fp16.gives("fp16" if fp16.value else None)
        ),
        optimizer=keys.word("optim", default="adamw_torch_fused"),
        checkpointing=keys.switch(*CHECKPOINTING, default=checkpoints),
    )


def put_arguments(job: Reading, arguments: Arguments) -> None:
    """The batch, precision, recomputation, optimizer and framework."""
    accelerate.read_accelerate(job)
    config = ds_config.ds_config_of(job)
    fsdp = None if config else fsdp_keys(job)
    clip, set_aside = job.keys.number("max_grad_norm", default=1.0), list[str]()
    if config:
        arguments, clip = _agreed(job, config, arguments, clip, set_aside)
    batch = arguments.batch
    if job.has_pairs:
        batch = Entry(2 * batch.value, f"{batch.gives(0).origin}; a pair is two sequences")
    job.put("training.micro_batch", batch)
    job.put("training.accumulation", arguments.accumulation)
    in_fsdp = [fsdp.switch("activation_checkpointing")] if fsdp else []
    _put_recompute(job, first_on(arguments.checkpointing, *in_fsdp))
    if config:
        job.put("optimizer.name", config.optimizer)
        ds_config.put_ds_config(job, config, set_aside)
    elif fsdp:
        put_fsdp(job, fsdp, arguments.shard_size or accelerate.shard_size(job.accelerate))
    else:
        _put_ddp(job)
    _put_precision(job, arguments, config)
    _put_optimizer(job, arguments.optimizer)
    job.put("optimizer.clip_norm", clip._replace(value=clip.value or None))
    _put_the_rest(job)


def _agreed(
    job: Reading, config: DsConfig, arguments: Arguments, clip: Entry, set_aside: list[str]
) -> tuple[Arguments, Entry]:
    """A number in the ds_config counts where Trainer's key is left out."""

    def settled(name: str, own: Entry, theirs: Entry) -> Entry:
        if theirs.value in (None, own.value):
            return own if own.is_stated or theirs.value is None else theirs
        if job.keys.stated:
            job.draft.warnings.append(
                f"Trainer will not start: DeepSpeed's {name} is {theirs.value:g} and its own is "
                f'{own.value:g}. Write "auto" there, or make them equal.'
            )
        if own.is_stated:
            set_aside.append(name)
        return own if own.is_stated else theirs

    keys, total = config.keys, config.keys.count(ds_config.TOTAL)
    batch = settled(ds_config.MICRO_BATCH, arguments.batch, keys.count(ds_config.MICRO_BATCH))
    steps = settled(
        ds_config.ACCUMULATION, arguments.accumulation, keys.count(ds_config.ACCUMULATION)
    )
    if total.value and not batch.is_stated and not job.keys.stated:
        batch = job.accumulation_for(total, steps.value, ds_config.TOTAL)
    elif total.value and not steps.is_stated:
        steps = job.accumulation_for(total, batch.value, ds_config.TOTAL)
    settled(ds_config.TOTAL, Entry(batch.value * steps.value * job.data_ranks, "derived"), total)
    if job.has_pairs:
        set_aside += (name for name in (ds_config.TOTAL, ds_config.MICRO_BATCH) if keys.has(name))
    clip = settled(ds_config.CLIPPING, clip, keys.number(ds_config.CLIPPING))
    return replace(arguments, batch=batch, accumulation=steps), clip


def _put_recompute(job: Reading, checkpointing: Entry) -> None:
    for name in CHECKPOINTING:
        options = (
            job.keys.section(f"{name}_kwargs", job.files)
            if job.keys.has(f"{name}_kwargs")
            else None
        )
        if (
            options
            and checkpointing.value
            and (every := options.count("every_n_layers", default=1)).value > 1
        ):
            job.put("training.recompute", every.gives(1 / every.value))
    job.put("training.recompute", checkpointing.gives("full" if checkpointing.value else "none"))


def _put_ddp(job: Reading) -> None:
    kind = accelerate.distributed_type(job.accelerate)
    origin = (
        kind.gives(None).origin if kind.value else "derived: neither DeepSpeed nor FSDP is named"
    )
    if job.draft.get("cluster.ranks") == 1 or job.data_ranks < job.draft.get("cluster.ranks"):
        job.draft.choose_framework("generic", f"{origin}; nothing is sharded")
        job.draft.put("sharding.stage", 0, origin)
        return
    job.draft.choose_framework("ddp", origin)
    keys = job.keys
    if keys.stated:
        looks = job.draft.get("training.recompute") == "none" and keys.tool in ("Trainer", "TRL")
        job.put(
            "sharding.options.find_unused_parameters",
            keys.switch("ddp_find_unused_parameters", default=looks),
        )
    job.put("sharding.options.bucket_cap_mb", keys.number("ddp_bucket_cap_mb"))
    job.put("sharding.options.static_graph", keys.switch("ddp_static_graph", default=None))


def _put_precision(job: Reading, arguments: Arguments, config: DsConfig | None) -> None:
    stated = [arguments.half, accelerate.mixed_precision(job.accelerate)]
    half = first_on(config.half, *stated) if config and config.half.value else first_on(*stated)
    framework = job.draft.get("sharding.framework")
    is_replicated = framework in ("ddp", "generic")
    stays_bf16 = arguments.loads_bf16 and not job.draft.get("model.lora.rank")
    if config and half.value and config.keys.switch(f"{half.value}.enabled").is_stated:
        half = (
            half if config.half.value else config.keys.switch(f"{half.value}.enabled").gives(None)
        )
    if not config and (arguments.is_pure or (stays_bf16 and (is_replicated or not half.value))):
        job.draft.put("training.precision", "bf16-true", "derived: the weights are loaded in bf16")
    elif half.value:
        layout = "autocast" if is_replicated else "master"
        job.put("training.precision", half.gives(f"{half.value}-{layout}"))
    else:
        job.put("training.precision", half.gives("fp32"))
        if not job.keys.has("bf16"):
            job.draft.notes.append(
                "Does the script turn on bf16 itself? No file does, so fp32 is assumed; "
                "training.precision says otherwise."
            )


def _put_optimizer(job: Reading, optimizer: Entry) -> None:
    if job.draft.get("optimizer.name"):
        return
    spelling = optimizer.value.lower()
    name = next((name for name, own in OPTIMIZERS.items() if spelling in own), None)
    if name is None:
        name = (
            "sgd-momentum"
            if spelling in _ONE_STATE
            else "adamw-8bit"
            if spelling.endswith(("8bit", "fp8"))
            else "adamw"
        )
        job.draft.warnings.append(f"zsim does not model {optimizer.value}: simulated as {name}.")
    job.put("optimizer.name", optimizer.gives(name))
    job.put("optimizer.implementation", optimizer.gives(_IMPLEMENTATIONS.get(spelling)))
    if spelling.startswith("paged_adamw"):
        job.put("optimizer.paged", optimizer.gives(True))


def _put_the_rest(job: Reading) -> None:
    keys, draft = job.keys, job.draft
    if job.degree("tensor") > 1:
        draft.put("parallel.sequence", False, "derived: transformers' tensor plans keep whole rows")
    if job.degree("context") > 1 and draft.get("sharding.framework") == "deepspeed":
        draft.put(
            "parallel.context_exchange", "all-to-all", "assumed: zsim's DeepSpeed has no ring"
        )
    for name in ("torch_compile_backend", "torch_compile_mode"):
        if keys.is_on(name) and keys.tool != "axolotl":
            job.put("training.compile", keys.word(name).gives(True))
    compiles = (
        keys.word("torch_compile") if keys.tool == "axolotl" else keys.switch("torch_compile")
    )
    job.put("training.compile", compiles.gives(keys.is_on("torch_compile")))
    attention = keys.word("attn_implementation", "flash_attn", "attn_impl", default="")
    job.put("training.attention", attention.gives(_ATTENTION.get(attention.value.lower())))
    if keys.stated:
        job.put("checkpoint.timeout", keys.count("ddp_timeout", default=1800))
    job.warn_of(_UNMODELLED)


def liger_switches(job: Reading) -> dict[str, str]:
    """By kernel."""
    family = job.model.architecture and job.model.architecture.family
    activation = "geglu" if str(family).startswith("gemma") else "swiglu"
    return {"norm": "rms_norm", "rotary": "rope", "activation": activation}


def put_kernels(job: Reading, switches: dict[str, Entry], origin: Entry) -> None:
    """`switches` says of each kernel whether it is fused."""
    eager = [kernel for kernel, switch in switches.items() if not switch.value]
    job.put("training.kernels", origin.gives("eager" if eager == list(switches) else "fused"))
    if 0 < len(eager) < len(switches):
        job.put("training.eager_kernels", switches[eager[0]].gives(eager))


def put_liger(job: Reading, liger: Entry) -> None:
    if not liger.value:
        return
    parts = job.keys.section("liger_kernel_config", job.files)
    switches = liger_switches(job).items()
    put_kernels(job, {kernel: parts.switch(name, default=True) for kernel, name in switches}, liger)
    in_place = parts.switch("cross_entropy").value
    if parts.switch("fused_linear_cross_entropy", default=not in_place).value:
        job.put("training.loss", liger.gives("fused"))
    job.put("training.loss", liger.gives("in-place" if in_place else "full"))
