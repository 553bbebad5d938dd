"""Writes the manual's errors of whole runs, and their plot: `python -m benchmarks.accuracy`.

It also refits sustained.json and errors.json in zsim/hardware/data.
"""

import json
from collections.abc import Callable
from itertools import combinations, compress, cycle
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import zsim
from benchmarks import link_fit, measurements, run_fit
from benchmarks.fit import FITTED, stored
from benchmarks.solver import left_out, spread
from docs.blocks import DOCS, Row, fill, markdown_table
from zsim.calibration.fit import calibrate
from zsim.calibration.measurements import Measurements, TimedCollective
from zsim.hardware.presets import LINKS, NETWORKS, SHEETS
from zsim.io.units import MIB
from zsim.report.charts.colours import INK, SERIES
from zsim.report.framing import legend_below, style_axes
from zsim.report.images import image_bytes, new_figure
from zsim.result.interval import NETWORK_BOUND

SPREAD = ("Median error", "90th percentile")
VERDICTS = ("fits", "tight", "out-of-memory")
SAME_JOB = ["family", "device", "gpus", "sequence_length", "layers", "hidden"]
_MOST_CALIBRATED = 5
"""At most so many runs of one family are used."""


def calibrated_errors(family: pd.DataFrame) -> list[float]:
    """Return the errors of a family's other runs, after calibrating on its middle one."""
    runs = list(family.itertuples())[:_MOST_CALIBRATED]
    anchor = runs.pop(len(runs) // 2)
    scenario = zsim.load(measurements.scenario_of(anchor))
    fitted = calibrate(Measurements(), scenario, anchor.step_time_s)
    device = {"cluster.device": fitted.cluster["device"]}
    return [
        zsim.simulate(zsim.load(measurements.scenario_of(run), device)).step_time / run.step_time_s
        - 1
        for run in runs
    ]


def held_out_errors(log: pd.DataFrame) -> list[float]:
    """Return the errors for 1 MiB and up, each size predicted by a fit on the sizes between."""
    first, half = log.iloc[0], np.round(np.log2(log.size_bytes)) % 2
    errors = []
    for side in (0, 1):
        samples = [
            TimedCollective(r.op, r.size_bytes, r.ranks, r.gpus_per_node, r.time_us / 1e6)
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
) -> pd.DataFrame:
    """Return a row for each `error` that `work` finds, with its group's `name` as the `source`."""
    found = zip(groups, Parallel(-1)(map(delayed(work), groups)), strict=True)
    rows = [(group[name].iloc[0], error) for group, errors in found for error in errors]
    return pd.DataFrame(rows, columns=["source", "error"])


def by_source(rows: pd.DataFrame, column: str = "error") -> list[Row]:
    """Return a table row with the count and spread of errors for each source, and for all."""
    groups = [*rows.groupby("source"), ("**all**", rows)]
    return [(source, len(own), *spread(own[column])) for source, own in groups]


def factors(rows: pd.DataFrame, column: str, share: float) -> list[float]:
    """Return the central `share` of measured over predicted, where all sources weigh the same."""
    weights = 1 / rows.groupby("source").source.transform("size")
    ends = [(1 - share) / 2, (1 + share) / 2]
    found = np.quantile(1 / (1 + rows[column]), ends, weights=weights, method="inverted_cdf")
    return np.round(found, 3).tolist()


def tie_factor(timed: pd.DataFrame) -> float:
    """Return the median error in the ratio of two layouts of one job, over the sources."""
    pairs = [
        (own.source.iloc[0], abs(np.log((1 + one) / (1 + other))))
        for _, own in timed.groupby(SAME_JOB)
        for one, other in combinations(own.left_out, 2)
    ]
    return round(float(np.exp(pd.DataFrame(pairs).groupby(0)[1].median().median())), 3)


def coverage(timed: pd.DataFrame) -> dict[str, Any]:
    """Return what the timed runs cover, beyond which a job is unfamiliar."""
    sheets, several = timed.device.map(SHEETS), timed.gpus > 1
    jobs = [measurements.scenario_of(run) for run in timed.itertuples()]
    crosses = timed.gpus > timed.gpus_per_node
    return {
        "chips": sorted({sheet["chip"] for sheet in sheets}),
        "links": sorted({sheet["link"] for sheet in sheets[several]}),
        "networks": sorted(
            {job["cluster"].get("fabric", NETWORKS[0]) for job in compress(jobs, crosses)}
        ),
        "frameworks": sorted(set(timed.framework[several])),
        "offloading": sorted(set(timed.framework[timed.details.str.contains("offload")])),
        "compiling": sorted(set(timed.framework[timed.details.str.contains("compile")])),
        "ranks": int(timed.gpus.max()),
        "length": int(timed.sequence_length.max()),
    }


def host_shares() -> list[float]:
    """Return the least and the greatest share of PCIe's bandwidth that came through a host."""
    rows = link_fit.timings().query("owner == 'pcie-host'")
    shares = rows.bus_gbs / [float(SHEETS[device]["link_gbs"]) for device in rows.device]
    return [round(shares.min(), 3), round(shares.max(), 3)]


def store_errors(timed: pd.DataFrame, calibrated: pd.DataFrame) -> dict[str, list[float]]:
    """Write errors.json, and return the factors of each interval."""
    is_bound = timed.exposed > NETWORK_BOUND
    bands = {
        "usual": factors(timed[~is_bound], "left_out", 0.8),
        "network-bound": factors(timed[is_bound], "left_out", 0.8),
        "unfamiliar": factors(timed, "left_out", 0.95),
        "calibrated": factors(calibrated, "error", 0.8),
    }
    (low, high), (usual_low, usual_high) = bands["network-bound"], bands["usual"]
    bands["network-bound"] = [min(low, usual_low), max(high, usual_high)]
    errors = {"factors": bands, "tie": tie_factor(timed), "measured": coverage(timed)}
    errors["through_host"] = host_shares()
    (FITTED / "errors.json").write_text(json.dumps(errors, indent=1) + "\n")
    return bands


def steps_table(timed: pd.DataFrame) -> str:
    """Return the table of errors in step time, by source."""
    sizes = timed[["error", "left_out", "baseline"]].abs().groupby(timed.source).median()
    counts = timed.groupby("source").size()
    rows = [(source, counts[source], *own) for source, own in sizes.iterrows()]
    rows += [
        ("**median source**", "", *sizes.median()),
        ("**90th percentile**", "", *sizes.quantile(0.9)),
    ]
    return markdown_table(
        ("Source", "Runs", "In the fit", "Left out", "Constant utilization, left out"),
        [(name, count, *(f"{size:.1%}" for size in own)) for name, count, *own in rows],
    )


def peaks_table(timed: pd.DataFrame) -> str:
    """Return the table of errors in peak memory, by source and kind of training."""
    rows = timed.dropna(subset="peak_alloc_gib")
    rows = rows.assign(error=rows.peak_gib / rows.peak_alloc_gib - 1)
    is_adapted, is_quantized = rows.lora_rank.notna(), rows.details.str.contains("nf4")
    cases = {
        "quantized experts": is_quantized & rows.experts.notna(),
        "adapters, in-place loss": is_adapted & (rows.loss == "in-place"),
        "adapters under FSDP1": is_adapted & (rows.framework == "fsdp1"),
        "adapters on one GPU": is_adapted,
    }
    kinds = rows.source + ", " + np.select(list(cases.values()), list(cases), "full training")
    return markdown_table(("Runs", "Peaks", *SPREAD), by_source(rows.assign(source=kinds)))


def verdicts_table(runs: pd.DataFrame) -> str:
    """Return the table of zsim's verdicts against what the real runs did."""
    names = {"ok": "ran", "oom": "ran out of memory"}
    return markdown_table(
        ("The real run", *VERDICTS),
        [
            (names[s], *((own.verdict == w).sum() for w in VERDICTS))
            for s, own in runs.groupby("status")
        ],
    )


def draw(timed: pd.DataFrame, rows: pd.DataFrame) -> None:
    """Write the plot of predicted against measured times."""
    figure = new_figure(11, 6.4)
    panels = (
        ("Step time, each source left out", timed, timed.step_time_s, timed.left_out, "s"),
        ("Collectives of 1 MiB and up", rows, rows.time_us, rows.error, "us"),
    )
    for axes, (title, table, measured, errors, unit) in zip(
        figure.subplots(1, 2), panels, strict=True
    ):
        markers = (marker for marker in cycle("os^D") for _ in SERIES)
        for (source, own), colour, marker in zip(table.groupby("source"), cycle(SERIES), markers):
            x = measured[own.index]
            y = x * (1 + errors[own.index])
            axes.loglog(x, y, marker, color=colour, ms=4, alpha=0.7, label=source)
        axes.axline((1, 1), (10, 10), color=INK, linewidth=0.8)
        axes.set(xlim=(measured.min() / 2, None), ylim=(measured.min() / 2, None))
        style_axes(axes, title, x=f"measured ({unit})", y=f"predicted ({unit})")
        legend_below(axes, axes.get_legend_handles_labels()[0], 3)
    (DOCS / "accuracy.png").write_bytes(image_bytes(figure, ".png"))


def main() -> None:
    """Refit the constants, and rewrite the tables and the plot."""
    runs = run_fit.simulated(measurements.training_runs())
    timed = runs.query("status == 'ok'").copy()
    timed["error"] = run_fit.errors(timed, stored("sustained", run_fit.fit(timed)))
    timed["left_out"] = left_out(timed, "source", run_fit.fit, run_fit.errors)
    timed["baseline"] = run_fit.constant_utilization(timed)
    families = [own for _, own in timed.groupby(["family", "device"]) if len(own) > 2]
    calibrated = pooled(calibrated_errors, families, "source")
    bands = store_errors(timed, calibrated)

    rows = link_fit.timings().query(f"size_bytes >= {MIB}").copy()
    rows["error"] = link_fit.errors(rows, LINKS)
    every_row = measurements.collectives().query("op not in ('send', 'all_to_all')")
    logs = every_row.groupby(["family", "gpu", "ranks", "gpus_per_node"])
    links = pooled(held_out_errors, [log for _, log in logs if len(log) > 5], "family")
    draw(timed, rows)
    ranges = [(band, f"{low - 1:+.0%}", f"{high - 1:+.0%}") for band, (low, high) in bands.items()]
    summary = {
        "ranges": markdown_table(("Job", "From", "To"), ranges),
        "peaks": peaks_table(timed),
        "verdicts": verdicts_table(runs),
    }
    sources = {
        "steps": steps_table(timed),
        "calibrated steps": markdown_table(
            ("Source", "Other runs", *SPREAD), by_source(calibrated)
        ),
        "calibrated links": markdown_table(("Source", "Timings", *SPREAD), by_source(links)),
    }
    fill("accuracy.md", summary)
    fill("reference.md", sources)


if __name__ == "__main__":
    main()
