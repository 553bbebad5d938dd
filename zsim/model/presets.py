"""Well-known models. presets.json has each one's Hub name, and the sizes that its makers state."""

import json
import re
from difflib import get_close_matches
from importlib.resources import files
from typing import Any, NamedTuple


class Preset(NamedTuple):
    """A preset is a well-known model that needs no download."""

    hub: str
    config: dict[str, Any]
    """These are the keys of its config.json that decide shapes."""
    note: str | None = None
    parameters: int | None = None
    """A model that has to be traced states its count, so that listing it needs no torch."""
    lacks_tower: bool = False
    """If true, it is the language model of a repository that has a vision tower too."""


PRESETS = {
    name: Preset(**fields)
    for name, fields in json.loads(files(__package__).joinpath("presets.json").read_bytes()).items()
}
# These words mark another training of the same shapes.
_VARIANT = re.compile(r"(-(instruct|chat|it|pt|base|hf))+(?=-v[\d.]+$|$)|(?<=/)meta-")


def preset_on_hub(repository: str) -> str | None:
    """Return the preset with the shapes of a Hub repository, whether base or tuned."""
    return _BY_HUB_NAME.get(_VARIANT.sub("", repository.strip().lower()))


def with_tower(name: str) -> str | None:
    """Return the preset of the whole vision-language model, if this one is its language model."""
    return whole if (whole := f"{name}-vision") in PRESETS else None


_BY_HUB_NAME = {_VARIANT.sub("", p.hub.lower()): name for name, p in reversed(PRESETS.items())}
_SIZE = re.compile(r"(?<![\d.])(?:\d+x)?\d+(?:\.\d+)?[bm](?![a-z])")
_FAMILY = re.compile("[a-z]*")


def presets_like(name: str) -> list[str]:
    """Return the presets that an unknown name may mean: the nearest of its family and size."""

    def family(preset: str) -> str:
        return "".join(_FAMILY.findall(preset)[:1])

    def sizes(preset: str) -> list[str]:
        return _SIZE.findall(preset)[:1]

    name = name.strip().lower().replace("_", "-")
    # A known family is nearest to itself, so only a misspelt one becomes another.
    families = sorted(set(map(family, PRESETS)))
    jumbled = [each for each in families if sorted(each) == sorted(family(name))]
    meant = get_close_matches(family(name), families, n=1, cutoff=0.75) or jumbled[:1]
    alike = [p for p in PRESETS if [family(p)] == meant and sizes(p) == sizes(name)]
    longer = [preset for preset in alike if preset.startswith(name)]
    return longer or get_close_matches(name, alike, n=1)
