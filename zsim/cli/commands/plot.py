"""`zsim plot`."""

from pathlib import Path
from typing import Annotated

import typer

from zsim.cli.common import Force, Overrides, ScenarioFile, read_scenario, tell, warn
from zsim.io.progress import working

_KINDS = (
    "timeline",
    "owners",
    "pipeline",
    "operators",
    "memory",
    "host-memory",
    "balance",
    "update-balance",
)
"""Those of the catalogue, which is too heavy to import for --help."""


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
    from zsim.io.output_files import save_file
    from zsim.io.schema import choose
    from zsim.report.charts.catalogue import PLOTS
    from zsim.report.images import draw_all, image_bytes, image_suffix
    from zsim.simulation.run import simulate

    kind = choose(kind, tuple(PLOTS), "plot")
    suffix = image_suffix(image := image or Path(f"{kind}.png"))
    with working("simulating"):
        outcome = simulate(read_scenario(file, overrides))
    warn(outcome.warnings)
    with working("drawing"):
        save_file(image, image_bytes(draw_all(PLOTS[kind](outcome)), suffix), force)
    tell(f"wrote {image}")
