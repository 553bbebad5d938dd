"""What each page says, in order: the answer first."""

from collections.abc import Sequence

from zsim.analysis.advice import Advice, advice_on
from zsim.analysis.sweep import Point
from zsim.jobfiles.launch.settings import launch_settings
from zsim.planner.search import Search
from zsim.report import sentences, traffic
from zsim.report.balance import PARTITION_LEGEND
from zsim.report.charts.catalogue import Plots, plots_of
from zsim.report.charts.chart import Chart, Table
from zsim.report.charts.frontier import frontier_chart
from zsim.report.charts.memory import peaks_chart
from zsim.report.charts.runs import runs_charts
from zsim.report.page.markup import Part, Pick, Picker, fragment, page
from zsim.report.plan import (
    listed,
    numbered_table,
    plan_answer,
    plan_findings,
    plan_name,
    plan_subject,
    price_sentence,
)
from zsim.report.runs import featured, ranked, run_names, runs_answer, runs_findings, runs_table
from zsim.result.outcome import Outcome
from zsim.result.summary import Row
from zsim.simulation.run import simulate

_MOST_PLANS = 20
_MOST_SCENARIO_CHARACTERS = 300_000
_READING_A_TIMELINE = (
    "A transfer is exposed while compute stands still for it. "
    "The critical path is the chain of work that ends last. Point at a span, or tap it, for "
    "its size and sender."
)


def run_page(outcome: Outcome, advice: Advice, plots: Plots) -> str:
    answer = outcome.verdict.word, sentences.verdict_sentence(outcome)
    return page(sentences.short_job(outcome), *answer, _run_parts(outcome, advice, plots))


def runs_page(runs: Sequence[tuple[Point, Row]], owners: Sequence[Chart]) -> str:
    """All runs, their `owners` side by side, and then the one that the answer names in full."""
    rows, best = [row for _, row in runs], featured(runs)
    named = zip(run_names(rows), rows, strict=True)
    failures = [(name, row["error"]) for name, row in named if row["error"]]
    caption = "Imbalance is the elements that the busiest rank owns, over the mean."
    parts = [
        Part(
            "All runs",
            lines=[*runs_findings(runs), *failures],
            charts=runs_charts(ranked(runs)),
            tables=[(caption, runs_table(rows))],
        )
    ]
    caption = "Who updates for how long, and whose transfers end the step, on one time scale."
    if len(owners) < len(ranked(runs)):
        caption += f" These are the best {len(owners)} runs."
    parts.append(Part("Owners side by side", caption, charts=owners, side_by_side=True))
    parts += _in_full(simulate(best.point.scenario), best.name)
    return page("a comparison", *runs_answer(runs), parts)


def plan_page(found: Search) -> str:
    parts = [Part(lines=plan_findings(found))]
    if found.fitting:
        numbers = listed(found, _MOST_PLANS)
        caption = "Choose a plan, and its launch settings follow below."
        if price := price_sentence(found):
            caption += f" Costs are at {price}."
        picks = [_pick(found, number) for number in numbers]
        parts.append(Part("Plans", picker=Picker(caption, numbered_table(found, numbers), picks)))
    parts.append(Part("Time and memory", charts=[frontier_chart(found)]))
    name = "the winner" if found.fitting else "the nearest miss"
    return page(plan_subject(found), *plan_answer(found), parts + _in_full(found.featured, name))


def _pick(found: Search, number: int) -> Pick:
    launch = launch_settings(scenario := found.pick(number))
    is_new = any(text in launch.text for text in launch.files.values())
    changes = {} if is_new or not launch.files else {"the changed lines": launch.text}
    texts = changes | launch.files | {"plan.yaml": scenario.text()[:_MOST_SCENARIO_CHARACTERS]}
    name = plan_name(found.fitting[number - 1][1])
    return Pick(f"Plan {number}, for {launch.tool}: {name}", launch.notes, texts)


def run_fragment(outcome: Outcome) -> str:
    lines = _lines(outcome, Advice([], None))
    return fragment(outcome.verdict.word, sentences.verdict_sentence(outcome), lines)


def _lines(outcome: Outcome, advice: Advice) -> list[tuple[str, str]]:
    return [*sentences.findings(outcome, advice), *(("Warning", w) for w in outcome.warnings)]


def _in_full(outcome: Outcome, name: str) -> list[Part]:
    return _run_parts(outcome, advice_on(outcome), plots_of(outcome), f"In full: {name}")


def _run_parts(outcome: Outcome, advice: Advice, plots: Plots, heading: str = "") -> list[Part]:
    remarks, verdict = outcome.job.remarks, outcome.verdict
    transfers = [
        (
            "The largest transfers of a step; the share is of their exposed time",
            traffic.largest_table(outcome),
        ),
        (
            "The mean rank's traffic in a step, by operation and link",
            traffic.traffic_table(outcome),
        ),
    ]
    memory = plots["memory"] + (plots["host-memory"] if verdict.host.point.bytes else [])
    assumed = [*(("Note", note) for note in remarks.notes), *remarks.assumptions.items()]
    scenario = outcome.scenario.text()
    if len(scenario) > _MOST_SCENARIO_CHARACTERS:
        scenario = (
            f"{scenario[:_MOST_SCENARIO_CHARACTERS]}\n# Cut off here: too long for this page."
        )
    return [
        Part(heading, lines=_lines(outcome, advice)),
        Part(
            "Timeline",
            _READING_A_TIMELINE,
            charts=plots.get("pipeline", []) + plots["timeline"],
            tables=[(caption, table) for caption, table in transfers if table.rows],
        ),
        Part("Owners", charts=plots["owners"]),
        Part("Operators", charts=plots["operators"], side_by_side=True),
        Part(
            "Memory",
            charts=[*memory, peaks_chart(outcome)],
            tables=[("Ranks", Table(sentences.RANK_HEADERS, sentences.rank_rows(outcome)))],
        ),
        Part(
            "Balance",
            charts=plots["balance"],
            tables=[(PARTITION_LEGEND, plots["balance"][0].table)],
        ),
        Part("Assumptions", "What the scenario left out, and zsim filled in.", lines=assumed),
        Part(
            "Scenario",
            "Save it beside any files that it names, and give it to zsim run.",
            code=scenario,
        ),
    ]
