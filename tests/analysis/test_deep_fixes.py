"""The search for a fix on a model of so many blocks that its trials are estimated."""

import pytest
from support import scenario

import zsim
from zsim.analysis import depth, fixes
from zsim.program.operations import STEP_PHASES
from zsim.simulation.run import simulate

SIZES = {"layers": 25, "hidden": 256, "heads": 4, "vocab": 256}


@pytest.fixture(autouse=True)
def few_blocks_are_deep(monkeypatch):
    monkeypatch.setattr(depth, "_LEAST_GAIN", 1)


def outcome_of(model=SIZES):
    cluster = {"device": {"memory": "1 GiB", "reserve": 0}}
    training = {"sequence_length": 2048, "micro_batch": 4}
    return simulate(zsim.load(scenario(model, 1, cluster, training=training)))


def test_only_the_fix_that_is_offered_runs_in_full_and_it_is_the_same(monkeypatch):
    outcome, full_runs = outcome_of(), []
    monkeypatch.setattr(fixes, "simulate", lambda job: full_runs.append(job) or simulate(job))
    fix = fixes.fix_for(outcome)
    assert full_runs == [fix.edit.scenario]
    monkeypatch.setattr(fixes, "blocks_to_estimate", lambda *_: None)
    assert fix.figures() == fixes.fix_for(outcome).figures()


def test_a_change_that_only_seemed_to_fit_is_not_offered(monkeypatch):
    monkeypatch.setattr(fixes, "blocks_to_estimate", lambda *_: 2)
    monkeypatch.setattr(depth.Estimate, "_fit", lambda _, low, high: high)
    fix = fixes.fix_for(outcome_of())
    assert simulate(fix.edit.scenario).verdict.word == "fits"


def test_blocks_that_differ_are_not_estimated():
    assert depth.blocks_to_estimate(outcome_of({"source": SIZES}), STEP_PHASES) == 8
    unequal = outcome_of({"source": SIZES, "frozen": ["model.layers.1*"]})
    assert depth.blocks_to_estimate(unequal, STEP_PHASES) is None
