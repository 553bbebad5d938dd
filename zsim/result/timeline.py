"""The timeline of any rank, laid out from its cohort's records."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from zsim.engine.garbage import collector_paused
from zsim.engine.records import CohortRecord, Span, without_repeats
from zsim.io.errors import rank_list
from zsim.mesh import Counts, RankGroup
from zsim.program.operations import STEP_PHASES, Collective, Compute, Copy, Message, Timed, Work
from zsim.result.outcome import Outcome
from zsim.result.saves import is_background_write
from zsim.result.spans import Mask, Spans, Standstill

MISSING = -1
"""This stands for no value in the `NULLABLE` columns."""
NULLABLE = ("bytes", "root", "group_size", "waits_for", "slow_node")
TEXTS = ("stream", "phase", "kind", "name", "op", "group", "axis", "link", "tensors")
COLUMNS = (
    *("rank", "stream", "step", "phase", "kind", "name", "start", "end", "op", "bytes", "root"),
    *("group", "group_size", "axis", "link", "tensors", "waits_for", "exposed", "critical"),
)
DRAWN_COLUMNS = (*COLUMNS, "calls", "slow_node")
"""Charts and traces also say how many calls a row merges, and which slow node holds it up."""
_ROUNDING_SECONDS = 2e-12
Members = Callable[[RankGroup], Counts]
Columns = dict[str, NDArray[Any]]
PassCounts = Callable[[CohortRecord], Mapping[int, int]]
"""This chooses some of a cohort's passes, each with the number of passes that it stands for.

A pass that stands for none gives no rows, but its compute still decides what is exposed.
"""


class Timeline:
    """A timeline has a row for each compute, transfer and wait of some ranks, as NumPy columns."""

    def __init__(self, outcome: Outcome, ranks: Counts, choose: PassCounts) -> None:
        ranks, codes, by_rank = np.unique(ranks), _TextCodes(), dict[int, Columns]()
        cohorts = outcome.run.cohort_of_rank[ranks]
        with collector_paused():
            for number in np.unique(cohorts).tolist():
                rows = _CohortTimeline(outcome, number, codes, choose(outcome.run.cohorts[number]))
                by_rank.update(rows.by_rank(ranks[cohorts == number]))
        self._parts = [by_rank[rank] for rank in ranks.tolist()]
        self.texts = np.array(list(codes), dtype=object)

    def encoded(self, name: str) -> NDArray[Any]:
        """Return a column as it is stored: those in `TEXTS` hold indices into `texts`."""
        parts = [part[name] for part in self._parts]
        return np.concatenate(parts) if parts[1:] else parts[0]

    def __getitem__(self, name: str) -> NDArray[Any]:
        """Return one of `DRAWN_COLUMNS`, or `count`: how many spans each row stands for."""
        return self.texts[self.encoded(name)] if name in TEXTS else self.encoded(name)

    def rows(self, indices: Counts) -> list[dict[str, Any]]:
        """Return these rows, with their `seconds`, and with None for a missing value."""
        columns = {name: self[name][indices] for name in DRAWN_COLUMNS}
        columns |= {name: np.ma.masked_equal(columns[name], MISSING) for name in NULLABLE}
        columns["seconds"] = columns["end"] - columns["start"]
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]


def distinct_spans(outcome: Outcome, ranks: Counts) -> Timeline:
    """Return the steady step's timeline, in which a repeated pass appears only once."""
    step = outcome.steady_step
    return Timeline(outcome, ranks, lambda c: without_repeats(c, c.passes_in(STEP_PHASES, step)))


def choose_passes(outcome: Outcome, steady_phases: Collection[str] | None) -> PassCounts:
    """Choose the passes in these phases of the steady step, or with None the whole run's."""

    def choose(cohort: CohortRecord) -> Mapping[int, int]:
        if steady_phases is None:
            return dict.fromkeys(range(len(cohort.passes)), 1)
        passes = cohort.passes_in({*steady_phases, *STEP_PHASES}, outcome.steady_step)
        return {index: 1 if cohort.passes[index].phase in steady_phases else 0 for index in passes}

    return choose


def span_count(
    outcome: Outcome, ranks: Counts, steady_phases: Collection[str] | None = None
) -> int:
    """Return how many rows these ranks' timeline would have, not counting the waits."""
    choose = choose_passes(outcome, steady_phases)
    numbers, counts = np.unique(outcome.run.cohort_of_rank[ranks], return_counts=True)
    spans = [
        sum(len(cohort.traces[index].spans) for index, count in choose(cohort).items() if count)
        for cohort in (outcome.run.cohorts[number] for number in numbers)
    ]
    return int(counts @ spans)


def alike_ranks(columns: Iterable[NDArray[Any]]) -> list[Counts]:
    """Return the sets of ranks that agree in every column, ordered by their first rank."""
    _, first, kind = np.unique(
        np.stack(list(columns), axis=1), axis=0, return_index=True, return_inverse=True
    )
    members = np.split(np.argsort(kind, kind="stable"), np.cumsum(np.bincount(kind))[:-1])
    return [members[index] for index in np.argsort(first)]


class _TextCodes(dict[str | None, int]):
    """This numbers texts as they come, so that columns are built as integers."""

    def encode(self, texts: list[Any]) -> Counts:
        return np.array([self.setdefault(text, len(self)) for text in texts], dtype=np.int64)


class _CohortTimeline:
    """A span gives up to three rows: a wait for the last peer, itself, and a wait after it."""

    def __init__(
        self, outcome: Outcome, number: int, codes: _TextCodes, passes: Mapping[int, int]
    ) -> None:
        self.outcome, self.number, self.codes, self.passes = outcome, number, codes, passes
        self.cohort = cohort = outcome.run.cohorts[number]
        self.spans = spans = Spans(cohort, passes)
        labels = [_labels(op) for op in spans.operations]
        self.by_operation = {
            name: codes.encode([each[i] for each in labels])
            for i, name in enumerate(("stream", "name", "op", "axis", "tensors"))
        }
        groups = [op.group if isinstance(op, Collective) else None for op in spans.operations]
        self.by_operation["link"] = codes.encode(spans.links)
        self.by_operation["group_size"] = np.array(
            [op.members if isinstance(op, Collective) else MISSING for op in spans.operations],
            np.int64,
        )
        self.by_operation["calls"] = np.array(
            [op.calls if isinstance(op, Collective) else 1 for op in spans.operations], np.int64
        )
        streams = sorted({op.stream for op in spans.operations})
        self.stream_order = np.array(
            [streams.index(op.stream) for op in spans.operations], np.int64
        )
        self.groups, self.critical = groups, self._critical()

    def by_rank(self, ranks: Counts) -> Iterator[tuple[int, Columns]]:
        places = np.searchsorted(self.cohort.ranks, ranks)
        shares = [share[places] for share in self.spans.shares.values()]
        for alike in alike_ranks([np.zeros(len(ranks)), *shares]):
            rows, waits, shared = self._shared_columns(int(places[alike[0]]))
            for rank in ranks[alike].tolist():
                yield rank, shared | self._rank_columns(rank, rows, waits)

    def _shared_columns(self, place: int) -> tuple[Counts, Mask, Columns]:
        """Return each row's span, whether it is a wait, and the columns that alike ranks share."""
        spans, columns, codes = self.spans, self.spans.columns, self.codes
        own_end = spans.own_ends(place)
        starts = np.concatenate([columns.arrived, columns.start, own_end])
        ends = np.concatenate([columns.start, own_end, columns.left])
        kept = np.flatnonzero((ends - starts > _ROUNDING_SECONDS) & np.tile(spans.counts > 0, 3))
        streams = self.stream_order[spans.operation[kept % len(own_end)]]
        kept = kept[np.lexsort((streams, starts[kept]))]
        part, rows = np.divmod(kept, len(own_end))
        start, end, waits = starts[kept], ends[kept], part != 1
        main, operation, index = spans.is_main_compute, spans.operation[rows], columns.index[rows]
        standstill = Standstill(columns.start[main], own_end[main])
        wait, compute, transfer = codes.encode(["wait", "compute", "transfer"])
        last = columns.left[rows] == end
        # Training never waits for a background write, though it outlasts the simulated steps.
        hidden = np.array([is_background_write(op) for op in spans.operations], bool)[operation]
        shared = {name: values[operation] for name, values in self.by_operation.items()} | {
            "step": np.array([each.step for each in self.cohort.passes])[index],
            "phase": codes.encode([each.phase for each in self.cohort.passes])[index],
            "kind": np.where(waits, wait, np.where(spans.is_compute[rows], compute, transfer)),
            "count": spans.counts[rows],
            "start": start,
            "end": end,
            "exposed": np.where(hidden, 0.0, standstill.at(end) - standstill.at(start)),
            "critical": self.critical[rows] & last & ~waits,
        }
        return rows, waits, shared

    def _rank_columns(self, rank: int, rows: Counts, waits: Mask) -> Columns:
        spans, operation = self.spans, self.spans.operation[rows]
        members = cache(lambda group: group.members(rank))
        named = cache(lambda group: group and _members_text(members(group)))
        sizes = np.array([_bytes(op, rank) for op in spans.operations], dtype=np.int64)
        roots = np.array([_root(op, rank, members) for op in spans.operations], dtype=np.int64)
        waiting = spans.columns.span[rows[waits]]
        awaited = np.full(len(spans.columns.distinct), MISSING)
        known: dict[tuple[object, tuple[int, ...]], int] = {}
        for number in np.unique(waiting).tolist():
            span = spans.columns.distinct[number]
            if (key := (getattr(span.operation, "group", span.operation), span.late)) not in known:
                known[key] = self._awaited_rank(span, members)
            awaited[number] = known[key]
        waits_for = np.full(len(rows), MISSING)
        waits_for[waits] = awaited[waiting]
        return {
            "rank": np.full(len(rows), rank),
            "bytes": np.where(waits, MISSING, sizes[operation]),
            "root": roots[operation],
            "group": self.codes.encode([named(group) for group in self.groups])[operation],
            "waits_for": waits_for,
            "slow_node": spans.slow_nodes(self.outcome.job.cluster, rank)[operation],
        }

    def _awaited_rank(self, span: Span, members: Members) -> int:
        """Return the lowest of the ranks that arrived last, or of those on the slowest node."""
        op, cohorts = span.operation, self.outcome.run.cohort_of_rank
        peers = members(op.together if isinstance(op, Work) else cast(Collective, op).group)
        peers = peers[peers < len(cohorts)]
        late = peers[np.isin(cohorts[peers], span.late or (self.number,))]
        if isinstance(op, Work) and isinstance(op.seconds, np.ndarray):
            longest = np.zeros(len(self.outcome.run.cohorts))
            np.maximum.at(longest, cohorts[late], op.seconds[late])
            late = late[op.seconds[late] == longest[cohorts[late]]]
        return int(late[self.outcome.job.cluster.network_slowness[late].argmax()])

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
        return MISSING
    return op.bytes if isinstance(op.bytes, int) else int(op.bytes[rank])


def _root(op: Timed, rank: int, members: Members) -> int:
    if isinstance(op, Message):
        return rank if op.op == "send" else int(members(op.group).sum()) - rank
    if isinstance(op, Collective) and op.root is not None:
        return int(members(op.group)[op.root])
    return MISSING


def _members_text(members: Counts) -> str:
    gaps = np.diff(members)
    if len(members) > 1 and (gaps == 1).all():
        return f"{members[0]}-{members[-1]}"
    if len(members) > 4 and (gaps == gaps[0]).all():
        return f"{members[0]}, {members[1]}, ..., {members[-1]}"
    return rank_list(members.tolist())
