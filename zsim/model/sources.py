"""Turns whatever a scenario's `model` key holds into a Model."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from zsim.errors import ScenarioError
from zsim.files import read_json
from zsim.model import families
from zsim.model.assembly import freeze
from zsim.model.inline import Inventory, ParameterCount, Sizes
from zsim.model.presets import PRESETS
from zsim.model.tensors import Model
from zsim.schema import Patterns, Section, choose, parse


class Adapted(Section):
    source: Any
    """Any other form of `model`."""
    frozen: Patterns = ()
    """Globs over tensor names that get no gradient."""


def load_model(source: object, folder: Path) -> Model:
    """Paths in `source` are relative to `folder`."""
    if isinstance(source, Model):
        return source
    if isinstance(source, str | Path):
        if (folder / source).exists():
            return _from_path(folder / source)
        return _preset(choose(source, PRESETS, "preset or file", "model"))
    if not isinstance(source, Mapping):
        raise ScenarioError("must be a preset, a path, sizes, an inventory or a count", "model")
    if "source" in source:
        adapted = parse(Adapted, source, "model")
        return freeze(load_model(adapted.source, folder), adapted.frozen, "model.frozen")
    if "params" in source:
        return parse(Inventory, source, "model").build()
    if "parameters" in source:
        return parse(ParameterCount, source, "model").build()
    return parse(Sizes, source, "model").build()


@cache
def _preset(name: str) -> Model:
    return families.from_config(name, PRESETS[name])


def _from_path(path: Path) -> Model:
    path = path / "config.json" if path.is_dir() else path
    content = read_json(path)
    name = path.resolve().parent.name if path.stem in ("config", "params") else path.stem
    try:
        if "params" in content:
            known = {key: content[key] for key in Inventory.model_fields if key in content}
            return parse(Inventory, known).build(name)
        return families.from_config(name, content)
    except ScenarioError as error:
        error.file = str(path)
        raise
