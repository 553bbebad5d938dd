"""The samples' lengths with their limit, and where an epoch's time goes."""

import numpy as np

from zsim.io.errors import counted
from zsim.io.units import format_seconds
from zsim.report.charts.chart import Axis, Boxes, Chart, Heading, Line, Mark
from zsim.report.charts.colours import BLUE, INK, ORANGE, STEP_PARTS, VERMILION
from zsim.report.console import TextTable
from zsim.report.epoch import cut_text
from zsim.result.outcome import Outcome
from zsim.samples.batches import Batches

_BINS = 48
_HALF_BAR = 0.22
_NOTICEABLE = 0.001
_MOST_TICKS = 8


def lengths_charts(outcome: Outcome) -> list[Chart]:
    """Return a histogram of the lengths, or no chart if the job does not give them."""
    return [_histogram(batches)] if (batches := outcome.job.batches) else []


def _histogram(batches: Batches) -> Chart:
    lengths, limit = batches.lengths, batches.loader.limit
    low, high = min(lengths.min(), limit) / 1.3, max(lengths.max(), limit) * 1.3
    # Bins are of one width on the log scale, and the limit is one of their edges.
    width = np.log(high / low) / _BINS
    powers = np.arange(np.floor(np.log(low / limit) / width), np.log(high / limit) / width + 1)
    edges = np.unique(np.floor(limit * np.exp(powers * width))) + 0.5
    counts, _ = np.histogram(lengths, edges)
    # A bin holds whole lengths, so some are wider than others. Heights are for the usual width.
    heights = counts * width / np.diff(np.log(edges))
    left, right = edges[:-1], edges[1:]
    spans = [f"{a + 0.5:,.0f} to {b - 0.5:,.0f}" for a, b in zip(left, right, strict=True)]
    marks: list[Mark] = []
    over = "dropped" if batches.data.drop_long else "cut"
    over = "split" if batches.kept.max() > limit else over
    for name, colour, side in (("whole", BLUE, left < limit), (over, VERMILION, left > limit)):
        if len(bins := np.flatnonzero(side & (counts > 0))):
            tips = [f"{spans[n]} tokens: {counted(int(counts[n]), 'sample')}" for n in bins]
            marks.append(Boxes(name, colour, left[bins], right[bins], 0, heights[bins], tips=tips))
    top = 1.08 * heights.max()
    marks.append(Line(f"limit: {limit:,}", INK, [limit + 0.5] * 2, [0, top], dashed=True))
    doublings = np.arange(np.ceil(np.log2(edges[0])), np.log2(edges[-1]))
    ticks = 2 ** doublings[doublings >= 0][:: -(-len(doublings) // _MOST_TICKS)]
    return Chart(
        f"Half the samples have at most {np.median(lengths):,.0f} tokens, "
        f"and the longest {lengths.max():,}",
        cut_text(batches),
        Axis("tokens in a sample", (edges[0], edges[-1]), [(t, f"{t:,.0f}") for t in ticks], True),
        Axis("samples", (0, top)),
        marks,
        TextTable(
            ("tokens", "samples"), [[spans[n], f"{counts[n]:,}"] for n in counts.nonzero()[0]]
        ),
        height=2.4,
    )


def epoch_charts(outcome: Outcome) -> list[Chart]:
    """Return a bar for each part of the mean rank's epoch, or no chart if there is no epoch."""
    if not (epoch := outcome.epoch):
        return []
    compute, exposed, waiting = (epoch.steps * seconds for seconds in outcome.step_split)
    parts = [
        (
            "compute on real tokens, and updates",
            STEP_PARTS["compute"],
            compute - epoch.padding_seconds,
        ),
        ("padding", ORANGE, epoch.padding_seconds),
        ("waiting for ranks with longer samples", BLUE, epoch.waiting_seconds),
        ("exposed communication", STEP_PARTS["exposed_communication"], exposed),
        ("other waiting", STEP_PARTS["waiting"], max(0, waiting - epoch.waiting_seconds)),
    ]
    parts = [part for part in parts if part[2] > _NOTICEABLE * epoch.seconds]
    marks: list[Mark] = []
    rows, headings = [], []
    for place, (name, colour, seconds) in enumerate(parts):
        share, time = 100 * seconds / epoch.seconds, format_seconds(seconds)
        rows.append([name, time, f"{share:.1f}%"])
        text, top = f"{name}: {share:.0f}%, {time}", place - _HALF_BAR
        headings.append(Heading(text, top))
        marks.append(Boxes("", colour, 0, share, top, place + _HALF_BAR, tips=[text]))
    longest = 100 * max(seconds for *_, seconds in parts) / epoch.seconds
    return [
        Chart(
            f"An epoch takes {format_seconds(epoch.seconds)}",
            f"where the mean rank's time goes, over {counted(epoch.steps, 'step')}",
            Axis("share of the epoch (%)", (0, 1.04 * longest)),
            Axis(limits=(len(parts) - 0.6, -0.8), ticks=(), grid=False),
            marks,
            TextTable(("part", "time", "share"), rows),
            height=0.2 + 0.46 * len(parts),
            headings=headings,
        )
    ]
