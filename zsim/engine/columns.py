"""A cohort's spans as columns, with its replays laid out in time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zsim.engine.records import CohortRecord, Span, Trace
from zsim.hardware.cluster import Counts, Durations


@dataclass(frozen=True)
class SpanColumns:
    """A row for each time a span happened, in the order of issue."""

    distinct: list[Span]
    span: Counts
    """An index into `distinct`."""
    index: Counts
    """Of the pass."""
    shift: Durations

    def each(self, values: Sequence[object], dtype: type = float) -> NDArray[Any]:
        """A column from a value for each distinct span."""
        return np.array(values, dtype=dtype)[self.span]

    @cached_property
    def arrived(self) -> Durations:
        return self._times([span.arrived for span in self.distinct])

    @cached_property
    def start(self) -> Durations:
        return self._times([span.start for span in self.distinct])

    @cached_property
    def end(self) -> Durations:
        return self._times([span.end for span in self.distinct])

    @cached_property
    def left(self) -> Durations:
        return self._times([span.left for span in self.distinct])

    def _times(self, times: list[float]) -> Durations:
        return np.add(np.array(times, dtype=float)[self.span], self.shift, dtype=float)


def without_repeats(cohort: CohortRecord, passes: Sequence[int]) -> dict[int, int]:
    """Passes, and how many each stands for: one replay stands for all that nothing overlaps."""
    traces, edges = cohort.traces, np.array(cohort.edges)
    live = [(s.arrived, s.left) for i in passes if not traces[i].rehearsal for s in traces[i].spans]
    starts, ends = np.array([(-1.0, -1.0), *sorted(live)]).T
    indices = np.array(passes, dtype=np.int64)
    reach = np.maximum.accumulate(ends)[starts.searchsorted(edges[indices + 1]) - 1]
    firsts: dict[tuple[Trace, str], int] = {}
    counts: dict[int, int] = {}
    for index, is_alone in zip(passes, (reach <= edges[indices]).tolist(), strict=True):
        like = traces[index], cohort.passes[index].phase
        first = firsts.setdefault(like, index) if is_alone else index
        counts[first] = counts.get(first, 0) + 1
    return counts


def span_columns(cohort: CohortRecord, passes: Sequence[int]) -> SpanColumns:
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
