"""A plan in the keys that every tool built on Trainer shares."""

from zsim.jobfiles.launch.plan import Plan
from zsim.jobfiles.reading import Reading
from zsim.jobfiles.tools import accelerate, ds_config
from zsim.jobfiles.tools.fsdp_config import fsdp_keys, write_fsdp
from zsim.jobfiles.tools.trainer_core import CHECKPOINTING, OPTIMIZERS, liger_switches

_DDP_OPTIONS = ("find_unused_parameters", "bucket_cap_mb", "static_graph")


def write_arguments(job: Reading, plan: Plan, batch_key: str, optimizer_key: str = "optim") -> None:
    """All but the model, the length, recomputation and kernels, whose keys differ by tool."""
    keys = job.keys
    has_pairs = job.has_pairs
    batch = max(1, plan["training.micro_batch"] // 2) if has_pairs else plan["training.micro_batch"]
    if plan.changes("training.micro_batch", "training.accumulation"):
        keys.set(batch, batch_key)
        sequences = plan["training.micro_batch"] * plan["training.accumulation"]
        keys.set(
            max(1, sequences // (2 * batch if has_pairs else batch)), "gradient_accumulation_steps"
        )
    compute = plan.job.workload.precision.compute
    if not str(plan.before.get("training.precision")).startswith(compute):
        for dtype in ("bf16", "fp16"):
            if dtype in (compute, "bf16") or keys.has(dtype):
                keys.set(dtype == compute, dtype)
    if plan.changes("optimizer.name", "optimizer.implementation"):
        spelling = OPTIMIZERS.get(plan["optimizer.name"], OPTIMIZERS["adamw"])[0]
        if plan["optimizer.name"] == "adamw" and plan["optimizer.implementation"] != "fused":
            spelling = "adamw_torch"
        keys.set(spelling, optimizer_key)
    if plan.changes("optimizer.clip_norm"):
        keys.set(plan["optimizer.clip_norm"] or 0, "max_grad_norm")
    if plan["training.compile"] != plan.before.get("training.compile", False):
        keys.set(plan["training.compile"], "torch_compile")
    _write_framework(job, plan, batch)


def _write_framework(job: Reading, plan: Plan, batch: int) -> None:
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


def write_checkpointing(job: Reading, plan: Plan, key: str = "", is_inverted: bool = False) -> None:
    """What the tool cannot do is rounded up, so that the job still fits."""
    recompute, keys = plan["training.recompute"], job.keys
    fsdp = fsdp_keys(job)
    in_fsdp = fsdp is not None and fsdp.is_on("activation_checkpointing")
    keeps_fsdp = plan["sharding.framework"] in ("fsdp", "fsdp1")
    if not plan.changes("training.recompute") and (keeps_fsdp or not in_fsdp):
        return
    is_on = recompute != "none"
    has_shares = not key and keys.home.holds_json
    every = int(1 / recompute) if isinstance(recompute, float) and has_shares else 1
    if fsdp and in_fsdp and keeps_fsdp:
        if is_on and every == 1:
            return
        fsdp.set(False, "activation_checkpointing")
    keys.set(is_on != is_inverted, *([key] if key else CHECKPOINTING))
    name = next((n for n in CHECKPOINTING if keys.has(f"{n}_kwargs", n)), CHECKPOINTING[0])
    if every > 1:
        job.launch_notes.append("every_n_layers needs transformers 5.")
    if every > 1 or keys.has(f"{name}_kwargs"):
        keys.section(f"{name}_kwargs", job.files).set(
            every if every > 1 else None, "every_n_layers"
        )


def write_liger(job: Reading, plan: Plan) -> None:
    if not plan.changes("training.kernels", "training.loss"):
        return
    is_fused, loss = plan["training.kernels"] == "fused", plan["training.loss"]
    uses_it = is_fused or loss != "full"
    if uses_it or job.keys.has("use_liger_kernel"):
        job.keys.set(uses_it, "use_liger_kernel")
    # Trainer's parser takes no such mapping as a flag, so a script gets all of Liger or none.
    if uses_it and (job.keys.home.syntax != "script" or job.keys.has("liger_kernel_config")):
        parts = job.keys.section("liger_kernel_config", job.files)
        for kernel, name in liger_switches(job).items():
            parts.set(None if plan.fuses(kernel) else False, name)
        parts.set(None if loss in ("fused", "chunked") else False, "fused_linear_cross_entropy")
        parts.set(True if loss == "in-place" else None, "cross_entropy")
