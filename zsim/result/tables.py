"""An outcome as DataFrames. Only this file of `result` imports pandas."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import Any, get_args

import numpy as np
import pandas as pd

from zsim.engine.garbage import collector_paused
from zsim.engine.ledger import MemoryChanges
from zsim.engine.records import span_columns
from zsim.hardware.cluster import Durations
from zsim.mesh import Counts
from zsim.model.breakdown import operator_rows
from zsim.program.operations import STEP_PHASES, Category, Collective, Size, Space
from zsim.result.memory import in_phases, peak_of, share_of
from zsim.result.outcome import Outcome, checked_rank
from zsim.result.spans import check_rows
from zsim.result.timeline import (
    COLUMNS,
    MISSING,
    NULLABLE,
    TEXTS,
    Timeline,
    choose_passes,
    span_count,
)
from zsim.result.traffic import Traffic, step_traffic

MOST_EVENTS = 200_000
"""Beyond this, `levels` gives three rows for a pass: its start, its peak and its end."""
_COLUMN = {category: column for column, category in enumerate(Category)}


def ranks(outcome: Outcome) -> pd.DataFrame:
    """Return a row for each rank, with what it owns and its peaks."""
    return pd.DataFrame(outcome.rank_columns)


def parameters(outcome: Outcome) -> pd.DataFrame:
    """Return a row for each of the model's tensors."""
    number = {t: index for index, group in enumerate(outcome.job.groups) for t in group.tensors}
    rows = [
        (t.name, t.shape, t.elements, number[t], t.trainable, t.aliases)
        for t in outcome.job.model.tensors
    ]
    return pd.DataFrame(
        rows, columns=["name", "shape", "elements", "group", "trainable", "aliases"]
    )


def operators(outcome: Outcome) -> pd.DataFrame:
    """Return a row for each operator that rank 0 runs in one micro-batch."""
    job = outcome.layouts[0].job
    on_stage = {s.modules[0] for chunk in job.chunks for s in chunk.segments}
    places = {place for place, s in enumerate(job.model.segments) if s.modules[0] in on_stage}
    rows = operator_rows(job.model, job.workload, job.cluster.device, places)
    return pd.DataFrame(rows).rename(columns={"calls": "count"})


def ownership(outcome: Outcome) -> pd.DataFrame:
    """Return who owns each range. On a mesh, a range is within the rank's local tensor."""
    parts, rows = [], 0
    for layout in outcome.layouts:
        owners, tiles = layout.ownership, layout.shard_group.tiles(outcome.job.cluster.ranks)
        tiles = tiles[outcome.job.mesh.coordinates("pipeline")[tiles[:, 0]] == layout.pipeline_rank]
        if not (tensors := [t for t in layout.job.model.tensors if t in owners]):
            continue
        distinct = {placement: placement.pieces() for placement in set(owners.placements.values())}
        pieces = [distinct[owners[t]] for t in tensors]
        counts = np.array([len(p.rank) * len(tiles) for p in pieces])
        check_rows(rows := rows + int(counts.sum()), "ownership")
        columns = {
            "parameter": np.repeat(np.array([t.name for t in tensors], dtype=object), counts),
            "start": np.concatenate([np.tile(p.start, len(tiles)) for p in pieces]),
            "stop": np.concatenate([np.tile(p.stop, len(tiles)) for p in pieces]),
            "stride": np.repeat([p.stride for p in pieces], counts),
            "rank": np.concatenate([tiles[:, p.rank].ravel() for p in pieces]),
        }
        parts.append(pd.DataFrame(columns))
    return pd.concat(parts, ignore_index=True)


def collectives(outcome: Outcome, rank: int = 0) -> pd.DataFrame:
    """Return a rank's collectives in the order of issue. A `shift` is a send and a receive."""
    check_rows(span_count(outcome, np.array([checked_rank(outcome, rank)])), "collectives")
    cohort = outcome.run.cohorts[outcome.run.cohort_of_rank[rank]]
    columns = span_columns(cohort, range(len(cohort.passes)))
    labels, counts = [], []
    for span in columns.distinct:
        op, calls = span.operation, []
        if isinstance(op, Collective) and op.members > 1:
            directions = [("send", 2), ("recv", 2)] if op.op == "shift" else [(op.op, op.members)]
            calls = [
                (op_name, op.bytes, op.root, size, op.name, op.group.axis)
                for op_name, size in directions
            ]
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


def timeline(
    outcome: Outcome,
    of_ranks: Counts | None = None,
    steady_phases: Collection[str] | None = None,
    columns: Sequence[str] = COLUMNS,
) -> pd.DataFrame:
    """Return the spans of all ranks or `of_ranks`, in the run or in phases of its steady step."""
    chosen = np.arange(outcome.job.cluster.ranks) if of_ranks is None else np.unique(of_ranks)
    check_rows(span_count(outcome, chosen, steady_phases), "timeline")
    spans = Timeline(outcome, chosen, choose_passes(outcome, steady_phases))
    texts = pd.Series(spans.texts, dtype="str").array
    table: dict[str, Any] = {}
    for name in columns:
        column = spans.encoded(name)
        if name in NULLABLE:
            table[name] = pd.arrays.IntegerArray(column, column == MISSING)
        else:
            table[name] = texts.take(column) if name in TEXTS else column
    return pd.DataFrame(table, copy=False)


def traffic(outcome: Outcome) -> pd.DataFrame:
    """Return the mean rank's transfers in the steady step by operation and link."""
    rows = step_traffic(outcome.cohort_steps, outcome.job.cluster.ranks)
    figures = {"calls": "int64", "bytes": "int64", "seconds": "float64", "exposed": "float64"}
    return pd.DataFrame(rows, columns=Traffic._fields).astype(figures)


def passes(outcome: Outcome) -> pd.DataFrame:
    """Return the steady step's forward and backward passes, on each stage's first rank."""
    firsts = {cohort.pipeline_rank: cohort for cohort in reversed(outcome.run.cohorts)}
    times: dict[tuple[int, str, int, int], list[float]] = {}
    for stage, cohort in sorted(firsts.items()):
        for index in cohort.passes_in(STEP_PHASES, outcome.steady_step):
            if label := cohort.passes[index].label:  # A reference's forward lengthens the policy's.
                span = times.setdefault((stage, *label[:3]), cohort.edges[index : index + 2])
                span[1] = cohort.edges[index + 1]
    rows = [(*key, *edges) for key, edges in times.items()]
    columns = ["pipeline_rank", "kind", "micro_batch", "chunk", "start", "end"]
    return pd.DataFrame(rows, columns=columns)


def phases(outcome: Outcome, rank: int = 0) -> pd.DataFrame:
    """Return when a rank enters and leaves each phase, in order."""
    cohort = outcome.run.cohorts[outcome.run.cohort_of_rank[rank]]
    rows = []
    for moment, group in groupby(enumerate(cohort.passes), lambda p: (p[1].step, p[1].phase)):
        indices = [index for index, _ in group]
        rows.append((*moment, cohort.edges[indices[0]], cohort.edges[indices[-1] + 1]))
    return pd.DataFrame(rows, columns=["step", "phase", "start", "end"])


def levels(outcome: Outcome, space: str, holder: int) -> pd.DataFrame:
    """Return the bytes by category after each change, on a rank's device or a node's host."""
    memory = outcome.memory
    on_device = memory.ledgers("device")[memory.run.cohort_of_rank[holder]]
    ledger = on_device if space == "device" else memory.nodes
    place = int(np.searchsorted(ledger.holders, holder))
    in_full = sum(len(profile.changes) for _, _, profile in ledger.stretches) <= MOST_EVENTS

    @cache
    def changes_in(profile: MemoryChanges) -> tuple[Durations, Counts]:
        """Return the times since the pass's start, and the change by category at each."""
        events = profile.changes
        times = np.array([profile.start] + [time for time, _, _ in events]) - profile.start
        changes = np.zeros((len(times), len(Category)), dtype=np.int64)
        columns = [_COLUMN[allocation.category] for _, allocation, _ in events]
        changes[np.arange(1, len(times)), columns] = [share_of(c, place) for _, _, c in events]
        if in_full:
            return times, changes
        kept = sorted({0, share_of(profile.peak.event, place), len(events)})
        return times[kept], np.diff(changes.cumsum(axis=0)[kept], axis=0, prepend=0)

    times, changes = zip(*(changes_in(profile) for _, _, profile in ledger.stretches), strict=True)
    openings = [(start, *moment) for moment, start, _ in ledger.stretches]
    table = pd.DataFrame(openings, columns=["time", "step", "phase"])
    table = table.loc[table.index.repeat(list(map(len, times)))].reset_index(drop=True)
    table["time"] += np.concatenate(times)
    table[[category.value for category in Category]] = np.concatenate(changes).cumsum(axis=0)
    return table


@collector_paused()
def memory(outcome: Outcome) -> pd.DataFrame:
    """Return each rank's live bytes by category at its peak in each phase and space."""
    labels, holders, sizes = zip(*_live_at_peaks(outcome), strict=True)
    table = pd.DataFrame(labels, columns=["phase", "space", "category"])
    table = table.take(np.repeat(np.arange(len(labels)), list(map(len, holders))))
    table.insert(0, "rank", np.concatenate(holders))
    table["bytes"] = np.concatenate(sizes)
    return table[table["bytes"] > 0].sort_values("rank", kind="stable", ignore_index=True)


def _live_at_peaks(outcome: Outcome) -> Iterator[tuple[tuple[str, str, str], Counts, Size]]:
    for phase in outcome.run.phases:
        for space in get_args(Space):
            for ledger in outcome.memory.ledgers(space):
                _, events = peak_of(ledger, in_phases((phase,)))
                live: defaultdict[Category, Size] = defaultdict(int)
                for event, contents in ledger.contents(events.tolist()):
                    for (category, _), size in contents.items():
                        live[category] = live[category] + size * (events == event)
                for category in (c for c in Category if c in live):
                    yield (phase, space, category.value), ledger.holders, live[category]
