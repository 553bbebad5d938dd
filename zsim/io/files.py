"""Reads users' text and JSON files, and remembers which, so that none is overwritten."""

import codecs
import gzip
import json
import logging
import os
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from zsim.io.errors import ScenarioError
from zsim.io.units import MIB

MOST_BYTES = 64 * MIB
MOST_DEPTH = 40
_BLOCK = 4 * MIB
_GZIP_MAGIC = b"\x1f\x8b"
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]
"""Latin-1 takes any bytes, so UnicodeDammit never goes on to a declared or a guessed encoding."""
_HEAD = 256  # Only zeros this early are refused: a log that several nodes wrote may have holes.
_read: set[Path] = set()

# It would tell of replaced characters in every empty file.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())


def read_text(path: Path, most_bytes: int = MOST_BYTES) -> str:
    """Return the text of a plain or gzipped file, with Unix line ends.

    It may be UTF-8, Windows-1252, or UTF-16 with its byte-order mark.
    """
    text, encoding, marked = _decoded(_read_bytes(path, most_bytes))
    _read.add(path.absolute())
    if marked not in (None, encoding):
        cause = f"its byte-order mark says {marked}, but it is damaged or cut off"
    elif "\0" in text[:_HEAD]:
        cause = "it has zero bytes, so it is UTF-16 without a byte-order mark, or not text"
    elif encoding == _ENCODINGS[-1]:
        cause = "it is not UTF-8, UTF-16 or Windows-1252"
    else:
        return text.replace("\r\n", "\n").replace("\r", "\n")
    raise ScenarioError(f"{cause}; save it as UTF-8", file=str(path))


def _decoded(raw: bytes) -> tuple[str, str | None, str | None]:
    """Return the text, its encoding, and the encoding that a byte-order mark claims."""
    with suppress(UnicodeDecodeError):
        return raw.decode("utf-8-sig"), "utf-8", None
    from bs4.dammit import UnicodeDammit  # It takes longer to import than most jobs to simulate.

    found = UnicodeDammit(raw, user_encodings=_ENCODINGS)
    return found.unicode_markup or "", found.original_encoding, found.detector.sniffed_encoding


def read_blocks(path: Path) -> Iterator[str]:
    """Yield a plain or gzipped log of any size, in blocks. What cannot be decoded is replaced."""
    with _opened(path) as file:
        raw = file.read(_BLOCK)
        is_wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        decoder = codecs.getincrementaldecoder("utf-16" if is_wide else "utf-8")("replace")
        while raw:
            # Without its mark, UTF-16 reads as the same text with zeros in between.
            yield decoder.decode(raw).replace("\0", "")
            raw = file.read(_BLOCK)


@contextmanager
def _opened(path: Path) -> Iterator[BufferedIOBase]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise ScenarioError("a damaged or cut-off gzip file", file=str(path)) from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ScenarioError(f"cannot read it: {cause}", file=str(path)) from None


def _read_bytes(path: Path, most: int) -> bytes:
    with _opened(path) as file:
        raw = file.read(most + 1)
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
    """Return a JSON file's content, which must be an object if `mapping` is set."""
    content = parse_json(read_text(path), str(path))
    if mapping and not isinstance(content, dict):
        raise ScenarioError("expected a JSON object", file=str(path))
    return content


def parse_json(text: str, file: str | None) -> Any:
    """Return the value of a JSON text. Duplicate keys and deep nesting are errors."""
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
    """Raise if lists and dicts are nested more than `MOST_DEPTH` levels deep."""
    level = [content]
    for _ in range(MOST_DEPTH + 1):
        nested = (item for item in level if isinstance(item, dict | list))
        level = [
            each for item in nested for each in (item.values() if isinstance(item, dict) else item)
        ]
    if level:
        raise ScenarioError(f"nested more than {MOST_DEPTH} levels deep", file=file)


def without_duplicates(pairs: list[tuple[str, Any]], file: str | None) -> dict[str, Any]:
    """Return the pairs as a dict, or raise if a key comes twice."""
    if len(content := dict(pairs)) < len(pairs):
        twice = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ScenarioError("a duplicate key; keep one", twice, file)
    return content


def was_read(path: Path) -> bool:
    """Return whether `read_text` has read this file, under any name, since `forget_reads`."""
    return any(read.exists() and read.samefile(path) for read in _read)


def forget_reads() -> None:
    """Forget which files were read, as at the start of a command."""
    _read.clear()


def relative(path: Path, folder: Path) -> str:
    """Return the path as seen from the folder, with forward slashes."""
    return Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()
