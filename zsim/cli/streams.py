"""What a command prints and its exit status, on streams that may be closed or full."""

import io
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO, cast

from zsim.io.errors import ScenarioError, printable

CHECK_FAILED, BAD_INPUT, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141
Written = list[Path] | ScenarioError


def print_json(figures: Any) -> None:
    """Print the figures as JSON on standard output."""
    print(json.dumps(figures, indent=1, allow_nan=False, default=str))


def show(screen: Any) -> None:
    """Print a screen on standard output. Only this imports rich, which JSON and help go without."""
    from zsim.report import console

    console.show(screen)


def tell(message: str) -> None:
    """Print a message on standard error, where all but the answer goes."""
    print(printable(message), file=sys.stderr)


def warn(warnings: list[str]) -> None:
    """Print each warning on standard error."""
    for warning in warnings:
        tell(f"warning: {warning}")


def try_writing(write: Callable[..., list[Path]], *arguments: Any, **options: Any) -> Written:
    """Write files, but leave an error to `tell_written`, so that the answer is printed first."""
    try:
        return write(*arguments, **options)
    except ScenarioError as error:
        return error


def tell_written(written: Written) -> None:
    """Name the files that were written, if any, or raise the error that prevented it."""
    if isinstance(written, ScenarioError):
        raise written
    if written:
        tell(f"wrote {', '.join(path.name for path in written)} in {written[0].parent}")


class OutputLost(Exception):
    """Standard output cannot be written.

    It is no OSError, because click and rich turn a broken pipe into status 1, a failed check.
    """

    def __init__(self, cause: str, reader_left: bool = False) -> None:
        super().__init__(f"cannot write to standard output: {cause}")
        self.reader_left = reader_left


class _GuardedStream:
    """A stream that escapes what it cannot encode, and fails only if it is `essential`."""

    def __init__(self, stream: TextIO | None, essential: bool) -> None:
        self._stream, self._essential, self._closed = stream or io.StringIO(), essential, not stream
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if text and self._closed and self._essential:
            raise OutputLost("it is closed")
        with self._catching_errors():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._catching_errors():
            self._stream.flush()

    @contextmanager
    def _catching_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python flushes again at exit, and would report the failure itself.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if self._essential:
                raise OutputLost(str(error.strerror), isinstance(error, BrokenPipeError)) from None


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Make a lost standard output raise OutputLost, and a lost standard error harmless."""
    out, err = (
        _GuardedStream(sys.stdout, essential=True),
        _GuardedStream(sys.stderr, essential=False),
    )
    with redirect_stdout(cast(TextIO, out)), redirect_stderr(cast(TextIO, err)):
        yield
