import json

import pytest
from support import SCENARIOS, scenario

import zsim
from zsim.analysis import sweep
from zsim.frameworks.registry import FRAMEWORKS

AXES = {"cluster.ranks": [2, 0, 4], "sharding.stage": [1, 3]}


def test_a_failing_point_loses_no_other_and_all_cores_agree_with_one():
    serial = zsim.compare(scenario(), vary=AXES, jobs=1)
    assert list(serial.error.notna()) == [False, False, True, True, False, False]
    assert serial.step_time[5] == zsim.simulate(scenario(ranks=4, sharding={"stage": 3})).step_time
    assert zsim.compare(scenario(), vary=AXES).equals(serial)


def test_a_dask_cluster_agrees_with_the_serial_run():
    distributed = pytest.importorskip("distributed", reason="needs pip install 'zsim[cluster]'")
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        remote = zsim.compare(scenario(), vary=AXES, scheduler=cluster.scheduler_address)
        assert cluster.scheduler.n_tasks == 6
    assert remote.equals(zsim.compare(scenario(), vary=AXES, jobs=1))


def test_ctrl_c_keeps_what_had_finished(cli, saved, monkeypatch, tmp_path):
    def simulate(job, real=sweep.simulate):
        if job.settings.cluster.ranks == 3:
            raise KeyboardInterrupt
        return real(job)

    monkeypatch.setattr(sweep, "simulate", simulate)
    run = cli(
        "compare",
        saved(scenario()),
        "--vary",
        "cluster.ranks=1,2,3,4",
        "--jobs",
        1,
        "--json",
        "--out",
        tmp_path,
    )
    assert run.status == 130
    assert [row["cluster.ranks"] for row in json.loads(run.out)["runs"]] == [1, 2]
    assert len((tmp_path / "runs.csv").read_text().splitlines()) == 3


def test_a_misspelt_axis_is_bad_input(cli, saved):
    run = cli("compare", saved(scenario()), "--vary", "cluster.rank=1,2")
    assert (run.status, run.out) == (2, "")
    assert "did you mean 'ranks'" in run.err


def test_all_frameworks_side_by_side(cli):
    run = cli(
        "compare",
        SCENARIOS / "frameworks.yaml",
        "--vary",
        f"sharding.framework={','.join(FRAMEWORKS)}",
        "--jobs",
        1,
    )
    rows = run.out.split("\n\n")[1].splitlines()[1:]
    assert [line.split()[0] for line in rows] == list(FRAMEWORKS)
    assert "failed" not in run.out
