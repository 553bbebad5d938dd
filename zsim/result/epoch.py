"""An epoch's time, from the simulated steps of a few shapes and from who waits for whom."""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from zsim.hardware.cluster import Durations
from zsim.mesh import Mesh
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
    """The mean rank waits this long for ranks with longer samples."""
    padding_seconds: float
    """It computes this long on padding, and on samples that are repeated to even out the ranks."""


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


def step_seconds(
    batches: Batches, lockstep: int, seconds_at: Callable[[int], float], update: float
) -> tuple[Durations, Durations]:
    """Return each drawn step's seconds, and the mean rank's if it waited for no other.

    `seconds_at` simulates a step whose micro-batches all have so many tokens, and `update` is the
    part of it that does not depend on them. Both results are by shuffle and step.
    """
    sizes, accumulation = simulated_tokens(batches), batches.loader.accumulation
    costs = [(seconds_at(size) - update) / accumulation for size in sizes]
    own = np.interp(np.arange(batches.largest + 1), sizes, costs)[batches.tokens]
    starts = np.arange(0, own.shape[1], accumulation)
    alone = np.add.reduceat(own.mean(axis=2), starts, axis=1)
    return batches.slowest(own, lockstep) + update, alone + update


def epoch_of(
    batches: Batches,
    lockstep: int,
    seconds_at: Callable[[int], float],
    update: float,
    compute_share: float,
) -> Epoch:
    """Return the epoch. `compute_share` of a mean step is the compute of its passes."""
    together, alone = (
        float(each.sum(axis=1).mean())
        for each in step_seconds(batches, lockstep, seconds_at, update)
    )
    tokens, shuffles = batches.tokens, len(batches.tokens)
    computed = round(tokens.sum() / shuffles)
    return Epoch(
        batches.steps,
        together,
        batches.real_tokens,
        computed,
        round(tokens.max(axis=(1, 2)).mean()),
        round(batches.slowest(tokens, lockstep).sum() / shuffles),
        max(0.0, together - alone),
        alone * compute_share * max(0.0, 1 - batches.real_tokens / computed),
    )
