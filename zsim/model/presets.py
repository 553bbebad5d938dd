"""Well-known models. presets.json has each one's Hub name, and the sizes that its makers state."""

import json
import re
from importlib.resources import files
from typing import Any, NamedTuple


class Preset(NamedTuple):
    """A preset is a well-known model that needs no download."""

    hub: str
    config: dict[str, Any]
    """These are the keys of its config.json that decide shapes."""
    note: str | None = None


PRESETS = {
    name: Preset(**fields)
    for name, fields in json.loads(files(__package__).joinpath("presets.json").read_bytes()).items()
}
# These words mark another training of the same shapes.
_VARIANT = re.compile(r"(-(instruct|chat|it|pt|base|hf))+(?=-v[\d.]+$|$)|(?<=/)meta-")


def preset_on_hub(repository: str) -> str | None:
    """Return the preset with the shapes of a Hub repository, whether base or tuned."""
    return _BY_HUB_NAME.get(_VARIANT.sub("", repository.strip().lower()))


_BY_HUB_NAME = {_VARIANT.sub("", preset.hub.lower()): name for name, preset in PRESETS.items()}
