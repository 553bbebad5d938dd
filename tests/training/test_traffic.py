"""The ownership map decides the traffic: times against the bytes that must cross each link."""

import numpy as np
import pytest
from generators import inventories, scenarios
from hypothesis import given
from hypothesis import strategies as st
from support import inventory, scenario, steady_collectives

import zsim
from zsim.frameworks.registry import FRAMEWORKS
from zsim.program.operations import STEP_PHASES, Collective, Effect
from zsim.simulation.run import simulate

RATE = 1e10
PLAIN = dict.fromkeys(
    ("latency", "start_seconds", "half_rate_bytes", "switch_efficiency", "pair_penalty"), 0
) | {"efficiency": 1, "tree_efficiency": 1, "low_latency_efficiency": 0, "fence_seconds": 0}
M = 10**6


def links(inside=RATE, between=RATE, **cluster):
    return cluster | {
        "intra_node": PLAIN | {"bandwidth": f"{inside / 1e9:.6f} GB/s"},
        "inter_node": PLAIN | {"bandwidth": f"{between / 1e9:.6f} GB/s"},
    }


def job(sizes, owners, ranks=4, cluster=None, optimizer=None, **sharding):
    """One bucket of bf16 tensors under `generic`, reduced after backward."""
    options = {"overlap": False, "bucket_size": "1 TiB", "parameter_sync": "all-gather"}
    sharding["options"] = options | sharding.get("options", {})
    if not isinstance(owners, str):
        sharding["partition"] = lambda tensors, _: {
            t.name: own for t, own in zip(tensors, owners, strict=True)
        }
    return scenario(
        inventory(*sizes),
        ranks,
        cluster or links(),
        sharding={"stage": 1, "partition": owners} | sharding,
        optimizer=optimizer or {"groups": "single"},
    )


def seconds(data, op):
    calls = steady_collectives(zsim.simulate(data)).query("op == @op")
    assert len(calls)
    return (calls.end - calls.start).sum()


@pytest.mark.parametrize("op", ["reduce_scatter", "all_gather"])
@pytest.mark.parametrize(
    ("sizes", "owners", "moved"),
    [
        ([400 * M], [0], 800 * M),
        ([100 * M] * 4, [0, 1, 2, 3], 600 * M),
        ([250 * M, 50 * M, 60 * M, 40 * M], [0, 1, 2, 3], 720 * M),
    ],
)
@pytest.mark.parametrize("cluster", [links(), links(inside=1e15, ranks_per_node=2)])
def test_the_rank_with_the_least_share_moves_all_the_rest(op, sizes, owners, moved, cluster):
    cluster = cluster | {"fabric": {"cards": 1}}
    assert seconds(job(sizes, owners, cluster=cluster), op) == pytest.approx(moved / RATE)


def test_padding_to_equal_shares_moves_the_largest_share_for_every_rank():
    padded = job([400 * M], [0], options={"equal_shares": True})
    assert seconds(padded, "reduce_scatter") == pytest.approx(3 * 800 * M / RATE)
    assert seconds(padded, "all_gather") == pytest.approx(3 * 800 * M / RATE)


def test_a_flat_slice_sends_each_bucket_to_one_owner_and_a_slice_of_every_bucket_to_all():
    def reducing(partition):
        return seconds(job([M] * 8, partition, options={"bucket_size": 1}), "reduce_scatter")

    assert reducing("slice") == pytest.approx(16 * M / RATE)
    assert reducing("bucket-slice") == pytest.approx(3 / 4 * 16 * M / RATE)


@pytest.mark.parametrize(("cards", "moved"), [(1, 800 * M), (4, 4 * 600 * M)])
def test_replicas_sum_each_owners_own_share(cards, moved):
    """Two nodes hold a copy each. One card carries all shares, and of four the busiest decides."""
    cluster = links(ranks_per_node=4, fabric={"cards": cards})
    data = job([300 * M, 100 * M], [0, 1], 8, cluster, shard_group=4)
    assert seconds(data, "all_reduce") == pytest.approx(moved / RATE)
    traffic = zsim.simulate(data).traffic.set_index("op")
    assert traffic.bytes["all_reduce"] == 800 * M / 4


def test_replicas_within_one_node_are_held_to_its_link():
    """Of the pairs (0, 3), (1, 4) and (2, 5), only the first shares a node."""
    cluster = links(between=100 * RATE, ranks_per_node=4)
    data = job([300 * M], "tensor-slice", 6, cluster, shard_group=3)
    assert seconds(data, "all_reduce") == pytest.approx(200 * M / RATE)


@pytest.mark.parametrize(("partition", "moved"), [("greedy", 1), ("tensor-slice", 3 / 4)])
def test_a_gathered_save_takes_each_tensor_from_its_owners(partition, moved):
    data = job([M] * 4, partition) | {"checkpoint": {"mode": "consolidated"}}
    calls = zsim.simulate(data).collectives.query("phase == 'save' and op == 'all_gather'")
    assert (calls.end - calls.start).sum() == pytest.approx(moved * 4 * M * 12 / RATE)


def test_megatrons_layer_wise_optimizer_gathers_from_unequal_owners():
    data = scenario(inventory(400 * M, 10 * M), 2, links())
    data["sharding"] = {"framework": "megatron", "partition": "snake"}
    assert seconds(data, "all_gather") == pytest.approx(800 * M / RATE)


def test_a_reference_model_comes_from_its_owners_too():
    source = {"layers": 1, "hidden": 64, "heads": 2, "vocab": 1000}
    data = scenario({"source": source, "reference": True}, 4, links())
    data["sharding"] = {"stage": 3, "partition": lambda tensors, _: {t.name: 0 for t in tensors}}
    timeline = zsim.simulate(data).timeline
    calls = timeline[(timeline.name.str.contains("reference")) & (timeline.op == "all_gather")]
    assert len(calls)
    assert (calls.end - calls.start).to_numpy() == pytest.approx(calls.bytes / RATE, rel=1e-3)


@pytest.mark.parametrize(
    ("gather", "op", "elements"),
    [("all-gather", "all_gather", 2 * (M - 10)), ("all-to-all", "all_to_all", 2 * 2 * (M - 10))],
)
def test_muon_moves_what_the_busiest_rank_must(gather, op, elements):
    """Rank 2 owns nearly all of two matrices, which ranks 0 and 1 need or orthogonalize."""
    rows = [{"name": f"layers.{i}.mlp.weight", "shape": [1000, 1000]} for i in range(2)]
    data = scenario({"params": rows}, 4, links(), optimizer={"name": "muon", "gather": gather})
    owners = {row["name"]: [(0, 10, 0), (10, M, 2)] for row in rows}
    data["sharding"] = {"partition": lambda *_: owners, "options": {"parameter_sync": "broadcast"}}
    assert seconds(data, op) == pytest.approx(2 * elements / RATE, rel=1e-4)


def test_one_split_tensor_does_not_make_a_lopsided_map_fast():
    def on_rank_0(tensors, _):
        last = tensors[-1]
        split = [(0, last.elements - 1, 0), (last.elements - 1, last.elements, 1)]
        return {t.name: 0 for t in tensors} | {last.name: split}

    cluster = {"device": "a100-80gb", "inter_node": {"bandwidth": "100 Gbit/s"}}
    lopsided, greedy = (
        zsim.simulate(scenario("qwen2.5-0.5b", 16, cluster, sharding={"partition": each})).step_time
        for each in (on_rank_0, "greedy")
    )
    assert lopsided > greedy


def steady_transfers(outcome):
    (cohort,) = outcome.run.cohorts
    for index in cohort.passes_in(STEP_PHASES, outcome.steady_step):
        for span in cohort.traces[index].spans:
            if isinstance(span.operation, Collective) and span.operation.group.size > 1:
                yield span


def owners_of(ownership, tensor):
    pieces = ownership[tensor].pieces()
    return pieces.rank[pieces.elements > 0]


@pytest.mark.parametrize(
    "sharding",
    [
        {"partition": "greedy"},
        {"stage": 3, "partition": "slice", "options": {"parameter_sync": "broadcast"}},
        {"framework": "torch-zero", "options": {"overlap_with_ddp": True, "shard_buckets": True}},
        {
            "framework": "deepspeed",
            "options": {
                "zero_optimization": {"stage": 2, "use_multi_rank_bucket_allreduce": False}
            },
        },
    ],
)
def test_a_call_for_one_owner_names_only_that_owners_tensors(sharding):
    data = scenario(sharding=sharding, optimizer={"groups": "single"})
    outcome = simulate(zsim.load(data))
    calls = [span.operation for span in steady_transfers(outcome) if span.operation.owners]
    assert calls
    for call in calls:
        assert all(call.root in owners_of(outcome.layouts[0].ownership, t) for t in call.tensors)


def least_bytes(call, layout, ranks_per_node):
    """By the map alone: what each rank, and each node's network, must move in one direction."""
    ranks, precision = layout.job.cluster.ranks, layout.job.precision
    owned = np.zeros(layout.ownership.ranks)
    for tensor in (t for t in call.tensors if t in layout.ownership):
        pieces = layout.ownership[tensor].pieces()
        np.add.at(owned, pieces.rank, pieces.elements * precision.parameter_bytes)
    if call.owners:
        owned[np.setdiff1d(np.arange(len(owned)), call.owners)] = 0
    by_rank, by_node = np.zeros(ranks), np.zeros(ranks)
    for members in call.group.tiles(ranks):
        own, nodes = owned[layout.shard_group.position_of(members)], members // ranks_per_node
        whole = own[0] if call.group == layout.replica_group else owned.sum()
        if call.op == "all_reduce":  # Every rank needs the others' part of every element.
            own = 0 * own
        by_rank[members] = whole - own
        for node in set(nodes) if len(set(nodes)) > 1 else ():
            by_node[node] += whole - own[nodes == node].sum()
    return by_rank, by_node


@pytest.mark.parametrize("framework", FRAMEWORKS)
@given(data=st.data())
def test_no_rank_or_node_moves_bytes_faster_than_its_link(framework, data):
    drawn = data.draw(scenarios(framework)) | {"model": data.draw(inventories())}
    drawn["training"] = {"precision": data.draw(st.sampled_from(["bf16-master", "fp32"]))}
    drawn["optimizer"] = {"name": "adamw"}
    if framework == "fsdp1":
        drawn["sharding"]["options"]["use_orig_params"] = True
    if framework == "megatron" and data.draw(st.booleans()):
        drawn["sharding"] = {"framework": framework, "partition": "snake"}
    inside, between = data.draw(st.sampled_from([(1e3, 1e3), (1e6, 1e3), (1e3, 1e6)]))
    size = min(drawn["cluster"].values())
    drawn["cluster"] |= links(inside, between, fabric={"cards": data.draw(st.integers(1, size))})
    outcome = simulate(zsim.load(drawn))
    in_step = np.zeros(outcome.job.cluster.ranks)
    for span in steady_transfers(outcome):
        call = span.operation
        if call.effect in (Effect.PARTIAL_GRADIENT, Effect.GRADIENT, Effect.PARAMETER):
            by_rank, by_node = least_bytes(call, outcome.layouts[0], size)
            time, in_step = (span.end - span.start) * (1 + 1e-6), in_step + by_node
            assert by_rank.max() <= time * (max(inside, between) if by_node.any() else inside)
            assert by_node.max() <= time * between
    assert in_step.max() <= outcome.step_time * between * (1 + 1e-6)
