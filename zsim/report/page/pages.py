"""What each page says, in order: the answer first."""

from collections.abc import Sequence
from pathlib import Path

from zsim.analysis.advice import Advice, advice_on
from zsim.jobfiles.launch.settings import launch_settings
from zsim.planner.search import Search
from zsim.report import comparison, plan, sentences, traffic
from zsim.report.charts.catalogue import Plots, plots_of
from zsim.report.charts.chart import Chart
from zsim.report.charts.comparison import frontier_chart, runs_charts
from zsim.report.charts.curves import curves_charts
from zsim.report.charts.memory import phase_peaks_chart
from zsim.report.comparison import Runs
from zsim.report.page.markup import PageSection, Pick, Picker, fragment, page
from zsim.report.partition import PARTITION_LEGEND
from zsim.report.run import findings, rank_table
from zsim.result.outcome import Outcome
from zsim.scenario.loading import Scenario
from zsim.simulation.run import simulate

_MOST_PLANS = 20
_MOST_SCENARIO_CHARACTERS = 300_000
_READING_A_TIMELINE = (
    "A transfer is exposed while compute stands still for it. "
    "The critical path is the chain of work that ends last. Point at a span, or tap it, for "
    "its size and sender."
)


def run_page(outcome: Outcome, advice: Advice, plots: Plots, folder: Path) -> str:
    """Return the report.html of one run, whose paths hold in `folder`."""
    answer = outcome.verdict.word, sentences.verdict_sentence(outcome)
    sections = _run_sections(outcome, advice, plots, folder)
    return page(sentences.short_job(outcome), *answer, sections)


def runs_page(runs: Runs, owners: Sequence[Chart], folder: Path) -> str:
    """Return a comparison's report.html: all runs, their `owners`, and the best one in full."""
    rows, best = [row for _, row in runs], comparison.recommended_run(runs)
    named = zip(comparison.run_names(rows), rows, strict=True)
    failures = [(name, row["error"]) for name, row in named if row["error"]]
    sections = [
        PageSection(
            "All runs",
            lines=[*comparison.runs_findings(runs), *failures],
            charts=runs_charts(comparison.ranked_runs(runs)),
            tables=[(comparison.runs_legend(rows), comparison.runs_table(rows))],
        )
    ]
    sections.append(PageSection("Curves", charts=curves_charts(rows), side_by_side=True))
    caption = "Who updates for how long, and whose transfers end the step, on one time scale."
    if len(owners) < len(comparison.ranked_runs(runs)):
        caption += f" These are the best {len(owners)} runs."
    sections.append(PageSection("Owners side by side", caption, charts=owners, side_by_side=True))
    sections += _in_full(simulate(best.point.scenario), best.name, folder)
    return page(
        f"a comparison of {comparison.runs_subject(rows)}", *comparison.runs_answer(runs), sections
    )


def plan_page(search: Search, folder: Path, pick: int = 1) -> str:
    """Return a search's report.html: the plans, their launch files, and the winner in full."""
    sections = [PageSection(lines=plan.plan_findings(search))]
    if search.fitting:
        numbers = sorted({*plan.listed_plans(search, _MOST_PLANS), pick})
        caption = "Choose a plan, and its launch settings follow below. Save them beside this page."
        if price := plan.price_sentence(search):
            caption += f" Costs are at {price}."
        picks = [_pick(search, number, folder) for number in numbers]
        sections.append(
            PageSection(
                "Plans",
                picker=Picker(
                    caption, plan.numbered_table(search, numbers), picks, numbers.index(pick)
                ),
            )
        )
    sections.append(PageSection("Time and memory", charts=[frontier_chart(search)]))
    name = "the winner" if search.fitting else "the nearest miss"
    return page(
        plan.plan_subject(search),
        *plan.plan_answer(search),
        sections + _in_full(search.featured, name, folder),
    )


def _pick(search: Search, number: int, folder: Path) -> Pick:
    launch = launch_settings(scenario := search.pick(number))
    is_new = any(text in launch.text for text in launch.files.values())
    changes = {} if is_new or not launch.files else {"the changed lines": launch.text}
    texts = changes | launch.files | {"plan.yaml": _scenario_text(scenario, folder)}
    name = plan.plan_name(search.fitting[number - 1][1])
    return Pick(f"Plan {number}, for {launch.tool}: {name}", launch.notes, texts)


def _scenario_text(scenario: Scenario, folder: Path) -> str:
    text = scenario.text(folder)
    if len(text) > _MOST_SCENARIO_CHARACTERS:
        return text[:_MOST_SCENARIO_CHARACTERS] + "\n# Cut off here: too long for this page."
    return text


def run_fragment(outcome: Outcome) -> str:
    """Return a run's verdict and findings as HTML for a notebook."""
    lines = _lines(outcome, Advice([], None))
    return fragment(outcome.verdict.word, sentences.verdict_sentence(outcome), lines)


def _lines(outcome: Outcome, advice: Advice) -> list[tuple[str, str]]:
    return [*findings(outcome, advice), *(("Warning", w) for w in outcome.warnings)]


def _in_full(outcome: Outcome, name: str, folder: Path) -> list[PageSection]:
    return _run_sections(outcome, advice_on(outcome), plots_of(outcome), folder, f"In full: {name}")


def _run_sections(
    outcome: Outcome, advice: Advice, plots: Plots, folder: Path, heading: str = ""
) -> list[PageSection]:
    remarks = outcome.job.remarks
    largest = "The largest transfers of a step; the share is of their exposed time"
    totals = "The mean rank's traffic in a step, by operation and link"
    transfers = (
        (largest, traffic.largest_table(outcome.typical)),
        (totals, traffic.traffic_table(outcome.typical)),
    )
    memory = plots["memory"] + plots["host-memory"] + plots["peaks"]
    assumed = [*(("Note", note) for note in remarks.notes), *remarks.assumptions.items()]
    return [
        PageSection(heading, lines=_lines(outcome, advice)),
        PageSection("Samples", charts=plots["lengths"] + plots["epoch"]),
        PageSection(
            "Timeline",
            _READING_A_TIMELINE,
            charts=plots.get("pipeline", []) + plots["timeline"] + plots.get("mini-batch", []),
            tables=transfers,
        ),
        PageSection("Owners", charts=plots["owners"]),
        PageSection("Operators", charts=plots["operators"], side_by_side=True),
        PageSection(
            "Memory",
            charts=[*memory, phase_peaks_chart(outcome)],
            tables=[("Ranks", rank_table(outcome))],
        ),
        PageSection(
            "Balance",
            charts=plots["balance"],
            tables=[(PARTITION_LEGEND, plots["balance"][0].table)],
        ),
        PageSection(
            "Assumptions", "What the scenario left out, and zsim filled in.", lines=assumed
        ),
        PageSection(
            "Scenario",
            "Save it in this page's folder, and give it to zsim run.",
            code=_scenario_text(outcome.scenario, folder),
        ),
    ]
