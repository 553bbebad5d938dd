"""Each command's JSON is what Python gives for the same question."""

import json
import shutil

import pandas as pd
import pytest
from support import SCENARIOS, scenario

import zsim

JOB = scenario(sharding="torch-zero", training={"sequence_length": 64})
TOO_LARGE = scenario("gpt2", 2, training={"sequence_length": 1024, "micro_batch": 256})
SEARCH = {"training.micro_batch": [1, 2], "sharding.framework": ["ddp", "fsdp"]}
SEARCH_FLAGS = "--vary", "training.micro_batch=1,2", "--vary", "sharding.framework=ddp,fsdp"


@pytest.fixture
def printed(cli):
    def figures(*arguments):
        run = cli(*arguments, "--json")
        assert run.out, run.err
        return json.loads(run.out)

    return figures


def as_json(figures):
    return json.loads(json.dumps(figures))


def assert_same_rows(rows, table):
    pd.testing.assert_frame_equal(pd.DataFrame(rows), table, check_like=True, check_exact=True)


@pytest.mark.parametrize("data", [JOB, TOO_LARGE])
def test_run(data, printed, saved):
    figures, result = printed("run", path := saved(data)), zsim.simulate(path)
    assert figures == result.to_dict()
    assert figures["limits"] == result.limits != []
    assert figures["remedy"] == result.fix
    assert figures["warnings"] == result.warnings
    assert (result.fix is None) == (data is JOB)


def test_compare(printed, saved):
    figures = printed("compare", path := saved(JOB), "--vary", "cluster.ranks=2,4")
    assert_same_rows(figures["runs"], zsim.compare(path, vary={"cluster.ranks": [2, 4]}))


@pytest.mark.parametrize("is_job_file", [False, True])
def test_plan_and_its_launch_files(is_job_file, printed, saved, tmp_path):
    path = saved(scenario("gpt2", 2, training={"accumulation": 2}))
    if is_job_file:
        path = shutil.copytree(SCENARIOS / "jobs", tmp_path / "jobs") / "sft.yaml"
    flags = "--ranks", 2, "--model", "qwen2.5-0.5b", "--pin", "parallel", "--jobs", 1, "--pick", 2
    figures = printed("plan", path, *SEARCH_FLAGS, *flags)
    job = zsim.load(path, {"cluster.ranks": 2, "model": "qwen2.5-0.5b"})
    plans = zsim.plan(job, vary=SEARCH, pin=["parallel"], jobs=1)
    assert len(plans) == figures["simulated"]
    assert_same_rows(figures["runs"], plans.drop(columns="scenario")[: len(figures["runs"])])
    assert figures["launch"] == zsim.launch_files(plans.scenario[1])
    assert figures["launch"]["files"] != zsim.launch_files(plans.scenario[0])["files"]
    assert ("sft.yaml" in figures["launch"]["files"]) == is_job_file


def test_checkpoint(printed, saved):
    figures = printed("checkpoint", path := saved(JOB), "--resume-on", 2, "--partition", "snake")
    assert figures == as_json(zsim.checkpoint(path, resume_on=2, partition="snake"))
    assert figures["reshard"]


def test_verify(printed, saved):
    fault = "owner-only-checkpoint"
    assert printed("verify", path := saved(JOB)) == as_json(zsim.verify(path))
    assert printed("verify", path, "--inject", fault) == as_json(zsim.verify(path, fault))


def test_partition(printed, saved):
    figures = printed("partition", path := saved(JOB))
    assert_same_rows(figures["partitions"], zsim.simulate(path).partitions)
