"""Refits the kernels and the links, and prints their errors: `python -m benchmarks.fit`.

It writes kernels.json and links.json in zsim/hardware/data, and two tables of docs/reference.md.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import kernel_fit, link_fit
from benchmarks.solver import Constants, left_out, rounded, spread
from docs.blocks import fill, markdown_table
from zsim.io.units import MIB

FITTED = Path(__file__).parents[1] / "zsim/hardware/data"
_SPREAD = ("Median error", "90th percentile", "Source left out: median", "90th")


def stored(name: str, constants: Constants) -> Constants:
    """Write the constants, rounded, to their file, and return them as written."""
    constants = rounded(constants)
    (FITTED / f"{name}.json").write_text(json.dumps(constants, indent=1) + "\n")
    return constants


def kernel_table() -> str:
    """Refit and store the kernels' constants, and return the table of their errors."""
    rows = kernel_fit.timings()
    rows["error"] = kernel_fit.errors(rows, stored("kernels", kernel_fit.fit(rows)))
    for column in ("source", "chip"):
        rows[f"without_{column}"] = left_out(rows, column, kernel_fit.fit, kernel_fit.errors)
    work = rows.kind.where(rows.dtype != "fp8", "products in fp8")
    return markdown_table(
        ("Kernels", "Timings", *_SPREAD, "Chip left out: median", "90th"),
        [
            (kind, len(r), *spread(r.error), *spread(r.without_source), *spread(r.without_chip))
            for kind, r in [*rows.groupby(work), ("**all**", rows)]
        ],
    )


def collective_table() -> str:
    """Refit and store the links' constants, and return the table of their errors."""
    rows = link_fit.timings()
    rows["error"] = link_fit.errors(rows, stored("links", link_fit.fit(rows)))
    rows["without_source"] = left_out(rows, "source", link_fit.fit, link_fit.errors)
    rows = rows[rows.size_bytes >= MIB]
    direct = rows.op.isin(["all_to_all", "send"])
    groups: list[tuple[str, pd.DataFrame]] = [
        *rows[~direct].groupby("owner"),
        *rows[direct].groupby(rows.op + np.where(rows.network.isna(), ", one node", ", several")),
        ("**all**", rows),
    ]
    return markdown_table(
        ("Link, or collective", "Sources", "Timings", *_SPREAD),
        [
            (name, r.source.nunique(), len(r), *spread(r.error), *spread(r.without_source))
            for name, r in groups
        ],
    )


if __name__ == "__main__":
    fill("reference.md", {"kernels": kernel_table(), "collectives": collective_table()})
