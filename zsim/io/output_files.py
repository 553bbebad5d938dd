"""The one way that zsim writes files: all of them or none, and never over a user's own.

A hidden record in each folder lists what zsim wrote there. A file is zsim's to replace while it is
as recorded and the command has not read it.
"""

import hashlib
import json
import logging
import os
import secrets
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from zsim.io.errors import ScenarioError
from zsim.io.files import was_read

RECORD = ".zsim-files.json"
Content = str | bytes


class _WrittenFile(BaseModel):
    sha256: str
    command: str | None
    """The command whose `--out` wrote it, or None for a file on its own."""


class _FolderRecord(BaseModel):
    version: Literal[1] = 1
    files: dict[str, _WrittenFile] = {}


def save_folder(
    folder: Path, contents: Mapping[str, Content], command: str, force: bool = False
) -> list[Path]:
    """Write the files by name, and remove what else the same command last wrote there."""
    with _write_errors(folder):
        record = _record_in(folder)
        earlier = {
            path: record.files[path.name]
            for path in sorted(folder.iterdir() if record.files else ())
            if path.name in record.files.keys() - contents.keys()
            and record.files[path.name].command
        }
        stale = [
            path
            for path, written in earlier.items()
            if written.command == command and _is_removable(path, record)
        ]
    _save(folder, contents, command, force, stale)
    if left := [path.name for path in earlier if path not in stale]:
        logging.getLogger("zsim").warning(
            "%s also holds files from an earlier run: %s", folder, ", ".join(left)
        )
    return [folder / name for name in contents]


def save_file(path: Path, content: Content, force: bool = False) -> None:
    """Write one result, which a later one may replace."""
    with _write_errors(path):
        if not _is_stream(path) and path.is_symlink():
            path = path.resolve()
    _save(path.parent, {path.name: content}, None, force, [])


def save_for_editing(path: Path, content: Content, force: bool = False) -> None:
    """Write a file that is the user's from then on, so it is not recorded."""
    with _write_errors(path):
        if path.exists() and not force:
            raise ScenarioError("exists already; give --force to overwrite it", file=str(path))
    _commit({path: _encoded(content)})


def _save(
    folder: Path,
    contents: Mapping[str, Content],
    command: str | None,
    force: bool,
    stale: list[Path],
) -> None:
    changes = {folder / name: _encoded(content) for name, content in contents.items()}
    with _write_errors(folder):
        record = _record_in(folder)
    recorded = {}
    for path, raw in changes.items():
        with _write_errors(path):
            if _is_stream(path):
                continue
            if not force and (reason := _reason_to_keep(path, record)):
                message = f"{reason}; write elsewhere, or give --force to replace it"
                raise ScenarioError(message, file=str(path))
        recorded[path.name] = _WrittenFile(sha256=hashlib.sha256(raw).hexdigest(), command=command)
    if recorded:
        kept = {name: entry for name, entry in record.files.items() if folder / name not in stale}
        text = json.dumps(_FolderRecord(files=kept | recorded).model_dump(), indent=1)
        changes[folder / RECORD] = text.encode()
    _commit(dict.fromkeys(stale) | changes)


def _record_in(folder: Path) -> _FolderRecord:
    """Return the folder's record. Without a readable one, nothing there counts as zsim's."""
    try:
        return _FolderRecord.model_validate_json((folder / RECORD).read_bytes())
    except (FileNotFoundError, ValidationError):
        return _FolderRecord()


def _reason_to_keep(path: Path, record: _FolderRecord) -> str | None:
    if not path.exists() or not path.stat().st_size:
        return None
    if was_read(path):
        return "this command read it"
    if path.name not in record.files:
        return "zsim has no record of writing it"
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != record.files[path.name].sha256:
            return "it has changed since zsim wrote it"
    return None


def _is_removable(path: Path, record: _FolderRecord) -> bool:
    return stat.S_ISREG(path.lstat().st_mode) and not _reason_to_keep(path, record)


def _is_stream(path: Path) -> bool:
    """Return whether it is a pipe or a device, such as /dev/null. Raise if it is no file."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return False
    if stat.S_ISFIFO(mode) or stat.S_ISCHR(mode):
        return True
    if not stat.S_ISREG(mode):
        what = "a folder" if stat.S_ISDIR(mode) else "not a file"
        raise ScenarioError(f"cannot write it: it is {what}", file=str(path))
    return False


def _commit(changes: Mapping[Path, bytes | None]) -> None:
    """Write every draft, then swap them in; None removes. Any exception undoes the swaps."""
    swaps, streams = [], {}
    with ExitStack() as tidy, ExitStack() as undo:
        for path, raw in changes.items():
            with _write_errors(path):
                if raw is not None and _is_stream(path):
                    streams[path] = raw
                    continue
                real = path.resolve()  # A link stays a link, and its target gets the content.
                real.parent.mkdir(parents=True, exist_ok=True)
                draft, old = (real.parent / f".zsim-{secrets.token_hex(8)}" for _ in range(2))
                tidy.callback(_discard, draft, old)
                if raw is not None:
                    draft.write_bytes(raw)
                    if real.exists():
                        shutil.copymode(real, draft)
                swaps.append((real, draft, old))
        for path, raw in streams.items():
            with _write_errors(path):
                path.write_bytes(raw)
        for real, draft, old in swaps:
            with _write_errors(real):
                undo.callback(_restore, real, old, real.exists())
                for source, target in ((real, old), (draft, real)):
                    if source.exists():
                        source.replace(target)
        undo.pop_all()


def _restore(real: Path, old: Path, existed: bool) -> None:
    if not existed:
        _discard(real)
    elif old.exists():
        old.replace(real)


def _discard(*paths: Path) -> None:
    for path in filter(os.path.exists, paths):
        path.unlink()


def _encoded(content: Content) -> bytes:
    return content if isinstance(content, bytes) else content.encode(errors="backslashreplace")


@contextmanager
def _write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ScenarioError(f"cannot write it: {error.strerror}", file=str(path)) from None
