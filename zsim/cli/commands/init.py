"""`zsim init`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from zsim.cli import common
from zsim.progress import working


def init(
    model: Annotated[str, Option(metavar="MODEL", help="A preset, a path, or hf://org/name.")],
    deepspeed: Annotated[Path | None, Option(metavar="FILE", help="A ds_config.json.")] = None,
    accelerate: Annotated[Path | None, Option(metavar="FILE", help="An accelerate config.")] = None,
    nccl_log: Annotated[Path | None, Option(metavar="FILE", help="Output of nccl-tests.")] = None,
    device: Annotated[str | None, Option(metavar="PRESET", help="Such as h100-80gb.")] = None,
    ranks: Annotated[int | None, Option(min=1, help="How many GPUs.")] = None,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="Where to write it.")
    ] = Path("run.yaml"),
    force: Annotated[bool, Option("--force", help="Overwrite the file.")] = False,
) -> None:
    """Write a scenario from the files you already have."""
    from zsim.saving import save_for_editing
    from zsim.starter.compose import compose

    with working("reading"):
        text, warnings = compose(
            output.parent, model, deepspeed, accelerate, nccl_log, device, ranks
        )
    save_for_editing(output, text, force)
    common.warn(warnings)
    print(text, end="")
    common.tell(f"wrote {output}; next: zsim run {output}")
