"""FLOPs by pass, against counts written out here and against recorded steps."""

import pytest
from support import recording, scenario

import zsim
from zsim.model.breakdown import flops_of
from zsim.model.profile import profiles_of
from zsim.simulation.prepare import prepare

L, H, HEADS, KV, F, V, S, B = 3, 256, 8, 2, 640, 1000, 128, 2
T = S * B
SIZES = {"layers": L, "hidden": H, "heads": HEADS, "kv_heads": KV, "ffn": F, "vocab": V}
SIZES |= {"gated_mlp": True}
PROJECTIONS = 2 * T * (2 * H * H + 2 * H * H * KV // HEADS)
MATRIX = 2 * T * H * F
SCORES = 4 * T * S * H
HEAD = 2 * T * H * V


def flops_by_pass(model=SIZES, **training):
    training = {"sequence_length": S, "micro_batch": B} | training
    job = prepare(zsim.load(scenario(model, 1, training=training)))
    totals = dict.fromkeys(("forward", "recompute", "input", "weight"), 0)
    for profile in profiles_of(job.model, job.workload):
        totals["forward"] += sum(flops_of(call.work) for call in profile.forward)
        totals["recompute"] += sum(flops_of(call.work) for call in profile.recompute)
        for call in profile.backward:
            for place, work in enumerate(call.work):
                totals["weight" if place in call.for_weights else "input"] += flops_of([work])
    return totals


@pytest.mark.parametrize("attention", ["flash", "unfused"])
def test_each_product_has_two_gradients_and_attention_none_for_weights(attention):
    products = L * (PROJECTIONS + 3 * MATRIX) + HEAD
    assert flops_by_pass(attention=attention) == {
        "forward": products + L * SCORES,
        "recompute": 0,
        "input": products + 2 * L * SCORES,
        "weight": products,
    }


def test_recomputation_stops_before_a_blocks_last_product():
    assert flops_by_pass(recompute="full")["recompute"] == L * (PROJECTIONS + 2 * MATRIX + SCORES)
    assert flops_by_pass(recompute=1 / 3)["recompute"] == PROJECTIONS + 2 * MATRIX + SCORES


def test_selective_recomputation_runs_every_other_product_again():
    keys, output, up = 2 * T * H * H * KV // HEADS, 2 * T * H * H, MATRIX
    assert flops_by_pass(recompute="selective")["recompute"] == L * (keys + output + up)


def test_recomputing_attention_adds_only_its_scores():
    again, once = flops_by_pass(recompute="attention"), flops_by_pass()
    assert sum(again.values()) - sum(once.values()) == L * SCORES


def test_backward_ends_at_the_first_trained_tensor():
    frozen = ["*embed_tokens*", "*layers.0.*", "*layers.1.*", "lm_head*"]
    totals = flops_by_pass({"source": SIZES, "frozen": frozen})
    assert totals["weight"] == PROJECTIONS + 3 * MATRIX
    assert totals["input"] == PROJECTIONS + 3 * MATRIX + 2 * SCORES + HEAD


@pytest.mark.parametrize("chosen", [1, 2, 8])
def test_only_the_chosen_experts_compute(chosen):
    totals = flops_by_pass(SIZES | {"experts": 8, "experts_per_token": chosen})
    router = 2 * T * H * 8
    assert totals["forward"] == L * (PROJECTIONS + SCORES + router + chosen * 3 * MATRIX) + HEAD


def test_utilization_counts_as_the_palm_paper_does():
    """6 N + 12 L H S operations a token (Chowdhery et al. 2022, appendix B)."""
    run = zsim.simulate(scenario(SIZES, training={"sequence_length": S})).to_dict(advice=False)
    matrices = (L * (PROJECTIONS + 3 * MATRIX) + HEAD) // (2 * T)
    achieved = run["tokens_per_second"] * (6 * matrices + 12 * L * H * S)
    assert run["flops_utilization"] == pytest.approx(achieved / (4 * 989e12), rel=1e-3)


@pytest.mark.parametrize("case", recording("steps.json.gz"), ids=lambda case: case["model"])
def test_recorded_steps(case):
    stored = "bf16" if case["precision"] == "bf16-true" else "fp32"
    model = {"source": case["model"], "lora": case["lora"], "frozen_dtype": stored}
    training = {k: case[k] for k in ("sequence_length", "micro_batch", "precision", "recompute")}
    training["attention"] = "flash" if case["attention"] == "sdpa" else "unfused"
    totals = flops_by_pass(model, **training)
    assert totals.pop("forward") == case["matmul_flops"] + case["attention_flops"]
    assert sum(totals.values()) == pytest.approx(case["backward_flops"], rel=0.002)

    result = zsim.simulate(scenario(model, 1, training=training, optimizer="sgd", sharding="ddp"))
    assert result.operators.saved_bytes.sum() == pytest.approx(case["saved_bytes"], rel=0.005)
    rank = result.ranks.iloc[0]
    peak = rank.steady_peak_bytes - rank.resting_bytes
    assert peak == pytest.approx(case["peak_with_gradients_bytes"], rel=0.02)


def test_selective_recomputation_keeps_the_first_product_and_every_other_one():
    training = {"sequence_length": S, "micro_batch": B, "recompute": "selective"}
    rows = zsim.simulate(scenario(SIZES, training=training)).operators
    kept = rows[(rows.kind == "matmul") & (rows.saved_bytes > 0)]
    names = [module.rpartition(".")[2] for module in kept.module]
    assert names == ["q_proj", "v_proj", "gate_proj", "down_proj"]
