"""Each rank's load under each strategy, in bands on one scale."""

import numpy as np

from zsim.analysis.partitions import candidates
from zsim.io.units import format_bytes, format_seconds
from zsim.job.layout import Layout
from zsim.report.balance import partition_table
from zsim.report.charts.chart import Axis, Chart, Heading, Line, Mark
from zsim.report.charts.scales import Columns, rank_axis
from zsim.report.views.colours import BLUE, GREY, INK

_BAND = 1.65
"""From one floor to the next, in heights of the highest bar."""


def balance_chart(layout: Layout, update: bool = False) -> Chart:
    """Bytes of optimizer state or, with `update`, the time to update it."""
    shown = candidates(layout)
    update = update or not shown[0].loads.state_bytes.any()
    amount = format_seconds if update else format_bytes
    ranks = max(len(candidate.loads.state_bytes) for candidate in shown)
    loads = (c.loads.update_seconds if update else c.loads.state_bytes for c in shown)
    columns = [Columns.of(np.resize(0.0 if own is None else own, ranks)) for own in loads]
    top = max(float(own.highest.max()) for own in columns) or 1.0
    marks: list[Mark] = []
    headings, means = [], []
    for index, (candidate, own) in enumerate(zip(shown, columns, strict=True)):
        floor, busiest = -_BAND * index, float(own.highest.max())
        name = f"{candidate.name} (in use)" if candidate.is_own else candidate.name
        ratio = candidate.loads.update_imbalance if update else candidate.loads.state_imbalance
        if ratio is None:
            headings.append(Heading(f"{name}: cuts matrices, so needs optimizer.gather", floor))
            continue
        tips = [
            f"{name}\n{who}: {amount(n)}" for who, n in zip(own.names, own.highest, strict=True)
        ]
        legend, colour = ("in use", BLUE) if candidate.is_own else ("other strategies", GREY)
        marks.append(own.bars(legend, colour, floor, 1 / top, tips))
        mean = floor + busiest / ratio / top
        means.append(Line("mean", INK, [-0.5, ranks - 0.5], [mean, mean], dashed=True, width=0.8))
        caption = f"{name}: up to {amount(busiest)}, {ratio:.2f} x the mean"
        headings.append(Heading(caption, floor + busiest / top + 0.03, candidate.is_own))
    return Chart(
        f"{'Update time' if update else 'Optimizer state'} of each rank, by partition",
        f"{layout.job.model.name} over a shard group of {ranks:,}, on one scale{columns[0].remark}",
        rank_axis(ranks),
        Axis(limits=(-_BAND * (len(shown) - 1), _BAND - 0.1), ticks=(), grid=False),
        marks + means,
        partition_table(shown),
        height=0.72 * len(shown),
        headings=headings,
    )
