"""`zsim plot`."""

from pathlib import Path
from typing import Annotated

import typer

from zsim.cli.common import Force, Overrides, ScenarioFile, read_scenario, tell, warn
from zsim.progress import working

_KINDS = ("timeline", "memory", "host-memory", "balance", "update-balance")


def plot(
    file: ScenarioFile,
    kind: Annotated[str, typer.Argument(metavar="PLOT", help=f"One of {', '.join(_KINDS)}.")],
    image: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="IMAGE", help="PNG, SVG or PDF. Default: PLOT.png."),
    ] = None,
    force: Force = False,
    overrides: Overrides = None,
) -> None:
    """Draw one plot of a scenario."""
    from zsim.report.outputs import image_bytes
    from zsim.report.plots.balance import plot_balance
    from zsim.report.plots.memory import plot_memory
    from zsim.report.plots.style import image_suffix
    from zsim.report.plots.timeline import plot_timeline
    from zsim.saving import save_file
    from zsim.schema import choose
    from zsim.simulation import simulate

    kind = choose(kind, _KINDS, "plot")
    suffix = image_suffix(image := image or Path(f"{kind}.png"))
    with working("simulating"):
        outcome = simulate(read_scenario(file, overrides))
    warn(outcome.warnings)
    with working("drawing"):
        if kind == "timeline":
            axes = plot_timeline(outcome)
        elif kind.endswith("memory"):
            axes = plot_memory(outcome, host=kind == "host-memory")
        else:
            axes = plot_balance(outcome.layout, update=kind == "update-balance")
        save_file(image, image_bytes(axes, suffix), force)
    tell(f"wrote {image}")
