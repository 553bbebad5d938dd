"""`zsim verify` and `zsim checkpoint`, giving what their `--json` prints."""

from collections.abc import Mapping
from typing import Any

from zsim.analysis.checkpoints import study_checkpoint
from zsim.jobfiles.opening import load
from zsim.scenario.loading import ScenarioLike
from zsim.verification.proof import prove


def verify(scenario: ScenarioLike, inject: str | None = None) -> dict[str, Any]:
    """Check the sharded update against the unsharded one. The answer is under `passed`."""
    return prove(load(scenario), inject).figures()


def checkpoint(
    scenario: ScenarioLike,
    resume_on: int | None = None,
    partition: Any = None,
    parallel: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Simulate a save and a resume, on other ranks, partition or keys of `parallel` if asked."""
    return study_checkpoint(load(scenario), resume_on, partition, parallel).figures()
