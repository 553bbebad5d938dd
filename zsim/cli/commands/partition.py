"""`zsim partition`."""

from pathlib import Path
from typing import Annotated

import typer

from zsim.cli import common
from zsim.cli.common import AsJson, Force, Overrides, ScenarioFile
from zsim.io.progress import working


def partition(
    file: ScenarioFile,
    strategies: Annotated[
        list[str] | None,
        typer.Option("--strategy", metavar="NAME", help="Show this one; may be repeated."),
    ] = None,
    export: Annotated[
        Path | None, typer.Option("--export", metavar="JSON", help="Write the scenario's own map.")
    ] = None,
    force: Force = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Set the scenario's ownership map beside those of other strategies."""
    from zsim.analysis.partitions import USUAL_STRATEGIES, job_candidates
    from zsim.io.output_files import save_file
    from zsim.partition.explicit import map_text
    from zsim.report.console import show
    from zsim.report.terminal import partition_screen
    from zsim.simulation.run import layouts_of

    with working("partitioning"):
        layouts = layouts_of(common.read_scenario(file, overrides))
        shown = job_candidates(layouts, strategies or USUAL_STRATEGIES)
    job = layouts[0].job
    common.warn(job.remarks.warnings)
    if export:
        save_file(export, map_text([layout.ownership for layout in layouts]), force)
    if as_json:
        common.print_json({"partitions": [candidate.row() for candidate in shown]})
    else:
        show(partition_screen(shown, job.splits_model))
    common.tell_written([export] if export else [])
