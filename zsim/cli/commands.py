"""The commands. Each imports `api` and `report` only when called, so that `--help` is instant."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from zsim.cli.collector import lasting
from zsim.cli.options import (
    AsJson,
    Details,
    Force,
    Given,
    Jobs,
    OptionalFile,
    OutFolder,
    Overrides,
    ScenarioFile,
    Scheduler,
    VaryFlags,
    job_arguments,
    reads_job,
)
from zsim.cli.streams import (
    CHECK_FAILED,
    INTERRUPTED,
    Written,
    print_json,
    show,
    tell,
    tell_written,
    try_writing,
    warn,
)
from zsim.io.errors import ScenarioError
from zsim.io.progress import working

_TOP = 8
# The catalogue of plots is too slow to import for --help.
_PLOTS = (
    "timeline, owners, pipeline, operators, memory, host-memory, peaks, balance, update-balance, "
    "lengths, epoch, mini-batch"
)


@reads_job
def run(
    given: Given,
    file: OptionalFile = None,
    overrides: Overrides = None,
    out: OutFolder = None,
    force: Force = False,
    check: Annotated[
        bool, Option("--check", help="Exit 1 unless the job is known to fit.")
    ] = False,
    details: Details = False,
    as_json: AsJson = False,
) -> None:
    """Simulate a scenario, and print its verdict, step time and peaks."""
    with lasting():
        from zsim.api.result import excerpt_remark, screen_of, simulate
        from zsim.api.scenarios import load_with_flags

        result = simulate(load_with_flags(file, overrides, **given))
        warn(result.warnings)
    written = try_writing(result.write, out, force=force) if out else []
    if as_json:
        print_json(result.to_dict())
    else:
        show(screen_of(result, details, job_arguments(file, given, overrides)))
    tell_written(written)
    if out and (remark := excerpt_remark(result)):
        tell(remark)
    if check and result.verdict != "fits":
        raise Exit(CHECK_FAILED)


@reads_job
def plot(
    file: ScenarioFile,
    kind: Annotated[str, Argument(metavar="PLOT", help=f"One of {_PLOTS}.")],
    given: Given,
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
    from zsim.report.images import draw_all, image_bytes, image_suffix

    kind = choose(kind, tuple(PLOTS), "plot")
    suffix = image_suffix(image := image or Path(f"{kind}.png"))
    with lasting():
        result = simulate(load_with_flags(file, overrides, **given))
        warn(result.warnings)
    with working("drawing"):
        save_file(image, image_bytes(draw_all(charts_of(result, kind)), suffix), force)
    tell(f"wrote {image}")


@reads_job
def partition(
    file: ScenarioFile,
    given: Given,
    strategies: Annotated[
        list[str] | None,
        Option(
            "--strategy",
            metavar="NAME",
            help="Show this one, or FILE.py:FUNCTION; may be repeated.",
        ),
    ] = None,
    export: Annotated[
        Path | None, Option("--export", metavar="JSON", help="Write the scenario's own map.")
    ] = None,
    force: Force = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Set the scenario's ownership map beside those of other strategies."""
    from zsim.api.scenarios import load_with_flags, parse_strategy
    from zsim.api.studies import study_partitions
    from zsim.report.partition import partition_screen

    scenario = load_with_flags(file, overrides, **given)
    study = study_partitions(scenario, [parse_strategy(text) for text in strategies or ()])
    job = study.layouts[0].job
    warn(job.remarks.warnings)
    written = try_writing(study.export, export, force) if export else []
    if as_json:
        print_json(study.figures())
    else:
        show(partition_screen(study.candidates, job.splits_model))
    tell_written(written)


@reads_job
def checkpoint(
    file: ScenarioFile,
    given: Given,
    resume_on: Annotated[
        int | None, Option(metavar="RANKS", min=1, help="Resume on this many ranks.")
    ] = None,
    partition: Annotated[
        str | None, Option(metavar="NAME", help="Resume under this strategy, or FILE.py:FUNCTION.")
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
    details: Details = False,
    as_json: AsJson = False,
) -> None:
    """Simulate a save and a resume, and find how often to save."""
    from zsim.api import scenarios
    from zsim.api.studies import save_and_resume
    from zsim.report.checkpoint import checkpoint_screen

    if all_moves and not (out and (resume_on or partition or parallel)):
        raise ScenarioError("--all-moves needs --out, and --resume-on, --parallel or --partition")
    scenario = scenarios.load_with_flags(file, overrides, **given)
    strategy, mesh = scenarios.parse_strategy(partition), scenarios.parse_overrides(parallel or ())
    study = save_and_resume(scenario, resume_on, strategy, mesh)
    warn(study.saving.warnings)
    written: Written = []
    if out:
        from zsim.report.outputs import write_checkpoint

        written = try_writing(write_checkpoint, study, out, force, all_moves)
    if as_json:
        print_json(study.figures())
    else:
        show(checkpoint_screen(study, details))
    tell_written(written)


@reads_job
def verify(
    file: ScenarioFile,
    given: Given,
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
    from zsim.report.verification import proof_screen

    proof = prove_update(load_with_flags(file, overrides, **given), inject)
    warn(proof.layout.job.remarks.warnings)
    if as_json:
        print_json(proof.figures())
    else:
        show(proof_screen(proof))
    if not proof.passed:
        raise Exit(CHECK_FAILED)


@reads_job
def diagnose(
    file: ScenarioFile,
    given: Given,
    log: Annotated[
        Path | None, Option(metavar="FILE", help="The log of a run that ran out of memory.")
    ] = None,
    step_time: Annotated[
        str | None, Option(metavar="TIME", help="A measured optimizer step, such as 1.2s.")
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Explain an out-of-memory crash, or an unexpected step time."""
    from zsim.api.scenarios import load_with_flags
    from zsim.api.studies import diagnosis_of
    from zsim.report.diagnosis import diagnosis_screen

    diagnosis = diagnosis_of(load_with_flags(file, overrides, **given), log, step_time)
    warn(diagnosis.outcome.warnings)
    if as_json:
        print_json(diagnosis.figures())
    else:
        show(diagnosis_screen(diagnosis))


@reads_job
def compare(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Scenarios, or job files.")],
    given: Given,
    vary: VaryFlags = None,
    overrides: Overrides = None,
    out: OutFolder = None,
    force: Force = False,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    details: Details = False,
    as_json: AsJson = False,
) -> None:
    """Simulate several scenarios, or one with several values, side by side."""
    from zsim.api import scenarios
    from zsim.api.sweeps import run_comparison
    from zsim.report.comparison import run_names, runs_figures, runs_screen

    loaded = [scenarios.load_with_flags(file, overrides, **given) for file in files]
    runs, total, interrupted = run_comparison(
        loaded, scenarios.parse_axes(vary or ()), jobs, scheduler
    )
    rows = [row for _, row in runs]
    if all(row["error"] for row in rows):
        raise KeyboardInterrupt if interrupted else ScenarioError(rows[0]["error"])
    for name, row in zip(run_names(rows), rows, strict=True):
        problems = [f"failed: {row['error']}"] if row["error"] else row["warnings"]
        warn([f"{name}: {problem}" for problem in problems])
    written: Written = []
    if out:
        from zsim.report.outputs import write_runs

        written = try_writing(write_runs, runs, _folder_for(out, interrupted), force)
    if as_json:
        print_json(runs_figures(runs))
    else:
        show(runs_screen(runs, details))
    tell_written(written)
    if interrupted:
        tell(f"interrupted: {len(rows)} of {total} runs had finished")
        raise Exit(INTERRUPTED)


@reads_job
def plan(
    given: Given,
    file: OptionalFile = None,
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
    top: Annotated[int | None, Option(min=1, help="Print this many plans, with --details.")] = None,
    picked: Annotated[
        str | None,
        Option(
            "--pick",
            metavar="NUMBER",
            help="The plan to give launch settings for; `yours` is the best in your framework.",
        ),
    ] = None,
    exhaustive: Annotated[bool, Option("--exhaustive", help="Skip no point.")] = False,
    overrides: Overrides = None,
    out: OutFolder = None,
    force: Force = False,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    details: Details = False,
    as_json: AsJson = False,
) -> None:
    """Find the fastest settings that fit in every phase."""
    from zsim.api import scenarios
    from zsim.api.sweeps import search_plans
    from zsim.io.schema import Count, choose, parse_value
    from zsim.report.plan import plan_screen

    pick: int | str = (
        choose(picked, ["yours"], "plan", "--pick")
        if picked and picked.isalpha()
        else parse_value(Count, picked or 1, "--pick")
    )
    study = search_plans(
        scenarios.load_with_flags(file, overrides, **given),
        scenarios.parse_axes(vary or ()),
        pins or (),
        global_batch,
        fewest,
        price,
        days,
        exhaustive,
        jobs,
        scheduler,
        top or _TOP,
        overridden=scenarios.parse_overrides(overrides or ()),
    )
    number = study.number_of(pick)
    written: Written = []
    if out:
        from zsim.report.outputs import write_plan

        written = try_writing(
            write_plan, study.found, _folder_for(out, study.interrupted), force, number
        )
    if as_json:
        print_json(study.figures(number))
    else:
        with working("simulating the best plan"):
            screen = plan_screen(
                study.found, top or _TOP, number if picked else None, details or bool(top)
            )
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


@reads_job
def init(
    given: Given,
    job_file: Annotated[
        Path | None, Option("--from", metavar="FILE", help="A recipe, config or launch script.")
    ] = None,
    nccl_log: Annotated[Path | None, Option(metavar="FILE", help="Output of nccl-tests.")] = None,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="Where to write it.")
    ] = Path("run.yaml"),
    force: Annotated[bool, Option("--force", help="Overwrite the file.")] = False,
) -> None:
    """Write a scenario from the files you already have."""
    from zsim.api.scenarios import scenario_text
    from zsim.io.output_files import save_for_editing

    text, warnings = scenario_text(output.parent, job_file, nccl_log, **given)
    warn(warnings)
    try:
        save_for_editing(output, text, force)
    finally:
        print(text, end="")
    tell(f"wrote {output}; next: zsim run {output}")


@reads_job
def calibrate(
    given: Given,
    files: Annotated[
        list[Path] | None,
        Argument(metavar="[FILE]...", help="nccl-tests logs and torch.profiler traces."),
    ] = None,
    scenario: Annotated[Path | None, Option(metavar="FILE", help="The job that was timed.")] = None,
    step_time: Annotated[str | None, Option(metavar="TIME", help="Its step, such as 1.2s.")] = None,
    device: Annotated[
        str | None, Option(metavar="PRESET", help="The device to start from.")
    ] = None,
    ranks: Annotated[
        int | None, Option(min=2, help="For the scenario, and files that do not say.")
    ] = None,
    ranks_per_node: Annotated[int | None, Option(min=1, help="Replaces the files' own.")] = None,
    overrides: Overrides = None,
    out: OutFolder = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Fit links and compute to your measurements."""
    from zsim.api.scenarios import load_with_flags
    from zsim.api.studies import fit_measurements
    from zsim.io.schema import Seconds, parse_value
    from zsim.report.calibration import calibration_screen

    if (overrides or given) and not scenario:
        flag = "--set" if overrides else f"--{next(iter(given))}"
        raise ScenarioError("changes a --scenario; without one, use --device", flag)
    if named := [file for file in files or () if file.suffix in (".yaml", ".yml")]:
        message = "FILE is for measurements; give the job that was timed with --scenario"
        raise ScenarioError(message, file=str(named[0]))
    timed = load_with_flags(scenario, overrides, ranks=ranks, **given) if scenario else None
    seconds = parse_value(Seconds, step_time, "--step-time") if step_time else None
    calibration = fit_measurements(files or (), timed, seconds, device, ranks, ranks_per_node)
    written: Written = []
    if out:
        from zsim.report.outputs import write_calibration

        written = try_writing(write_calibration, calibration, out, force)
    if as_json:
        print_json(calibration.figures())
    else:
        show(calibration_screen(calibration))
    tell_written(written)


def presets(as_json: AsJson = False) -> None:
    """List the models, devices, precisions, partitions and frameworks that have names."""
    from zsim.api.reference import named_presets
    from zsim.report.presets import presets_table

    if as_json:
        print_json(named_presets())
        return
    for kind, entries in named_presets().items():
        show(presets_table(kind, entries))
        print()


def schema() -> None:
    """Print the scenario file's JSON Schema, for editors."""
    from zsim.api.reference import scenario_schema

    print_json(scenario_schema())
