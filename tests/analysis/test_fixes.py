"""What "Fix" offers for a job that runs out of memory."""

import pytest
from support import inventory, scenario

import zsim
from zsim.analysis.advice import limits_of
from zsim.analysis.fix_candidates import fix_candidates
from zsim.analysis.fixes import fix_for
from zsim.simulation.run import simulate

SMALL = {"layers": 2, "hidden": 512, "heads": 8, "vocab": 100_000, "gated_mlp": True}
WIDE = {"layers": 2, "hidden": 2048, "heads": 8, "vocab": 256, "gated_mlp": True}


def outcome_of(memory, model=SMALL, ranks=1, **sections):
    cluster = {"device": {"memory": memory, "reserve": 0}}
    return simulate(zsim.load(scenario(model, ranks, cluster, **sections)))


def test_logits_that_do_not_fit_are_never_made():
    """Three fp32 copies of 8,192 x 100,000 logits take 9.2 GiB, and the state 1.7 GiB."""
    fix = fix_for(outcome_of("4 GiB", training={"sequence_length": 8192}))
    assert fix.change == {"training.loss": "fused"}
    assert (fix.verdict, fix.changes_numbers) == ("fits", [])


def test_no_single_change_that_fits_is_faster_than_the_one_offered():
    outcome = outcome_of("8 GiB", training={"sequence_length": 2048, "micro_batch": 4})
    others = (
        simulate(outcome.scenario.replace(o.change)) for o in fix_candidates(outcome, "forward")
    )
    times = [other.step_time for other in others if other.verdict.word == "fits"]
    assert len(times) > 1
    assert fix_for(outcome).step_time <= max(min(times), 1.02 * outcome.step_time)


def test_a_pair_is_offered_where_no_single_change_suffices():
    """The logits take 18 GiB, and one block's scores 12 GiB."""
    training = {"sequence_length": 16384, "attention": "unfused"}
    fix = fix_for(outcome_of("5 GiB", training=training))
    assert fix.change == {"training.attention": "flash", "training.loss": "fused"}


def test_a_change_of_numbers_is_named_beside_a_fix_that_keeps_them(cli, saved):
    """135 million parameters take 2.0 GiB with Adam's fp32 moments, and 1.3 GiB with 8 bits."""
    outcome = outcome_of("1.9 GiB", WIDE, sharding="fsdp1", training={"sequence_length": 64})
    fix = fix_for(outcome)
    assert fix.changes_numbers == ["optimizer.name"]
    assert fix.same_numbers.change == {"sharding.options.cpu_offload": True}
    assert fix.same_numbers.step_time > fix.step_time
    screen = " ".join(cli("run", saved(outcome.scenario.text(), "run.yaml")).out.split())
    assert "optimizer.name changes the training's numbers Or to keep them: --set" in screen


def test_whole_gradients_under_no_sync_are_given_up_first():
    sharding = {"framework": "fsdp1", "options": {"no_sync": True}}
    training = {"sequence_length": 2048, "accumulation": 2, "recompute": "full", "compile": True}
    outcome = outcome_of("1.6 GiB", WIDE | {"layers": 8}, 64, sharding=sharding, training=training)
    assert fix_for(outcome).change == {"sharding.options.no_sync": False}


@pytest.mark.parametrize(("ranks", "warns"), [(8, False), (64, True)])
def test_fsdp_names_the_padding_of_stacked_experts(ranks, warns):
    job = scenario(SMALL | {"experts": 8, "experts_per_token": 2}, ranks, sharding="fsdp")
    said = [
        w
        for w in zsim.simulate(job).to_dict(advice=False)["warnings"]
        if "set parallel.expert" in w
    ]
    assert bool(said) == warns


def test_a_pile_of_changes_keeps_the_global_batch_and_needs_each_of_them():
    training = {"sequence_length": 32768, "micro_batch": 2}
    outcome = outcome_of("0.3 GiB", SMALL | {"vocab": 256}, 8, sharding="fsdp", training=training)
    change = fix_for(outcome).change
    changed = simulate(outcome.scenario.replace(change))
    assert change["training.accumulation"] > 2 and changed.verdict.word == "fits"
    assert changed.tokens_per_second * changed.step_time == pytest.approx(8 * 2 * 32768)
    for key in change.keys() - {"training.accumulation"}:
        fewer = {other: value for other, value in change.items() if other != key}
        assert simulate(outcome.scenario.replace(fewer)).verdict.word != "fits", key


def test_of_changes_that_all_gain_time_the_fastest_is_offered():
    """Eight experts' rows are padded to 64 ranks, unless the experts get an axis."""
    job = scenario("mixtral-8x7b", 64, sharding="fsdp", training={"recompute": "full"})
    outcome = simulate(zsim.load(job))
    assert fix_for(outcome).change == {"parallel.expert": 8}
    assert "inside and between nodes at once" in limits_of(outcome)[0].cause


def test_a_pipeline_that_the_model_cannot_fill_is_refused_and_so_is_no_fix():
    data = scenario(inventory(*[(1000, 1000)] * 4), sharding="fsdp", training={"accumulation": 2})
    with pytest.raises(zsim.ScenarioError, match="too few blocks"):
        zsim.simulate(data | {"parallel": {"pipeline": 2}})
