"""The arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ScenarioFile = Annotated[Path, Argument(metavar="FILE", help="A scenario, or a job file.")]
Overrides = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Replace a value, by its dotted key. sharding.partition may be FILE.py:FUNCTION.",
    ),
]
ModelName = Annotated[
    str | None, Option("--model", metavar="MODEL", help="A preset, a path, or hf://org/name.")
]
Ranks = Annotated[int | None, Option("--ranks", min=1, help="How many GPUs.")]
DeviceName = Annotated[str | None, Option("--device", metavar="PRESET", help="Such as h100-80gb.")]
AsJson = Annotated[bool, Option("--json", help="Print the figures as JSON.")]
OutFolder = Annotated[
    Path | None, Option("--out", metavar="DIR", help="Write the results as files here.")
]
Force = Annotated[
    bool, Option("--force", help="Replace files that zsim did not write, or has read.")
]
Jobs = Annotated[
    int | None, Option("--jobs", min=1, help="Processes to use. Default: one per core.")
]
Scheduler = Annotated[
    str | None, Option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
]
VaryFlags = Annotated[
    list[str] | None,
    Option("--vary", metavar="KEY=A,B", help="Try each of these values of a dotted key."),
]
