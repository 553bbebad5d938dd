"""An epoch's time, from the simulated steps of a few shapes and from who waits for whom."""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zsim.hardware.cluster import Cluster
from zsim.mesh import Mesh
from zsim.parallel.schedules import Pipeline
from zsim.parallel.uneven import pipeline_costs
from zsim.program.operations import Collective, Pass
from zsim.samples.batches import Batches

_WIDEST_RATIO = 3
"""Neighbouring shapes that are simulated differ by at most this factor in tokens."""
_TAIL = 0.01
"""This share of the micro-batches may be smaller than the smallest that is simulated."""


class Epoch(NamedTuple):
    """These are one epoch's figures over all ranks, as means over its shuffles."""

    steps: int
    seconds: float
    real_tokens: int
    computed_tokens: int
    largest_micro_batch_tokens: int
    slowest_tokens: int
    """The busiest rank's tokens, summed over the points at which ranks wait for each other."""
    waiting_seconds: float
    """The mean rank waits this long for ranks, or pipeline stages, with longer samples."""
    padding_seconds: float
    """It computes this long on padding, and on samples that are repeated to even out the ranks."""


class Stragglers(NamedTuple):
    """A straggler slows only its own micro-batches, so the job is also timed without any."""

    shares: NDArray[np.float64]
    """Each data rank has this share of the worst one's delay."""
    seconds_at: Callable[[int], float]
    update: float


def slow_shares(cluster: Cluster) -> NDArray[np.float64]:
    """Return each data rank's delay by its slowest device, as a share of the worst."""
    delays, data = np.zeros(cluster.mesh.size("data")), cluster.mesh.coordinates("data")
    for rank, pace in cluster.stragglers.items():
        delays[data[rank]] = max(delays[data[rank]], pace - 1)
    return delays / float(delays.max())


def lockstep_ranks(step: Iterable[Pass], mesh: Mesh, micro_batches: int) -> int:
    """Return how many data ranks meet in every micro-batch of this step, and not just once.

    The step's first forward and last backward may hold what is exchanged once a step.
    """
    ordinary = (("F", micro_batches - 1), *((kind, 0) for kind in "BIW"))
    lists = {id(p.operations): p.operations for p in step if p.label and p.label[:2] in ordinary}
    groups = {op.group for own in lists.values() for op in own if isinstance(op, Collective)}
    data = mesh.coordinates("data")
    most = max((len(set(data[group.members(0)].tolist())) for group in groups), default=1)
    return math.gcd(most, mesh.size("data"))


def simulated_tokens(batches: Batches) -> list[int]:
    """Return the sizes of the micro-batches to simulate, in geometric steps around the mean."""
    small = batches.rounded(float(np.quantile(batches.tokens, _TAIL, method="lower")))
    sizes = {batches.typical, batches.largest}
    for low, high in pairwise((min(small, batches.typical), batches.typical, batches.largest)):
        steps = math.ceil(math.log(high / low, _WIDEST_RATIO))
        sizes.update(map(batches.rounded, np.geomspace(low, high, steps + 1).round()))
    return sorted(sizes)


def epoch_of(
    batches: Batches,
    pipeline: Pipeline,
    lockstep: int,
    seconds_at: Callable[[int], float],
    update: float,
    compute_share: float,
    stragglers: Stragglers | None = None,
) -> Epoch:
    """Return the epoch's figures.

    `seconds_at` simulates a step whose micro-batches all have so many tokens, and `update` is the
    part of it that does not depend on them. `compute_share` of a mean step is its passes' compute.
    """
    tokens, sizes, shuffles = batches.tokens, simulated_tokens(batches), len(batches.tokens)

    def costs(step_at: Callable[[int], float], once: float) -> NDArray[np.float64]:
        each = [(step_at(size) - once) / pipeline.micro_batches for size in sizes]
        return np.asarray(np.interp(tokens, sizes, each))

    own, updates = costs(seconds_at, update), batches.steps * update
    alone = float(own.mean(axis=2).sum()) / shuffles + updates
    if stragglers:
        own += (1 - stragglers.shares) * (costs(*stragglers[1:]) - own)
    together = _slowest(own, lockstep, pipeline, stalls=pipeline.ranks > 1) + updates
    computed = round(tokens.sum() / shuffles)
    return Epoch(
        batches.steps,
        together,
        batches.real_tokens,
        computed,
        round(tokens.max(axis=(1, 2)).mean()),
        round(_slowest(tokens, lockstep, pipeline, stalls=False)),
        max(0.0, together - alone),
        min(alone, together) * compute_share * max(0.0, 1 - batches.real_tokens / computed),
    )


def _slowest(costs: NDArray[Any], lockstep: int, pipeline: Pipeline, stalls: bool) -> float:
    """Return an epoch's cost, from that of each shuffle, micro-batch and rank.

    Groups of `lockstep` ranks meet in every micro-batch, and all ranks at a step's end.
    """
    (shuffles, count, _), each = costs.shape, pipeline.micro_batches
    by_group = costs.reshape(shuffles, count, -1, lockstep).max(axis=3)
    whole = np.pad(by_group, ((0, 0), (0, -count % each), (0, 0)))  # The last step may be short.
    steps = np.moveaxis(whole.reshape(shuffles, -1, each, by_group.shape[2]), 2, 0)
    by_step = pipeline_costs(pipeline, steps) if stalls else steps.sum(axis=0)
    return float(by_step.max(axis=2).sum() / shuffles)
