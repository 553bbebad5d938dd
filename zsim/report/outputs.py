"""The folder that `zsim run --out` writes."""

import json
from collections.abc import Sequence
from pathlib import Path

from zsim.files import write_text
from zsim.result.outcome import Outcome
from zsim.result.summary import summary
from zsim.study.limits import Limit


def write_run(outcome: Outcome, limits: Sequence[Limit], folder: Path) -> list[Path]:
    """Write every output of one run, and return the paths."""
    path = folder / "summary.json"
    write_text(path, json.dumps(summary(outcome), indent=1))
    return [path]
