"""Runs a program on a cluster."""

from functools import cache, partial

import numpy as np

from zsim.engine.deadlock import deadlock
from zsim.engine.folding import Folding, fold_ranks
from zsim.engine.garbage import collector_paused
from zsim.engine.isolation import Listing, isolated_passes
from zsim.engine.records import CohortRecord, Run
from zsim.engine.replay import Replayer
from zsim.engine.streams import Events, Streams, World
from zsim.errors import ScenarioError
from zsim.hardware.cluster import Cluster
from zsim.hardware.collectives import collective_cost
from zsim.program.operations import Pass, Program
from zsim.progress import Task, working

MAX_OPERATIONS = 10_000_000
"""Over all cohorts. A replayed pass counts as one."""
Casts = list[tuple[int, ...]]
"""For each pass, the cohorts that replay it together; none where it is simulated in full."""


@collector_paused()
def run(program: Program, cluster: Cluster, fold: bool = True, replay: bool = True) -> Run:
    """Without `fold` every rank has a process, and without `replay` every pass is simulated.

    Neither changes the outcome.
    """
    stages: list[list[Pass]] = [[] for _ in range(cluster.degrees.pipeline)]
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
    with working("simulating", sum(len(record.passes) for record in records)) as task:
        size = 0
        for streams, record in zip(world.cohorts, records, strict=True):
            own = [listings[id(each.operations)] for each in record.passes]
            casts, operations = _casts(
                replayer, streams.number, own, isolated[record.pipeline_rank]
            )
            check_size(size := size + operations)
            world.env.process(_live(streams, record, casts, replayer, task))
        world.env.run()
    if world.meetings:
        raise deadlock(world, records)
    # The clock may have run on to a timer that a change in bandwidth made obsolete.
    ends = [record.edges[-1] for record in records] + [s.last_end for s in world.cohorts]
    return Run(program, tuple(records), cohorts, max(ends))


def check_size(operations: int) -> None:
    if operations > MAX_OPERATIONS:
        raise ScenarioError(
            f"this needs {operations:,} or more simulated operations and the limit is "
            f"{MAX_OPERATIONS:,}; use fewer steps, micro-batches or stragglers, or no jitter",
            "training",
        )


def _casts(
    replayer: Replayer, cohort: int, listings: list[Listing], isolated: list[bool]
) -> tuple[Casts, int]:
    """Also how many operations the cohort will simulate."""
    pairs = list(zip(listings, isolated, strict=True))
    of = {each: replayer.cast_of(each, cohort) for each, alone in set(pairs) if alone}
    casts = [of[each] if alone else () for each, alone in pairs]
    live = sum(1 if cast else each.size for each, cast in zip(listings, casts, strict=True))
    return casts, live + sum(each.size for each, cast in of.items() if cast)


def _live(
    streams: Streams, record: CohortRecord, casts: Casts, replayer: Replayer, task: Task
) -> Events:
    """The SimPy process of a cohort."""
    for index, (current, cast) in enumerate(zip(record.passes, casts, strict=True)):
        if cast:
            trace = yield replayer.replay(current, index, streams.number, cast)
        else:
            yield from streams.perform(current, index)
            trace = streams.trace
        record.traces.append(trace)
        record.edges.append(streams.env.now)
        task.done += 1
