"""Each algorithm's hops and bytes, counted by hand on links with round numbers."""

import numpy as np
import pytest

from zsim.hardware.cluster import Cluster
from zsim.hardware.collectives import EQUAL, Shares, among_replicas, collective_cost, within_group
from zsim.hardware.devices import Fabric, Link, Storage
from zsim.hardware.presets import NODES
from zsim.mesh import RankGroup

NODE, ALL, ONE_A_NODE = RankGroup(8), RankGroup(32), RankGroup(4, 8)
RINGS, FAST = {"rings_only": True}, {"bandwidth": 1e30}
SLOW_HOPS = {"latency": 100}


def machines(inside=(), between=(), ranks=32, **fabric):
    """Return nodes of eight whose links each move one byte a second, unless told otherwise."""
    plain = {"bandwidth": 1, "latency": 0, "efficiency": 1, "tree_efficiency": 1}
    links = (Link(**plain | dict(link)) for link in (inside, between))
    return Cluster(NODES["cpu"].device, ranks, 8, *links, 1, 1, Storage(), fabric=Fabric(**fabric))


def cost(op, group, *links, size=1, shares=EQUAL, **keys):
    return collective_cost(machines(*links, **keys), op, size, group, shares)


@pytest.mark.parametrize(
    ("op", "group", "fabric", "inside", "between"),
    [
        ("all_gather", NODE, {}, 7, 0),
        ("all_reduce", NODE, {}, 14, 0),
        ("broadcast", NODE, {}, 7, 0),
        ("all_to_all", NODE, {}, 1, 0),
        ("shift", NODE, {}, 1, 0),
        ("all_gather", ALL, {}, 0, 31),
        ("all_reduce", ALL, RINGS, 0, 62),
        ("all_reduce", ALL, {}, 14, 4),  # Up and down a chain of 8 and a tree of depth 2.
        ("reduce", ALL, {}, 28, 3),
        ("all_to_all", ALL, {}, 1, 24),
        ("send", ALL, {}, 0, 1),
        ("all_gather", ONE_A_NODE, {}, 0, 2),
        ("all_gather", ONE_A_NODE, RINGS, 0, 3),
    ],
)
def test_an_empty_buffer_costs_its_start_and_its_hops(op, group, fabric, inside, between):
    near = {"latency": 0.75, "fence_seconds": 0.25, "start_seconds": 0.5}
    far = {"latency": 100, "start_seconds": 10_000}
    start = 10_000 if between else 0.5
    assert cost(op, group, near, far, size=0, **fabric).seconds == start + inside + 100 * between


@pytest.mark.parametrize(("nodes", "depth"), [(2, 1), (3, 2), (4, 2), (5, 3)])
def test_a_tree_is_as_deep_as_the_logarithm_of_the_nodes(nodes, depth):
    found = cost("all_gather", RankGroup(nodes, 8), {}, SLOW_HOPS, size=0, ranks=8 * nodes)
    assert found.seconds == 100 * depth


def test_a_group_of_one_costs_nothing():
    assert cost("all_reduce", RankGroup(1), {"start_seconds": 1}).seconds == 0


@pytest.mark.parametrize("op", ["broadcast", "send"])
def test_the_slower_link_is_named_and_sets_the_time(op):
    half = {"bandwidth": 0.5}
    assert cost(op, ALL, half, {})[1:] == (2, "intra_node")
    assert cost(op, ALL, {}, half)[1:] == (2, "inter_node")
    assert cost(op, RankGroup(4, 4), {"bandwidth": 0.1}, {})[1:] == (10, "intra_node")
    assert cost(op, ONE_A_NODE, half, {"bandwidth": 16})[1:] == (0.5, "inter_node")


def test_trees_trade_bytes_for_hops():
    """A tree's inner node sends the buffer up and down, which is twice its bytes."""
    tree = SLOW_HOPS | {"tree_efficiency": 0.5}
    assert cost("all_reduce", ALL, FAST, tree).transfer == 2 / 0.5
    assert cost("all_reduce", ALL, {}, tree | FAST).transfer == 2 / 0.5
    assert cost("all_gather", ONE_A_NODE, {}, tree).transfer == 8 * 3 / 4 / 0.5
    assert cost("all_reduce", NODE, {}, {"tree_efficiency": 2}).transfer == 2 * 7 / 8


def test_a_switch_reduces_for_three_ranks_or_more():
    """Each rank sends its buffer to the switch, and then its share of the sum."""
    switch = {"efficiency": 0.25, "switch_efficiency": 0.8, "latency": 0.001}
    assert cost("all_reduce", NODE, switch)[:2] == pytest.approx((0.016, 9 / 8 / 0.8))
    assert cost("all_reduce", RankGroup(3), switch, ranks=6).transfer == pytest.approx(4 / 3 / 0.8)
    assert cost("all_reduce", RankGroup(2), switch).transfer == 1 / 0.25
    across = cost("all_reduce", ALL, switch | FAST, {"latency": 0.01})
    assert across[:2] == pytest.approx((0.016 + 0.04, 2 * 3 / 4))


def test_a_pairs_penalty_and_a_shared_bus_slow_a_node():
    penalty = {"pair_penalty": 0.5}
    assert cost("all_reduce", RankGroup(4), penalty).seconds == 2 * 3.5 / 4
    assert cost("all_to_all", RankGroup(4), penalty).seconds == 3.5 / 4
    for ranks, time in {2: 1, 4: 2, 8: 4}.items():
        assert cost("broadcast", RankGroup(ranks), {"contention": 0.5}).seconds == time


def test_a_rank_has_no_more_direct_links_than_its_peers():
    assert cost("broadcast", RankGroup(2), {"peers": 3}).seconds == 3
    assert cost("broadcast", NODE, {"peers": 3}).seconds == 1


def test_small_buffers_skip_the_fence_and_large_ones_get_the_full_rate():
    link = {"latency": 1, "fence_seconds": 50, "low_latency_efficiency": 0.25, "efficiency": 0.5}
    assert cost("broadcast", RankGroup(2), link, size=2).seconds == 1 + 2 * 8
    assert cost("broadcast", RankGroup(2), link, size=100).seconds == 51 + 100 * 2


def test_a_collective_reaches_half_its_rate_at_the_stated_size_and_a_send_all_of_it():
    link = {"half_rate_bytes": 9}
    assert cost("broadcast", NODE, link, size=9).seconds == 18
    assert cost("send", NODE, link, size=9).seconds == 9


def test_a_rank_drives_one_card_and_a_send_only_part_of_it():
    few = {"ranks": 10, "nics": 8}
    assert cost("send", RankGroup(10), FAST, {"send_efficiency": 0.5}, **few).seconds == 16
    assert cost("broadcast", RankGroup(10), FAST, {}, ranks=10, nics=16).seconds == 1


def test_a_node_with_lighter_buffers_loads_its_cards_and_uplinks_less():
    light = Shares(busiest_node=0.5)
    assert cost("broadcast", ONE_A_NODE, shares=light).seconds == 4
    assert cost("broadcast", ONE_A_NODE, shares=light, oversubscription=3).seconds == 12


def test_uplinks_carry_only_the_pairs_under_different_switches():
    """Under each switch, 16 ranks send half their buffers over uplinks of 2 / 4 bytes a second."""
    fabric = {"oversubscription": 4, "nodes_per_switch": 2}
    assert cost("all_to_all", ALL, FAST, **fabric).seconds == pytest.approx(8 / 0.5)
    assert cost("all_to_all", RankGroup(16), FAST, **fabric).seconds == 4
    assert cost("all_to_all", RankGroup(16), FAST, oversubscription=2).seconds == 8


def test_two_domains_under_one_switch_use_all_their_nodes_cards():
    fabric = {"nvlink_domain": 16, "oversubscription": 4, "nodes_per_switch": 4}
    assert cost("broadcast", ALL, FAST, **fabric).seconds == 1 / 2


def test_what_is_not_shared_equally_crosses_every_link_whole():
    """Of 100 bytes, 25 are cut equally and 75 have one owner."""
    keys = {"size": 100, "shares": Shares(even=0.25)}
    for op in ("all_gather", "all_to_all"):
        assert cost(op, NODE, **keys).seconds == 25 * 7 / 8 + 75
    assert cost("all_gather", ALL, FAST, **keys).seconds == 25 * 31 / 32 + 75
    assert cost("all_to_all", ALL, FAST, **keys).seconds == 8 * (25 * 3 / 4 + 75)
    assert cost("all_gather", ONE_A_NODE, {}, SLOW_HOPS, **keys).latency == 300


def test_shares_are_summed_up_by_the_least_and_by_the_busiest_node():
    assert within_group(np.array([1, 2, 2, 11])).even == 4 / 16
    assert within_group(np.array([0, 0])) == EQUAL
    shares = np.array([10, *[2] * 7, *[1] * 8])
    found = among_replicas(machines(), RankGroup(16), shares)
    assert found == pytest.approx((1, 32 / 16 / 10, 24 / 8 / 10))
    assert among_replicas(machines(), NODE, np.zeros(8, int)) == EQUAL


def test_ranks_that_still_write_share_the_storage():
    """Three write 4 bytes a second each, and then two and one are held to their own 5."""
    seconds = Storage(bandwidth=12, rank_bandwidth=5).seconds(np.array([38, 8, 18, 0]))
    assert list(seconds) == [8, 2, 4, 0]


def test_ranks_fill_the_nodes_in_order():
    cluster = machines(ranks=20)
    assert (cluster.nodes, list(cluster.node_of_rank[[7, 8, 19]])) == (3, [0, 1, 2])
    assert (cluster.world.size, cluster.world.axis) == (20, "data")
