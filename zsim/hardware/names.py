"""Finds the preset that a driver's or a scheduler's name for a device means."""

import re

from zsim.hardware.presets import NODES, SHEETS
from zsim.io.errors import suggestion

_BRANDS = {"nvidia", "tesla", "geforce", "amd", "instinct", "gpu"}


def presets_like(name: str) -> list[str]:
    """Return the presets that a name such as `NVIDIA A100-SXM4-80GB` could mean.

    A preset must account for every word, since one more (`Laptop`, `MIG`, `Ti`, another size)
    makes it another device. Several are returned only if the name leaves out the size.
    """
    words = _words(name)
    exact = [preset for preset in NODES if _words(preset) == words]
    return exact or [preset for preset in SHEETS if _answers_to(preset, words)]


def preset_named(name: str) -> str:
    """Return the one preset that `name` means, or raise a `ValueError` that says what to write."""
    like = presets_like(name)
    if len(like) == 1:
        return like[0]
    if like:
        raise ValueError(f"{name!r} comes in several sizes; write {' or '.join(like)}")
    words = _words(name)
    if "gb10" in words:
        raise ValueError("no preset is a GB10: it shares its memory with the host")
    same_chip = (preset for preset in SHEETS if _chips(_words(preset)) & _chips(words))
    if related := sorted(same_chip, key=lambda preset: -_likeness(_words(preset), words)):
        raise ValueError(
            f"no preset is a {name}; start from {related[0]} and state its own memory, rates and "
            f"links, as in {{preset: {related[0]}, memory: ...}}"
        )
    raise ValueError(f"unknown device {name!r}; {suggestion(name, NODES)}")


def could_be(name: str, preset: str) -> bool:
    """Return whether a driver could give this name to the preset, patched or not."""
    return preset.removesuffix("-p2p") in presets_like(name)


def _answers_to(preset: str, words: set[str]) -> bool:
    return _model(preset) <= words <= _words(f"{preset} {SHEETS[preset]['other_words']}")


def _chips(words: set[str]) -> set[str]:
    """Return the words that name a chip, without any last letters: `v100s` is a `v100`."""
    return {found[0] for word in words if (found := re.match(r"[a-z]*\d+(?![\dg])", word))}


def _likeness(preset: set[str], words: set[str]) -> float:
    return len(preset & words) / len(preset | words)


def _model(preset: str) -> set[str]:
    """Return the words of a preset's name, but for its size."""
    return {word for word in _words(preset) if not re.fullmatch(r"\d+gb", word)}


def _words(name: str) -> set[str]:
    """Split a name so that `RTX4090` is `4090`, `80 G` is `80gb` and `SXM4` is `sxm`."""
    text = re.sub(r"[/-]|\brtx", " ", name.lower().replace("_", " "))
    text = re.sub(r"\b(\d+) ?g(?:i?b)?\b", r"\1gb", re.sub(r"\bsxm\d\b", "sxm", text))
    return set(text.split()) - _BRANDS
