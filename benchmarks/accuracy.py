"""Writes the figures and the plot of docs/accuracy.md: `python -m benchmarks.accuracy`."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import zsim
from benchmarks import link_fit, measurements
from benchmarks.solver import spread
from docs.blocks import DOCS, Row, fill, markdown_table
from zsim.calibration.fit import calibrate
from zsim.calibration.samples import Measurements, Sample
from zsim.hardware.presets import LINKS
from zsim.report.plots.style import dress, image_bytes, legend_below, new_figure
from zsim.report.views import colours
from zsim.units import MIB

SPREAD = ("Median error", "90th percentile")


def by_source(table: pd.DataFrame, column: str = "source") -> list[tuple[str, pd.DataFrame]]:
    return [*table.groupby(column), ("**all**", table)]


def answer(scenario: zsim.Scenario | dict[str, Any]) -> tuple[float, str]:
    result = zsim.simulate(scenario)
    return result.step_time, result.verdict


def calibrated_errors(family: pd.DataFrame) -> list[float]:
    """The family's other runs on the same device, after calibrating on its middle one."""
    runs = list(family.itertuples())
    anchor = runs.pop(len(runs) // 2)
    fitted = calibrate(
        Measurements(), zsim.load(measurements.scenario_of(anchor)), anchor.step_time_s
    )
    device = {"cluster.device": fitted.cluster["device"]}
    return [
        answer(zsim.load(measurements.scenario_of(run), device))[0] / run.step_time_s - 1
        for run in runs
    ]


def held_out_errors(log: pd.DataFrame) -> list[float]:
    """Sizes of 1 MiB and up, each predicted by a fit on the sizes between."""
    first, half = log.iloc[0], np.round(np.log2(log.size_bytes)) % 2
    errors = []
    for side in (0, 1):
        samples = [
            Sample(r.op, r.size_bytes, r.ranks, r.gpus_per_node, r.time_us / 1e6)
            for r in log[half == side].itertuples()
        ]
        cluster = calibrate(Measurements(samples), device=first.device).cluster | {
            "ranks": int(first.ranks)
        }
        rest = log[(half != side) & (log.size_bytes >= MIB)]
        errors += [
            zsim.collective_time(cluster, r.op, r.size_bytes) * 1e6 / r.time_us - 1
            for r in rest.itertuples()
        ]
    return errors


def pooled(
    work: Callable[[pd.DataFrame], list[float]], groups: list[pd.DataFrame], name: str
) -> list[Row]:
    """`work` on each group, with the errors joined by the group's `name` column."""
    errors = {}
    for group, found in zip(groups, Parallel(-1)(map(delayed(work), groups)), strict=True):
        errors.setdefault(group[name].iloc[0], []).extend(found)
    errors["**all**"] = [error for found in errors.values() for error in found]
    return [(key, len(found), *spread(found)) for key, found in errors.items()]


def draw(timed: pd.DataFrame, rows: pd.DataFrame) -> None:
    figure = new_figure(11, 5.6)
    panels = (
        ("Step time", timed, timed.step_time_s, "s"),
        ("Collectives of 1 MiB and up", rows, rows.time_us, "us"),
    )
    for axes, (title, table, measured, unit) in zip(figure.subplots(1, 2), panels, strict=True):
        palette = cycle(
            (
                colours.BLUE,
                colours.ORANGE,
                colours.SKY,
                colours.GREEN,
                colours.VERMILION,
                colours.PURPLE,
                colours.MUTED,
            )
        )
        for (source, own), colour, marker in zip(
            table.groupby("source"), palette, cycle("os^DvP*")
        ):
            x = measured[own.index]
            axes.loglog(x, x * (1 + own.error), marker, color=colour, ms=4, alpha=0.7, label=source)
        axes.axline((1, 1), (10, 10), color=colours.INK, linewidth=0.8)
        axes.set(xlim=(measured.min() / 2, None), ylim=(measured.min() / 2, None))
        dress(axes, title, x=f"measured ({unit})", y=f"predicted ({unit})")
        legend_below(axes, axes.get_legend_handles_labels()[0], 3)
    (DOCS / "accuracy.png").write_bytes(image_bytes(figure, ".png"))


def main() -> None:
    runs, every_row = measurements.training_runs(), measurements.collectives()
    answers = Parallel(-1)(
        delayed(answer)(measurements.scenario_of(run)) for run in runs.itertuples()
    )
    runs["error"], runs["verdict"] = (
        [a[0] for a in answers] / runs.step_time_s - 1,
        [a[1] for a in answers],
    )
    timed = runs.query("status == 'ok'").copy()
    rows = link_fit.timings().query(f"size_bytes >= {MIB}").copy()
    rows["error"] = link_fit.errors(rows, LINKS)
    words = ("fits", "tight", "out-of-memory")
    families = [g for _, g in timed.groupby(["family", "device"]) if len(g) > 1]
    every_row = every_row[~every_row.op.isin(["send", "all_to_all"])]
    logs = [
        g for _, g in every_row.groupby(["family", "gpu", "ranks", "gpus_per_node"]) if len(g) > 5
    ]
    draw(timed, rows)
    blocks = {
        "steps": markdown_table(
            ("Source", "Runs", *SPREAD),
            [(s, len(own), *spread(own.error)) for s, own in by_source(timed)],
        ),
        "verdicts": markdown_table(
            ("The real run", *words),
            [
                (
                    {"ok": "ran", "oom": "ran out of memory"}[s],
                    *((own.verdict == w).sum() for w in words),
                )
                for s, own in runs.groupby("status")
            ],
        ),
        "calibrated steps": markdown_table(
            ("Family", "Other runs", *SPREAD), pooled(calibrated_errors, families, "family")
        ),
        "calibrated links": markdown_table(
            ("Source", "Timings", *SPREAD), pooled(held_out_errors, logs, "family")
        ),
    }
    fill("accuracy.md", blocks)


if __name__ == "__main__":
    main()
