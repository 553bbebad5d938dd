"""`hf://org/name`: the config and, if need be, the safetensors headers. Never the weights."""

from functools import cache
from pathlib import Path
from typing import Any

from zsim.io.errors import MissingExtra, ScenarioError
from zsim.io.files import read_json
from zsim.model.model import Model
from zsim.model.readers.config import from_config
from zsim.model.readers.headers import from_headers
from zsim.model.workload import SampleBatch

PREFIX = "hf://"
_CAUSES = {
    "OfflineModeIsEnabled": "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set, and the model is not "
    "in the cache; unset it, or give a local config.json",
    "GatedRepoError": "the model is gated; accept its terms on its page, and run `hf auth login`",
    "RepositoryNotFoundError": "there is no such model, or it is private; check the name, and for "
    "a private model run `hf auth login`",
    "RevisionNotFoundError": "the model has no such branch, tag or commit",
    "RemoteEntryNotFoundError": "the repository has no config.json",
    "NotASafetensorsRepoError": "its architecture is not built in, and it has no safetensors; "
    "pip install 'zsim[torch]'",
}
"""These are the client's errors, each before its base class."""
_STATUSES = {
    401: "the Hub rejects your token (HTTP 401); run `hf auth login`",
    403: "the Hub denies access (HTTP 403); check your token's permissions",
    429: "the Hub has had too many requests (HTTP 429); try again later",
}


def from_hub(address: str, sample: SampleBatch) -> Model:
    """Return the model at `hf://org/name`, which may end in `@revision`."""
    try:
        import huggingface_hub as hub
    except ImportError:
        raise MissingExtra(f"reading {address}", "hub") from None
    repository, _, revision = address[len(PREFIX) :].strip("/").partition("@")
    name, version = repository.rpartition("/")[2], {"revision": revision or None}
    path = _fetched(address, hub.hf_hub_download, repository, "config.json", **version)

    def listed() -> Model:
        found = _fetched(address, hub.get_safetensors_metadata, repository, **version)
        tensors = (item for file in found.files_metadata.values() for item in file.tensors.items())
        return from_headers(name, {key: {"dtype": t.dtype, "shape": t.shape} for key, t in tensors})

    return from_config(name, read_json(Path(path), mapping=True), sample, listed)


@cache
def _fetched(address: str, request: Any, *arguments: str, **options: Any) -> Any:
    try:
        return request(*arguments, **options)
    except Exception as error:  # The client raises its own kinds and those of its HTTP library.
        raise ScenarioError(f"cannot fetch {address}: {_cause(error)}", "model") from None


def _cause(error: BaseException) -> str:
    """Say why a request failed, and what the user can do about it."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):  # It only says that the cache is empty.
        error = error.__cause__ or error
    for kind, cause in _CAUSES.items():
        if isinstance(error, getattr(errors, kind)):
            return cause
    said = (str(error).strip().splitlines() or [repr(error)])[0][:200]
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status >= 500:
            return f"the Hub is failing (HTTP {status}); try again later"
        return _STATUSES.get(status, said)
    if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):  # httpx or httpx2
        return f"the Hub cannot be reached ({said}); check the network, or give a local config.json"
    return said
