"""The progress of long work. Any layer reports it, and nothing is drawn outside `showing()`."""

import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")
QUIET_SECONDS = 2.0
"""Work that ends sooner shows nothing."""
_REDRAW_SECONDS = 0.2
_LONGEST_PAUSE = 60.0


@dataclass(eq=False)
class Task:
    """A piece of work under way. Adding to `done` is cheap enough for an inner loop."""

    description: str
    total: float | None = None
    done: float = 0

    def __str__(self) -> str:
        return (
            f"{self.description} {self.done / self.total:.0%}" if self.total else self.description
        )


@contextmanager
def working(description: str, total: float | None = None) -> Iterator[Task]:
    """Report a piece of work, such as "simulating", for as long as the block runs. Blocks nest."""
    task, display = Task(description, total), _display.get()
    if display:
        display.open(task)
    try:
        yield task
    finally:
        if display:
            display.close(task)


@contextmanager
def tracking(
    items: Iterable[T], description: str, total: int | None = None
) -> Iterator[Iterator[T]]:
    """Report work as `working` does, and count each item taken from the iterator as done."""
    with working(description, len(items) if isinstance(items, Sized) else total) as task:

        def counted() -> Iterator[T]:
            for item in items:
                yield item
                task.done += 1

        yield counted()


@contextmanager
def showing() -> Iterator[None]:
    """Show slow work on standard error: as a bar on a terminal, and a rare line in a log."""
    token = _display.set(_Display())
    try:
        yield
    finally:
        _display.reset(token)


class _Display:
    """Shows the open tasks from a thread, and has cleared its bar when the last one closes."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.began, self.idle = time.monotonic(), threading.Event()
        self.next_line = 2 * QUIET_SECONDS

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def open(self, task: Task) -> None:
        self.tasks.append(task)
        if len(self.tasks) == 1:
            self.idle.clear()
            self.watcher = threading.Thread(target=self._watch, daemon=True)
            self.watcher.start()

    def close(self, task: Task) -> None:
        self.tasks.remove(task)
        if not self.tasks:
            self.idle.set()
            self.watcher.join()

    def _watch(self) -> None:
        if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
            self._write_lines()
        elif not self.idle.wait(max(QUIET_SECONDS - self.elapsed, _REDRAW_SECONDS)):
            self._show_bar()

    def _write_lines(self) -> None:
        while not self.idle.wait(max(self.next_line - self.elapsed, _REDRAW_SECONDS)):
            print(f"{self.elapsed:.0f} s: {self._doing()}", file=sys.stderr, flush=True)
            self.next_line = self.elapsed + min(self.elapsed, _LONGEST_PAUSE)

    def _show_bar(self) -> None:
        """Follow the outermost task that knows its total, and pulse while none does."""
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        columns = BarColumn(24), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        bar = Progress(
            *columns,
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )
        bar.add_task("", total=None)
        (row,) = bar.tasks
        row.start_time = self.began
        with bar:
            while not self.idle.is_set():
                task = next((task for task in self.tasks[:] if task.total), Task(""))
                row.total, row.completed, row.description = task.total, task.done, self._doing()
                bar.refresh()
                self.idle.wait(_REDRAW_SECONDS)

    def _doing(self) -> str:
        return ", ".join({task.description: str(task) for task in self.tasks[:]}.values())


_display: ContextVar[_Display | None] = ContextVar("display", default=None)
