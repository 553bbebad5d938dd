import json
from itertools import takewhile

import numpy as np
import pytest
from support import SCENARIOS, inventory, scenario, steady_collectives, written

import zsim
from zsim.verification.execution import execute
from zsim.verification.faults import FAULTS
from zsim.verification.order import EventOrder
from zsim.verification.problem import ToyProblem
from zsim.verification.sharded_run import ShardedRun, load_state
from zsim.verification.stage import StageExecutor

EVERYTHING_ON = SCENARIOS / "gpt2-verify.yaml"
FIRST_STEP_AT_FAULT = {
    "local-clip": 1,
    "local-overflow": 3,
    "tied-twice": 1,
    "stale-parameters": 2,
    "wrong-group": 1,
    "lost-moments": 7,
    "lost-step-counter": 7,
    "owner-only-checkpoint": 7,
    "positional-map": 7,
    "extra-update": 1,
    "stale-references": 2,
}


@pytest.mark.parametrize("sharding", ["generic", "torch-zero", "fsdp", "deepspeed", "megatron"])
@pytest.mark.parametrize("fault", FIRST_STEP_AT_FAULT)
def test_each_fault_is_caught_in_the_step_where_it_first_acts(cli, fault, sharding):
    run = cli("verify", EVERYTHING_ON, "--inject", fault, "--set", f"sharding={sharding}", "--json")
    assert run.status == 1
    step = json.loads(run.out)["difference"]["step"]
    assert step == FIRST_STEP_AT_FAULT[fault]


def test_the_screen_names_step_tensor_and_rank(cli):
    run = cli("verify", EVERYTHING_ON, "--inject", "tied-twice")
    assert run.out.startswith("failed: step 1, tensor transformer.wte.weight, rank 0")


@pytest.mark.parametrize(
    ("fault", "change", "reason"),
    [
        ("local-clip", "optimizer.clip_norm=null", "nothing is clipped"),
        ("local-overflow", "training.precision=fp32", "only fp16"),
        ("tied-twice", "model=llama-3-8b", "no trainable tensor is tied"),
        ("stale-parameters", "sharding=ddp", "not divided"),
        ("wrong-group", "optimizer.groups=single", "one parameter group"),
        ("lost-moments", "optimizer.name=sgd", "no moments"),
        ("extra-update", "training.accumulation=1", "one micro-batch"),
        ("local-clipping", "cluster.ranks=2", "did you mean 'local-clip'"),
    ],
)
def test_a_fault_that_cannot_arise_says_why(cli, fault, change, reason):
    run = cli("verify", EVERYTHING_ON, "--inject", fault, "--set", change)
    assert (run.status, run.out) == (2, "")
    assert reason in run.err


def test_lost_moments_hide_behind_a_restore_before_the_first_step():
    layouts, _ = written(EVERYTHING_ON)
    assert execute(layouts, FAULTS["lost-moments"], steps=1, restore_after=0).difference is None
    assert execute(layouts, FAULTS["lost-moments"], steps=2, restore_after=1).difference.step == 2


def sharded_run_for(data):
    layouts, program = written(data)
    problem = ToyProblem(layouts[0].job)
    return ShardedRun([StageExecutor(problem, layouts, problem.fresh_state(), 1.0)]), program


def test_a_checkpoint_without_one_owner_is_refused_with_what_is_missing():
    sharded, _ = sharded_run_for(scenario(inventory(6, 6), ranks=3))
    pieces = [piece for piece in sharded.save() if piece.rank != 1]
    missing = r"p0\.weight elements 4-5; p1\.weight elements 0-1$"
    with pytest.raises(zsim.ScenarioError, match=missing):
        load_state(sharded.stages[0].problem, pieces)


def test_local_norms_are_half_the_true_one_on_four_ranks():
    """fairscale #179. A scalar all-reduce lies between the last gradient and the update."""
    data = scenario(inventory(40_000), optimizer={"clip_norm": 1.0})
    calls = steady_collectives(zsim.simulate(data), smallest=0)
    assert list(calls.op) == ["reduce_scatter", "all_reduce", "all_gather"]
    sharded, program = sharded_run_for(data)
    (stage,) = sharded.stages
    events = EventOrder(program, stage.ranks.job.mesh, late=False).events(1)
    stage.begin_step(stage.problem.batch(1, 4))
    sharded.run(takewhile(lambda event: getattr(event[0], "op", "") != "all_reduce", events))
    squares = stage.squares.sum(axis=1)
    np.testing.assert_allclose(np.sqrt(squares / squares.sum()), 0.5, rtol=0.02)
