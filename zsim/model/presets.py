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
    name = name.strip().lower().replace("_", "-")
    family, rest, size = _parts(name)
    # A known family is nearest to itself, so only a misspelt one becomes another.
    families = sorted({_parts(preset)[0] for preset in PRESETS})
    jumbled = [each for each in families if sorted(each) == sorted(family)]
    meant = get_close_matches(family, families, n=1, cutoff=0.75) or jumbled[:1]

    def is_alike(preset: str) -> bool:
        own_family, own_rest, own_size = _parts(preset)
        if [own_family] != meant or own_size != size:
            return False
        if not size:  # Words such as `air`, `mini` and `xl` are sizes too, and so may a version be.
            is_same_version = re.findall(r"\d", rest) == re.findall(r"\d", own_rest)
            return is_same_version and bool(get_close_matches(rest, [own_rest], cutoff=0.75))
        return own_family == family or own_rest.startswith(rest)  # LLaVA is no misspelt Llama.

    alike = list(filter(is_alike, PRESETS))
    longer = [preset for preset in alike if preset.startswith(name)]
    return longer or get_close_matches(name, alike, n=1)


def _parts(name: str) -> tuple[str, str, list[str]]:
    """Return a name's family, the letters and digits after it, and its size if it has one."""
    family = "".join(_FAMILY.findall(name)[:1])
    rest = re.sub(r"\W", "", _VARIANT.sub("", name).removeprefix(family))
    return family, rest, _SIZE.findall(name)[:1]
