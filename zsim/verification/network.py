"""The ranks of a sharded run, what each owns, and sums over their groups."""

from functools import cache

import numpy as np

from zsim.frameworks.layout import Layout
from zsim.hardware.cluster import RankGroup
from zsim.program.operations import Collective
from zsim.verification.problem import Places, Problem
from zsim.verification.rules import Values


class Network:
    """Every array here and in its users has a row per rank. NaN marks what a rank does not hold."""

    def __init__(self, problem: Problem, layout: Layout) -> None:
        self.layout, self.ranks = layout, layout.job.cluster.ranks
        self.places = cache(problem.places)
        owned = np.zeros((layout.ownership.ranks, problem.size), dtype=bool)
        for tensor, span in problem.spans.items():
            if tensor in layout.ownership:
                starts, stops, ranks, stride = layout.ownership[tensor].pieces()
                for start, stop, rank in zip(starts, stops, ranks, strict=True):
                    owned[rank, span][start:stop:stride] = True
        self.owned = np.tile(owned, (layout.replica_group.size, 1))

    def carried(self, collective: Collective) -> Places:
        places = self.places(collective.tensors)
        if collective.owners is None:
            return places
        return places[self.owned[list(collective.owners)][:, places].any(axis=0)]

    def sum(self, values: Values, group: RankGroup) -> Values:
        tiles = self.ranks // (group.size * group.stride)
        tiled = values.reshape(tiles, group.size, group.stride, *values.shape[1:])
        total = tiled.sum(axis=1, keepdims=True)
        return np.broadcast_to(total, tiled.shape).reshape(values.shape).copy()

    def from_owners(self, values: Values, places: Places, group: RankGroup) -> Values:
        """`values` are those at `places`. Owners keep their own, and the others get theirs."""
        owned = self.owned[:, places]
        arrived = self.sum(owned * 1.0, group) > 0
        sent = self.sum(np.where(owned, values, 0.0), group)
        return np.where(arrived & ~owned, sent, values)
