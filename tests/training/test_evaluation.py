"""The evaluation phase, against the peaks recorded from Trainer and against counts by hand."""

import json
from pathlib import Path

import pytest

import zsim
from zsim.result.memory import in_phases

RECORDED = json.loads((Path(__file__).parents[1] / "data/lengths/evaluation.json").read_text())
MODEL = {"layers": 4, "hidden": 256, "heads": 4, "vocab": 32000}
LENGTH = 128
LOGITS = LENGTH * MODEL["vocab"]


def job(evaluation, ranks=1, **sections):
    training = {"sequence_length": LENGTH, "accumulation": 4} | sections.pop("training", {})
    scenario = {"model": MODEL, "cluster": {"ranks": ranks}, "training": training}
    return zsim.simulate(scenario | sections | {"evaluation": evaluation})


def held(result):
    """Return the bytes of each allocation at the evaluation's highest peak."""
    point = result._outcome.memory.highest_rank(in_phases(["evaluation"]))
    return {holding.name: holding.bytes for holding in point.holdings}


@pytest.mark.parametrize(
    "case", [c for c in RECORDED if not (c["kv_cache"] or c["lengths"])], ids=lambda c: c["id"]
)
def test_the_peak_is_the_trainers(case):
    result = job(
        {key: case[key] for key in ("micro_batch", "samples", "keeps_logits")},
        model=case["model"] | {"gated_mlp": True, "tied_embeddings": False},
        training={"sequence_length": case["sequence_length"], "precision": "bf16-true"},
    )
    rows = result.memory.query("phase == 'evaluation' and space == 'device'")
    above_rest = rows.bytes.sum() - result.ranks.resting_bytes[0]
    assert above_rest == pytest.approx(case["peak_bytes"], rel=0.005)


@pytest.mark.parametrize(
    "sections",
    [
        *({"sharding": name} for name in ("ddp", "torch-zero", "fsdp", "fsdp1", "megatron")),
        {"sharding": {"framework": "generic", "stage": 3}},
        {"sharding": {"framework": "generic", "options": {"overlap_parameters": True}}},
        *({"sharding": {"framework": "deepspeed", "stage": stage}} for stage in (1, 2, 3)),
        {"sharding": "fsdp", "parallel": {"pipeline": 2}},
        {"sharding": "megatron", "parallel": {"pipeline": 2, "virtual_stages": 2, "tensor": 2}},
        {"sharding": "fsdp", "model": {"source": MODEL, "reference": True}},
    ],
    ids=str,
)
def test_it_leaves_the_steps_and_the_save_as_they_were(sections):
    plain, evaluating = (job(each, 4, **sections) for each in (None, {"samples": 200}))
    assert held(evaluating)["logits and loss"] >= 8 * LOGITS
    assert evaluating.step_time == plain.step_time
    assert evaluating.ranks.equals(plain.ranks)


def test_every_rank_keeps_all_logits_twice_even_with_a_fused_loss():
    evaluation = {"micro_batch": 2, "samples": 64, "keeps_logits": True}
    peak = held(job(evaluation, 4, sharding="ddp", training={"loss": "fused"}))
    assert peak["logits kept for the metrics"] == peak["copy of the kept logits"] == 64 * LOGITS * 4


def test_a_fused_loss_needs_no_whole_logits():
    assert held(job({}, training={"loss": "fused"})).get("logits and loss", 0) < 8 * LOGITS


def test_autocast_keeps_its_copies_of_trained_weights():
    result = job({}, sharding="ddp", training={"precision": "bf16-autocast"})
    matrices = 4 * 12 * 256**2 + 256 * 32000
    assert held(result)["autocast copies of weights"] == pytest.approx(2 * matrices, rel=0.01)


@pytest.mark.parametrize(
    ("evaluation", "change"),
    [
        ({"micro_batch": 4096}, {"evaluation.micro_batch": 1024}),
        ({"samples": 10_000, "keeps_logits": True}, {"evaluation.keeps_logits": False}),
    ],
)
def test_a_job_that_dies_in_its_evaluation_gets_a_fix_there(evaluation, change):
    result = job(evaluation, sharding="ddp")
    assert result.verdict == "out-of-memory"
    assert (result.fix["phase"], result.fix["change"]) == ("evaluation", change)


def test_a_model_without_operators_has_a_gap_only_if_the_evaluation_is_larger():
    sections = {"model": {"parameters": 10**6}, "training": {"activation_memory": "1 GiB"}}
    assert job({"micro_batch": 1}, **sections).verdict == "fits"
    assert [gap["key"] for gap in job({}, **sections).gaps] == ["model", "evaluation"]
