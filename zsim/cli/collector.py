"""Spares a command the scans of Python's cycle collector, which would find little to free."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

COLLECT_EVERY = 50_000
"""Allocations between collections. Python's default would keep rescanning a program's objects."""


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Run a command with few collections, and none on the way out of the process."""
    gc.set_threshold(COLLECT_EVERY)
    atexit.unregister(gc.freeze)
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def lasting() -> Iterator[None]:
    """Make objects that the command keeps to its end, and that no collection scans until then."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
