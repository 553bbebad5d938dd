"""Every map covers its model once, and the reported field cases come out as reported."""

import numpy as np
import pytest
from generators import SHARDING_STRATEGIES, inventories
from hypothesis import given
from hypothesis import strategies as st
from support import inventory, layout_of, on_cpu, scenario, steady_collectives

import zsim
from zsim.partition.reshard import moves_between

GIB = 2**30
STRATEGY, RANKS = st.sampled_from(SHARDING_STRATEGIES), st.integers(1, 9)


def simulate(model, ranks, partition, **sections):
    return zsim.simulate(scenario(model, ranks, sharding={"partition": partition}, **sections))


def owner_of_each_element(result):
    owners = {
        row.name: [[] for _ in range(row.elements)]
        for row in result.parameters.query("trainable").itertuples()
    }
    for row in result.ownership.itertuples():
        for element in owners.get(row.parameter, [])[row.start : row.stop : row.stride]:
            element.append(row.rank)
    return owners


@pytest.mark.parametrize("strategy", SHARDING_STRATEGIES)
@given(inventories(), RANKS)
def test_every_element_has_exactly_one_owner(strategy, model, ranks):
    owners = owner_of_each_element(simulate(model, ranks, strategy))
    assert {len(element) for tensor in owners.values() for element in tensor} == {1}


@given(inventories(), RANKS, STRATEGY, RANKS, STRATEGY)
def test_a_reshard_gives_each_element_one_source_and_one_destination(
    model, ranks, old, new_ranks, new
):
    before, after = (
        owner_of_each_element(simulate(model, n, s)) for n, s in ((ranks, old), (new_ranks, new))
    )
    moved = {name: [[] for _ in elements] for name, elements in before.items()}
    data = scenario(model, ranks, sharding={"partition": old})
    for move in zsim.checkpoint(data, new_ranks, new)["reshard"]["moves"]:
        for element in moved[move["tensor"]][move["start"] : move["stop"] : move["stride"]]:
            element += [move["old_rank"], move["new_rank"]]
    assert moved == {n: [a + b for a, b in zip(before[n], after[n], strict=True)] for n in before}


def test_replicated_state_goes_to_every_new_holder():
    old, new = (
        layout_of(scenario(inventory(4), 2, sharding={"partition": p}))
        for p in ("slice", "replicated")
    )
    moves = moves_between(
        old.ownership.placements["p0.weight"], new.ownership.placements["p0.weight"]
    )
    assert list(zip(moves.start, moves.old_rank, moves.new_rank, strict=True)) == [
        (0, 0, 0),
        (2, 1, 0),
        (0, 0, 1),
        (2, 1, 1),
    ]


@pytest.mark.parametrize(
    ("strategy", "gibibytes"),
    [
        ("greedy", [11.25, 5.87, 5.87]),
        ("round-robin", [15.62, 10.75, 6.71]),
        ("slice", [11.22, 5.61, 1.40]),
    ],
)
def test_the_embeddings_owner_holds_more_than_its_share(strategy, gibibytes):
    """Megatron-LM #2163."""
    tables = [simulate("llama-3-8b", ranks, strategy).ranks for ranks in (8, 16, 64)]
    assert [round((t.master_bytes + t.moment_bytes).max() / GIB, 2) for t in tables] == gibibytes


def test_greedy_stops_improving_at_sixteen_ranks():
    balance = simulate("llama-3-8b", 64, "greedy").to_dict(advice=False)["balance"]
    assert (balance["useful_ranks"], balance["limiting_tensor"]) == (
        16,
        "model.embed_tokens.weight",
    )


@pytest.mark.parametrize("ranks", [4, 8])
def test_round_robin_falls_in_step_with_the_layers(ranks):
    """Megatron-LM #2162."""
    params = [
        {"name": f"layers.{i}.{kind}.weight", "shape": [4, 4]} for i in range(8) for kind in "abcd"
    ]
    result = simulate({"params": params}, ranks, "round-robin")
    kinds = result.ownership.groupby("rank").parameter.agg(
        lambda names: len({n.split(".")[2] for n in names})
    )
    assert set(kinds) == {1}
    assert "share the factor 4" in result.to_dict(advice=False)["warnings"][0]


@pytest.mark.parametrize(("stride", "visits"), [(1, [0, 1, 2, 3, 0]), (2, [0, 2, 0, 2, 0])])
def test_a_stride_that_shares_a_factor_misses_ranks(stride, visits):
    result = simulate(inventory(*[4] * 5), 4, {"strategy": "round-robin", "stride": stride})
    assert list(result.ownership["rank"]) == visits
    assert ["never reaches ranks 1, 3" in w for w in result.to_dict(advice=False)["warnings"]] == [
        True
    ] * (stride - 1)


def test_more_ranks_than_tensors():
    """ColossalAI #3954."""
    result = simulate(inventory(*[64] * 5), 8, "greedy")
    assert list(result.to_dict(advice=False)["balance"]["empty_ranks"]) == [5, 6, 7]
    assert result.timeline.query("kind == 'transfer'").groupby("rank").size().nunique() == 1
    assert (
        len(simulate("llama-3-8b", 512, "greedy").to_dict(advice=False)["balance"]["empty_ranks"])
        == 221
    )


def test_frozen_weights_count_as_load():
    """transformers #9156."""
    result = zsim.simulate(scenario({"source": "gpt2", "frozen": "*.wte.*"}, sharding="torch-zero"))
    assert [size > 0 for size in result.ranks.moment_bytes] == [False, True, True, True]


def test_tied_weights_stay_one():
    """NVIDIA-NeMo/Automodel #2511."""
    result = simulate("gpt2", 4, "greedy")
    assert (result.parameters.elements.sum(), len(result.parameters), len(result.ownership)) == (
        124_439_808,
        148,
        148,
    )
    assert result.parameters.aliases[0] == ("lm_head.weight",)


@pytest.mark.parametrize(("matrices_in_a_bucket", "waste"), [(100, 0.25), (128, 0)])
def test_whole_matrix_buckets_are_padded(matrices_in_a_bucket, waste):
    """Megatron-LM #5415."""
    options = {"bucket_size": matrices_in_a_bucket * 64 * 2, "equal_shares": True}
    result = zsim.simulate(
        on_cpu(inventory(*[(8, 8)] * 128), 32, {"partition": "round-robin", "options": options})
    )
    assert steady_collectives(result).query(
        "op == 'reduce_scatter'"
    ).bytes.sum() == 128 * 64 * 2 * (1 + waste)


def test_equal_bytes_are_unequal_work_under_muon():
    """Megatron-LM #6379. An iteration on m x n costs 4nm^2 + 2m^3."""
    shapes = [(16384, 16384), (4096, 65536)]
    balance = simulate(inventory(*shapes), 2, "greedy", optimizer="muon").to_dict(advice=False)[
        "balance"
    ]
    flops = np.array([4 * n * m**2 + 2 * m**3 for m, n in shapes])
    assert balance["state_imbalance"] == 1
    assert balance["update_imbalance"] == pytest.approx(flops.max() / flops.mean(), rel=0.03)


def test_muon_keeps_one_momentum_and_needs_whole_matrices_or_a_gather():
    whole = simulate("llama-3-8b", 8, "balanced", optimizer="muon")
    matrices = 32 * (2 * 4096 * 4096 + 2 * 1024 * 4096 + 3 * 14336 * 4096)
    assert whole.ranks.moment_bytes.sum() == 4 * matrices + 8 * (8_030_261_248 - matrices)
    with pytest.raises(zsim.ScenarioError, match=r"optimizer\.gather: Muon needs whole matrices"):
        simulate("llama-3-8b", 8, "rows", optimizer="muon")
    gathered = simulate("llama-3-8b", 8, "rows", optimizer={"name": "muon", "gather": "all-gather"})
    assert steady_collectives(gathered).query("name == 'matrices'").bytes.sum() == 2 * matrices


def test_a_partition_per_group_and_a_function():
    def to_last_rank(tensors, ranks):
        return {tensor.name: ranks - 1 for tensor in tensors}

    partition = {"strategy": "rows", "groups": {"no-decay": to_last_rank}}
    result = simulate(inventory((2, 3), 5), 2, partition, optimizer={"groups": "decay"})
    assert list(zip(result.ownership.stop, result.ownership["rank"], strict=True)) == [
        (3, 0),
        (6, 1),
        (5, 1),
    ]
