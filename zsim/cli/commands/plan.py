"""`zsim plan`."""

from dataclasses import asdict
from typing import Annotated

import typer
from typer import Option

from zsim.cli import common
from zsim.cli.common import AsJson, Axes, Force, Jobs, OutFolder, Overrides, ScenarioFile, Scheduler
from zsim.io.progress import working


def plan(
    file: ScenarioFile,
    model: common.ModelName = None,
    ranks: common.Ranks = None,
    device: common.DeviceName = None,
    axes: Axes = None,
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
            metavar="NUMBER", help="Of one GPU for an hour; with --days, also DEVICE=NUMBER,..."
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
    from zsim.analysis.sweep import Runner
    from zsim.io.schema import Count, choose, parse_value
    from zsim.jobfiles.launch.settings import launch_settings
    from zsim.planner.question import Question
    from zsim.planner.search import search
    from zsim.planner.space import AXES
    from zsim.report.console import show
    from zsim.report.plan import plan_screen
    from zsim.scenario.loading import parse_axes, parse_overrides

    wanted: int | str = (
        choose(picked, ["yours"], "plan", "--pick")
        if picked.isalpha()
        else parse_value(Count, picked, "--pick")
    )
    scenario = common.read_scenario(file, overrides, model, ranks, device)
    runner = Runner(jobs, scheduler)
    held = [*(pins or ()), *(key for key in parse_overrides(overrides or ()) if key in AXES)]
    varied = parse_axes(axes or ())
    question = Question(varied, held, global_batch, fewest, price, days, exhaustive, top)
    with working("planning"):
        found = search(scenario, runner, question)
    pick = found.number_of(wanted) if found.fitting else 1
    launch = launch_settings(found.pick(pick)) if found.fitting else None
    written = []
    try:
        if out:
            from zsim.report.outputs import write_plan

            written = write_plan(found, common.sweep_folder(out, runner.interrupted), force, pick)
    finally:  # A folder that cannot be written must not cost the answer too.
        if as_json:
            common.print_json(found.figures() | {"launch": launch and asdict(launch)})
        else:
            with working("simulating the best plan"):
                screen = plan_screen(found, top, pick)
            show(screen)
    common.tell_written(written)
    if runner.interrupted:
        common.tell("interrupted: these are the plans that had been simulated")
        raise typer.Exit(common.INTERRUPTED)
