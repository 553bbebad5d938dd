"""Standard output and error that may be closed, full, or too narrow for a name."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast


class OutputLost(Exception):
    """Not an OSError, because click and rich turn a broken pipe into status 1, a failed check."""

    def __init__(self, cause: str, reader_left: bool = False) -> None:
        super().__init__(f"cannot write to standard output: {cause}")
        self.reader_left = reader_left


class _Guarded:
    """Writes what its encoding lacks as an escape. Only an `essential` stream's failure counts."""

    def __init__(self, stream: TextIO | None, essential: bool) -> None:
        self._stream, self._essential, self._closed = stream or io.StringIO(), essential, not stream
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if text and self._closed and self._essential:
            raise OutputLost("it is closed")
        with self._failing():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._failing():
            self._stream.flush()

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python flushes again at exit, and would report the failure itself.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if self._essential:
                raise OutputLost(str(error.strerror), isinstance(error, BrokenPipeError)) from None


@contextmanager
def guarded_streams() -> Iterator[None]:
    out, err = _Guarded(sys.stdout, essential=True), _Guarded(sys.stderr, essential=False)
    with redirect_stdout(cast(TextIO, out)), redirect_stderr(cast(TextIO, err)):
        yield
