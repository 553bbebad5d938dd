"""Collectives against published timings, and against the bytes that must cross each link."""

import numpy as np
import pytest

import zsim
from benchmarks import link_fit
from zsim.hardware.collectives import collective_cost
from zsim.hardware.presets import LINKS
from zsim.mesh import RankGroup
from zsim.scenario.cluster import ClusterSection

GB = 10**9
IDEAL = dict.fromkeys(
    ("latency", "start_seconds", "half_rate_bytes", "switch_efficiency", "pair_penalty"), 0
) | {"efficiency": 1, "send_efficiency": 1}


def seconds(op, group, ranks=64, **keys):
    """Of 1 GB, with 400 GB/s inside a node, and eight NICs of 50 GB/s."""
    links = dict.fromkeys(("intra_node", "inter_node"), IDEAL | {"bandwidth": "400 GB/s"})
    cluster = ClusterSection.model_validate({"ranks": ranks} | links | keys).build()
    return collective_cost(cluster, op, GB, group).seconds


@pytest.mark.parametrize("owner", ["nvlink3", "nvlink4", "nvlink5", "infiniband", "efa"])
def test_the_stored_constants_follow_published_timings(owner):
    rows = link_fit.timings().query("owner == @owner and size_bytes >= 2**20")
    assert np.median(np.abs(link_fit.errors(rows, LINKS))) < 0.1


def test_groups_across_nodes_share_each_nodes_cards():
    assert seconds("all_gather", RankGroup(64)) == pytest.approx(63 / 64 / 400)
    assert seconds("all_gather", RankGroup(8, 8)) == pytest.approx(7 / 8 / 50)


def test_the_slower_link_sets_the_time_even_if_it_is_inside_the_nodes():
    slow = IDEAL | {"bandwidth": "10 GB/s"}
    assert seconds("all_gather", RankGroup(64), intra_node=slow) == pytest.approx(63 / 64 / 10)


def bus_rate(device, ranks):
    """Return the GB/s that nccl-tests would print for an all-reduce of 1 GiB."""
    time = zsim.collective_time({"device": device, "ranks": ranks}, "all_reduce", 2**30)
    return 2 * (ranks - 1) / ranks * 2**30 / time / GB


@pytest.mark.parametrize(("ranks", "measured"), [(2, 46), (4, 132), (8, 319)])
def test_mi300x_reach_the_published_rates(ranks, measured):
    """Two and four are from mk1-project/quickreduce, and eight from AMD."""
    assert bus_rate("mi300x", ranks) == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize(
    ("device", "pair"), [("mi250x", 50), ("mi300x", 64), ("mi325x", 64), ("mi355x", 76.5)]
)
def test_without_a_switch_only_the_links_between_the_members_carry_bytes(device, pair):
    keys = {"device": device, "ranks": 8, "intra_node": IDEAL}
    for ranks in (2, 4, 8):
        # Each rank gets 1 / ranks of the buffer from each of the others, over their own link.
        for op in ("all_gather", "reduce_scatter", "all_to_all"):
            assert seconds(op, RankGroup(ranks), **keys) == pytest.approx(1 / ranks / pair)
        for op in ("broadcast", "reduce"):
            assert seconds(op, RankGroup(ranks), **keys) == pytest.approx(1 / (ranks - 1) / pair)
        assert seconds("all_reduce", RankGroup(ranks), **keys) == pytest.approx(2 / ranks / pair)
        assert seconds("send", RankGroup(ranks), **keys) == pytest.approx(1 / pair)
    across = keys | {"ranks": 16}
    assert seconds("all_gather", RankGroup(4, 4), **across) == pytest.approx(3 / 4 / pair)
    assert seconds("all_gather", RankGroup(2, 8), **across) == pytest.approx(1 / 2 / 50)


def test_a_calibration_from_before_links_had_peers_keeps_its_rate():
    fitted = IDEAL | {"bandwidth": "46 GB/s", "contention": 0}
    assert seconds("send", RankGroup(2), device="mi300x", intra_node=fitted) == pytest.approx(
        1 / 46
    )


def test_only_a_patched_driver_lets_rtx_4090s_talk_directly():
    """Most stock hosts gave 2.2 to 4.5 GB/s, and a step on eight RTX 3090s needed 3.2."""
    assert all(2.2 < bus_rate("rtx4090", ranks) < 4.5 for ranks in (2, 4))
    assert 3.2 < bus_rate("rtx3090", 8) < 14
    assert bus_rate("rtx4090-p2p", 4) == pytest.approx(25.3, rel=0.05)


def test_all_to_all_sends_each_ranks_remote_share_through_its_card():
    assert seconds("all_to_all", RankGroup(8)) == pytest.approx(7 / 8 / 400)
    assert seconds("all_to_all", RankGroup(32)) == pytest.approx(24 / 32 / 50)


def test_a_send_uses_one_card_even_when_the_others_are_idle():
    assert seconds("send", RankGroup(2)) == pytest.approx(1 / 400)
    assert seconds("send", RankGroup(64)) == pytest.approx(1 / 50)
    assert seconds("send", RankGroup(64), fabric={"cards": 1}) == pytest.approx(1 / 400)
    assert seconds("send", RankGroup(2, 32), fabric={"cards": 1}) == pytest.approx(8 / 400)


def test_a_group_inside_an_nvlink_domain_never_touches_the_network():
    domain = {"fabric": {"nvlink_domain": 32}}
    assert seconds("all_to_all", RankGroup(32), **domain) == pytest.approx(31 / 32 / 400)
    assert seconds("all_to_all", RankGroup(64), **domain) == pytest.approx(32 / 64 / 50)


def test_a_tree_halves_the_traffic_between_two_nodes_unless_only_rings_may_run():
    links = {"inter_node": IDEAL | {"bandwidth": "10 GB/s", "tree_efficiency": 1}, "ranks": 16}
    assert seconds("all_reduce", RankGroup(16), **links) == pytest.approx(1 / 10)
    ring = seconds("all_reduce", RankGroup(16), **links, fabric={"rings_only": True})
    assert ring == pytest.approx(2 * 15 / 16 / 10)


def test_a_gb200_rack_is_one_domain():
    slow = {"device": "gb200", "inter_node": {"bandwidth": "1 GB/s"}}
    assert zsim.collective_time(slow | {"ranks": 72}, "all_gather", GB) < 0.01
    assert zsim.collective_time(slow | {"ranks": 144}, "all_gather", GB) > 1 / 18


def test_oversubscription_slows_only_what_leaves_a_switch():
    fabric = {"fabric": {"oversubscription": 4, "nodes_per_switch": 4}}
    assert seconds("all_to_all", RankGroup(32), **fabric) == pytest.approx(24 / 32 / 50)
    # 32 ranks send half their buffers through uplinks of 4 x 400 / 4 GB/s.
    assert seconds("all_to_all", RankGroup(64), **fabric) == pytest.approx(16 / 400)
    assert seconds("all_gather", RankGroup(64), **fabric) == pytest.approx(63 / 64 / 400)
    scattered = {"fabric": {"oversubscription": 4}}
    assert seconds("all_gather", RankGroup(64), **scattered) == pytest.approx(63 / 64 / 100)


def test_a_link_stated_as_one_curve_gets_no_faster_protocol():
    link = IDEAL | {"bandwidth": "1 GB/s", "half_rate_bytes": "1 MB"}
    cluster = {"ranks": 2, "intra_node": link}
    assert zsim.collective_time(cluster, "broadcast", 10**4) == pytest.approx(1.1e-4)


@pytest.mark.parametrize(
    ("fabric", "message"),
    [
        ({"nvlink_domain": 12}, "whole nodes of 8"),
        ({"nodes_per_switch": 4}, "only matters with"),
        ({"oversubscription": 0.5}, "oversubscription"),
        ({"cards": 9}, "at most one NIC"),
        ("myrinet", "unknown network"),
    ],
)
def test_an_impossible_fabric_is_refused(fabric, message):
    with pytest.raises(zsim.ScenarioError, match=message):
        zsim.collective_time({"ranks": 64, "fabric": fabric}, "all_reduce", GB)
