"""A ds_config as users write it: Hjson, old key names, "auto", and sizes that DeepSpeed rejects."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import hjson

from zsim.frameworks.deepspeed.keys import DeepSpeedConfig, Zero
from zsim.io.errors import ScenarioError
from zsim.io.files import check_depth, read_text, without_duplicates
from zsim.io.units import parse_number
from zsim.scenario.options import KEY, Options, parse_options
from zsim.scenario.remarks import Remarks

_ZERO = f"{KEY}.zero_optimization"
_OLD_OFFLOAD_KEYS = {"cpu_offload": "offload_optimizer", "cpu_offload_param": "offload_param"}
_RENAMED = {
    "bfloat16": "bf16",
    "gather_fp16_weights_on_model_save": "gather_16bit_weights_on_model_save",
}


def stated_ds_config(options: Any, folder: Path) -> tuple[dict[str, Any], Path | None]:
    """The ds_config, and its file if it has one. Keys beside `file` replace the file's."""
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
    refuse_duplicates = partial(without_duplicates, file=str(path))
    try:
        content = hjson.loads(read_text(path), object_pairs_hook=refuse_duplicates)
    except hjson.HjsonDecodeError as error:
        raise ScenarioError(f"not JSON: {error.msg}", file=str(path), line=error.lineno) from None
    except (RecursionError, OverflowError, IndexError):
        raise ScenarioError("not JSON that DeepSpeed could read", file=str(path)) from None
    check_depth(content, str(path))
    if not isinstance(content, dict) or not {*map(usual_name, content)} & {
        *DeepSpeedConfig.names()
    }:
        raise ScenarioError(
            "a ds_config is an object with keys such as zero_optimization", file=str(path)
        )
    return content


def parse_ds_config(
    stated: Mapping[str, Any], hidden: int | None, remarks: Remarks
) -> DeepSpeedConfig:
    """Checked. "auto" sizes are filled as Hugging Face Trainer does; other "auto" is unset."""
    config = _renamed(stated, KEY)
    _warn_of_keys(stated, DeepSpeedConfig, remarks)
    zero = config.get("zero_optimization", {})
    if isinstance(zero, bool):
        zero = {"stage": int(zero)}
    if isinstance(zero, Mapping):
        _warn_of_keys(zero, Zero, remarks)
        zero = _renamed(zero, _ZERO)
        _move_old_offload_keys(zero, remarks)
        _fill_auto_sizes(zero, hidden, remarks)
        _mend_sizes(zero, remarks)
    return parse_options(
        DeepSpeedConfig, _without_auto(config | {"zero_optimization": zero}), remarks
    )


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.lower() == "auto"


def _without_auto(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {key: None if is_auto(item) else _without_auto(item) for key, item in value.items()}


def usual_name(key: object) -> str:
    """A key as zsim's schema spells it."""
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
    """Those that zsim can read and DeepSpeed cannot."""
    for key in map(str, section):
        if key in options.refused:
            remarks.warnings.append(f"DeepSpeed will not start with {key}, even switched off.")
        elif key != key.lower() and usual_name(key) in options.names():
            remarks.warnings.append(f"DeepSpeed reads {key} only in lower case; write that.")


def _move_old_offload_keys(zero: dict[str, Any], remarks: Remarks) -> None:
    for old, new in _OLD_OFFLOAD_KEYS.items():
        if old not in zero:
            continue
        device = "cpu" if str(zero.pop(old)).lower() in ("true", "1") else "none"
        if new not in zero:
            zero[new] = {"device": device}
        elif isinstance(zero[new], Mapping) and zero[new].get("device", "none") == device:
            remarks.warnings.append(
                f"DeepSpeed will not start with both {old} and {new}; remove {old}."
            )
        else:
            raise ScenarioError(
                f"contradicts {new}, which replaces it; remove it", f"{_ZERO}.{old}"
            )


def _fill_auto_sizes(zero: dict[str, Any], hidden: int | None, remarks: Remarks) -> None:
    h = hidden or 0
    sizes = {"reduce_bucket_size": h * h}
    if str(zero.get("stage")) == "3":
        sizes |= {"prefetch_bucket_size": int(0.9 * h * h), "param_persistence_threshold": 10 * h}
    for name, size in sizes.items():
        if is_auto(zero.get(name)):
            zero[name] = size if hidden else Zero.model_fields[name].default
            why = (
                "as Trainer fills it"
                if hidden
                else "DeepSpeed's default, as the hidden size is unknown"
            )
            remarks.assumptions[f"{_ZERO}.{name}"] = f"{zero[name]:,} ({why})"


def _mend_sizes(zero: dict[str, Any], remarks: Remarks) -> None:
    """DeepSpeed takes 5e8 and "500000000", but neither "5e8" nor a fraction."""
    for name, value in zero.items():
        if not name.endswith(("_size", "_threshold", "_parameters", "_distance")):
            continue
        try:
            number = parse_number(value)
        except ValueError:
            continue  # The schema names the fault.
        if not number.is_integer() or (isinstance(value, str) and "e" in value.lower()):
            zero[name] = int(number)
            remarks.warnings.append(
                f"DeepSpeed will not start with {name}: {value!r}. "
                f"It is simulated as {int(number)}; write that."
            )
