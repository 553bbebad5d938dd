"""A cohort's spans as columns, with its replays laid out in time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zsim.engine.records import CohortRecord, Span, Trace
from zsim.hardware.cluster import Durations
from zsim.mesh import Counts


@dataclass(frozen=True)
class SpanColumns:
    """This table has a row for each time that a span happened, in the order of issue."""

    distinct: list[Span]
    span: Counts
    """This is each row's index into `distinct`."""
    index: Counts
    """This is the index of each row's pass."""
    shift: Durations

    def each(self, values: Sequence[object], dtype: type = float) -> NDArray[Any]:
        """Return a column, given a value for each distinct span."""
        return np.array(values, dtype=dtype)[self.span]

    @cached_property
    def arrived(self) -> Durations:
        """Return when each row's stream was ready for it."""
        return self._times([span.arrived for span in self.distinct])

    @cached_property
    def start(self) -> Durations:
        """Return when each row started."""
        return self._times([span.start for span in self.distinct])

    @cached_property
    def end(self) -> Durations:
        """Return when each row ended."""
        return self._times([span.end for span in self.distinct])

    @cached_property
    def left(self) -> Durations:
        """Return when each row's stream went on."""
        return self._times([span.left for span in self.distinct])

    def _times(self, times: list[float]) -> Durations:
        shifted: Durations = np.array(times, dtype=float)[self.span] + self.shift
        return shifted


def without_repeats(cohort: CohortRecord, passes: Sequence[int]) -> dict[int, int]:
    """Return how many passes each stands for. One replay stands for all that nothing overlaps."""
    traces, edges, indices = cohort.traces, np.array(cohort.edges), np.array(passes, dtype=np.int64)
    live = span_columns(cohort, [index for index in passes if not traces[index].rehearsal])
    order = np.argsort(live.arrived)
    starts, ends = np.r_[-1.0, live.arrived[order]], np.r_[-1.0, live.left[order]]
    reach = np.maximum.accumulate(ends)[starts.searchsorted(edges[indices + 1]) - 1]
    firsts: dict[tuple[Trace, str], int] = {}
    counts = dict.fromkeys(passes, 1)
    for index in indices[reach <= edges[indices]].tolist():
        first = firsts.setdefault((traces[index], cohort.passes[index].phase), index)
        if first != index and traces[index].rehearsal:
            counts[first] += counts.pop(index)
    return counts


def span_columns(cohort: CohortRecord, passes: Sequence[int]) -> SpanColumns:
    """Return the spans of these passes as a table, in the run's time."""
    distinct: list[Span] = []
    offsets: dict[Trace, int] = {}
    traces = [cohort.traces[index] for index in passes]
    for trace in dict.fromkeys(traces):
        offsets[trace] = len(distinct)
        distinct += trace.spans
    counts = np.array([len(trace.spans) for trace in traces], dtype=np.int64)
    firsts = np.array([offsets[trace] for trace in traces], dtype=np.int64)
    return SpanColumns(
        distinct,
        np.repeat(firsts - (counts.cumsum() - counts), counts) + np.arange(counts.sum()),
        np.repeat(np.array(passes, dtype=np.int64), counts),
        np.repeat(np.array([cohort.shift(index) for index in passes]), counts),
    )
