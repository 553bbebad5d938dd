"""The folders that `--out` writes."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from zsim.calibration.fit import Calibration
from zsim.files import write_text
from zsim.report.page.pages import plan_page, run_page, runs_page
from zsim.report.plots.balance import plot_balance
from zsim.report.plots.calibration import plot_calibration
from zsim.report.plots.frontier import plot_frontier
from zsim.report.plots.goodput import plot_goodput
from zsim.report.plots.memory import plot_memory
from zsim.report.plots.runs import plot_runs
from zsim.report.plots.style import save
from zsim.report.plots.timeline import plot_timeline
from zsim.report.trace import trace_of
from zsim.report.views.lanes import MOST_CLASSES_IN_FILES, rank_classes
from zsim.result import tables
from zsim.result.outcome import Outcome
from zsim.result.summary import Row, summary
from zsim.scenario.document import dump_document
from zsim.study.advice import Advice
from zsim.study.checkpoints import CheckpointStudy
from zsim.study.partitions import candidates
from zsim.study.planning.launch import launch_settings
from zsim.study.planning.search import Search
from zsim.study.sweep import Point

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_run(outcome: Outcome, advice: Advice, folder: Path) -> list[Path]:
    """Work everything out, then write it, so that a failure leaves no part of a run behind."""
    shown = candidates(outcome.layout)
    sample = np.array([ranks[0] for ranks in rank_classes(outcome, MOST_CLASSES_IN_FILES)])
    texts = {
        "report.html": run_page(outcome, advice, shown),
        "summary.json": json.dumps(summary(outcome) | advice.figures(), indent=1),
        "ranks.csv": csv_text(tables.ranks(outcome)),
        "parameters.csv": csv_text(tables.parameters(outcome)),
        "collectives.csv": csv_text(tables.collectives(outcome)),
        "memory.csv": csv_text(tables.memory(outcome)),
        "timeline.csv": csv_text(tables.timeline(outcome, sample)),
        "trace.json": json.dumps(trace_of(outcome), separators=(",", ":")),
    }
    plots = {
        "timeline.png": plot_timeline(outcome),
        "memory.png": plot_memory(outcome),
        "host-memory.png": plot_memory(outcome, host=True),
        "balance.png": plot_balance(outcome.layout, shown=shown),
    }
    return _write(folder, texts, plots)


def write_runs(runs: Sequence[tuple[Point, Row]], folder: Path) -> list[Path]:
    rows = [row for _, row in runs]
    texts = {"report.html": runs_page(runs), "runs.csv": _runs_csv(rows)}
    return _write(folder, texts, {"runs.png": plot_runs(rows)})


def write_plan(found: Search, folder: Path) -> list[Path]:
    texts = {
        "report.html": plan_page(found),
        "plans.csv": _runs_csv([row for _, row in found.tried]),
    }
    if found.fitting:
        name, settings = launch_settings(found.featured)
        texts |= {
            "plan.yaml": found.featured.scenario.text(folder),
            name: json.dumps(settings, indent=2, default=str) + "\n",
        }
    return _write(folder, texts, {"frontier.png": plot_frontier(found)})


def _runs_csv(rows: Sequence[Row]) -> str:
    return csv_text(pd.DataFrame([row | {"warnings": " ".join(row["warnings"])} for row in rows]))


def write_checkpoint(study: CheckpointStudy, folder: Path) -> list[Path]:
    job = study.saving.job
    files = pd.DataFrame({f"{line}_bytes": sizes for line, sizes in study.files._asdict().items()})
    texts = {"files.csv": csv_text(files.reset_index(names="rank"))}
    if study.resuming:
        texts["moves.csv"] = csv_text(study.moves)
    if study.missing:
        texts["missing.csv"] = csv_text(
            pd.DataFrame([*study.missing.items()], columns=["tensor", "elements"])
        )
    plots = {
        "goodput.png": plot_goodput(study.risk, job.settings.checkpoint.interval, job.cluster.seed),
        "memory.png": plot_memory(study.saving),
        "host-memory.png": plot_memory(study.saving, host=True),
    }
    return _write(folder, texts, plots)


def write_calibration(calibration: Calibration, folder: Path) -> list[Path]:
    texts = {"calibration.yaml": dump_document(calibration.document())}
    if calibration.residuals:
        texts["residuals.csv"] = csv_text(pd.DataFrame(calibration.residuals))
    return _write(folder, texts, {"fit.png": plot_calibration(calibration)})


def _write(folder: Path, texts: dict[str, str], plots: Mapping[str, Axes | Figure]) -> list[Path]:
    for name, text in texts.items():
        write_text(folder / name, text)
    for name, drawing in plots.items():
        save(drawing, folder / name)
    return [folder / name for name in (*texts, *plots)]


def csv_text(table: pd.DataFrame) -> str:
    """A name that a spreadsheet would run as a formula gets a leading apostrophe."""

    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell

    words = table.select_dtypes(exclude=["number", "bool"])
    return table.assign(**{str(name): words[name].map(as_text) for name in words}).to_csv(
        index=False
    )
