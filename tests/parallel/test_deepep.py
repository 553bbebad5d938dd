"""DeepEP's traffic, against a count over every choice of experts that a token could make."""

from itertools import combinations
from statistics import mean

import pytest
from support import scenario, steady_collectives

import zsim

EXPERTS, CHOSEN, HIDDEN, TOKENS = 16, 4, 256, 1024
MODEL = {"layers": 1, "hidden": HIDDEN, "heads": 4, "ffn": 64, "vocab": 128, "gated_mlp": True}
MODEL |= {"experts": EXPERTS, "experts_per_token": CHOSEN}


def simulate(ranks, per_node, expert, **options):
    sharding = {"framework": "megatron", "options": {"moe_token_dispatcher_type": "flex"} | options}
    sections = {"parallel": {"expert": expert}, "training": {"sequence_length": TOKENS}}
    cluster = {"ranks_per_node": per_node}
    return zsim.simulate(scenario(MODEL, ranks, cluster, sharding=sharding, **sections))


@pytest.mark.parametrize(("per_node", "places"), [(8, 8), (4, 2), (2, 4)])
def test_a_token_goes_once_to_each_rank_or_else_to_each_node(per_node, places):
    choices = combinations(range(EXPERTS), CHOSEN)
    copies = mean(len({expert * places // EXPERTS for expert in choice}) for choice in choices)
    sent = steady_collectives(simulate(8, per_node, 8)).query("op == 'all_to_all'")
    assert sent.bytes.tolist() == pytest.approx([copies * TOKENS * HIDDEN * 2] * 4, abs=1)


def test_the_experts_do_the_same_work_under_either_dispatcher():
    results = simulate(8, 8, 8), simulate(8, 8, 8, moe_token_dispatcher_type="alltoall")
    for result in results:
        flops = result.operators.query("name == 'experts'").flops.sum()
        assert flops == 2 * TOKENS * CHOSEN * 3 * HIDDEN * 64


def test_what_megatron_refuses():
    with pytest.raises(zsim.ScenarioError, match="expert or expert_tensor above 1"):
        simulate(2, 2, 1)
    with pytest.raises(zsim.ScenarioError, match="cannot pad"):
        simulate(2, 2, 2, moe_expert_capacity_factor=1, moe_pad_expert_input_to_capacity=True)
