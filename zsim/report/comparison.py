"""The screen that `zsim compare` prints, whose lines the page shows too."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rich.console import Group

from zsim.analysis.sweep import Point
from zsim.frameworks.registry import framework_of
from zsim.io.errors import counted
from zsim.io.units import format_bytes, format_seconds
from zsim.report.console import TextTable, labelled, table, verdict_line
from zsim.report.sentences import range_text, value_text, with_range
from zsim.result.interval import is_tie
from zsim.result.summary import Row

Runs = Sequence[tuple[Point, Row]]
"""Each point of a comparison comes with its row of figures, or with its error."""
_FIGURES = (
    "verdict",
    "step",
    "tokens/s",
    "imbalance",
    "steady peak",
    "save time",
    "save peak",
    "host peak",
)
_VERDICTS = ("fits", "tight", "unknown", "out-of-memory")
_MOST_NAMES = 3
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

    @property
    def is_launchable(self) -> bool:
        """Return whether its framework is real software, and not the textbook schedule."""
        return framework_of(self.point.scenario.settings).launchable


def finished_runs(runs: Runs) -> list[ComparedRun]:
    """Return the runs that ended without an error, in their given order."""
    names = run_names([row for _, row in runs])
    return [
        ComparedRun(name, *run)
        for name, run in zip(names, runs, strict=True)
        if not run[1]["error"]
    ]


def ranked_runs(runs: Runs) -> list[ComparedRun]:
    """Return the runs by verdict, then those that can resume, then by speed, then by days."""

    def standing(run: ComparedRun) -> tuple[int, bool, float, float]:
        row, verdict = run.row, _VERDICTS.index(run.row["verdict"])
        return verdict, not run.resumes, -row["tokens_per_second"], row.get("days", math.inf)

    return sorted(finished_runs(runs), key=standing)


def recommended_run(runs: Runs) -> ComparedRun:
    """Return the best run that starts, a launchable one if any, or else the nearest miss."""
    starting = [run for run in ranked_runs(runs) if run.starts]
    if not starting:
        return max(finished_runs(runs), key=lambda run: run.row["room_bytes"])
    return next((run for run in starting if run.is_launchable), starting[0])


def runs_answer(runs: Runs) -> tuple[str, str]:
    """Return a verdict, and a sentence that recommends only what fits and can be launched."""
    best, done = recommended_run(runs), ranked_runs(runs)
    row, verdicts = best.row, [run.row["verdict"] for run in done]
    speed = f"{row['tokens_per_second']:,.0f} tokens/s, {format_seconds(row['step_time'])} a step"
    speed = f"{speed} (likely {range_text(*row['step_time_range'])})"
    if not best.starts:
        short = f"{format_bytes(-row['room_bytes'])} short on the {row['worst_space']}"
        speed = f"{short}, in {row['worst_phase']}"
    elif not best.resumes:
        speed = f"{speed}, but its checkpoint cannot resume: {row['cannot_resume']}"
    if len(runs) == 1:
        return row["verdict"], f"{best.name} is the only run: {speed}. {_VARY}"
    if not best.starts:
        return row["verdict"], f"no run fits. The nearest is {best.name}: {speed}."
    counts = [f"{verdicts.count('fits')} of {counted(len(runs), 'run')} fit"]
    counts += [f"{verdicts.count(word)} {word}" for word in _VERDICTS[1:] if word in verdicts]
    which = "The fastest that fits" if row["verdict"] == "fits" else "The fastest that may fit"
    if best.resumes and any(run.starts and not run.resumes for run in done):
        which = f"{which} and can resume"
    generic = "generic is the textbook schedule, not software that you can launch"
    if not best.is_launchable:
        ending = f" But {generic}."
    elif best.name != done[0].name:
        ending = f" {done[0].name} {_advantage(done[0].row, row)}, but {generic}."
        which = f"{which} and can be launched"
    else:
        ending = ""
    if tied := [run.name for run in _tied_runs(runs)]:
        ending += f" It ties with {_first_names(tied)}: zsim cannot tell them apart."
    return row["verdict"], f"{', '.join(counts)}. {which} is {best.name}: {speed}.{ending}"


def _advantage(row: Row, best: Row) -> str:
    """Say why a run is ranked ahead of the one that is recommended."""
    if row["verdict"] == best["verdict"] and best["cannot_resume"] and not row["cannot_resume"]:
        return "can resume"
    if row["verdict"] == best["verdict"]:
        return "is faster" if row["tokens_per_second"] > best["tokens_per_second"] else "is as fast"
    room = "fits" if row["verdict"] == "fits" else "is known to fit, though tightly,"
    return f"{room} at {row['tokens_per_second']:,.0f} tokens/s"


def _tied_runs(runs: Runs) -> list[ComparedRun]:
    """Return the runs that start and that zsim cannot tell from the recommended one."""
    best = recommended_run(runs)
    return [
        run
        for run in ranked_runs(runs)
        if run.row is not best.row
        and run.starts
        and (run.row["verdict"], run.resumes) == (best.row["verdict"], best.resumes)
        and is_tie(run.row["tokens_per_second"], best.row["tokens_per_second"])
    ]


def runs_figures(runs: Runs) -> dict[str, Any]:
    """Return the public JSON, in which `best` and `ties` are indices into `runs`."""
    places = {id(row): place for place, (_, row) in enumerate(runs)}
    return {
        "runs": [row for _, row in runs],
        "best": places[id(recommended_run(runs).row)],
        "ties": [places[id(run.row)] for run in _tied_runs(runs)],
    }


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
    """Return labelled lines: which runs cannot resume, the whole runs' days, and the ranges."""
    done = ranked_runs(runs)
    faults = [
        f"{run.name} cannot resume: {run.row['cannot_resume']}" for run in done if not run.resumes
    ]
    days = [
        f"{name}: {with_range(row['days'], row['days_range'], ' days')}, "
        f"at a goodput of {row['goodput']:.2%}"
        for name, _, row in (run for run in done if run.starts and "days" in run.row)
    ]
    ranges = ranges_sentence((run.name, run.row) for run in done)
    lines = [("Resume", "\n".join(faults)), ("Run", "\n".join(days)), ("Range", ranges)]
    return [(label, text) for label, text in lines if text]


def _first_names(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return "; ".join(names[:_MOST_NAMES]) + (f" and {rest:,} more" if rest > 0 else "")


def runs_screen(runs: Runs) -> Group:
    """Return the recommendation, the table of runs and the findings."""
    rows = [row for _, row in runs]
    listed = table(*runs_table(rows), text_columns=len(_label_keys(rows)) + 1)
    return Group(verdict_line(*runs_answer(runs)), "", listed, "", labelled(runs_findings(runs)))


def verdict_text(row: Row) -> str:
    """Return a run's verdict, with where and when it runs out of memory if it does."""
    if row["verdict"] != "out-of-memory":
        return str(row["verdict"])
    return f"out-of-memory on the {row['worst_space']}, in {row['worst_phase']}"


def _label_keys(rows: Sequence[Row]) -> list[str]:
    """Return the keys that tell the runs apart. They come before `step_time` in a row."""
    keys = list(rows[0])[: list(rows[0]).index("step_time")]
    return [key for key in keys if len({repr(row.get(key)) for row in rows}) > 1] or keys[:1]


def run_names(rows: Sequence[Row]) -> list[str]:
    """Return a name for each run, made of the values that tell it from the others."""
    keys = _label_keys(rows)

    def part(key: str, value: Any) -> str:
        return value if isinstance(value, str) else f"{_last_word(key)} {value_text(value)}"

    return [", ".join(part(key, row[key]) for key in keys) for row in rows]


def runs_table(rows: Sequence[Row]) -> TextTable:
    """Return each run's labels and main figures."""
    keys = _label_keys(rows)
    cells = [[*(value_text(row[key]) for key in keys), *_figures(row)] for row in rows]
    return TextTable([*map(_last_word, keys), *_FIGURES], cells)


def _last_word(key: str) -> str:
    return key.rpartition(".")[2]


def _figures(row: Row) -> list[str]:
    if row["error"]:
        return ["failed", *[""] * (len(_FIGURES) - 1)]
    return [
        row["verdict"],
        format_seconds(row["step_time"]),
        f"{row['tokens_per_second']:,.0f}",
        f"{row['imbalance']:.2f}",
        format_bytes(row["steady_peak_bytes"]),
        format_seconds(row["save_time"]),
        format_bytes(row["checkpoint_peak_bytes"]),
        format_bytes(row["node_host_peak_bytes"]),
    ]
