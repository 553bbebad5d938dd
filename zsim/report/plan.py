"""A search for plans, in words."""

from rich.console import Group, RenderableType

from zsim.errors import counted
from zsim.report import sentences
from zsim.report.charts.chart import Table
from zsim.report.console import labelled, opening, table
from zsim.report.runs import value_text
from zsim.result.summary import Row
from zsim.starter.launch.settings import launch_settings
from zsim.study.planning.search import Search
from zsim.units import MIB, format_bytes, format_seconds


def plan_screen(found: Search, most: int) -> Group:
    headers, rows = plans_table([row for _, row in found.fitting[:most]])
    listed: list[RenderableType] = [table(headers, rows, text_columns=2), ""] if rows else []
    return Group(opening(*plan_answer(found)), "", *listed, labelled(plan_findings(found)))


def plan_answer(found: Search) -> tuple[str, str]:
    if not found.fitting:
        _, row = found.nearest_miss
        sentence = sentences.verdict_sentence(found.featured)
        nearest = f"{_in_full(row)}, on {counted(row['ranks'], 'rank')}"
        return row["verdict"], f"no plan fits. The nearest is {nearest}: {sentence}"
    best = found.fitting[0][1]
    unknown = ""
    if best["verdict"] == "unknown":
        unknown = " Activations are not counted: set training.activation_memory."
    return best["verdict"], (
        f"the fastest plan takes {format_seconds(best['step_time'])} a step on "
        f"{counted(best['ranks'], 'rank')}: {_in_full(best)}.{unknown}"
    )


def plan_findings(found: Search) -> list[tuple[str, str]]:
    searched = (
        f"{len(found.tried):,} plans simulated at a global batch of {found.global_batch:,} "
        f"sequences; {len(found.fitting):,} fit in every phase. Times within 5% are a tie"
    )
    if found.refused:
        searched += f"; {len(found.refused):,} were refused, such as: {found.refused[0]['error']}"
    outcome = found.featured
    if not found.fitting:
        return [("Peak", sentences.holdings(outcome.verdict.worst.point)), ("Search", searched)]
    launch = launch_settings(outcome.scenario)
    notes = [
        ("Note", text) for text in (*launch.notes, *outcome.job.remarks.notes, *outcome.warnings)
    ]
    return [
        *(("" if n else "Launch", line) for n, line in enumerate(launch.text.splitlines())),
        *notes,
        ("Search", searched),
    ]


def plans_table(rows: list[Row]) -> Table:
    priced = bool(rows) and "cost_per_step" in rows[0]
    headers = ["layout", "recompute", "batch", "step", "tokens/s", "peak"]
    if priced:
        headers.append("cost of a billion tokens")
    cells = [
        [
            layout_name(row),
            value_text(row["recompute"]),
            f"{row['micro_batch']} x {row['accumulation']}",
            format_seconds(row["step_time"]),
            f"{row['tokens_per_second']:,.0f}",
            format_bytes(row["peak_bytes"]),
            *([f"{row['cost_per_billion_tokens']:,.2f}"] if priced else []),
        ]
        for row in rows
    ]
    return Table(headers, cells)


def layout_name(row: Row) -> str:
    several_stages = row["framework"] in ("deepspeed", "generic")
    parts = [
        f"{row['framework']} stage {row['stage']}" if several_stages else row["framework"],
        row["partition"] and value_text(row["partition"]),
        1 < row["shard_group"] < row["ranks"] and f"groups of {row['shard_group']}",
        row["bucket_size"] and f"{row['bucket_size'] / MIB:g} MiB buckets",
        row["variant"],
        *(f"{key} {value_text(value)}" for key, value in row.items() if "." in key),
    ]
    return ", ".join(filter(None, parts))


def _in_full(row: Row) -> str:
    return (
        f"{layout_name(row)}, micro-batch {row['micro_batch']} x {row['accumulation']}, "
        f"recompute {row['recompute']}, {row['checkpoint']} save"
    )
