"""safetensors files, from their headers alone."""

import re
from collections.abc import Mapping
from dataclasses import replace
from glob import escape
from pathlib import Path
from typing import Any

from zsim.io.errors import ScenarioError, counted
from zsim.io.files import MOST_BYTES, parse_json, read_json
from zsim.io.schema import Index, parse_value
from zsim.model.model import LOOKUP_WORDS, Model, NamedParameter, assemble
from zsim.model.tensors import block_of

INDEX = ".safetensors.index.json"
_SHARD = re.compile(r"(.*\D|)\d+(-of-0*(\d{1,5})\.safetensors)")
_MOST_NAMED = 5
_FLOATS = ("F64", "F32", "F16", "BF16")
_BUFFER = re.compile(
    r"(^|\.)(masked_bias|inv_freq|position_ids|running_mean|running_var|num_batches_tracked)$"
)


def read_safetensors(path: Path) -> dict[str, Any]:
    """Return the tensors of the whole model that a folder, an index or any one shard belongs to."""
    tensors: dict[str, Any] = {}
    files = _files_of(path)
    if missing := [file.name for file in files if not file.exists()]:
        more = f" and {len(missing) - _MOST_NAMED:,} more" if missing[_MOST_NAMED:] else ""
        raise ScenarioError(
            f"the model lacks {len(missing):,} of its {counted(len(files), 'shard')}: "
            f"{', '.join(missing[:_MOST_NAMED])}{more}; add them, or the model's config.json"
        )
    for file in files:
        header = _header(file)
        if twice := header.keys() & tensors.keys():
            raise ScenarioError(f"{min(twice)!r} is in another file too; name one", file=str(file))
        tensors |= header
    return tensors


def _files_of(path: Path) -> list[Path]:
    if path.name.lower().endswith(INDEX):
        return _listed_in(path)
    for index in sorted((path if path.is_dir() else path.parent).glob(f"*{INDEX}")):
        files = _listed_in(index)
        if path.is_dir() or path in files:
            return files
    return _with_siblings(list(path.glob("*.safetensors")) if path.is_dir() else [path])


def _listed_in(index: Path) -> list[Path]:
    content = read_json(index)
    files = content.get("weight_map") if isinstance(content, Mapping) else None
    if not isinstance(files, Mapping):
        raise ScenarioError("an index needs this key", "weight_map", str(index))
    return [index.parent / file for file in sorted(set(map(str, files.values())))]


def _with_siblings(files: list[Path]) -> list[Path]:
    """Add the other shards that a name such as `model-00001-of-00003.safetensors` tells of."""
    found = set(files)
    for stem, rest, count in {m.groups() for f in files if (m := _SHARD.fullmatch(f.name))}:
        folder = files[0].parent
        width = min(len(f.name) for f in folder.glob(f"{escape(stem)}*{rest}")) - len(stem + rest)
        names = [folder / f"{stem}{n:0{width}}{rest}" for n in range(int(count) + 1)]
        if not names[0].exists():
            del names[0]
        elif not names[-1].exists():  # Shards that count from 0 may end with either number.
            del names[-1]
        found.update(names)
    return sorted(found)


def from_headers(name: str, tensors: Mapping[str, Any]) -> Model:
    rows, buffers = [], 0
    for key, entry in tensors.items():
        if not isinstance(entry, Mapping):
            raise ScenarioError("must have a dtype and a shape", key)
        shape = parse_value(tuple[Index, ...], entry.get("shape"), f"{key}.shape")
        is_mask = key.endswith(".bias") and len(shape) == 4 and shape[:2] == (1, 1)
        if is_mask or _BUFFER.search(key) or entry.get("dtype") in ("BOOL", "I64"):
            buffers += 1
        elif entry.get("dtype") not in _FLOATS:
            raise ScenarioError(
                f"zsim does not model quantized weights ({entry.get('dtype')})", key
            )
        else:
            rows.append(NamedParameter(key, shape))
    note = (
        "Read from safetensors headers alone, so this is assumed: tensors are in name order, "
        f"with embeddings first; none is tied or frozen; {buffers} masks and other buffers "
        "are not parameters. A tied head is not in the file, and its compute is missing."
    )
    return replace(assemble(name, sorted(rows, key=_likely_place)), notes=(note,))


def _header(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            raw = file.read(min(length, MOST_BYTES))
    except OSError as error:
        raise ScenarioError(f"cannot read it: {error.strerror}", file=str(path)) from None
    if len(raw) < length or not raw.startswith(b"{"):
        raise ScenarioError(
            "no safetensors header; is it cut off, or a Git LFS pointer?", file=str(path)
        )
    header = parse_json(raw.decode(errors="replace"), str(path))
    return {name: entry for name, entry in header.items() if name != "__metadata__"}


def _likely_place(row: NamedParameter) -> tuple[int, list[tuple[int, str]], bool]:
    is_lookup = any(word in row.module for word in LOOKUP_WORDS)
    stage = 1 if block_of(row.module) else 0 if is_lookup else 3 if "head" in row.module else 2
    parts = [(len(part) * part.isdigit(), part) for part in row.module.split(".")]
    return stage, parts, row.name.endswith("bias")
