"""Reading users' files."""

import gzip
import json
import math
import os
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from zsim.errors import ScenarioError
from zsim.units import MIB

MOST_BYTES = 64 * MIB
MOST_DEPTH = 40
_GZIP_MAGIC = b"\x1f\x8b"
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_read: set[Path] = set()


def read_text(path: Path, most_bytes: int = MOST_BYTES) -> str:
    """UTF-8, UTF-16 or Windows-1252, plain or gzipped, with any line ends."""
    raw = _read_bytes(path, most_bytes)
    _read.add(path.absolute())
    # Data is no prose, so no reading is dropped for looking messy.
    text = from_bytes(
        raw, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    ).best()
    if text is None:
        raise ScenarioError("not text that zsim can read; save it as UTF-8", file=str(path))
    return str(text).replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: Path, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            raw = (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file).read(
                most + 1
            )
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise ScenarioError("a damaged or cut-off gzip file", file=str(path)) from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ScenarioError(f"cannot read it: {cause}", file=str(path)) from None
    if len(raw) > most:
        raise ScenarioError(
            f"the limit for this file is {most // MIB:,} MiB, unpacked", file=str(path)
        )
    return raw


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add the file to any ScenarioError that has none."""
    try:
        yield
    except ScenarioError as error:
        error.file = error.file or str(path)
        raise


def read_json(path: Path, mapping: bool = False) -> Any:
    content = parse_json(read_text(path), str(path))
    if mapping and not isinstance(content, dict):
        raise ScenarioError("expected a JSON object", file=str(path))
    return content


def parse_json(text: str, file: str | None) -> Any:
    with json_errors(file):
        content = json.loads(text, object_pairs_hook=partial(without_duplicates, file=file))
    check_depth(content, file)
    return content


@contextmanager
def json_errors(file: str | None) -> Iterator[None]:
    """Turn whatever `json.loads` raises into a ScenarioError."""
    try:
        yield
    except ScenarioError:
        raise
    except json.JSONDecodeError as error:
        raise ScenarioError(f"not JSON: {error.msg}", file=file, line=error.lineno) from None
    except (RecursionError, ValueError):
        raise ScenarioError("nested too deeply, or a number is too long", file=file) from None


def check_depth(content: Any, file: str | None) -> None:
    level = [content]
    for _ in range(MOST_DEPTH + 1):
        nested = (item for item in level if isinstance(item, dict | list))
        level = [
            each for item in nested for each in (item.values() if isinstance(item, dict) else item)
        ]
    if level:
        raise ScenarioError(f"nested more than {MOST_DEPTH} levels deep", file=file)


def without_duplicates(pairs: list[tuple[str, Any]], file: str | None) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        twice = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ScenarioError("a duplicate key; keep one", twice, file)
    return content


def was_read(path: Path) -> bool:
    """Whether `read_text` has read this file, under any name, since `forget_reads`."""
    return any(read.exists() and read.samefile(path) for read in _read)


def forget_reads() -> None:
    _read.clear()


def relative(path: Path, folder: Path) -> str:
    return Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()
