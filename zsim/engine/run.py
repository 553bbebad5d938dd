"""Runs a program on a cluster."""

from functools import cache, partial

import numpy as np
import simpy

from zsim.engine.cohort import Cohort, World
from zsim.engine.folding import cohort_of_rank
from zsim.engine.records import Run
from zsim.engine.rendezvous import Rendezvous
from zsim.errors import ScenarioError
from zsim.hardware.cluster import Cluster, RankGroup
from zsim.hardware.collectives import collective_cost
from zsim.program.operations import Collective, Program, Work

MAX_OPERATIONS = 10_000_000


def run(program: Program, cluster: Cluster, fold: bool = True) -> Run:
    """Without `fold` every rank has a process of its own, which gives the same records."""
    groups = _groups(program)
    cohorts = cohort_of_rank(cluster, program, groups) if fold else np.arange(cluster.ranks)
    count = int(cohorts.max()) + 1
    check_size(count * sum(len(passage.operations) for passage in program))
    env = simpy.Environment()
    world = World(
        env,
        program,
        cluster,
        Rendezvous(env, cohorts, groups),
        cache(partial(collective_cost, cluster)),
    )
    world.cohorts += [Cohort(world, n, np.flatnonzero(cohorts == n)) for n in range(count)]
    for cohort in world.cohorts:
        env.process(cohort.compute_stream())
    env.run()
    world.rendezvous.check_none_stuck()
    records = tuple(cohort.record for cohort in world.cohorts)
    # The clock may have run on to a timer that a change in bandwidth made obsolete.
    return Run(program, records, max(span.left for r in records for span in r.spans))


def check_size(operations: int) -> None:
    if operations > MAX_OPERATIONS:
        raise ScenarioError(
            f"this needs {operations:,} or more simulated operations and the limit is "
            f"{MAX_OPERATIONS:,}; use fewer steps, micro-batches or stragglers, or no jitter",
            "training",
        )


def _groups(program: Program) -> set[RankGroup]:
    lists = {id(passage.operations): passage.operations for passage in program}.values()
    return {
        op.group if isinstance(op, Collective) else op.together
        for operations in lists
        for op in operations
        if isinstance(op, Collective | Work)
    }
