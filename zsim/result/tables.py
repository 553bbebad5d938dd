"""An outcome as DataFrames."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd

from zsim.engine.records import CohortRecord
from zsim.errors import ScenarioError
from zsim.hardware.cluster import Counts
from zsim.program.operations import Category, Collective, Compute, Size
from zsim.result.memory import in_phases, peak_of
from zsim.result.outcome import Outcome

MAX_ROWS = 30_000_000


def ranks(outcome: Outcome) -> pd.DataFrame:
    return pd.DataFrame(outcome.rank_columns)


def parameters(outcome: Outcome) -> pd.DataFrame:
    number = {t: index for index, group in enumerate(outcome.job.groups) for t in group.tensors}
    rows = [
        (t.name, t.shape, t.elements, number[t], t.trainable, t.aliases)
        for t in outcome.job.model.tensors
    ]
    return pd.DataFrame(
        rows, columns=["name", "shape", "elements", "group", "trainable", "aliases"]
    )


def ownership(outcome: Outcome) -> pd.DataFrame:
    owners, copies = outcome.layout.ownership, outcome.layout.replica_group.size
    tensors = [t for t in outcome.job.model.tensors if t in owners]
    distinct = {placement: placement.pieces() for placement in set(owners.placements.values())}
    pieces = [distinct[owners[t]] for t in tensors]
    counts = np.array([len(p.rank) * copies for p in pieces])
    check_rows(int(counts.sum()), "ownership")
    shifts = np.arange(copies)[:, None] * owners.ranks
    return pd.DataFrame(
        {
            "parameter": np.repeat(np.array([t.name for t in tensors], dtype=object), counts),
            "start": np.concatenate([np.tile(p.start, copies) for p in pieces]),
            "stop": np.concatenate([np.tile(p.stop, copies) for p in pieces]),
            "stride": np.repeat([p.stride for p in pieces], counts),
            "rank": np.concatenate([(p.rank + shifts).ravel() for p in pieces]),
        }
    )


def collectives(outcome: Outcome) -> pd.DataFrame:
    program, first = outcome.run.program, outcome.run.cohorts[0]
    position = {op: i for passage in program for i, op in enumerate(passage.operations)}
    spans = [(s, s.operation) for s in first.spans if isinstance(s.operation, Collective)]
    rows = [
        (
            program[s.passage].step,
            program[s.passage].phase,
            op.op,
            op.bytes,
            op.root,
            op.group.size,
            s.start,
            s.end,
            op.name,
        )
        for s, op in sorted(spans, key=lambda pair: (pair[0].passage, position[pair[1]]))
    ]
    columns = ["step", "phase", "op", "bytes", "root", "group_size", "start", "end", "name"]
    return pd.DataFrame(rows, columns=columns).astype({"root": "Int64", "bytes": "int64"})


def timeline(outcome: Outcome, of_ranks: Counts | None = None) -> pd.DataFrame:
    """Every span of every rank, or of `of_ranks` alone."""
    cohorts = outcome.run.cohorts
    seats = [
        np.flatnonzero(np.isin(c.ranks, c.ranks if of_ranks is None else of_ranks)) for c in cohorts
    ]
    check_rows(
        sum(len(own) * len(c.spans) for c, own in zip(cohorts, seats, strict=True)), "timeline"
    )
    parts = [
        _cohort_spans(outcome, c, own) for c, own in zip(cohorts, seats, strict=True) if len(own)
    ]
    return pd.concat(parts).sort_values(
        ["rank", "start", "stream"], kind="stable", ignore_index=True
    )


def memory(outcome: Outcome) -> pd.DataFrame:
    table = pd.concat(_live_at_peaks(outcome))
    return table[table["bytes"] > 0].sort_values("rank", kind="stable", ignore_index=True)


def _cohort_spans(outcome: Outcome, cohort: CohortRecord, seats: Counts) -> pd.DataFrame:
    labels, starts, ends = [], [], []
    for span in cohort.spans:
        op, passage = span.operation, outcome.run.program[span.passage]
        name = f"{op.op} {op.name}" if isinstance(op, Collective) else op.name
        own_end = span.own_ends(cohort.ranks)[seats]
        kind = "compute" if isinstance(op, Compute) else "transfer"
        for part, start, end in (
            ("wait", span.arrived, span.start),
            (kind, span.start, own_end),
            ("wait", own_end, span.left),
        ):
            if np.any(end > start):
                labels.append((op.stream, passage.step, passage.phase, part, name))
                starts.append(np.broadcast_to(start, len(seats)))
                ends.append(np.broadcast_to(end, len(seats)))
    table = pd.DataFrame(labels, columns=["stream", "step", "phase", "kind", "name"])
    table = table.loc[table.index.repeat(len(seats))]
    table.insert(0, "rank", np.tile(cohort.ranks[seats], len(labels)))
    table = table.assign(start=np.concatenate(starts), end=np.concatenate(ends))
    return table[table["end"] - table["start"] > 1e-12]


def _live_at_peaks(outcome: Outcome) -> Iterator[pd.DataFrame]:
    for phase in outcome.run.phases:
        for space, ledgers in outcome.memory.ledgers.items():
            for ledger in ledgers:
                events = peak_of(ledger, in_phases((phase,))).event
                live: defaultdict[Category, Size] = defaultdict(int)
                for event, contents in ledger.contents(events.tolist()):
                    for (category, _), size in contents.items():
                        live[category] = live[category] + size * (events == event)
                labels = {"rank": ledger.holders, "phase": phase, "space": space}
                for category in (c for c in Category if c in live):
                    yield pd.DataFrame(
                        labels | {"category": category.value, "bytes": live[category]}
                    )


def check_rows(rows: int, table: str) -> None:
    if rows > MAX_ROWS:
        message = f"the {table} table would have {rows:,} rows and the limit is {MAX_ROWS:,}"
        raise ScenarioError(
            f"{message}; the plots and the other tables still work", "cluster.ranks"
        )
