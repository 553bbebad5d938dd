"""DPO's reference model, against how TRL prepares and runs it."""

import pytest
from support import scenario, steady_collectives

import zsim

SIZES = {"layers": 4, "hidden": 256, "heads": 4, "ffn": 512, "vocab": 1024, "gated_mlp": True}
P = 4 * (4 * 256 * 256 + 3 * 256 * 512 + 2 * 256) + 2 * 1024 * 256 + 256


def deepspeed(stage, **zero):
    options = {"zero_optimization": {"stage": stage, **zero}, "bf16": {"enabled": True}}
    return {"framework": "deepspeed", "options": options}


def with_and_without(sharding, ranks=4, **sections):
    models = {"source": SIZES, "reference": True}, SIZES
    return [zsim.simulate(scenario(m, ranks, sharding=sharding, **sections)) for m in models]


def gathered(result):
    calls = steady_collectives(result)
    return calls[calls.name == "reference model"].bytes


@pytest.mark.parametrize(
    ("sharding", "resting", "travels"),
    [
        ("ddp", 4 * P, 0),
        ("torch-zero", 4 * P, 0),
        ("megatron", 2 * P, 0),
        ({"stage": 2}, 2 * P, 0),
        (deepspeed(2), 2 * P, 0),
        (deepspeed(3), 2 * P // 4, 2 * P),
        (deepspeed(3, offload_param={"device": "cpu"}), 0, 2 * P),
        ({"stage": 3}, 2 * P // 4, 2 * P),
        ("fsdp", 2 * P // 4, 2 * P),
        ("fsdp1", 2 * P // 4, 2 * P),
    ],
)
def test_what_it_holds_and_gathers_and_that_it_is_not_saved(sharding, resting, travels):
    dpo, plain = with_and_without(sharding, training={"accumulation": 3})
    assert (dpo.ranks.resting_bytes - plain.ranks.resting_bytes).tolist() == [resting] * 4
    assert gathered(dpo).sum() == 3 * travels
    assert dpo.to_dict(advice=False)["save_time"] == pytest.approx(
        plain.to_dict(advice=False)["save_time"], rel=0.01
    )


def test_fsdp2_gathers_all_of_it_at_once_beside_a_buffer_as_large():
    dpo, _ = with_and_without("fsdp", 64, training={"sequence_length": 2})
    assert gathered(dpo).tolist() == [2 * P]
    assert dpo.ranks.steady_peak_bytes[0] - dpo.ranks.resting_bytes[0] > 4 * P


def test_it_costs_one_more_forward():
    dpo, plain = with_and_without("ddp", 1, training={"precision": "bf16-true"})
    forward = plain.operators.forward_seconds.sum()
    assert dpo.step_time - plain.step_time == pytest.approx(forward, rel=0.02)


def test_its_logits_come_on_top_of_the_policys_activations():
    sizes, tokens = SIZES | {"vocab": 100_000, "hidden": 16}, 2048
    job = scenario({"source": sizes, "reference": True}, 1, training={"loss": "chunked"})
    rows = zsim.simulate(job).memory.query("phase == 'forward' and category == 'activation'")
    assert rows.bytes.sum() == pytest.approx(2 * (2 * tokens * 100_000), rel=0.1)


def test_on_a_mesh_each_rank_holds_its_own_part():
    parallel = {"tensor": 2, "pipeline": 2}
    dpo, plain = with_and_without("megatron", parallel=parallel, training={"accumulation": 2})
    extra = dpo.ranks.resting_bytes - plain.ranks.resting_bytes
    assert extra.tolist() == (2 * plain.ranks.parameter_elements).tolist()


def test_with_adapters_off_the_base_serves_and_nothing_more_is_held():
    def lora(**more):
        return scenario({"source": SIZES, "lora": {"rank": 8, **more}}, 1)

    dpo, plain = zsim.simulate(lora(reference_pass=True)), zsim.simulate(lora())
    forward = zsim.simulate(scenario(SIZES, 1)).operators.forward_seconds.sum()
    assert dpo.ranks.resting_bytes[0] == plain.ranks.resting_bytes[0]
    assert dpo.step_time - plain.step_time == pytest.approx(forward, rel=0.02)


def test_two_references_are_refused():
    model = {"source": SIZES, "lora": {"rank": 8, "reference_pass": True}, "reference": True}
    with pytest.raises(zsim.ScenarioError, match="remove one"):
        zsim.simulate(scenario(model))
