"""A range of times has one unit and two digits."""

import pytest

from zsim.report.sentences import range_text


@pytest.mark.parametrize(
    ("low", "high", "text"),
    [
        (101, 262, "1.7 to 4.4 min"),
        (68, 181, "68 to 180 s"),
        (3800, 10_000, "63 to 170 min"),
        (0.84, 1.26, "0.84 to 1.3 s"),
        (0.0123, 0.0178, "12 to 18 ms"),
    ],
)
def test_a_range_has_one_unit_and_two_digits(low, high, text):
    assert range_text(low, high) == text
