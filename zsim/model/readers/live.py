"""Models that exist as torch modules: the user's own, or one built on the meta device."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from zsim.errors import MissingExtra, ScenarioError, suggestion
from zsim.model.assembly import Row, assemble, check_tensor_count
from zsim.model.families import FAMILIES
from zsim.model.tensors import Model

# Through these a config can name code or weights to fetch.
_FETCHING_KEYS = (
    "auto_map",
    "attn_implementation",
    "experts_implementation",
    "use_pretrained_backbone",
)


def is_available() -> bool:
    return all(find_spec(package) for package in ("torch", "transformers"))


def rows_of(module: Any) -> list[tuple[Row, Any]]:
    """Each name with its parameter. Two names for one object are a tie."""
    first_names: dict[int, str] = {}
    rows = []
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if type(parameter).__name__ == "UninitializedParameter":
            raise ScenarioError(f"{name} is lazy and has no shape yet; run one forward first")
        if not parameter.is_floating_point():
            raise ScenarioError(
                f"zsim does not model quantized weights, and {name} is {parameter.dtype}"
            )
        first = first_names.setdefault(id(parameter), name)
        shape = tuple(
            getattr(parameter, "ds_shape", parameter.shape)
        )  # Stage 3 empties the tensor.
        rows.append(
            (Row(name, shape, parameter.requires_grad, None if first == name else first), parameter)
        )
    return rows


def built_on_meta(name: str, config: Mapping[str, Any]) -> Model:
    family = str(config.get("model_type"))
    if "model_type" not in config:
        raise ScenarioError(
            "a config.json needs this key, and an inventory needs params", "model_type"
        )
    if not is_available():
        hint = (
            "" if family in FAMILIES else f" (no built-in family; {suggestion(family, FAMILIES)})"
        )
        raise MissingExtra(f"building this {family!r} model{hint}", "torch")
    import torch
    import transformers

    if family not in transformers.CONFIG_MAPPING:
        remote = ", and zsim never runs a repository's own code" * ("auto_map" in config)
        message = (
            f"transformers does not know {family!r}{remote}; use its safetensors or zsim.from_torch"
        )
        raise ScenarioError(message, "model_type")
    for key, value in config.items():
        if key.endswith(("num_layers", "_hidden_layers", "n_layer")) and isinstance(value, int):
            check_tensor_count(value, key)
    try:
        settings = transformers.CONFIG_MAPPING[family].from_dict(_without_fetching(config))
        named = getattr(transformers, (config.get("architectures") or ["AutoModel"])[0], None)
        is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
        with torch.device("meta"):
            module = (
                named(settings)
                if named and is_model
                else transformers.AutoModel.from_config(settings, trust_remote_code=False)
            )
    except Exception as error:  # transformers raises many kinds for a bad config.
        raise ScenarioError(f"transformers cannot build it: {error!s:.300}") from None
    return assemble(name, [row for row, _ in rows_of(module)])


def _without_fetching(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_fetching(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if not key.removesuffix("_internal").endswith(_FETCHING_KEYS)
    }
