"""The one way that zsim writes files: all of them or none, and never over a user's own.

A hidden record in each folder lists what zsim wrote there. A file is zsim's to replace while it is
as recorded and the command has not read it.

Commands that write to one folder take turns, and after a SIGKILL the next one mends it. Other
commands' files stay. A symbolic link, a pipe or a device is written through.
"""

import hashlib
import json
import logging
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from zsim.io.errors import ScenarioError
from zsim.io.files import was_read
from zsim.io.swap import digest_of, holding, swap_in, write_errors

RECORD = ".zsim-files.json"
Content = str | bytes


class _WrittenFile(BaseModel, defer_build=True):
    sha256: str
    command: str | None
    """The command whose `--out` wrote it, or None for a file on its own."""


class _FolderRecord(BaseModel, defer_build=True):
    version: Literal[1] = 1
    files: dict[str, _WrittenFile] = {}


def save_folder(
    folder: Path, contents: Mapping[str, Content], command: str, force: bool = False
) -> list[Path]:
    """Write the files by name, and remove what else the same command last wrote there."""
    files = _without_streams(folder, contents)
    with holding(folder), write_errors(folder):
        record = _record_in(folder)
        earlier = [
            path
            for path in sorted(folder.iterdir() if record.files else ())
            if path.name in record.files.keys() - contents.keys()
            and record.files[path.name].command
        ]
        stale = [
            path.name
            for path in earlier
            if record.files[path.name].command == command and _is_removable(path, record)
        ]
        _save(folder, files, command, force, stale)
    if left := [path.name for path in earlier if path.name not in stale]:
        logging.getLogger("zsim").warning(
            "%s also holds files from an earlier run: %s", folder, ", ".join(left)
        )
    return [folder / name for name in contents]


def save_file(path: Path, content: Content, force: bool = False) -> None:
    """Write one result, which a later one may replace."""
    path = _followed(path)
    if files := _without_streams(path.parent, {path.name: content}):
        with holding(path.parent), write_errors(path):
            _save(path.parent, files, None, force, [])


def save_for_editing(path: Path, content: Content, force: bool = False) -> None:
    """Write a file that is the user's from then on, so it is not recorded."""

    def refuse_to_overwrite() -> None:
        if path.exists() and not force:
            raise ScenarioError("exists already; give --force to overwrite it", file=str(path))

    with write_errors(path):
        refuse_to_overwrite()
        real = _followed(path)
        if files := _without_streams(real.parent, {real.name: content}):
            with holding(real.parent):
                refuse_to_overwrite()  # Another process may have been first.
                swap_in(real.parent, files)


def _followed(path: Path) -> Path:
    with write_errors(path):
        return path.resolve() if not _is_stream(path) and path.is_symlink() else path


def _without_streams(folder: Path, contents: Mapping[str, Content]) -> dict[str, bytes]:
    """Write into any pipes and devices, which may block, and return what is left for files."""
    files = {}
    for name, content in contents.items():
        raw = content if isinstance(content, bytes) else content.encode(errors="backslashreplace")
        with write_errors(path := folder / name):
            if _is_stream(path):
                path.write_bytes(raw)
            else:
                files[name] = raw
    return files


def _save(
    folder: Path, files: Mapping[str, bytes], command: str | None, force: bool, stale: list[str]
) -> None:
    record = _record_in(folder)
    entries = {name: entry for name, entry in record.files.items() if name not in stale}
    for name, raw in files.items():
        with write_errors(path := folder / name):
            if not force and (reason := _reason_to_keep(path, record)):
                message = f"{reason}; write elsewhere, or give --force to replace it"
                raise ScenarioError(message, file=str(path))
        entries[name] = _WrittenFile(sha256=hashlib.sha256(raw).hexdigest(), command=command)
    text = json.dumps(_FolderRecord(files=entries).model_dump(), indent=1)
    swap_in(folder, {**dict.fromkeys(stale), **files, RECORD: text.encode()})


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
    if digest_of(path) != record.files[path.name].sha256:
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
