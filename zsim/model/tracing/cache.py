"""Traces on disk, so that only the first run of a scenario imports torch."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from zsim.errors import ScenarioError
from zsim.model.tracing.format import VERSION
from zsim.saving import save_for_editing


def remembered(key: object, make: Callable[[], Any]) -> Any:
    """`make()`, which gives JSON. A cache that is cut off or cannot be written only costs time."""
    digest = hashlib.sha256(json.dumps([key, _makers()], sort_keys=True).encode()).hexdigest()
    path = user_cache_path("zsim") / f"traces-v{VERSION}" / f"{digest[:32]}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    content = make()
    with suppress(ScenarioError):
        save_for_editing(path, json.dumps(content), force=True)
    return content


@cache
def _makers() -> list[str]:
    """All the code that a trace depends on."""
    own = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return [*map(version, ("torch", "transformers")), hashlib.sha256(own).hexdigest()]
