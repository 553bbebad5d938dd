"""`zsim run`."""

from typing import Annotated

import typer

from zsim.cli.common import (
    CHECK_FAILED,
    AsJson,
    DeviceName,
    Force,
    ModelName,
    OutFolder,
    Overrides,
    Ranks,
    ScenarioFile,
    print_json,
    read_scenario,
    tell,
    tell_written,
    warn,
)
from zsim.io.progress import working


def run(
    file: ScenarioFile,
    model: ModelName = None,
    ranks: Ranks = None,
    device: DeviceName = None,
    overrides: Overrides = None,
    out: OutFolder = None,
    force: Force = False,
    check: Annotated[
        bool, typer.Option("--check", help="Exit 1 unless the job is known to fit.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Simulate a scenario, and print its verdict, step time and peaks."""
    from zsim.analysis.advice import advice_on
    from zsim.analysis.whole_run import whole_run_figures
    from zsim.report.console import show
    from zsim.report.excerpt import excerpt_of
    from zsim.report.run import run_screen
    from zsim.result.summary import summary
    from zsim.simulation.run import simulate

    with working("simulating"):
        outcome = simulate(read_scenario(file, overrides, model, ranks, device))
    with working("looking for limits and remedies"):
        advice = advice_on(outcome)
    warn(outcome.warnings)
    written = []
    if out:
        from zsim.report.outputs import write_run

        written = write_run(outcome, advice, out, force)
    if as_json:
        print_json(summary(outcome) | whole_run_figures(outcome) | advice.figures())
    else:
        show(run_screen(outcome, advice))
    tell_written(written)
    if out and (excerpt := excerpt_of(outcome)).remark and not excerpt.loses_something:
        tell(excerpt.remark)
    if check and outcome.verdict.word == "tight":
        warn(["It fits only if the allocator fragments less than the margin."])
    elif check and outcome.verdict.word != "fits":
        raise typer.Exit(CHECK_FAILED)
