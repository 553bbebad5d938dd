"""`zsim calibrate`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from zsim.cli import common
from zsim.cli.common import AsJson, Force, OutFolder, Overrides
from zsim.io.errors import ScenarioError
from zsim.io.progress import working


def calibrate(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="nccl-tests logs and torch.profiler traces."),
    ] = None,
    scenario: Annotated[Path | None, Option(metavar="FILE", help="The job that was timed.")] = None,
    step_time: Annotated[str | None, Option(metavar="TIME", help="Its step, such as 1.2s.")] = None,
    device: Annotated[
        str | None, Option(metavar="PRESET", help="The device to start from.")
    ] = None,
    ranks: Annotated[int | None, Option(min=2, help="For files that do not say.")] = None,
    ranks_per_node: Annotated[int | None, Option(min=1, help="Replaces the files' own.")] = None,
    overrides: Overrides = None,
    out: OutFolder = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Fit links and compute to your measurements."""
    from zsim.calibration import fit
    from zsim.io.schema import Seconds, parse_value
    from zsim.report.calibration import calibration_screen
    from zsim.report.console import show

    if overrides and not scenario:
        raise ScenarioError("changes a --scenario; without one, use --device", "--set")
    if named := [file for file in files or () if file.suffix in (".yaml", ".yml")]:
        message = "FILE is for measurements; give the job that was timed with --scenario"
        raise ScenarioError(message, file=str(named[0]))
    with working("fitting"):
        calibration = fit.calibrate(
            fit.read_measurements(files or (), ranks),
            common.read_scenario(scenario, overrides) if scenario else None,
            parse_value(Seconds, step_time, "--step-time") if step_time else None,
            device,
            ranks_per_node,
        )
    written = []
    if out:
        from zsim.report.outputs import write_calibration

        written = write_calibration(calibration, out, force)
    if as_json:
        common.print_json(calibration.figures())
    else:
        show(calibration_screen(calibration))
    common.tell_written(written)
