"""A search for plans, in words."""

from collections.abc import Sequence
from textwrap import fill

from rich.console import Group, RenderableType
from rich.text import Text

from zsim.frameworks.registry import FRAMEWORKS
from zsim.io.errors import counted
from zsim.io.units import MIB, format_bytes, format_seconds
from zsim.jobfiles.launch.settings import launch_settings
from zsim.planner.goals import Cheapest, fits
from zsim.planner.search import Search
from zsim.report import sentences
from zsim.report.charts.chart import Table
from zsim.report.console import labelled, opening, printable, table
from zsim.report.runs import range_text, ranges_sentence, value_text
from zsim.report.whole_run import amount, whole_run_sentence, with_range
from zsim.result.summary import Row

Lines = list[tuple[str, str]]
_HEADER_WIDTH = 9
"""A longer one is broken, which leaves the width to the layout."""


def plan_screen(found: Search, most: int, pick: int = 1) -> Group:
    """With the launch settings of plan number `pick`."""
    parts: list[RenderableType] = [opening(*plan_answer(found)), ""]
    if not found.fitting:
        return Group(*parts, labelled(plan_findings(found)))
    numbers = sorted({*listed(found, most), pick})
    launch = launch_settings(scenario := found.pick(pick))
    others = "NUMBER" if found.best_own_number in (None, pick) else "yours or --pick NUMBER"
    heading = f"plan {pick}, for {launch.tool}; --pick {others} shows another, and --out saves it"
    headers, rows = numbered_table(found, numbers)
    return Group(
        *parts,
        table([fill(header, _HEADER_WIDTH) for header in headers], rows, text_columns=3),
        "",
        labelled(
            [*plan_findings(found), ("Launch", heading), *(("Note", n) for n in launch.notes)]
        ),
        "",
        Text(printable(launch.text or scenario.text()).rstrip(), no_wrap=True, overflow="ignore"),
    )


def listed(found: Search, most: int) -> list[int]:
    """The numbers of the first plans, and of the best in the user's own framework."""
    first = range(1, min(most, len(found.fitting)) + 1)
    return sorted({*first, found.best_own_number or 1})


def plan_subject(found: Search) -> str:
    job, rows = found.featured.job, [row for _, row in found.tried]
    devices = " or ".join(dict.fromkeys(row["device"] for row in rows))
    size = "" if isinstance(found.goal, Cheapest) else f"{job.cluster.ranks:,} x "
    return f"plans for {job.model.name} on {size}{devices}"


def plan_answer(found: Search) -> tuple[str, str]:
    row, goal = (found.fitting or found.misses)[0][1], found.goal
    cluster = f"{row['ranks']:,} x {row['device']}"
    if not fits(row):
        sentence = sentences.verdict_sentence(found.featured)
        nearest = f"{plan_name(row)}, on {counted(row['ranks'], 'rank')}"
        return row["verdict"], f"no plan fits. The nearest is {nearest}: {sentence}"
    ending = f"{plan_name(row)}."
    if row["cannot_resume"]:
        ending += f" Its checkpoint cannot resume: {row['cannot_resume']}."
    if row["verdict"] == "unknown":
        ending += " Activations are not counted: set training.activation_memory."
    if not isinstance(goal, Cheapest):
        step, likely = format_seconds(row["step_time"]), range_text(*row["step_time_range"])
        return row["verdict"], (
            f"the fastest plan takes {step} a step (likely {likely}) on {cluster}: {ending}"
        )
    days = with_range(row["days"], row["days_range"], " days") if "days" in row else "for ever"
    deadline = "1 day" if goal.days == 1 else f"{goal.days:g} days"
    if not found.fitting:
        late = f"no plan finishes in {deadline}. The quickest found takes {days}"
        return row["verdict"], f"but {late} on {cluster}: {ending}"
    if row["days_range"][1] > goal.days:
        ending += " The slow end of its range misses the deadline."
    return row["verdict"], (
        f"the cheapest cluster that finishes in {deadline} is {cluster}, "
        f"which takes {days}: {ending}"
    )


def plan_findings(found: Search) -> Lines:
    outcome = found.featured
    searched = (
        f"{found.considered:,} plans for {outcome.job.model.name} at a global batch of "
        f"{found.global_batch:,} sequences; {len(found.tried):,} were simulated, and "
        f"{sum(fits(row) for _, row in found.tried):,} of those fit in every phase"
    )
    if 0 < found.certain < len(found.fitting):
        searched += f". A skipped plan could rank after plan {found.certain}, but not before"
    if found.refused:
        searched += f". Refused: {len(found.refused):,}, such as: {found.refused[0]['error']}"
    if not found.fitting:
        return [("Peak", sentences.holdings(outcome.verdict.worst.point)), ("Search", searched)]
    tied = len(found.ties)
    named = ((f"plan {number}", row) for number, (_, row) in enumerate(found.fitting, 1))
    lines = [
        ("Yours", _own_sentence(found)),
        ("Ties", f"zsim cannot tell the winner from {tied:,} of those simulated" if tied else ""),
        ("Range", ranges_sentence(named)),
        ("Run", whole_run_sentence(outcome)),
        ("Price", price_sentence(found) if isinstance(found.goal, Cheapest) else ""),
        *(("Warning", text) for text in outcome.warnings),
        *(("Note", text) for text in outcome.job.remarks.notes),
        ("Search", searched),
    ]
    return [(label, text) for label, text in lines if text]


def price_sentence(found: Search) -> str:
    prices = {row["device"]: row["price"] for _, row in found.tried if "price" in row}
    return "; ".join(f"{price:g} for one {device} for an hour" for device, price in prices.items())


def _own_sentence(found: Search) -> str:
    if not found.own_framework:
        return ""
    if not (number := found.best_own_number):
        return f"no plan within {found.own_framework} will do"
    if number == 1:
        return f"the winner keeps {found.own_framework}"
    row, best = found.fitting[number - 1][1], found.fitting[0][1]
    gap = found.goal.score(row) / found.goal.score(best) - 1
    return (
        f"the best within {found.own_framework} is plan {number}, "
        f"{gap:.1%} {'dearer' if isinstance(found.goal, Cheapest) else 'slower'}: {plan_name(row)}"
    )


def numbered_table(found: Search, numbers: Sequence[int]) -> Table:
    """Of some plans that fit, with the winner, its ties and the user's own marked."""
    ties = found.ties

    def marked(number: int) -> str:
        standing = "winner" if number == 1 else "tie" if number - 1 in ties else ""
        own = "yours" if number == found.best_own_number else ""
        return " ".join(filter(None, (str(number), standing, own)))

    rows = [found.fitting[number - 1][1] for number in numbers]
    headers, cells = plans_table(rows, isinstance(found.goal, Cheapest))
    marks = map(marked, numbers)
    return Table(["plan", *headers], [[m, *own] for m, own in zip(marks, cells, strict=True)])


def plans_table(rows: Sequence[Row], names_cluster: bool = False) -> Table:
    cells = [_cells(row, names_cluster) for row in rows]
    headers = list(dict.fromkeys(header for own in cells for header in own))
    return Table(headers, [[own.get(header, "") for header in headers] for own in cells])


def _cells(row: Row, names_cluster: bool) -> dict[str, str]:
    cluster = f"{row['ranks']:,} x {row['device']}: " if names_cluster else ""
    cells = {
        "layout": cluster + layout_name(row),
        "recompute": value_text(row["recompute"]),
        "batch": f"{row['micro_batch']} x {row['accumulation']}",
        "step": format_seconds(row["step_time"]),
        "tokens/s": f"{row['tokens_per_second']:,.0f}",
        "peak": format_bytes(row["peak_bytes"]),
    }
    if "days" in row:
        cells["days"] = amount(row["days"])
    if "cost" in row:
        cells["cost of the run"] = amount(row["cost"])
    elif "price" in row:
        cells["cost of a billion tokens"] = f"{row['cost_per_billion_tokens']:,.2f}"
    elif names_cluster and "gpu_hours" in row:
        cells["GPU-hours"] = amount(row["gpu_hours"])
    return cells


def layout_name(row: Row) -> str:
    several_stages = len(FRAMEWORKS[row["framework"]].search_space.stages) > 1
    sharers, chunks = row["ranks"] // (row["tensor"] * row["pipeline"]), row["virtual_stages"]
    degrees = {name: row[name] for name in ("tensor", "context", "expert", "pipeline")}
    splits = [f"{name} {degree}" for name, degree in degrees.items() if degree > 1]
    parts = [
        f"{row['framework']} stage {row['stage']}" if several_stages else row["framework"],
        *splits,
        row["schedule"] and row["schedule"] + (f" in {chunks} chunks" if chunks > 1 else ""),
        row["partition"] and value_text(row["partition"]),
        1 < row["shard_group"] < sharers and f"groups of {row['shard_group']}",
        row["bucket_size"] and f"{row['bucket_size'] / MIB:g} MiB buckets",
        row["loss"] == "fused" and "fused loss",
        row["variant"],
        *(f"{key} {value_text(value)}" for key, value in row.items() if "." in key),
    ]
    return ", ".join(filter(None, parts))


def plan_name(row: Row) -> str:
    return (
        f"{layout_name(row)}, micro-batch {row['micro_batch']} x {row['accumulation']}, "
        f"recompute {row['recompute']}, {row['checkpoint']} save"
    )
