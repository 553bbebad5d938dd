"""The operators' chart names where most of the time and the bytes go."""

import pandas as pd

from zsim.report.charts.operators import operator_charts


def named(modules):
    """The time chart's rows, for a convolution of 3 ms and a ReLU of 1 ms in each module."""
    rows = [
        (f"stages.*.unit{number}", name, seconds, 0.0, 1024)
        for number in range(modules)
        for name, seconds in (("convolution", 3e-3), ("relu", 1e-3))
    ]
    columns = ["module", "name", "forward_seconds", "backward_seconds", "saved_bytes"]
    time, _ = operator_charts(pd.DataFrame(rows, columns=columns))
    return [heading.text for heading in time.headings]


def test_a_few_modules_each_get_their_rows():
    assert named(1) == ["3 ms, 75%: convolution in unit0", "1 ms, 25%: relu in unit0"]


def test_many_small_modules_are_summed_by_operator():
    assert named(50) == ["150 ms, 75%: convolution", "50 ms, 25%: relu"]
