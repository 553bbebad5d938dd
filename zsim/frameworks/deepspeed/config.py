"""Lets the ds_config decide stage, precision, batch sizes, clipping and optimizer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zsim.frameworks.deepspeed.keys import BATCH_KEYS, STAGE_THREE_SIZES, DeepSpeedConfig, Zero
from zsim.frameworks.deepspeed.reading import is_auto, parse_ds_config, stated_ds_config
from zsim.io.errors import ScenarioError
from zsim.job.job import Job
from zsim.model.model import Model
from zsim.model.precision import Precision
from zsim.scenario.optimizer import OptimizerSection
from zsim.scenario.options import KEY, agree
from zsim.scenario.remarks import Remarks
from zsim.scenario.settings import Settings, TrainingSection

_SOURCE = "the ds_config"
_USUAL_CLIP_NORM = 1.0  # DeepSpeed's default, and Trainer's too.
_TRAINERS_BATCH = 8
_HALVES = ("bf16", "bfloat16", "fp16")
_STAGE_THREE_KEYS = {
    *STAGE_THREE_SIZES,
    "offload_param",
    "zero_hpz_partition_size",
    "memory_efficient_linear",
}
_OPTIMIZERS = ("adam", "adamw", "lamb", "muon", "sgd")
_ONE_STATE_OPTIMIZERS = ("lion", "adagrad", "rmsprop")


def configure(
    settings: Settings, model: Model, folder: Path, remarks: Remarks
) -> tuple[Settings, DeepSpeedConfig]:
    stated, path = stated_ds_config(settings.sharding.options, folder)
    try:
        config = parse_ds_config(
            stated, model.architecture.hidden if model.architecture else None, remarks
        )
    except ScenarioError as error:
        if path:
            error.file, error.key = str(path), (error.key or "").removeprefix(f"{KEY}.")
        raise
    zero = config.zero_optimization
    sharding = agree(
        settings.sharding,
        "stage",
        zero.stage if zero.stated("stage") else None,
        "sharding",
        _SOURCE,
    )
    # With no ds_config at all, the scenario's defaults stand instead of DeepSpeed's.
    stage = (0 if stated else 1) if sharding.stage is None else sharding.stage
    if stated and sharding.stage is None:
        remarks.notes.append("The ds_config names no stage, so it is 0 and nothing is sharded.")
    if stage in (0, 3) and zero.round_robin_gradients:
        remarks.notes.append("round_robin_gradients has an effect only in stages 1 and 2.")
    if stage < 3 and (unread := sorted(zero.model_fields_set & _STAGE_THREE_KEYS)):
        remarks.notes.append(f"No effect below stage 3: {', '.join(unread)}.")
    if stage == 0 and zero.offloads_optimizer:
        remarks.notes.append("offload_optimizer has no effect in stage 0.")
    _warn_of_offloads(zero, remarks)
    data_ranks = max(1, settings.cluster.ranks // settings.parallel.context)
    training = _batch_sizes(settings.training, config, data_ranks)
    if is_auto(stated.get("train_micro_batch_size_per_gpu")) and not training.stated("micro_batch"):
        training = training.model_copy(update={"micro_batch": _TRAINERS_BATCH})
        remarks.assumptions["training.micro_batch"] = f"{_TRAINERS_BATCH} (as Trainer fills it)"
    training = training.model_copy(
        update={"precision": _precision(training.precision, config, stated, remarks)}
    )
    optimizer = _optimizer(settings.optimizer, config, remarks)
    return (
        settings.model_copy(
            update={"sharding": sharding, "training": training, "optimizer": optimizer}
        ),
        config.model_copy(update={"zero_optimization": zero.model_copy(update={"stage": stage})}),
    )


def _warn_of_offloads(zero: Zero, remarks: Remarks) -> None:
    if "nvme" in (zero.offload_optimizer.device, zero.offload_param.device):
        remarks.warnings.append(
            "zsim does not model NVMe offload: simulated as cpu, "
            "so the real job needs less host memory and more time."
        )
    if zero.offloads_optimizer and zero.offload_optimizer.ratio < 1:
        remarks.warnings.append(
            "zsim does not model a partial offload: simulated with ratio 1, "
            "so the real job needs more device memory and less time."
        )


def batch_moved_to_training(job: Job) -> dict[str, Any]:
    """Overrides after which the scenario alone states the batch, so that it can be changed."""
    stated = {f"{KEY}.{key}": "auto" for key in BATCH_KEYS if getattr(job.options, key, None)}
    training = job.settings.training
    own = {f"training.{key}": getattr(training, key) for key in ("micro_batch", "accumulation")}
    return stated and stated | own


def _batch_sizes(training: TrainingSection, config: DeepSpeedConfig, ranks: int) -> TrainingSection:
    training = agree(
        training, "micro_batch", config.train_micro_batch_size_per_gpu, "training", _SOURCE
    )
    training = agree(
        training, "accumulation", config.gradient_accumulation_steps, "training", _SOURCE
    )
    if not (total := config.train_batch_size):
        return training
    if not training.stated("micro_batch"):
        training = training.model_copy(
            update={"micro_batch": max(1, total // (ranks * training.accumulation))}
        )
    elif not training.stated("accumulation"):
        training = training.model_copy(
            update={"accumulation": max(1, total // (ranks * training.micro_batch))}
        )
    if total != training.micro_batch * training.accumulation * ranks:
        product = (
            f"micro-batch {training.micro_batch} x accumulation {training.accumulation} "
            f"x {ranks} ranks"
        )
        raise ScenarioError(
            f"{total} is not {product}; change one of them", f"{KEY}.train_batch_size"
        )
    return training


def _precision(
    own: Precision | None, config: DeepSpeedConfig, stated: Mapping[str, Any], remarks: Remarks
) -> Precision:
    switches = {"bf16": config.bf16.enabled, "fp16": config.fp16.enabled}
    enabled = [dtype for dtype, on in switches.items() if on]
    if len(enabled) > 1:
        raise ScenarioError("bf16 and fp16 cannot both be enabled", f"{KEY}.fp16.enabled")
    if own and (switches.get(own.parameter) is False or enabled not in ([], [own.parameter])):
        theirs = f"enables {enabled[0]}" if enabled else f"disables {own.parameter}"
        raise ScenarioError(
            f"is {own.name} here, but {_SOURCE} {theirs}; remove one", "training.precision"
        )
    if own and not own.is_mixed_or_fp32:
        remarks.notes.append(
            f"DeepSpeed does not offer {own.name} by itself; it is simulated as stated."
        )
    if not own:
        own = Precision.with_master(enabled[0] if enabled else "fp32" if stated else "bf16")
        if not enabled and any(_leaves_to_trainer(stated, name) for name in _HALVES):
            remarks.warnings.append(
                'Trainer makes "auto" fp32 unless it is given bf16 or fp16. If it is, set '
                "training.precision to bf16-master or fp16-master."
            )
        if not enabled:
            remarks.assumptions["training.precision"] = own.name
    wide = config.data_types.grad_accum_dtype
    return own.model_copy(update={"gradient": wide}) if wide else own


def _leaves_to_trainer(stated: Mapping[str, Any], name: str) -> bool:
    return isinstance(stated.get(name), Mapping) and is_auto(stated[name].get("enabled"))


def _optimizer(
    optimizer: OptimizerSection, config: DeepSpeedConfig, remarks: Remarks
) -> OptimizerSection:
    name = (config.optimizer.type or "").strip().lower() or None
    if name and name not in _OPTIMIZERS:
        name = "sgd-momentum" if name in _ONE_STATE_OPTIMIZERS else "adamw"
        name = optimizer.name if optimizer.stated("name") else name
        remarks.warnings.append(
            f"zsim does not model {config.optimizer.type}: simulated as {name}."
        )
    if name == "sgd" and config.optimizer.params.get("momentum"):
        name = "sgd-momentum"
    optimizer = agree(optimizer, "name", name, "optimizer", _SOURCE)
    clip = config.gradient_clipping
    if clip == 0 and not optimizer.clip_norm:
        return optimizer
    if clip is None and not optimizer.clip_norm:
        clip = _USUAL_CLIP_NORM
        remarks.assumptions["optimizer.clip_norm"] = str(clip)
    return agree(optimizer, "clip_norm", clip, "optimizer", _SOURCE)
