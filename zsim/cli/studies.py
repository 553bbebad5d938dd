"""The commands that look at one job: run, plot, partition, checkpoint and verify."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from zsim.cli.options import (
    AsJson,
    DeviceName,
    Force,
    ModelName,
    OutFolder,
    Overrides,
    Ranks,
    ScenarioFile,
)
from zsim.cli.streams import CHECK_FAILED, print_json, tell, tell_written, warn
from zsim.io.errors import ScenarioError
from zsim.io.progress import working
from zsim.report.console import show

# The catalogue of plots is too slow to import for --help.
_PLOTS = "timeline, owners, pipeline, operators, memory, host-memory, balance, update-balance"


def run(
    file: ScenarioFile,
    model: ModelName = None,
    ranks: Ranks = None,
    device: DeviceName = None,
    overrides: Overrides = None,
    out: OutFolder = None,
    force: Force = False,
    check: Annotated[
        bool, Option("--check", help="Exit 1 unless the job is known to fit.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Simulate a scenario, and print its verdict, step time and peaks."""
    from zsim.api.result import excerpt_remark, simulate
    from zsim.api.scenarios import load_with_flags

    result = simulate(load_with_flags(file, overrides, model, ranks, device))
    warn(result.warnings)
    written = result.write(out, force=force) if out else []
    if as_json:
        print_json(result.to_dict())
    else:
        show(result.__rich__())
    tell_written(written)
    if out and (remark := excerpt_remark(result)):
        tell(remark)
    if check and result.verdict == "tight":
        warn(["It fits only if the allocator fragments less than the margin."])
    elif check and result.verdict != "fits":
        raise Exit(CHECK_FAILED)


def plot(
    file: ScenarioFile,
    kind: Annotated[str, Argument(metavar="PLOT", help=f"One of {_PLOTS}.")],
    image: Annotated[
        Path | None,
        Option("--output", "-o", metavar="IMAGE", help="PNG, SVG or PDF. Default: PLOT.png."),
    ] = None,
    force: Force = False,
    overrides: Overrides = None,
) -> None:
    """Draw one plot of a scenario."""
    from zsim.api.result import charts_of, simulate
    from zsim.api.scenarios import load_with_flags
    from zsim.io.output_files import save_file
    from zsim.io.schema import choose
    from zsim.report.charts.catalogue import PLOTS
    from zsim.report.plots.draw import draw_all
    from zsim.report.plots.style import image_bytes, image_suffix

    kind = choose(kind, tuple(PLOTS), "plot")
    suffix = image_suffix(image := image or Path(f"{kind}.png"))
    result = simulate(load_with_flags(file, overrides))
    warn(result.warnings)
    with working("drawing"):
        save_file(image, image_bytes(draw_all(charts_of(result, kind)), suffix), force)
    tell(f"wrote {image}")


def partition(
    file: ScenarioFile,
    strategies: Annotated[
        list[str] | None,
        Option("--strategy", metavar="NAME", help="Show this one; may be repeated."),
    ] = None,
    export: Annotated[
        Path | None, Option("--export", metavar="JSON", help="Write the scenario's own map.")
    ] = None,
    force: Force = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Set the scenario's ownership map beside those of other strategies."""
    from zsim.api.scenarios import load_with_flags
    from zsim.api.studies import study_partitions
    from zsim.report.terminal import partition_screen

    study = study_partitions(load_with_flags(file, overrides), strategies)
    job = study.layouts[0].job
    warn(job.remarks.warnings)
    if export:
        study.export(export, force)
    if as_json:
        print_json(study.figures())
    else:
        show(partition_screen(study.candidates, job.splits_model))
    tell_written([export] if export else [])


def checkpoint(
    file: ScenarioFile,
    resume_on: Annotated[
        int | None, Option(metavar="RANKS", min=1, help="Resume on this many ranks.")
    ] = None,
    partition: Annotated[
        str | None, Option(metavar="NAME", help="Resume under this strategy.")
    ] = None,
    parallel: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUE",
            help="Resume with this key of `parallel` changed, such as tensor=4; may be repeated.",
        ),
    ] = None,
    overrides: Overrides = None,
    out: OutFolder = None,
    all_moves: Annotated[
        bool, Option("--all-moves", help="With --out, list each move too; this can be large.")
    ] = False,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Simulate a save and a resume, and find how often to save."""
    from zsim.api import scenarios
    from zsim.api.studies import save_and_resume
    from zsim.report.checkpoint import checkpoint_screen

    if all_moves and not (out and (resume_on or partition or parallel)):
        raise ScenarioError("--all-moves needs --out, and --resume-on, --parallel or --partition")
    scenario = scenarios.load_with_flags(file, overrides)
    study = save_and_resume(
        scenario, resume_on, partition, scenarios.parse_overrides(parallel or ())
    )
    warn(study.saving.warnings)
    written = []
    if out:
        from zsim.report.outputs import write_checkpoint

        written = write_checkpoint(study, out, force, all_moves)
    if as_json:
        print_json(study.figures())
    else:
        show(checkpoint_screen(study))
    tell_written(written)


def verify(
    file: ScenarioFile,
    inject: Annotated[
        str | None,
        Option(metavar="FAULT", help="Break the sharded run; `zsim presets` lists faults."),
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Check that the sharded update equals the unsharded one."""
    from zsim.api.scenarios import load_with_flags
    from zsim.api.studies import prove_update
    from zsim.report.proof import proof_screen

    proof = prove_update(load_with_flags(file, overrides), inject)
    warn(proof.layout.job.remarks.warnings)
    if as_json:
        print_json(proof.figures())
    else:
        show(proof_screen(proof))
    if not proof.passed:
        raise Exit(CHECK_FAILED)
