"""Runs a program on a cluster, and says why if it deadlocks."""

from collections import defaultdict
from functools import cache, partial
from itertools import count
from operator import attrgetter

import numpy as np

from zsim.engine.folding import Folding, fold_ranks
from zsim.engine.garbage import collector_paused
from zsim.engine.records import CohortRecord, Run
from zsim.engine.replay import PassSummary, Replayer, isolated_passes
from zsim.engine.steady_state import Cursor, CycleSkipper
from zsim.engine.streams import Arrivals, Events, Streams, World
from zsim.hardware.cluster import Cluster
from zsim.hardware.collectives import collective_cost
from zsim.io.errors import DeadlockError, ScenarioError, ranks_named
from zsim.io.progress import Task, working
from zsim.program.operations import Collective, Message, Pass, Program, Timed

MAX_OPERATIONS = 10_000_000
"""This limits the sum over all cohorts. A replayed pass counts as one."""


@collector_paused()
def run(program: Program, cluster: Cluster, fold: bool = True, replay: bool = True) -> Run:
    """Simulate a program and return its record, or raise a `DeadlockError`.

    Without `fold` every rank has a process, and without `replay` every pass is simulated in full.
    Neither changes the outcome.
    """
    stages: list[list[Pass]] = [[] for _ in range(cluster.dims.pipeline)]
    for each in program:
        stages[each.pipeline_rank].append(each)
    lists = {id(each.operations): each.operations for each in program}
    summaries = {key: PassSummary(operations) for key, operations in lists.items()}
    masks = (each.ranks for each in program if each.ranks is not None)
    groups = {group for summary in summaries.values() for group in summary.groups}
    uneven = (op for summary in summaries.values() for op in summary.uneven)
    cohorts = fold_ranks(cluster, masks, groups, uneven) if fold else np.arange(cluster.ranks)
    folding = Folding(cluster, cohorts)
    records = [
        CohortRecord(ranks, stage, stages[stage])
        for ranks, stage in zip(folding.ranks, folding.pipeline_ranks, strict=True)
    ]
    world = World(cluster, folding, cache(partial(collective_cost, cluster)))
    replayer = Replayer(world)
    replay = replay and not cluster.jitter
    isolated = [isolated_passes(own, summaries) if replay else [False] * len(own) for own in stages]
    cursors, size = [], 0
    for streams, record in zip(world.cohorts, records, strict=True):
        cursor, operations = _new_cursor(streams, record, summaries, isolated, replayer)
        check_size(size := size + operations)
        cursors.append(cursor)
    cycles = CycleSkipper(cursors) if replay and len(cursors) == len(stages) > 1 else None
    with working("simulating", sum(len(record.passes) for record in records)) as task:
        for cursor in cursors:
            skipper = cycles if cursor is cursors[0] else None
            world.env.process(_run_cohort(cursor, replayer, skipper, task))
        world.env.run()
    # The clock may have run on to a timer that a change in bandwidth made obsolete.
    ends = [max(c.record.edges[-1], c.streams.last_end) + c.fill_in() for c in cursors]
    if world.rendezvous:
        raise _deadlock(world, records)
    return Run(program, tuple(records), cohorts, max(ends))


def check_size(operations: int) -> None:
    """Raise a `ScenarioError` if so many operations are too many to simulate."""
    if operations > MAX_OPERATIONS:
        raise ScenarioError(
            f"this needs {operations:,} or more simulated operations and the limit is "
            f"{MAX_OPERATIONS:,}; use fewer steps, micro-batches, stragglers or slow nodes, "
            "or no jitter",
            "training",
        )


def _new_cursor(
    streams: Streams,
    record: CohortRecord,
    summaries: dict[int, PassSummary],
    isolated: list[list[bool]],
    replayer: Replayer,
) -> tuple[Cursor, int]:
    """Return a cohort's cursor, and how many operations it will simulate."""
    numbers: defaultdict[tuple[int, bool, int], int] = defaultdict(count().__next__)
    lists, masks = (
        map(id, map(attrgetter(name), record.passes)) for name in ("operations", "ranks")
    )
    keys = zip(lists, isolated[record.pipeline_rank], masks, strict=True)
    kinds = np.fromiter(map(numbers.__getitem__, keys), np.int64)
    by_kind, operations = [], 0
    for (key, alone, _), times in zip(numbers, np.bincount(kinds).tolist(), strict=True):
        by_kind.append(replayer.replay_group_of(summaries[key], streams.number) if alone else ())
        operations += summaries[key].size + times if by_kind[-1] else summaries[key].size * times
    return Cursor(streams, record, [by_kind[kind] for kind in kinds.tolist()], kinds), operations


def _run_cohort(
    cursor: Cursor, replayer: Replayer, cycles: CycleSkipper | None, task: Task
) -> Events:
    """Run a cohort's passes in order, as its SimPy process."""
    streams, record, replay_groups = cursor.streams, cursor.record, cursor.replay_groups
    while (index := cursor.position) < len(replay_groups):
        current = record.passes[index]
        if replay_group := replay_groups[index]:
            if cycles and current.label and current.label.starts_micro_batch:
                task.done += cycles.skip_ahead(streams.env.now)
            trace = yield replayer.replay(current, index, streams.number, replay_group)
        else:
            yield from streams.perform(current, index)
            trace = streams.trace
        record.traces.append(trace)
        record.edges.append(streams.env.now)
        cursor.position += 1
        task.done += 1


def _deadlock(world: World, records: list[CohortRecord]) -> DeadlockError:
    """Return an error that blames a call that a finished rank skipped, or the earliest open one."""

    def absent_from(arrivals: Arrivals) -> set[int]:
        return set(arrivals[0][1].peers) - {cohort.number for cohort, _ in arrivals}

    def blame_order(arrivals: Arrivals) -> tuple[bool, int]:
        (cohort, span), absent = arrivals[0], absent_from(arrivals)
        traces = [*records[cohort.number].traces, cohort.trace]
        running = all(len(records[n].traces) < len(records[n].passes) for n in absent)
        return running, next(i for i, trace in enumerate(traces) if span in trace.spans)

    def ranks_in(cohorts: set[int]) -> list[int]:
        found: list[int] = np.sort(np.concatenate([records[n].ranks for n in cohorts])).tolist()
        return found

    arrivals = min(world.rendezvous.values(), key=blame_order)
    operation, missing = arrivals[0][1].operation, absent_from(arrivals)
    present, absent = ranks_in({cohort.number for cohort, _ in arrivals}), ranks_in(missing)
    if isinstance(operation, Message):
        answer = "receives" if operation.op == "send" else "sends"
        elsewhere = [
            span.operation
            for others in world.rendezvous.values()
            for cohort, span in others
            if cohort.number in missing
        ]
        why = f"pipeline rank {operation.peer} ({ranks_named(absent)}) never {answer} it"
        why += f", because it waits in {_call(elsewhere[0])}." if elsewhere else "."
    else:
        why = f"never on {ranks_named(absent)}. Every rank must make this call."
    return DeadlockError(
        f"deadlock in {_call(operation)}: it is called on {ranks_named(present)} and {why}",
        collective=operation.name,
        absent=absent,
    )


def _call(operation: Timed) -> str:
    op = f"{operation.op} " if isinstance(operation, Collective) else ""
    return f"{op}'{operation.name}'"
