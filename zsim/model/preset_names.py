"""This module reads a checkpoint's name: which preset has its sizes, and its quantization."""

import re
from typing import NamedTuple

from zsim.model.presets import PRESETS, preset_on_hub

_QUANTIZED = re.compile(
    r"-(?:unsloth-)?(?:bnb|awq|gptq|gguf|hqq|aqlm|eetq|nf4|int[48]|[2-8]-?bits?|(?:mx|nv)?fp[48]"
    r"|w[48]a\d+|quantized)(?![a-z0-9])(?:[-.](?:[48]-?bit|int[48]|nf4|dynamic|w[48]a\d+|bf16))*"
)
_MIRRORS = {"unsloth", "nousresearch", "llm-research", "ai-modelscope", "modelscope", "zhipuai"}
"""These publish other makers' models under the same names."""
_FOLDER = re.compile(r"(.*[-_])?(models?|checkpoints?|ckpts?|weights|pretrained|hf|data|cache)")
_SAME_SIZES = (
    (r"(qwen3-.*?)-(instruct|thinking)-2507", r"\1"),
    (r"(qwen3-(vl|next)-.*?)-thinking", r"\1"),
    (r"qwen2\.5-coder-(.*)", r"qwen2.5-\1"),
    (r"qwen2\.5-math-((1\.5|7)b.*)", r"qwen2.5-\1"),
    (r"qwen3-coder-(30b-a3b.*)", r"qwen3-\1"),
    (r"deepseek-r1-distill-qwen-(7|14|32)b", r"qwen2.5-\1b"),  # The 1.5B has an untied head.
    (r"deepseek-r1-distill-llama-(8|70)b", r"llama-3.1-\1b"),
    (r"llama-3\.3-(70b.*)", r"llama-3.1-\1"),
    (r"deepseek-(r1|r1-0528|v3-0324|v3\.1)", "deepseek-v3"),
    (r"kimi-k2-instruct-0905", "kimi-k2"),
)
"""Each of these releases is another training of the model on the right."""
_MAKERS = sorted({preset.hub.partition("/")[0].lower() for preset in PRESETS.values()})


class Quantization(NamedTuple):
    """A checkpoint's name says that its weights are stored so."""

    label: str
    dtype: str
    """This is the nearest dtype that zsim has."""
    is_exact: bool
    """If true, it is bitsandbytes' own format throughout."""


def _maker_and_model(name: str) -> tuple[str, str]:
    """Return the maker, which is empty for a folder's name, and the model's own name."""
    name = name.strip().lower().rstrip("/").replace("___", ".")  # ModelScope's cache has no dots.
    if cached := re.search(r"models--[\w.-]+--([\w.-]+)", name):
        return "", cached[1]
    folder, _, model = name.rpartition("/")
    is_hub_name = re.fullmatch(r"\w[\w.-]*", folder) and not _FOLDER.fullmatch(folder)
    return folder if is_hub_name else "", model


def preset_named(name: str) -> str | None:
    """Return the preset that surely has the sizes of a Hub repository or of a folder named so.

    A stranger's repository may be anything under any name, so it has none.
    """
    maker, model = _maker_and_model(name[-300:])
    model = _QUANTIZED.sub("", model)
    if maker and maker not in _MIRRORS and maker not in _MAKERS:
        return None
    models = [
        model,
        *(re.sub(old, new, model) for old, new in _SAME_SIZES if re.fullmatch(old, model)),
    ]
    found = (preset_on_hub(f"{each}/{one}") for one in models for each in _MAKERS)
    return next(filter(None, found), None)


def preset_of_repository(name: str) -> str | None:
    """Return `preset_named` only for the Hub name of an unquantized model, and not for a path."""
    is_hub_name = _maker_and_model(name[-300:])[0]
    return preset_named(name) if is_hub_name and not quantization_named(name) else None


def quantization_named(name: str) -> Quantization | None:
    """Return how the weights are quantized, if the name says that they are."""
    if not (found := _QUANTIZED.search(_maker_and_model(name[-300:])[1])):
        return None
    label = found[0][1:]
    has_bytes = re.search("(int|fp|w)8|8-?bit", label)
    return Quantization(label, "int8" if has_bytes else "nf4", label.startswith(("bnb", "nf4")))
