"""The arguments and flags that several commands share."""

import inspect
import shlex
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

ScenarioFile = Annotated[Path, Argument(metavar="FILE", help="A scenario, or a job file.")]
OptionalFile = Annotated[
    Path | None,
    Argument(metavar="[FILE]", help="A scenario or a job file; or give --model and --ranks."),
]
Overrides = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Replace a value, by its dotted key. sharding.partition may be FILE.py:FUNCTION.",
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print the figures as JSON.")]
Details = Annotated[
    bool, Option("--details", help="Print all the findings. Some take further runs.")
]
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

Given = dict[str, Any]
"""These are the values of `JOB_FLAGS` that the user gave, by name."""
JOB_FLAGS: dict[str, Any] = {
    "model": Annotated[
        str | None, Option("--model", metavar="MODEL", help="A preset, a path, or hf://org/name.")
    ],
    "ranks": Annotated[int | None, Option("--ranks", min=1, help="How many GPUs.")],
    "device": Annotated[
        str | None, Option("--device", metavar="PRESET", help="Such as h100-80gb.")
    ],
    "accelerate": Annotated[
        Path | None,
        Option(metavar="FILE", help="The accelerate config that a job is started with."),
    ],
    "deepspeed": Annotated[
        Path | None, Option(metavar="FILE", help="The ds_config that a job is started with.")
    ],
    "env": Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Give a script this variable.")
    ],
    "ignore": Annotated[
        list[str] | None, Option(metavar="KEY", help="Drop the gap of a key that is harmless.")
    ],
}


def job_arguments(file: Path | None, given: Given, overrides: list[str] | None) -> str:
    """Return the arguments that name the same job to another command, quoted for a shell."""
    words = [str(file)] if file else []
    for name, value in (*given.items(), ("set", overrides or [])):
        for each in value if isinstance(value, list) else [value]:
            words += (f"--{name}", str(each))
    return shlex.join(words)


def reads_job(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command each of `JOB_FLAGS` that it lacks, in place of its parameter `given`."""
    signature = inspect.signature(command)
    flags = [name for name in JOB_FLAGS if name not in signature.parameters]

    @wraps(command)
    def with_flags(**arguments: Any) -> None:
        given = {name: value for name in flags if (value := arguments.pop(name)) is not None}
        command(given=given, **arguments)

    kind = inspect.Parameter.KEYWORD_ONLY
    own = [each.replace(kind=kind) for each in signature.parameters.values()]
    place = list(signature.parameters).index("given")
    own[place : place + 1] = (
        inspect.Parameter(name, kind, default=None, annotation=JOB_FLAGS[name]) for name in flags
    )
    with_flags.__signature__ = signature.replace(parameters=own)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {each.name: each.annotation for each in own}
    return with_flags
