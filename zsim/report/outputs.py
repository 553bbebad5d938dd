"""The folders that `--out` writes."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from zsim.calibration.fit import Calibration
from zsim.progress import working
from zsim.report.page.pages import plan_page, run_page, runs_page
from zsim.report.plots.balance import plot_balance
from zsim.report.plots.calibration import plot_calibration
from zsim.report.plots.frontier import plot_frontier
from zsim.report.plots.goodput import plot_goodput
from zsim.report.plots.memory import plot_memory
from zsim.report.plots.runs import plot_runs
from zsim.report.plots.timeline import plot_timeline
from zsim.report.trace import trace_of
from zsim.report.views.lanes import MOST_CLASSES_IN_FILES, rank_classes
from zsim.result import tables
from zsim.result.outcome import Outcome
from zsim.result.summary import Row, summary
from zsim.saving import save_folder
from zsim.scenario.document import dump_document
from zsim.study.advice import Advice
from zsim.study.checkpoints import CheckpointStudy
from zsim.study.partitions import candidates
from zsim.study.planning.launch import launch_settings
from zsim.study.planning.search import Search
from zsim.study.sweep import Point

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@working("writing the results")
def write_run(outcome: Outcome, advice: Advice, folder: Path, force: bool = False) -> list[Path]:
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
    return save_folder(folder, texts | _images(plots), "run", force)


@working("writing the results")
def write_runs(runs: Sequence[tuple[Point, Row]], folder: Path, force: bool = False) -> list[Path]:
    rows = [row for _, row in runs]
    texts = {"report.html": runs_page(runs), "runs.csv": _runs_csv(rows)}
    return save_folder(folder, texts | _images({"runs.png": plot_runs(rows)}), "compare", force)


@working("writing the results")
def write_plan(found: Search, folder: Path, force: bool = False) -> list[Path]:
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
    plots = {"frontier.png": plot_frontier(found)}
    return save_folder(folder, texts | _images(plots), "plan", force)


def _runs_csv(rows: Sequence[Row]) -> str:
    return csv_text(pd.DataFrame([row | {"warnings": " ".join(row["warnings"])} for row in rows]))


@working("writing the results")
def write_checkpoint(study: CheckpointStudy, folder: Path, force: bool = False) -> list[Path]:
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
    return save_folder(folder, texts | _images(plots), "checkpoint", force)


@working("writing the results")
def write_calibration(calibration: Calibration, folder: Path, force: bool = False) -> list[Path]:
    texts = {"calibration.yaml": dump_document(calibration.document())}
    if calibration.residuals:
        texts["residuals.csv"] = csv_text(pd.DataFrame(calibration.residuals))
    plots = {"fit.png": plot_calibration(calibration)}
    return save_folder(folder, texts | _images(plots), "calibrate", force)


def image_bytes(drawing: Axes | Figure, suffix: str) -> bytes:
    """The whole figure in the format that the suffix names."""
    figure = drawing.figure
    if not isinstance(figure, Figure):
        figure = figure.figure
    undated = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}.get(suffix)
    figure.savefig(image := io.BytesIO(), format=suffix[1:], dpi=150, metadata=undated)
    return image.getvalue()


def _images(plots: Mapping[str, Axes | Figure]) -> dict[str, bytes]:
    return {name: image_bytes(drawing, Path(name).suffix) for name, drawing in plots.items()}


def csv_text(table: pd.DataFrame) -> str:
    """A name that a spreadsheet would run as a formula gets a leading apostrophe."""

    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell

    words = table.select_dtypes(exclude=["number", "bool"])
    table = table.assign(**{str(name): words[name].map(as_text) for name in words})
    text = table.to_csv(index=False, lineterminator="\n")
    if "\r" in text:  # Readers end a row there, but the writer quotes only its own line end.
        return table.to_csv(index=False, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    return text
