"""A user's strategy runs from a flag or from Python, and never from a file that names it."""

import json
import random
import shlex
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from support import SCENARIOS, SMALL_MODEL, inventory, scenario

import zsim
from zsim.simulation.run import layouts_of

MINE = """from pathlib import Path
Path("was-run").touch()
print("loaded")
def last(tensors, ranks):
    print("called")
    return {tensor.name: ranks - 1 for tensor in tensors}
"""
LAST = "sharding.partition=mine.py:last"
JOB = scenario(inventory(100, 200, 300), sharding={"stage": 1})
MESH = scenario(
    SMALL_MODEL | {"layers": 4, "experts": 4, "experts_per_token": 2},
    ranks=16,
    parallel={"tensor": 2, "pipeline": 2, "expert": 2},
    training={"accumulation": 2},
    sharding={"stage": 1},
)


@pytest.fixture(autouse=True)
def folder(saved, tmp_path, monkeypatch):
    """The scenario lies in another folder than the working one, which has the strategy."""
    monkeypatch.chdir(tmp_path)
    saved(MINE, "mine.py")
    saved(JOB, "jobs/job.json")


def to_rank(tensors, ranks, rank=0):
    return {tensor.name: rank for tensor in tensors}


def halves(tensors, ranks):
    cuts = ((t.name, t.elements // 2, t.elements) for t in tensors)
    return {name: [(0, cut, 0), (cut, end, ranks - 1)] for name, cut, end in cuts}


@pytest.mark.parametrize(
    "flag",
    [
        LAST,
        "sharding.partition.strategy=./mine.py:last",
        "sharding={stage: 1, partition: {strategy: mine.py:last}}",
    ],
)
def test_a_flag_names_a_function_whose_prints_stay_out_of_the_json(cli, flag):
    run = cli("run", "jobs/job.json", "--set", flag, "--json")
    assert [rank["owned_elements"] for rank in json.loads(run.out)["ranks"]] == [0, 0, 0, 600]
    assert run.err.split()[:2] == ["loaded", "called"]


def test_a_group_takes_a_function_that_imports_its_neighbour(cli, saved):
    saved("RANK = 2", "lib/strategy_constants.py")
    source = "def fixed(ts, n):\n    from strategy_constants import RANK\n"
    saved(source + "    return {t.name: RANK for t in ts}", "lib/mine.py")
    job = saved(scenario(optimizer="muon", sharding={"stage": 1}))
    flags = "--set", LAST, "--set", "sharding.partition.groups.muon=lib/mine.py:fixed"
    ranks = json.loads(cli("run", job, *flags, "--json").out)["ranks"]
    assert [rank["owned_elements"] > 0 for rank in ranks] == [False, False, True, True]


def test_every_study_takes_it(cli):
    def figures(command, *flags):
        return json.loads(cli(command, "jobs/job.json", *flags, "--json").out)

    rows = figures("partition", "--strategy", "mine.py:last")["partitions"]
    assert (rows[1]["partition"], rows[1]["imbalance"]) == ("last", 4)
    assert figures("verify", "--set", LAST)["passed"]
    assert figures("checkpoint", "--partition", "mine.py:last")["reshard"]["partition"] == "last"
    assert cli("plot", "jobs/job.json", "balance", "--set", LAST).status == 0


@pytest.mark.parametrize("flag", ["--set", "--vary"])
def test_a_plan_keeps_it_and_is_saved_as_data(cli, flag):
    frameworks = "--vary", "sharding.framework=torch-zero"
    assert cli("plan", "jobs/job.json", flag, LAST, *frameworks, "--out", "out").status == 0
    assert set(pd.read_csv("out/plans.csv").partition) == {"last"}
    Path("mine.py").unlink()
    assert zsim.simulate("out/plan.yaml").ranks.owned_elements.tolist() == [0, 0, 0, 600]


def test_several_processes_run_it_and_one_fault_loses_no_other_run(cli, saved):
    saved("def last(tensors, ranks):\n    raise SystemExit", "other.py")
    axis = "sharding.partition=slice,mine.py:last,other.py:last"
    assert cli("compare", "jobs/job.json", "--vary", axis, "--jobs", 2, "--out", "out").status == 0
    runs = pd.read_csv("out/runs.csv")
    assert runs["sharding.partition"].tolist() == ["slice", "mine.py:last", "other.py:last"]
    assert runs.imbalance[:2].tolist() == [1, 4]
    assert runs.error[2].startswith("other.py:2: ")


@pytest.mark.parametrize(
    ("source", "place", "cause"),
    [
        ("x = 1\ndef f(tensors, ranks:\n", "bad.py:2", "not Python"),
        ("x = 1\nimport no_such_module\n", "bad.py:2", "ModuleNotFoundError"),
        ("import sys\nsys.exit(0)\n", "bad.py:2", "called sys.exit(0)"),
        ("import sys\ndef f(ts, n):\n    sys.exit()\n", "bad.py:3", "called sys.exit()"),
        ("def g():\n    return 1 / 0\ndef f(ts, n):\n    g()\n", "bad.py:2", "ZeroDivisionError"),
        ("import json\ndef f(ts, n):\n    json.loads('')\n", "bad.py:3", "JSONDecodeError"),
        ("def ff(ts, n):\n    pass\n", "bad.py", "did you mean 'ff'?"),
        ("f = 3\n", "bad.py", "has no function 'f'"),
        ("\ndef f(ts):\n    pass\n", "bad.py:2", "takes (tensors, ranks)"),
        ("\ndef f(ts, n):\n    pass\n", "bad.py:2", "not None"),
        ("\ndef f(ts, n):\n    return {}\n", "bad.py:2", "'p0.weight' has no owner"),
        ("\ndef f(ts, n):\n    return {t: 0 for t in ts}\n", "bad.py:2", "use its `name`"),
        ("\ndef f(ts, n):\n    return {t.name: n for t in ts}\n", "bad.py:2", "rank 4 is outside"),
    ],
)
def test_a_fault_gives_the_users_file_and_line(cli, saved, source, place, cause):
    saved(source, "bad.py")
    run = cli("run", "--details", "jobs/job.json", "--set", "sharding.partition=bad.py:f")
    assert (run.status, len(run.err.splitlines())) == (2, 1)
    assert run.err.startswith(f"error: {place}: ")
    assert cause in run.err


@pytest.mark.parametrize(
    ("value", "cause"), [("mine.py", "mine.py:FUNCTION"), ("gone.py:f", "gone.py: cannot read")]
)
def test_a_flag_needs_both_a_file_and_a_function(cli, value, cause):
    assert cause in cli("run", "jobs/job.json", "--set", f"sharding.partition={value}").err


@pytest.mark.parametrize(
    "partition",
    ["mine.py:last", {"strategy": "mine.py:last"}, {"groups": {"0": "mine.py:last"}}],
    ids=["short", "long", "group"],
)
def test_a_scenario_never_runs_code(cli, saved, partition):
    path = saved(job := JOB | {"sharding": {"partition": partition}})
    for command in ("run", "compare", "partition", "verify", "checkpoint", "plan"):
        run = cli(command, path, "--set", "cluster.ranks=2")
        assert run.status == 2
        assert "never runs code" in run.err
    with pytest.raises(zsim.ScenarioError, match="never runs code"):
        zsim.load(job)
    assert not Path("was-run").exists()


def test_python_functions_get_short_and_distinct_names():
    def greedy(tensors, ranks):
        return to_rank(tensors, ranks)

    values = [to_rank, partial(to_rank, rank=2), greedy, {"strategy": halves}]
    values += [lambda *asked: to_rank(*asked, 1), lambda *asked: halves(*asked)]
    runs = zsim.compare(JOB, vary={"sharding.partition": values}, jobs=1)
    assert runs["sharding.partition"].tolist() == [
        *("to_rank", "to_rank(rank=2)", "greedy()", {"strategy": "halves"}, "lambda 1", "lambda 2")
    ]
    assert runs.imbalance.tolist() == [4, 4, 4, 2, 4, 2]


def test_a_python_functions_fault_keeps_its_cause():
    with pytest.raises(zsim.ScenarioError) as raised:
        zsim.simulate(zsim.load(JOB, {"sharding.partition": lambda tensors, ranks: tensors[9]}))
    assert "tensors[9]" in Path(raised.value.file).read_text().splitlines()[raised.value.line - 1]
    assert isinstance(raised.value.__cause__, IndexError)


def at_random(tensors, ranks, draw=random.Random(0).randrange):  # noqa: B008
    return {tensor.name: draw(ranks) for tensor in tensors}


@pytest.mark.parametrize(
    ("job", "partition"),
    [
        (JOB, halves),
        (JOB | {"sharding": {"stage": 0}}, to_rank),
        (MESH, halves),
        (MESH, at_random),
        (scenario(optimizer="muon"), {"strategy": "slice", "groups": {"muon": at_random}}),
        (scenario(optimizer="muon"), {"strategy": at_random, "groups": {"muon": {}}}),
    ],
)
def test_text_holds_the_map_in_place_of_the_function(saved, job, partition):
    own = zsim.load(job, {"sharding.partition": partition})
    again = zsim.load(saved(own.text()))
    before, after = zsim.simulate(own), zsim.simulate(again)
    assert after.ownership.equals(before.ownership)
    assert after.step_time == before.step_time
    assert again.text() == zsim.load(saved(again.text())).text()
    assert zsim.verify(again)["passed"]


def test_a_map_too_large_for_yaml_loads_again(saved):
    def interleaved(tensors, ranks):
        return {t.name: [(i, i + 1, i % ranks) for i in range(t.elements)] for t in tensors}

    job = scenario(inventory(140_000), sharding={"stage": 1, "partition": interleaved})
    again = zsim.load(saved(zsim.load(job).text()))
    assert layouts_of(again)[0].ownership.placements["p0.weight"].ranges[-1] == (
        139_999,
        140_000,
        3,
    )


def test_a_written_map_is_refused_on_other_ranks(saved):
    path = saved(zsim.load(JOB, {"sharding.partition": halves}).text())
    with pytest.raises(zsim.ScenarioError, match="is for 4 ranks"):
        zsim.simulate(zsim.load(path, {"cluster.ranks": 2}))


def test_a_suggested_fix_works_beside_the_flag(cli, saved):
    job = saved(scenario("gpt2", cluster={"device": {"preset": "a100-80gb", "memory": "4 GiB"}}))
    flags = "--set", LAST, "--set", "training.micro_batch=2"
    screen = " ".join(cli("run", "--details", job, *flags).out.split())
    fix = shlex.split(screen.partition(" Fix ")[2].partition("simulated:")[0])
    assert fix
    assert cli("run", job, *flags, *fix, "--check").status == 0


def test_the_shipped_strategies_do_what_they_say(cli, saved):
    def owned(function, *sizes):
        flag = f"sharding.partition={SCENARIOS}/strategies.py:{function}"
        run = cli("run", saved(scenario(inventory(*sizes), ranks=2)), "--set", flag, "--json")
        return [rank["owned_elements"] for rank in json.loads(run.out)["ranks"]]

    assert owned("in_order", 10, 30, 20, 30) == [40, 50]
    assert owned("cut_large", 100, 10, 10) == [60, 60]
