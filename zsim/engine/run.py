"""Runs a program on a cluster."""

from collections import defaultdict
from functools import cache, partial
from itertools import count
from operator import attrgetter

import numpy as np

from zsim.engine.cycles import Course, Cycles
from zsim.engine.deadlock import deadlock
from zsim.engine.folding import Folding, fold_ranks
from zsim.engine.garbage import collector_paused
from zsim.engine.isolation import Listing, isolated_passes
from zsim.engine.records import CohortRecord, Run
from zsim.engine.replay import Replayer
from zsim.engine.streams import Events, Streams, World
from zsim.hardware.cluster import Cluster
from zsim.hardware.collectives import collective_cost
from zsim.io.errors import ScenarioError
from zsim.io.progress import Task, working
from zsim.program.operations import Pass, Program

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
    listings = {key: Listing(operations) for key, operations in lists.items()}
    masks = (each.ranks for each in program if each.ranks is not None)
    groups = {group for listing in listings.values() for group in listing.groups}
    cohorts = fold_ranks(cluster, masks, groups) if fold else np.arange(cluster.ranks)
    folding = Folding(cluster, cohorts)
    records = [
        CohortRecord(ranks, stage, stages[stage])
        for ranks, stage in zip(folding.ranks, folding.pipeline_ranks, strict=True)
    ]
    world = World(cluster, folding, cache(partial(collective_cost, cluster)))
    replayer = Replayer(world)
    isolated = [
        isolated_passes(passes, listings)
        if replay and not cluster.jitter
        else [False] * len(passes)
        for passes in stages
    ]
    courses, size = [], 0
    for streams, record in zip(world.cohorts, records, strict=True):
        course, operations = _plan(streams, record, listings, isolated, replayer)
        check_size(size := size + operations)
        courses.append(course)
    has_cycles = replay and not cluster.jitter and len(courses) == len(stages) > 1
    cycles = Cycles(courses) if has_cycles else None
    with working("simulating", sum(len(record.passes) for record in records)) as task:
        for course in courses:
            world.env.process(
                _live(course, replayer, cycles if course is courses[0] else None, task)
            )
        world.env.run()
    # The clock may have run on to a timer that a change in bandwidth made obsolete.
    ends = [max(c.record.edges[-1], c.streams.last_end) + c.fill_in() for c in courses]
    if world.meetings:
        raise deadlock(world, records)
    return Run(program, tuple(records), cohorts, max(ends))


def check_size(operations: int) -> None:
    """Raise a `ScenarioError` if so many operations are too many to simulate."""
    if operations > MAX_OPERATIONS:
        raise ScenarioError(
            f"this needs {operations:,} or more simulated operations and the limit is "
            f"{MAX_OPERATIONS:,}; use fewer steps, micro-batches or stragglers, or no jitter",
            "training",
        )


def _plan(
    streams: Streams,
    record: CohortRecord,
    listings: dict[int, Listing],
    isolated: list[list[bool]],
    replayer: Replayer,
) -> tuple[Course, int]:
    """Return a cohort's cursor, and how many operations it will simulate."""
    numbers: defaultdict[tuple[int, bool, int], int] = defaultdict(count().__next__)
    lists, masks = (
        map(id, map(attrgetter(name), record.passes)) for name in ("operations", "ranks")
    )
    keys = zip(lists, isolated[record.pipeline_rank], masks, strict=True)
    kinds = np.fromiter(map(numbers.__getitem__, keys), np.int64)
    casts, operations = [], 0
    for (key, alone, _), times in zip(numbers, np.bincount(kinds).tolist(), strict=True):
        casts.append(replayer.cast_of(listings[key], streams.number) if alone else ())
        operations += listings[key].size + times if casts[-1] else listings[key].size * times
    return Course(streams, record, [casts[kind] for kind in kinds.tolist()], kinds), operations


def _live(course: Course, replayer: Replayer, cycles: Cycles | None, task: Task) -> Events:
    """Run a cohort's passes in order, as its SimPy process."""
    streams, record, casts = course.streams, course.record, course.casts
    while (index := course.position) < len(casts):
        current = record.passes[index]
        if cast := casts[index]:
            if cycles and current.label and current.label.starts_micro_batch:
                task.done += cycles.look(streams.env.now)
            trace = yield replayer.replay(current, index, streams.number, cast)
        else:
            yield from streams.perform(current, index)
            trace = streams.trace
        record.traces.append(trace)
        record.edges.append(streams.env.now)
        course.position += 1
        task.done += 1
