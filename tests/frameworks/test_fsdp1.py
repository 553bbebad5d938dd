"""FSDP1 against recordings of PyTorch, and its memory against arithmetic."""

import pytest
from support import recording, scenario, steady_collectives

import zsim

SIZES = {"layers": 4, "hidden": 256, "heads": 4, "vocab": 512, "gated_mlp": True}
BLOCK = 16 * 256 * 256 + 2 * 256
WHOLE = 4 * BLOCK + 2 * 512 * 256 + 256


def run(model=SIZES, ranks=4, options=None, checkpoint=None, cluster=None, **training):
    sharding = {"framework": "fsdp1", "options": options or {}}
    training = {"activation_memory": 0} | training
    sections = {"sharding": sharding, "training": training, "checkpoint": checkpoint or {}}
    return zsim.simulate(scenario(model, ranks, cluster, **sections))


def live(result, phase, category, space="device"):
    rows = result.memory.query("rank == 0 and phase == @phase and space == @space")
    return rows.bytes[rows.category == category].sum()


@pytest.mark.parametrize("case", recording("frameworks/fsdp1.json.gz"), ids=lambda c: c["strategy"])
def test_recorded_state_and_collectives_in_order(case):
    options = {key: case[key] for key in ("use_orig_params", "no_sync", "reduce_dtype")}
    options["sharding_strategy"] = case["strategy"]
    job = scenario(
        case["model"],
        case["world"],
        training={"accumulation": case["micro_batches"], "precision": case["precision"]},
        sharding={"framework": "fsdp1", "shard_group": case["dp_shard"], "options": options},
    )
    result = zsim.simulate(job)
    moments = result.ranks.moment_bytes
    assert [moments[r["rank"]] for r in case["ranks"]] == [r["state_bytes"] for r in case["ranks"]]
    rows = steady_collectives(result)
    ours = list(zip(rows.phase, rows.op, rows.bytes, rows.group_size, strict=True))
    assert ours == [(p, op, size, n) for p, op, size, _, n in case["collectives"] if size > 8]


def test_no_sync_keeps_every_gradient_whole():
    kept = run(ranks=8, options={"no_sync": True}, accumulation=3)
    assert live(kept, "forward", "gradient") == 2 * WHOLE
    assert live(run(ranks=8, accumulation=3), "forward", "gradient") == 4 * WHOLE / 8


def test_shard_grad_op_holds_every_unit_after_forward():
    result = run(options={"sharding_strategy": "shard_grad_op"})
    assert live(result, "forward", "parameter") == 2 * WHOLE


def test_a_hybrid_strategy_shards_inside_a_node():
    result = run(
        ranks=8, options={"sharding_strategy": "HYBRID_SHARD"}, cluster={"ranks_per_node": 2}
    )
    assert set(result.ranks.owned_elements) == {WHOLE / 2}


def test_offload_leaves_nothing_on_the_device_between_steps():
    result = run(options={"cpu_offload": {"offload_params": True}})
    assert set(result.ranks.resting_bytes) == {0}
    assert live(result, "update", "gradient", "host") == 4 * WHOLE / 4


def test_autocast_gathers_fp32_unless_param_dtype_says_otherwise():
    def gathered(**options):
        rows = steady_collectives(run(options=options, precision="bf16-autocast"))
        return rows.bytes[rows.phase == "forward"].sum()

    assert (gathered(), gathered(param_dtype="bf16")) == (4 * WHOLE, 2 * WHOLE)


def test_adapters_are_units_of_their_own():
    model = {"source": SIZES, "lora": {"rank": 8, "targets": ["q_proj"]}}
    rows = steady_collectives(run(model))
    assert list(rows.bytes[rows.op == "reduce_scatter"]) == [2 * 8 * 256] * 8


def test_frozen_tensors_in_a_trained_flat_are_reduced_as_zeros():
    model = {"source": SIZES, "frozen": "*mlp*"}
    rows = steady_collectives(run(model, options={"use_orig_params": True}, precision="bf16-true"))
    assert rows.bytes[rows.op == "reduce_scatter"].sum() == 2 * WHOLE


def test_a_module_that_is_partly_frozen_needs_the_original_parameters():
    with pytest.raises(zsim.ScenarioError, match=r"use_orig_params.*share a flat parameter"):
        run({"source": "gpt2", "frozen": "*.bias"})


def test_a_sharded_state_dict_is_a_second_copy_and_a_gathered_unit():
    rank = run(checkpoint={"mode": "sharded"}).ranks.iloc[0]
    assert rank.checkpoint_peak_bytes - rank.resting_bytes == 12 * WHOLE / 4 + 4 * BLOCK
