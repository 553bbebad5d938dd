"""Arguments and output that several commands share."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from zsim.report.console import printable

if TYPE_CHECKING:
    from zsim.scenario.loading import Scenario

CHECK_FAILED, BAD_INPUT, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141

ScenarioFile = Annotated[Path, typer.Argument(metavar="FILE", help="A scenario, or a job file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Replace a value, by its dotted key."),
]
ModelName = Annotated[
    str | None, typer.Option("--model", metavar="MODEL", help="A preset, a path, or hf://org/name.")
]
Ranks = Annotated[int | None, typer.Option("--ranks", min=1, help="How many GPUs.")]
DeviceName = Annotated[
    str | None, typer.Option("--device", metavar="PRESET", help="Such as h100-80gb.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")]
OutFolder = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="Write the results as files here.")
]
Force = Annotated[
    bool, typer.Option("--force", help="Replace files that zsim did not write, or has read.")
]
Jobs = Annotated[
    int | None, typer.Option("--jobs", min=1, help="Processes to use. Default: one per core.")
]
Scheduler = Annotated[
    str | None, typer.Option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
]
Axes = Annotated[
    list[str] | None,
    typer.Option("--vary", metavar="KEY=A,B", help="Try each of these values of a dotted key."),
]


def read_scenario(
    file: Path,
    overrides: list[str] | None,
    model: str | None = None,
    ranks: int | None = None,
    device: str | None = None,
) -> "Scenario":
    from zsim.jobfiles.opening import load
    from zsim.scenario.loading import parse_overrides

    is_path = model is not None and os.path.exists(model)  # noqa: PTH110 - never raises
    flags = {
        "model": str(Path(str(model)).absolute()) if is_path else model,
        "cluster.ranks": ranks,
        "cluster.device": device,
    }
    given = {key: value for key, value in flags.items() if value is not None}
    return load(file, given | parse_overrides(overrides or ()))


def sweep_folder(out: Path, interrupted: bool) -> Path:
    """Part of a sweep goes beside an earlier report, never over it."""
    if interrupted and os.path.exists(out / "report.html"):  # noqa: PTH110 - never raises
        tell(f"{out} keeps its earlier report")
        return out / "interrupted"
    return out


def print_json(figures: Any) -> None:
    print(json.dumps(figures, indent=1, allow_nan=False, default=str))


def tell(message: str) -> None:
    """Progress, warnings and errors go to standard error."""
    print(printable(message), file=sys.stderr)


def warn(warnings: list[str]) -> None:
    for warning in warnings:
        tell(f"warning: {warning}")


def tell_written(paths: list[Path]) -> None:
    if paths:
        tell(f"wrote {', '.join(path.name for path in paths)} in {paths[0].parent}")
