"""The screens that `zsim run` prints, whose lines the page shows too."""

from collections.abc import Sequence

import numpy as np
from rich.console import Group

from zsim.analysis.advice import Advice, Limit
from zsim.io.errors import rank_list
from zsim.io.units import GIB, format_bytes, format_seconds
from zsim.report import sentences
from zsim.report.console import TextTable, labelled, table, verdict_line
from zsim.report.epoch import epoch_sentence, gains_sentence, samples_sentence
from zsim.report.fixes import fix_lines
from zsim.report.glance import glance
from zsim.report.partition import balance_sentence
from zsim.report.rl import engine_sentence, phases_sentence
from zsim.report.traffic import largest_sentence, waiting_sentence
from zsim.result.outcome import Outcome
from zsim.result.timeline import alike_ranks

_RANK_COLUMNS = {
    "owned elements": "owned_elements",
    "between steps": "resting_bytes",
    "steady peak": "steady_peak_bytes",
    "save peak": "checkpoint_peak_bytes",
    "save, host": "checkpoint_host_peak_bytes",
}
_MOST_RANK_ROWS = 6
_LARGEST_HOLDINGS = 4

_IN_FINDINGS = ("sharding.stage", "checkpoint.mode")
"""The lines on the job and the save already say what these are."""


def run_glance(outcome: Outcome, advice: Advice, arguments: str) -> Group:
    """Return the short screen. `arguments` name the job in the command to try next."""
    verdict, likely = outcome.verdict, sentences.range_text(*outcome.step_time_range[:2])
    step = (
        f"{format_seconds(outcome.step_time)} (likely {likely}), "
        f"{outcome.tokens_per_second:,.0f} tokens/s, {outcome.flops_utilization:.1%} MFU"
    )
    lines = [
        ("Peak", sentences.holdings_text(verdict.worst.point, _LARGEST_HOLDINGS)),
        ("Step", step),
        ("Phases", phases_sentence(outcome)),
        ("Epoch", epoch_sentence(outcome)),
        ("Batching", gains_sentence(outcome, advice.batching)),
        ("Run", sentences.whole_run_sentence(outcome)),
        *sentences.gap_lines_of(outcome),
        *fix_lines(outcome, advice.fix),
        ("Job", sentences.short_job(outcome)),
    ]
    return glance(
        verdict_line(verdict.word, sentences.verdict_sentence(outcome)),
        lines,
        needed=("Step", "Fix", "Gap", "Peak"),
        wanted=("Or", "Phases", "Epoch", "Run", "Job", "Batching"),
        next_step=f"add --details, or try: {_next_command(outcome, arguments)}",
    )


def _next_command(outcome: Outcome, arguments: str) -> str:
    first = outcome.verdict.worst.first_overflow
    if first.phase in ("save", "resume", "export") if first else outcome.checkpoint_fault:
        return f"zsim checkpoint {arguments}"
    return f"zsim plot {arguments} timeline" if outcome.rl_step else f"zsim plan {arguments}"


def run_screen(outcome: Outcome, advice: Advice) -> Group:
    """Return the verdict, the findings, the table of ranks and the assumptions."""
    word, remarks = outcome.verdict.word, outcome.job.remarks
    unsaid = (each for each in remarks.assumptions.items() if each[0] not in _IN_FINDINGS)
    assumed = ", ".join(f"{_short_key(key)} {value}" for key, value in unsaid)
    small_print = [*(("Note", note) for note in remarks.notes), ("Assumed", assumed)]
    return Group(
        verdict_line(word, sentences.verdict_sentence(outcome)),
        "",
        labelled(findings(outcome, advice)),
        "",
        table(*rank_table(outcome)),
        "",
        labelled(small_print),
    )


def _short_key(key: str) -> str:
    """Return the key without its section, where the rest still says what it is."""
    rest = key.partition(".")[2].removeprefix("options.zero_optimization.")
    return key if rest in ("name", "mode") else rest


def findings(outcome: Outcome, advice: Advice) -> list[tuple[str, str]]:
    """Return labelled lines on the outcome, in the order in which a reader needs them."""
    verdict, other = outcome.verdict, sentences.other_space(outcome)
    elsewhere = sentences.peak_sentence(other) if other.point.bytes else ""
    if sentences.is_short(other):  # The verdict has named its peak.
        elsewhere = f"at its peak: {sentences.holdings_text(other.point)}"
    step = (
        f"{format_seconds(outcome.step_time)} = {sentences.split_sentence(outcome)}\n"
        f"{outcome.tokens_per_second:,.0f} tokens/s, "
        f"{outcome.flops_utilization:.1%} model FLOPs utilization"
    )
    if len(by_axis := outcome.step_parts.exposed_by_axis) > 1:
        shares = ", ".join(
            f"{'whole mesh' if axis == 'all' else axis} {format_seconds(seconds)}"
            for axis, seconds in by_axis.items()
        )
        step = f"{step}\nexposed, by axis or link: {shares}"
    lines = [
        ("Peak", sentences.holdings_text(verdict.worst.point)),
        *sentences.gap_lines_of(outcome),
        *fix_lines(outcome, advice.fix),
        (other.space.capitalize(), elsewhere),
        ("Step", step),
        ("Phases", phases_sentence(outcome)),
        ("Engine", engine_sentence(outcome.job.rollout)),
        ("Range", sentences.range_sentence(outcome.step_time_range)),
        ("Epoch", epoch_sentence(outcome)),
        ("Samples", samples_sentence(outcome)),
        ("Batching", gains_sentence(outcome, advice.batching)),
        ("Run", sentences.whole_run_sentence(outcome)),
        ("Waiting", "" if outcome.rl_step else waiting_sentence(outcome.typical)),
        ("Limit", _limits_sentence(outcome, advice.limits)),
        ("Traffic", "" if outcome.rl_step else largest_sentence(outcome.typical)),
        ("Evaluation", sentences.evaluation_sentence(outcome)),
        ("Save", sentences.stall_sentence(outcome)),
        ("Balance", balance_sentence(outcome)),
        ("Job", sentences.job_sentence(outcome)),
    ]
    return [(label, text) for label, text in lines if text]


def _limits_sentence(outcome: Outcome, limits: Sequence[Limit]) -> str:
    if not limits:
        return ""
    gains = [f"{1 - limit.step_time_without / outcome.step_time:.0%}" for limit in limits]
    sentence = f"{limits[0].cause}: the step would be {gains[0]} shorter if that cost no time"
    others = [f"{limit.cause}, {gain}" for limit, gain in zip(limits, gains, strict=True)][1:]
    return f"{sentence}. Next: {'; '.join(others)}" if others else sentence


def rank_table(outcome: Outcome) -> TextTable:
    """Return each rank's memory, with equal ranks in one row.

    If that makes too many rows, each pipeline stage gets one, and then the middle rows are merged.
    """
    columns = [outcome.rank_columns[name] for name in _RANK_COLUMNS.values()]
    rows = alike_ranks(columns)
    if len(rows) > _MOST_RANK_ROWS and outcome.job.pipeline.ranks > 1:
        rows = alike_ranks([outcome.job.mesh.coordinates("pipeline")])
    if len(rows) > _MOST_RANK_ROWS:
        highest = np.maximum(columns[2], columns[3])
        rows.sort(key=lambda ranks: -highest[ranks].max())
        middle = np.sort(np.concatenate(rows[_MOST_RANK_ROWS - 2 : -1]))
        rows = [*rows[: _MOST_RANK_ROWS - 2], middle, rows[-1]]
    cells = [
        [
            rank_list(ranks.tolist(), most=2),
            _count_cell(columns[0][ranks]),
            *(_size_cell(c[ranks]) for c in columns[1:]),
        ]
        for ranks in rows
    ]
    return TextTable(["ranks", *_RANK_COLUMNS], cells)


def _count_cell(values: np.ndarray) -> str:
    return f"{values.max():,}" if values.min() == values.max() else f"up to {values.max():,}"


def _size_cell(values: np.ndarray) -> str:
    low, high = format_bytes(values.min()), format_bytes(values.max())
    if low == high:
        return high
    return f"{values.min() / GIB:.2f}-{high}" if high.endswith("GiB") else f"up to {high}"
