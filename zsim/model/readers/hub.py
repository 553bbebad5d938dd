"""`hf://org/name`: the config and, if need be, the safetensors headers. Never the weights."""

from functools import cache
from pathlib import Path
from typing import Any

from zsim.errors import MissingExtra, ScenarioError
from zsim.files import read_json
from zsim.model.readers.config import from_config
from zsim.model.readers.headers import from_headers
from zsim.model.sample import Sample
from zsim.model.tensors import Model

PREFIX = "hf://"


def from_hub(address: str, sample: Sample) -> Model:
    try:
        import huggingface_hub as hub
    except ImportError:
        raise MissingExtra(f"reading {address}", "hub") from None
    repository, _, revision = address[len(PREFIX) :].strip("/").partition("@")
    name, version = repository.rpartition("/")[2], {"revision": revision or None}
    path = _fetched(address, hub.hf_hub_download, repository, "config.json", **version)
    try:
        return from_config(name, read_json(Path(path), mapping=True), sample)
    except MissingExtra:
        files = _fetched(
            address, hub.get_safetensors_metadata, repository, **version
        ).files_metadata
        tensors = (item for file in files.values() for item in file.tensors.items())
        return from_headers(name, {key: {"dtype": t.dtype, "shape": t.shape} for key, t in tensors})


@cache
def _fetched(address: str, request: Any, *arguments: str, **options: Any) -> Any:
    try:
        return request(*arguments, **options)
    except Exception as error:  # The client raises its own kinds and those of its HTTP library.
        cause = (str(error).strip().splitlines() or [repr(error)])[0]
        hint = "check the name, and for a gated model run `hf auth login`"
        raise ScenarioError(f"cannot fetch {address}; {hint} ({cause:.200})", "model") from None
