"""Saves and loads against the resident memory and the files of real PyTorch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import inventory, on_cpu, recording, scenario

import zsim
from zsim.frameworks.zero1.checkpoints import TurnBytes, _node_peaks
from zsim.simulation.run import simulate

RECORDED = recording("frameworks/checkpoint_memory.json.gz")
MODES = {
    "consolidate": "consolidated",
    "dcp_async_save": "async",
    "full_state_dict": "consolidated",
}


def replay(case, **checkpoint):
    setup = case["setup"]
    framework = "fsdp" if "fsdp2" in setup else "torch-zero" if "zero" in setup else "ddp"
    return on_cpu({"params": RECORDED["params"]}, case["world"], framework, precision="fp32") | {
        "checkpoint": checkpoint
    }


def cases_with(key):
    return [case for case in RECORDED["cases"] if key in case["ranks"][0]]


@pytest.mark.parametrize(
    ("action", "case"), [(a, c) for a in ("consolidate", "dcp_async_save") for c in cases_with(a)]
)
def test_extra_memory_of_every_rank(action, case):
    ranks = zsim.simulate(replay(case, mode=MODES[action])).ranks
    measured = [rank[action]["peak_extra"] for rank in case["ranks"]]
    np.testing.assert_allclose(
        ranks.checkpoint_peak_bytes - ranks.resting_bytes, measured, rtol=0.02
    )


@pytest.mark.parametrize("case", cases_with("dcp_save"))
def test_distributed_files_and_clones(case):
    data = replay(case, mode="sharded")
    sizes = np.sum(list(zsim.checkpoint(data)["files"].values()), axis=0)
    measured = [rank["dcp_file_bytes"] for rank in case["ranks"]]
    assert sizes.sum() == pytest.approx(sum(measured), rel=0.005)
    ranks = zsim.simulate(data).ranks
    extra = [rank["dcp_save"]["peak_extra"] for rank in case["ranks"]]
    np.testing.assert_allclose(ranks.checkpoint_peak_bytes - ranks.resting_bytes, extra, atol=2e6)


@pytest.mark.parametrize("case", cases_with("full_state_dict"))
def test_the_full_state_dict_lands_on_the_target(case):
    kept = zsim.checkpoint(replay(case, mode="consolidated"))["files"]
    measured = case["ranks"][0]["full_state_dict"]["kept_extra"]
    assert sum(sizes[0] for sizes in kept.values()) == pytest.approx(measured, rel=0.01)


@given(
    st.lists(st.integers(1, 99), min_size=1, max_size=40),
    st.integers(2, 24),
    st.integers(1, 8),
    st.data(),
)
def test_merged_turns_keep_each_ranks_and_nodes_exact_peak(sizes, ranks, per_node, data):
    """Turn by turn: the sender has 11 shards on the host, others 2, and the target all so far."""
    target = data.draw(st.integers(0, ranks - 1))
    job = scenario(
        inventory(*sizes),
        ranks,
        {"ranks_per_node": per_node},
        sharding="torch-zero",
        checkpoint={"target_rank": target},
    )
    outcome = simulate(zsim.load(job))
    shards, seats = outcome.rank_columns["moment_bytes"], np.arange(ranks)
    turns = [
        np.where(seats == sender, 11, 2) * shards[sender]
        + (seats == target) * shards[:sender].sum()
        for sender in seats[seats != target]
    ]
    turns.append((seats == target) * shards.sum())
    assert (outcome.rank_columns["checkpoint_host_peak_bytes"] == np.max(turns, axis=0)).all()
    assert outcome.verdict.host.point.bytes == max(
        np.bincount(seats // per_node, t).max() for t in turns
    )


@pytest.mark.parametrize("per_node", [1, 3])
def test_each_nodes_peak_while_two_shard_groups_consolidate(per_node):
    """In one stretch of turns, ranks 1 to 3 of each group send to its rank 0."""
    cluster = simulate(
        zsim.load(scenario(ranks=8, cluster={"ranks_per_node": per_node}))
    ).job.cluster
    levels = TurnBytes(*np.array([[0, 110, 330, 220], [0, 20, 60, 40], [0, 25, 75, 85]]))
    seats, turns = np.arange(8) % 4, np.array([1, 2, 3])
    held = [
        np.select(
            [seats == 0, seats == t], [levels.target[t], levels.sender[t]], levels.bystander[t]
        )
        for t in turns
    ]
    expected = np.max([np.bincount(np.arange(8) // per_node, each) for each in held], axis=0)
    assert _node_peaks(levels, turns, 0, cluster).tolist() == expected.tolist()
