"""Reads a ds_config, and lets it decide stage, precision, batch sizes, clipping and optimizer.

It is read as users write it: in Hjson, with old keys, "auto", and sizes that DeepSpeed rejects.

Such a size gets a warning in a scenario, and is refused in a job file. With no ds_config at all,
the scenario's defaults stand, and clipping is DeepSpeed's 1.0.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from zsim.frameworks.deepspeed.options import (
    BATCH_KEYS,
    STAGE_THREE_SIZES,
    DeepSpeedConfig,
    ZeroConfig,
)
from zsim.frameworks.framework import gathering_for_muon
from zsim.gaps import Gap
from zsim.io.errors import ScenarioError
from zsim.io.files import check_depth, read_text, without_duplicates
from zsim.io.units import parse_number
from zsim.job.job import Job
from zsim.model.model import Model
from zsim.model.precision import Precision
from zsim.scenario.optimizer import OptimizerSection
from zsim.scenario.options import KEY, Options, agree, parse_options
from zsim.scenario.remarks import Remarks
from zsim.scenario.settings import CheckpointSection, Settings, TrainingSection

_ZERO = f"{KEY}.zero_optimization"
_OLD_OFFLOAD_KEYS = {"cpu_offload": "offload_optimizer", "cpu_offload_param": "offload_param"}
_RENAMED = {
    "bfloat16": "bf16",
    "gather_fp16_weights_on_model_save": "gather_16bit_weights_on_model_save",
}
_SOURCE = "the ds_config"
_USUAL_CLIP_NORM = 1.0  # DeepSpeed's default, and Trainer's too.
_AUTO_MICRO_BATCH = 8
_HALF_PRECISION_KEYS = ("bf16", "bfloat16", "fp16")
_STAGE_THREE_KEYS = {
    *STAGE_THREE_SIZES,
    "offload_param",
    "zero_hpz_partition_size",
    "memory_efficient_linear",
}
_AUTO_PRECISION = Gap(
    key="bf16.enabled",
    reason='Trainer makes "auto" fp32, as is simulated, unless it is given bf16 or fp16',
    memory="either",
    settled_by=("training.precision",),
    extremes=({"training.precision": "bf16-master"},),
)
_NVME = Gap(
    key="nvme",
    reason="offload to NVMe is simulated as offload to the host, which is faster and holds more",
    memory="less",
    extremes=({"cluster.host_memory": "1024 TiB"},),
)
_OPTIMIZERS = ("adam", "adamw", "lamb", "muon", "sgd")
_ONE_STATE_OPTIMIZERS = ("lion", "adagrad", "rmsprop")


def configure(
    settings: Settings, model: Model, folder: Path, remarks: Remarks
) -> tuple[Settings, DeepSpeedConfig]:
    """Return the checked ds_config, with the settings as it decides them."""
    stated, path = stated_ds_config(settings.sharding.options, folder)
    hidden = model.architecture.hidden if model.architecture else None
    try:
        config = _parse_ds_config(stated, hidden, remarks)
    except ScenarioError as error:
        if path:
            error.file, error.key = str(path), (error.key or "").removeprefix(f"{KEY}.")
        raise
    zero = config.zero_optimization
    own_stage = zero.stage if zero.stated("stage") else None
    sharding = agree(settings.sharding, "stage", own_stage, "sharding", _SOURCE)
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
    remarks.warnings += (f"DeepSpeed will not start: {why}." for _, why in obstacles(stated, stage))
    data_ranks = max(1, settings.cluster.ranks // settings.parallel.context)
    training = _batch_sizes(settings.training, config, data_ranks)
    if is_auto(stated.get("train_micro_batch_size_per_gpu")) and not training.stated("micro_batch"):
        training = training.model_copy(update={"micro_batch": _AUTO_MICRO_BATCH})
        remarks.assumptions["training.micro_batch"] = f"{_AUTO_MICRO_BATCH} (as Trainer fills it)"
    precision = _precision(training.precision, config, stated, remarks)
    training = training.model_copy(update={"precision": precision})
    optimizer = _optimizer(settings.optimizer, config, remarks)
    sections = {"sharding": sharding, "training": training, "optimizer": optimizer}
    if stage == 3 and not zero.gather_16bit_weights_on_model_save:
        sections["checkpoint"] = _without_gather(settings.checkpoint, remarks)
    staged = {"zero_optimization": zero.model_copy(update={"stage": stage})}
    settings = settings.model_copy(update=sections)
    if stage:
        settings = gathering_for_muon(settings, model, remarks)
    return settings, config.model_copy(update=staged)


def _without_gather(checkpoint: CheckpointSection, remarks: Remarks) -> CheckpointSection:
    """Trainer skips the gather that stage 3 does not allow. It can always gather adapters."""
    if not checkpoint.gather_on_save or checkpoint.exclude_frozen_parameters:
        return checkpoint
    remarks.notes.append(
        "gather_on_save has no effect: stage 3 needs stage3_gather_16bit_weights_on_model_save."
    )
    return checkpoint.model_copy(update={"gather_on_save": False})


def batch_moved_to_training(job: Job) -> dict[str, Any]:
    """Return the change after which only `training` states the batch, so that it can vary."""
    stated = {f"{KEY}.{key}": "auto" for key in BATCH_KEYS if getattr(job.options, key, None)}
    training = job.settings.training
    own = {f"training.{key}": getattr(training, key) for key in ("micro_batch", "accumulation")}
    return stated and stated | own


def _batch_sizes(training: TrainingSection, config: DeepSpeedConfig, ranks: int) -> TrainingSection:
    size, steps = config.train_micro_batch_size_per_gpu, config.gradient_accumulation_steps
    training = agree(training, "micro_batch", size, "training", _SOURCE)
    training = agree(training, "accumulation", steps, "training", _SOURCE)
    if not (total := config.train_batch_size):
        return training
    size, steps = training.micro_batch, training.accumulation
    if not training.stated("micro_batch"):
        training = training.model_copy(update={"micro_batch": max(1, total // (ranks * steps))})
    elif not training.stated("accumulation"):
        training = training.model_copy(update={"accumulation": max(1, total // (ranks * size))})
    size, steps = training.micro_batch, training.accumulation
    if total != size * steps * ranks:
        product = f"micro-batch {size} x accumulation {steps} x {ranks} ranks"
        message = f"{total} is not {product}; change one of them"
        raise ScenarioError(message, f"{KEY}.train_batch_size")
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
        message = f"is {own.name} here, but {_SOURCE} {theirs}; remove one"
        raise ScenarioError(message, "training.precision")
    if own and not own.is_mixed_or_fp32:
        remarks.notes.append(
            f"DeepSpeed does not offer {own.name} by itself; it is simulated as stated."
        )
    if not own:
        own = Precision.with_master(enabled[0] if enabled else "fp32" if stated else "bf16")
        if not enabled and any(_leaves_to_trainer(stated, name) for name in _HALF_PRECISION_KEYS):
            remarks.gaps.append(_AUTO_PRECISION)
        if not enabled:
            remarks.assumptions["training.precision"] = own.name
    wide = config.data_types.grad_accum_dtype
    return own.model_copy(update={"gradient": wide}) if wide else own


def _leaves_to_trainer(stated: Mapping[str, Any], name: str) -> bool:
    return isinstance(stated.get(name), Mapping) and is_auto(stated[name].get("enabled"))


def optimizer_name(kind: str, has_momentum: bool = False) -> str | None:
    """Return zsim's optimizer for a ds_config's type, or one with as much state, or None."""
    kind = kind.strip().lower()
    if kind in _ONE_STATE_OPTIMIZERS or (kind == "sgd" and has_momentum):
        return "sgd-momentum"
    return kind if kind in _OPTIMIZERS else "adamw" if kind else None


def _optimizer(
    optimizer: OptimizerSection, config: DeepSpeedConfig, remarks: Remarks
) -> OptimizerSection:
    kind = (config.optimizer.type or "").strip().lower()
    name = optimizer_name(kind, bool(config.optimizer.params.get("momentum")))
    if kind not in _OPTIMIZERS and optimizer.stated("name"):
        name = None
    optimizer = agree(optimizer, "name", name, "optimizer", _SOURCE)
    clip = config.gradient_clipping
    if clip == 0 and not optimizer.clip_norm:
        return optimizer
    if clip is None and not optimizer.clip_norm:
        clip = _USUAL_CLIP_NORM
        remarks.assumptions["optimizer.clip_norm"] = str(clip)
    return agree(optimizer, "clip_norm", clip, "optimizer", _SOURCE)


def stated_ds_config(options: Any, folder: Path) -> tuple[dict[str, Any], Path | None]:
    """Return the ds_config, and its file if it has one. Keys beside `file` replace the file's."""
    options = {"file": options} if isinstance(options, str | Path) else options
    if not isinstance(options, Mapping) or not isinstance(options.get("file", ""), str | Path):
        raise ScenarioError("must be a ds_config or its path", KEY)
    own = {key: value for key, value in options.items() if key != "file"}
    if "file" not in options:
        return own, None
    return _merged(read_ds_config(path := folder / options["file"]), own), path


def _merged(base: Any, changes: Any) -> Any:
    if not isinstance(base, Mapping) or not isinstance(changes, Mapping):
        return changes
    return {**base, **{key: _merged(base.get(key), value) for key, value in changes.items()}}


def read_ds_config(path: Path) -> dict[str, Any]:
    """Return a ds_config file's content, which DeepSpeed reads as Hjson."""
    import hjson

    refuse_duplicates = partial(without_duplicates, file=str(path))
    try:
        content = hjson.loads(read_text(path), object_pairs_hook=refuse_duplicates)
    except hjson.HjsonDecodeError as error:
        raise ScenarioError(f"not JSON: {error.msg}", file=str(path), line=error.lineno) from None
    except (RecursionError, OverflowError, IndexError):
        raise ScenarioError("not JSON that DeepSpeed could read", file=str(path)) from None
    check_depth(content, str(path))
    known = set(DeepSpeedConfig.names())
    if not isinstance(content, dict) or known.isdisjoint(map(usual_name, content)):
        message = "a ds_config is an object with keys such as zero_optimization"
        raise ScenarioError(message, file=str(path))
    return content


def _parse_ds_config(
    stated: Mapping[str, Any], hidden: int | None, remarks: Remarks
) -> DeepSpeedConfig:
    """Return the checked config. "auto" sizes are filled as by Trainer, and the rest are unset."""
    config = _renamed(stated, KEY)
    _warn_of_keys(stated, DeepSpeedConfig, remarks)
    zero = config.get("zero_optimization", {})
    if isinstance(zero, bool):
        zero = {"stage": int(zero)}
    if isinstance(zero, Mapping):
        _warn_of_keys(zero, ZeroConfig, remarks)
        zero = _renamed(zero, _ZERO)
        _move_old_offload_keys(zero)
        _fill_auto_sizes(zero, hidden, remarks)
        sizes = {name: _misspelt_size(name, value) for name, value in zero.items()}
        zero |= {name: size for name, size in sizes.items() if size is not None}
    config["zero_optimization"] = zero
    parsed = parse_options(DeepSpeedConfig, _without_auto(config), remarks)
    remarks.gaps += _gaps_of_values(parsed)
    return parsed


def _gaps_of_values(config: DeepSpeedConfig) -> Iterator[Gap]:
    zero, kind = config.zero_optimization, (config.optimizer.type or "").strip()
    if "nvme" in (zero.offload_optimizer.device, zero.offload_param.device):
        yield _NVME
    if kind and kind.lower() not in _OPTIMIZERS:
        reason = f"{kind} is not modelled, so {optimizer_name(kind)} is simulated"
        memory = "same" if kind.lower() in _ONE_STATE_OPTIMIZERS else "either"
        yield Gap(key="optimizer.type", reason=reason, memory=memory)


def gaps_of(stated: Mapping[str, Any]) -> list[Gap]:
    """Return the gaps that a ds_config has whatever the job, or raise an error if it is invalid."""
    _parse_ds_config(stated, None, remarks := Remarks())
    return remarks.gaps


def obstacles(stated: Mapping[str, Any], stage: int) -> Iterator[tuple[str, str]]:
    """Yield each dotted key at which DeepSpeed stops although its meaning is plain, and why."""
    for section, zero in stated.items():
        if usual_name(section) != "zero_optimization" or not isinstance(zero, Mapping):
            continue
        offload = zero.get("offload_optimizer")
        if stage < 3 and isinstance(offload, Mapping) and str(offload.get("ratio"))[:1] == "0":
            yield f"{section}.offload_optimizer.ratio", "a ratio below 1 needs stage 3"
        for old, new in _OLD_OFFLOAD_KEYS.items():
            if old in zero and new in zero:
                yield f"{section}.{old}", f"it has both {old} and {new}; remove {old}"
        for name, value in zero.items():
            key = f"{section}.{name}"
            if name != str(name).lower() and isinstance(name, str):
                yield key, f"it reads {name} only in lower case"
            if (size := _misspelt_size(str(name), value)) is not None:
                yield key, f"{name} is {value!r}, which is no integer to it; write {size}"


def is_auto(value: Any) -> bool:
    """Return whether a value is "auto", which leaves it to Hugging Face's Trainer."""
    return isinstance(value, str) and value.lower() == "auto"


def _without_auto(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {key: None if is_auto(item) else _without_auto(item) for key, item in value.items()}


def usual_name(key: object) -> str:
    """Return a key as zsim's schema spells it."""
    name = str(key).lower().removeprefix("stage3_")
    return _RENAMED.get(name, name)


def _renamed(section: Mapping[Any, Any], key: str) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for stated, value in section.items():
        if (name := usual_name(stated)) in result:
            raise ScenarioError("is given twice; keep one", f"{key}.{stated}")
        result[name] = value
    return result


def _warn_of_keys(section: Mapping[Any, Any], options: type[Options], remarks: Remarks) -> None:
    """Warn of the keys that zsim can read and DeepSpeed cannot."""
    for key in map(str, section):
        if key in options.refused:
            remarks.warnings.append(f"DeepSpeed will not start with {key}, even switched off.")
        elif (
            options is DeepSpeedConfig and key != key.lower() and usual_name(key) in options.names()
        ):
            remarks.warnings.append(f"DeepSpeed reads {key} only in lower case; write that.")


def _move_old_offload_keys(zero: dict[str, Any]) -> None:
    for old, new in _OLD_OFFLOAD_KEYS.items():
        if old not in zero:
            continue
        device = "cpu" if str(zero.pop(old)).lower() in ("true", "1") else "none"
        if new not in zero:
            zero[new] = {"device": device}
        elif not isinstance(zero[new], Mapping) or zero[new].get("device", "none") != device:
            message = f"contradicts {new}, which replaces it; remove it"
            raise ScenarioError(message, f"{_ZERO}.{old}")


def _fill_auto_sizes(zero: dict[str, Any], hidden: int | None, remarks: Remarks) -> None:
    h = hidden or 0
    why = "as Trainer fills it" if h else "DeepSpeed's default, as the hidden size is unknown"
    sizes = {"reduce_bucket_size": h * h}
    if str(zero.get("stage")) == "3":
        sizes |= {"prefetch_bucket_size": int(0.9 * h * h), "param_persistence_threshold": 10 * h}
    for name, size in sizes.items():
        if is_auto(zero.get(name)):
            zero[name] = size if hidden else ZeroConfig.model_fields[name].default
            remarks.assumptions[f"{_ZERO}.{name}"] = f"{zero[name]:,} ({why})"


def _misspelt_size(name: str, value: Any) -> int | None:
    """Return what a size means that DeepSpeed rejects: it takes 5e8, but no "5e8" or fraction."""
    if not name.endswith(("_size", "_threshold", "_parameters", "_distance")):
        return None
    try:
        number = parse_number(value)
    except ValueError:
        return None  # The schema names the fault.
    is_taken = number.is_integer() and not (isinstance(value, str) and "e" in value.lower())
    return None if is_taken else int(number)
