"""The commands that simulate many jobs: compare and plan."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from zsim.cli.options import (
    AsJson,
    DeviceName,
    Force,
    Jobs,
    ModelName,
    OutFolder,
    Overrides,
    Ranks,
    ScenarioFile,
    Scheduler,
    VaryFlags,
)
from zsim.cli.streams import INTERRUPTED, print_json, tell, tell_written, warn
from zsim.io.errors import ScenarioError
from zsim.io.progress import working
from zsim.report.console import show


def compare(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Scenarios.")],
    vary: VaryFlags = None,
    overrides: Overrides = None,
    out: OutFolder = None,
    force: Force = False,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Simulate several scenarios, or one with several values, side by side."""
    from zsim.api import scenarios
    from zsim.api.sweeps import run_comparison
    from zsim.report.runs import run_names, runs_figures, runs_screen

    loaded = [scenarios.load_with_flags(file, overrides) for file in files]
    runs, total, interrupted = run_comparison(
        loaded, scenarios.parse_axes(vary or ()), jobs, scheduler
    )
    rows = [row for _, row in runs]
    if all(row["error"] for row in rows):
        raise KeyboardInterrupt if interrupted else ScenarioError(rows[0]["error"])
    for name, row in zip(run_names(rows), rows, strict=True):
        problems = [f"failed: {row['error']}"] if row["error"] else row["warnings"]
        warn([f"{name}: {problem}" for problem in problems])
    written = []
    try:
        if out:
            from zsim.report.outputs import write_runs

            written = write_runs(runs, _folder_for(out, interrupted), force)
    finally:  # A folder that cannot be written must not cost the answer too.
        if as_json:
            print_json(runs_figures(runs))
        else:
            show(runs_screen(runs))
    tell_written(written)
    if interrupted:
        tell(f"interrupted: {len(rows)} of {total} runs had finished")
        raise Exit(INTERRUPTED)


def plan(
    file: ScenarioFile,
    model: ModelName = None,
    ranks: Ranks = None,
    device: DeviceName = None,
    vary: VaryFlags = None,
    pins: Annotated[
        list[str] | None, Option("--pin", metavar="KEY", help="Keep the scenario's value here.")
    ] = None,
    global_batch: Annotated[
        int | None, Option(min=1, help="Sequences per step. Default: the scenario's.")
    ] = None,
    fewest: Annotated[bool, Option("--fewest", help="Use the fewest GPUs that fit.")] = False,
    price: Annotated[
        str | None,
        Option(
            metavar="NUMBER", help="The price of one GPU-hour; with --days, also DEVICE=NUMBER,..."
        ),
    ] = None,
    days: Annotated[
        str | None,
        Option(metavar="NUMBER", help="Find the cheapest cluster that finishes in time."),
    ] = None,
    top: Annotated[int, Option(min=1, help="How many plans to print.")] = 8,
    picked: Annotated[
        str,
        Option(
            "--pick",
            metavar="NUMBER",
            help="The plan to give launch settings for; `yours` is the best in your framework.",
        ),
    ] = "1",
    exhaustive: Annotated[bool, Option("--exhaustive", help="Skip no point.")] = False,
    overrides: Overrides = None,
    out: OutFolder = None,
    force: Force = False,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Find the fastest settings that fit in every phase."""
    from zsim.api import scenarios
    from zsim.api.sweeps import search_plans
    from zsim.io.schema import Count, choose, parse_value
    from zsim.report.plan import plan_screen

    pick: int | str = (
        choose(picked, ["yours"], "plan", "--pick")
        if picked.isalpha()
        else parse_value(Count, picked, "--pick")
    )
    study = search_plans(
        scenarios.load_with_flags(file, overrides, model, ranks, device),
        scenarios.parse_axes(vary or ()),
        pins or (),
        global_batch,
        fewest,
        price,
        days,
        exhaustive,
        jobs,
        scheduler,
        top,
        overridden=scenarios.parse_overrides(overrides or ()),
    )
    number, written = study.number_of(pick), []
    try:
        if out:
            from zsim.report.outputs import write_plan

            written = write_plan(study.found, _folder_for(out, study.interrupted), force, number)
    finally:  # A folder that cannot be written must not cost the answer too.
        if as_json:
            print_json(study.figures(number))
        else:
            with working("simulating the best plan"):
                screen = plan_screen(study.found, top, number)
            show(screen)
    tell_written(written)
    if study.interrupted:
        tell("interrupted: these are the plans that had been simulated")
        raise Exit(INTERRUPTED)


def _folder_for(out: Path, interrupted: bool) -> Path:
    """Return where to write. An interrupted sweep goes beside an earlier report, never over it."""
    if interrupted and os.path.exists(out / "report.html"):  # noqa: PTH110 - never raises
        tell(f"{out} keeps its earlier report")
        return out / "interrupted"
    return out
