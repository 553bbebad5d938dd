"""Models that exist as torch modules: the user's own, or one that is built to be traced."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from difflib import get_close_matches
from functools import cache, lru_cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from zsim.gaps import Gap
from zsim.io.errors import MissingExtra, ScenarioError, Untraceable
from zsim.io.output_files import save_for_editing
from zsim.io.progress import working
from zsim.io.schema import parse
from zsim.model.families import FAMILIES
from zsim.model.images import Patching
from zsim.model.model import Model, NamedParameter, assemble, check_tensor_count, no_activations
from zsim.model.workload import SampleBatch

INSTALL = "Run pip install 'zsim[torch]', with which zsim traces the model."
# Through these a config can name code or weights to fetch.
_FETCHING = ("auto_map", "attn_implementation", "experts_implementation", "use_pretrained_backbone")


def is_available() -> bool:
    """Return whether torch and transformers are installed, as tracing a config needs."""
    return all(find_spec(package) for package in ("torch", "transformers"))


def needs_torch(reason: str, memory: str) -> Gap:
    """Return the gap of a model that only a trace could describe in full."""
    return Gap(key="model_type", reason=reason, memory=memory, settle=INSTALL)


def rows_of(module: Any) -> list[tuple[NamedParameter, Any]]:
    """Return each named parameter with its torch tensor. Two names for one object are a tie."""
    first_names: dict[int, str] = {}
    rows = []
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if type(parameter).__name__ == "UninitializedParameter":
            raise ScenarioError(f"{name} is lazy and has no shape yet; run one forward first")
        if not parameter.is_floating_point():
            message = f"zsim does not model quantized weights, and {name} is {parameter.dtype}"
            raise ScenarioError(message)
        first = first_names.setdefault(id(parameter), name)
        shape = tuple(getattr(parameter, "ds_shape", parameter.shape))  # A sharded one is empty.
        tied_to = None if first == name else first
        rows.append((NamedParameter(name, shape, parameter.requires_grad, tied_to), parameter))
    return rows


def traced(name: str, config: Mapping[str, Any], sample: SampleBatch) -> Model:
    """Trace any model that transformers has. If that fails, return its tensors and a gap."""
    family = str(config.get("model_type"))
    if "model_type" not in config:
        message = "a config.json needs this key, and an inventory needs params"
        raise ScenarioError(message, "model_type")
    if not is_available():
        if family in FAMILIES:
            raise MissingExtra(f"tracing this {family!r} model", "torch")
        near = get_close_matches(family.lower(), FAMILIES, n=1)
        hint = f" (the nearest is {near[0]!r})" if near else ""
        raise MissingExtra(f"{family!r} is no built-in family{hint}, and tracing it", "torch")
    text = json.dumps(config, sort_keys=True, default=str)
    model, holds = _traced(text, sample._replace(micro_batch=min(sample.micro_batch, 2)))
    if holds not in (None, sample.micro_batch):
        model, _ = _traced(text, sample)
    return _named(model, name)


@lru_cache(maxsize=16)
def _named(model: Model, name: str) -> Model:
    """Return the same object each time, since the caches of profiles go by identity."""
    return replace(model, name=name)


@lru_cache(maxsize=16)
def _traced(text: str, sample: SampleBatch) -> tuple[Model, int | None]:
    """Return the model, and the only micro-batch size that it holds for, if there is one."""
    from zsim.model.tracing.format import StoredTrace

    key = text, sample._replace(inputs=sample.inputs.model_dump())  # type: ignore[arg-type]
    found = _cached_on_disk(key, lambda: _trace(json.loads(text), sample))
    rows = [NamedParameter(name, tuple(shape), *rest) for name, shape, *rest in found["rows"]]
    patching = found["patching"] and Patching(**found["patching"])
    listed = replace(assemble("", rows), patching=patching)
    if "trace" not in found:
        reason = f"the model cannot be traced: {found['failure']}"
        if sample.inputs.given:
            raise ScenarioError(reason, "training.inputs")
        return replace(listed, gaps=(no_activations(reason),)), None
    trace = parse(StoredTrace, found["trace"])
    return trace.to_model(listed, sample), trace.recordings[0].micro_batch


def _trace(config: Mapping[str, Any], sample: SampleBatch) -> dict[str, Any]:
    with working("tracing"):
        with working("importing torch"):
            from zsim.model.tracing.capture import capture
            from zsim.model.tracing.feeds import HuggingFaceBatch

        with working(f"building {config['model_type']}"):
            module = _built_on_meta(config, sample.unfused)
        rows = [row for row, _ in rows_of(module)]
        batch = HuggingFaceBatch(module, sample)
        found = {"rows": rows, "patching": batch.patching and asdict(batch.patching)}
        try:
            trace = capture(module, batch.feed(), sample.micro_batch)
        except Untraceable as error:
            return found | {"failure": error.message}
    return found | {"trace": trace.model_dump(mode="json")}


def _built_on_meta(config: Mapping[str, Any], unfused: bool) -> Any:
    import torch
    import transformers

    if (family := str(config["model_type"])) not in transformers.CONFIG_MAPPING:
        remote = ", and zsim never runs a repository's own code" if "auto_map" in config else ""
        hint = "use its safetensors or zsim.from_torch"
        raise ScenarioError(f"transformers does not know {family!r}{remote}; {hint}", "model_type")
    _check_layers(config)
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager" if unfused else None}
    try:
        settings = transformers.CONFIG_MAPPING[family].from_dict(_without_fetching(config))
        named = getattr(transformers, (config.get("architectures") or [""])[0], None)
        named = named or _with_vocabulary_head(settings)
        is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
        with torch.device("meta"):
            if named and is_model:
                return named._from_config(settings, **options)
            return transformers.AutoModel.from_config(settings, trust_remote_code=False, **options)
    except Exception as error:  # transformers raises many kinds for a bad config.
        raise ScenarioError(f"transformers cannot build it: {error!s:.300}") from None


def _with_vocabulary_head(settings: Any) -> Any:
    """Return the class that trains such a model on tokens, or None if transformers has none."""
    import transformers

    tasks = "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM"
    mappings = (getattr(transformers, f"MODEL_FOR_{t}_MAPPING") for t in (*tasks, "CAUSAL_LM"))
    return next(filter(None, (mapping.get(type(settings), None) for mapping in mappings)), None)


def _check_layers(config: Mapping[str, Any]) -> None:
    for key, value in config.items():
        if isinstance(value, Mapping):
            _check_layers(value)
        elif key.endswith(("_layers", "n_layer")) and isinstance(value, int):
            check_tensor_count(value, key)


def _without_fetching(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_fetching(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if not key.removesuffix("_internal").endswith(_FETCHING)
    }


def _cached_on_disk(key: object, make: Callable[[], Any]) -> Any:
    """Return the JSON that `make` gives. Only the first run of a scenario then imports torch."""
    from platformdirs import user_cache_path

    from zsim.model.tracing.format import VERSION

    text = json.dumps([key, _tracer_version()], sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest()
    path = user_cache_path("zsim") / f"traces-v{VERSION}" / f"{digest[:32]}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    content = make()
    with suppress(ScenarioError):
        save_for_editing(path, json.dumps(content), force=True)
    return content


@cache
def _tracer_version() -> list[str]:
    """Identify all the code that a trace depends on."""
    folder = Path(__file__).parents[1]
    files = [*sorted(folder.glob("tracing/*.py")), folder / "images.py", Path(__file__)]
    own = b"".join(file.read_bytes() for file in files)
    return [*map(version, ("torch", "transformers")), hashlib.sha256(own).hexdigest()]
