"""The screens that the commands print: the answer first."""

from collections.abc import Sequence

from rich.console import Group

from zsim.analysis.advice import Advice
from zsim.analysis.partitions import Candidate
from zsim.report import sentences
from zsim.report.balance import MESH_LEGEND, PARTITION_LEGEND, partition_table
from zsim.report.console import labelled, opening, table
from zsim.result.outcome import Outcome


def run_screen(outcome: Outcome, advice: Advice) -> Group:
    word, remarks = outcome.verdict.word, outcome.job.remarks
    assumed = ", ".join(f"{_short(key)} {value}" for key, value in remarks.assumptions.items())
    small_print = [*(("Note", note) for note in remarks.notes), ("Assumed", assumed)]
    return Group(
        opening(word, sentences.verdict_sentence(outcome)),
        "",
        labelled(sentences.findings(outcome, advice)),
        "",
        table(sentences.RANK_HEADERS, sentences.rank_rows(outcome)),
        "",
        labelled(small_print),
    )


def _short(key: str) -> str:
    """The key without its section, where the rest still says what it is."""
    rest = key.partition(".")[2].removeprefix("options.zero_optimization.")
    return key if rest in ("name", "mode") else rest


def partition_screen(shown: Sequence[Candidate], on_mesh: bool) -> Group:
    legend = f"{PARTITION_LEGEND} {MESH_LEGEND}" if on_mesh else PARTITION_LEGEND
    return Group(table(*partition_table(shown)), "", legend)
