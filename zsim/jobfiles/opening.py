"""A scenario from a scenario's file or a job file."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from zsim.io.schema import Count, parse_value
from zsim.jobfiles.compose import Given, assume_device, read_job
from zsim.jobfiles.documents import JobFiles
from zsim.jobfiles.job_file import is_job_file
from zsim.scenario import loading
from zsim.scenario.loading import Origin, Scenario, ScenarioLike


def load(source: ScenarioLike, overrides: Mapping[str, Any] | None = None) -> Scenario:
    """Read and check a scenario: a file, a job file, or a dict. `overrides` has dotted keys.

    A job file is read with the overrides' `model` and `cluster.ranks`, so its adapters and its
    global batch stay.
    """
    if not isinstance(source, str | PathLike) or not is_job_file(path := Path(source)):
        return loading.load(source, overrides)
    rest = dict(overrides or {})
    ranks = rest.pop("cluster.ranks", None)
    given = Given(
        model=rest.pop("model.source", None) or rest.pop("model", None),
        ranks=None if ranks is None else parse_value(Count, ranks, "cluster.ranks"),
        device=rest.get("cluster.device.preset") or rest.pop("cluster.device", None),
    )
    draft = read_job(JobFiles(path), given)[1].draft
    assume_device(draft)
    assumed = {key: str(e.value).lower() for key, e in draft.entries.items() if not e.is_stated}
    origin = Origin(path, assumed=assumed, warnings=tuple(draft.warnings), notes=tuple(draft.notes))
    return Scenario(draft.data(origin.folder), origin).replace(rest)
