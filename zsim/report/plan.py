"""The screen that `zsim plan` prints, whose lines the page shows too."""

from collections.abc import Sequence
from textwrap import fill

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from zsim.frameworks.registry import FRAMEWORKS
from zsim.io.errors import counted, printable
from zsim.io.units import MIB, format_bytes, format_seconds
from zsim.jobfiles.launch.settings import launch_settings
from zsim.planner.goals import Cheapest, fits
from zsim.planner.search import Search
from zsim.report import sentences
from zsim.report.comparison import ranges_sentence
from zsim.report.console import TextTable, labelled, table, verdict_line
from zsim.report.epoch import epoch_sentence
from zsim.report.fixes import remedy_lines
from zsim.report.glance import Rows, glance
from zsim.report.sentences import amount, range_text, value_text, whole_run_sentence, with_range
from zsim.result.summary import Row

_FEW = 4
"""The short screen lists at most this many plans."""
_HEADER_WIDTH = 9
"""A longer header is wrapped, which leaves the width to the layout."""


def plan_screen(search: Search, most: int, pick: int | None, details: bool) -> Group:
    """Return the answer and the best plans, and for a `pick` or the `details` how to launch one."""
    answer, findings = verdict_line(*plan_answer(search)), plan_findings(search)
    needed, wanted = ("Fix", "Gap"), ("Or", "Yours", "Epoch", "Run", "Peak", "Warning")
    if not search.fitting and details:
        return Group(answer, "", labelled(findings))
    if not search.fitting:
        return glance(answer, findings, needed, wanted, "add --details")
    own = search.best_own_number or 1
    by_need = list(dict.fromkeys([1, pick or own, own, *listed_plans(search, most)]))

    def best(count: int) -> Table:
        headers, rows = numbered_table(search, sorted(by_need[:count]))
        return table([fill(header, _HEADER_WIDTH) for header in headers], rows, text_columns=3)

    if details:
        above = Group(answer, "", best(len(by_need)), "", labelled(findings))
    else:
        choice = "--pick 1" if own == 1 else "--pick 1 or --pick yours"
        step = (
            "add --details" if pick else f"add {choice} for the lines that launch it, or --details"
        )
        above = glance(answer, findings, needed, wanted, step, Rows(min(len(by_need), _FEW), best))
    return Group(above, *_launch(search, pick or 1)) if pick or details else above


def _launch(search: Search, pick: int) -> list[RenderableType]:
    launch = launch_settings(scenario := search.pick(pick))
    others = "NUMBER" if search.best_own_number in (None, pick) else "yours or --pick NUMBER"
    heading = f"plan {pick}, for {launch.tool}; --pick {others} shows another, and --out saves it"
    return [
        "",
        labelled([("Launch", heading), *(("Note", note) for note in launch.notes)]),
        "",
        Text(printable(launch.text or scenario.text()).rstrip(), no_wrap=True, overflow="ignore"),
    ]


def listed_plans(search: Search, most: int) -> list[int]:
    """Return the numbers of the `most` best plans, and of the best in the user's own framework."""
    first = range(1, min(most, len(search.fitting)) + 1)
    return sorted({*first, search.best_own_number or 1})


def plan_subject(search: Search) -> str:
    """Name the model and the devices that were searched, for a title."""
    job, rows = search.featured.job, [row for _, row in search.tried]
    devices = " or ".join(dict.fromkeys(row["device"] for row in rows))
    size = "" if isinstance(search.goal, Cheapest) else f"{job.cluster.ranks:,} x "
    return f"plans for {job.model.name} on {size}{devices}"


def plan_answer(search: Search) -> tuple[str, str]:
    """Return a verdict, and a sentence on the winner or on the nearest miss."""
    row, goal = (search.fitting or search.misses)[0][1], search.goal
    cluster = f"{row['ranks']:,} x {row['device']}"
    if not fits(row):
        sentence = sentences.verdict_sentence(search.featured)
        nearest = f"{plan_name(row)}, on {counted(row['ranks'], 'rank')}"
        return row["verdict"], f"no plan fits. The nearest is {nearest}: {sentence}"
    ending = f"{plan_name(row)}."
    if row["cannot_resume"]:
        ending += f" Its checkpoint cannot resume: {row['cannot_resume']}."
    if "offload" in row["also"] or sentences.needs_much_of_assumed_host(search.featured):
        ending += f" A node needs {format_bytes(row['node_host_peak_bytes'])} of host memory."
    if keys := row["deciding_gaps"]:
        ending += f" It fits as read, but that depends on {sentences.listed_keys(keys)}."
    if not isinstance(goal, Cheapest):
        step, likely = format_seconds(row["step_time"]), range_text(*row["step_time_range"])
        return row["verdict"], (
            f"the fastest plan takes {step} a step (likely {likely}) on {cluster}: {ending}"
        )
    days = with_range(row["days"], row["days_range"], " days") if "days" in row else "for ever"
    deadline = "1 day" if goal.days == 1 else f"{goal.days:g} days"
    if not search.fitting:
        late = f"no plan finishes in {deadline}. The quickest found takes {days}"
        return row["verdict"], f"but {late} on {cluster}: {ending}"
    if row["days_range"][1] > goal.days:
        ending += " The slow end of its range misses the deadline."
    return row["verdict"], (
        f"the cheapest cluster that finishes in {deadline} is {cluster}, "
        f"which takes {days}: {ending}"
    )


def plan_findings(search: Search) -> list[tuple[str, str]]:
    """Return labelled lines on the winner or the nearest miss, and on the search itself."""
    outcome = search.featured
    searched = (
        f"{search.considered:,} plans for {outcome.job.model.name} at a global batch of "
        f"{search.global_batch:,} sequences; {len(search.tried):,} were simulated, and "
        f"{sum(fits(row) for _, row in search.tried):,} of those fit in every phase"
    )
    if 0 < search.certain < len(search.fitting):
        searched += f". A skipped plan could rank after plan {search.certain}, but not before"
    if search.refused:
        searched += f". Refused: {len(search.refused):,}, such as: {search.refused[0]['error']}"
    if not search.fitting:
        return [
            ("Peak", sentences.holdings_text(outcome.verdict.worst.point)),
            *sentences.gap_lines_of(outcome),
            *(remedy_lines(search.remedy) if search.remedy else ()),
            ("Search", searched),
        ]
    tied = len(search.ties)
    named = ((f"plan {n}", search.fitting[n - 1][1]) for n in listed_plans(search, _FEW))
    lines = [
        *sentences.gap_lines_of(outcome),
        ("Yours", _own_sentence(search)),
        ("Ties", f"zsim cannot tell the winner from {tied:,} of those simulated" if tied else ""),
        ("Range", ranges_sentence(named)),
        ("Epoch", epoch_sentence(outcome)),
        ("Run", whole_run_sentence(outcome)),
        ("Price", price_sentence(search) if isinstance(search.goal, Cheapest) else ""),
        *(("Warning", text) for text in outcome.warnings),
        *(("Note", text) for text in outcome.job.remarks.notes),
        ("Search", searched),
    ]
    return [(label, text) for label, text in lines if text]


def price_sentence(search: Search) -> str:
    """List the hourly price of each device that has one."""
    prices = {row["device"]: row["price"] for _, row in search.tried if "price" in row}
    return "; ".join(f"{price:g} for one {device} for an hour" for device, price in prices.items())


def _own_sentence(search: Search) -> str:
    if not search.own_framework:
        return ""
    if not (number := search.best_own_number):
        return f"no plan within {search.own_framework} will do"
    if number == 1:
        return f"the winner keeps {search.own_framework}"
    row, best = search.fitting[number - 1][1], search.fitting[0][1]
    gap = search.goal.score(row) / search.goal.score(best) - 1
    return (
        f"the best within {search.own_framework} is plan {number}, "
        f"{gap:.1%} {'dearer' if isinstance(search.goal, Cheapest) else 'slower'}: {plan_name(row)}"
    )


def numbered_table(search: Search, numbers: Sequence[int]) -> TextTable:
    """Return these plans as a table, with the winner, its ties and the user's own marked."""
    ties = search.ties

    def marked(number: int) -> str:
        standing = "winner" if number == 1 else "tie" if number - 1 in ties else ""
        yours = "yours" if number == search.best_own_number else ""
        return " ".join(filter(None, (str(number), standing, yours)))

    rows = [search.fitting[number - 1][1] for number in numbers]
    headers, cells = plans_table(rows, isinstance(search.goal, Cheapest))
    marks = map(marked, numbers)
    return TextTable(["plan", *headers], [[m, *row] for m, row in zip(marks, cells, strict=True)])


def plans_table(rows: Sequence[Row], names_cluster: bool = False) -> TextTable:
    """Return a row for each plan, with its days and cost where those are known."""
    cells = [_cells(row, names_cluster) for row in rows]
    headers = list(dict.fromkeys(header for plan in cells for header in plan))
    return TextTable(headers, [[plan.get(header, "") for header in headers] for plan in cells])


def _cells(row: Row, names_cluster: bool) -> dict[str, str]:
    cluster = f"{row['ranks']:,} x {row['device']}: " if names_cluster else ""
    cells = {
        "layout": cluster + layout_name(row),
        "recompute": value_text(row["recompute"]),
        "batch": f"{row['micro_batch']} x {row['accumulation']}",
        "step": format_seconds(row["step_time"]),
        **({"epoch": format_seconds(row["epoch_seconds"])} if "epoch_seconds" in row else {}),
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
    """Name a plan's framework, parallel dimensions and sharding options."""
    several_stages = len(FRAMEWORKS[row["framework"]].search_space.stages) > 1
    data_ranks, chunks = row["ranks"] // (row["tensor"] * row["pipeline"]), row["virtual_stages"]
    degrees = {name: row[name] for name in ("tensor", "context", "expert", "pipeline")}
    splits = [f"{name} {degree}" for name, degree in degrees.items() if degree > 1]
    parts = [
        f"{row['framework']} stage {row['stage']}" if several_stages else row["framework"],
        *splits,
        row["schedule"] and row["schedule"] + (f" in {chunks} chunks" if chunks > 1 else ""),
        row["partition"] and value_text(row["partition"]),
        1 < row["shard_group"] < data_ranks and f"groups of {row['shard_group']}",
        row["bucket_size"] and f"{row['bucket_size'] / MIB:g} MiB buckets",
        row["loss"] == "fused" and "fused loss",
        row["variant"],
        row["also"],
        *(f"{key} {value_text(value)}" for key, value in row.items() if "." in key),
    ]
    return ", ".join(filter(None, parts))


def plan_name(row: Row) -> str:
    """Name a plan in full: its layout, batch, recomputation and checkpoint format."""
    return (
        f"{layout_name(row)}, micro-batch {row['micro_batch']} x {row['accumulation']}, "
        f"recompute {row['recompute']}, {row['checkpoint']} save"
    )
