"""`zsim checkpoint`."""

from typing import Annotated

import typer

from zsim.cli import common
from zsim.cli.common import AsJson, Force, OutFolder, Overrides, ScenarioFile
from zsim.io.errors import ScenarioError
from zsim.io.progress import working


def checkpoint(
    file: ScenarioFile,
    resume_on: Annotated[
        int | None, typer.Option(metavar="RANKS", min=1, help="Resume on this many ranks.")
    ] = None,
    partition: Annotated[
        str | None, typer.Option(metavar="NAME", help="Resume under this strategy.")
    ] = None,
    parallel: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE",
            help="Resume with this key of `parallel` changed, such as tensor=4; may be repeated.",
        ),
    ] = None,
    overrides: Overrides = None,
    out: OutFolder = None,
    all_moves: Annotated[
        bool, typer.Option("--all-moves", help="With --out, list each move too; this can be large.")
    ] = False,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Simulate a save and a resume, and find how often to save."""
    from zsim.analysis.checkpoints import study_checkpoint
    from zsim.report.checkpoint import checkpoint_screen
    from zsim.report.console import show
    from zsim.scenario.loading import parse_overrides

    if all_moves and not (out and (resume_on or partition or parallel)):
        raise ScenarioError("--all-moves needs --out, and --resume-on, --parallel or --partition")
    with working("simulating"):
        scenario, mesh = common.read_scenario(file, overrides), parse_overrides(parallel or ())
        study = study_checkpoint(scenario, resume_on, partition, mesh)
    common.warn(study.saving.warnings)
    written = []
    if out:
        from zsim.report.outputs import write_checkpoint

        written = write_checkpoint(study, out, force, all_moves)
    if as_json:
        common.print_json(study.figures())
    else:
        show(checkpoint_screen(study))
    common.tell_written(written)
