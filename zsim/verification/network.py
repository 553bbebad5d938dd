"""The ranks of one stage, what each holds and owns, and sums over their groups."""

from collections import defaultdict
from functools import cache

import numpy as np
from numpy.typing import NDArray

from zsim.mesh import Counts, RankGroup
from zsim.model.tensors import Tensor
from zsim.program.operations import Collective
from zsim.verification import pieces
from zsim.verification.pieces import Layouts
from zsim.verification.problem import Flat, Places, Problem
from zsim.verification.rules import Values


class Network(Flat):
    """Every array here and in its users has a row per rank, and a column per element of one
    rank's pieces. NaN marks what a rank does not hold.
    """

    def __init__(self, problem: Problem, layouts: Layouts) -> None:
        self.layouts, self.job = layouts, layouts[0].job
        self.layout_of = {t: layout for layout in layouts for t in layout.job.model.tensors}
        super().__init__(tuple(self.layout_of))
        self.trainable = tuple(t for t in self.spans if t.trainable)
        mesh = self.job.mesh
        self.ranks = ranks = mesh.ranks_of(self.job.pipeline_rank)
        self.members = cache(self._members)
        shape = len(ranks), self.size
        self.in_whole = np.zeros(shape, dtype=np.intp)
        """Each element's place in the problem's vector."""
        self.first, self.counted, self.owned = np.zeros((3, *shape), dtype=bool)
        """The first copy in a layer group; the first in the model; whose state a rank keeps."""
        sources = defaultdict(list)
        for tensor, span in self.spans.items():
            start = problem.named[pieces.original(tensor).name].start
            self.in_whole[:, span] = start + pieces.elements_in_whole(tensor, mesh, ranks)
            self.first[:, span] = pieces.is_first_copy(tensor, mesh, ranks)[:, None]
            self.counted[:, span] = self.first[:, span] & (not tensor.copy_of)
            self.owned[:, span] = self._owned(tensor)
            alone = tensor.partial_gradient
            sources[RankGroup(1) if alone else pieces.layer_group(tensor, mesh)].append(tensor)
        self.sources = {group: self.places(tuple(own)) for group, own in sources.items()}
        """The ranks whose tokens a layer's own collectives bring into these gradients."""

    def positions(self, group: RankGroup) -> Counts:
        return group.position_of(self.ranks)

    def carried(self, collective: Collective) -> Places:
        places = self.places(collective.tensors)
        if collective.owners is None or not collective.tensors:
            return places
        shard = self.layout_of[collective.tensors[0]].shard_group
        rows = np.isin(self.positions(shard), collective.owners)
        return places[self.owned[:, places][rows].any(axis=0)]

    def sum(self, values: Values, group: RankGroup) -> Values:
        """Over the group's members in this stage."""
        tiles, tile_of = self.members(group)
        total: Values = values[tiles].sum(axis=1)[tile_of]
        return total

    def from_owners(self, values: Values, places: Places, group: RankGroup) -> Values:
        """`values` are those at `places`. Owners keep their own, and the others get theirs."""
        owned = self.owned[:, places]
        arrived = self.sum(owned * 1.0, group) > 0
        sent = self.sum(np.where(owned, values, 0.0), group)
        return np.where(arrived & ~owned, sent, values)

    def _members(self, group: RankGroup) -> tuple[Places, Places]:
        """The rows of each tile, and each row's tile."""
        tiles, tile_of = np.unique(group.tile_of(self.ranks), return_inverse=True)
        return np.argsort(tile_of, kind="stable").reshape(len(tiles), -1), tile_of

    def _owned(self, tensor: Tensor) -> NDArray[np.bool_]:
        layout = self.layout_of[tensor]
        owned = np.zeros((layout.ownership.ranks, tensor.elements), dtype=bool)
        if tensor in layout.ownership:
            starts, stops, owners, stride = layout.ownership[tensor].pieces()
            for start, stop, owner in zip(starts, stops, owners, strict=True):
                owned[owner, start:stop:stride] = True
        return owned[self.positions(layout.shard_group)]
