"""An outcome as DataFrames."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import groupby
from typing import get_args

import numpy as np
import pandas as pd

from zsim.engine.garbage import collector_paused
from zsim.engine.records import CohortRecord, without_repeats
from zsim.io.errors import ScenarioError
from zsim.mesh import Counts
from zsim.model.breakdown import operator_rows
from zsim.program.operations import STEP_PHASES, Category, Size, Space
from zsim.result.levels import levels_table
from zsim.result.memory import in_phases, peak_of
from zsim.result.outcome import Outcome
from zsim.result.timeline import Choice, collectives_table, timeline_table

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


def operators(outcome: Outcome) -> pd.DataFrame:
    job = outcome.layouts[0].job
    own = {s.modules[0] for chunk in job.chunks for s in chunk.segments}
    places = {place for place, s in enumerate(job.model.segments) if s.modules[0] in own}
    rows = operator_rows(job.model, job.workload, job.cluster.device, places)
    return pd.DataFrame(rows).rename(columns={"calls": "count"})


def ownership(outcome: Outcome) -> pd.DataFrame:
    """On a mesh, the ranges are within the piece of a tensor that a rank computes with."""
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
    check_rows(span_count(outcome, np.array([checked_rank(outcome, rank)])), "collectives")
    return collectives_table(outcome, rank)


def timeline(
    outcome: Outcome, of_ranks: Counts | None = None, steady_phases: Collection[str] | None = None
) -> pd.DataFrame:
    """Every span of every rank, or of `of_ranks` alone, or in some phases of the steady step."""
    chosen = np.arange(outcome.job.cluster.ranks) if of_ranks is None else np.unique(of_ranks)
    check_rows(span_count(outcome, chosen, steady_phases), "timeline")
    return timeline_table(outcome, chosen, _passes_of(outcome, steady_phases), counted=False)


def distinct_spans(outcome: Outcome, of_ranks: Counts) -> pd.DataFrame:
    """The steady step's timeline, with a replayed pass only once and a `count` of its repeats."""

    def choose(cohort: CohortRecord) -> Mapping[int, int]:
        return without_repeats(cohort, cohort.passes_in(STEP_PHASES, outcome.steady_step))

    return timeline_table(outcome, np.unique(of_ranks), choose, counted=True)


def passes(outcome: Outcome) -> pd.DataFrame:
    """The steady step's forward and backward passes, on the first rank of each pipeline rank."""
    firsts = {cohort.pipeline_rank: cohort for cohort in reversed(outcome.run.cohorts)}
    times: dict[tuple[int, str, int, int], list[float]] = {}
    for stage, cohort in sorted(firsts.items()):
        for index in cohort.passes_in(STEP_PHASES, outcome.steady_step):
            if label := cohort.passes[index].label:  # A reference's forward lengthens the policy's.
                own = times.setdefault((stage, *label[:3]), cohort.edges[index : index + 2])
                own[1] = cohort.edges[index + 1]
    rows = [(*key, *edges) for key, edges in times.items()]
    columns = ["pipeline_rank", "kind", "micro_batch", "chunk", "start", "end"]
    return pd.DataFrame(rows, columns=columns)


def phases(outcome: Outcome, rank: int = 0) -> pd.DataFrame:
    """A row for each stretch that a rank spends in one phase, in order."""
    cohort = outcome.run.cohorts[outcome.run.cohort_of_rank[rank]]
    rows = []
    for moment, own in groupby(enumerate(cohort.passes), lambda p: (p[1].step, p[1].phase)):
        indices = [index for index, _ in own]
        rows.append((*moment, cohort.edges[indices[0]], cohort.edges[indices[-1] + 1]))
    return pd.DataFrame(rows, columns=["step", "phase", "start", "end"])


def levels(outcome: Outcome, space: str, holder: int) -> pd.DataFrame:
    """Bytes by category after each change, on a rank's device or in a node's host memory."""
    return levels_table(outcome.memory, space, holder)


def checked_rank(outcome: Outcome, rank: int) -> int:
    count = outcome.job.cluster.ranks
    if not isinstance(rank, int | np.integer) or not 0 <= rank < count:
        raise ScenarioError(f"there is no rank {rank!r}; the ranks are 0 to {count - 1}")
    return int(rank)


@collector_paused()
def memory(outcome: Outcome) -> pd.DataFrame:
    labels, holders, sizes = zip(*_live_at_peaks(outcome), strict=True)
    table = pd.DataFrame(labels, columns=["phase", "space", "category"])
    table = table.take(np.repeat(np.arange(len(labels)), list(map(len, holders))))
    table.insert(0, "rank", np.concatenate(holders))
    table["bytes"] = np.concatenate(sizes)
    return table[table["bytes"] > 0].sort_values("rank", kind="stable", ignore_index=True)


def _passes_of(outcome: Outcome, steady_phases: Collection[str] | None) -> Choice:
    def choose(cohort: CohortRecord) -> Mapping[int, int]:
        if steady_phases is None:
            return dict.fromkeys(range(len(cohort.passes)), 1)
        passes = cohort.passes_in({*steady_phases, *STEP_PHASES}, outcome.steady_step)
        return {index: 1 if cohort.passes[index].phase in steady_phases else 0 for index in passes}

    return choose


def span_count(
    outcome: Outcome, of_ranks: Counts, steady_phases: Collection[str] | None = None
) -> int:
    """The rows that `timeline` would have, but for the waits."""
    choose = _passes_of(outcome, steady_phases)
    numbers, counts = np.unique(outcome.run.cohort_of_rank[of_ranks], return_counts=True)
    spans = [
        sum(len(cohort.traces[index].spans) for index, count in choose(cohort).items() if count)
        for cohort in (outcome.run.cohorts[number] for number in numbers)
    ]
    return int(counts @ spans)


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


def check_rows(rows: int, table: str) -> None:
    if rows > MAX_ROWS:
        message = f"the {table} table would have {rows:,} rows and the limit is {MAX_ROWS:,}"
        raise ScenarioError(
            f"{message}; the plots and the other tables still work", "cluster.ranks"
        )
