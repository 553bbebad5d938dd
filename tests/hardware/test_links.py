"""Ideal links and slow nodes, against arithmetic that can be done by hand."""

from dataclasses import replace

import pytest
from support import scenario

import zsim
from zsim.engine.run import run
from zsim.hardware.collectives import OPS
from zsim.mesh import ParallelDims, RankGroup
from zsim.program.operations import COMPUTE
from zsim.program.writer import Writer
from zsim.scenario.cluster import ClusterSection

GB = 10**9
IDEAL = {"bandwidth": "1 GB/s", "ideal": True}
FAST = {"bandwidth": "1000 GB/s", "ideal": True}


def buffers_sent(op, ranks):
    ring = (ranks - 1) / ranks
    return {"all_reduce": 2 * ring, "broadcast": 1, "reduce": 1, "send": 1}.get(op, ring)


def built(**section):
    return ClusterSection.model_validate(
        {"intra_node": FAST, "inter_node": IDEAL} | section
    ).build()


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("device", ["h100-80gb", "mi300x", "l40s", "rtx4090"])
@pytest.mark.parametrize("size", [1000, GB])
def test_an_ideal_link_takes_bytes_over_bandwidth(op, device, size):
    inside = {"device": device, "ranks": 4, "ranks_per_node": 4, "intra_node": IDEAL}
    between = {"device": device, "ranks": 64, "ranks_per_node": 1, "inter_node": IDEAL}
    for cluster in (inside, between):
        expected = buffers_sent(op, cluster["ranks"]) * size / GB
        assert zsim.collective_time(cluster, op, size) == pytest.approx(expected)


@pytest.mark.parametrize("op", OPS)
def test_one_rank_can_fill_an_ideal_network(op):
    """At this bandwidth a real node has eight NICs, and a send would get one."""
    network = {"bandwidth": "400 GB/s", "ideal": True}
    cluster = {"ranks": 32, "intra_node": FAST, "inter_node": network}
    leaving = 8 * 24 / 32 if op == "all_to_all" else buffers_sent(op, 32)
    assert zsim.collective_time(cluster, op, 400 * GB) == pytest.approx(leaving)


def test_a_stated_latency_counts_for_each_step_of_the_ring():
    cluster = {"ranks": 64, "ranks_per_node": 1, "inter_node": IDEAL | {"latency": "1 ms"}}
    assert zsim.collective_time(cluster, "all_reduce", 64) == pytest.approx(126 * (1e-3 + 1e-9))


def test_an_ideal_link_takes_only_the_bandwidth_of_a_calibration(tmp_path):
    fitted = "{inter_node: {bandwidth: 2 GB/s, efficiency: 0.5, latency: 1 ms}, fabric: efa}"
    (path := tmp_path / "fit.yaml").write_text(f"version: 1\ncluster: {fitted}")
    cluster = {"ranks": 2, "ranks_per_node": 1, "calibration": str(path)}
    assert zsim.collective_time(cluster | {"inter_node": {"ideal": True}}, "send", GB) == 0.5


def test_the_range_does_not_claim_that_an_ideal_link_was_measured():
    def reason(**cluster):
        return zsim.simulate(scenario("gpt2", 4, cluster)).step_time_range_reason

    assert "no measured run over an ideal link" in reason(intra_node={"ideal": True})
    assert "host" not in reason(device="rtx4090", intra_node={"ideal": True})
    assert "ideal" not in reason(inter_node={"ideal": True})


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        ({"intra_node": IDEAL | {"efficiency": 0.5}}, "intra_node.efficiency: an ideal link has"),
        ({"inter_node": IDEAL, "fabric": {"cards": 4}}, "fabric.cards: an ideal network is"),
        ({"stragglers": {"8-16": 2}}, "stragglers.8-16: the ranks are 0 to 15"),
        ({"stragglers": {"0-999999999": 2}}, "the ranks are 0 to 15"),
        ({"stragglers": {"9-8": 2}}, "stragglers.9-8: a range ascends; write 8-9"),
        ({"stragglers": {"8..9": 2}}, "stragglers.8..9: expected a number from 0, or a range"),
        ({"stragglers": {-1: 2}}, "stragglers.-1: expected a number from 0"),
        ({"stragglers": {"0-3": 2, 3: 4}}, "stragglers.3: overlaps 0-3"),
        ({"slow_nodes": {2: 4}}, "slow_nodes.2: the nodes are 0 to 1"),
        ({"slow_nodes": {1: 0.25}}, "slow_nodes.1: must be greater than or equal to 1"),
    ],
)
def test_a_contradiction_or_a_bad_range_is_named(cluster, message):
    with pytest.raises(zsim.ScenarioError, match=message):
        zsim.simulate(scenario("gpt2", 16, cluster))


def test_a_range_includes_both_ends():
    cluster = built(ranks=32, stragglers={"8-10": 2, 0: 3}, slow_nodes={"1 - 2": 4})
    assert cluster.stragglers == {0: 3, 8: 2, 9: 2, 10: 2}
    assert cluster.slow_nodes == {1: 4, 2: 4}


@pytest.mark.parametrize("op", OPS)
def test_a_group_is_as_slow_as_its_slowest_node(op):
    def seconds(bandwidth, **more):
        network = {"inter_node": {"bandwidth": bandwidth}, "fabric": {"cards": 1}}
        return zsim.collective_time({"ranks": 32} | network | more, op, GB)

    assert seconds("4 GB/s", slow_nodes={0: 2, 2: 4}) == pytest.approx(seconds("1 GB/s"))


def ends_by_rank(cluster, writers):
    finished = run(sum((out.finish() for out in writers), ()), cluster)
    return [finished.cohorts[cohort].edges[-1] for cohort in finished.cohort_of_rank]


@pytest.mark.parametrize(
    ("group", "section", "ends"),
    [
        (RankGroup(4), {}, [1] * 4 + [3] * 4),
        (RankGroup(2), {}, [0.001] * 8),
        (RankGroup(2, 4), {}, [2, 2, 6, 6] * 2),  # Two groups share each node's link.
        (RankGroup(4), {"fabric": {"nvlink_domain": 4}}, [0.001] * 8),
    ],
)
def test_only_the_groups_that_cross_a_slow_node_are_slower(group, section, ends):
    cluster = built(ranks=8, ranks_per_node=2, slow_nodes={3: 3}, **section)
    out = Writer(cluster, 0)
    out.begin(1, "forward")
    out.collective("x", "broadcast", GB, group, COMPUTE, root=0)
    assert ends_by_rank(cluster, [out]) == pytest.approx(ends)


def test_only_the_sends_to_and_from_a_slow_node_are_slower():
    cluster = built(ranks=8, ranks_per_node=1, slow_nodes={3: 5})
    cluster = replace(cluster, dims=ParallelDims(pipeline=4))
    writers = [Writer(cluster, stage) for stage in range(4)]
    for stage, out in enumerate(writers):
        out.begin(1, "forward")
        if stage:
            out.recv("x", GB, stage - 1, COMPUTE)
        if stage < 3:
            out.send("x", GB, stage + 1, COMPUTE)
    ends = ends_by_rank(cluster, writers)
    assert (ends[0::2], ends[1::2]) == ([1, 2, 3, 3], [5, 10, 11, 11])


def test_a_resume_on_fewer_nodes_forgets_the_slow_ones():
    job = scenario("gpt2", 16, {"slow_nodes": {1: 4}}, sharding="fsdp")
    sound = scenario("gpt2", 16, sharding="fsdp")
    slow, plain = (zsim.checkpoint(each, resume_on=8)["reshard"] for each in (job, sound))
    assert slow["read_bytes"] == plain["read_bytes"]
