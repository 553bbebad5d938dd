"""Turns whatever a scenario's `model` key holds into a Model."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from zsim.gaps import Gap
from zsim.io.errors import ScenarioError
from zsim.io.files import naming, read_json, read_text
from zsim.io.schema import Patterns, Section, parse
from zsim.io.yaml_text import parse_yaml
from zsim.model.model import Model, freeze, stored_as
from zsim.model.precision import NF4, NF4_DOUBLE, PACKED_WIDTHS, Dtype, FrozenDtype
from zsim.model.preset_names import preset_named, preset_of_repository
from zsim.model.presets import PRESETS, preset_on_hub, presets_like, with_tower
from zsim.model.readers import headers, hub
from zsim.model.readers.config import QUANTIZATION, from_config, read_adapter_config
from zsim.model.readers.inline import Inventory, ParameterCount, Sizes
from zsim.model.readers.table import is_table, read_csv
from zsim.model.tensors import COMPUTE_DTYPE, matching
from zsim.model.transforms.dtypes import frozen_as
from zsim.model.transforms.head import SCORE, Head, with_head
from zsim.model.transforms.lora import Lora, with_adapters
from zsim.model.workload import SampleBatch

_ANY_SAMPLE = SampleBatch()
_YAML = (".yaml", ".yml")
_SUFFIXES = (".json", ".csv", ".tsv", ".txt", ".safetensors", *_YAML)
_CONFIG, _ADAPTER = "config.json", "adapter_config.json"


class Adapted(Section):
    """This is another model with some tensors frozen, quantized or given LoRA adapters."""

    source: Any
    """Any other form of `model`."""
    head: Head | None = None
    """A classifier or reward model, in place of the vocabulary's head."""
    frozen: Patterns = ()
    """Globs over tensor names that get no gradient."""
    lora: Any = None
    """LoRA's settings, or the path of an adapter_config.json."""
    frozen_dtype: FrozenDtype | None = None
    """`fp32`, `bf16`, `fp16`, `int8` or `nf4`; the default is the dtype that products run in."""
    double_quantization: bool | None = None
    """Whether nf4's scales are quantized too."""
    unquantized_dtype: Dtype | None = None
    """Other frozen tensors have this dtype. `prepare_model_for_kbit_training` makes it fp32."""
    upcast: Patterns = ()
    """Globs over tensor names that are stored in fp32, with their gradients and moments."""
    reference: bool = False
    """DPO's frozen second model. With LoRA, `lora.reference_pass` needs none."""


def load_model(source: object, folder: Path, sample: SampleBatch = _ANY_SAMPLE) -> Model:
    """Return the model that `source` gives. Paths start at `folder`; tracing uses `sample`."""
    if isinstance(source, str | Path):
        return _named(str(source), folder, sample)
    if not isinstance(source, Mapping):
        raise ScenarioError(
            "this must be a preset, a path, a config, sizes, an inventory or a count", "model"
        )
    if "source" in source:
        return _adapted(parse(Adapted, source, "model"), folder, sample)
    if "params" in source:
        return parse(Inventory, source, "model").build(sample=sample)
    if "model_type" in source:
        return from_config(str(source["model_type"]), source, sample)
    if "parameters" in source:
        return parse(ParameterCount, source, "model").build()
    return parse(Sizes, source, "model").build()


def _named(source: str, folder: Path, sample: SampleBatch) -> Model:
    if source.lower().startswith(hub.PREFIX):
        return _from_hub(source[len(hub.PREFIX) :], sample)
    path = folder / os.path.expanduser(source)  # noqa: PTH111 - Path's own raises on ~unknown
    is_preset = source in PRESETS and not os.path.exists(path / _CONFIG)  # noqa: PTH110
    if source and not is_preset and os.path.exists(path):  # noqa: PTH110 - never raises
        with naming(path):
            return _from_path(path, sample)
    if name := preset_on_hub(source) or preset_of_repository(source):
        return _preset(name, sample)
    if "/" in source or source.lower().endswith(_SUFFIXES):
        hint = f"; for the Hub, write {hub.PREFIX}{source}" if source.count("/") == 1 else ""
        raise ScenarioError(f"there is no file or folder {path}{hint}", "model")
    if (name := source.strip().lower().replace("_", "-").replace(" ", "-")) in PRESETS:
        return _preset(name, sample)
    same_sizes = preset_named(name)
    near = " or ".join(f"'{each}'" for each in ([same_sizes] if same_sizes else presets_like(name)))
    hint = f"did you mean {near}?" if near else "`zsim presets` lists them"
    raise ScenarioError(f"unknown preset or file {source!r}; {hint}", "model")


def _preset(name: str, sample: SampleBatch) -> Model:
    if sample.inputs.images != 0 and (sample.inputs.image or sample.inputs.images):
        name = with_tower(name) or name
    return _with_remarks(from_config(name, PRESETS[name].config, sample))


@lru_cache(maxsize=32)
def _with_remarks(model: Model) -> Model:
    """Return the same object each time, since the caches of profiles go by identity."""
    preset = PRESETS[model.name]
    if preset.note:
        model = replace(model, notes=(*model.notes, preset.note))
    if not (whole := with_tower(model.name)):
        return model
    gap = Gap(
        key="vision_config",
        reason="the language model is counted on text alone, and a job may load its idle tower too",
        memory="more",
        settle=f"Give {whole} as the model, or --ignore vision_config.",
        extremes=({"model.source": whole, "training.inputs.images": 0},),
    )
    return replace(model, gaps=(*model.gaps, gap))


def _from_hub(repository: str, sample: SampleBatch) -> Model:
    """A preset needs no network."""
    name = preset_on_hub(repository)
    return _preset(name, sample) if name else hub.from_hub(hub.PREFIX + repository, sample)


def _adapted(adapted: Adapted, folder: Path, sample: SampleBatch) -> Model:
    model = load_model(adapted.source, folder, sample)
    if adapted.head:
        model = with_head(model, adapted.head)
    lora = None
    if isinstance(adapted.lora, str):
        path = folder / adapted.lora
        lora, _ = read_adapter_config(path / _ADAPTER if path.is_dir() else path)
    elif adapted.lora is not None:
        lora = parse(Lora, adapted.lora, "model.lora")
    if lora:  # PEFT trains a copy of a classifier's head.
        saved = (*lora.modules_to_save, *([SCORE] if adapted.head else ()))
        model = with_adapters(model, lora.model_copy(update={"modules_to_save": saved}))
    model = freeze(model, adapted.frozen, "model.frozen")
    if adapted.frozen_dtype in PACKED_WIDTHS and not model.frozen:
        raise ScenarioError("quantized weights cannot be trained; add `lora`", "model.frozen_dtype")
    if adapted.frozen_dtype and not model.frozen:
        model = replace(model, notes=(*model.notes, "frozen_dtype has no effect: none is frozen."))
    if adapted.reference and model.reference == "adapters-off":
        raise ScenarioError("lora.reference_pass is the reference; remove one", "model.reference")
    if adapted.reference:
        model = replace(model, reference="copy")
    model = _with_frozen_dtypes(model, adapted)
    return stored_as(model, matching(model.tensors, adapted.upcast, "model.upcast"), "fp32")


def _with_frozen_dtypes(model: Model, adapted: Adapted) -> Model:
    dtype = adapted.frozen_dtype or model.quantized_as or COMPUTE_DTYPE
    if adapted.double_quantization and dtype not in (NF4, NF4_DOUBLE):
        raise ScenarioError("this needs `frozen_dtype: nf4`", "model.double_quantization")
    if adapted.unquantized_dtype and dtype not in PACKED_WIDTHS:
        raise ScenarioError("this needs a `frozen_dtype` of nf4 or int8", "model.unquantized_dtype")
    if dtype in (NF4, NF4_DOUBLE) and adapted.double_quantization is not None:
        dtype = NF4_DOUBLE if adapted.double_quantization else NF4
    if adapted.frozen_dtype:
        model = replace(model, gaps=tuple(gap for gap in model.gaps if gap.key != QUANTIZATION))
    stated = adapted.frozen_dtype, adapted.double_quantization, adapted.unquantized_dtype
    if not model.frozen or (stated == (None,) * 3 and all(t.dtype for t in model.frozen)):
        return model
    return frozen_as(model, dtype, adapted.unquantized_dtype or COMPUTE_DTYPE)


def _from_path(path: Path, sample: SampleBatch) -> Model:
    folder = path if path.is_dir() else path.parent
    if path.name == _ADAPTER or ((path / _ADAPTER).exists() and not (path / _CONFIG).exists()):
        lora, base = read_adapter_config(folder / _ADAPTER)
        itself = folder.resolve(), path.resolve()
        if not isinstance(base, str) or (folder / base).resolve() in itself:
            message = "the adapter names no base model; write {source: BASE, lora: FILE}"
            raise ScenarioError(message, "base_model_name_or_path")
        is_local = (folder / base / _CONFIG).exists()
        model = _from_path(folder / base, sample) if is_local else _from_hub(base, sample)
        return _with_frozen_dtypes(with_adapters(model, lora), Adapted(source=base))
    if path.is_dir() or path.name.lower().endswith((".safetensors", headers.INDEX)):
        return _from_weights(path, folder, sample)
    if is_table(path):
        return read_csv(path)
    return _from_file(path, sample)


def _from_file(path: Path, sample: SampleBatch, listed: Callable[[], Model] | None = None) -> Model:
    """Return the model of a config or of an inventory."""
    content = _read_mapping(path)
    name = path.resolve().parent.name if path.stem in ("config", "params") else path.stem
    if "params" not in content:
        return from_config(name, content, sample, listed)
    known = {key: content[key] for key in Inventory.model_fields if key in content}
    return parse(Inventory, known).build(name, sample)


def _read_mapping(path: Path) -> Mapping[str, Any]:
    if not path.name.lower().removesuffix(".gz").endswith(_YAML):
        return dict(read_json(path, mapping=True))
    content, _ = parse_yaml(read_text(path), str(path))
    if not isinstance(content, Mapping):
        raise ScenarioError("zsim expected an inventory, with the key params")
    return content


def _from_weights(path: Path, folder: Path, sample: SampleBatch) -> Model:
    """Headers lack ties and order and include buffers, so a config.json beside them decides."""
    found = [*folder.glob(f"*{headers.INDEX}"), *folder.glob("*.safetensors")]

    def listed() -> Model:
        return headers.from_headers(folder.resolve().name, headers.read_safetensors(path))

    if (folder / _CONFIG).exists():
        return _from_file(folder / _CONFIG, sample, listed if found else None)
    if not found:
        raise ScenarioError(f"this folder has no {_CONFIG} and no safetensors")
    return listed()
