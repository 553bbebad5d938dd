"""A cohort's spans as rows, sorted into compute and transfers, and when its compute is idle."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import cast

import numpy as np
from numpy.typing import NDArray

from zsim.engine.records import CohortRecord, in_ticks, own_shares, span_columns
from zsim.hardware.cluster import Cluster, Durations
from zsim.io.errors import ScenarioError
from zsim.mesh import Counts
from zsim.program.operations import COMPUTE, Collective, Compute, Timed, Work

Mask = NDArray[np.bool_]
MAX_ROWS = 30_000_000


class Spans:
    """This holds a row for each span in some of a cohort's passes."""

    def __init__(self, cohort: CohortRecord, passes: Mapping[int, int]) -> None:
        """The keys of `passes` ascend; a value is the number of passes that its key stands for."""
        self.cohort, self.columns = cohort, span_columns(cohort, list(passes))
        self._passes = passes
        numbers: dict[Timed, int] = {}
        found = [numbers.setdefault(s.operation, len(numbers)) for s in self.columns.distinct]
        self.operations = list(numbers)
        self.operation: Counts = self.columns.each(found, np.int64)
        """Each row has an index into `operations`."""

    @cached_property
    def counts(self) -> Counts:
        """Return how many times each row happened."""
        rows = [len(self.cohort.traces[index].spans) for index in self._passes]
        return np.repeat(np.array(list(self._passes.values()), dtype=np.int64), rows)

    def totals(self, values: Durations | float) -> Durations:
        """Return the sum of a column for each operation, repeats included."""
        return np.bincount(self.operation, values * self.counts, len(self.operations)).astype(float)

    def where(self, holds: Sequence[bool]) -> Mask:
        """Return a mask of the rows, given a flag for each operation."""
        return np.array(holds, dtype=bool)[self.operation]

    @cached_property
    def is_compute(self) -> Mask:
        """Return which rows compute, on any stream."""
        return self.where([isinstance(op, Compute) for op in self.operations])

    @cached_property
    def is_main_compute(self) -> Mask:
        """Return which rows compute on the compute stream."""
        return self.is_compute & self.where([op.stream == COMPUTE for op in self.operations])

    @cached_property
    def links(self) -> list[str | None]:
        """Return the slowest link that each operation uses, if it uses any."""
        found = {span.operation: span.link for span in self.columns.distinct}
        return [getattr(op, "link", found[op]) for op in self.operations]

    def slow_nodes(self, cluster: Cluster, rank: int) -> Counts:
        """Return for each operation of a rank the slow node that sets its time, or -1."""
        nodes = np.full(len(self.operations), -1)
        for number, op in enumerate(self.operations if cluster.slow_nodes else ()):
            if isinstance(op, Collective) and self.links[number] == "inter_node":
                nodes[number] = cluster.slowest_nodes(op.group)[rank]
        return nodes

    @cached_property
    def shares(self) -> dict[int, Durations]:
        """Return each rank's time over the slowest rank's, for each uneven operation."""
        return {
            number: own_shares(op.seconds, self.cohort.ranks)
            for number, op in enumerate(self.operations)
            if isinstance(op, Work) and isinstance(op.seconds, np.ndarray)
        }

    def seconds_by_rank(self, rows: Mask) -> Durations:
        """Return how long each of the cohort's ranks spends in these rows, without waiting."""
        totals = self.totals(np.where(rows, self.columns.end - self.columns.start, 0.0))
        even = totals.sum() - totals[list(self.shares)].sum()
        uneven = (totals[number] * share for number, share in self.shares.items())
        return sum(uneven, np.full(len(self.cohort.ranks), even))

    def own_ends(self, place: int) -> Durations:
        """Return when the rank at `place` in the cohort finished each row."""
        if not self.shares:
            return self.columns.end
        rank, seconds = self.cohort.ranks[place], np.full(len(self.operations), np.nan)
        for number, share in self.shares.items():
            if share[place] < 1:
                seconds[number] = np.asarray(cast(Work, self.operations[number]).seconds)[rank]
        paces = self.columns.each([span.pace for span in self.columns.distinct])
        own = self.columns.start + in_ticks(seconds[self.operation] * paces)
        ends: Durations = np.fmin(own, self.columns.end)
        return ends


class Standstill:
    """This clock runs only while the compute stream is idle."""

    def __init__(self, starts: Durations, ends: Durations) -> None:
        """`starts` and `ends` are those of the stream's compute, in order."""
        self._starts, self._ends = np.r_[0.0, starts], np.r_[0.0, ends]
        self._readings = np.r_[0.0, np.cumsum(self._starts[1:] - self._ends[:-1])]

    def at(self, times: Durations) -> Durations:
        """Return how long the stream has been idle by each of these times."""
        latest = np.searchsorted(self._starts, times, side="right") - 1
        readings: Durations = self._readings[latest] + np.maximum(times - self._ends[latest], 0.0)
        return readings


def check_rows(rows: int, table: str) -> None:
    """Raise `ScenarioError` if a table of this many rows is too large to build."""
    if rows > MAX_ROWS:
        message = f"the {table} table would have {rows:,} rows and the limit is {MAX_ROWS:,}"
        raise ScenarioError(
            f"{message}; the plots and the other tables still work", "cluster.ranks"
        )
