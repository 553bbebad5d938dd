"""Curves of a comparison, on tables written by hand and on real runs."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from support import inventory, scenario

import zsim
from zsim.report.charts.chart import Curve, Dots
from zsim.report.charts.curves import curve_chart, curves_charts

RANKS, LINK, MAP = "cluster.ranks", "cluster.inter_node.bandwidth", "sharding.partition"
SPEEDS = {"1 GB/s": 1, "400 Mbit/s": 0.05}


def row(labels, step_time=2.0, **figures):
    usual = {"verdict": "fits", "imbalance": 1.0, "capacity_bytes": 2**40, "error": None}
    peaks = {"steady_peak_bytes": 2**31, "checkpoint_peak_bytes": 2**30}
    return {"scenario": "job", **labels, "step_time": step_time} | usual | peaks | figures


def grid():
    return [
        row({MAP: name, RANKS: ranks, LINK: link}, cost * ranks / SPEEDS[link])
        for (name, cost), ranks, link in product({"a": 1, "b": 3}.items(), (32, 8, 16), SPEEDS)
    ]


def lines(chart):
    return [m for m in chart.marks if isinstance(m, Curve) and m.dash and len(m.x)]


def test_each_strategy_is_a_line_of_its_true_imbalance():
    """Greedy gives the tensor of 900 elements to one rank, and the mean is 1,200 over the ranks."""
    job = scenario(inventory(900, 100, 100, 100), sharding={"stage": 1})
    runs = zsim.compare(job, vary={MAP: ["greedy", "slice"], RANKS: [4, 2]}, jobs=1)
    axes = Figure().add_subplot()
    assert zsim.plot_curves(runs, "imbalance", ax=axes) is axes
    drawn = {line.get_label(): line.get_xydata() for line in axes.lines}
    assert drawn["greedy"] == pytest.approx(np.array([[2, 1.5], [4, 3]]))
    assert drawn["slice"] == pytest.approx(np.array([[2, 1], [4, 1]]))
    assert (axes.get_xscale(), axes.get_xlabel()) == ("log", "ranks")


@pytest.mark.parametrize(
    ("key", "values", "title", "places", "log"),
    [
        (LINK, ["50 GB/s", "100 Gbit/s"], "inter-node bandwidth (Gbit/s)", [100, 400], True),
        ("sharding.options.bucket", ["1 GiB", "256 MiB"], "bucket (MiB)", [256, 1024], False),
        ("checkpoint.interval", ["2 h", "30 min"], "interval (min)", [30, 120], False),
        ("checkpoint.interval", ["50 steps", "500 steps"], "interval (steps)", [50, 500], True),
        ("training.tokens", ["1T", "300B"], "tokens", [3e11, 1e12], False),
        ("sharding.stage", [0, 3], "stage", [0, 3], False),
    ],
)
def test_values_with_units_are_numbers(key, values, title, places, log):
    chart = curve_chart([row({key: value}) for value in values], "step_time")
    assert (chart.x.title, chart.x.log) == (title, log)
    assert lines(chart)[0].x == pytest.approx(places)


@pytest.mark.parametrize("values", [["greedy", "slice"], [True, False], ["5 steps", "5 min"]])
def test_other_values_give_no_curves(values):
    assert curves_charts([row({"key": value}) for value in values]) == []


def test_a_second_numeric_key_gets_panels_only_where_it_matters():
    slow, fast, *others = curves_charts(grid())
    assert (slow.title, fast.title) == ("Step time at 400 Mbit/s", "Step time at 1 GB/s")
    assert slow.y == fast.y
    assert [(m.name, m.y) for m in lines(fast)] == [("a", [8, 16, 32]), ("b", [24, 48, 96])]
    assert [chart.title for chart in others] == ["Imbalance", "Steady peak", "Checkpoint peak"]
    assert all("the same for each inter-node bandwidth" in chart.subtitle for chart in others)


def test_on_one_axes_colours_are_strategies_and_dashes_the_second_key():
    chart = curve_chart(grid(), "step_time", "bandwidth")
    assert [m.name for m in chart.legend] == ["a", "b", "ranks 8", "ranks 16", "ranks 32"]
    assert len({(m.colour, m.dash) for m in lines(chart)}) == 6


def test_a_failure_breaks_its_line_and_a_miss_is_hollow():
    rows = [row({RANKS: 2}, 5.0, verdict="out-of-memory"), row({RANKS: 4}), row({RANKS: 16})]
    rows.append({"scenario": "job", RANKS: 8, "step_time": None, "verdict": None, "error": "no"})
    chart = curve_chart(pd.DataFrame(rows).to_dict("records"), "step_time")
    assert lines(chart)[0].y == pytest.approx([5, 2, np.nan, 2], nan_ok=True)
    assert [(m.x, m.y) for m in chart.marks if getattr(m, "hollow", False) and m.x] == [([2], [5])]
    (cross,) = (m for m in chart.marks if isinstance(m, Dots) and m.x)
    assert cross.x == [8] and (cross.y[0], "failed") in chart.y.ticks
    assert chart.y.limits[0] < cross.y[0] < 0
    assert [m.name for m in chart.legend] == ["does not fit", "failed"]


def test_without_a_save_its_panel_is_left_out():
    charts = curves_charts([row({RANKS: ranks}, checkpoint_peak_bytes=0) for ranks in (2, 4)])
    assert [chart.title for chart in charts] == ["Step time", "Imbalance", "Steady peak"]


def test_bad_arguments_are_named():
    runs = pd.DataFrame(grid())
    for arguments, said in (
        ((runs, "step"), "step_time"),
        ((runs, "step_time", MAP), f"use {RANKS} or {LINK}"),
        ((runs[:0], "step_time"), "at least one row"),
        ((runs[:1], "step_time"), "needs a varied key"),
        (([], "step_time"), "zsim.compare"),
    ):
        with pytest.raises(zsim.ScenarioError, match=said):
            zsim.plot_curves(*arguments)


@pytest.mark.parametrize(
    ("vary", "drawn"), [(f"{RANKS}=2,4", True), (f"{MAP}=greedy,slice", False)]
)
def test_compare_writes_curves_if_a_key_is_numeric(vary, drawn, cli, saved, tmp_path):
    path = saved(scenario(inventory(900, 100), sharding={"stage": 1}))
    assert cli("compare", path, "--vary", vary, "--out", tmp_path / "out").status == 0
    assert (tmp_path / "out/curves.png").exists() == drawn
    assert ("<h2>Curves</h2>" in (tmp_path / "out/report.html").read_text()) == drawn
