"""The folders that `--out` writes."""

import csv
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from zsim.analysis.advice import Advice
from zsim.analysis.checkpoints import CheckpointStudy
from zsim.analysis.whole_run import whole_run_figures
from zsim.calibration.fit import Calibration
from zsim.io.errors import ScenarioError
from zsim.io.files import was_read
from zsim.io.output_files import save_folder
from zsim.io.progress import working
from zsim.jobfiles.launch.settings import job_file_of, launch_settings
from zsim.planner.search import Search
from zsim.report.charts.calibration import calibration_charts
from zsim.report.charts.catalogue import PLOTS, Plots, plots_of
from zsim.report.charts.comparison import frontier_chart, runs_charts
from zsim.report.charts.curves import curves_charts
from zsim.report.charts.goodput import goodput_chart
from zsim.report.charts.owners import owners_side_by_side
from zsim.report.comparison import Runs, finished_runs, ranked_runs
from zsim.report.excerpt import excerpt_of
from zsim.report.images import draw_all, image_bytes
from zsim.report.page.pages import plan_page, run_page, runs_page
from zsim.report.trace import rows_within, trace_of
from zsim.result import tables
from zsim.result.outcome import Outcome
from zsim.result.summary import Row, summary
from zsim.scenario.document import dump_document
from zsim.simulation.run import simulate

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_MOST_OWNER_CHARTS = 6


@working("writing the results")
def write_run(outcome: Outcome, advice: Advice, folder: Path, force: bool = False) -> list[Path]:
    """Write a run's page, tables, trace and images, and return their paths."""
    plots = plots_of(outcome)
    excerpt = excerpt_of(outcome)
    if excerpt.loses_something:
        logging.getLogger("zsim").warning("%s", excerpt.remark)
    texts = {
        "report.html": run_page(outcome, advice, plots, folder),
        "summary.json": json.dumps(
            summary(outcome) | whole_run_figures(outcome) | advice.figures(), indent=1
        ),
        "ranks.csv": csv_text(tables.ranks(outcome)),
        "parameters.csv": csv_text(tables.parameters(outcome)),
        "collectives.csv": csv_text(
            rows_within(tables.collectives(outcome), excerpt, outcome.steady_step)
        ),
        "memory.csv": csv_text(tables.memory(outcome)),
        "timeline.csv": csv_text(
            tables.timeline(outcome, excerpt.selection.ranks, excerpt.steady_phases)
        ),
        "traffic.csv": csv_text(tables.traffic(outcome)),
        "trace.json": json.dumps(trace_of(outcome, excerpt), separators=(",", ":")),
    }
    return save_folder(folder, texts | _images(plots), "run", force)


@working("writing the results")
def write_runs(runs: Runs, folder: Path, force: bool = False) -> list[Path]:
    """Write a comparison's page, table and images, and return their paths."""
    best = {run.name for run in ranked_runs(runs)[:_MOST_OWNER_CHARTS]}
    shown = [run for run in finished_runs(runs) if run.name in best]
    owners = owners_side_by_side(
        [(run.name, simulate(run.point.scenario).typical) for run in shown]
    )
    texts = {
        "report.html": runs_page(runs, owners, folder),
        "runs.csv": _runs_csv([row for _, row in runs]),
    }
    plots = {"runs": runs_charts(ranked_runs(runs)), "owners": owners}
    plots["curves"] = curves_charts([row for _, row in runs])
    return save_folder(folder, texts | _images(plots), "compare", force)


@working("writing the results")
def write_plan(search: Search, folder: Path, force: bool = False, pick: int = 1) -> list[Path]:
    """Write a search's page, table and image, and the launch files of plan number `pick`."""
    texts = {
        "report.html": plan_page(search, folder, pick),
        "plans.csv": _runs_csv([row for _, row in search.tried]),
    }
    if search.fitting:
        scenario = search.pick(pick)
        files = launch_settings(scenario).files
        paths = [folder / name for name in files] if job_file_of(scenario) else []
        for path in paths:
            if os.path.exists(path) and was_read(path):  # noqa: PTH110 - never raises
                message = "a plan is never saved over its job's files; give --out another folder"
                raise ScenarioError(message, file=str(path))
        texts = files | texts | {"plan.yaml": scenario.text(folder)}
    plots = {"frontier": [frontier_chart(search)]}
    return save_folder(folder, texts | _images(plots), "plan", force)


def _runs_csv(rows: Sequence[Row]) -> str:
    def in_cells(row: Row) -> Row:
        return row | {
            "warnings": " ".join(row["warnings"]),
            "gaps": " ".join(gap["key"] for gap in row.get("gaps", ())),
            "deciding_gaps": " ".join(row.get("deciding_gaps", ())),
        }

    return csv_text(pd.DataFrame([in_cells(row) for row in rows]))


@working("writing the results")
def write_checkpoint(
    study: CheckpointStudy, folder: Path, force: bool = False, all_moves: bool = False
) -> list[Path]:
    """Write a checkpoint's tables and images, and return their paths."""
    files = pd.DataFrame({f"{line}_bytes": sizes for line, sizes in study.files._asdict().items()})
    texts = {"files.csv": csv_text(files.reset_index(names="rank"))}
    if study.resuming:
        texts["reshard.csv"] = csv_text(_moves_by_rank(study.moves))
    if all_moves:
        texts["moves.csv"] = csv_text(study.moves)
    if study.missing:
        texts["missing.csv"] = csv_text(
            pd.DataFrame([*study.missing.items()], columns=["tensor", "elements"])
        )
    plots = {name: PLOTS[name](study.saving) for name in ("memory", "host-memory", "peaks")}
    if study.risk:
        plots["goodput"] = [goodput_chart(study.risk, study.saving.job.cluster.seed)]
    return save_folder(folder, texts | _images(plots), "checkpoint", force)


@working("writing the results")
def write_calibration(calibration: Calibration, folder: Path, force: bool = False) -> list[Path]:
    """Write the fitted cluster, its residuals and their image, and return their paths."""
    texts = {"calibration.yaml": dump_document(calibration.document())}
    if calibration.residuals:
        texts["residuals.csv"] = csv_text(pd.DataFrame(calibration.residuals))
    plots = {"fit": calibration_charts(calibration)}
    return save_folder(folder, texts | _images(plots), "calibrate", force)


def _images(plots: Plots) -> dict[str, bytes]:
    return {
        f"{name}.png": image_bytes(draw_all(charts), ".png")
        for name, charts in plots.items()
        if not all(chart.is_empty for chart in charts)
    }


def csv_text(table: pd.DataFrame) -> str:
    """Return a table as CSV. A name that a spreadsheet would run gets a leading apostrophe."""

    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell

    words = table.select_dtypes(exclude=["number", "bool"])
    table = table.assign(**{str(name): words[name].map(as_text) for name in words})
    text = table.to_csv(index=False, lineterminator="\n")
    if "\r" in text:  # Readers end a row there, but the writer quotes only its own line end.
        return table.to_csv(index=False, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    return text


def _moves_by_rank(moves: pd.DataFrame) -> pd.DataFrame:
    """Return what each new rank receives, and from how many old ranks."""
    kept = moves["bytes"].where(moves["old_rank"] == moves["new_rank"], 0)
    summary = (
        moves.assign(kept=kept)
        .groupby("new_rank")
        .agg(
            bytes=("bytes", "sum"),
            bytes_from_same_rank=("kept", "sum"),
            old_ranks=("old_rank", "nunique"),
            first_old_rank=("old_rank", "min"),
            last_old_rank=("old_rank", "max"),
            tensors=("tensor", "nunique"),
            moves=("bytes", "size"),
        )
    )
    return summary.reset_index()
