"""The screen that `zsim compare` prints, whose lines the page shows too."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from rich.console import Group
from rich.table import Table

from zsim.analysis.comparison import (
    NET_SPEED,
    are_tied,
    speed_of,
    standing,
    winner_of,
)
from zsim.analysis.comparison import Runs as Runs
from zsim.analysis.sweep import Point
from zsim.io.errors import counted
from zsim.io.units import format_bytes, format_seconds
from zsim.report import reasons
from zsim.report.console import TextTable, labelled, table, verdict_line
from zsim.report.glance import Rows, glance
from zsim.report.run_labels import condition_keys, groups_of, label_keys, short_key
from zsim.report.run_labels import run_names as run_names
from zsim.report.sentences import (
    MOST_NAMES,
    amount,
    gap_lines,
    listed,
    listed_keys,
    range_text,
    value_text,
    with_range,
)
from zsim.result.summary import Row

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "step": ("step_time", format_seconds),
    "epoch": ("epoch_seconds", format_seconds),
    "tokens/s": ("tokens_per_second", "{:,.0f}".format),
    "goodput": ("goodput", "{:.2%}".format),
    "net tokens/s": (NET_SPEED, "{:,.0f}".format),
    "days": ("days", amount),
    "GPU-hours": ("gpu_hours", amount),
    "cost": ("cost", amount),
    "imbalance": ("imbalance", "{:.2f}".format),
    "steady peak": ("steady_peak_bytes", format_bytes),
    "save time": ("save_time", format_seconds),
    "save peak": ("checkpoint_peak_bytes", format_bytes),
    "host peak": ("node_host_peak_bytes", format_bytes),
}
_WIDTH = 100
_LEAST_NEEDED = ("GPU-hours", "host peak", "save time", "save peak")
_FATES = {
    "fits": ("fits", "fit"),
    "cannot resume": ("trains but cannot resume", "train but cannot resume"),
    "tight": ("is tight", "are tight"),
    "unknown": ("may or may not fit", "may or may not fit"),
    "resume": ("runs out of memory in the resume", "run out of memory in the resume"),
    "out-of-memory": ("runs out of memory", "run out of memory"),
    "failed": ("failed", "failed"),
}
"""The headline says this of one run, and of several."""
_NET = "after saves, failures and resumes"
_TEXTBOOK = "zsim's textbook schedule, which is not software that you can launch"
_VARY = "To compare, add scenarios or values, such as --vary training.micro_batch=1,2."


class ComparedRun(NamedTuple):
    """This is a run of a comparison that was simulated to its end."""

    name: str
    point: Point
    row: Row

    @property
    def starts(self) -> bool:
        """Return whether memory lets it train, as far as is known."""
        return bool(self.row["verdict"] != "out-of-memory")

    @property
    def resumes(self) -> bool:
        """Return whether it could go on from its checkpoint, as far as is known."""
        return not self.row["cannot_resume"]


def finished_runs(runs: Runs) -> list[ComparedRun]:
    """Return the runs that ended without an error, in their given order."""
    names = run_names([row for _, row in runs])
    return [
        ComparedRun(name, *run)
        for name, run in zip(names, runs, strict=True)
        if not run[1]["error"]
    ]


def ranked_runs(runs: Runs) -> list[ComparedRun]:
    """Return the runs by verdict, then those that can resume, then by speed."""
    return sorted(finished_runs(runs), key=lambda run: standing(run.row))


def recommended_run(runs: Runs) -> ComparedRun:
    """Return the best run that starts, a launchable one if any, or else the nearest miss."""
    _, row = winner_of(runs)
    return next(run for run in finished_runs(runs) if run.row is row)


def runs_subject(rows: Sequence[Row]) -> str:
    """Name the model and the cluster, or those among which the runs vary."""
    models, devices, ranks = (
        list(dict.fromkeys(row[key] for row in rows if not row["error"]))
        for key in ("model_name", "device_name", "ranks")
    )
    count = f"{min(ranks):,}" + f" to {max(ranks):,}" * (len(ranks) > 1)
    kinds = (
        " or ".join(devices) if len(devices) <= MOST_NAMES else f"{len(devices)} kinds of device"
    )
    return f"{listed(models)} on {count} x {kinds}"


def runs_answer(runs: Runs) -> tuple[str, str]:
    """Return a verdict, and sentences that recommend only what fits, and say why it leads."""
    best, done, rows = recommended_run(runs), ranked_runs(runs), [row for _, row in runs]
    row, word, speed = best.row, best.row["verdict"], _speed_text(best)
    if len(runs) == 1:
        return word, f"{best.name} is the only run, of {runs_subject(rows)}: {speed}. {_VARY}"
    if not best.starts:
        return word, f"no run fits. The nearest is {best.name}: {speed}. Of {_tally(rows)}."
    conditions = [] if all(each["verdict"] == "fits" for each in rows) else ["fits"]
    conditions = conditions if row["verdict"] == "fits" else ["may fit"]
    if best.resumes and any(run.starts and not run.resumes for run in done):
        conditions.append("can resume")
    caveat = ""
    if not row["launchable"]:
        who = (
            "All follow"
            if not any(run.row["launchable"] for run in done)
            else f"{best.name} follows"
        )
        caveat = f"{who} {_TEXTBOOK}; sharding.framework chooses a real one."
    elif row is not done[0].row:
        caveat = f"{done[0].name} {_advantage(done[0].row, row)}, but it follows {_TEXTBOOK}."
        conditions.append("can be launched")
    which = "The fastest" if row.get(NET_SPEED) is None else f"{_NET.capitalize()}, the fastest"
    which += f" that {listed(conditions)}" if conditions else ""
    tied = [run.name for run in _tied_runs(runs)]
    rematch, matters = reasons.rematch_sentence(rows, row)
    sentences = [
        f"of {_tally(rows)}.",
        f"{which} is {best.name}: {speed}.",
        f"Whether it fits depends on {listed_keys(keys)}."
        if (keys := row["deciding_gaps"])
        else "",
        f"That ties with {listed(tied)}, within what zsim can tell apart." if tied else "",
        rematch if matters else "",
        reasons.overload_sentence(rows),
        caveat,
    ]
    return word, " ".join(filter(None, sentences))


def _tally(rows: Sequence[Row]) -> str:
    """Count the runs by what becomes of them, each run once."""

    def fate(row: Row) -> str:
        if row["verdict"] == "out-of-memory":
            only_then = (row["cannot_resume"] or "").startswith("the resume")
            return "resume" if only_then and row["worst_phase"] == "resume" else "out-of-memory"
        if row["error"]:
            return "failed"
        return "cannot resume" if row["cannot_resume"] else str(row["verdict"])

    counts = Counter(map(fate, rows))
    everyone = "both" if len(rows) == 2 else "all"
    parts = [
        f"{everyone if len(counts) == 1 else format(counts[name], ',')} {words[counts[name] > 1]}"
        for name, words in _FATES.items()
        if counts[name]
    ]
    return f"{counted(len(rows), 'run')} of {runs_subject(rows)}, {listed(parts, len(parts))}"


def _speed_text(run: ComparedRun) -> str:
    row = run.row
    if not run.starts:
        short = f"{format_bytes(-row['room_bytes'])} short on the {row['worst_space']}"
        return f"{short}, in {row['worst_phase']}"
    step = (
        f"{format_seconds(row['step_time'])} a step (likely {range_text(*row['step_time_range'])})"
    )
    speed = f"{speed_of(row):,.0f} tokens/s"
    if not run.resumes:
        return f"{speed}, {step}, but its checkpoint cannot resume: {row['cannot_resume']}"
    if "goodput" in row:
        return f"{speed}, at a goodput of {row['goodput']:.2%} and {step}"
    return f"{speed}, {step}"


def _advantage(row: Row, best: Row) -> str:
    """Say why a run is ranked ahead of the one that is recommended."""
    if row["verdict"] == best["verdict"] and best["cannot_resume"] and not row["cannot_resume"]:
        return "can resume"
    if row["verdict"] == best["verdict"]:
        return "is faster" if speed_of(row) > speed_of(best) else "is as fast"
    room = "fits" if row["verdict"] == "fits" else "is known to fit, though tightly,"
    return f"{room} at {speed_of(row):,.0f} tokens/s"


def _tied_runs(runs: Runs) -> list[ComparedRun]:
    """Return the runs that start and that zsim cannot tell from the recommended one."""
    best = recommended_run(runs)
    return [
        run
        for run in ranked_runs(runs)
        if run.row is not best.row
        and run.starts
        and (run.row["verdict"], run.resumes) == (best.row["verdict"], best.resumes)
        and are_tied(run.row, best.row)
    ]


def answer_figures(runs: Runs) -> dict[str, Any]:
    """Return the answer as data, in which `best` and `ties` are indices into the runs."""
    places = {id(row): place for place, (_, row) in enumerate(runs)}
    best = recommended_run(runs).row
    return {
        "best": places[id(best)],
        "ties": [places[id(run.row)] for run in _tied_runs(runs)],
        "ranked_by": NET_SPEED if NET_SPEED in best else "tokens_per_second",
        "answer": ": ".join(runs_answer(runs)),
        "findings": {label.lower(): text for label, text in runs_findings(runs)},
    }


def runs_figures(runs: Runs) -> dict[str, Any]:
    """Return the public JSON: the runs' rows, and the answer."""
    return {"runs": [row for _, row in runs], **answer_figures(runs)}


def ranges_sentence(named: Iterable[tuple[str, Row]]) -> str:
    """Return the runs' 80% intervals, with one line for all that share a reason."""
    names: defaultdict[str, list[str]] = defaultdict(list)
    for name, row in named:
        # Rounded, or the division's last digit could part equal factors.
        low, high = (round(end / row["step_time"], 6) - 1 for end in row["step_time_range"])
        band = f"{low:+.0%} to {high:+.0%} of a step, 80% interval"
        names[f"{band} ({row['step_time_range_reason']})"].append(name)
    if len(names) == 1:
        return next(iter(names))
    return "\n".join(f"{band}: {_first_names(group)}" for band, group in names.items())


def runs_findings(runs: Runs) -> list[tuple[str, str]]:
    """Return labelled lines on why the runs differ, what whole runs take, and the ranges."""
    done, rows = ranked_runs(runs), [row for _, row in runs]
    faults = [
        f"{run.name} cannot resume: {run.row['cannot_resume']}" for run in done if not run.resumes
    ]
    rematch, matters = reasons.rematch_sentence(rows, recommended_run(runs).row)
    lines = [
        *_gap_lines(done),
        ("Groups", reasons.groups_sentence(rows)),
        ("Balance", reasons.balance_lines(rows)),
        ("Assumed", reasons.assumed_lines(rows)),
        ("Tried", "" if matters else rematch),
        ("Resume", "\n".join(faults)),
        ("Run", _whole_runs([run for run in done if run.starts and "goodput" in run.row])),
        ("Range", ranges_sentence((run.name, run.row) for run in done)),
    ]
    return [(label, text) for label, text in lines if text]


def _gap_lines(done: Sequence[ComparedRun]) -> list[tuple[str, str]]:
    """Return a line for each gap, which names the runs that have it unless all do."""
    gaps: dict[tuple[str, str], dict[str, Any]] = {}
    holders: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for run in done:
        for gap in run.row["gaps"]:
            gaps[gap["key"], gap["reason"]] = gap
            holders[gap["key"], gap["reason"]].append(run.name)
    named = [
        gap | {"reason": f"in {_first_names(holders[key])}, {gap['reason']}"}
        if len(holders[key]) < len(done)
        else gap
        for key, gap in gaps.items()
    ]
    return gap_lines(named, [key for run in done for key in run.row["deciding_gaps"]])


def _whole_runs(ranked: Sequence[ComparedRun]) -> str:
    """Return the days and cost of the best runs with their ranges, or the key that gives them."""
    lines = []
    for name, _, row in [run for run in ranked if "days" in run.row][:MOST_NAMES]:
        parts = [
            with_range(row["days"], row["days_range"], " days"),
            f"a cost of {with_range(row['cost'], row['cost_range'])}"
            if "cost" in row
            else with_range(row["gpu_hours"], row["gpu_hours_range"], " GPU-hours"),
        ]
        lines.append(f"{name}: {' and '.join(parts)}")
    if ranked and not lines and not ranked[0].point.scenario.settings.training.tokens:
        return "set training.tokens for each run's days, and cluster.price for its cost"
    return "\n".join(lines)


def _first_names(names: Sequence[str]) -> str:
    rest = len(names) - MOST_NAMES
    return "; ".join(names[:MOST_NAMES]) + (f" and {rest:,} more" if rest > 0 else "")


def runs_screen(runs: Runs, details: bool) -> Group:
    """Return the recommendation, and all runs and findings, or as many as a glance takes."""
    rows, answer = [row for _, row in runs], verdict_line(*runs_answer(runs))
    ranked = [recommended_run(runs).row, *(run.row for run in ranked_runs(runs)), *rows]
    places = {key: place for place, key in enumerate(dict.fromkeys(map(id, ranked)))}

    def best(count: int) -> Table:
        shown = runs_table(rows, [row for row in rows if places[id(row)] < count])
        grid = table(*_narrowed(shown), text_columns=len(label_keys(rows)) + 1)
        grid.caption = f"and {len(rows) - count:,} more" if count < len(rows) else None
        return grid

    if details:
        return Group(answer, "", best(len(rows)), "", labelled(runs_findings(runs)))
    return glance(
        answer,
        runs_findings(runs),
        needed=("Gap",),
        wanted=("Resume", "Assumed", "Balance", "Run", "Groups", "Tried", "Range"),
        next_step="add --details, or --out DIR for the plots and the page",
        rows=Rows(len(rows), best),
    )


def _narrowed(full: TextTable) -> TextTable:
    """Return the table without its least needed figures, as far as a line would break."""
    columns = list(zip(full.headers, *full.rows, strict=True))
    for header in _LEAST_NEEDED:
        if sum(max(map(len, column)) + 2 for column in columns) - 2 > _WIDTH:
            columns = [column for column in columns if column[0] != header]
    headers, *rows = zip(*columns, strict=True)
    return TextTable(headers, rows)


def verdict_text(row: Row) -> str:
    """Return a run's verdict, with where and when it runs out of memory if it does."""
    if row["verdict"] != "out-of-memory":
        return str(row["verdict"])
    return f"out-of-memory on the {row['worst_space']}, in {row['worst_phase']}"


def runs_legend(rows: Sequence[Row]) -> str:
    """Explain those of the table's columns whose names do not."""
    meanings = {
        "imbalance": "Imbalance is the elements that the busiest rank owns, over the mean.",
        "net tokens/s": f"Net tokens/s are those left {_NET}, and goodput is their share.",
    }
    return " ".join(meanings[header] for header in _headers(rows) if header in meanings)


def runs_table(rows: Sequence[Row], shown: Sequence[Row] | None = None) -> TextTable:
    """Return the labels and main figures of all or some runs, grouped by model and cluster."""
    keys, headers, kept = label_keys(rows), _headers(rows), {*map(id, shown or rows)}
    conditions = condition_keys(keys)
    choices = [key for key in keys if key not in conditions]
    cells = [
        [
            *("" if place else value_text(row[key]) for key in conditions),
            *(value_text(row[key]) for key in choices),
            row["verdict"] or "failed",
            *(_cell(row, header) for header in headers),
        ]
        for group in groups_of(rows)
        for place, row in enumerate(each for each in group if id(each) in kept)
    ]
    labels = [short_key(key, keys) for key in conditions + choices]
    return TextTable([*labels, "verdict", *headers], cells)


def _headers(rows: Sequence[Row]) -> list[str]:
    """Return the figures to show. Whole runs need the room of those in which no run differs."""
    done = [row for row in rows if not row["error"]]
    cells = {header: {_cell(row, header) for row in done} for header in _COLUMNS}
    hidden = {header for header in _COLUMNS if cells[header] == {""}}
    if "net tokens/s" not in hidden:
        spare = ("imbalance", "steady peak", "save peak", "host peak")
        hidden |= {"tokens/s", *(header for header in spare if len(cells[header]) == 1)}
    if "cost" not in hidden:
        hidden.add("GPU-hours")
    return [header for header in _COLUMNS if header not in hidden]


def _cell(row: Row, header: str) -> str:
    key, text = _COLUMNS[header]
    return "" if row.get(key) is None else text(row[key])
