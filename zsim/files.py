"""Reading users' files, and writing ours without ever leaving half of one."""

import codecs
import gzip
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zsim.errors import ScenarioError

_GZIP_MAGIC = b"\x1f\x8b"


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if raw.startswith(_GZIP_MAGIC) else raw
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return raw.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise ScenarioError("a damaged or cut-off gzip file", file=str(path)) from None
    except OSError as error:
        raise ScenarioError(f"cannot read it: {error.strerror}", file=str(path)) from None
    except UnicodeDecodeError:
        raise ScenarioError("not a text file; save it as UTF-8", file=str(path)) from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ScenarioError(f"not JSON: {error.msg}", file=str(path), line=error.lineno) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft with the same suffix, which takes the place of `path` once it is complete."""
    draft = path.with_name(f".{path.stem}.{os.getpid()}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ScenarioError(f"cannot write it: {error.strerror}", file=str(path)) from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")
