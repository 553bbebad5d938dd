"""`zsim checkpoint`."""

from typing import Annotated

import typer

from zsim.cli import common
from zsim.cli.common import AsJson, Force, OutFolder, Overrides, ScenarioFile
from zsim.progress import working


def checkpoint(
    file: ScenarioFile,
    resume_on: Annotated[
        int | None, typer.Option(metavar="RANKS", min=1, help="Resume on this many ranks.")
    ] = None,
    partition: Annotated[
        str | None, typer.Option(metavar="NAME", help="Resume under this strategy.")
    ] = None,
    overrides: Overrides = None,
    out: OutFolder = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Simulate a save and a resume, and find how often to save."""
    from zsim.report.checkpoint import checkpoint_screen
    from zsim.report.console import show
    from zsim.study.checkpoints import study_checkpoint

    with working("simulating"):
        study = study_checkpoint(common.read_scenario(file, overrides), resume_on, partition)
    common.warn(study.saving.warnings)
    written = []
    if out:
        from zsim.report.outputs import write_checkpoint

        written = write_checkpoint(study, out, force)
    if as_json:
        common.print_json(study.figures())
    else:
        show(checkpoint_screen(study))
    common.tell_written(written)
