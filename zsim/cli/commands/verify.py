"""`zsim verify`."""

from typing import Annotated

import typer

from zsim.cli import common
from zsim.cli.common import AsJson, Overrides, ScenarioFile
from zsim.io.progress import working


def verify(
    file: ScenarioFile,
    inject: Annotated[
        str | None,
        typer.Option(metavar="FAULT", help="Break the sharded run; `zsim presets` lists faults."),
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Check that the sharded update equals the unsharded one."""
    from zsim.report.console import show
    from zsim.report.verification import proof_screen
    from zsim.verification.proof import prove

    with working("verifying"):
        proof = prove(common.read_scenario(file, overrides), inject)
    common.warn(proof.layout.job.remarks.warnings)
    if as_json:
        common.print_json(proof.figures())
    else:
        show(proof_screen(proof))
    if not proof.passed:
        raise typer.Exit(common.CHECK_FAILED)
