"""The commands that help to write a scenario: init, calibrate, presets and schema."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from zsim.cli.options import AsJson, DeviceName, Force, ModelName, OutFolder, Overrides, Ranks
from zsim.cli.streams import print_json, tell, tell_written, warn
from zsim.io.errors import ScenarioError
from zsim.io.units import format_bandwidth, format_bytes
from zsim.report.console import show, table


def init(
    job_file: Annotated[
        Path | None, Option("--from", metavar="FILE", help="A recipe, config or launch script.")
    ] = None,
    model: ModelName = None,
    deepspeed: Annotated[Path | None, Option(metavar="FILE", help="A ds_config.json.")] = None,
    accelerate: Annotated[Path | None, Option(metavar="FILE", help="An accelerate config.")] = None,
    nccl_log: Annotated[Path | None, Option(metavar="FILE", help="Output of nccl-tests.")] = None,
    device: DeviceName = None,
    ranks: Ranks = None,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="Where to write it.")
    ] = Path("run.yaml"),
    force: Annotated[bool, Option("--force", help="Overwrite the file.")] = False,
) -> None:
    """Write a scenario from the files you already have."""
    from zsim.api.scenarios import write_scenario

    text, warnings = write_scenario(
        output, job_file, model, ranks, device, deepspeed, accelerate, nccl_log, force
    )
    warn(warnings)
    print(text, end="")
    tell(f"wrote {output}; next: zsim run {output}")


def calibrate(
    files: Annotated[
        list[Path] | None,
        Argument(metavar="[FILE]...", help="nccl-tests logs and torch.profiler traces."),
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
    from zsim.api.scenarios import load_with_flags
    from zsim.api.studies import fit_measurements
    from zsim.io.schema import Seconds, parse_value
    from zsim.report.calibration import calibration_screen

    if overrides and not scenario:
        raise ScenarioError("changes a --scenario; without one, use --device", "--set")
    if named := [file for file in files or () if file.suffix in (".yaml", ".yml")]:
        message = "FILE is for measurements; give the job that was timed with --scenario"
        raise ScenarioError(message, file=str(named[0]))
    timed = load_with_flags(scenario, overrides) if scenario else None
    seconds = parse_value(Seconds, step_time, "--step-time") if step_time else None
    calibration = fit_measurements(files or (), timed, seconds, device, ranks, ranks_per_node)
    written = []
    if out:
        from zsim.report.outputs import write_calibration

        written = write_calibration(calibration, out, force)
    if as_json:
        print_json(calibration.figures())
    else:
        show(calibration_screen(calibration))
    tell_written(written)


def presets(as_json: AsJson = False) -> None:
    """List the models, devices, precisions, partitions and frameworks that have names."""
    from zsim.api.reference import named_presets

    if as_json:
        print_json(named_presets())
        return
    for kind, entries in named_presets().items():
        keys = list(entries[0])
        headers = [kind, *(key.removesuffix("_bytes").replace("_", " ") for key in keys[1:])]
        rows = [[_cell(key, entry[key]) for key in keys] for entry in entries]
        text_columns = sum(isinstance(value, str) for value in entries[0].values())
        show(table(headers, rows, text_columns))
        print()


def _cell(key: str, value: Any) -> str:
    if key.endswith("_bytes"):
        return format_bytes(value)
    if key.endswith("_bandwidth"):
        return format_bandwidth(value)
    if key.endswith("_flops"):
        return f"{value / 1e12:,.1f} TFLOP/s"
    return value if isinstance(value, str) else f"{value:,}"


def schema() -> None:
    """Print the scenario file's JSON Schema, for editors."""
    from zsim.api.reference import scenario_schema

    print_json(scenario_schema())
