"""Replaces several files of a folder as one change, whatever stops the process.

A writer holds the folder's lock, and lists its swaps in a journal before it makes them. The next
writer that finds a journal undoes an unfinished change, or tidies up after a finished one.
"""

import hashlib
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from zsim.io.errors import ScenarioError
from zsim.io.progress import working

LOCK, JOURNAL = ".zsim-lock", ".zsim-journal.json"
_ENDING_SIGNALS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]


class _Swap(BaseModel):
    name: Annotated[str, Field(pattern=r"^[^/\x00]+$")]
    token: Annotated[str, Field(pattern=r"^[0-9a-f]+$")]
    sha256: str | None
    """The new content's digest, or None if the file is to go."""
    existed: bool

    def paths(self, folder: Path) -> tuple[Path, Path, Path]:
        """Return the file, its draft, and where the old one waits. A link stays a link."""
        real = Path(os.path.realpath(folder / self.name))
        draft, old = (real.parent / f".zsim-{self.token}.{kind}" for kind in ("new", "old"))
        return real, draft, old


class _Journal(BaseModel):
    version: Literal[1] = 1
    swaps: list[_Swap] = []


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Make the folder, wait until no other process writes to it, and mend what a killed one left.

    SIGTERM and SIGHUP take effect only when the block has ended.
    """
    from filelock import FileLock  # It imports asyncio, which a run without --out can spare.

    lock = FileLock(folder / LOCK)
    with write_errors(folder), working(f"waiting for another zsim that writes to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    with _signals_deferred():
        try:
            with write_errors(folder):
                _recover(folder)
            yield
        finally:
            with suppress(OSError):  # A waiter that then locks the unlinked file tries again.
                (folder / LOCK).unlink()
            lock.release()


def swap_in(folder: Path, changes: Mapping[str, bytes | None]) -> None:
    """Give the files of a held folder new contents, all or none. None removes a file."""
    swaps = [
        _Swap(
            name=name,
            token=secrets.token_hex(8),
            sha256=None if raw is None else hashlib.sha256(raw).hexdigest(),
            existed=(folder / name).exists(),
        )
        # Removals go first, so that a change is finished once no draft is left.
        for name, raw in sorted(changes.items(), key=lambda change: change[1] is not None)
    ]
    try:
        with write_errors(folder):
            (folder / JOURNAL).write_bytes(_Journal(swaps=swaps).model_dump_json().encode())
        for swap in swaps:
            if (raw := changes[swap.name]) is not None:
                real, draft, _ = swap.paths(folder)
                with write_errors(folder / swap.name):
                    draft.write_bytes(raw)
                    if swap.existed:
                        shutil.copymode(real, draft)
        for swap in swaps:
            real, draft, old = swap.paths(folder)
            with write_errors(real):
                for source, target in ((real, old), (draft, real)):
                    if source.exists():
                        source.replace(target)
    except BaseException:
        with suppress(OSError):  # The journal then stays for the next writer.
            _undo(folder, swaps)
            _tidy(folder, swaps)
        raise
    with write_errors(folder):
        _tidy(folder, swaps)


def _recover(folder: Path) -> None:
    try:
        swaps = _Journal.model_validate_json((folder / JOURNAL).read_bytes()).swaps
    except FileNotFoundError:
        return
    except ValidationError:  # It was cut off, so no swap had begun.
        swaps = []
    if any(swap.paths(folder)[1].exists() for swap in swaps):
        _undo(folder, swaps)
    _tidy(folder, swaps)


def _undo(folder: Path, swaps: list[_Swap]) -> None:
    """Take the swaps back. A file that someone has edited since stays as it is."""
    for swap in reversed(swaps):
        real, draft, old = swap.paths(folder)
        is_swapped = not draft.exists() and (old.exists() or not swap.existed)
        if is_swapped and real.is_file() and digest_of(real) == swap.sha256:
            real.replace(draft)
        if old.exists() and not real.exists():
            old.replace(real)


def _tidy(folder: Path, swaps: list[_Swap]) -> None:
    for path in (*(path for swap in swaps for path in swap.paths(folder)[1:]), folder / JOURNAL):
        path.unlink(missing_ok=True)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()  # No other may set handlers.
    ending = [s for s in _ENDING_SIGNALS if is_main and signal.getsignal(s) == signal.SIG_DFL]
    received: list[int] = []
    for each in ending:
        signal.signal(each, lambda number, _: received.append(number))
    try:
        yield
    finally:
        for each in ending:
            signal.signal(each, signal.SIG_DFL)
        for number in received:
            signal.raise_signal(number)


def digest_of(path: Path) -> str:
    """Return a file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    """Turn an OSError into a ScenarioError that names the path."""
    try:
        yield
    except OSError as error:
        raise ScenarioError(f"cannot write it: {error.strerror}", file=str(path)) from None
