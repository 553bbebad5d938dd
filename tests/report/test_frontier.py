"""The chart of plans agrees with their verdicts."""

import numpy as np
import pytest
from support import scenario

from zsim import load
from zsim.api.sweeps import search_plans
from zsim.report.charts.comparison import frontier_chart


def test_plans_that_fit_are_left_of_the_line_and_the_others_right():
    device = {"memory": "8 GiB", "reserve": "1 GiB"}
    job = load(scenario("gpt2", 2, {"device": device}, sharding="ddp"))
    pins = ["parallel", "sharding.framework", "training.recompute", "checkpoint.mode"]
    search = search_plans(job, {}, pins, 16, False, None, None, True, 1, None, 8).found
    marks = {mark.name: mark for mark in frontier_chart(search).marks}
    assert marks["capacity less the reserve"].x == [7, 7]
    assert (marks["reserve"].left, marks["reserve"].right) == (7, 8)
    assert max(marks["ddp"].x) <= 7 < min(marks["too large"].x)
    peaks, ends, _ = np.reshape(marks["margin above the peak"].x, (-1, 3)).T
    assert ends == pytest.approx([*marks["ddp"].x, *marks["too large"].x])
    assert all(ends >= 1.05 * peaks - 1e-6)
