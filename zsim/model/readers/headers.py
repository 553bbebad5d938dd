"""safetensors files, from their headers alone."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from zsim.errors import ScenarioError
from zsim.files import MOST_BYTES, parse_json, read_json
from zsim.model.assembly import LOOKUP_WORDS, Row, assemble
from zsim.model.tensors import Model, block_of
from zsim.schema import Index, parse_value

_FLOATS = ("F64", "F32", "F16", "BF16")
_BUFFER = re.compile(
    r"(^|\.)(masked_bias|inv_freq|position_ids|running_mean|running_var|num_batches_tracked)$"
)


def read_safetensors(path: Path) -> dict[str, Any]:
    """The tensors of one file, or of all that an index lists."""
    if path.suffix.lower() != ".json":
        return _header(path)
    index = read_json(path)
    files = index.get("weight_map") if isinstance(index, Mapping) else None
    if not isinstance(files, Mapping):
        raise ScenarioError("an index needs this key", "weight_map", str(path))
    return read_all(path.parent / file for file in sorted(set(map(str, files.values()))))


def read_all(paths: Iterable[Path]) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for path in paths:
        header = _header(path)
        if twice := header.keys() & tensors.keys():
            raise ScenarioError(f"{min(twice)!r} is in another file too; name one", file=str(path))
        tensors |= header
    return tensors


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
            rows.append(Row(key, shape))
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


def _likely_place(row: Row) -> tuple[int, list[tuple[int, str]], bool]:
    is_lookup = any(word in row.module for word in LOOKUP_WORDS)
    stage = 1 if block_of(row.module) else 0 if is_lookup else 3 if "head" in row.module else 2
    parts = [(len(part) * part.isdigit(), part) for part in row.module.split(".")]
    return stage, parts, row.name.endswith("bias")
