"""`zsim.load` opens a scenario or a job file. Only a job file imports the tools' readers."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from zsim.io.errors import ScenarioError
from zsim.jobfiles.detection import is_job_file
from zsim.scenario import loading
from zsim.scenario.loading import Scenario, ScenarioLike
from zsim.simulation import run  # noqa: F401 - it gives a Scenario its `lay_out`


def load(
    source: ScenarioLike | None,
    overrides: Mapping[str, Any] | None = None,
    *,
    accelerate: str | PathLike[str] | None = None,
    deepspeed: str | PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
) -> Scenario:
    """Read and check a scenario: a file, a job file, or a dict. `overrides` has dotted keys.

    A job file is read with the overrides' `model` and `cluster.ranks`, so its adapters and its
    global batch stay. `accelerate` and `deepspeed` are the configs that its launch command would
    name, and `env` holds a script's variables. With no source, the overrides name the model.
    """
    path = Path(source) if isinstance(source, str | PathLike) else None
    if source is not None and not (path and is_job_file(path)):
        for name, value in (("accelerate", accelerate), ("deepspeed", deepspeed), ("env", env)):
            if value:
                raise ScenarioError("this is for a job file, and not for a scenario", f"--{name}")
        return loading.load(source, overrides)
    from zsim.jobfiles.reading import load_job

    return load_job(path, overrides, accelerate, deepspeed, env)
