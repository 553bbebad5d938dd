"""`zsim compare`."""

from pathlib import Path
from typing import Annotated

import typer

from zsim.cli import common
from zsim.cli.common import AsJson, Axes, Force, Jobs, OutFolder, Overrides, Scheduler
from zsim.io.errors import ScenarioError


def compare(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Scenarios.")],
    axes: Axes = None,
    overrides: Overrides = None,
    out: OutFolder = None,
    force: Force = False,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Simulate several scenarios, or one with several values, side by side."""
    from zsim.analysis.sweep import Runner, grid
    from zsim.report.comparison import run_names, runs_figures, runs_screen
    from zsim.report.console import show
    from zsim.scenario.loading import parse_axes

    points = grid([common.read_scenario(file, overrides) for file in files], parse_axes(axes or ()))
    runner = Runner(jobs, scheduler)
    runs = runner.run(points)
    rows = [row for _, row in runs]
    if all(row["error"] for row in rows):
        raise KeyboardInterrupt if runner.interrupted else ScenarioError(rows[0]["error"])
    for name, row in zip(run_names(rows), rows, strict=True):
        problems = [f"failed: {row['error']}"] if row["error"] else row["warnings"]
        common.warn([f"{name}: {problem}" for problem in problems])
    written = []
    try:
        if out:
            from zsim.report.outputs import write_runs

            written = write_runs(runs, common.sweep_folder(out, runner.interrupted), force)
    finally:  # A folder that cannot be written must not cost the answer too.
        if as_json:
            common.print_json(runs_figures(runs))
        else:
            show(runs_screen(runs))
    common.tell_written(written)
    if runner.interrupted:
        common.tell(f"interrupted: {len(rows)} of {len(points)} runs had finished")
        raise typer.Exit(common.INTERRUPTED)
