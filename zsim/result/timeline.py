"""The timeline and the collectives of any rank, laid out from its cohort's records."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zsim.engine.garbage import collector_paused
from zsim.engine.records import CohortRecord, Span, span_columns
from zsim.io.errors import rank_list
from zsim.mesh import Counts, RankGroup
from zsim.program.operations import Collective, Compute, Copy, Message, Timed, Work
from zsim.result.alike import alike_ranks
from zsim.result.outcome import Outcome
from zsim.result.spans import Mask, Spans, Standstill
from zsim.result.stall import is_background_write

_NONE = -1
_SHORTEST = 2e-12
"""Seconds; less is rounding."""
_NULLABLE = ("bytes", "root", "group_size", "waits_for")
_ORDER = (
    *("rank", "stream", "step", "phase", "kind", "name", "start", "end", "op", "bytes", "root"),
    *("group", "group_size", "axis", "link", "tensors", "waits_for", "exposed", "critical"),
)
_TEXTS = ("stream", "phase", "kind", "name", "op", "group", "axis", "link", "tensors")
Members = Callable[[RankGroup], Counts]
Columns = dict[str, NDArray[Any]]


class Vocabulary:
    """Numbers for texts, so that columns are built as integers."""

    def __init__(self) -> None:
        self._numbers: dict[str | None, int] = {}

    def numbers(self, texts: list[Any]) -> Counts:
        known = self._numbers
        return np.array([known.setdefault(text, len(known)) for text in texts], dtype=np.int64)

    def texts(self) -> Any:
        return pd.Series(list(self._numbers), dtype="str").array


Choice = Callable[[CohortRecord], Mapping[int, int]]
"""Some of a cohort's passes, each with the number of passes that it stands for.

One that stands for none gives no rows, but its compute still decides what is exposed.
"""


@collector_paused()
def timeline_table(outcome: Outcome, ranks: Counts, choose: Choice, counted: bool) -> pd.DataFrame:
    """`ranks` ascend. If `counted`, a column says how many spans each row stands for."""
    words, by_rank = Vocabulary(), dict[int, Columns]()
    cohorts = outcome.run.cohort_of_rank[ranks]
    for number in np.unique(cohorts).tolist():
        timeline = _CohortTimeline(outcome, number, words, choose(outcome.run.cohorts[number]))
        by_rank.update(timeline.of(ranks[cohorts == number]))
    parts, texts = [by_rank[rank] for rank in ranks.tolist()], words.texts()
    table: dict[str, Any] = {}
    for name in (*_ORDER, "count") if counted else _ORDER:
        column = np.concatenate([part[name] for part in parts]) if parts[1:] else parts[0][name]
        if name in _NULLABLE:
            table[name] = pd.arrays.IntegerArray(column, column == _NONE)
        else:
            table[name] = texts.take(column) if name in _TEXTS else column
    return pd.DataFrame(table, copy=False)


def collectives_table(outcome: Outcome, rank: int) -> pd.DataFrame:
    """In the order of issue. A `shift` is a send and a receive."""
    cohort = outcome.run.cohorts[outcome.run.cohort_of_rank[rank]]
    columns = span_columns(cohort, range(len(cohort.passes)))
    labels, counts = [], []
    for span in columns.distinct:
        op, calls = span.operation, []
        if isinstance(op, Collective) and op.group.size > 1:
            ways = [("send", 2), ("recv", 2)] if op.op == "shift" else [(op.op, op.group.size)]
            calls = [(way, op.bytes, op.root, size, op.name, op.group.axis) for way, size in ways]
        labels += calls
        counts.append(len(calls))
    rows = np.repeat(np.arange(len(columns.span)), columns.each(counts, np.int64))
    second = np.diff(rows, prepend=-1) == 0
    label = np.cumsum([0, *counts])[columns.span[rows]] + np.where(second, 1, 0)
    calls_table = pd.DataFrame(
        labels, columns=["op", "bytes", "root", "group_size", "name", "axis"]
    )
    moments = pd.DataFrame([(p.step, p.phase) for p in cohort.passes], columns=["step", "phase"])
    parts = (
        calls_table.astype({"root": "Int64", "bytes": "int64"}).take(label),
        moments.take(columns.index[rows]),
    )
    table = pd.concat([part.reset_index(drop=True) for part in parts], axis=1)
    table = table.assign(start=columns.start[rows], end=columns.end[rows])
    return table[
        ["step", "phase", "op", "bytes", "root", "group_size", "start", "end", "name", "axis"]
    ]


class _CohortTimeline:
    """A span gives up to three rows: a wait for the last to come, itself, and a wait after it."""

    def __init__(
        self, outcome: Outcome, number: int, words: Vocabulary, passes: Mapping[int, int]
    ) -> None:
        self.outcome, self.number, self.words = outcome, number, words
        self.cohort = cohort = outcome.run.cohorts[number]
        self.spans = spans = Spans(cohort, passes)
        self.passes = passes
        labels = [_labels(op) for op in spans.operations]
        self.by_operation = {
            name: words.numbers([each[i] for each in labels])
            for i, name in enumerate(("stream", "name", "op", "axis", "tensors"))
        }
        groups = [op.group if isinstance(op, Collective) else None for op in spans.operations]
        self.by_operation["link"] = words.numbers(spans.links)
        self.by_operation["group_size"] = np.array(
            [g.size if g else _NONE for g in groups], np.int64
        )
        streams = sorted({op.stream for op in spans.operations})
        self.stream_order = np.array(
            [streams.index(op.stream) for op in spans.operations], np.int64
        )
        self.groups, self.critical = groups, self._critical()

    def of(self, ranks: Counts) -> Iterator[tuple[int, Columns]]:
        places = np.searchsorted(self.cohort.ranks, ranks)
        shares = [share[places] for share in self.spans.shares.values()]
        for alike in alike_ranks([np.zeros(len(ranks)), *shares]):
            rows, waits, shared = self._rows(int(places[alike[0]]))
            for rank in ranks[alike].tolist():
                yield rank, shared | self._own(rank, rows, waits)

    def _rows(self, place: int) -> tuple[Counts, Mask, Columns]:
        """Each row's span, whether it is a wait, and the columns that alike ranks share."""
        spans, columns, words = self.spans, self.spans.columns, self.words
        own_end = spans.own_ends(place)
        starts = np.concatenate([columns.arrived, columns.start, own_end])
        ends = np.concatenate([columns.start, own_end, columns.left])
        kept = np.flatnonzero((ends - starts > _SHORTEST) & np.tile(spans.counts > 0, 3))
        streams = self.stream_order[spans.operation[kept % len(own_end)]]
        kept = kept[np.lexsort((streams, starts[kept]))]
        part, rows = np.divmod(kept, len(own_end))
        start, end, waits = starts[kept], ends[kept], part != 1
        main, operation, index = spans.is_main_compute, spans.operation[rows], columns.index[rows]
        still = Standstill(columns.start[main], own_end[main])
        wait, compute, transfer = words.numbers(["wait", "compute", "transfer"])
        last = columns.left[rows] == end
        # Training never waits for a background write, though it outlasts the simulated steps.
        hidden = np.array([is_background_write(op) for op in spans.operations], bool)[operation]
        shared = {name: values[operation] for name, values in self.by_operation.items()} | {
            "step": np.array([each.step for each in self.cohort.passes])[index],
            "phase": words.numbers([each.phase for each in self.cohort.passes])[index],
            "kind": np.where(waits, wait, np.where(spans.is_compute[rows], compute, transfer)),
            "count": spans.counts[rows],
            "start": start,
            "end": end,
            "exposed": np.where(hidden, 0.0, still.at(end) - still.at(start)),
            "critical": self.critical[rows] & last & ~waits,
        }
        return rows, waits, shared

    def _own(self, rank: int, rows: Counts, waits: Mask) -> Columns:
        spans, operation = self.spans, self.spans.operation[rows]
        members = cache(lambda group: group.members(rank))
        named = cache(lambda group: group and _members_text(members(group)))
        sizes = np.array([_bytes(op, rank) for op in spans.operations], dtype=np.int64)
        roots = np.array([_root(op, rank, members) for op in spans.operations], dtype=np.int64)
        waiting = spans.columns.span[rows[waits]]
        awaited = np.full(len(spans.columns.distinct), _NONE)
        known: dict[tuple[object, tuple[int, ...]], int] = {}
        for number in np.unique(waiting).tolist():
            span = spans.columns.distinct[number]
            if (key := (getattr(span.operation, "group", span.operation), span.late)) not in known:
                known[key] = self._awaited(span, members)
            awaited[number] = known[key]
        waits_for = np.full(len(rows), _NONE)
        waits_for[waits] = awaited[waiting]
        return {
            "rank": np.full(len(rows), rank),
            "bytes": np.where(waits, _NONE, sizes[operation]),
            "root": roots[operation],
            "group": self.words.numbers([named(group) for group in self.groups])[operation],
            "waits_for": waits_for,
        }

    def _awaited(self, span: Span, members: Members) -> int:
        """The lowest of the ranks that came last."""
        op, cohorts = span.operation, self.outcome.run.cohort_of_rank
        peers = members(op.together if isinstance(op, Work) else cast(Collective, op).group)
        peers = peers[peers < len(cohorts)]
        late = peers[np.isin(cohorts[peers], span.late or (self.number,))]
        if isinstance(op, Work) and isinstance(op.seconds, np.ndarray):
            longest = np.zeros(len(self.outcome.run.cohorts))
            np.maximum.at(longest, cohorts[late], op.seconds[late])
            late = late[op.seconds[late] == longest[cohorts[late]]]
        return int(late[0])

    def _critical(self) -> Mask:
        columns, traces = self.spans.columns, self.cohort.traces
        critical = np.zeros(len(columns.span), dtype=bool)
        firsts = np.searchsorted(columns.index, np.arange(len(traces))).tolist()
        mask_of = cache(lambda trace, marked: np.array([s in marked for s in trace.spans]))
        for index in self.passes:
            trace = traces[index]
            if marked := self.outcome.critical_spans.get((self.number, index)):
                critical[firsts[index] : firsts[index] + len(trace.spans)] = mask_of(trace, marked)
        return critical


def _labels(op: Timed) -> tuple[str | None, ...]:
    if isinstance(op, Compute):
        return op.stream, op.name, None, None, None
    names = [tensor.name for tensor in op.tensors[:3]]
    if len(op.tensors) > 2:
        names = [f"{len(op.tensors):,} tensors, {names[0]} to {op.tensors[-1].name}"]
    if isinstance(op, Collective):
        return op.stream, f"{op.op} {op.name}", op.op, op.group.axis, ", ".join(names)
    return op.stream, op.name, "copy", None, ", ".join(names)


def _bytes(op: Timed, rank: int) -> int:
    if not isinstance(op, (Collective, Copy)):
        return _NONE
    return op.bytes if isinstance(op.bytes, int) else int(op.bytes[rank])


def _root(op: Timed, rank: int, members: Members) -> int:
    if isinstance(op, Message):
        return rank if op.op == "send" else int(members(op.group).sum()) - rank
    if isinstance(op, Collective) and op.root is not None:
        return int(members(op.group)[op.root])
    return _NONE


def _members_text(members: Counts) -> str:
    gaps = np.diff(members)
    if len(members) > 1 and (gaps == 1).all():
        return f"{members[0]}-{members[-1]}"
    if len(members) > 4 and (gaps == gaps[0]).all():
        return f"{members[0]}, {members[1]}, ..., {members[-1]}"
    return rank_list(members.tolist())
