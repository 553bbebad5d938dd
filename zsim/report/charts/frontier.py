"""Step time against peak memory, for every plan that was simulated."""

from itertools import cycle

from zsim.frameworks.registry import FRAMEWORKS
from zsim.io.units import GIB, format_bytes, format_seconds
from zsim.planner.goals import Cheapest
from zsim.planner.search import Search
from zsim.report.charts.chart import MARKERS, Axis, Chart, Dots, Line, Mark, Marker, Note
from zsim.report.plan import layout_name, plan_subject, plans_table
from zsim.report.views.colours import GREY, INK, SERIES, VERMILION
from zsim.result.summary import Row

_WIDE = 5
"""Times that differ by more than this factor get a log scale."""
_NEAR = 1.5
"""Plans that need more than this many times the capacity are left out, unless none fits."""
_ROUND_TIMES = [digit * 10.0**power for power in range(-4, 5) for digit in (1, 2, 5)]


def frontier_chart(found: Search) -> Chart:
    fitting, capacity = [row for _, row in found.fitting], found.tried[0][1]["capacity_bytes"]
    by_cost = isinstance(found.goal, Cheapest)
    near = [row for _, row in found.misses if row["peak_bytes"] < _NEAR * capacity or not fitting]
    marks: list[Mark] = (
        [_plans("too slow or too large" if by_cost else "does not fit", near, GREY, "cross")]
        if near
        else []
    )
    for name, colour, marker in zip(FRAMEWORKS, cycle(SERIES), cycle(MARKERS[:-1])):
        if rows := [row for row in fitting if row["framework"] == name]:
            marks.append(_plans(name, rows, colour, marker))
    if edge := found.frontier()[::-1]:
        peaks, times = [row["peak_bytes"] / GIB for row in edge], [row["step_time"] for row in edge]
        if not by_cost:
            marks.append(Line("fastest for its memory", INK, peaks, times, steps=True, width=1))
        if tied := [found.fitting[place][1] for place in found.ties]:
            marks.append(_plans("ties with the winner", tied, GREY, "ring"))
        marks.append(_plans("winner", edge[-1:], INK, "ring"))
    times = [row["step_time"] for row in fitting + near]
    low, high = min(times) / 1.1, max(times) * 1.1
    capacities = {row["capacity_bytes"] for row in fitting + near}
    for each in sorted(capacities):
        marks.append(Line("capacity", VERMILION, [each / GIB] * 2, [low, high]))
    widest = max(*capacities, *(row["peak_bytes"] for row in fitting + near))
    wide = high > _WIDE * low
    ticks = [(time, f"{time:g}") for time in _ROUND_TIMES] if wide else None
    title = "No plan will do" if by_cost else "No plan fits"
    if fitting:
        best = f"{layout_name(fitting[0])}, {format_seconds(fitting[0]['step_time'])} a step"
        title = f"{'Cheapest' if by_cost else 'Fastest'}: {best}"
    far = len(found.misses) - len(near)
    return Chart(
        title,
        f"{len(found.tried):,} simulated {plan_subject(found)}, at a "
        f"global batch of {found.global_batch:,} sequences"
        + (f"; {far:,} that need over {_NEAR} x the capacity are not drawn" if far else ""),
        Axis("highest rank's peak, in any phase (GiB)", (0, 1.05 * widest / GIB)),
        Axis("step time (s)", (low, high), ticks, log=wide),
        marks,
        plans_table(edge[::-1] or sorted(near, key=lambda row: row["peak_bytes"])[:20], by_cost),
        height=3.7,
        notes=[Note(f"capacity {format_bytes(capacity)} ", capacity / GIB, low)],
    )


def _plans(name: str, rows: list[Row], colour: str, marker: Marker) -> Dots:
    tips = [
        f"{layout_name(row)}\nmicro-batch {row['micro_batch']}, recompute {row['recompute']}\n"
        f"{format_seconds(row['step_time'])} a step, peak {format_bytes(row['peak_bytes'])}"
        for row in rows
    ]
    peaks, times = [row["peak_bytes"] / GIB for row in rows], [row["step_time"] for row in rows]
    return Dots(name, colour, peaks, times, marker, tips=tips)
