"""What each page says, in order: the answer first."""

import base64
import gzip
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader
from plotly.offline import get_plotlyjs

from zsim.report import sentences
from zsim.report.page import charts
from zsim.report.plan import plan_answer, plan_findings, plans_table
from zsim.report.runs import run_names, runs_table
from zsim.result.outcome import Outcome
from zsim.result.summary import Row
from zsim.simulation import simulate
from zsim.study.advice import Advice, advice_on
from zsim.study.partitions import Candidate, candidates
from zsim.study.planning.search import Search
from zsim.study.sweep import Point
from zsim.units import format_seconds

_TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_MOST_PLANS = 20
_MOST_SCENARIO_CHARACTERS = 300_000


@dataclass(frozen=True)
class Part:
    heading: str = ""
    caption: str = ""
    lines: Sequence[tuple[str, str]] = ()
    chart: charts.Chart | None = None
    table: tuple[Sequence[str], Sequence[Sequence[str]]] | None = None
    code: str = ""


def run_page(outcome: Outcome, advice: Advice, shown: Sequence[Candidate]) -> str:
    answer = outcome.verdict.word, sentences.verdict_sentence(outcome)
    return _page(sentences.short_job(outcome), answer, _run_parts(outcome, advice, shown))


def runs_page(runs: Sequence[tuple[Point, Row]]) -> str:
    """All runs, then the best one in full."""
    rows = [row for _, row in runs]
    named = list(zip(run_names(rows), runs, strict=True))
    order = ("fits", "tight", "unknown", "out-of-memory")
    name, (point, best) = min(
        (each for each in named if not each[1][1]["error"]),
        key=lambda each: (order.index(each[1][1]["verdict"]), -each[1][1]["tokens_per_second"]),
    )
    fitting = sum(row["verdict"] == "fits" for row in rows)
    answer = (
        f"{fitting} of {len(rows)} runs fit. The best is {name}: "
        f"{format_seconds(best['step_time'])} a step, {best['tokens_per_second']:,.0f} tokens/s."
    )
    failures = [(each, row["error"]) for each, (_, row) in named if row["error"]]
    first = Part("All runs", lines=failures, chart=charts.runs_chart(rows), table=runs_table(rows))
    parts = [first, *_in_full(simulate(point.scenario), name)]
    return _page(f"{len(rows)} runs", (best["verdict"], answer), parts)


def plan_page(found: Search) -> str:
    listed = plans_table([row for _, row in found.fitting[:_MOST_PLANS]]) if found.fitting else None
    parts = [
        Part(lines=plan_findings(found)),
        Part("Plans", chart=charts.frontier_chart(found), table=listed),
    ]
    name = "the fastest plan" if found.fitting else "the nearest miss"
    return _page("plan", plan_answer(found), parts + _in_full(found.featured, name))


def run_fragment(outcome: Outcome) -> str:
    """For a notebook: no script, and no style that could reach the rest of the page."""
    lines = [
        *sentences.findings(outcome, Advice([], None)),
        *(("Warning", w) for w in outcome.warnings),
    ]
    return _TEMPLATES.get_template("fragment.html").render(
        word=outcome.verdict.word, sentence=sentences.verdict_sentence(outcome), lines=lines
    )


def _in_full(outcome: Outcome, name: str) -> list[Part]:
    return _run_parts(outcome, advice_on(outcome), candidates(outcome.layout), f"In full: {name}")


def _run_parts(
    outcome: Outcome, advice: Advice, shown: Sequence[Candidate], heading: str = ""
) -> list[Part]:
    remarks, verdict = outcome.job.remarks, outcome.verdict
    lines = [*sentences.findings(outcome, advice), *(("Warning", w) for w in outcome.warnings)]
    scales = "Each part of the run has its own time scale."
    memory = [
        Part(
            name,
            f"{sentences.capitalized(sentences.peak_sentence(fit))}. {scales}",
            chart=charts.memory_chart(outcome, fit),
        )
        for name, fit in (("Device memory", verdict.device), ("Host memory", verdict.host))
        if fit.point.bytes
    ]
    assumed = [*(("Note", note) for note in remarks.notes), *remarks.assumptions.items()]
    scenario = outcome.scenario.text()
    if len(scenario) > _MOST_SCENARIO_CHARACTERS:
        scenario = (
            f"{scenario[:_MOST_SCENARIO_CHARACTERS]}\n# Cut off here: too long for this page."
        )
    return [
        Part(heading, lines=lines),
        Part(
            "Timeline",
            "The steady step. Drag to zoom, double-click to reset, hover for a span.",
            chart=charts.timeline_chart(outcome),
        ),
        *memory,
        Part(
            "Memory by rank and phase",
            chart=charts.phase_chart(outcome),
            table=(sentences.RANK_HEADERS, sentences.rank_rows(outcome)),
        ),
        Part(
            "Balance",
            sentences.PARTITION_LEGEND,
            chart=charts.balance_chart(shown),
            table=sentences.partition_table(shown),
        ),
        Part("Assumptions", "What the scenario left out, and zsim filled in.", lines=assumed),
        Part(
            "Scenario",
            "Save it beside any files that it names, and give it to zsim run.",
            code=scenario,
        ),
    ]


def _page(title: str, answer: tuple[str, str], parts: list[Part]) -> str:
    figures: list[Any] = [part.chart for part in parts if part.chart]
    return _TEMPLATES.get_template("report.html").render(
        title=title,
        word=answer[0],
        sentence=answer[1],
        parts=parts,
        library=_library(),
        figures=_packed(json.dumps(figures)),
    )


@cache
def _library() -> str:
    return _packed(get_plotlyjs())


def _packed(text: str) -> str:
    """Plotly alone is nearly 5 MB unpacked."""
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
