"""Properties of the engine, over random jobs of every framework."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from generators import meshes, scenarios
from hypothesis import given, settings
from hypothesis import strategies as st
from support import inventory, scenario

import zsim
from zsim.engine.run import run
from zsim.frameworks.registry import FRAMEWORKS
from zsim.hardware.collectives import collective_cost
from zsim.mesh import RankGroup
from zsim.program.writer import Writer
from zsim.result import tables
from zsim.scenario.cluster import ClusterSection
from zsim.simulation.run import simulate

OVERLAPPED = {"overlap_p2p_comm": True, "batch_p2p_comm": False}
POOLS = ("activations", "autocast copies of weights", "temporaries of the running layer")
IDEAL = {
    "efficiency": 1,
    "start_seconds": 0,
    "half_rate_bytes": 0,
    "switch_efficiency": 0,
    "pair_penalty": 0,
}


def uneven(draw, cluster):
    """Add stragglers and slow nodes. Some have equal factors, since those are folded together."""
    cluster["ranks_per_node"] = draw(st.sampled_from([1, 2, 8]))
    cluster["inter_node"] = {"bandwidth": "1 GB/s"}
    nodes = -(-cluster["ranks"] // cluster["ranks_per_node"])
    for key, count, least in (("stragglers", cluster["ranks"], 0.5), ("slow_nodes", nodes, 1)):
        factor = st.just(1.5) | st.floats(least, 2)
        cluster[key] = draw(st.dictionaries(st.integers(0, count - 1), factor, max_size=2))


@st.composite
def jobs(draw):
    data = draw(st.sampled_from(list(FRAMEWORKS)).flatmap(scenarios))
    rank = st.integers(0, data["cluster"]["ranks"] - 1)
    uneven(draw, data["cluster"])
    ways = {
        "mode": ["sharded", "consolidated", "async"],
        "start": ["meta", "every-rank", "one-rank"],
    }
    ways |= {"resume": ["none", "host", "device"], "export": ["none", "offline"]}
    data["checkpoint"] = {key: draw(st.sampled_from(values)) for key, values in ways.items()}
    data["checkpoint"]["target_rank"] = draw(rank)
    return zsim.load(data)


@st.composite
def jobs_on_a_mesh(draw):
    data = draw(meshes())
    uneven(draw, data["cluster"])
    data["training"]["steps"] = 2
    return zsim.load(data)


@settings(max_examples=25)
@given(jobs() | jobs_on_a_mesh())
def test_folding_and_replay_change_no_table(job):
    assert_same_as_plain(simulate(job), fold=False)


@pytest.mark.parametrize(
    ("schedule", "chunks", "sharding"),
    [
        ("1f1b", 1, "megatron"),
        ("1f1b", 2, "megatron"),
        ("1f1b", 2, {"framework": "megatron", "options": OVERLAPPED}),
        ("zero-bubble", 1, "generic"),
        ("dualpipe-v", 2, "generic"),
    ],
)
def test_skipping_the_steady_state_changes_no_table(schedule, chunks, sharding):
    model = {"layers": 3 * chunks, "hidden": 16, "heads": 4, "vocab": 32}
    parallel = {"pipeline": 3, "virtual_stages": chunks, "schedule": schedule}
    training = {"sequence_length": 16, "accumulation": 48, "steps": 2}
    job = scenario(model, 6, parallel=parallel, training=training, sharding=sharding)
    outcome = simulate(zsim.load(job))
    exchanges = [trace for trace in outcome.run.cohorts[0].traces if not trace.replayed_with]
    assert len(set(exchanges)) < len(exchanges)
    assert_same_as_plain(outcome, fold=True)


@pytest.mark.parametrize(
    ("cluster", "parallel"),
    [
        ({"stragglers": {0: 2, 5: 2}}, {}),
        ({"stragglers": {"3-4": 2}}, {}),
        ({"slow_nodes": {0: 4, 3: 4}}, {}),
        ({"slow_nodes": {"0-2": 4}, "ranks_per_node": 3}, {"tensor": 2}),
        ({"slow_nodes": {1: 4}, "ranks_per_node": 3}, {"pipeline": 4}),
    ],
)
def test_equally_slow_ranks_fold_exactly_wherever_they_stand_in_their_groups(cluster, parallel):
    model = {"layers": 4, "hidden": 64, "heads": 4, "vocab": 4096}
    cluster = {"ranks_per_node": 2, "inter_node": {"bandwidth": "1 GB/s"}} | cluster
    sharding = {"stage": 1, "partition": "greedy", "shard_group": 2 if parallel else 4}
    training = {"sequence_length": 16, "accumulation": 4, "steps": 2}
    job = scenario(model, 8, cluster, parallel=parallel, training=training, sharding=sharding)
    assert_same_as_plain(simulate(zsim.load(job)), fold=False)


@pytest.mark.parametrize("framework", ["fsdp", "fsdp1"])
def test_a_backward_that_joins_all_cohorts_through_two_groups_is_replayed_exactly(framework):
    model = {"layers": 2, "hidden": 64, "heads": 4, "vocab": 4096}
    slow = {"stragglers": {0: 1.5, 5: 3, 6: 0.5}}
    job = scenario(model, 12, slow, sharding={"framework": framework, "shard_group": 4})
    outcome = simulate(zsim.load(job))
    cohorts = outcome.run.cohorts
    together = (cohorts[0].traces[i].replayed_with for i in cohorts[0].passes_in(["backward"]))
    assert max(len(traces or ()) for traces in together) == len(cohorts)
    assert_same_as_plain(outcome, fold=False)


def test_equal_stragglers_share_a_cohort_at_any_position_in_their_groups():
    model = {"layers": 2, "hidden": 64, "heads": 4, "vocab": 4096}
    slow = {"stragglers": {0: 2, 5: 2, 6: 2, 11: 2, 12: 2}}
    job = scenario(model, 16, slow, sharding={"framework": "fsdp", "shard_group": 4})
    outcome = simulate(zsim.load(job | {"checkpoint": {"mode": "consolidated"}}))
    assert len(outcome.run.cohorts) <= 5
    assert_same_as_plain(outcome, fold=False)


@pytest.mark.parametrize(
    "sections",
    [
        {"sharding": "ddp"},
        {"sharding": "fsdp", "checkpoint": {"mode": "async"}},
        {"sharding": "megatron", "parallel": {"pipeline": 2}, "cluster": {"stragglers": {1: 1.5}}},
    ],
)
def test_leaving_out_repeated_steps_changes_no_figure(sections, monkeypatch):
    model = {"layers": 2, "hidden": 64, "heads": 4, "vocab": 256}
    job = scenario(model, training={"steps": 20, "accumulation": 2}, **sections)
    short = zsim.simulate(job)
    figures, steps = short.to_dict(advice=False), set(short.timeline["step"])
    monkeypatch.setattr("zsim.job.job._SHORT_RUN", 20)
    whole = zsim.simulate(job)
    assert figures == whole.to_dict(advice=False)
    assert set(whole.timeline["step"]) - steps == set(range(5, 20))


def test_steps_are_left_out_only_once_they_repeat(monkeypatch):
    monkeypatch.setattr("zsim.engine.records.Run.repeats", lambda _, step: step > 4)
    steps = zsim.simulate(scenario(training={"steps": 300_000})).timeline["step"]
    assert set(steps) - {0} == {*range(1, 17), 300_000}


def test_steps_with_jitter_never_repeat_and_are_all_simulated():
    jobs = (scenario(cluster={"jitter": jitter}, training={"steps": 12}) for jitter in (0, 0.1))
    even, noisy = (simulate(zsim.load(job)).run for job in jobs)
    assert (even.repeats(4), noisy.repeats(4)) == (True, False)
    assert {each.step for each in noisy.program} == set(range(13))


def assert_same_as_plain(outcome, fold):
    plain = replace(outcome, run=run(outcome.run.program, outcome.job.cluster, fold, replay=False))
    assert outcome.run.end == plain.run.end
    assert outcome.verdict.device == plain.verdict.device
    assert outcome.stall == pytest.approx(plain.stall)
    assert outcome.step_split == pytest.approx(plain.step_split, abs=2e-9)
    for table in (tables.ranks, tables.collectives, tables.timeline, tables.passes, tables.traffic):
        pd.testing.assert_frame_equal(table(outcome), table(plain), rtol=1e-9, atol=1e-11)
    keys = ["rank", "phase", "space", "category"]
    pd.testing.assert_frame_equal(*(tables.memory(o).set_index(keys) for o in (outcome, plain)))


@given(jobs())
def test_everything_allocated_is_accounted_for(job):
    outcome = simulate(job.replace({"training.steps": 4}))
    levels = tables.levels(outcome, "device", outcome.verdict.device.point.holder)
    sizes = levels.drop(columns=["time", "step", "phase"])
    assert (sizes >= 0).all(axis=None)
    assert sizes.sum(axis=1).max() == outcome.verdict.device.point.bytes
    assert not sizes[["activation", "temporary", "checkpoint"]].iloc[-1].any()
    for cohort in outcome.run.cohorts:
        live = Counter()
        changes = (changes for trace in cohort.traces for _, changes in trace.memory)
        for allocation, sign in (change for each in changes for change in each):
            live[allocation] += sign
            is_pool = allocation.name in POOLS
            assert is_pool or live[allocation] in (0, 1)
    assert (outcome.memory.resting(3) == outcome.memory.resting(4)).all()
    by_phase = (
        tables.memory(outcome).query("space == 'device'").groupby(["rank", "phase"]).bytes.sum()
    )
    assert by_phase.max() == outcome.verdict.device.point.bytes


@given(jobs())
def test_the_step_is_the_sum_of_its_parts(job):
    outcome = simulate(job)
    assert min(outcome.step_split) >= 0
    assert sum(outcome.step_split) == pytest.approx(outcome.step_time, abs=2e-9)


def test_the_same_scenario_gives_the_same_output():
    def timeline(seed):
        return zsim.simulate(scenario(cluster={"jitter": 0.1, "seed": seed})).timeline

    assert timeline(1).equals(timeline(1))
    assert not timeline(1).equals(timeline(2))


@given(
    st.integers(2, 8),
    st.integers(1, 2**32),
    st.sampled_from(["all_reduce", "all_gather", "reduce_scatter"]),
)
def test_a_lone_collective_matches_the_ring_formula(ranks, size, op):
    """Each round has n - 1 steps of one latency and size / n."""
    section = {"ranks": ranks, "intra_node": IDEAL | {"bandwidth": "10 GB/s", "latency": "3 us"}}
    expected = (2 if op == "all_reduce" else 1) * (ranks - 1) * (3e-6 + size / ranks / 1e10)
    cluster = ClusterSection.model_validate(section).build()
    out = Writer(cluster)
    out.begin(0, "init")
    out.wait(out.collective("alone", op, size, cluster.world))
    assert run(out.finish(), cluster).end == pytest.approx(expected)
    assert zsim.collective_time(section, op, size) == pytest.approx(expected)


def test_a_small_all_reduce_over_many_nodes_takes_the_tree():
    links = {"intra_node": IDEAL | {"latency": "1 us"}, "inter_node": IDEAL | {"latency": "10 us"}}
    seconds = zsim.collective_time({"ranks": 512} | links, "all_reduce", 0)
    assert seconds == pytest.approx(2 * 7 * 1e-6 + 2 * 6 * 10e-6)


@pytest.mark.parametrize(("second_stream", "ends"), [("first", [3, 4]), ("second", [2, 4])])
def test_overlapping_transfers_share_a_link(second_stream, ends):
    """Three gigabytes and one, at 1 GB/s: in order on one stream, or at half rate on two."""
    link = IDEAL | {"bandwidth": "1 GB/s", "latency": 0}
    cluster = ClusterSection.model_validate({"ranks": 2, "intra_node": link}).build()
    out = Writer(cluster)
    out.begin(0, "init")
    out.collective("long", "broadcast", 3 * 10**9, cluster.world, "first", root=0)
    out.collective("short", "broadcast", 10**9, cluster.world, second_stream, root=0)
    spans = run(out.finish(), cluster).cohorts[0].traces[0].spans
    assert sorted(span.end for span in spans) == pytest.approx(ends)


def test_a_rank_that_never_arrives_is_named():
    outcome = simulate(zsim.load(scenario()))
    program = [
        replace(p, ranks=np.arange(4) != 2) if p.phase == "backward" else p
        for p in outcome.run.program
    ]
    with pytest.raises(zsim.DeadlockError, match="reduce_scatter 'gradients'") as stuck:
        run(tuple(program), outcome.job.cluster)
    assert stuck.value.absent == (2,)


def test_one_rank_lags():
    """nccl #893."""

    def result(**cluster):
        return zsim.simulate(scenario("gpt2", 4, cluster, training={"micro_batch": 64}))

    calm, slow = result(), result(stragglers={2: 1.1})
    assert slow.step_time / calm.step_time == pytest.approx(1.1, abs=0.005)
    waits = slow.timeline.query("kind == 'wait' and phase == 'backward'")
    assert set(waits["rank"]) == {0, 1, 3}
    transfers = [r.collectives.eval("end - start").sum() for r in (calm, slow)]
    assert transfers[0] == pytest.approx(transfers[1])


def test_an_owner_updates_for_as_long_as_its_share():
    spans = zsim.simulate(
        scenario(inventory(3 * 10**8, 10**8), 2, sharding={"partition": "greedy"})
    ).timeline
    seconds = spans.query("step == 3 and name == 'update' and kind == 'compute'").eval(
        "end - start"
    )
    assert seconds.iloc[0] / seconds.iloc[1] == pytest.approx(3, rel=0.01)


def test_a_group_that_straddles_two_nodes_uses_the_network_once():
    network = IDEAL | {"bandwidth": "1 GB/s", "latency": 0}
    cluster = ClusterSection.model_validate({"ranks": 12, "inter_node": network}).build()
    assert collective_cost(cluster, "all_gather", 6 * 10**9, RankGroup(6)).seconds == pytest.approx(
        5
    )
