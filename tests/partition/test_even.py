"""balanced and hybrid, against greedy and brute force, and maps as files."""

import itertools
import json

import numpy as np
import pytest
from generators import SHARDING_STRATEGIES, inventories
from hypothesis import given
from hypothesis import strategies as st
from support import inventory, layout_of, scenario

import zsim
from zsim.partition.packing import lower_bound

SIZES = st.lists(st.integers(1, 60), min_size=1, max_size=8)


def map_of(model, ranks, partition, **sections):
    layout = layout_of(scenario(model, ranks, sharding={"partition": partition}, **sections))
    tensors = layout.job.model.trainable
    return layout.ownership.owned(tensors), [
        t.name for t in tensors if layout.ownership.is_split(t)
    ]


def optimum(sizes, ranks):
    choices = np.array(list(itertools.product(range(ranks), repeat=len(sizes))))
    return np.max([((choices == rank) * sizes).sum(axis=1) for rank in range(ranks)], axis=0).min()


@given(SIZES, st.integers(1, 4))
def test_balanced_finds_the_optimum_and_the_bound_holds(sizes, ranks):
    loads, split = map_of(inventory(*sizes), ranks, "balanced")
    assert lower_bound(sizes, ranks) <= loads.max() == optimum(sizes, ranks)
    assert not split


def test_balanced_beats_greedy_where_greedy_is_wrong():
    assert [map_of(inventory(3, 3, 2, 2, 2), 2, s)[0].max() for s in ("greedy", "balanced")] == [
        7,
        6,
    ]


@given(inventories(most=60), st.integers(1, 12))
def test_balanced_is_never_worse_than_greedy(model, ranks):
    assert map_of(model, ranks, "balanced")[0].max() <= map_of(model, ranks, "greedy")[0].max()


def test_balanced_can_weigh_update_time():
    def balance(weigh):
        model = inventory((4096, 4096), (4096, 4096), (256, 65536), (256, 65536), (256, 131072))
        sharding = {"partition": {"strategy": "balanced", "weigh": weigh}}
        return zsim.simulate(scenario(model, 3, sharding=sharding, optimizer="muon")).to_dict(
            advice=False
        )["balance"]

    by_bytes, by_time = balance("bytes"), balance("update-time")
    assert by_bytes["state_imbalance"] == 1 < by_time["state_imbalance"]
    assert by_time["update_imbalance"] < by_bytes["update_imbalance"]


@given(SIZES, st.integers(1, 3))
def test_hybrid_is_within_one_percent_with_the_fewest_splits(sizes, ranks):
    sizes = sorted(100 * size for size in sizes)
    loads, split = map_of(inventory(*sizes), ranks, "hybrid")
    limit = 1.01 * sum(sizes) / ranks
    assert loads.max() <= limit
    assert not split or optimum(sizes[: len(sizes) - len(split) + 1], ranks) > limit


def test_hybrid_splits_only_llamas_embedding_and_head():
    (greedy, _), (hybrid, split), (_, sliced) = (
        map_of("llama-3-8b", 64, s) for s in ("greedy", "hybrid", "slice")
    )
    assert round(greedy.max() / greedy.mean(), 2) == 4.19
    assert hybrid.max() / hybrid.mean() <= 1.01
    assert (split, len(sliced)) == (["model.embed_tokens.weight", "lm_head.weight"], 57)


@pytest.mark.parametrize(
    "strategy", [s for s in (*SHARDING_STRATEGIES, "replicated") if "scalar" not in s]
)
def test_an_exported_map_gives_the_same_owners(strategy, cli, saved, tmp_path):
    path = saved(scenario(ranks=7, sharding={"partition": strategy}))
    assert cli("partition", path, "--export", tmp_path / "map.json").status == 0
    again = zsim.load(path, {"sharding.partition": "map.json"})
    assert zsim.simulate(again).ownership.equals(zsim.simulate(path).ownership)
    assert zsim.verify(again)["passed"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"tensors": {"p0.weight": [[0, 3, 0], [4, 8, 1]]}},
            "'p0.weight': elements 3:4 have no owner",
        ),
        (
            {"tensors": {"p0.weight": [[0, 5, 0], [4, 8, 1]]}},
            "'p0.weight': elements 4:5 have two owners",
        ),
        ({"tensors": {"p0.weight": 0, "p0.wieght": 1}}, "unknown tensor 'p0.wieght'"),
        ({"tensors": {}}, "'p0.weight' has no owner"),
        ({"tensors": {"p0.weight": 2}}, "outside the shard group"),
        ({"ranks": 3}, "the map is for 3 ranks"),
        ({"version": 3}, "upgrade"),
    ],
)
def test_a_bad_map_is_refused_with_the_place(change, message, cli, saved):
    saved(json.dumps({"version": 1, "ranks": 2, "tensors": {"p0.weight": 0}} | change), "map.json")
    run = cli("run", saved(scenario(inventory(8), 2, sharding={"partition": "map.json"})))
    assert run.status == 2
    assert "map.json" in run.err
    assert message in run.err
