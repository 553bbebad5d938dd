"""Where one micro-batch's time goes, and what it keeps for backward, by operator."""

import numpy as np
import pandas as pd

from zsim.io.units import byte_unit, format_bytes, format_seconds
from zsim.report.charts.chart import Axis, Boxes, Chart, Heading, Mark, time_unit
from zsim.report.charts.colours import COMPUTING, SKY
from zsim.report.console import TextTable

_MOST_ROWS = 12
_MOST_UNNAMED = 1 / 3
_HALF_BAR = 0.2
_TOTALS = ["seconds", "saved_bytes"]
_SUMMED = ["forward_seconds", "backward_seconds", "saved_bytes"]


def operator_charts(operators: pd.DataFrame) -> list[Chart]:
    """Chart the time and the saved bytes of each operator, summed over the blocks.

    If too much would then be left to the last row, each is summed over all modules.
    """
    module = operators["module"].str.replace(r"^.*?\*\.?", "", regex=True)  # Within its block.
    names = (operators["name"] + " in " + module).where(module != "", operators["name"])
    rows, summed_over = _rows(operators, names), "the blocks"
    if (rows.iloc[_MOST_ROWS:].sum() > _MOST_UNNAMED * rows.sum())[_TOTALS].any():
        rows, summed_over = _rows(operators, operators["name"]), "all modules"
    caption = f"on rank 0, each operator summed over {summed_over}"
    return [_time_chart(rows, caption), _bytes_chart(rows, caption)]


def _rows(operators: pd.DataFrame, names: pd.Series) -> pd.DataFrame:
    """Return the names with the largest share of either total, by time, then the rest as one."""
    rows = operators.groupby(names, sort=False)[_SUMMED].sum()
    rows["seconds"] = rows["forward_seconds"] + rows["backward_seconds"]
    shares = rows[_TOTALS] / rows[_TOTALS].sum()
    order = shares.max(axis=1).sort_values(ascending=False).index
    shown = rows.loc[order[:_MOST_ROWS]].sort_values("seconds", ascending=False)
    if len(rest := order[_MOST_ROWS:]):
        shown.loc[f"{len(rest):,} others"] = rows.loc[rest].sum()
    return shown


def _time_chart(rows: pd.DataFrame, caption: str) -> Chart:
    unit, scale = time_unit(rows["seconds"].max())
    forward, both = rows["forward_seconds"] * scale, rows["seconds"] * scale
    marks = [
        _bars(phase, COMPUTING[phase], left, right, rows[f"{phase}_seconds"].map(format_seconds))
        for phase, left, right in (("forward", 0 * both, forward), ("backward", forward, both))
    ]
    title = f"A micro-batch computes for {format_seconds(rows['seconds'].sum())}"
    return _chart(
        title, caption, f"time ({unit})", rows, marks, both, rows["seconds"].map(format_seconds)
    )


def _bytes_chart(rows: pd.DataFrame, caption: str) -> Chart:
    unit, size = byte_unit(rows["saved_bytes"].max())
    saved, texts = rows["saved_bytes"] / size, rows["saved_bytes"].map(format_bytes)
    marks = [_bars("saved for backward", SKY, 0 * saved, saved, texts)]
    title = f"It saves {format_bytes(rows['saved_bytes'].sum())} for backward"
    return _chart(title, caption, unit, rows, marks, saved, texts)


def _bars(name: str, colour: str, left: pd.Series, right: pd.Series, texts: pd.Series) -> Mark:
    places = np.arange(len(texts))
    tips = [f"{operator}\n{name}: {text}" for operator, text in texts.items()]
    sides = left.to_numpy(), right.to_numpy(), places - _HALF_BAR, places + _HALF_BAR
    return Boxes(name, colour, *sides, tips=tips)


def _chart(
    title: str,
    caption: str,
    unit: str,
    rows: pd.DataFrame,
    marks: list[Mark],
    ends: pd.Series,
    texts: pd.Series,
) -> Chart:
    shares = ends / (ends.sum() or 1)
    headings = [
        Heading(f"{texts[name]}, {shares[name]:.0%}: {name}", place - _HALF_BAR)
        for place, name in enumerate(rows.index)
    ]
    cells = [
        [name, format_seconds(forward), format_seconds(backward), format_bytes(saved)]
        for name, forward, backward, saved in rows[_SUMMED].itertuples()
    ]
    return Chart(
        title,
        caption,
        Axis(unit, (0, 1.04 * ends.max() or 1)),
        Axis(limits=(len(rows) - 0.6, -0.9), ticks=(), grid=False),
        marks,
        TextTable(("operator", "forward", "backward", "saved for backward"), cells),
        height=0.2 + 0.36 * len(rows),
        headings=headings,
        is_empty=not ends.any(),
    )
