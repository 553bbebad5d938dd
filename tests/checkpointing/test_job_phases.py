"""The order of a job's phases, who takes part in a save, and what is said about it."""

import pytest
from support import inventory, scenario

import zsim


def notes_of(sharding="fsdp", parallel=None, **checkpoint):
    data = scenario(sharding=sharding, checkpoint=checkpoint, parallel=parallel or {})
    return " ".join(zsim.simulate(data).to_dict(advice=False)["notes"])


@pytest.mark.parametrize(
    ("checkpoint", "key"),
    [
        ({"target_rank": 4}, "checkpoint.target_rank"),
        ({"callers": [0, 4]}, "checkpoint.callers"),
        ({"callers": [1, 2]}, "checkpoint.callers"),
    ],
)
def test_a_save_names_ranks_that_exist_and_its_target_calls_it(checkpoint, key):
    with pytest.raises(zsim.ScenarioError) as refused:
        zsim.simulate(scenario(ranks=4, checkpoint=checkpoint))
    assert refused.value.key == key


def test_only_what_the_scenario_leaves_out_is_listed_as_assumed():
    assumed = zsim.simulate(scenario(checkpoint={"mode": "async"})).to_dict(advice=False)[
        "assumptions"
    ]
    assert assumed["checkpoint.start"] == "meta"
    assert "checkpoint.mode" not in assumed


def test_a_mode_that_the_framework_lacks_or_refuses_is_named():
    assert "deepspeed has no async save of its own" in notes_of("deepspeed", mode="async")
    assert "of its own" not in notes_of(mode="async")
    assert "refuses" in notes_of("megatron", mode="fully_sharded_model_space")


@pytest.mark.parametrize(
    ("checkpoint", "is_idle"),
    [
        ({"mode": "async"}, False),
        ({"mode": "sharded"}, True),
        ({"mode": "async", "only_target": True}, True),
    ],
)
def test_staging_is_said_to_have_no_effect_where_nothing_is_staged(checkpoint, is_idle):
    assert ("has no effect" in notes_of("ddp", staging="pinned", **checkpoint)) == is_idle


@pytest.mark.parametrize("tensor", [1, 2])
def test_megatron_is_said_to_gather_by_data_group_only_on_a_split_model(tensor):
    notes = notes_of("megatron", {"tensor": tensor}, mode="dp_zero_gather_scatter")
    assert ("each data group" in notes) == (tensor > 1)


def test_no_pipeline_stage_starts_a_phase_before_all_have_left_the_last():
    checkpoint = {"resume": "host", "export": "offline"}
    data = scenario(
        sharding="fsdp",
        parallel={"pipeline": 2, "layers": [3, 0]},
        training={"accumulation": 2},
        checkpoint=checkpoint,
    )
    phases = zsim.simulate(data).timeline.groupby("phase")
    starts, ends = phases.start.min(), phases.end.max()
    assert ends["save"] <= starts["resume"] + 1e-9
    assert ends["resume"] <= starts["export"] + 1e-9


def test_a_job_saves_after_its_last_step():
    spans = zsim.simulate(scenario(inventory(64), training={"steps": 4})).timeline
    assert set(spans[spans.phase == "save"].step) == {spans.step.max()} == {4}


def test_adafactor_on_flat_pieces_is_warned_of():
    data = scenario(inventory((64, 64)), sharding="fsdp1", optimizer="adafactor")
    assert "factors none" in " ".join(zsim.simulate(data).to_dict(advice=False)["warnings"])


def test_a_deadlock_names_the_ranks_that_do_not_call_save():
    with pytest.raises(zsim.DeadlockError) as stuck:
        zsim.simulate(scenario(ranks=4, checkpoint={"callers": [0, 2]}))
    assert list(stuck.value.absent) == [1, 3]
