"""The screen that `zsim calibrate` prints."""

from itertools import groupby

import numpy as np
from rich.console import Group, RenderableType

from zsim.calibration.fit import Calibration
from zsim.io.units import MIB, format_bytes, format_seconds
from zsim.report.console import TextTable, labelled, table
from zsim.report.sentences import range_sentence
from zsim.result.interval import StepRange
from zsim.scenario.document import dump_document

_POOR_ERROR = 0.15
_ABSURD = 10
"""A fit is poor if it makes any collective this many times too slow, as waiting can."""


def calibration_screen(calibration: Calibration) -> Group:
    """Return how good the fit is, its residuals, and the `cluster` section to paste."""
    lines = []
    if (error := calibration.typical_error()) is not None:
        before = calibration.typical_error("preset")
        poor = "; a poor fit, as when ranks wait for each other: prefer an nccl-tests log"
        errors = f"median error {error:.1%} for 1 MiB and up; the preset's is {before:.1%}"
        worst = max(row["fitted"] / row["seconds"] for row in calibration.residuals)
        lines.append(("Links", errors + poor if error > _POOR_ERROR or worst > _ABSURD else errors))
    if step := calibration.step:
        times = (
            f"{format_seconds(step['measured'])}; the preset gave {format_seconds(step['preset'])}"
        )
        low, high = step["step_time_range"]
        likely = range_sentence(StepRange(low, high, step["step_time_range_reason"]))
        lines += [("Compute", f"fitted to a step of {times}"), ("Range", likely)]
    lines += [("Note", note) for note in calibration.notes]
    parts: list[RenderableType] = [labelled(lines), ""]
    if calibration.residuals:
        parts += [table(*residuals_table(calibration)), ""]
    return Group(*parts, dump_document({"cluster": calibration.cluster}).rstrip())


def residuals_table(calibration: Calibration) -> TextTable:
    """Return the fit's error for each collective and group size, from 1 MiB up if measured."""
    rows = []
    for (ranks, op), group in groupby(calibration.residuals, lambda r: (r["ranks"], r["op"])):
        measured = list(group)
        measured = [row for row in measured if row["bytes"] >= MIB] or measured
        errors = np.array([row["fitted"] / row["seconds"] - 1 for row in measured])
        sizes = (format_bytes(measured[end]["bytes"]) for end in (0, -1))
        worst = errors[np.abs(errors).argmax()]
        rows.append(
            [
                op,
                f"{ranks:,}",
                f"{len(measured)}",
                *sizes,
                f"{np.median(errors):+.1%}",
                f"{worst:+.1%}",
            ]
        )
    return TextTable(
        ("collective", "ranks", "sizes", "from", "to", "median residual", "worst"), rows
    )
