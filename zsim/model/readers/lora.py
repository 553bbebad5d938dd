"""PEFT's adapter_config.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zsim.errors import ScenarioError
from zsim.files import naming, read_json
from zsim.model.transforms.lora import Lora
from zsim.schema import parse

_UNMODELLED = (
    *("use_dora", "rank_pattern", "layers_to_transform", "layer_replication", "lora_bias"),
    *("exclude_modules", "trainable_token_indices"),
)


def read_adapter_config(path: Path) -> tuple[Lora, Any]:
    """PEFT's adapter_config.json, and the base model that it names."""
    config = read_json(path)
    with naming(path):
        if (
            not isinstance(config, Mapping)
            or str(config.get("peft_type", "lora")).strip().lower() != "lora"
        ):
            raise ScenarioError("zsim models LORA adapters only", "peft_type")
        for key in (*_UNMODELLED, "bias"):
            if config.get(key) not in (None, "none", {}, []) and config[key] is not False:
                raise ScenarioError("zsim does not model this setting", key)
        if not config.get("target_modules") and not config.get("target_parameters"):
            raise ScenarioError("this key is required", "target_modules")
        names = {"rank": "r", "targets": "target_modules", "modules_to_save": "modules_to_save"}
        stated = {ours: config.get(theirs) for ours, theirs in names.items()}
        stated["dropout"] = config.get("lora_dropout")
        if parameters := config.get("target_parameters"):
            stated |= {"targets": stated["targets"] or (), "target_parameters": parameters}
        lora = parse(Lora, stated)
    return lora, config.get("base_model_name_or_path")
