"""`zsim init`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from zsim.cli import common
from zsim.io.progress import working


def init(
    job_file: Annotated[
        Path | None, Option("--from", metavar="FILE", help="A recipe, config or launch script.")
    ] = None,
    model: common.ModelName = None,
    deepspeed: Annotated[Path | None, Option(metavar="FILE", help="A ds_config.json.")] = None,
    accelerate: Annotated[Path | None, Option(metavar="FILE", help="An accelerate config.")] = None,
    nccl_log: Annotated[Path | None, Option(metavar="FILE", help="Output of nccl-tests.")] = None,
    device: common.DeviceName = None,
    ranks: common.Ranks = None,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="Where to write it.")
    ] = Path("run.yaml"),
    force: Annotated[bool, Option("--force", help="Overwrite the file.")] = False,
) -> None:
    """Write a scenario from the files you already have."""
    from zsim.io.output_files import save_for_editing
    from zsim.jobfiles.opening import Given, compose

    given = Given(
        model=model, ranks=ranks, device=device, deepspeed=deepspeed, accelerate=accelerate
    )
    with working("reading"):
        text, warnings = compose(output.parent, given, job_file, nccl_log)
    save_for_editing(output, text, force)
    common.warn(warnings)
    print(text, end="")
    common.tell(f"wrote {output}; next: zsim run {output}")
