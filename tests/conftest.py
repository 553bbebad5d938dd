import gc
import json
import os
import sys
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from zsim.cli.app import main
from zsim.cli.collector import COLLECT_EVERY
from zsim.io import progress

os.environ["MPLBACKEND"] = "Agg"
_cache = TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = _cache.name
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each core has its own test process already.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Else each child compiles all that it imports.
gc.set_threshold(COLLECT_EVERY)
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws constants from whichever modules are loaded, so that a test's examples would
# depend on the tests that its process ran before. It has no setting for that.
providers.is_local_module_file = lambda path: False


class Finished(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs `zsim ARGUMENTS...` in this process. A slow machine adds no progress lines."""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 3600)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["zsim", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return Finished(stopped.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def saved(tmp_path):
    """Writes a file, as JSON unless it is text or bytes, and gives its path."""

    def write(content, name="run.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write
