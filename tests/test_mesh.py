"""Groups on a mesh, against the same grid built with NumPy's own reshape."""

from itertools import combinations, permutations

import numpy as np
import pytest

from zsim.mesh import DENSE_AXES, Footprint, Mesh, ParallelDims, RankGroup, footprint

SIZES = {"tensor": 2, "context": 3, "data": 4, "pipeline": 5}


@pytest.mark.parametrize("order", list(permutations(DENSE_AXES))[::5])
def test_groups_are_slices_of_the_grid(order):
    mesh = Mesh(120, ParallelDims(2, 3, 5, order=("expert", *order)))
    grid = np.arange(120).reshape([SIZES[axis] for axis in order], order="F")
    for axes in (axes for count in (1, 2, 3) for axes in combinations(order, count)):
        group = mesh.group(*axes)
        moved = np.moveaxis(grid, [order.index(axis) for axis in axes], range(-len(axes), 0))
        expected = sorted(sorted(row) for row in moved.reshape(-1, group.size).tolist())
        assert group.tiles(120).tolist() == expected
        for number, row in enumerate(expected):
            assert group.members(row[-1]).tolist() == row
            assert group.position_of(np.array(row)).tolist() == list(range(group.size))
            assert set(group.tile_of(np.array(row))) == {number}


def test_experts_see_the_same_ranks_through_a_second_grid():
    mesh = Mesh(32, ParallelDims(tensor=4, pipeline=2, expert=4, expert_tensor=2))
    found = [mesh.group(a).members(19).tolist() for a in ("expert_tensor", "expert", "expert_data")]
    assert found == [[18, 19], [17, 19, 21, 23], [19, 27]]


def test_a_group_splits_into_shards_and_replicas():
    shards, replicas = Mesh(32, ParallelDims(tensor=2, context=2)).group("context", "data").split(4)
    assert shards.members(1).tolist() == [1, 3, 5, 7]
    assert replicas.members(1).tolist() == [1, 9, 17, 25]


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        (RankGroup(4), (4, 4, 1, 1)),
        (RankGroup(12, 2), (12, 4, 3, 2)),
        (RankGroup(3, 8), (3, 1, 3, 8)),
        (RankGroup(6), (6, 4, 2, 2, True)),
        (RankGroup(6, 4).only(0, 1), (2, 2, 1, 1)),
        (RankGroup(6, 4).only(1, 2), (2, 1, 2, 4)),
    ],
)
def test_how_a_group_lies_on_three_nodes_of_eight(group, expected):
    assert footprint(group, 24, 8) == Footprint(*expected)
