"""Sends, receives and replay, on programs small enough to work out by hand."""

from dataclasses import replace

import pytest

import zsim
from zsim.engine.critical_path import critical_spans
from zsim.engine.run import run
from zsim.mesh import ParallelDims
from zsim.program.operations import COMPUTE, Label
from zsim.program.writer import Writer
from zsim.result.timing import CohortStep, split_step
from zsim.scenario.cluster import ClusterSection

GB = 10**9
LINK = {"bandwidth": "1 GB/s", "latency": 0, "efficiency": 1, "start_seconds": 0}
LINK |= {"half_rate_bytes": 0, "switch_efficiency": 0, "pair_penalty": 0}


def pipeline(stages, tensor=1, **section):
    section = {"ranks": stages * tensor, "intra_node": LINK, "inter_node": LINK} | section
    cluster = ClusterSection.model_validate(section).build()
    cluster = replace(cluster, dims=ParallelDims(tensor=tensor, pipeline=stages))
    writers = [Writer(cluster, stage) for stage in range(stages)]
    for out in writers:
        out.begin(1, "forward")
    return cluster, writers


def ran(cluster, writers, **how):
    return run(sum((out.finish() for out in writers), ()), cluster, **how)


def ends(finished):
    return [cohort.edges[-1] for cohort in finished.cohorts]


def test_a_message_moves_once_both_ends_have_reached_it():
    cluster, (first, second) = pipeline(2)
    first.send("x", GB, 1, COMPUTE)
    second.compute("busy", 5.0)
    second.recv("x", GB, 0, COMPUTE)
    assert ends(ran(cluster, [first, second])) == pytest.approx([6, 6])


def test_a_link_carries_both_ways_at_once_and_is_shared_in_each():
    cluster, writers = pipeline(3)
    left, middle, right = writers
    middle.wait(middle.send("a", GB, 0), middle.send("b", GB, 2), middle.recv("c", GB, 0))
    left.wait(left.recv("a", GB, 1), left.send("c", GB, 1))
    right.wait(right.recv("b", GB, 1))
    spans = ran(cluster, writers).cohorts[1].traces[0].spans
    assert {s.operation.name: s.end for s in spans} == pytest.approx({"a": 2, "b": 2, "c": 1})


def test_a_message_shares_the_link_only_once_its_latency_is_over():
    """The first flows alone from 1 to 1.5, both at half rate until 2.5, and the second until 3."""
    cluster, (first, second) = pipeline(2, intra_node=LINK | {"latency": "1 s"})
    early = first.send("early", GB, 1, "one")
    first.compute("pause", 0.5)
    first.wait(early, first.send("late", GB, 1, "other"))
    second.wait(second.recv("early", GB, 0, "one"), second.recv("late", GB, 0, "other"))
    spans = ran(cluster, [first, second]).cohorts[1].traces[0].spans
    assert [span.end for span in spans] == pytest.approx([2.5, 3])


def test_pairs_that_leave_one_node_share_its_network():
    cluster, (first, second) = pipeline(2, tensor=4, ranks_per_node=4, intra_node={})
    first.send("x", GB, 1, COMPUTE)
    second.recv("x", GB, 0, COMPUTE)
    assert ran(cluster, [first, second]).end == pytest.approx(4, rel=1e-3)


def forward_only(stages, micro_batches, **section):
    """Each pass computes for a second, and then all-reduces nothing over the tensor axis."""
    cluster, writers = pipeline(stages, **section)
    for stage, out in enumerate(writers):
        written = None
        for micro_batch in range(micro_batches):
            if stage:
                out.begin(1, "forward")
                out.recv("x", 0, stage - 1, COMPUTE)
            if written:
                out.rerun(written, 1, Label("F", micro_batch))
            else:
                written = out.begin(1, "forward", label=Label("F", 0))
                out.compute("layer", 1.0)
                out.collective("sum", "all_reduce", 0, cluster.mesh.group("tensor"), COMPUTE)
            if stage < stages - 1:
                out.begin(1, "forward")
                out.send("x", 0, stage + 1, COMPUTE)
        out.begin(1, "update")
        out.collective("norm", "all_reduce", 0, cluster.world, COMPUTE)
    return cluster, writers


def test_the_bubble_is_the_time_to_fill_the_pipeline():
    finished = ran(*forward_only(4, 6))
    assert finished.end == 4 - 1 + 6
    parts = split_step(finished, [CohortStep(c, 1) for c in finished.cohorts], finished.end)
    assert (parts.split, parts.bubble) == ((6, 0, 3), 3)


@pytest.mark.parametrize("replay", [True, False])
def test_a_straggler_sets_the_pace_and_lies_on_the_critical_path(replay):
    finished = ran(*forward_only(3, 5, tensor=2, stragglers={3: 2.0}), replay=replay)
    assert finished.end == 1 + 5 * 2 + 1
    critical = [0] * 6
    for (cohort, _), spans in critical_spans(finished, 1).items():
        critical[cohort] += sum(span.operation.name == "layer" for span in spans)
    assert critical == [1, 1, 0, 5, 1, 1]
    assert len({t for t in finished.cohorts[3].traces if t.replayed_with and t.spans}) == (
        1 if replay else 0
    )


@pytest.mark.parametrize(("beside", "seconds"), [("message", 1), ("collective", 2)])
def test_an_earlier_collective_slows_a_pass_and_a_message_does_not(beside, seconds):
    cluster, writers = pipeline(2, tensor=2)
    group = cluster.mesh.group("tensor")
    for stage, out in enumerate(writers):
        if beside == "message":
            earlier = out.recv("x", GB, 0) if stage else out.send("x", GB, 1)
        else:
            earlier = out.collective("x", "broadcast", GB, group, root=0)
        out.begin(1, "forward")
        out.collective("y", "broadcast", GB, group, COMPUTE, root=0)
        out.begin(1, "forward")
        out.wait(earlier)
    for cohort in ran(cluster, writers).cohorts:
        assert cohort.edges[2] == pytest.approx(seconds)
        assert bool(cohort.traces[1].replayed_with) == (beside == "message")


@pytest.mark.parametrize("replay", [True, False])
def test_a_message_that_ends_with_a_kernel_by_chance_is_not_critical(replay):
    cluster, writers = pipeline(2)
    for stage, out in enumerate(writers):
        message = out.recv("x", GB, 0) if stage else out.send("x", GB, 1)
        out.begin(1, "forward")
        out.compute("one", 1.0)
        out.compute("two", 1.0)
        out.begin(1, "forward")
        out.wait(message)
    critical = critical_spans(ran(cluster, writers, replay=replay), 1).values()
    assert {span.operation.name for spans in critical for span in spans} == {"one", "two"}


def test_two_blocking_sends_are_a_deadlock_that_names_both():
    cluster, writers = pipeline(2)
    for stage, out in enumerate(writers):
        out.send(f"from {stage}", 1, 1 - stage, COMPUTE)
        out.recv(f"from {1 - stage}", 1, 1 - stage, COMPUTE)
    message = r"send 'from 0'.*pipeline rank 1 \(rank 1\) never receives it.*send 'from 1'"
    with pytest.raises(zsim.DeadlockError, match=message) as stuck:
        ran(cluster, writers)
    assert stuck.value.absent == (1,)
