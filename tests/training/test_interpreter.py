"""A step is a list of actions: writing equal passes once changes nothing, and shapes may differ."""

from dataclasses import replace

import pytest
from generators import meshes, scenarios
from hypothesis import given
from hypothesis import strategies as st
from support import SMALL_MODEL, scenario

import zsim
from zsim.frameworks.registry import FRAMEWORKS
from zsim.job.job import split_into_stages
from zsim.simulation.prepare import prepare
from zsim.simulation.run import simulate
from zsim.training import interpreter
from zsim.training.actions import PASSES, StepPolicy, step_actions


def figures(data):
    outcome = simulate(zsim.load(data))
    columns = {name: values.tolist() for name, values in outcome.rank_columns.items()}
    return outcome.step_time, outcome.run.end, columns, tuple(outcome.step_split)


def assert_keyed_equals_unkeyed(data):
    """Unkeyed, every pass is written for itself, and is told all there is to tell."""
    keyed, build = figures(data), interpreter.Interpreter.__init__

    def unkeyed(self, hooks):
        told = {"sees_first": PASSES, "sees_last": PASSES, "reuses_passes": False}
        hooks.step_policy = replace(hooks.step_policy, **told)
        build(self, hooks)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.Interpreter, "__init__", unkeyed)
        *exact, split = figures(data)
    assert exact == list(keyed[:-1])
    assert split == pytest.approx(keyed[-1], rel=1e-12)  # Its floats are summed in another order.


@pytest.mark.parametrize("framework", FRAMEWORKS)
@given(data=st.data())
def test_writing_equal_passes_once_changes_no_figure(framework, data):
    drawn = data.draw(scenarios(framework))
    drawn["training"]["accumulation"] += 2
    assert_keyed_equals_unkeyed(drawn)


@given(meshes())
def test_nor_does_it_on_a_mesh(data):
    assert_keyed_equals_unkeyed(data)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_more_micro_batches_add_no_passes_to_write(framework):
    def distinct(accumulation):
        data = scenario(sharding=framework, training={"accumulation": accumulation})
        return len({id(each.operations) for each in simulate(zsim.load(data)).run.program})

    assert distinct(40) == distinct(3)


def test_the_reference_models_forward_is_an_action_of_its_own():
    data = scenario({"source": SMALL_MODEL, "reference": True}, training={"accumulation": 2})
    (job,) = split_into_stages(prepare(zsim.load(data)))
    listed = [(a.kind, a.model, a.batch.number) for a in step_actions(job, StepPolicy())]
    each = [("F", "trained"), ("F", "reference"), ("B", "trained")]
    assert listed[:-2] == [(*action, number) for number in (0, 1) for action in each]
    assert [kind for kind, *_ in listed[-2:]] == ["FINALIZE_GRADS", "UPDATE"]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_batch_runs_at_its_own_shape(framework, monkeypatch):
    """A step whose middle micro-batch is longer has that pass and that peak of a longer job."""

    def run(length):
        training = {"accumulation": 3, "sequence_length": length}
        result = zsim.simulate(scenario(sharding=framework, training=training))
        middle = result.passes.query("micro_batch == 1")
        return (middle.end - middle.start).tolist(), result.ranks.steady_peak_bytes.max()

    def with_a_long_one(job, policy):
        return [
            a._replace(batch=a.batch._replace(length=65536)) if a.batch.number == 1 else a
            for a in step_actions(job, policy)
        ]

    (long, peak), (short, _) = run(65536), run(64)
    monkeypatch.setattr(interpreter, "step_actions", with_a_long_one)
    seconds, mixed_peak = run(64)
    assert seconds == pytest.approx(long) and seconds != pytest.approx(short)
    assert mixed_peak == peak
